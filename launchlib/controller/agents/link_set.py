"""The controller's hosts: connected in parallel, and kept for the next job."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from launchlib.controller.agents.line import LinkSettings
from launchlib.controller.agents.link import Link
from launchlib.controller.agents.will import Will, read_will
from launchlib.controller.waiting import on_all
from launchlib.errors import HostError
from launchlib.spec.access import Access
from launchlib.spec.hosts import Host
from launchlib.spec.schedulers.slurm import job_id

RunSlurm = Callable[[Sequence[str]], Awaitable[tuple[int, str, str]]]


class LinkSet:
    run_slurm: RunSlurm | None = None  # If its commands are not on this machine.

    def __init__(self, access: Access, journal: bool) -> None:
        self.settings = LinkSettings.of(access, journal)
        self._access = access
        self._will: Will | None = None
        self.cache: dict[object, Any] = {}
        self.jobs = 0
        self.note_on_files = ""
        self._leaving: set[asyncio.Task[None]] = set()
        self._links: dict[tuple[object, ...], tuple[Link, asyncio.Task[None]]] = {}

    @property
    def slurm_job(self) -> str | None:
        """The one to ask about, when hosts are lost."""
        hosts = self._access.hosts
        return (hosts.slurm_job or job_id(os.environ)) if hosts.srun else None

    async def link(self, host: Host) -> Link:
        """The host's link, connected anew if it was lost."""
        link, connecting = self._links.get(_login(host), (None, None))
        if link is None or connecting is None or link.lost:
            link = Link(host, self.settings, discard=(link.folder or link.discard) if link else "")
            connecting = asyncio.ensure_future(self._connect(link))
            self._links[_login(host)] = link, connecting
        try:
            await asyncio.shield(connecting)
        except HostError:
            link.lose("it could not be reached")
            raise
        return link

    async def link_for_files(self, host: Host) -> Link:
        """The link to the host's files. If that is another host's, ``note_on_files`` says so afterwards."""
        return await self.link(host)

    def is_connected(self, host: Host) -> bool:
        link, connecting = self._links.get(_login(host), (None, None))
        return bool(link and connecting and connecting.done() and not link.lost)

    def release(self, link: Link) -> None:
        """A job has no more use for this host. Leave it, unless another job may have."""
        if self.jobs <= 1 and self._links.get(_login(link.host), [None])[0] is link:
            del self._links[_login(link.host)]
            task = asyncio.ensure_future(link.close())
            self._leaving.add(task)
            task.add_done_callback(self._leaving.discard)

    async def adopt_all(self, links: Iterable[Link]) -> dict[str, str]:
        """Reach agents that are running already. Gives why some cannot be reached, or raises if none can."""
        adopted = {_login(link.host): (link, asyncio.ensure_future(link.connect())) for link in links}
        self._links.update(adopted)
        try:
            await on_all(connecting for _, connecting in adopted.values())
        except HostError as error:
            if len(error.hosts) == len(adopted):
                raise
            return dict(error.hosts)
        return {}

    async def close(self) -> None:
        for _, connecting in self._links.values():
            connecting.cancel()
        await asyncio.gather(*(task for _, task in self._links.values()), return_exceptions=True)
        await asyncio.gather(*self._leaving, *(link.close() for link, _ in self._links.values()))
        await asyncio.to_thread(self.settings.reach.close)
        if will := self._will:
            self._will = None
            await will.revoke()

    async def _connect(self, link: Link) -> None:
        await link.connect()
        if link.contact.is_redialled and not self.settings.journal:
            with contextlib.suppress(OSError):  # Then the lease ends the ranks.
                self._will = self._will or Will(self._access)
                self._will.add(link.host, link.folder)
        link.begin()


def carry_out_will(descriptor: int) -> None:
    async def dismiss() -> None:
        link_set = LinkSet(agents[0][0], journal=False)
        latest = {_login(access.hosts[0]): (access.hosts[0], folder) for access, folder in agents}
        await asyncio.gather(
            *(dismiss_one(Link(host, link_set.settings, folder)) for host, folder in latest.values())
        )
        await link_set.close()

    async def dismiss_one(link: Link) -> None:
        with contextlib.suppress(HostError):
            await link.connect()
            link.begin()
        await link.close()

    if agents := read_will(descriptor):
        asyncio.run(dismiss())


def _login(host: Host) -> tuple[object, ...]:
    return host.name, host.user, host.port
