"""The hosts of a ``Slurm(...)``: queued for, reached through the login host, and given back."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable

import attrs

from launchlib.controller.agents.link import Link
from launchlib.controller.agents.link_set import LinkSet
from launchlib.controller.agents.login_host import LoginHost
from launchlib.errors import HostError
from launchlib.spec.access import Access
from launchlib.spec.hosts import Host
from launchlib.spec.slurm import Standing, seconds_between_looks
from launchlib.transport import srun
from launchlib.transport.slurm_job import SlurmJob, Unanswered
from launchlib.transport.stream import Stream

_FIRST_PAUSE, _GROWTH = 0.2, 1.5


class SlurmNodes(LinkSet):
    """Touches nothing until it is asked. It submits a job only if the hosts name none."""

    def __init__(self, access: Access, journal: bool) -> None:
        super().__init__(access, journal)
        assert access.hosts.slurm
        self._slurm = access.hosts.slurm
        self.login = LoginHost(access, self._login_lost)
        self.job_id = access.hosts.slurm_job or (str(self._slurm.job_id) if self._slurm.job_id else None)
        self.run_slurm = self.login.run
        self.settings.reach.relay = self._open_step
        self._is_ours = self._has_waited = False
        self._pause = 0.0
        self._steps: srun.Steps | None = None
        self._released: str | None = None
        self._looking = asyncio.Lock()
        self._occupying: asyncio.Future[list[Link | BaseException]] | None = None

    @property
    def slurm_job(self) -> str | None:
        """None if it is the way to the nodes that has failed."""
        return self.job_id if self.login.is_in_touch and not self._released else None

    async def look(self) -> Standing:
        """Submit the job if that is due, and say how it stands. Each look waits longer than the last."""
        lease = self._access.policy.lease
        if self.job_id is None:
            self.job_id, self._is_ours = await self.login.submit(*self._slurm._holding(lease)), True
            self._pause, self._has_waited = _FIRST_PAUSE, True
            return Standing(self.job_id, remarks=self.login.remarks)
        await asyncio.sleep(self._pause)
        self._pause = min(max(_FIRST_PAUSE, self._pause * _GROWTH), seconds_between_looks(lease) / 2)
        self._require_the_job()
        try:
            job = await self.login.job(self.job_id)
        except HostError:
            self._require_the_job()
            raise
        except Unanswered as error:
            if self._has_waited and "Invalid job id" not in str(error):  # Its place in the queue is kept.
                return Standing(self.job_id, reason=f"Slurm does not answer: {error}")
            raise self.login.error(f"{error} (Slurm job {self.job_id})") from None
        self._has_waited = True
        if job.is_waiting:
            return Standing(self.job_id, reason=job.reason, start=job.start)
        if job.state != "RUNNING":
            raise self.login.error(f"Slurm job {self.job_id} is {job.state.lower()}, not running")
        self._take(job)
        return Standing(self.job_id, nodes=tuple(job.nodes))

    def occupy(self, hosts: Iterable[Host]) -> None:
        """Begin to connect, since a job with no steps takes itself for abandoned."""
        self._occupying = asyncio.gather(*map(self.link, hosts), return_exceptions=True)

    async def link(self, host: Host) -> Link:
        if not self.is_connected(host):
            try:
                async with self._looking:
                    while not self._steps:
                        await self.look()
                self._require_the_job()
                await self.login.link()
            except HostError as error:
                raise HostError({host.name: f"it is reached through {error}"}) from None
        return await super().link(host)

    async def link_for_files(self, host: Host) -> Link:
        """Once the nodes have been given back, their files are where the login host has them, or nowhere."""
        async with self._looking:
            if self.job_id and not self._has_waited:
                self._has_waited = True
                with contextlib.suppress(Unanswered):
                    if (job := await self.login.job(self.job_id)).state == "RUNNING":
                        self._take(job)
        if self._steps:
            return await self.link(host)
        self.note_on_files = (
            f"Slurm job {self.job_id} has ended, so this is what {self.login.host.name} has. "
            "Files on a node's own disk must be fetched while connect() holds the nodes."
        )
        return await self.login.link()

    async def close(self) -> None:
        if self._occupying:
            self._occupying.cancel()
        await super().close()
        await self.login.close()

    def _take(self, job: SlurmJob) -> None:
        hosts = attrs.evolve(self._access.hosts, slurm_job=self.job_id)
        self._steps = srun.Steps(self.login.environ, hosts, job)

    def _open_step(self, node: str, argv: list[str]) -> Stream:
        assert self._steps
        return self.login.open(*self._steps.step(node, argv))

    def _require_the_job(self) -> None:
        if self._released:
            raise self.login.error(self._released)

    def _login_lost(self, why: str) -> None:
        """That proves nothing about the ranks, so each node is lost as a silent one is."""
        sequel = f"; Slurm job {self.job_id} is given up" if self._is_ours else ""
        if self._is_ours:
            self._released = why + sequel
        for link, _ in list(self._links.values()):
            link.lose(f"the login host {self.login.host.name} was lost: {why}{sequel}")
