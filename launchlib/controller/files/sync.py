"""Ships a snapshot to one host. ``agent/files_in.py`` is the other end."""

from __future__ import annotations

import asyncio
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from launchlib.controller.files.snapshot import ProjectSnapshot, scan
from launchlib.controller.waiting import on_all, within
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

    def __init__(
        self,
        folder: str,
        job_id: str,
        notice: Callable[[str], None],
        keep: Sequence[str] = (),
        for_uv: bool = False,
    ) -> None:
        self._folder, self._job_id, self._notice, self._keep = folder, job_id, notice, keep
        self._for_uv = for_uv
        self._doubtful: set[str] = set()  # Paths of an update that did not reach every host.
        self._scan: asyncio.Future[ProjectSnapshot] | None = None
        self._served: dict[str, Ask] = {}
        self._progress: dict[str, tuple[int, int]] = {}
        self._under_way = 0
        self._told = 0.0

    async def snapshot(self) -> ProjectSnapshot:
        """The first call reads the folder. Raises SpecError if it cannot be shipped."""
        if self._scan is None:
            self._scan = self._read()
            for name in self._keep:
                if os.path.exists(os.path.join(self._folder, name)):
                    self._notice(f"{name} is not shipped, since the hosts keep their own")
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

    async def update(self) -> list[str]:
        """Read the folder again, and change the copies where it has changed. Gives the files concerned."""
        old, reading = await self.snapshot(), self._read()
        new = await reading
        before, after = _by_path(old), _by_path(new)
        self._doubtful.update(path for path in {*before, *after} if before.get(path) != after.get(path))
        changed = sorted(self._doubtful)
        moved = [path for path in after if path in self._doubtful or after[path][0]["kind"] == "folder"]
        was_folder = {path for path in before if before[path][0]["kind"] == "folder"}
        is_folder = {path for path in after if after[path][0]["kind"] == "folder"}
        retyped = {path for path in before.keys() & after if (path in was_folder) != (path in is_folder)}
        removed = [path for path in reversed(changed) if path not in after or path in retyped]

        async def update_on(ask: Ask) -> None:
            steps = [step for path in moved for step in after[path]]
            build = await _build(new, steps, ask, self._job_id, lambda sent, total: None)
            for batch in batches(removed, len):
                await ask(files.MergeCopy(job=self._job_id, build=build, removed=batch, moved=[]))
            for batch in batches(moved, len):
                await ask(files.MergeCopy(job=self._job_id, build=build, removed=[], moved=batch))
            await _remove(ask, self._job_id, build)

        await on_all(map(update_on, self._served.values() if changed else ()))
        self._scan, self._doubtful = reading, set()
        old.close()
        return [path for path in changed if path in retyped or path not in was_folder | is_folder]

    async def take_back(self) -> None:
        """For a job that never began: it keeps no record, by which its copies could be found later."""
        removals = (_remove(ask, self._job_id) for ask in self._served.values())
        await within(asyncio.gather(*removals, return_exceptions=True), _TAKE_BACK_SECONDS)

    def close(self) -> None:
        if self._scan and self._scan.done() and not self._scan.exception():
            self._scan.result().close()

    def _read(self) -> asyncio.Future[ProjectSnapshot]:
        return asyncio.ensure_future(asyncio.to_thread(scan, self._folder, self._keep, self._for_uv))

    def _advance(self, host: str, sent: int, total: int) -> None:
        self._progress[host] = sent, total
        sent, total = self._totals()
        if sent < total and total > _QUICK_BYTES and time.monotonic() - self._told >= _PROGRESS_SECONDS:
            self._told = time.monotonic()
            self._notice(f"sending {self._folder}: {describe_bytes(sent)} of {describe_bytes(total)}")

    def _totals(self) -> tuple[int, int]:
        counts = self._progress.values()
        return sum(sent for sent, _ in counts), sum(total for _, total in counts)


def _by_path(snapshot: ProjectSnapshot) -> dict[str, list[Step]]:
    found: dict[str, list[Step]] = {}
    for step in snapshot.steps:
        found.setdefault(step["path"], []).append(step)
    return found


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
    build = await _build(snapshot, snapshot.steps, ask, job_id, progress)
    folder = await ask(files.PublishCopy(job=job_id, build=build))
    await _remove(ask, job_id, build)  # still there if a host with the same home was faster
    return folder


async def _build(
    snapshot: ProjectSnapshot, wanted: list[Step], ask: Ask, job_id: str, progress: Callable[[int, int], None]
) -> str:
    """Carry out some of the snapshot's steps in a new folder, and give that build's name."""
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

    await send_chunks(wanted)
    build = uuid.uuid4().hex
    done = resends = 0
    while True:
        steps = wanted[done : done + BATCH_FILES]
        reply = await ask(files.BuildCopy(job=job_id, build=build, steps=steps, first=done == 0))
        done += reply["done"]
        if done == len(wanted):
            return build
        if reply["lacking"]:  # damaged, or pruned a moment ago
            resends = 1 if reply["done"] else resends + 1
            if resends > _RESENDS:
                raise LaunchError(
                    f"A host's cache keeps losing or damaging {wanted[done]['path']}. "
                    "Check its disk, or set XDG_CACHE_HOME there to another folder."
                )
            await send_chunks(steps[reply["done"] :])
        else:
            resends = 0


async def discard(ask: Ask, job_id: str) -> None:
    """Remove the job's working folder with its outputs, and what else no job has used for long."""
    await _remove(ask, job_id)
    after: str | None = ""
    while after is not None:
        after = await ask(files.PruneChunks(after=after))
    while not await ask(files.PruneEnvironments()):
        pass


async def _lacking(ask: Ask, steps: list[Step]) -> list[str]:
    digests = dict.fromkeys(step["digest"] for step in steps if step.get("digest"))
    return [one for batch in batches(digests, len) for one in await ask(files.ListLacking(digests=batch))]


async def _remove(ask: Ask, job_id: str, build: str | None = None) -> None:
    while not await ask(files.DiscardCopy(job=job_id, build=build)):
        pass
