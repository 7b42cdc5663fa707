"""Ships a snapshot to one host. ``agent/files_in.py`` is the other end."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from launchlib.controller.files.snapshot import ProjectSnapshot, scan
from launchlib.controller.waiting import within
from launchlib.errors import LaunchError
from launchlib.protocol import files
from launchlib.protocol.shapes import Step
from launchlib.report import describe_bytes
from launchlib.spec.ranges import fold_names

BATCH_BYTES = 4_000_000
BATCH_FILES = 250  # each costs a few round trips where the home is on NFS
_RESENDS = 3
_PROGRESS_SECONDS = 1.0
_QUICK_BYTES = 1_000_000  # less arrives before its progress could be read
_TAKE_BACK_SECONDS = 10.0

T = TypeVar("T")


class Ask(Protocol):
    async def __call__(self, order: files.FileQuery[T], /) -> T: ...


class Shipper:
    """Gives every host of one job the same snapshot of ``folder``, and tells ``notice`` how far they are."""

    def __init__(self, folder: str, job_id: str, notice: Callable[[str], None]) -> None:
        self._folder, self._job_id, self._notice = folder, job_id, notice
        self._scan: asyncio.Future[ProjectSnapshot] | None = None
        self._served: dict[str, Ask] = {}
        self._progress: dict[str, tuple[int, int]] = {}
        self._under_way = 0
        self._told = 0.0

    async def snapshot(self) -> ProjectSnapshot:
        """The first call reads the folder. Raises SpecError if it cannot be shipped."""
        self._scan = self._scan or asyncio.ensure_future(asyncio.to_thread(scan, self._folder))
        return await asyncio.shield(self._scan)

    async def ship_to(self, host: str, ask: Ask) -> str:
        """Returns the job's working folder on the host."""
        snapshot = await self.snapshot()
        self._served[host] = ask
        self._under_way += 1
        try:
            folder = await ship(snapshot, ask, self._job_id, lambda *counts: self._advance(host, *counts))
        except BaseException:
            self._progress.pop(host, None)
            raise
        finally:
            self._under_way -= 1
        if self._progress and not self._under_way:
            self._notice(f"sent {describe_bytes(self._totals()[0])} to {fold_names(sorted(self._progress))}")
            self._progress.clear()
        return folder

    async def take_back(self) -> None:
        """For a job that never began: it keeps no record, by which its copies could be found later."""
        removals = (_remove(ask, self._job_id) for ask in self._served.values())
        await within(asyncio.gather(*removals, return_exceptions=True), _TAKE_BACK_SECONDS)

    def close(self) -> None:
        if self._scan and self._scan.done() and not self._scan.exception():
            self._scan.result().close()

    def _advance(self, host: str, sent: int, total: int) -> None:
        self._progress[host] = sent, total
        sent, total = self._totals()
        if sent < total and total > _QUICK_BYTES and time.monotonic() - self._told >= _PROGRESS_SECONDS:
            self._told = time.monotonic()
            self._notice(f"sending {self._folder}: {describe_bytes(sent)} of {describe_bytes(total)}")

    def _totals(self) -> tuple[int, int]:
        counts = self._progress.values()
        return sum(sent for sent, _ in counts), sum(total for _, total in counts)


def batches(items: Iterable[T], size: Callable[[T], int], limit: int = BATCH_BYTES) -> Iterator[list[T]]:
    """Group items so that each request is small and short, and heartbeats get through between them."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and (total + size(item) > limit or len(batch) == BATCH_FILES):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch


async def ship(snapshot: ProjectSnapshot, ask: Ask, job_id: str, progress: Callable[[int, int], None]) -> str:
    """Give the job its working folder on one host, and return the folder's path there.

    A job that has its folder keeps it as it is. ``progress`` hears the bytes sent and the bytes to send,
    and hears nothing if there is nothing to send.
    """
    if folder := await ask(files.FindCopy(job=job_id)):
        return folder
    sent = total = 0

    async def send_chunks(steps: list[Step]) -> None:
        nonlocal sent, total
        lacking = await _lacking(ask, steps)
        if lacking:
            total += sum(map(snapshot.size, lacking))
            progress(sent, total)
        for batch in batches(lacking, snapshot.size):
            blob = await asyncio.to_thread(b"".join, map(snapshot.read, batch))
            await ask(files.StoreChunks(sizes=list(map(snapshot.size, batch)), blob=blob))
            sent += len(blob)
            progress(sent, total)

    await send_chunks(snapshot.steps)
    build = uuid.uuid4().hex
    done = resends = 0
    while True:
        steps = snapshot.steps[done : done + BATCH_FILES]
        reply = await ask(files.BuildCopy(job=job_id, build=build, steps=steps, first=done == 0))
        done += reply["done"]
        if done == len(snapshot.steps):
            break
        if reply["lacking"]:  # damaged, or pruned a moment ago
            resends = 1 if reply["done"] else resends + 1
            if resends > _RESENDS:
                raise LaunchError(
                    f"A host's cache keeps losing or damaging {snapshot.steps[done]['path']}. "
                    "Check its disk, or set XDG_CACHE_HOME there to another folder."
                )
            await send_chunks(steps[reply["done"] :])
        else:
            resends = 0
    folder = await ask(files.PublishCopy(job=job_id, build=build))
    await _remove(ask, job_id, build)  # still there if a host with the same home was faster
    return folder


async def discard(ask: Ask, job_id: str) -> None:
    """Remove the job's working folder with its outputs, and the chunks that no job has used for long."""
    await _remove(ask, job_id)
    after: str | None = ""
    while after is not None:
        after = await ask(files.PruneChunks(after=after))


async def _lacking(ask: Ask, steps: list[Step]) -> list[str]:
    digests = dict.fromkeys(step["digest"] for step in steps if step.get("digest"))
    return [one for batch in batches(digests, len) for one in await ask(files.ListLacking(digests=batch))]


async def _remove(ask: Ask, job_id: str, build: str | None = None) -> None:
    while not await ask(files.DiscardCopy(job=job_id, build=build)):
        pass
