"""An attempt of a job in which every host runs the program: they start together, and end together."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import attrs

from launchlib.controller.course import AttemptEnd, out_of_time
from launchlib.controller.modes import share_peers
from launchlib.controller.modes.share_peers import SharePeer
from launchlib.controller.modes.share_stops import ShareStops
from launchlib.controller.modes.share_verdict import ShareVerdict
from launchlib.controller.preparing import comparison
from launchlib.controller.preparing.member import Member
from launchlib.controller.preparing.preparer import Preparer
from launchlib.controller.supervisor import JobOver, Supervisor
from launchlib.controller.waiting import in_background, within
from launchlib.errors import HostError
from launchlib.failure import Failure
from launchlib.jobstore.events import Notice
from launchlib.planning.request import Request
from launchlib.protocol.shares import Hello, Roster, TurnedAway
from launchlib.spec.hosts import HostSet, Share
from launchlib.spec.ranges import fold_names
from launchlib.stacks import Stack

T = TypeVar("T")

_QUIET_SECONDS = _REPORT_SECONDS = 5.0
_DOOMED_SECONDS = 30.0  # A host that cannot take part waits no longer than this to tell the others.


async def attempt(
    supervisor: Supervisor,
    request: Request,
    preparer: Preparer,
    number: int,
    hosts: HostSet,
    *,
    has_restart: bool = False,
) -> AttemptEnd:
    """As ``Supervisor.attempt``, together with the other hosts if each has a share."""
    launch = functools.partial(supervisor.attempt, request, preparer, number, has_restart=has_restart)
    if hosts.share is None or len(hosts) == 1:
        return await launch(hosts, hosts.share)
    node = _Node(supervisor, request, preparer, hosts, hosts.share, number)
    try:
        return await node.attempt(launch)
    finally:
        await asyncio.gather(*(peer.close() for peer in node.peers.values()))


class _Node:
    def __init__(
        self,
        supervisor: Supervisor,
        request: Request,
        preparer: Preparer,
        hosts: HostSet,
        share: Share,
        attempt: int,
    ) -> None:
        self.peers: dict[int, SharePeer] = {}
        self._member: Member | None = None
        self._is_first_attempt = attempt == 0
        self._supervisor, self._request, self._preparer = supervisor, request, preparer
        self._hosts, self._share, self._own = hosts, share, share.node_rank
        # mpirun cannot start a part of a job, so the first host starts all of it, and the others wait.
        self._is_led = request.uses_mpirun

    async def attempt(self, launch: Callable[..., Awaitable[AttemptEnd]]) -> AttemptEnd:
        supervisor = self._supervisor
        async with contextlib.AsyncExitStack() as marks:
            hello = await self._introduction(marks)
            seconds = min(supervisor.policy.join_timeout, _DOOMED_SECONDS if hello.problem else float("inf"))
            roster = await (self._visit(hello, seconds) if self._own else self._receive(hello, seconds))
        if roster.problems:
            raise HostError(roster.problems)
        for text in roster.warnings if self._is_first_attempt else ():
            supervisor.publish(Notice(text, warning=True))
        stops = ShareStops(self._own, self.peers, supervisor.stop_requests)
        verdict = ShareVerdict(self._hosts.names, self._own, self.peers, stops.hear)
        # The hosts of a session may be in different calls.
        if roster.all_know_stops and self._request.mode != "session":
            supervisor.stop_requests.join(stops, has_ranks=not (self._is_led and self._own))
        called_off, stacks = asyncio.Event(), list[Stack]()

        async def call_off() -> None:
            await verdict.alarm.wait()
            if (attempt := supervisor.current) and not attempt.course.is_over:
                stacks.extend(await attempt.stacks())  # Another host's ranks may have timed out on ours.
            called_off.set()

        launch = functools.partial(launch, called_off=called_off, on_cause=lambda _: verdict.raise_alarm())
        try:
            with in_background(call_off()):
                outcome = await self._run(launch, roster, verdict)
            verdict.report(outcome.failures, supervisor.timed_out, stacks or outcome.stacks)
            if not self._is_led:
                await supervisor.unless_ended(verdict.wait())
        except Exception as error:
            had_failed = verdict.alarm.is_set() and supervisor.is_stopping.is_set()
            verdict.report(*self._reason_to_leave(error))
            if had_failed:  # A scheduler stops every host once one has failed. Its report is on the way.
                await within(verdict.wait(), _REPORT_SECONDS)
                if (agreed := AttemptEnd(failures=verdict.result()[0])).began_in_a_rank:
                    supervisor.note(agreed)
            if self._is_led and self._own:
                # A container ends with this process, and would take with it the ranks that have their grace.
                await within(verdict.wait(), supervisor.policy.grace + supervisor.policy.lease)
            raise
        finally:
            supervisor.stop_requests.join(None)
            await verdict.close()
        failures, supervisor.timed_out = verdict.result()
        return attrs.evolve(outcome, has_succeeded=outcome.has_succeeded and not failures, failures=failures)

    async def _introduction(self, marks: contextlib.AsyncExitStack) -> Hello:
        host = self._hosts[self._own]
        # A default does not travel, and a first host of 0.1.0 needs every field.
        hello = Hello(node=self._own, nodes=len(self._hosts), slots=host.slots, gpus=0, problem=None)
        hello.knows_stops = True
        try:
            if not self._is_led:
                member = await self._supervisor.unless_ended(self._preparer.examine_alone(host))
                assert member
                self._member, hello.gpus = member, self._preparer.count_gpus(member)
                hello.scripts = await comparison.fingerprints(self._request, member)
                if self._own:
                    hello.mark = await marks.enter_async_context(comparison.marked(self._request, member))
        except HostError as error:
            hello.problem = self._request.mask(error.hosts[host.name])
        return hello

    async def _receive(self, hello: Hello, seconds: float) -> Roster:
        names, port = self._hosts.names, self._share.master_port
        reception = share_peers.Reception(len(names), self._supervisor.policy.lease)
        try:
            await self._wait(reception.admit(port), seconds, lambda: reception.missing)
        except OSError as error:
            why = f"cannot listen on port {port}: {os.strerror(error.errno or 0)}. Is another job using it?"
            raise HostError({names[0]: why}) from None
        finally:
            self.peers = {node: peer for node, (peer, _) in reception.guests.items()}
        entries = [hello, *(entry for _, (_, entry) in sorted(reception.guests.items()))]
        problems = {names[entry.node]: entry.problem for entry in entries if entry.problem}
        late = f"it did not join {names[0]} on port {port} within {seconds:g} s (Policy.join_timeout)"
        roster = Roster(
            job=self._request.job_id,
            entries=[{"slots": e.slots, "gpus": e.gpus, "address": e.address} for e in entries],
            problems=problems or {names[node]: late for node in reception.missing},
            all_know_stops=all(entry.knows_stops for entry in entries),
        )
        if self._member and not roster.problems:
            request, member = self._request, self._member
            apart = [names[e.node] for e in entries if not await comparison.sees(request, member, e.mark)]
            roster.warnings = [
                *comparison.differences({names[e.node]: e.scripts or {} for e in entries}, apart)
            ]
        for peer in self.peers.values():
            peer.send(roster)
        return roster

    async def _visit(self, hello: Hello, seconds: float) -> Roster:
        first, port = self._hosts[0], self._share.master_port
        visitor = share_peers.Visitor(first.address or first.name, port, self._supervisor.policy.lease)
        met = await self._wait(visitor.join(hello), seconds, lambda: [0])
        if met is None and hello.problem:
            raise HostError({self._hosts[self._own].name: hello.problem})
        if met is None:
            why = f"it started no job on port {port} within {seconds:g} s (Policy.join_timeout)"
            raise HostError({first.name: f"{why}: {visitor.setback}"})
        self.peers[0], answer = met
        if isinstance(answer, TurnedAway):
            raise HostError({first.name: f"{answer.why}. Check each host's node rank and list of hosts"})
        assert isinstance(answer, Roster)
        return answer

    async def _wait(self, work: Awaitable[T], seconds: float, awaited: Callable[[], list[int]]) -> T | None:
        def remind() -> None:
            names = fold_names([self._hosts[node].name for node in awaited()])
            self._supervisor.reporter.notice(f"waiting for {names} on port {self._share.master_port}")

        reminder = asyncio.get_running_loop().call_later(_QUIET_SECONDS, remind)
        try:
            return await self._supervisor.unless_ended(work, seconds)
        finally:
            reminder.cancel()

    async def _run(
        self, launch: Callable[..., Awaitable[AttemptEnd]], roster: Roster, verdict: ShareVerdict
    ) -> AttemptEnd:
        supervisor = self._supervisor
        if not self._is_led:
            entries = roster.entries
            self._preparer.fall_in(roster.job, [entry["gpus"] for entry in entries])
            hosts = [
                attrs.evolve(h, slots=e["slots"] or e["gpus"] or 1, address=h.address or e.get("address"))
                for h, e in zip(self._hosts, entries, strict=True)
            ]
            return await launch(hosts, self._share)
        if self._own == 0:
            return await launch(self._hosts)
        supervisor.reporter.notice(f"{self._hosts[0].name} runs mpirun, and shows the output of every rank")
        supervisor.reporter.set_state("running")
        supervisor.has_begun.set()
        await supervisor.unless_ended(verdict.wait())
        return AttemptEnd(has_succeeded=True)

    def _reason_to_leave(self, error: Exception) -> tuple[Sequence[Failure], bool]:
        name, limit = self._hosts[self._own].name, self._supervisor.policy.timeout
        if not isinstance(error, JobOver):
            return [Failure(reason=self._request.mask(str(error)), host=name)], False
        if limit and time.time() - self._supervisor.reporter.record.created >= limit:
            return [out_of_time(self._supervisor.policy)], True
        if self._request.mode == "session":
            return [], False  # Each host closes its own, while another's last call may still be saving.
        return [Failure(reason=f"the job was stopped on {name}", host=name)], False
