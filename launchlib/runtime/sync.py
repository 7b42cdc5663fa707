"""Ships a snapshot to one host. ``agent/files_in.py`` is the other end."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

from ..errors import LaunchError
from .snapshot import Snapshot, scan

__all__ = ["Ask", "Snapshot", "discard", "scan", "ship"]

Ask = Callable[[str, dict[str, Any], bytes], Awaitable[tuple[dict[str, Any], bytes]]]

BATCH_BYTES = 4_000_000
BATCH_FILES = 250  # each costs a few round trips where the home is on NFS
_RESENDS = 3

T = TypeVar("T")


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


async def ship(snapshot: Snapshot, ask: Ask, job_id: str, progress: Callable[[int, int], None]) -> str:
    """Give the job its working folder on one host, and return the folder's path there.

    A job that has its folder keeps it as it is. ``progress`` hears the bytes sent and the bytes to send,
    and hears nothing if there is nothing to send.
    """
    reply, _ = await ask("files.find", {"job": job_id}, b"")
    if reply["folder"]:
        return str(reply["folder"])
    sent = total = 0

    async def send_chunks(steps: list[dict[str, Any]]) -> None:
        nonlocal sent, total
        lacking = await _lacking(ask, steps)
        if lacking:
            total += sum(map(snapshot.size, lacking))
            progress(sent, total)
        for batch in batches(lacking, snapshot.size):
            blob = await asyncio.to_thread(b"".join, map(snapshot.read, batch))
            await ask("files.store", {"sizes": list(map(snapshot.size, batch))}, blob)
            sent += len(blob)
            progress(sent, total)

    await send_chunks(snapshot.steps)
    build = {"job": job_id, "build": uuid.uuid4().hex}
    done = resends = 0
    while True:
        steps = snapshot.steps[done : done + BATCH_FILES]
        reply, _ = await ask("files.build", {**build, "steps": steps, "first": done == 0}, b"")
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
    reply, _ = await ask("files.publish", build, b"")
    await _remove(ask, build)  # still there if a host with the same home was faster
    return str(reply["folder"])


async def discard(ask: Ask, job_id: str) -> None:
    """Remove the job's working folder with its outputs, and the chunks that no job has used for long."""
    await _remove(ask, {"job": job_id})
    reply: dict[str, Any] = {"after": ""}
    while reply["after"] is not None:
        reply, _ = await ask("files.prune", {"after": reply["after"]}, b"")


async def _lacking(ask: Ask, steps: list[dict[str, Any]]) -> list[str]:
    digests = dict.fromkeys(step["digest"] for step in steps if step.get("digest"))
    lacking = []
    for batch in batches(digests, len):
        reply, _ = await ask("files.missing", {"digests": batch}, b"")
        lacking += reply["digests"]
    return lacking


async def _remove(ask: Ask, what: dict[str, str]) -> None:
    more = True
    while more:
        reply, _ = await ask("files.discard", what, b"")
        more = reply["more"]
