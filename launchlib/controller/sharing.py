"""Finds the user's other jobs on a job's GPUs. Each may have a controller of its own, so records tell."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping

from launchlib.controller.agents.link import Link
from launchlib.jobstore import records
from launchlib.jobstore.records import Record
from launchlib.spec.ranges import fold_names

_MOST_NAMED = 3


async def warning(own: Record, links: Mapping[str, Link]) -> str | None:
    def has_just_ended(other: Record) -> bool:
        """Our own links know that sooner than its record."""
        return any(
            other.agents.get(name) == link.folder and other.run not in link.listeners
            for name, link in links.items()
        )

    running = await asyncio.to_thread(list, records.running())
    return _describe(own, [other for other in running if not has_just_ended(other)])


def _describe(own: Record, running: Iterable[Record]) -> str | None:
    rivals = []
    for other in running:
        shared = {
            host: both
            for host, gpus in own.gpus.items()
            if (both := [gpu for gpu in gpus if gpu in other.gpus.get(host, ())])
        }
        if shared and other.id != own.id and other.controller_host == own.controller_host:
            gpus = ",".join(dict.fromkeys(gpu for both in shared.values() for gpu in both))
            rivals.append(f"GPU {gpus} of {fold_names(list(shared))} with job {other.name or other.id}")
    if not rivals:
        return None
    more = f"; and with {len(rivals) - _MOST_NAMED} more" if len(rivals) > _MOST_NAMED else ""
    return (
        f"this job shares {'; '.join(rivals[:_MOST_NAMED])}{more}. To give each job its own, start all of "
        "them from cluster.pool(ranks), or set CUDA_VISIBLE_DEVICES"
    )
