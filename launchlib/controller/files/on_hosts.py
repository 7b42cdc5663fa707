"""Visits to the hosts for a job's files, while it runs or long after."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from launchlib.controller.agents.link_set import LinkSet
from launchlib.controller.files.download import download
from launchlib.controller.files.sync import Ask, discard
from launchlib.controller.waiting import on_all
from launchlib.errors import HostError, SpecError
from launchlib.spec.hosts import Host


async def download_from(
    link_set: LinkSet, hosts: Sequence[Host], folders: Mapping[str, str], pattern: str, to: str
) -> list[Path]:
    """A host that is down raises HostError, but only once the others have delivered what they hold."""
    if not hosts:
        raise SpecError("the job has not run on any host, so there is nothing to download")
    reached: dict[str, Ask] = {}
    missed: dict[str, str] = {}

    async def reach(host: Host) -> None:
        reached[host.name] = (await link_set.link_for_files(host)).ask

    try:
        await on_all(map(reach, hosts))
    except HostError as error:
        if not reached:
            raise
        missed = error.hosts
    asks = {host.name: reached[host.name] for host in hosts if host.name in reached}
    try:
        paths = await download(asks, folders, pattern, to)
    except (SpecError, HostError) as error:
        if link_set.note_on_files:
            raise SpecError(f"{error}\n{link_set.note_on_files}") from None
        if isinstance(error, HostError) or not missed:
            raise
        sequel = str(error)
    else:
        if not missed:
            return paths
        sequel = f"What the other hosts hold has arrived in {to}."
    raise HostError({name: f"{why}\n{sequel}" for name, why in missed.items()})


async def discard_on(link_set: LinkSet, hosts: Sequence[Host], job_id: str) -> None:
    async def visit(host: Host) -> None:
        await discard((await link_set.link_for_files(host)).ask, job_id)

    await on_all(map(visit, hosts))
