"""One attempt of one job on this host: its keeper, its groups, and how it is stopped."""

from __future__ import annotations

import contextlib
import itertools
import os
import time

from ..protocol import orders
from ..protocol.keeper import KeepOpen, Prepare, Reaped, Spawn, Spawned, Sweep
from ..protocol.rank import AbortGroups
from ..protocol.reports import Broke, LastStacks
from . import processes
from .calls import Arrival
from .environment import in_words
from .group import Group
from .guard import shared_memory_of
from .lean import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Sequence

    from ..protocol.shapes import Missed, StackRows
    from .context import AgentContext
    from .keepers import KeeperLink, Keepers
    from .rank import Rank

_STACK_SECONDS = 2.0
_WAIT_SECONDS = 0.5  # A rank that holds the GIL does not answer, nor does it wait.
_PIPELINE_SECONDS = 0.2
_KEEPER_SECONDS = 12.0  # Longer than a keeper's own patience with a process that cannot be killed.


def keeper_was_killed(run: str, at: float) -> Broke:
    return Broke(run=run, role=None, what="launchlib's keeper process", code=None, detail="was killed", at=at)


class Run:
    def __init__(
        self, context: AgentContext, order: orders.OpenRun, on_closed: Callable[[str], None]
    ) -> None:
        self._opening = order
        self.context, self.id, self._on_closed = context, order.run, on_closed
        self.folder = os.path.join(context.folder, self.id)
        self.groups: dict[str, Group] = {}
        self.has_failed = self.is_closed = False
        self._grace, self._orphan_grace = order.grace, order.orphan_grace
        self._deadline: float | None = None
        self._is_closing = self._is_ending_alone = self._closes_when_done = False
        self._memory_folder = shared_memory_of(context.folder, self.id)
        self._names = itertools.count()
        self._children: dict[str, tuple[Callable[[int], object], Callable[[int], object]]] = {}
        self._stack_askers: list[Callable[[StackRows], object]] = []
        self._hold: orders.HoldStopChecks | None = None
        self._keeper: KeeperLink | None = None
        self._keeper_left_at: float | None = None
        self._is_broken = False
        self._arrival = Arrival()

    def open(self, keepers: Keepers) -> None:
        context, order = self.context, self._opening
        os.mkdir(self.folder)

        def opened(keeper: KeeperLink, why_cold: str | None) -> None:
            if self.is_closed:
                keeper.discard()
                return
            self._keeper = keeper
            keeper.on_message, keeper.on_gone = self._hear_keeper, self._keeper_gone
            clear_up = keeper.peer.on_close

            def note_the_time() -> None:
                self._keeper_left_at = time.monotonic()  # Peers notice long before the clearing up is done.
                clear_up()

            keeper.peer.on_close = note_the_time
            folders = [self.folder, self._memory_folder]
            keeper.peer.send(Prepare(grace=self._orphan_grace, folders=folders))
            context.uplink.answer(order, why_cold)

        if order.warm:
            keepers.warm(order.warm, opened)
        else:
            opened(keepers.cold(), None)

    @property
    def is_stopping(self) -> bool:
        return self._deadline is not None

    def fail(self, error: Exception) -> None:
        """The agent's own work for this run went wrong, as on a full disk. Other runs go on."""
        if self._keeper is None:
            self.context.uplink.refuse(self._opening, in_words(error))
        elif not (self._is_broken or self.is_stopping):
            what, detail = "launchlib's agent", f"could not run the job: {in_words(error)}"
            self.context.uplink.send(
                Broke(run=self.id, role=None, what=what, code=None, detail=detail, at=time.monotonic())
            )
        self.has_failed = self._is_broken = True

    @orders.Launch.handler
    def _launch(self, order: orders.Launch) -> None:
        if not self.is_stopping:
            group = self.groups[order.process["role"]] = Group(self, len(self.groups), order)
            group.start()

    @orders.StartDaemon.handler
    def _start_daemon(self, order: orders.StartDaemon) -> None:
        if not self.is_stopping:
            self.groups[order.role].start_daemon(order.command)

    @orders.Release.handler
    def _release(self, order: orders.Release) -> None:
        if not self.is_stopping:
            self.groups[order.role].release(everywhere=True)

    @orders.CloseWhenDone.handler
    def _close_when_done(self, order: orders.CloseWhenDone) -> None:
        self._closes_when_done = True
        self._close_if_done()

    def _close_if_done(self) -> None:
        if self._closes_when_done and not (self.is_stopping or self.has_failed):
            for group in self.groups.values():
                group.release(everywhere=True)
            if not any(group.is_needed for group in self.groups.values()):
                self.end()

    @orders.CallPiece.handler
    def _take_piece(self, order: orders.CallPiece) -> None:
        self._arrival.add(order)

    @orders.PassCall.handler
    def _pass_call(self, order: orders.PassCall) -> None:
        arrival, self._arrival = self._arrival, Arrival()
        message = arrival.complete(order, self.context.uplink.hatch)
        for rank in self._ranks(order.ranks):
            rank.call(message, arrival)

    @orders.SendSignal.handler
    def _send_signal(self, order: orders.SendSignal) -> None:
        chosen = (rank for rank in self._ranks(order.ranks) if order.role in (None, rank.place["role"]))
        running = [rank for rank in chosen if rank.code is None]
        missed: Missed = {"missed": [rank.number for rank in running if not rank.deliver(order.number)]}
        self.context.uplink.answer(order, missed)

    @orders.HoldStopChecks.handler
    def _hold_stop_checks(self, order: orders.HoldStopChecks) -> None:
        def give_up() -> None:
            if self._hold is order and not self.is_closed:
                orders.ReleaseStopChecks(run=self.id, limits={}).deliver(self)

        self._hold = order
        self.context.loop.later(orders.HOLD_SECONDS, give_up)
        rows = [
            rank.hold_stop_checks(order.of_steps) for rank in self._ranks(order.ranks) if rank.code is None
        ]
        self.context.uplink.answer(order, rows)

    @orders.ReleaseStopChecks.handler
    def _release_stop_checks(self, order: orders.ReleaseStopChecks) -> None:
        self._hold = None
        for rank in self._ranks():
            rank.release_stop_checks(order.limits.get(rank.place["role"], 0))

    @orders.TakeStacks.handler
    def _on_take_stacks(self, order: orders.TakeStacks) -> None:
        self._take_stacks(lambda rows: self.context.uplink.answer(order, rows))

    @orders.DebugRank.handler
    def _debug_rank(self, order: orders.DebugRank) -> None:
        visit, context = self.groups[order.role].ranks[order.rank].visit, self.context
        visit.carry_out(order.action, order.line)
        if order.ask:
            context.loop.when(
                visit.has_news, orders.LISTEN_SECONDS, lambda: context.uplink.answer(order, visit.take_news())
            )

    @orders.AbortRankGroups.handler
    def _abort_groups(self, order: orders.AbortRankGroups) -> None:
        for rank in self._ranks():
            rank.tell_watcher(AbortGroups(recovery=order.recovery))

    @orders.TimeWaits.handler
    def _time_waits(self, order: orders.TimeWaits) -> None:
        ranks = [rank for rank in self._ranks() if rank.is_running]
        for rank in ranks:
            rank.ask_for_wait()
        self.context.loop.when(
            lambda: all(rank.waited is not None for rank in ranks),
            _WAIT_SECONDS,
            lambda: self.context.uplink.answer(order, max((rank.waited or 0 for rank in ranks), default=0)),
        )

    @orders.StopRanks.handler
    def _stop_ranks(self, order: orders.StopRanks) -> None:
        self._stop(self._grace, lambda: self.context.uplink.answer(order, None))

    @orders.CloseRun.handler
    def _close(self, order: orders.CloseRun) -> None:
        self.end()
        context = self.context
        context.loop.when(lambda: self.is_closed, float("inf"), lambda: context.uplink.answer(order, None))

    def _take_stacks(self, then: Callable[[StackRows], object]) -> None:
        self._stack_askers.append(then)
        if len(self._stack_askers) > 1:
            return  # They share the dump that is under way: a second would overwrite it.
        requests = {rank: rank.ask_for_stack() for rank in self._ranks() if rank.is_running}

        def are_complete() -> bool:
            return not [request for request in requests.values() if not request.poll()]

        def answer() -> None:
            rows = [
                (rank.place["role"], rank.number, asked.text, rank.describe(), asked.collectives or [])
                for rank, asked in requests.items()
            ]
            while self._stack_askers:
                self._stack_askers.pop()({"stacks": rows})

        self.context.loop.when(are_complete, _STACK_SECONDS, answer)

    def end(self, orphaned: bool = False, late: float = 0) -> None:
        """Stop the ranks if they still run, then everything else. ``late`` comes off an orphan's grace."""
        self._stop(max(0.0, self._orphan_grace - late) if orphaned else self._grace, self._wind_down)

    def carry_on_alone(self) -> None:
        """Do what the controller of a detached job would have ordered, as far as this host can tell."""
        for group in self.groups.values():
            group.release(everywhere=False)
        for rank in self._ranks():
            if rank.visit.is_attended:
                rank.visit.leave()
        workers = [group for group in self.groups.values() if not group.process["service"]]
        is_done = bool(workers) and not any(group.is_needed for group in workers)

        def end_with(rows: StackRows) -> None:
            self.context.uplink.send(LastStacks(run=self.id, stacks=rows["stacks"]))
            self.end()

        if (self.has_failed or is_done or self.is_stopping) and not self._is_ending_alone:
            self._is_ending_alone = True
            self._take_stacks(end_with)

    def spawn(
        self, request: Spawn, spawned: Callable[[int], object], exited: Callable[[int], object]
    ) -> None:
        assert self._keeper
        request.name = str(next(self._names))
        self._children[request.name] = (spawned, exited)
        self._keeper.peer.send(request)

    def hold(self, descriptor: int) -> None:
        assert self._keeper
        self._keeper.peer.send(KeepOpen(fds={0: descriptor}))

    def shared_memory(self) -> str:
        with contextlib.suppress(OSError):
            os.mkdir(self._memory_folder, 0o700)
        return self._memory_folder if os.path.isdir(self._memory_folder) else self.folder

    def _ranks(self, numbers: Sequence[int] | None = None) -> list[Rank]:
        everyone = [rank for group in self.groups.values() for rank in group.ranks.values()]
        return [rank for rank in everyone if numbers is None or rank.number in numbers]

    def _stop(self, grace: float, then: Callable[[], object]) -> None:
        ranks, loop = self._ranks(), self.context.loop
        if self._deadline is None:
            for rank in ranks:
                rank.terminate(grace)
        self._deadline = deadline = min(self._deadline or float("inf"), time.monotonic() + grace)

        def are_gone() -> bool:
            return self.is_closed or all(rank.is_gone for rank in ranks)

        def kill_the_rest() -> None:
            for rank in ranks if not self.is_closed else ():
                rank.kill()
            loop.when(are_gone, 5, then)

        loop.when(are_gone, deadline - time.monotonic(), kill_the_rest)

    def _wind_down(self) -> None:
        keeper = self._keeper
        if self._is_closing:
            return
        self._is_closing = True
        if keeper is None:
            self._finish()
            return
        has_pipeline = any(group.shell_is_running for group in self.groups.values())
        for group in self.groups.values():
            group.wind_down()
        order = Sweep(deadline=self._deadline or 0)
        self.context.loop.later(_PIPELINE_SECONDS * has_pipeline, lambda: keeper.peer.send(order))

        def kill_a_stuck_keeper() -> None:
            if not self.is_closed and keeper.pid:
                processes.send([keeper.pid], signal.SIGKILL)

        grace_left = max(0.0, (self._deadline or 0) - time.monotonic())
        self.context.loop.when(lambda: self.is_closed, grace_left + _KEEPER_SECONDS, kill_a_stuck_keeper)

    def _hear_keeper(self, message: Spawned | Reaped) -> None:
        if isinstance(message, Spawned):
            self._children[message.name][0](message.pid)
        else:
            self._children.pop(message.name)[1](message.code)
            self._close_if_done()

    def _keeper_gone(self) -> None:
        if not self._is_closing:
            self.context.uplink.send(keeper_was_killed(self.id, self._keeper_left_at or time.monotonic()))
        self._finish()

    def _finish(self) -> None:
        self.is_closed = self._is_closing = True
        self._deadline, self._arrival = time.monotonic(), Arrival()
        for group in self.groups.values():
            group.close()
        for folder in (self.folder, self._memory_folder):
            processes.remove_tree(folder)
        self._on_closed(self.id)
