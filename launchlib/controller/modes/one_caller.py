"""Which attempts a job makes, when one caller drives all its hosts."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Sequence

import attrs

from launchlib.controller.course import AttemptEnd
from launchlib.controller.modes import shares
from launchlib.controller.modes.candidates import Candidates
from launchlib.controller.preparing.preparer import Preparer
from launchlib.controller.supervisor import Strategy, Supervisor
from launchlib.controller.waiting import in_background, within
from launchlib.elastic.rules import Decision, GiveUp, Rules, Start, State, Stop, Wait
from launchlib.errors import HostError, SpecError
from launchlib.failure import Failure
from launchlib.planning.request import Request
from launchlib.spec.hosts import Host

_LOGIN_SECONDS = 5.0


def choose(supervisor: Supervisor, request: Request, preparer: Preparer) -> Strategy:
    if request.elastic is None:
        return FixedHosts(supervisor, request, preparer)
    if request.elastic.etcd is None:
        return ChangingHosts(supervisor, request, preparer)
    from launchlib.controller.modes.on_etcd import EtcdNode  # Only these jobs need ssl and an HTTP client.

    return EtcdNode(supervisor, request, preparer)


def change_hosts(strategy: Strategy | None, change: str, hosts: tuple[Host, ...]) -> None:
    if not isinstance(strategy, ChangingHosts):
        raise SpecError(
            "only a job that was started with Launcher(elastic=Elastic(...)), without etcd, can be given or "
            "lose hosts; with etcd, start or stop the launch on the node itself"
        )
    {"add": strategy.add, "remove": strategy.remove, "discover": strategy.discover}[change](hosts)


@attrs.frozen
class FixedHosts:
    """The same hosts every time, for as long as ``Policy.restarts`` lasts."""

    supervisor: Supervisor
    request: Request
    preparer: Preparer

    async def run(self) -> AttemptEnd:
        supervisor, hosts = self.supervisor, self.request.hosts
        rules, outcome = Rules.fixed(len(hosts), supervisor.policy.restarts), AttemptEnd()
        state = State(attempt=supervisor.last_attempt)
        while True:
            state, decision = rules.decide(state, hosts.names, time.monotonic())
            if isinstance(decision, GiveUp):
                return outcome.giving_up(decision) if rules.restarts else outcome
            if isinstance(decision, Wait):
                supervisor.waiting(decision.reason)
                await supervisor.unless_ended(asyncio.sleep(_seconds_left(decision)))
                continue
            assert isinstance(decision, Start)
            try:
                outcome = await self.attempt(decision.attempt, state.failures < rules.restarts)
            except HostError as error:
                if not decision.attempt:
                    raise
                outcome = AttemptEnd(failures=[Failure(reason=str(error), host=next(iter(error.hosts)))])
            if outcome.has_succeeded:
                return outcome
            state = _after(supervisor, rules, state, outcome)

    async def attempt(self, number: int, has_restart: bool) -> AttemptEnd:
        request = self.request
        return await shares.attempt(
            self.supervisor, request, self.preparer, number, request.hosts, has_restart=has_restart
        )


class ChangingHosts:
    """Runs on the hosts that can be reached, as they come and go."""

    def __init__(self, supervisor: Supervisor, request: Request, preparer: Preparer) -> None:
        assert request.elastic
        self._supervisor, self._request, self._preparer = supervisor, request, preparer
        self._rules = Rules.elastic(request.elastic, request.policy.restarts)
        self._state = State(attempt=supervisor.last_attempt)
        self._candidates = Candidates(supervisor, request, preparer)
        discover = request.elastic.discover
        self._listed: Sequence[Host] = discover() if discover else request.hosts
        self._overruled: dict[str, Host | None] = {}  # Hosts that the user has added, or removed.
        self._ever_known = {host.name: host for host in request.hosts}
        self._could_not_follow: dict[str, set[str]] = {}  # By the first host of the attempt.

    def add(self, hosts: Sequence[Host]) -> None:
        for host in hosts:
            self._overruled[host.name] = host
            self._state = self._state.forgive(host.name)
        self._update_candidates(retry=[host.name for host in hosts])

    def remove(self, hosts: Sequence[Host]) -> None:
        if unknown := [host.name for host in hosts if host.name not in self._ever_known]:
            raise SpecError(
                f"the job has no host {unknown[0]}; it has {', '.join(self._candidates.usable) or 'none'}"
            )
        self._overruled.update(dict.fromkeys(host.name for host in hosts))
        self._update_candidates()

    def discover(self, hosts: Sequence[Host]) -> None:
        self._listed = hosts
        self._update_candidates()

    async def run(self) -> AttemptEnd:
        supervisor, candidates, outcome = self._supervisor, self._candidates, AttemptEnd()
        self._update_candidates()
        try:
            while not outcome.has_succeeded:
                if candidates.usable.keys().isdisjoint(self._state.members):
                    # From a standstill, do not start on the quickest host only to grow a moment later.
                    await supervisor.unless_ended(
                        candidates.first_look(max(self._rules.settle, _LOGIN_SECONDS))
                    )
                before = self._state
                decision = self._decide()
                if isinstance(decision, GiveUp):
                    return outcome.giving_up(decision)
                if isinstance(decision, Start):
                    outcome = await self._attempt(decision, before)
                    continue
                assert isinstance(decision, Wait)
                if decision.short:
                    self._stay_for_hosts()
                supervisor.waiting(decision.reason)
                await supervisor.unless_ended(candidates.changed.wait(), _seconds_left(decision))
            return outcome
        finally:
            candidates.close()

    def _update_candidates(self, retry: Sequence[str] = ()) -> None:
        hosts = [*filter(None, {**{host.name: host for host in self._listed}, **self._overruled}.values())]
        self._candidates.hold(hosts, retry)
        # Secrets are masked, and outputs fetched, by the list of hosts.
        self._ever_known.update({host.name: host for host in hosts})
        known = self._request.hosts._holding(self._ever_known.values())
        reporter = self._supervisor.reporter
        reporter.mask = attrs.evolve(self._request, hosts=known).mask
        reporter.set_hosts(known)

    def _decide(self) -> Decision:
        self._candidates.changed.clear()
        self._candidates.let_go()
        self._state, decision = self._rules.decide(self._state, self._candidates.usable, time.monotonic())
        return decision

    def _stay_for_hosts(self) -> None:
        """Waiting may bring a host back, but at the launch a missing script or package is a mistake."""
        if not self._supervisor.has_begun.is_set() and (errors := self._candidates.unfit):
            reasons = {}
            for error in errors:
                if not isinstance(error, HostError):
                    raise error
                reasons.update(error.hosts)
            raise HostError(reasons)
        self._supervisor.has_begun.set()

    async def _attempt(self, start: Start, before: State) -> AttemptEnd:
        supervisor, called_off, usable = self._supervisor, asyncio.Event(), self._candidates.usable
        supervisor.tell(str(start))
        with in_background(self._watch(called_off)) as watch:
            try:
                outcome = await supervisor.attempt(
                    self._request,
                    self._preparer,
                    start.attempt,
                    [usable[name] for name in start.members],
                    has_restart=self._state.failures < self._rules.restarts,
                    called_off=called_off,
                )
            except HostError as error:
                self._state = before  # No rank started, so it does not count.
                self._drop_the_obstacle(start.members, error)
                return AttemptEnd()
        if not outcome.has_succeeded:
            aside = self._state.set_aside
            why_stopped = watch.result() if watch.done() else ""
            self._state = _after(supervisor, self._rules, self._state, outcome, why_stopped)
            for name in outcome.lost:
                self._state = self._state.vacate(name)
            for name in self._state.set_aside:
                if name not in aside:
                    supervisor.tell(f"setting {name} aside, as it keeps failing; add_hosts takes it back")
        return outcome

    async def _watch(self, called_off: asyncio.Event) -> str:
        while not isinstance(decision := self._decide(), Stop):
            assert isinstance(decision, Wait)
            self._supervisor.tell(decision.reason)
            await within(self._candidates.changed.wait(), _seconds_left(decision))
        called_off.set()
        return decision.reason

    def _drop_the_obstacle(self, members: Sequence[str], error: HostError) -> None:
        if not self._candidates.usable.keys() >= set(members):
            return  # A host has gone, which explains the others' complaints.
        leader, *others = members
        reasons = error.hosts
        if reasons.keys() == set(others):
            # Hosts are measured against the first one. If none can work with it, it is the odd one out.
            self._could_not_follow.setdefault(leader, set()).update(others)
            if len(self._could_not_follow[leader]) > 1:
                self._update_candidates(retry=[*self._could_not_follow.pop(leader)])
                reasons = {leader: f"no host can work with it. {error}"}
        for name, why in reasons.items():
            self._candidates.drop(name, why, HostError({name: why}))


def _after(
    supervisor: Supervisor, rules: Rules, state: State, outcome: AttemptEnd, why_stopped: str = ""
) -> State:
    state = outcome.accounted(rules, state, time.monotonic(), why_stopped)
    cause = next(iter(outcome.failures), None)
    if cause and (cause.host is None or state.failures > 1):
        supervisor.link_set.cache.clear()  # A stall, or one failure after another: try the network again.
    if state.phase != "failed":
        supervisor.tell(f"starting again after {state.history[-1]}")
    return state


def _seconds_left(wait: Wait) -> float:
    return math.inf if wait.until is None else wait.until - time.monotonic()
