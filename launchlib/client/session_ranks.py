"""One set of a session's ranks: hands them a call, and sees it to its end whatever happens."""

from __future__ import annotations

import contextlib
import itertools
import math
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

from launchlib import failure
from launchlib.client import console
from launchlib.client.connection import TICK_SECONDS, Connection
from launchlib.client.inbox import Inbox
from launchlib.client.job import ASKED_TO_STOP, Job
from launchlib.client.lockstep import SessionStep
from launchlib.client.result import JobFailed, JobTimeout
from launchlib.client.starter import Describer, Starter
from launchlib.client.training import MOST_SECONDS, TrainingWatch
from launchlib.display.echo import Echo, Silence, Watcher
from launchlib.errors import SessionBroken
from launchlib.failure import Failure, causes, diagnosis
from launchlib.failure.wordings import Meaning
from launchlib.jobstore.events import Event, Metrics, Notice, Output
from launchlib.planning.request import Request
from launchlib.protocol import control
from launchlib.protocol.stopmark import SAFE_POINT
from launchlib.spec.role import DEFAULT_ROLE
from launchlib.stacks import Stacks, name_ranks

if TYPE_CHECKING:
    from launchlib.client.calls import Call
    from launchlib.client.sources import Source

RESTART = "Call restart() on the session; the ranks' state is lost."
_RESCUE = (
    "Idle ranks still answer pull() and execute(source, ranks). Call recover() for a new process group "
    "with the ranks' variables kept, or restart() for new ranks."
)
_ABORT_SECONDS = 20.0
_AT_A_STEP = Notice("stopping all ranks after the same optimizer step; interrupt to force it")
_FOR_A_HOST = Notice("waiting for a silent host, to stop all ranks together; interrupt to force it")
_FINISH_SECONDS = 1.0  # After one rank raised, the others may finish by themselves for this long.
# A rank heeds one interrupt a call, and none while the call is still on its way to it.
_INTERRUPTS, _INTERRUPT_SECONDS = 3, 0.5
_OVERTIME_SECONDS = 2.0  # For output that is still to be shown once a call is overdue or interrupted.


@attrs.define
class Watch:
    """One call's limits in seconds, where its output goes, and how it has failed so far."""

    watcher: Watcher
    on_output: Callable[[Output], object] | None = None
    timeout: float | None = None
    stall_timeout: float | None = None
    hang_timeout: float | None = None
    failures: list[Failure] = attrs.Factory(list)
    _began: float = attrs.Factory(time.monotonic)
    _last_output: float = attrs.Factory(time.monotonic)
    _shows_until: float = math.inf
    _asks_at: float = 0.0

    def show(self, event: Event, is_echoed: bool) -> None:
        if not isinstance(event, Notice):
            self._last_output = time.monotonic()
        if self._last_output > self._shows_until and isinstance(event, Output | Metrics):
            return  # It is in the logs.
        if self.on_output and isinstance(event, Output):
            self.on_output(event)
        elif is_echoed:
            self.watcher.show(event)
            self.watcher.tick()

    def excuse(self, seconds: float) -> None:
        """A rank sits in pdb, or has just done so with the user for that long."""
        self._began, self._last_output = self._began + seconds, time.monotonic()

    def hurry(self) -> None:
        self._shows_until = min(self._shows_until, time.monotonic() + _OVERTIME_SECONDS)

    def why_overdue(self) -> str | None:
        if self.timeout and time.monotonic() - self._began > self.timeout:
            self.hurry()
            return f"the call did not end within its timeout of {self.timeout:g} s"
        if self.stall_timeout and time.monotonic() - self._last_output > self.stall_timeout:
            return f"no rank printed anything for {self.stall_timeout:g} s (Policy.stall_timeout)"
        return None

    def why_hung(self, longest_wait: Callable[[], float | None]) -> str | None:
        """Asks at least twice within the timeout, since a rank may take two questions to notice a wait."""
        limit, now = self.hang_timeout, time.monotonic()
        if not limit or now < max(self._asks_at, self._began + limit / 2):
            return None
        waited = min(longest_wait() or 0.0, now - self._began)
        self._asks_at = now + min(limit / 2, limit - waited)
        return diagnosis.hung(limit) if waited >= limit else None


