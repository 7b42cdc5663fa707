"""Which attempts a job makes, when each node starts its own share and they agree in etcd."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import attrs

from launchlib.controller.course import AttemptEnd
from launchlib.controller.modes.candidates import rehearse
from launchlib.controller.preparing.preparer import Preparer
from launchlib.controller.supervisor import Supervisor
from launchlib.controller.waiting import in_background
from launchlib.elastic import lookout
from launchlib.elastic.membership import Membership
from launchlib.elastic.protocol import Node, Round, shorten
from launchlib.elastic.rules import GiveUp
from launchlib.errors import HostError
from launchlib.failure import Failure
from launchlib.planning.request import Request
from launchlib.protocol.orders import StopRanks
from launchlib.spec.hosts import Host, Share

T = TypeVar("T")

_CAUSE_SECONDS = 2.0  # For the node whose rank failed first to say so, before one that only lost a peer.


class EtcdNode:
    def __init__(self, supervisor: Supervisor, request: Request, preparer: Preparer) -> None:
        self._supervisor, self._request, self._preparer = supervisor, request, preparer
        assert request.elastic and request.elastic.job_id
        self._own, self._elastic, self._job_id = request.hosts[0], request.elastic, request.elastic.job_id
        self._membership: Membership
        self._watching: asyncio.Task[None] | None = None
        self._threads = ThreadPoolExecutor(3)  # Its calls block for hours, so not the loop's own few threads.
        self._loop = asyncio.get_running_loop()

    async def run(self) -> AttemptEnd:
        supervisor, policy = self._supervisor, self._request.policy
        gpus = await supervisor.unless_ended(self._get_ready()) or 0
        with lookout.Post() as post:
            self._membership = membership = Membership(
                self._elastic,
                lease=policy.lease,
                grace=policy.grace,
                restarts=policy.restarts,
                slots=self._own.slots or gpus or 1,
                gpus=gpus,
                name=self._own.name,
                log=lambda line: self._loop.call_soon_threadsafe(supervisor.tell, line),
                post=post.port,
            )
            try:
                await post.open(membership.id)
                with in_background(self._leave_when_stopped()):
                    await supervisor.unless_ended(self._blocking(membership.join))
                    supervisor.has_begun.set()
                    return await self._take_part()
            finally:
                self._look_out_for(None)
                membership.leave()
                membership.stopped()
                await self._blocking(membership.close)
                self._threads.shutdown(wait=False)

    async def _get_ready(self) -> int:
        """A node joins only once it is sure to start, and to start quickly. Gives its number of GPUs."""
        await rehearse(self._request, self._preparer, [self._own])
        return self._preparer.count_gpus(await self._preparer.examine_alone(self._own))

    async def _take_part(self) -> AttemptEnd:
        supervisor, outcome = self._supervisor, AttemptEnd()
        while True:
            supervisor.waiting("")
            step = await supervisor.unless_ended(self._blocking(self._membership.next_round))
            if isinstance(step, Round):
                outcome = await self._play(step)
            elif isinstance(step, GiveUp):
                return _given_up(outcome, step)
            elif step:
                if not outcome.has_succeeded:
                    supervisor.reporter.set_agents({})  # None of the last attempt's ranks were here.
                    supervisor.tell("the job has succeeded on other nodes")
                return AttemptEnd(has_succeeded=True)

    async def _play(self, current: Round) -> AttemptEnd:
        supervisor, membership, called_off = self._supervisor, self._membership, asyncio.Event()
        share = Share(current.rank_of(membership.id), current.master_port)
        self._look_out_for(current.members[share.node_rank - 1])
        self._preparer.fall_in(self._job_id, [node.gpus for node in current.members])
        with in_background(self._watch(called_off)), in_background(self._keep_the_deadline()):
            try:
                outcome = await supervisor.attempt(
                    self._request,
                    self._preparer,
                    current.attempt,
                    self._hosts_of(current, share.node_rank),
                    share,
                    called_off=called_off,
                    on_cause=lambda cause: membership.failed(str(cause)),
                )
            except HostError as error:
                outcome = AttemptEnd(failures=[Failure(reason=supervisor.reporter.mask(str(error)))])
            if outcome.has_succeeded:
                membership.succeeded()
                return outcome
            if outcome.lost:
                await asyncio.sleep(max(outcome.lost.values()) - time.monotonic())
            elif outcome.failures:
                await supervisor.unless_ended(called_off.wait(), _CAUSE_SECONDS)
                membership.failed(str(outcome.failures[0]))
            if supervisor.is_stopping.is_set():
                membership.leave()
            membership.stopped()
        return outcome

    def _look_out_for(self, node: Node | None) -> None:
        """Beyond the attempt, whose ranks may crash a moment before that node's end shows."""

        async def watch(node: Node) -> None:
            if await lookout.see_end(node.id, node.address, node.post):
                self._membership.saw_end(node.id)

        if self._watching:
            self._watching.cancel()
        if node and node.post and node.id != self._membership.id:
            self._watching = asyncio.ensure_future(watch(node))

    async def _watch(self, called_off: asyncio.Event) -> None:
        if reason := await self._blocking(self._membership.wait_over):
            self._supervisor.tell(f"stopping: {reason}")
            called_off.set()

    async def _keep_the_deadline(self) -> None:
        """From then on the others count this node's grace, so there is no time for evidence or stacks."""
        while (left := self._membership.safe_until - time.monotonic()) > 0:
            await asyncio.sleep(min(left, 1.0))
        if attempt := self._supervisor.current:
            for link in attempt.links.values():
                link.send(StopRanks(run=attempt.run))

    async def _leave_when_stopped(self) -> None:
        await self._supervisor.is_stopping.wait()
        self._membership.leave()

    def _hosts_of(self, current: Round, own_rank: int) -> list[Host]:
        hosts, taken = [], {self._own.name}
        for rank, node in enumerate(current.members):
            if rank == own_rank:
                hosts.append(attrs.evolve(self._own, slots=node.slots, address=node.address))
            else:
                name = f"{node.name}+{rank}" if node.name in taken else node.name
                taken.add(name)
                hosts.append(Host(name, node.slots, address=node.address))
        return hosts

    def _blocking(self, function: Callable[[], T]) -> asyncio.Future[T]:
        return self._loop.run_in_executor(self._threads, function)


def _given_up(own: AttemptEnd, verdict: GiveUp) -> AttemptEnd:
    """This node has the details only if the last cause lay here."""
    if not verdict.short:
        cause = verdict.history[-1].cause
        if not (own.failures and cause.endswith(shorten(str(own.failures[0])))):
            own = AttemptEnd(failures=[Failure(reason=cause)], stacks=own.stacks)
    return own.giving_up(verdict)
