"""What one attempt does next. No clock and no I/O.

A `Course` hears what the hosts report. Its stages, `launch`, `detach`, `follow` and `end`, yield steps:

Tell
    Send an order. If it ``is_asked``, hand the answer to `answered`.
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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from launchlib.controller.agents.contact import Contact
from launchlib.controller.evidence import Evidence
from launchlib.elastic.rules import GiveUp, Rules, State
from launchlib.failure import Failure
from launchlib.planning.process import Process
from launchlib.protocol import orders, reports
from launchlib.spec.policy import Policy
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
    """

    has_succeeded: bool = False
    failures: Sequence[Failure] = ()
    stacks: Stacks = attrs.Factory(Stacks)
    lost: dict[str, float] = attrs.Factory(dict)
    remarks: Sequence[str] = ()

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
        self.is_called_off = False  # Another attempt may follow.
        self.is_job_stopped = False
        self.ends_the_job = self.timed_out = False  # Known after `follow`.
        self._run, self._contacts, self._policy, self._deadline = run, contacts, policy, deadline
        self._unfinished = {(p.role, p.host) for p in self.processes if not p.service}
        self._unstarted = {(p.role, rank) for p in self.processes if p.service for rank in p.ranks}
        for process in self.processes:
            self.running.setdefault(process.role, set()).update(process.ranks)
        self._asked: dict[str, orders.Order[Any]] = {}  # And not yet answered.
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
        return not self._unfinished and not self.evidence.has_failure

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
            case reports.WantsDaemon():
                target = next((p.host for p in self.processes if p.address == news.address), host)
                due = [Tell(target, orders.StartDaemon(run=self._run, role=news.role, command=news.command))]
            case reports.LinkLost():
                self._asked.pop(host, None)
                moment = news.since
            case reports.Finished():
                self._unfinished.discard((news.role, host))
            case reports.RunClosed() if not self._is_stopping and self._has_work(host):
                self.evidence.closed_unasked(host, now)
            case reports.Exited():
                self._unstarted.discard((news.role, news.rank))
                self.running[news.role].discard(news.rank)
                due = () if news.code else self._release(news.role)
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
        """Each host answers after all that it had to report."""
        yield from self._ask(dict.fromkeys(hosts, orders.Detach()))
        yield from self._while(lambda: bool(self._asked), math.inf)
        for contact in self._contacts.values():
            contact.outlasts_silence = True

    def follow(self) -> Steps:
        """Until the attempt has to end."""
        while not self._must_end() and self.now < (stalls_at := self._stalls_at()):
            next_look = math.inf
            if not self.evidence.may_be_deadlocked:
                self._look_pause = _DEADLOCK_SECONDS
            elif not self._is_looking and self.now >= self._next_look:
                yield self._look()
            elif not self._is_looking:
                next_look = self._next_look
            yield Pause(min(stalls_at, next_look, self._deadline))
        self._followed_until = self.now
        self.ends_the_job = not self.is_over and self._must_end()
        self.timed_out = not (self.is_over or self.is_job_stopped)
        if self.timed_out:
            self.evidence.add(self.now, out_of_time(self._policy) if self.ends_the_job else self._stall())
        self._has_succeeded, self._has_failed = self.has_succeeded, self.evidence.has_failure

    def end(self, has_restart: bool) -> Steps:
        """Stop the ranks everywhere, and only then the engines: a rank does not outlive its mpirun."""
        evidence = self.evidence
        if evidence.has_failure:
            patience = _CAUSE_SECONDS if evidence.has_consequence else _ENGINE_CAUSE_SECONDS
            yield from self._while(
                lambda: not evidence.has_cause and any(self.running.values()),
                _FELLOW_SECONDS if evidence.only_timed_out else patience,
            )
        self._is_stopping = True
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
            host: contact.fenced_from
            for host, contact in self._contacts.items()
            if contact.lost or host in evidence.lost_hosts
        }
        # A rank may have raised just before the stop, with its report still on the way.
        was_late = self.ends_the_job and evidence.exceptions and evidence.had_cause_at(self._followed_until)
        failures = evidence.failures(mask) if self._has_failed or was_late else []
        return AttemptEnd(self._has_succeeded, failures, Stacks(stacks), lost, remarks)

    def _has_work(self, host: str) -> bool:
        return any(name == host for _, name in self._unfinished)

    def _release(self, role: str) -> list[Tell]:
        if self.running[role] or self.evidence.has_failure:
            return []
        return [
            Tell(p.host, orders.Release(run=self._run, role=role)) for p in self.processes if p.role == role
        ]

    def _must_end(self) -> bool:
        return self.is_over or self.is_job_stopped or self.now >= self._deadline

    def _stalls_at(self) -> float:
        if self._policy.stall_timeout is None:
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

    def _confirm(self, order: orders.Order[None]) -> Steps:
        yield from self._ask(dict.fromkeys(self._contacts, order))
        seconds = self._policy.grace + max(_SWEEP_SECONDS, self._policy.lease)
        yield from self._while(lambda: bool(self._asked), seconds)
        for host in list(self._asked):
            is_silent = self._contacts[host].is_silent(self.now)
            yield Abandon(
                host, "it stopped answering" if is_silent else "it did not confirm that its ranks have ended"
            )

    def _while_healthy(self, condition: Callable[[], bool], seconds: float) -> Steps:
        return self._while(
            lambda: condition() and not self._must_end(), min(seconds, self._deadline - self.now)
        )

    def _while(self, condition: Callable[[], bool], seconds: float) -> Steps:
        until = self.now + seconds
        while condition() and self.now < until:
            yield Pause(until)