class SessionRanks:
    """``hosts`` gives each rank's host. Only ``stop`` and ``job`` are for other threads during a call."""

    def __init__(self, launcher: Describer, request: Request, connection: Connection) -> None:
        self._connection, self._mask, self._grace = connection, request.mask, request.policy.grace
        inbox = self._inbox = Inbox(Echo() if launcher.echo else Silence())
        policy = attrs.evolve(request.policy, timeout=None, stall_timeout=None, hang_timeout=None, restarts=0)
        self.tracker = Starter(launcher, connection).launch(
            attrs.evolve(request, policy=policy, elastic=None),
            "session",
            on_reply=inbox.put,
            watcher=inbox,
        )
        self.tracker.unechoed = inbox.hand_over  # `on_output` and the stall timeout hear every rank.
        self.job = Job(self.tracker, owns_job=True)
        self.plan = self.job.plan
        self.hosts = self.tracker.result._own_ranks()
        self.failed_rank: int | None = None  # Whose exception ended the last call that failed.
        self._busy: set[int] = set()
        self._left_behind: set[int] = set()  # Busy with an earlier call than the present one.
        self._lockstep, self._training = SessionStep(), TrainingWatch()
        self._call: Call | None = None
        self._modules: set[str] = set()
        self._delivered: dict[int, dict[str, Source]] = {}

    def run(self, call: Call, watch: Watch, ranks: Sequence[int], imports: Iterable[str] = ()) -> None:
        """Returns once the call has its values. Ask ``why_unusable`` or ``are_idle`` first."""
        was_lost, progress = self.why_unusable(), self._lockstep.progress_of(ranks)
        self._left_behind |= self._busy
        if doubt := self._training.take_doubt():  # A rank came back late.
            Echo().show(Notice(doubt))
        # All that earlier calls brought is read again: the ranks may still use it, and it may be edited.
        modules = call.read_modules([*self._modules, *imports])
        self._modules.update(modules)
        is_known = all(self._delivered.get(rank) == modules for rank in ranks)
        payload, ticket = self._connection.hand_over(call.payload(None if is_known else modules))
        # After a call that went wrong, some rank may have been stopped before it took them in.
        delivered, self._delivered = self._delivered, {}
        receipts: list[bool] = []
        try:
            self._inbox.is_in_call, self._call = True, call
            self._busy = set(ranks)
            self._training.begin_call(time.monotonic())
            question = control.CallRanks(job=self.job.id, ranks=ranks, payload=payload, ticket=ticket)
            self._connection.send(question, receipts)
            overdue = self._follow(watch)
            if self._busy or watch.failures:
                raise self._wind_up(watch, overdue)
        except (JobFailed, SessionBroken):
            raise
        except BaseException as error:  # Ctrl-C, or whatever a signal handler or `on_output` raises.
            if not receipts:
                self._busy = set()
                raise
            self._connection.send(control.WithdrawCall(job=self.job.id))
            watch.on_output = watch.on_output if isinstance(error, KeyboardInterrupt) else None
            if type(error) is KeyboardInterrupt:
                self._let_ranks_leave(watch)
            most_seconds = MOST_SECONDS if type(error) is KeyboardInterrupt else self._grace
            with contextlib.suppress(KeyboardInterrupt):
                self._stop_between_steps(watch, most_seconds)
            watch.hurry()
            self._interrupt(watch)
            if why := self.why_unusable() or self._training.take_doubt():
                Echo().show(Notice(why))
            raise
        finally:
            self._inbox.is_in_call, self._call = False, None
            watch.watcher.close()
        if was_lost and progress != self._lockstep.progress_of(ranks):
            self._lockstep.collective_failed(ranks[0])
            raise SessionBroken(
                f"The call used the process group, so what it computed cannot be trusted.\n{was_lost}"
            )
        if not was_lost and (why := self.why_unusable()):
            raise SessionBroken(why)
        self._delivered = delivered | dict.fromkeys(ranks, modules)

    @property
    def is_in_call(self) -> bool:
        return self._inbox.is_in_call

    def are_idle(self, ranks: Iterable[int]) -> bool:
        self._receive_for(Watch(Silence()), 0)
        return not (self._has_ended or self._inbox.exited or (self._busy | self._left_behind) & {*ranks})

    def abort_groups(self, recovery: str) -> None:
        """Returns with all ranks idle, and in step for a new group."""
        why = self.why_unusable()
        if self._has_ended or self._inbox.exited or self._lockstep.needs_new_ranks:
            raise SessionBroken(why)
        self._lockstep.why_lost = self._lockstep.why_lost or "Its process group was aborted."
        self._busy, self._left_behind = self._busy | self._left_behind, set()
        self._connection.send(control.AbortSessionGroups(job=self.job.id, recovery=recovery))
        self._interrupt(Watch(Silence()))
        self._receive_for(Watch(Silence()), _ABORT_SECONDS)
        if self._busy or self._has_ended or self._lockstep.needs_new_ranks:
            raise SessionBroken(f"Aborting the process group did not help.\n{self.why_unusable()}")
        self._lockstep, self._training = SessionStep(), TrainingWatch()

    def why_unusable(self) -> str | None:
        if self._busy or self._left_behind or self._inbox.held:  # An interrupted call may have ended since.
            self._receive_for(Watch(Silence()), 0)
        if self._has_ended:
            headline = self.tracker.record.message.partition("\n")[0] or "one of them failed"
            return f"The session's ranks have ended: {headline}\n{RESTART}"
        if exited := set(self._inbox.exited):
            return f"The session must be restarted: {name_ranks(DEFAULT_ROLE, exited)} exited. {RESTART}"
        if stuck := self._busy | self._left_behind:
            return f"The session cannot go on: {name_ranks(DEFAULT_ROLE, stuck)} did not come back. {_RESCUE}"
        self._lockstep.compare()
        why = self._lockstep.why_lost
        if self._lockstep.needs_new_ranks:
            return f"The session must be restarted. {why} {RESTART}"
        return why and f"The session cannot go on. {why} {_RESCUE}"

    def stop(self) -> None:
        try:
            if not (self._busy or self._left_behind or self._lockstep.why_lost):
                self._connection.send(control.CallRanks(job=self.job.id))  # Lets them run their exit hooks.
                with contextlib.suppress(TimeoutError):
                    self.job.wait(self._grace, check=False)
        finally:
            self.job.stop()

    @property
    def _has_ended(self) -> bool:
        return self.tracker.is_done or self.tracker.record.state != "running"

    def _follow(self, watch: Watch) -> str | None:
        """Until all have answered or something is amiss. Gives the reason if time ran out."""
        while self._busy and not (watch.failures or self._has_ended or self._inbox.exited):
            if self.tracker.pauses.paused:
                began = time.monotonic()
                console.serve_waiting_ranks(self.tracker, lambda: self._receive_for(watch, 0))
                watch.excuse(time.monotonic() - began)
            if overdue := watch.why_overdue() or watch.why_hung(self._longest_wait):
                return overdue
            self._receive(watch, TICK_SECONDS)
        return None

    def _longest_wait(self) -> float | None:
        return self.job._ask(control.GetLongestWait(job=self.job.id))

    def _wind_up(self, watch: Watch, overdue: str | None) -> JobFailed | SessionBroken:
        self._receive_for(watch, 0 if overdue else _FINISH_SECONDS)
        if self._has_ended:  # A rank died, and the job's own verdict is the true one.
            result = self.job.wait(check=False)
            self._receive_for(watch, 0)
            if result.state == "failed" and (error := result.error()):
                message = f"{error}\n{RESTART}"
                return JobFailed(message, error.cause, error.others, error.stacks, result, error.diagnosis)
            return SessionBroken(f"The session's ranks ended during the call. {RESTART}")
        left = [
            Failure(
                reason="exited with code 0", rank=rank, host=self.hosts[rank], role=DEFAULT_ROLE, exit_code=0
            )
            for rank in sorted(set(self._inbox.exited))
        ]
        late = [Failure(reason=overdue)] if overdue else []
        returned = [
            Failure(reason="had returned", rank=rank, host=self.hosts[rank], role=DEFAULT_ROLE)
            for rank in sorted(self._call.returned if self._call else ())
        ]
        self._busy -= set(self._inbox.exited)
        gave_up = [f.rank for f in watch.failures if f.rank is not None and causes.has_timed_out(f)]
        question = control.Diagnose(job=self.job.id, gave_up=gave_up)
        seen = self.job._ask(question) if self._busy or gave_up else None
        stacks = Stacks(tuple(stack for stack in (seen.stacks if seen else ()) if stack.rank in self._busy))
        failures = causes.choose([*late, *left, *watch.failures], stacks, returned)
        self.failed_rank = failures[0].rank
        self._connection.send(control.WithdrawCall(job=self.job.id))
        verdict = seen if overdue else diagnosis.of_a_timeout(failures, stacks, seen)
        if overdue:
            self._stop_between_steps(watch, self._grace)
        self._interrupt(watch)
        sequel = self.why_unusable() or self._training.take_doubt() or "The session is still usable."
        story = failure.explain(failures, stacks)
        message = "\n".join([story, *diagnosis.remarks(verdict, story), sequel])
        kind = JobTimeout if overdue else JobFailed
        return kind(message, failures[0], failures[1:], stacks, self.tracker.result, verdict)

    def _let_ranks_leave(self, watch: Watch) -> None:
        """If they call ``should_stop``, and until the next interrupt."""
        with contextlib.suppress(KeyboardInterrupt):
            if self._busy and self.job._heeds_interrupt(self._busy):
                watch.watcher.show(ASKED_TO_STOP)
                self._follow(watch)

    def _stop_between_steps(self, watch: Watch, most_seconds: float) -> None:
        """Returns at once if no rank is known to train, and leaves busy those that reach no safe point."""
        deadline, steps = time.monotonic() + most_seconds, None
        for tries in itertools.count():
            if not self._busy or self._has_ended or watch.failures or time.monotonic() > deadline:
                return
            if tries == 1:
                watch.watcher.show(_FOR_A_HOST)
            steps = self.job._ask(control.StopAfterStep(job=self.job.id, ranks=[*self._busy]))
            if steps is not None:
                break
            self._receive_for(watch, _INTERRUPT_SECONDS)
        if patience := self._training.patience(steps or 0, time.monotonic()):
            self._receive_for(watch, min(patience, _INTERRUPT_SECONDS))
            if self._busy:
                watch.watcher.show(_AT_A_STEP)
                self._receive_for(watch, min(patience, most_seconds))

    def _interrupt(self, watch: Watch) -> None:
        for _ in range(_INTERRUPTS):
            if self._busy and not self._has_ended:
                self.job.signal(signal.SIGINT, self._busy)
                self._receive_for(watch, _INTERRUPT_SECONDS)

    def _receive_for(self, watch: Watch, seconds: float) -> None:
        """Or until no rank is busy. What has arrived by then is taken in any case."""
        deadline = time.monotonic() + seconds
        while self._busy and not self.tracker.is_done and (left := deadline - time.monotonic()) > 0:
            self._receive(watch, min(left, TICK_SECONDS))
        for _ in range(self._inbox.waiting):
            self._receive(watch, 0)

    def _receive(self, watch: Watch, seconds: float) -> None:
        item = self._inbox.take(seconds)
        if item is None:
            watch.watcher.tick()
        elif isinstance(item, control.RankReply):
            if item.rank in self._busy or item.rank in self._left_behind:  # Else it was taken before.
                self._take_reply(watch, item)
            self._inbox.held.clear()
        else:
            watch.show(item, self.tracker.is_echoed(item))

    def _take_reply(self, watch: Watch, whole: control.RankReply) -> None:
        rank, reply = whole.rank, whole.reply
        assert reply is not None
        is_safe = reply["stopped_in"] == SAFE_POINT
        ending = f"after step {reply['steps']}" if is_safe and reply["traceback"] else reply["traceback"]
        self._lockstep.record(rank, reply["progress"], ending)
        self._training.record(rank, reply["steps"], reply["stopped_in"], time.monotonic())
        if reply["device_error"]:
            self._lockstep.device_failed(rank, reply["device_error"])
        if rank in self._left_behind:
            if reply["is_backend_error"]:
                self._lockstep.collective_failed(rank)
            self._left_behind.remove(rank)
        elif reply["traceback"] is None:
            if self._call:  # Not one that was given up.
                self._call.take(whole)
        else:
            found = failure.raised(self.hosts[rank], DEFAULT_ROLE, rank, self._mask(reply["traceback"]))
            if failure.meaning_of(found) is Meaning.BROKE_THE_DEVICE:
                self._lockstep.device_failed(rank, found.reason.removeprefix("raised "))
            if found.is_consequence or reply["is_backend_error"]:
                self._lockstep.collective_failed(rank)
            from launchlib.client.calls import load_exception

            watch.failures.append(attrs.evolve(found, exit_code=None, exception=load_exception(whole.data)))
        self._busy.discard(rank)
