"""One job, from its first attempt to its verdict."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import attrs

from launchlib import failure
from launchlib.controller import sharing
from launchlib.controller.agents.link import Link
from launchlib.controller.agents.link_set import LinkSet
from launchlib.controller.attempt import Attempt
from launchlib.controller.course import AttemptEnd, out_of_time
from launchlib.controller.preparing.preparer import Prepared, Preparer
from launchlib.controller.reporter import Reporter
from launchlib.controller.stopping import StopRequests
from launchlib.controller.waiting import in_background, within
from launchlib.errors import LaunchError
from launchlib.failure import Failure, diagnosis
from launchlib.jobstore.events import Event, Notice, State
from launchlib.jobstore.logs import ranks_that_succeeded
from launchlib.planning.plan import Plan
from launchlib.planning.request import Request
from launchlib.protocol import control, orders, reports
from launchlib.protocol.parcel import Parcel
from launchlib.spec.hosts import Host, Share
from launchlib.spec.policy import Policy
from launchlib.stacks import Stacks

if TYPE_CHECKING:
    from launchlib.failure.slurm_ends import SlurmEnd

T = TypeVar("T")


class JobOver(Exception):
    """The job as a whole was stopped, ran out of time, or ended with nobody to say how."""


class Strategy(Protocol):
    """Decides which attempts a job makes, through ``Supervisor.attempt``."""

    async def run(self) -> AttemptEnd: ...


def new_run() -> str:
    return os.urandom(4).hex()


class Supervisor:
    hears_late_warnings = False  # Whether should_stop() can still turn true while an attempt is being ended.

    def __init__(
        self, link_set: LinkSet, reporter: Reporter, policy: Policy, payload: bytes | Parcel = b""
    ) -> None:
        self.link_set, self.reporter, self.policy = link_set, reporter, policy
        self.current: Attempt | None = None
        self.strategy: Strategy | None = None  # An adopted job has none.
        self.has_begun = asyncio.Event()  # From here on, trouble is the job's failure, not the launch's.
        self.is_stopping = asyncio.Event()
        self.exceptions: dict[tuple[str, int], bytes] = {}
        self.stop_requests = StopRequests(reporter.publish)
        self.timed_out = False
        self.last_attempt = -1  # Of the job's earlier runs, if Slurm has requeued it.
        self.slurm_end: SlurmEnd | None = None
        self._ended: float | None = None  # If that was before this controller came.
        self._payload = payload
        self._replies = 0
        self._stop_reason = self._last_told = ""
        self._last = self._last_failed = AttemptEnd()
        self._deadline = (
            time.monotonic() + (policy.timeout or math.inf) - (time.time() - reporter.record.created)
        )

    def stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason
        self.is_stopping.set()
        if self.current:
            self.current.stop_job()

    async def see_through(self, run: Callable[[], Awaitable[AttemptEnd]]) -> None:
        """Run the job and record its verdict. Raises only if no user code ran."""
        self.link_set.jobs += 1
        try:
            outcome = await run()
        except JobOver:
            outcome = self._last
        except Exception as error:
            if not self.has_begun.is_set():
                raise
            bug = None if isinstance(error, LaunchError) else traceback.format_exc()
            outcome = AttemptEnd(failures=[Failure(reason=str(error), traceback=bug)])
        finally:
            self.link_set.jobs -= 1
        await self._settle(outcome)

    def tell(self, line: str) -> None:
        """Say how the job stands, unless that has just been said."""
        if line and line != self._last_told:
            self._last_told = line
            self.reporter.notice(line)

    def waiting(self, reason: str) -> None:
        self.tell(reason)
        self.timed_out = False
        if self.reporter.record.state != "waiting" and not self.is_stopping.is_set():
            self.reporter.set_state("waiting")

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """The time spent here does not count towards ``Policy.timeout``."""
        left, self._deadline = self._deadline - time.monotonic(), math.inf
        try:
            yield
        finally:
            self._deadline = time.monotonic() + left

    async def unless_ended(
        self, work: Awaitable[T], seconds: float = math.inf, *unless: asyncio.Event
    ) -> T | None:
        """As ``within``, but raises JobOver if the job is stopped or runs out of time first."""
        result = await within(
            work, min(seconds, self._deadline - time.monotonic()), self.is_stopping, *unless
        )
        if result is None and (self.is_stopping.is_set() or time.monotonic() >= self._deadline):
            is_on_its_heels = self.is_stopping.is_set() and self.reporter.record.state == "stopping"
            self._last = (
                self._last_failed if is_on_its_heels and self._last_failed.began_in_a_rank else AttemptEnd()
            )
            raise JobOver
        return result

    async def attempt(
        self,
        request: Request,
        preparer: Preparer,
        number: int,
        hosts: Sequence[Host],
        share: Share | None = None,
        *,
        has_restart: bool = False,
        called_off: asyncio.Event | None = None,
        on_cause: Callable[[Failure], object] | None = None,
    ) -> AttemptEnd:
        """Make one attempt. Raises HostError if it cannot start.

        ``has_restart`` says that a failure will not be the last word, and needs no stacks. ``called_off``
        ends the attempt early. ``on_cause`` hears of a failure that began here, before the ranks are stopped.
        """
        run, called_off = new_run(), called_off or asyncio.Event()
        prepared = await self.unless_ended(preparer.prepare(run, number, hosts, share), math.inf, called_off)
        if prepared is None:
            return AttemptEnd()
        attempt = self._begin(number, run, prepared.plan, prepared.links)
        attempt.listen()
        for notice in preparer.news(prepared):
            self.reporter.publish(notice)

        async def end_when_called_off() -> None:
            await called_off.wait()
            attempt.call_off()

        with in_background(end_when_called_off()):
            if not called_off.is_set():
                await self._launch(request, attempt, prepared, has_restart or bool(request.elastic))
            return await self._follow(attempt, has_restart, on_cause)

    async def _launch(self, request: Request, attempt: Attempt, prepared: Prepared, may_move: bool) -> None:
        attempt.appoint_witnesses()
        await attempt.go_through(attempt.course.launch(prepared.launches, request.detach))
        if request.mode == "call":
            attempt.call(self._payload)
        self.reporter.set_gpus(prepared.gpus)
        self.reporter.set_state("running")
        # Saved first: only the record leads back to a detached host. Without it, the hosts keep their lease.
        if self.reporter.record.outlives_controller and await self._is_saved():
            course = attempt.course
            await attempt.go_through(course.enrol() if may_move else course.detach(prepared.links))
            if course.roll_warning:
                self.publish(Notice(course.roll_warning, warning=True))
        # Of two jobs that start at once, the second to save sees the first.
        may_share = prepared.gpus and await self._is_saved()
        if may_share and (text := await sharing.warning(self.reporter.record, prepared.links)):
            self.publish(Notice(text, warning=True))
        self.has_begun.set()

    async def _is_saved(self) -> bool:
        """Waits for the record to reach the disk, but a disk that hangs delays no stop and no timeout."""

        async def save() -> bool:
            return not await self.reporter.saved()

        return bool(await within(save(), self._deadline - time.monotonic(), self.is_stopping))

    async def adopt(self, hosts: Sequence[Host]) -> AttemptEnd:
        """Follow an attempt whose controller is gone. Its agents replay all that they have said."""
        record = self.reporter.record
        assert record.plan
        by_name = {host.name: host for host in hosts}
        links = {
            name: Link(by_name[name], self.link_set.settings, folder)
            for name, folder in record.agents.items()
        }
        # Nothing is touched until the hosts answer: the caller may simply be off the network.
        missed = await self.link_set.adopt_all(links.values())
        done = ranks_that_succeeded(self.reporter.folder, record.attempt)
        self.reporter.rewind_logs()
        attempt = self._begin(record.attempt, record.run, Plan._from_dict(record.plan), links)
        for link in links.values():
            link.contact.outlasts_silence = True
            link.begin()
        course = attempt.course
        course.recall(done, record.state == "stopping")
        attempt.listen()
        await attempt.go_through(course.detach(links.keys() - missed.keys()))
        for name, why in missed.items():
            if course.evidence.has_failure:
                links[name].lose(why)
            else:
                links[name].send(orders.Detach())
                self.publish(Notice(f"{name}: {why}\nThe job goes on, and waits for it", warning=True))
        self.has_begun.set()
        outcome = await self._follow(attempt)
        if record.may_restart and outcome.failures:
            remark = "It was not started again: only the controller that launched it could have done so."
            outcome = attrs.evolve(outcome, remarks=[*outcome.remarks, remark])
        if course.ended_at is not None:  # Perhaps days ago. A host that has restarted since tells it wrong.
            self._ended = max(record.created, time.time() - max(0.0, time.monotonic() - course.ended_at))
        return outcome

    def note(self, outcome: AttemptEnd) -> None:
        """How the latest attempt ended. A stop that comes on the heels of a failure does not hide it."""
        self._last, self._last_failed = outcome, outcome if outcome.failures else AttemptEnd()

    def publish(self, event: Event) -> None:
        self.reporter.publish(event)

    def warned(self, signal: str) -> None:
        self.stop_requests.heed(signal)

    def replied(self, attempt: Attempt, link: Link, news: reports.Replied) -> None:
        job, parcel = self.reporter.record.id, None
        piece = control.RankReply(
            job=job, attempt=attempt.number, rank=news.rank, reply=news.reply, data=news.blob
        )
        if news.size:
            piece.size = news.size
        if news.ticket and link.courier.hatch:
            try:
                parcel = link.courier.hatch.take(news.ticket)
            except OSError as error:
                piece.lost = str(error)
        self.reporter.pass_on(piece, parcel)
        if news.reply is None:  # Only a piece of one.
            return
        self._replies += 1
        if self._payload and self._replies == attempt.rank_count:
            attempt.dismiss_ranks()  # Only now may the ranks exit: one that left early could break its peers.

    def _begin(self, number: int, run: str, plan: Plan, links: dict[str, Link]) -> Attempt:
        self.reporter.set_attempt(number, run, plan)
        self.reporter.set_agents({name: link.folder for name, link in links.items()})
        self._replies, self._last_failed, self.slurm_end = 0, AttemptEnd(), None
        self.current = Attempt(number, run, plan, links, self.policy, self._deadline, self)
        if self.is_stopping.is_set():
            self.current.stop_job()
        return self.current

    async def _follow(
        self, attempt: Attempt, has_restart: bool = False, on_cause: Callable[[Failure], object] | None = None
    ) -> AttemptEnd:
        course, evidence = attempt.course, attempt.course.evidence
        self.stop_requests.apply_to(attempt)
        with in_background(attempt.keep_vigil()):
            await attempt.go_through(course.follow())
        if not self.hears_late_warnings:
            self.stop_requests.apply_to(None)
        self.timed_out = course.timed_out
        if on_cause and evidence.has_cause and not (course.ends_the_job or evidence.lost_hosts):
            on_cause(evidence.failures(self.reporter.mask)[0])
        if not course.has_succeeded:
            self.reporter.set_state("stopping")
        await attempt.go_through(course.end(has_restart))
        if self.hears_late_warnings:
            self.stop_requests.apply_to(None)
        self.note(attempt.outcome())
        await attempt.close()
        self.current, self.exceptions = None, evidence.exceptions
        if self._last.lost and not self._last.has_succeeded and self.link_set.slurm_job:
            self.slurm_end = await self._why_lost(attempt)
        if course.ends_the_job or self._last.is_inconclusive or (self.slurm_end and self.slurm_end.is_final):
            raise JobOver
        return self._last

    async def _why_lost(self, attempt: Attempt) -> SlurmEnd | None:
        from launchlib.controller import inquest

        if found := await inquest.why_lost(self.link_set, attempt.links.values(), self._last.lost):
            self.note(inquest.explained(self._last, found))
            self.timed_out = False
        return found

    async def _settle(self, outcome: AttemptEnd) -> None:
        self._conclude(outcome)

    def _conclude(self, outcome: AttemptEnd) -> None:
        reporter, failures = self.reporter, outcome.failures
        if outcome.has_succeeded:
            reporter.conclude("succeeded", "", (), Stacks(), False, self._ended)
            return
        is_stopped = self.is_stopping.is_set() and not failures
        if not failures:
            self.timed_out = not is_stopped
            failures = [
                Failure(reason=f"the job was stopped {self._stop_reason}")
                if is_stopped
                else out_of_time(self.policy)
            ]
        verdict = outcome.diagnosis
        if not self.timed_out:
            verdict = diagnosis.of_a_timeout(failures, outcome.stacks, verdict)
        elif verdict is None:  # Another host ran out of time, or no rank was running.
            verdict = diagnosis.Diagnosis("unknown", (), outcome.stacks, "the ranks were not seen waiting")
        story = failure.explain(failures, outcome.stacks)
        lines = [story, *diagnosis.remarks(verdict, story), *outcome.remarks, f"Logs: {reporter.folder}"]
        if not outcome.failures and (last := self._last_failed).failures:  # It was to start again.
            lines.insert(-1, f"Before that, {failure.explain(last.failures, last.stacks)}")
            failures = [*failures, *last.failures]
        by_slurm = self.slurm_end.why if self.slurm_end and outcome.failures else None
        is_stopped |= by_slurm == "cancelled"
        self.timed_out |= by_slurm == "time limit"
        state: State = "stopped" if is_stopped else "inconclusive" if outcome.is_inconclusive else "failed"
        message = "\n".join(lines)
        reporter.conclude(state, message, failures, outcome.stacks, self.timed_out, self._ended, verdict)
