"""What one attempt does next. No clock and no I/O.

A `Course` hears what the hosts report. Its stages are `launch`, `detach` or `enrol`, `follow` and `end`.
They yield steps:

Tell
    Send an order. If it ``is_asked``, hand the answer to `answered`, or else call `refused`.
Look
    Take the ranks' stacks, and hand them to `saw_stacks`. It replaces a look that is under way.
Abandon
    Lose that host's link.
Pause
    Go on after the next event, or at ``until``.

Set ``now`` before each step is taken.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from launchlib.controller.agents.contact import Contact
from launchlib.controller.evidence import Evidence
from launchlib.elastic.rules import GiveUp, Rules, State
from launchlib.failure import Failure
from launchlib.failure.diagnosis import Diagnosis
from launchlib.planning.process import Process
from launchlib.protocol import orders, reports
from launchlib.spec.policy import Policy
from launchlib.spec.ranges import fold_names
from launchlib.stacks import Stacks, name_ranks

_CAUSE_SECONDS = 3.0  # For a rank that closes its connections in a `finally` block, before it fails.
_ENGINE_CAUSE_SECONDS = 1.0
_FELLOW_SECONDS = 1.0  # For the other ranks that waited to time out too.
_DEADLOCK_SECONDS, _MOST_DEADLOCK_SECONDS = 1.0, 10.0  # Between two looks for a deadlock.
_SERVICE_SECONDS = 60.0
_SWEEP_SECONDS = 20.0


@attrs.frozen
class Tell:
    host: str
    order: orders.Order[Any]
    is_asked: bool = False


@attrs.frozen
class Look:
    pass


@attrs.frozen
class Abandon:
    host: str
    why: str


@attrs.frozen
class Pause:
    until: float


Steps = Iterator[Tell | Look | Abandon | Pause]


@attrs.frozen
class AttemptEnd:
    """How an attempt ended. With neither success nor failures, it was stopped in good health.

    ``lost`` holds the hosts that were lost or sent away, each with the time from which its ranks are gone.
    ``is_inconclusive``: nothing was seen to fail, and ``failures`` only say what could not be found out.
    ``diagnosis`` is what was seen of the ranks as they waited.
    """

    has_succeeded: bool = False
    failures: Sequence[Failure] = ()
    stacks: Stacks = attrs.Factory(Stacks)
    lost: dict[str, float] = attrs.Factory(dict)
    remarks: Sequence[str] = ()
    is_inconclusive: bool = False
    diagnosis: Diagnosis | None = None
    was_told_to_stop: bool = False  # A rank left with its should_stop() true.

    @property
    def began_in_a_rank(self) -> bool:
        return any(cause.rank is not None and not cause.is_consequence for cause in self.failures[:1])

    def accounted(self, rules: Rules, state: State, now: float, why_stopped: str = "") -> State:
        """The job's state after an attempt that did not succeed."""
        for name, moment in self.lost.items():
            state = state.fence(name, moment)
        cause = next(iter(self.failures), None)
        return rules.ended(
            state,
            now,
            str(cause or why_stopped),
            failed=cause is not None,
            blame=cause.host if cause else None,
            lost=bool(self.lost),
        )

    def giving_up(self, verdict: GiveUp) -> AttemptEnd:
        """The job's outcome, when this attempt was its last."""
        if verdict.short:
            history = [f"  {ended}" for ended in verdict.history]
            return AttemptEnd(failures=[Failure(reason=verdict.reason)], remarks=history)
        return attrs.evolve(self, remarks=[*self.remarks, str(verdict)])


def out_of_time(policy: Policy) -> Failure:
    return Failure(reason=f"the job did not end within {policy.timeout:g} s (Policy.timeout)")


