"""One attempt's I/O: carries out the steps of its `Course`, and passes on what the hosts report."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import math
import time
from collections.abc import Coroutine, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import attrs

from launchlib.controller.agents.link import Link
from launchlib.controller.course import Abandon, AttemptEnd, Course, Look, Pause, Steps, Tell
from launchlib.controller.meter import Meter
from launchlib.controller.pauses import Pauses
from launchlib.controller.reporter import Reporter
from launchlib.controller.vigil import Vigil
from launchlib.controller.waiting import within
from launchlib.errors import HostError
from launchlib.failure import Failure, exit_status, raised
from launchlib.failure.diagnosis import EXITED, Diagnosis, diagnose, hung, still_running
from launchlib.jobstore.events import Event, Notice, Output, RankExited, RankStarted
from launchlib.planning.plan import Plan
from launchlib.protocol import orders, reports
from launchlib.protocol.parcel import Parcel
from launchlib.spec.policy import Policy
from launchlib.stacks import Stack, Stacks

if TYPE_CHECKING:
    from launchlib.protocol.shapes import StackRow

T = TypeVar("T")

_STACK_SECONDS = 4.0


class Audience(Protocol):
    @property
    def reporter(self) -> Reporter: ...
    def publish(self, event: Event) -> None: ...
    def replied(self, attempt: Attempt, link: Link, news: reports.Replied) -> None: ...
    def warned(self, signal: str) -> None: ...


class Attempt:
    """``links`` are the hosts whose share of the plan is ours to run. ``deadline`` is the whole job's."""

    def __init__(
        self,
        number: int,
        run: str,
        plan: Plan,
        links: dict[str, Link],
        policy: Policy,
        deadline: float,
        audience: Audience,
    ) -> None:
        self.number, self.run, self.plan, self.links = number, run, plan, links
        contacts = {name: link.contact for name, link in links.items()}
        self.course = Course(run, plan.processes, contacts, policy, deadline, time.monotonic())
        self._policy, self._audience, self._processes = policy, audience, self.course.processes
        self._last_stacks: dict[str, list[StackRow]] = {}  # From hosts that stopped their ranks unasked.
        self._changed = asyncio.Event()
        self._errands: dict[object, asyncio.Task[None]] = {}
        self._has_told_of_cleanup = self._was_told_to_stop = False
        self._remarks: set[str] = set()
        self.pauses = Pauses(number, run, self._processes, links, audience.reporter)
        self._vigil = Vigil(policy)
        self._last_look: list[Stack] = []
        self._paused_until = -math.inf
        self._upload, self._download = Meter("sending the arguments"), Meter("receiving the values")
        self._coming: dict[int, tuple[int, int]] = {}  # By rank: the bytes that have come, and of how many.

    def listen(self) -> None:
        for link in self.links.values():
            link.listeners[self.run] = self._hear
            if link.lost:
                self._hear(link, reports.LinkLost(why=link.lost, since=time.monotonic()))

    def appoint_witnesses(self) -> None:
        """Each host watches the next, so that one that dies need not be waited for until its lease ends."""

        async def appoint(witness: str, host: str) -> None:
            with contextlib.suppress(HostError):
                if port := await self.links[host].ask(orders.BeWatched(run=self.run)):
                    order = orders.WatchHost(run=self.run, host=host, address=addresses[host], port=port)
                    self.links[witness].send(order)

        addresses = {process.host: process.address for process in self._processes}
        hosts = list(addresses)
        for witness, host in zip(hosts, hosts[1:] + hosts[:1], strict=True):
            if host != witness and self.links[host].contact.is_redialled:
                self._errands[host] = asyncio.ensure_future(appoint(witness, host))

    @property
    def rank_count(self) -> int:
        return sum(len(process.ranks) for process in self._processes if not process.service)

    async def go_through(self, stage: Steps) -> None:
        self.course.now = time.monotonic()
        for step in stage:
            match step:
                case Tell():
                    self._tell(step)
                case Look():
                    self._start(step, self._look())
                case Abandon():
                    self._abandon(self.links[step.host], step.why)
                case Pause():
                    self._changed.clear()
                    await within(self._changed.wait(), step.until - time.monotonic())
            self.course.now = time.monotonic()

    def call_off(self) -> None:
        self.course.is_called_off = True
        self._changed.set()

    def stop_job(self) -> None:
        self.course.is_job_stopped = True
        self._changed.set()

    async def close(self) -> None:
        self.pauses.close()
        self.withdraw_call()
        for task in self._errands.values():
            task.cancel()
        for link in self.links.values():
            del link.listeners[self.run]
        # An agent that has given up is of no use to the next attempt, and may have left a journal.
        await asyncio.gather(*(self.links[name].close() for name in self.course.evidence.lost_hosts))

    def call(self, payload: bytes | Parcel, ranks: Sequence[int] | None = None) -> None:
        for process in self._processes:
            if ranks is None or any(rank in process.ranks for rank in ranks):
                on_progress = functools.partial(self._measure, self._upload, process.host)
                self.links[process.host].call(
                    orders.PassCall(run=self.run, ranks=ranks), payload, on_progress
                )

    def dismiss_ranks(self) -> None:
        """All have returned from the job's function."""
        self.call(b"")
        for step in self.course.let_hosts_close():
            self._tell(step)

    def withdraw_call(self) -> None:
        for link in self.links.values():
            link.courier.withdraw(self.run)

    async def signal(self, number: int, ranks: Sequence[int] | None, role: str | None) -> list[int]:
        """Gives the ranks that it was withheld from, whose host is silent, or that are named in vain."""
        running = [own for name, own in self.course.running.items() if role in (None, name)]
        absent = set(ranks or ()).difference(*running)
        answers = await self._ask_all(
            orders.SendSignal(run=self.run, number=number, ranks=ranks, role=role), self._policy.lease
        )
        silent = (p for p in self._processes if p.host not in answers and role in (None, p.role))
        absent.update(rank for process in silent for rank in process.ranks)
        missed = absent.union(*(answer["missed"] for answer in answers.values() if answer))
        return sorted(missed if ranks is None else missed.intersection(ranks))

    async def keep_vigil(self) -> None:
        """For as long as the attempt is followed."""
        vigil = self._vigil
        while not self.course.hang:
            await asyncio.sleep(vigil.pause)
            if vigil.heard(await self.longest_wait(), time.monotonic()):
                diagnosis = await self.diagnose()
                if vigil.saw(diagnosis, time.monotonic()):
                    self._warn(self._audience.reporter.mask(str(diagnosis)))
                if vigil.is_overdue:
                    self.course.hang = Failure(reason=f"{hung(self._policy.hang_timeout)}: {diagnosis}")
                    self._changed.set()

    async def longest_wait(self) -> float:
        """Time in which a rank sat in pdb does not count, nor any before it."""
        answers = await self._ask_all(orders.TimeWaits(run=self.run), _STACK_SECONDS)
        waited = max((seconds or 0.0 for seconds in answers.values()), default=0.0)
        return 0.0 if self.course.paused else min(waited, time.monotonic() - self._paused_until)

    async def diagnose(self, gave_up: Sequence[int] = ()) -> Diagnosis:
        # In a thread, since the histories of a thousand ranks would hold the heartbeats up.
        return await asyncio.to_thread(self._diagnosis, await self._all_ranks(), gave_up)

    def outcome(self) -> AttemptEnd:
        """After the course's end."""
        course, seen = self.course, self._vigil.seen
        if self._last_look and not course.hang and (course.timed_out or not seen):
            is_wanted = course.timed_out or course.evidence.only_timed_out
            seen = self._diagnosis(self._last_look) if is_wanted else None
        outcome = course.outcome(self._audience.reporter.mask)
        return attrs.evolve(outcome, diagnosis=seen, was_told_to_stop=self._was_told_to_stop)

    async def stacks(self) -> Stacks:
        return still_running(await self._all_ranks())

    def _diagnosis(self, ranks: Sequence[Stack], gave_up: Sequence[int] = ()) -> Diagnosis:
        sizes = collections.Counter(process.role for process in self.plan.processes for _ in process.ranks)
        return diagnose(ranks, sizes, gave_up)

    async def _all_ranks(self) -> list[Stack]:
        """Also those that have ended well. Their times are on our clock."""
        answers = await self._ask_all(orders.TakeStacks(run=self.run), _STACK_SECONDS)
        found = []
        for process in self._processes:
            if process.host not in answers:
                silent = (rank for rank in process.ranks if rank in self.course.running[process.role])
                found += [
                    Stack(process.role, rank, process.host, "", "its host does not answer") for rank in silent
                ]
            answer = answers.get(process.host)
            rows = self._last_stacks.get(process.host) or (answer["stacks"] if answer else ())
            shift = self.links[process.host].contact.to_our_clock(0)
            own = {r[1]: Stack(r[0], r[1], process.host, *r[2:]) for r in rows if r[0] == process.role}
            found += [stack._shifted(shift) for stack in own.values()]
            found += [
                Stack(process.role, rank, process.host, "", EXITED)
                for rank in process.ranks
                if rank not in own and self.course.has_ended_well(process.role, rank)
            ]
        return found

    def _tell(self, step: Tell) -> None:
        async def ask() -> None:
            try:
                self.course.answered(step.host, step.order, await link.ask(step.order, math.inf))
            except HostError:
                self.course.refused(step.host, step.order)
            self._changed.set()

        link = self.links[step.host]
        if step.is_asked:
            self._start(step, ask())
        else:
            link.send(step.order)

    async def _look(self) -> None:
        self._last_look = await self._all_ranks()
        self.course.saw_stacks(still_running(self._last_look), time.monotonic())
        self._changed.set()

    def _start(self, step: Tell | Look, work: Coroutine[Any, Any, None]) -> None:
        if step in self._errands:
            self._errands[step].cancel()
        self._errands[step] = asyncio.ensure_future(work)

    def _abandon(self, link: Link, why: str) -> None:
        if link.contact.outlasts_silence and not (link.lost or self.course.has_roll):
            name = link.host.name
            pids = " ".join(map(str, self.course.pids.get(name, ())))
            self._warn(
                f"{name} cannot be reached, so its detached ranks may run on; there, try `kill {pids}`"
            )
        link.lose(why)

    def _count_piece(self, news: reports.Replied) -> None:
        if news.size or news.rank in self._coming:
            done, total = self._coming.pop(news.rank, (0, news.size))
            done = total if news.reply else done + len(news.blob)
            if not news.reply:
                self._coming[news.rank] = done, total
            self._measure(self._download, news.rank, done, total)

    def _measure(self, meter: Meter, part: object, done: int, total: int) -> None:
        if text := meter.note(part, done, total, time.monotonic()):
            self._audience.publish(Notice(text))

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

    def _hear(self, link: Link, news: reports.HostNews) -> None:
        if isinstance(news, reports.Replied):  # First, since a session's every call waits for it.
            self._count_piece(news)
            self._audience.replied(self, link, news)
            return
        host, publish = link.host.name, self._audience.publish
        for step in self.course.hear(host, news, time.monotonic()):
            self._tell(step)
        match news:
            case reports.Wrote():
                publish(Output(self.number, host, news.role, news.rank, news.stream, news.blob))
                return
            case reports.Remarked() if news.text not in self._remarks:
                self._remarks.add(news.text)
                publish(Notice(news.text, warning=news.warning))
            case reports.Paused():
                self._paused_until = time.monotonic()
                self.pauses.hear(host, news)
            case reports.WantsStop():
                self._audience.warned(news.signal)
            case reports.Started():
                publish(RankStarted(self.number, host, news.role, news.rank, news.pid))
            case reports.Exited():
                self._was_told_to_stop |= news.was_told_to_stop
                publish(RankExited(self.number, host, news.role, news.rank, *exit_status(news.code)))
            case reports.Skipped():
                self._audience.reporter.pass_over(news.role, news.rank, host, news.stream, news.size)
            case reports.OutputGap():
                own = (process for process in self._processes if process.host == host)
                self._audience.reporter.skip_nothing(
                    [(self.number, p.role, number, host) for p in own for number in (None, *p.ranks)]
                )
                self._warn(f"the temporary folder of {host} was full, so the logs lack some of its output")
            case reports.LinkSilent():
                unless = " while no other host answers" if self.course.has_roll else ""
                sequel = f"A detached job goes on, and waits for it{unless}; stop() gives up"
                self._warn(f"{host} does not answer. {sequel}")
            case reports.LinkLost() if self.course.has_spared(host):
                self._warn(f"{host} was lost, perhaps with the end of its output: {news.why}")
            case reports.SawEnd():
                self.links[news.host].ended()
            case reports.LastStacks():
                self._last_stacks[host] = news.stacks
            case reports.CleaningUp(is_slow=True, traceback=str(traceback)) if not self.course.is_over:
                self._tell_of_cleanup(host, news, traceback)
        self._changed.set()

    def _tell_of_cleanup(self, host: str, news: reports.CleaningUp, traceback: str) -> None:
        if not (self._has_told_of_cleanup or self.course.paused):
            self._has_told_of_cleanup = True
            traceback = self.course.evidence.hide(traceback, self._audience.reporter.mask)
            self._warn(f"{raised(host, news.role, news.rank, traceback)}; it is still cleaning up")
