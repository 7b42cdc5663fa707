"""Which attempts a job makes."""

from __future__ import annotations

import asyncio
import time

import attrs

from launchlib.elastic.rules import GiveUp, Rules, Start, State, Wait
from launchlib.errors import HostError, SpecError
from launchlib.failure import Failure
from launchlib.planning.request import Request
from launchlib.runtime.controller.prepare import Preparer
from launchlib.runtime.controller.supervisor import Outcome, Strategy, Supervisor
from launchlib.spec.hosts import Host


def choose(supervisor: Supervisor, request: Request, preparer: Preparer) -> Strategy:
    return FixedHosts(supervisor, request, preparer)


def change_hosts(strategy: Strategy, change: str, hosts: tuple[Host, ...]) -> None:
    raise SpecError("this job's hosts are fixed; start it with Launcher(elastic=Elastic(...)) to change them")


@attrs.frozen
class FixedHosts:
    """The same hosts every time, for as long as ``Policy.restarts`` lasts."""

    supervisor: Supervisor
    request: Request
    preparer: Preparer

    async def run(self) -> Outcome:
        supervisor, hosts = self.supervisor, self.request.hosts
        rules, state, outcome = Rules.fixed(len(hosts), supervisor.policy.restarts), State(), Outcome()
        while True:
            state, decision = rules.decide(state, hosts.names, time.monotonic())
            if isinstance(decision, GiveUp):
                return (
                    attrs.evolve(outcome, remarks=[*outcome.remarks, str(decision)])
                    if rules.restarts
                    else outcome
                )
            if isinstance(decision, Wait):
                supervisor.reporter.notice(decision.reason)
                supervisor.reporter.set_state("waiting")
                await supervisor.unless_ended(asyncio.sleep((decision.until or 0) - time.monotonic()))
                continue
            assert isinstance(decision, Start)
            if decision.attempt:
                supervisor.reporter.notice(f"starting again after {state.history[-1]}")
            try:
                outcome = await supervisor.attempt(
                    self.request, self.preparer, decision.attempt, hosts, hosts.share
                )
            except HostError as error:
                if not decision.attempt:
                    raise
                outcome = Outcome(failures=[Failure(reason=str(error), host=next(iter(error.hosts)))])
            if outcome.has_succeeded:
                return outcome
            for name, moment in outcome.lost.items():
                state = state.fence(name, moment)
            state = rules.ended(state, time.monotonic(), str(outcome.failures[0]), failed=True)
