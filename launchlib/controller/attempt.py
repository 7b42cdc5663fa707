"""One attempt: starts a plan, follows it, and ends it on every host."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from launchlib.controller.agents.link import Link
from launchlib.controller.evidence import Evidence
from launchlib.controller.reporter import Reporter
from launchlib.controller.waiting import within
from launchlib.errors import HostError
from launchlib.failure import exit_status, raised
from launchlib.jobstore.events import Event, Notice, Output, RankExited, RankStarted
from launchlib.planning.plan import Plan
from launchlib.protocol import orders, reports
from launchlib.spec.policy import Policy
from launchlib.stacks import Stack, Stacks

if TYPE_CHECKING:
    from launchlib.protocol.shapes import StackRow

T = TypeVar("T")

_STACK_SECONDS = 4.0
_CAUSE_SECONDS = 3.0  # For a rank that closes its connections in a `finally` block, before it fails.
_ENGINE_CAUSE_SECONDS = 1.0
_FELLOW_SECONDS = 1.0  # For the other ranks that waited to time out too.
_DEADLOCK_SECONDS, _MOST_DEADLOCK_SECONDS = 1.0, 10.0  # Between two looks for a deadlock.
_SERVICE_SECONDS = 60.0
_SWEEP_SECONDS = 20.0


class Audience(Protocol):
    @property
    def reporter(self) -> Reporter: ...
    def publish(self, event: Event) -> None: ...
    def replied(self, attempt: Attempt, news: reports.Replied) -> None: ...


class Attempt:
    """``links`` are the hosts whose share of the plan is ours to run."""

    def __init__(
        self, number: int, run: str, plan: Plan, links: dict[str, Link], policy: Policy, audience: Audience
    ) -> None:
        self.number, self.run, self.plan, self.links = number, run, plan, links
        self.evidence = Evidence()
        self.is_over = asyncio.Event()
        self.last_output = time.monotonic()
        self._policy, self._audience = policy, audience
        self._processes = [process for process in plan.processes if process.host in links]
        self._at_address = {process.address: process.host for process in self._processes}
        self._unfinished = {(p.role, p.host) for p in self._processes if not p.service}
        self._unstarted = {(p.role, rank) for p in self._processes if p.service for rank in p.ranks}
        self._running: dict[str, set[int]] = {}
        for process in self._processes:
            self._running.setdefault(process.role, set()).update(process.ranks)
        self._last_stacks: dict[str, list[StackRow]] = {}  # From hosts that stopped their ranks unasked.
        self._pids: dict[str, list[int]] = {}
        self._changed = asyncio.Event()
        self._is_stopping = self._has_told_of_cleanup = False
        self._deadlock_watch: asyncio.Task[None] | None = None
        self._last_moment: float | None = None
        for link in links.values():
            link.listeners[run] = self._hear
            if link.lost:
                self._hear(link, reports.LinkLost(why=link.lost, since=time.monotonic()))

    @property
    def has_succeeded(self) -> bool:
        return not self._unfinished and not self.evidence.has_failure

    @property
    def ended_at(self) -> float | None:
        """When the hosts last had something to report, if all ranks have ended. On our monotonic clock."""
        return None if any(self._running.values()) else self._last_moment

    @property
    def rank_count(self) -> int:
        return sum(len(process.ranks) for process in self._processes if not process.service)

    async def launch(self, launches: Sequence[orders.Launch]) -> None:
        for services in (True, False):
            for order in launches:
                if order.process["service"] == services and not self.is_over.is_set():
                    self.links[order.process["host"]].send(order)
            await self._until(lambda: not self._unstarted or self.is_over.is_set(), _SERVICE_SECONDS)
        if any(link.keeps_journal for link in self.links.values()):
            # mpirun reaches the other hosts through the controller, which a detached job may lose at once.
            awaited = {process.host for process in self._processes if process.via == "mpirun"}
            await self._until(lambda: awaited <= self._pids.keys() or self.is_over.is_set(), _SERVICE_SECONDS)

    def call(self, payload: bytes, ranks: Sequence[int] | None = None) -> None:
        for process in self._processes:
            if ranks is None or any(rank in process.ranks for rank in ranks):
                self.links[process.host].send(orders.PassCall(run=self.run, ranks=ranks, blob=payload))

    async def signal(self, number: int, ranks: Sequence[int] | None) -> list[int]:
        """Gives the ranks that it was withheld from, whose host is silent, or that are named in vain."""
        absent = set(ranks or ()).difference(*self._running.values())
        answers = await self._ask_all(
            orders.SendSignal(run=self.run, number=number, ranks=ranks), self._policy.lease
        )
        absent.update(rank for p in self._processes if p.host not in answers for rank in p.ranks)
        missed = absent.union(*(answer["missed"] for answer in answers.values() if answer))
        return sorted(missed if ranks is None else missed.intersection(ranks))

    async def stacks(self) -> Stacks:
        answers = await self._ask_all(orders.TakeStacks(run=self.run), _STACK_SECONDS)
        found = []
        for process in self._processes:
            if process.host not in answers:
                silent = (rank for rank in process.ranks if rank in self._running[process.role])
                found += [
                    Stack(process.role, rank, process.host, "", "its host does not answer") for rank in silent
                ]
            answer = answers.get(process.host)
            rows = self._last_stacks.get(process.host) or (answer["stacks"] if answer else ())
            found += [Stack(row[0], row[1], process.host, *row[2:]) for row in rows if row[0] == process.role]
        return Stacks(tuple(found))

    async def end(self, take_stacks: bool) -> Stacks:
        """Stop the ranks everywhere, and only then the engines: a rank does not outlive its mpirun."""
        evidence = self.evidence
        if self._deadlock_watch:
            self._deadlock_watch.cancel()
        if evidence.has_failure:
            patience = _CAUSE_SECONDS if evidence.has_consequence else _ENGINE_CAUSE_SECONDS
            await self._until(
                lambda: evidence.has_cause or not any(self._running.values()),
                _FELLOW_SECONDS if evidence.only_timed_out else patience,
            )
        self._is_stopping = True
        stacks = await self.stacks() if take_stacks or evidence.only_timed_out else Stacks()
        if evidence.has_failure:
            evidence.saw_stacks(stacks)
        if any(self._running.values()):
            await self._ask_or_lose(orders.StopRanks(run=self.run))
        await self._ask_or_lose(orders.CloseRun(run=self.run))
        for link in self.links.values():
            del link.listeners[self.run]
        return Stacks(tuple(stack for stack in stacks if not evidence.has_raised(stack.role, stack.rank)))

    async def _ask_or_lose(self, order: orders.Order[None]) -> None:
        answers = await self._ask_all(order, self._policy.grace + max(_SWEEP_SECONDS, self._policy.lease))
        for name in self.links.keys() - answers.keys():
            link = self.links[name]
            if link.contact.outlasts_silence and not link.lost:
                pids = " ".join(map(str, self._pids.get(name, ())))
                self._warn(
                    f"{name} cannot be reached, so its detached ranks may run on; there, try `kill {pids}`"
                )
            link.lose(
                "it stopped answering" if link.is_silent else "it did not confirm that its ranks have ended"
            )

    def _warn(self, text: str) -> None:
        self._audience.publish(Notice(text, warning=True))

    async def _ask_all(self, order: orders.Order[T], seconds: float) -> dict[str, T]:
        """The answers of the hosts that give one."""
        answers = {}

        async def ask(name: str, link: Link) -> None:
            with contextlib.suppress(HostError):
                answers[name] = await link.ask(order, seconds)

        await asyncio.gather(*(ask(name, link) for name, link in self.links.items()))
        return answers

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and (left := deadline - time.monotonic()) > 0:
            self._changed.clear()
            await within(self._changed.wait(), left)

    def _hear(self, link: Link, news: reports.HostNews) -> None:
        host, moment = link.host.name, time.monotonic()
        match news:
            case reports.Wrote(role=role, rank=rank, stream=stream, blob=data):
                self.evidence.saw_output(host, role, rank, data)
                if stream != "engine":
                    self.last_output = moment
                self._audience.publish(Output(self.number, host, role, rank, stream, data))
                return
            case reports.Replied():
                self._audience.replied(self, news)
            case reports.Started(role=role, rank=rank, pid=pid):
                self._unstarted.discard((role, rank))
                self._pids.setdefault(host, []).append(pid)
                self._audience.publish(RankStarted(self.number, host, role, rank, pid))
            case reports.WantsDaemon():
                target = self.links[self._at_address.get(news.address, host)]
                target.send(orders.StartDaemon(run=self.run, role=news.role, command=news.command))
            case reports.OutputGap():
                own = (process for process in self._processes if process.host == host)
                self._audience.reporter.logs.skip_nothing(
                    (self.number, process.role, number, host)
                    for process in own
                    for number in (None, *process.ranks)
                )
                self._warn(f"the temporary folder of {host} was full, so the logs lack some of its output")
            case reports.LinkSilent():
                self._warn(
                    f"{host} does not answer. A detached job goes on, and waits for it; stop() gives up"
                )
            case reports.LinkLost():
                moment = news.since
            case reports.LastStacks():
                self._last_stacks[host] = news.stacks
            case reports.Finished():
                self._unfinished.discard((news.role, host))
            case reports.RunClosed() if not self._is_stopping and host in {
                name for _, name in self._unfinished
            }:
                self.evidence.closed_unasked(host, moment)
            case reports.Exited():
                self._exited(host, news.role, news.rank, news.code)
        if isinstance(news, reports.Timed):
            moment = link.to_our_clock(news.at)
            self._last_moment = max(moment, self._last_moment or moment)
        # Once the workers are done, what happens to a service or a host changes nothing.
        if self._unfinished:
            self.evidence.weigh(host, news, moment, self._is_stopping)
        if isinstance(news, reports.CleaningUp) and not self.is_over.is_set():
            self._cleaning_up(host, news)
        self._take_stock()

    def _take_stock(self) -> None:
        if self.evidence.has_failure or not self._unfinished:
            self.is_over.set()
        self._changed.set()

    def _cleaning_up(self, host: str, news: reports.CleaningUp) -> None:
        if news.traceback and news.is_slow and not self._has_told_of_cleanup:
            self._has_told_of_cleanup = True
            traceback = self.evidence.hide(news.traceback, self._audience.reporter.mask)
            self._warn(f"{raised(host, news.role, news.rank, traceback)}; it is still cleaning up")
        if self.evidence.may_be_deadlocked and (not self._deadlock_watch or self._deadlock_watch.done()):
            self._deadlock_watch = asyncio.ensure_future(self._watch_for_deadlock())

    async def _watch_for_deadlock(self) -> None:
        pause = _DEADLOCK_SECONDS
        while self.evidence.may_be_deadlocked:
            self.evidence.saw_stacks(await self.stacks())
            self._take_stock()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _MOST_DEADLOCK_SECONDS)

    def _exited(self, host: str, role: str, rank: int, code: int) -> None:
        self._running[role].discard(rank)
        self._unstarted.discard((role, rank))
        self._audience.publish(RankExited(self.number, host, role, rank, *exit_status(code)))
        if not self._running[role] and not code and not self.evidence.has_failure:
            for process in self._processes:
                if process.role == role:
                    self.links[process.host].send(orders.Release(run=self.run, role=role))