class Course:
    """``contacts`` are the hosts whose ``processes`` are ours to run. ``deadline`` is the whole job's."""

    def __init__(
        self,
        run: str,
        processes: Iterable[Process],
        contacts: Mapping[str, Contact],
        policy: Policy,
        deadline: float,
        now: float,
    ) -> None:
        self.now = self._last_output = now
        self.processes = [process for process in processes if process.host in contacts]
        self.evidence = Evidence()
        self.running: dict[str, set[int]] = {}  # By role.
        self.pids: dict[str, list[int]] = {}  # By host.
        self.paused: set[tuple[str, int]] = set()  # Ranks that sit in pdb, which is no stall.
        self.is_called_off = False  # Another attempt may follow.
        self.is_job_stopped = False
        self.hang: Failure | None = None  # Set it to end the attempt as by a timeout.
        self.ends_the_job = self.timed_out = False  # Known after `follow`.
        self._run, self._contacts, self._policy, self._deadline = run, contacts, policy, deadline
        self._unfinished = {(p.role, p.host) for p in self.processes if not p.service}
        self._unstarted = {(p.role, rank) for p in self.processes if p.service for rank in p.ranks}
        for process in self.processes:
            self.running.setdefault(process.role, set()).update(process.ranks)
        self._asked: dict[str, orders.Order[Any]] = {}  # And not yet answered.
        self._answers: dict[str, Any] = {}
        self._closed: set[str] = set()  # Hosts that have said that nothing of the attempt is left there.
        self._done: set[tuple[str, int]] = set()  # Ranks that exited with code 0.
        self._spared: dict[str, reports.LinkLost] = {}  # Hosts whose loss is no failure by itself.
        self._unheard: set[str] = set()  # Those of them that had not said how their ranks ended.
        self.has_roll = self._was_stopping = self._may_close = False
        self.roll_warning = ""
        self._roll_renewed = math.inf  # No lease was renewed by the roll after this.
        self._roll_broken = math.inf  # When we learnt that.
        self._stacks = Stacks()
        self._has_succeeded = self._has_failed = self._is_stopping = self._is_looking = False
        self._last_moment: float | None = None
        self._followed_until = now
        self._next_look, self._look_pause = now, _DEADLOCK_SECONDS

    @property
    def is_over(self) -> bool:
        return self.is_called_off or self.evidence.has_failure or not self._unfinished

    @property
    def has_succeeded(self) -> bool:
        return not (self._unfinished or self._unheard or self.evidence.has_failure)

    @property
    def ended_at(self) -> float | None:
        """When the hosts last had something to report, if all ranks have ended."""
        return None if any(self.running.values()) else self._last_moment

    def hear(self, host: str, news: reports.HostNews, now: float) -> Sequence[Tell]:
        """Gives the orders that are due at once."""
        due: Sequence[Tell] = ()
        moment = now
        match news:
            case reports.Wrote():
                if news.stream != "metrics":
                    self.evidence.saw_output(host, news.role, news.rank, news.blob)
                if news.stream != "engine":
                    self._last_output = now
                return ()
            case reports.Started():
                self._unstarted.discard((news.role, news.rank))
                self.pids.setdefault(host, []).append(news.pid)
            case reports.Paused():
                (self.paused.add if news.where else self.paused.discard)((news.role, news.rank))
                self._last_output = now
            case reports.WantsDaemon():
                target = next((p.host for p in self.processes if p.address == news.address), host)
                due = [Tell(target, orders.StartDaemon(run=self._run, role=news.role, command=news.command))]
            case reports.LinkLost():
                self._asked.pop(host, None)
                moment = news.since
                if self._is_gone(host):
                    self._break_roll(now, now)
                if self._unfinished and (self._was_through(host) or self._went_unseen(host, now)):
                    return self._spare(host, news)
            case reports.Finished():
                self._unfinished.discard((news.role, host))
            case reports.RunClosed():
                self._closed.add(host)
                if isinstance(self._asked.get(host), orders.RunOrder):
                    del self._asked[host]  # An agent that is leaving says no more than this.
                if not self._is_stopping and self._has_work(host):
                    self.evidence.closed_unasked(host, now)
            case reports.Exited():
                self._unstarted.discard((news.role, news.rank))
                self.running[news.role].discard(news.rank)
                if not news.code:
                    self._done.update([] if news.stopped else [(news.role, news.rank)])
                    due = self._release(news.role)
        if isinstance(news, reports.Timed):
            moment = self._contacts[host].to_our_clock(news.at)
            self._last_moment = max(moment, self._last_moment or moment)
        # Once the workers are done, what happens to a service or a host changes nothing.
        if self._unfinished:
            self.evidence.weigh(host, news, moment, self._is_stopping)
        return due

    def answered(self, host: str, order: orders.Order[Any], answer: Any) -> None:
        if self._asked.get(host) is order:
            del self._asked[host]
            self._answers[host] = answer
        if isinstance(order, orders.Detach) and isinstance(answer, list) and not self._must_end():
            if any(name == host and role not in answer for role, name in self._unfinished):
                reason = f"the job's controller ended before its ranks had been started on {host}"
                self.evidence.add(self.now, Failure(reason=reason, host=host))
        elif isinstance(order, orders.LeaveRoll):
            self._contacts[host].outlasts_silence = False
            self._break_roll(self._contacts[host].to_our_clock(answer), self.now)

    def refused(self, host: str, order: orders.Order[Any]) -> None:
        """A host that cannot join the roll keeps its lease. One that cannot stop its ranks is given up."""
        if self._asked.get(host) is order and not isinstance(order, orders.RunOrder):
            del self._asked[host]

    def let_hosts_close(self) -> list[Tell]:
        """All ranks have exited, or returned from their function. Anything else may still need its peers."""
        if self._may_close or self.evidence.has_failure or self._spared:
            return []
        self._may_close = not any(p.service or p.shell or p.via == "mpirun" for p in self.processes)
        hosts = [host for host, contact in self._contacts.items() if not contact.outlasts_silence]
        return [Tell(host, orders.CloseWhenDone(run=self._run)) for host in hosts if self._may_close]

    def recall(self, done: Iterable[tuple[str, int]], was_stopping: bool) -> None:
        """What an earlier controller saw: the ranks that exited with code 0, and whether it began to stop."""
        self._done.update([] if was_stopping else done)
        self._was_stopping = was_stopping

    def has_ended_well(self, role: str, rank: int) -> bool:
        return (role, rank) in self._done

    def has_spared(self, host: str) -> bool:
        return host in self._spared

    def saw_stacks(self, stacks: Stacks, now: float) -> None:
        self._is_looking, self._next_look = False, now + self._look_pause
        self._look_pause = min(2 * self._look_pause, _MOST_DEADLOCK_SECONDS)
        if self._is_stopping:
            self._stacks = stacks
        if self.evidence.has_failure or not self._is_stopping:
            self.evidence.saw_stacks(stacks)

    def launch(self, launches: Sequence[orders.Launch], is_detached: bool) -> Steps:
        for services in (True, False):
            for order in launches:
                if order.process["service"] == services and not self._must_end():
                    yield Tell(order.process["host"], order)
            yield from self._while_healthy(lambda: bool(self._unstarted), _SERVICE_SECONDS)
        if is_detached:
            # mpirun reaches the other hosts through the controller, which a detached job may lose at once.
            awaited = {process.host for process in self.processes if process.via == "mpirun"}
            yield from self._while_healthy(lambda: not awaited <= self.pids.keys(), _SERVICE_SECONDS)

    def detach(self, hosts: Iterable[str]) -> Steps:
        """Let the hosts outlast the controller. Each answers after all that it had to report."""
        yield from self._detach(dict.fromkeys(hosts, orders.Detach()))

    def enrol(self) -> Steps:
        """The same, for an attempt that another may follow: its hosts go on only while all of them do."""
        first, *others = dict.fromkeys(process.host for process in self.processes)
        token, size, address = os.urandom(16).hex(), len(others) + 1, self.processes[0].address
        if self._must_end():
            return
        self.has_roll = True
        yield from self._detach({first: orders.HoldRoll(token=token, size=size)})
        if port := self._answers.get(first):
            yield from self._detach(
                {
                    host: orders.JoinRoll(token=token, size=size, place=place, address=address, port=port)
                    for place, host in enumerate(others, 1)
                }
            )
            if cut_off := [host for host in others if isinstance(self._answers.get(host), str)]:
                self.roll_warning = (
                    f"{fold_names(cut_off)} cannot reach port {port} of {first} "
                    f"({self._answers[cut_off[0]]}), so the job ends if this machine is away for longer than "
                    "Policy.lease. Open the ports between the hosts, or detach the job with no restarts"
                )

    def follow(self) -> Steps:
        """Until the attempt has to end."""
        if self._was_stopping and not self.is_over:  # Ranks that were stopped will never finish.
            self.evidence.closed_unasked(min(host for _, host in self._unfinished), self.now)
        while not (self._must_end() or self.hang) and self.now < (stalls_at := self._stalls_at()):
            next_look = math.inf
            if self.paused or not self.evidence.may_be_deadlocked:
                self._look_pause = _DEADLOCK_SECONDS
            elif not self._is_looking and self.now >= self._next_look:
                yield self._look()
            elif not self._is_looking:
                next_look = self._next_look
            yield from self._pause(min(stalls_at, next_look, self._deadline))
        self._followed_until = self.now
        self.ends_the_job = not self.is_over and self._must_end()
        self.timed_out = not (self.is_over or self.is_job_stopped)
        if self.timed_out:
            cause = out_of_time(self._policy) if self.ends_the_job else self.hang or self._stall()
            self.evidence.add(self.now, cause)
        self._has_succeeded, self._has_failed = self.has_succeeded, self.evidence.has_failure

    def end(self, has_restart: bool) -> Steps:
        """Stop the ranks everywhere, and only then the engines: a rank does not outlive its mpirun."""
        evidence = self.evidence
        if self.has_roll and not self._has_succeeded:
            yield from self._leave_roll()
        if evidence.has_failure:
            patience = _CAUSE_SECONDS if evidence.has_consequence else _ENGINE_CAUSE_SECONDS
            yield from self._while(
                lambda: not evidence.has_cause and any(self.running.values()),
                _FELLOW_SECONDS if evidence.only_timed_out else patience,
            )
        self._is_stopping = True
        self._count_the_spared()
        if evidence.only_timed_out or (self._has_failed and (self.ends_the_job or not has_restart)):
            yield self._look()
            yield from self._while(lambda: self._is_looking, math.inf)
        elif evidence.has_failure:
            evidence.saw_stacks(Stacks())
        if any(self.running.values()):
            yield from self._confirm(orders.StopRanks(run=self._run))
        yield from self._confirm(orders.CloseRun(run=self._run))

    def outcome(self, mask: Callable[[str], str]) -> AttemptEnd:
        """After `end`."""
        evidence, remarks = self.evidence, []
        if early := evidence.left_early():
            ranks = name_ranks(early[0][0], (rank for _, rank in early))
            remarks.append(f"{ranks} had exited with code 0, too early.")
        stacks = tuple(stack for stack in self._stacks if not evidence.has_raised(stack.role, stack.rank))
        lost = {
            host: self._fence(host)
            for host, contact in self._contacts.items()
            if contact.lost or host in evidence.lost_hosts
        }
        if self._unheard and not self._has_failed and not (self.ends_the_job or self.is_called_off):
            return AttemptEnd(failures=[self._what_is_known()], lost=lost, is_inconclusive=True)
        # A rank may have raised just before the stop, with its report still on the way.
        was_late = self.ends_the_job and evidence.exceptions and evidence.had_cause_at(self._followed_until)
        failures = evidence.failures(mask) if self._has_failed or was_late else []
        return AttemptEnd(self._has_succeeded, failures, Stacks(stacks), lost, remarks)

    def _is_gone(self, host: str) -> bool:
        loss = self._contacts[host].lost
        return bool(loss and loss.is_certain)

    def _break_roll(self, renewed: float, now: float) -> None:
        self._roll_renewed, self._roll_broken = min(self._roll_renewed, renewed), min(self._roll_broken, now)

    def _fence(self, host: str) -> float:
        contact = self._contacts[host]
        if host in self._closed:
            return 0.0
        if self._is_gone(host) or not self.has_roll:
            return contact.fenced_from
        return max(contact.fenced_from, contact.expiry(min(self._roll_renewed, self.now)))

    def _was_through(self, host: str) -> bool:
        """Whether the job has had all that it wanted of this host."""
        return all(
            not p.service
            and (
                (p.role, host) not in self._unfinished
                or (not p.shell and self._done.issuperset((p.role, rank) for rank in p.ranks))
            )
            for p in self.processes
            if p.host == host
        )

    def _went_unseen(self, host: str, now: float) -> bool:
        """Whether a detached host's agent may well have finished, and its journal was lost afterwards."""
        contact = self._contacts[host]
        if not (contact.outlasts_silence and self._is_gone(host)) or self.has_roll or self._was_stopping:
            return False
        witnesses = [other for name, other in self._contacts.items() if name == host or self._has_work(name)]
        return not any(
            other.in_touch_since <= contact.last_heard and not other.is_missed(now) for other in witnesses
        )

    def _spare(self, host: str, news: reports.LinkLost) -> list[Tell]:
        self._spared[host], due = news, []
        if not self._was_through(host):
            self._unheard.add(host)
        for process in self.processes:
            if process.host == host:
                self._unfinished.discard((process.role, host))
                self.running[process.role].difference_update(process.ranks)
                due += self._release(process.role)
        return due

    def _count_the_spared(self) -> None:
        """They may explain a failure. One whose work was done comes after any other cause."""
        for host, news in self._spared.items() if self._has_failed else ():
            self.evidence.weigh(host, news, news.since if host in self._unheard else self.now, True)

    def _what_is_known(self) -> Failure:
        def name(processes: list[Process]) -> str:
            by_role: dict[str, list[int]] = {}
            for process in processes:
                by_role.setdefault(process.role, []).extend(process.ranks)
            return " and ".join(name_ranks(role, ranks) for role, ranks in by_role.items())

        unheard = [process for process in self.processes if process.host in self._unheard]
        others = [p for p in self.processes if p.host not in self._unheard and not p.service]
        reason = (
            f"it is not known how {name(unheard)} ended: nobody was following the job, and what "
            f"{fold_names(sorted(self._unheard))} had kept of it is gone, as after a reboot. "
            + (
                f"Nothing was seen to fail, and {name(others)} succeeded"
                if others
                else "Nothing was seen to fail"
            )
        )
        return Failure(reason=reason, host=unheard[0].host)

    def _has_work(self, host: str) -> bool:
        return any(name == host for _, name in self._unfinished)

    def _release(self, role: str) -> list[Tell]:
        if self.running[role] or self.evidence.has_failure:
            return []
        own = [process.host for process in self.processes if process.role == role]
        releases = [Tell(host, orders.Release(run=self._run, role=role)) for host in own]
        return releases if any(self.running.values()) else [*releases, *self.let_hosts_close()]

    def _must_end(self) -> bool:
        return self.is_over or self.is_job_stopped or self.now >= self._deadline

    def _stalls_at(self) -> float:
        if self._policy.stall_timeout is None or self.paused:
            return math.inf
        if any((c.is_silent(self.now) or c.is_held_back) and not c.lost for c in self._contacts.values()):
            self._last_output = self.now  # A host that cannot be heard may be printing; its lease decides.
        return self._last_output + self._policy.stall_timeout

    def _stall(self) -> Failure:
        seconds = self._policy.stall_timeout
        return Failure(reason=f"no rank printed anything for {seconds:g} s (Policy.stall_timeout)")

    def _look(self) -> Look:
        self._is_looking = True
        return Look()

    def _ask(self, questions: Mapping[str, orders.Order[Any]]) -> Steps:
        self._asked = {host: order for host, order in questions.items() if not self._contacts[host].lost}
        yield from [Tell(host, order, is_asked=True) for host, order in self._asked.items()]

    def _detach(self, questions: Mapping[str, orders.Order[Any]]) -> Steps:
        def is_awaited() -> bool:
            return not self.is_job_stopped and any(
                not self._contacts[host].is_missed(self.now) for host in self._asked
            )

        for host in questions:
            self._contacts[host].outlasts_silence = True  # Its answer may be all that gets lost.
        yield from self._ask(questions)
        while is_awaited():
            yield from self._pause(self.now + self._policy.lease / 10)

    def _leave_roll(self) -> Steps:
        """Nothing waits for the answers: each comes before that host's next one."""
        yield from [
            Tell(host, orders.LeaveRoll(), is_asked=True)
            for host, contact in self._contacts.items()
            if not contact.lost
        ]

    def _confirm(self, order: orders.RunOrder[None]) -> Steps:
        yield from self._ask({host: order for host in self._contacts if host not in self._closed})
        seconds = self._policy.grace + max(_SWEEP_SECONDS, self._policy.lease)
        until = self.now + seconds
        while self._asked:
            if self._may_run_on():
                until = self.now + seconds
            elif self.now >= until:
                break
            yield from self._pause(until)
        for host in list(self._asked):
            is_silent = self._contacts[host].is_silent(self.now)
            yield Abandon(
                host, "it stopped answering" if is_silent else "it did not confirm that its ranks have ended"
            )

    def _may_run_on(self) -> bool:
        """Whether a host on the roll cannot be heard, in a job that may yet make another attempt."""
        is_last = self._has_succeeded or self.is_job_stopped or self.now >= self._deadline
        silent = (self._contacts[host] for host in self._asked if self._contacts[host].is_silent(self.now))
        return self.has_roll and not is_last and any(contact.outlasts_silence for contact in silent)

    def _pause(self, until: float) -> Steps:
        """A silent host on the roll is lost only if it is not the controller that is cut off."""
        if not self.has_roll or self._has_succeeded:
            yield Pause(until)
            return
        yield Pause(min(until, self.now + self._policy.lease / 40))
        live, now = {host: each for host, each in self._contacts.items() if not each.lost}, self.now
        if missed := [host for host, contact in live.items() if contact.is_missed(now)]:
            in_touch = [contact.in_touch_since for contact in live.values() if not contact.is_silent(now)]
            could_tell_since = min([self._roll_broken, *in_touch])
            for host in missed:
                if now - could_tell_since > live[host].patience:
                    yield Abandon(host, live[host].silence())

    def _while_healthy(self, condition: Callable[[], bool], seconds: float) -> Steps:
        return self._while(
            lambda: condition() and not self._must_end(), min(seconds, self._deadline - self.now)
        )

    def _while(self, condition: Callable[[], bool], seconds: float) -> Steps:
        until = self.now + seconds
        while condition() and self.now < until:
            yield Pause(until)
