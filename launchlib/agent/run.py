"""One attempt of one job on this host: its keeper, its groups, and how it is stopped."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import time

from . import environment, processes
from .group import Group

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from .keepers import KeeperLink
    from .main import Agent
    from .rank import Rank
    from .wire import Message

    Reply = Callable[[Message], None]

_STACK_SECONDS = 2.0
_PIPELINE_SECONDS = 0.2
_KEEPER_SECONDS = 12.0  # Longer than a keeper's own patience with a process that cannot be killed.


def keeper_was_killed(run: str, at: float) -> Message:
    report = {"op": "broke", "run": run, "role": None, "what": "launchlib's keeper process"}
    return {**report, "code": None, "detail": "was killed", "at": at}


def shared_memory_of(agent_folder: str, run: str) -> str:
    return f"/dev/shm/{os.path.basename(agent_folder)}-{run}"


class Run:
    """Methods named ``on_*`` are the controller's orders."""

    def __init__(self, agent: Agent, order: Message, reply: Reply) -> None:
        self.agent = agent
        self.id: str = order["run"]
        self.folder = os.path.join(agent.folder, self.id)
        self.groups: dict[str, Group] = {}
        self.has_failed = self.is_closed = False
        self._grace: float = order["grace"]
        # Zero, for a job that may start again elsewhere: two attempts must never write at once.
        self._orphan_grace: float = order["orphan_grace"]
        self._deadline: float | None = None
        self._is_closing = self._is_ending_alone = False
        self._memory_folder = shared_memory_of(agent.folder, self.id)
        self._names = itertools.count()
        self._children: dict[str, tuple[Callable[[int], object], Callable[[int], object]]] = {}
        self._stack_askers: list[Reply] = []
        self._keeper: KeeperLink | None = None
        self._keeper_left_at: float | None = None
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
            keeper.peer.send({"op": "configure", "grace": self._orphan_grace, "folders": folders})
            reply({"why_cold": why_cold})

        wish = order["warm"]
        if wish:
            agent.keepers.warm({**wish, "env": environment.compose(wish["environment"], wish["cwd"])}, opened)
        else:
            opened(agent.keepers.cold(), None)

    @property
    def is_stopping(self) -> bool:
        return self._deadline is not None

    def on_launch(self, order: Message, blob: bytes, reply: Reply) -> None:
        if not self.is_stopping:
            group = self.groups[order["role"]] = Group(self, order)
            group.start()

    def on_daemon(self, order: Message, blob: bytes, reply: Reply) -> None:
        if not self.is_stopping:
            self.groups[order["role"]].start_daemon(order["command"])

    def on_release(self, order: Message, blob: bytes, reply: Reply) -> None:
        if not self.is_stopping:
            self.groups[order["role"]].release(everywhere=True)

    def on_call(self, order: Message, blob: bytes, reply: Reply) -> None:
        for rank in self._ranks(order["ranks"]):
            rank.call(blob)

    def on_signal(self, order: Message, blob: bytes, reply: Reply) -> None:
        running = [rank for rank in self._ranks(order["ranks"]) if rank.code is None]
        reply({"missed": [rank.number for rank in running if not rank.deliver(order["number"])]})

    def on_stacks(self, order: Message, blob: bytes, reply: Reply) -> None:
        self._stack_askers.append(reply)
        if len(self._stack_askers) > 1:
            return  # They share the dump that is under way: a second would overwrite it.
        requests = {rank: rank.ask_for_stack() for rank in self._ranks() if rank.is_running}

        def are_complete() -> bool:
            return not [request for request in requests.values() if not request.poll()]

        def answer() -> None:
            rows = [
                [r.group.spec["role"], r.number, asked.text, r.describe(), asked.collectives or []]
                for r, asked in requests.items()
            ]
            while self._stack_askers:
                self._stack_askers.pop()({"stacks": rows})

        self.agent.loop.when(are_complete, _STACK_SECONDS, answer)

    def on_stop(self, order: Message, blob: bytes, reply: Reply) -> None:
        self._stop(self._grace, lambda: reply({}))

    def on_close(self, order: Message, blob: bytes, reply: Reply) -> None:
        self.end()
        self.agent.loop.when(lambda: self.is_closed, float("inf"), lambda: reply({}))

    def end(self, orphaned: bool = False, late: float = 0) -> None:
        """Stop the ranks if they still run, then everything else. ``late`` comes off an orphan's grace."""
        self._stop(max(0.0, self._orphan_grace - late) if orphaned else self._grace, self._wind_down)

    def failed_here(self) -> None:
        self.has_failed = True

    def carry_on_alone(self) -> None:
        """Do what the controller of a detached job would have ordered, as far as this host can tell."""
        for group in self.groups.values():
            group.release(everywhere=False)
        workers = [group for group in self.groups.values() if not group.spec["service"]]
        is_done = bool(workers) and not any(group.is_needed for group in workers)

        def end_with(stacks: Message) -> None:
            self.agent.uplink.send({"op": "last_stacks", "run": self.id, **stacks})
            self.end()

        if (self.has_failed or is_done or self.is_stopping) and not self._is_ending_alone:
            self._is_ending_alone = True
            self.on_stacks({}, b"", end_with)

    def spawn(
        self,
        request: Message,
        fds: dict[int, int],
        spawned: Callable[[int], object],
        exited: Callable[[int], object],
    ) -> None:
        assert self._keeper
        name = str(next(self._names))
        self._children[name] = (spawned, exited)
        self._keeper.peer.send(
            {**request, "op": "spawn", "name": name, "numbers": list(fds)}, fds=[*fds.values()]
        )

    def hold(self, descriptor: int) -> None:
        assert self._keeper
        self._keeper.peer.send({"op": "hold"}, fds=[descriptor])

    def shared_memory(self) -> str:
        with contextlib.suppress(OSError):
            os.mkdir(self._memory_folder, 0o700)
        return self._memory_folder if os.path.isdir(self._memory_folder) else self.folder

    def _ranks(self, numbers: list[int] | None = None) -> list[Rank]:
        everyone = [rank for group in self.groups.values() for rank in group.ranks.values()]
        return [rank for rank in everyone if numbers is None or rank.number in numbers]

    def _stop(self, grace: float, then: Callable[[], object]) -> None:
        ranks, loop = self._ranks(), self.agent.loop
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
        order = {"op": "close", "deadline": self._deadline}
        self.agent.loop.later(_PIPELINE_SECONDS * has_pipeline, lambda: keeper.peer.send(order))

        def kill_a_stuck_keeper() -> None:
            if not self.is_closed and keeper.pid:
                processes.send([keeper.pid], signal.SIGKILL)

        grace_left = max(0.0, (self._deadline or 0) - time.monotonic())
        self.agent.loop.when(lambda: self.is_closed, grace_left + _KEEPER_SECONDS, kill_a_stuck_keeper)

    def _hear_keeper(self, message: Message) -> None:
        if message["op"] == "spawned":
            self._children[message["name"]][0](message["pid"])
        else:
            self._children.pop(message["name"])[1](message["code"])

    def _keeper_gone(self) -> None:
        if not self._is_closing:
            self.agent.uplink.send(keeper_was_killed(self.id, self._keeper_left_at or time.monotonic()))
        self._finish()

    def _finish(self) -> None:
        self.is_closed = self._is_closing = True
        self._deadline = time.monotonic()
        for group in self.groups.values():
            group.close()
        for folder in (self.folder, self._memory_folder):
            processes.remove_tree(folder)
        self.agent.run_closed(self)
