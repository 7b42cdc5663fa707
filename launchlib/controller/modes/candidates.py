"""The hosts that an elastic job may use: tries each until it is fit, and notices when it is gone."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterable, Sequence

import attrs

from launchlib.controller.agents.link import Link
from launchlib.controller.preparing.preparer import Preparer
from launchlib.controller.supervisor import Supervisor, new_run
from launchlib.controller.waiting import within
from launchlib.elastic.rules import STEADY_AFTER
from launchlib.errors import HostError, SpecError
from launchlib.jobstore.events import Notice
from launchlib.planning.request import Request
from launchlib.protocol.orders import CloseRun
from launchlib.protocol.reports import HostNews, LinkLost, Terminated
from launchlib.spec.hosts import Host

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


@attrs.define(eq=False)
class _Candidate:
    host: Host
    added: float = attrs.Factory(time.monotonic)
    link: Link | None = None
    is_usable: bool = False
    trouble: str = ""  # Why it is left out. Empty until it has been.
    unfit: Exception | None = None  # Set if it answers, but cannot run the job.
    dropped: asyncio.Event = attrs.Factory(asyncio.Event)


class Candidates:
    """``changed`` is set whenever ``usable`` may have changed."""

    def __init__(self, supervisor: Supervisor, request: Request, preparer: Preparer) -> None:
        self.changed = asyncio.Event()
        self._supervisor, self._request, self._preparer = supervisor, request, preparer
        self._candidates: dict[str, _Candidate] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._dismissed: list[Link] = []

    @property
    def usable(self) -> dict[str, Host]:
        return {name: each.host for name, each in self._candidates.items() if each.is_usable}

    @property
    def unfit(self) -> list[Exception]:
        return [each.unfit for each in self._candidates.values() if each.unfit]

    def hold(self, hosts: Iterable[Host], retry: Iterable[str] = ()) -> None:
        """From now on, these hosts and no others. Those in ``retry`` that are left out are tried at once."""
        wanted, again = {host.name: host for host in hosts}, set(retry)
        for name, candidate in list(self._candidates.items()):
            if wanted.get(name) != candidate.host or (name in again and candidate.trouble):
                self._forget(name)
                if candidate.link and name not in wanted:
                    self._dismissed.append(candidate.link)
        for name in wanted.keys() - self._candidates.keys():
            self._candidates[name] = _Candidate(wanted[name])
            self._tasks[name] = asyncio.ensure_future(self._tend(self._candidates[name]))
        self._candidates = {name: self._candidates[name] for name in wanted}
        self.changed.set()

    async def first_look(self, login_seconds: float) -> None:
        """Until each new host is usable or left out. One that does not answer holds nobody up for long."""
        while undecided := [c for c in self._candidates.values() if not (c.is_usable or c.trouble)]:
            self.changed.clear()
            if any(each.link for each in undecided):
                await self.changed.wait()
            elif (left := max(each.added for each in undecided) + login_seconds - time.monotonic()) > 0:
                await within(self.changed.wait(), left)
            else:
                return

    def drop(self, name: str, why: str, unfit: Exception | None = None) -> None:
        """Leave a host out, until it passes its checks again."""
        if name in self._candidates:
            self._leave_out(self._candidates[name], why, unfit)

    def let_go(self) -> None:
        """Disconnect from the hosts that were taken away, once they have no ranks."""
        attempt = self._supervisor.current
        for link in list(self._dismissed):
            if not (attempt and link in attempt.links.values()):
                self._dismissed.remove(link)
                if link.host.name not in self._candidates:
                    self._supervisor.link_set.release(link)

    def close(self) -> None:
        for name in list(self._candidates):
            self._forget(name)

    def _forget(self, name: str) -> None:
        self._tasks.pop(name).cancel()
        if link := self._candidates.pop(name).link:
            link.listeners.pop(self._request.job_id, None)

    def _leave_out(self, candidate: _Candidate, why: str, unfit: Exception | None = None) -> None:
        unfit = unfit if candidate.link and not candidate.link.lost else None
        # A host that is away gives another reason at every turn. One is enough.
        if not candidate.trouble or (unfit and why != candidate.trouble):
            reporter = self._supervisor.reporter
            reporter.publish(Notice(reporter.mask(f"leaving out {candidate.host.name}: {why}"), warning=True))
        candidate.is_usable, candidate.trouble, candidate.unfit = False, why, unfit
        candidate.dropped.set()
        self.changed.set()

    async def _tend(self, candidate: _Candidate) -> None:
        troubled_since = time.monotonic()
        while True:
            try:
                await self._check(candidate)
            except Exception as error:
                name = candidate.host.name
                why = error.hosts.get(name, str(error)) if isinstance(error, HostError) else str(error)
                self._leave_out(candidate, why, error)
            else:
                candidate.is_usable, candidate.trouble, candidate.unfit = True, "", None
                candidate.dropped.clear()
                self.changed.set()
                usable_since = time.monotonic()
                await candidate.dropped.wait()
                if time.monotonic() - usable_since > STEADY_AFTER:
                    troubled_since = time.monotonic()
            # The longer its trouble has lasted, the less often a host may disturb the job.
            pause = (time.monotonic() - troubled_since) / 10
            await asyncio.sleep(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    async def _check(self, candidate: _Candidate) -> None:
        def hear(link: Link, news: HostNews) -> None:
            if isinstance(news, LinkLost | Terminated) and link is candidate.link:
                self._leave_out(candidate, news.why)

        link = candidate.link = await self._supervisor.link_set.link(candidate.host)
        link.listeners[self._request.job_id] = hear
        # Tried together with the running leader, or a host that cannot reach it would stop the job in vain.
        attempt = self._supervisor.current
        leader = self.usable.get(attempt.plan.hosts[0]) if attempt else None
        await rehearse(
            self._request, self._preparer, [leader, candidate.host] if leader else [candidate.host]
        )
        if link.lost:
            raise HostError({candidate.host.name: link.lost})


async def rehearse(request: Request, preparer: Preparer, hosts: Sequence[Host]) -> None:
    """All of an attempt but its ranks: checks the hosts, and loads their warm interpreters ahead."""
    run = new_run()
    # A role's own variables may be defined only for the job's real size.
    with contextlib.suppress(*([SpecError] if any(role.rank_env for role in request.roles) else [])):
        prepared = await preparer.prepare(run, 0, hosts, None)
        for link in prepared.links.values():
            link.send(CloseRun(run=run))
