"""The agent's view of one rank: starting it, hearing from its hook, signalling it, its end."""

from __future__ import annotations

import contextlib
import os
import time

from ..protocol import rank as said
from ..protocol import reports
from ..protocol.keeper import Spawn
from ..protocol.parcel import Parcel
from ..protocol.stopmark import StopMark, stop_path
from . import nesting, processes
from .lean import signal
from .loop import Peer, close_all
from .output import MetricsPipe
from .pause import Visit
from .stack import StackRequest, without_our_frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    from ..protocol.orders import Launch
    from ..protocol.shapes import ProcessSettings, RankPlace, StreamName
    from .calls import Arrival
    from .context import Owner
    from .output import OutputPipe

    class Parent(Protocol):
        """The rank's group."""

        run: Owner
        order: Launch
        token: str
        program: list[str]
        cwd: str
        streams: dict[int, int | str]
        ranks: dict[int, Rank]

        def emit(self, news: reports.RunNews) -> None: ...
        def tell(self, text: str, warning: bool = False) -> None: ...
        def place_in(self, env: dict[str, str]) -> dict[str, str]: ...
        def pipe(self, rank: int | None, stream: StreamName) -> OutputPipe: ...
        def rank_exited(self, rank: Rank) -> None: ...


_LAST_WORDS_SECONDS = 2.0  # How long a rank that is already on its way out is left to finish by itself.
_STUCK_SECONDS = 5.0


class Rank:
    def __init__(self, group: Parent, number: int, env: dict[str, str]) -> None:
        self.group, self.number = group, number
        self.token = f"{group.token}/{number}"
        self.place: RankPlace = {"run": group.run.id, "role": group.order.process["role"], "rank": number}
        self.pid: int | None = None
        self.code: int | None = None
        self.is_started = self.is_in_call = False
        self.standin: Peer | None = None
        self.waited: float | None = None  # The answer to `ask_for_wait`.
        self._env = env
        self._pipes: list[OutputPipe] = []
        self._metrics: MetricsPipe | None = None
        self._stop_paths = {kind: stop_path(group.run.folder, self.token, kind) for kind in (False, True)}
        self._worker: Peer | None = None
        self._watcher: Peer | None = None
        self._stack_request: StackRequest | None = None
        self._calls: list[tuple[said.MakeCall, Arrival]] = []  # From before it listens.
        self._leaving_since: float | None = None
        self._traceback: str | None = None
        self._raised_at = 0.0
        self._signalled: list[int] | None = None
        self.visit = Visit(self)
        group.run.context.listeners[self.token] = self._hear

    @property
    def is_running(self) -> bool:
        return self.is_started and self.code is None

    @property
    def is_gone(self) -> bool:
        return not self.is_running and not any(map(processes.is_alive, self._signalled or ()))

    @property
    def _hook_folder(self) -> str:
        return os.path.join(self.group.run.context.folder, "_launchlib", "rank", "site")

    def start(self, env: dict[str, str], extra_fds: dict[int, int], inherit: ProcessSettings) -> None:
        group = self.group
        try:
            self._pipes.append(group.pipe(self.number, "stdout"))
            self._pipes.append(group.pipe(self.number, "stderr"))
            self._spawn(env, extra_fds, inherit)
            self.is_started = True
        finally:
            close_all(pipe.write_end for pipe in self._pipes)

    def _spawn(self, env: dict[str, str], extra_fds: dict[int, int], inherit: ProcessSettings) -> None:
        group, context = self.group, self.group.run.context
        own = {"stdout": self._pipes[0].write_end, "stderr": self._pipes[1].write_end}
        fds = {n: own[to] if isinstance(to, str) else to for n, to in group.streams.items()}
        env = {**env, **self._env}
        hook_folder = self._hook_folder
        env["PYTHONPATH"] = f"{hook_folder}:{env['PYTHONPATH']}" if "PYTHONPATH" in env else hook_folder
        setup, python, fds = group.order.backend_setup, group.order.warm_call, {**extra_fds, **fds}
        place = " ".join(map("=".join, group.place_in(env).items()))
        env["LAUNCHLIB_HOOK"] = "\n".join([context.address, self.token, group.run.folder, place, setup])
        if not os.path.basename(group.program[0]).startswith("python"):
            env = nesting.with_bash_env(env, hook_folder, group.run.folder)
        request = Spawn(
            argv=group.program, env=env, cwd=group.cwd, fds=fds, inherit=inherit, python=python, is_rank=True
        )
        group.run.spawn(request, self._spawned, self._exited)

    def call(self, message: said.MakeCall, arrival: Arrival) -> None:
        self.is_in_call = not message.is_the_end
        for path in self._stop_paths.values() if self.is_in_call else ():
            if os.access(path, os.F_OK):
                os.truncate(path, 0)  # A request to stop is for one of a session's calls.
        if self._worker:
            self._worker.send(message)
        else:
            self._calls.append((message, arrival))

    def hold_stop_checks(self, of_steps: bool) -> tuple[str, int, bool]:
        try:
            with contextlib.closing(StopMark(self._stop_paths[of_steps])) as mark:
                return self.place["role"], mark.hold(), mark.is_decided
        except OSError:  # The disk is full, which the rank reports.
            return self.place["role"], 0, False

    def release_stop_checks(self, limit: int) -> None:
        for path in self._stop_paths.values():  # Only the one that is held takes it.
            with contextlib.suppress(OSError), contextlib.closing(StopMark(path)) as mark:
                mark.release(limit)

    def deliver(self, number: int) -> bool:
        """Signal the rank once. A notification that nobody handles would kill it, and is withheld."""
        family = self._family()
        handlers = [pid for pid in family if processes.catches(pid, number)]
        if number in (signal.SIGUSR1, signal.SIGUSR2):
            targets = handlers[:1]
        else:
            targets = processes.through_shells(family[0]) if family else []
        processes.send(targets, number)
        return bool(targets)

    def terminate(self, grace: float) -> None:
        def signal_it() -> None:
            if self.is_running and self.pid and self._signalled is None:
                self._signalled = processes.through_shells(self.pid)
                processes.terminate(self._signalled)
                self.visit.leave()  # Its handler may want it to go on to a checkpoint.

        # A rank that is exiting may be the cause of the failure: keep its own exit code.
        patience = min(grace / 2, _LAST_WORDS_SECONDS) if self._leaving_since else 0
        loop = self.group.run.context.loop
        loop.later(patience, lambda: loop.when(lambda: self.pid or not self.is_running, grace, signal_it))

    def kill(self) -> None:
        if self.is_running and self._signalled is None:
            self._signalled = []
        processes.send(
            self._family() + list(filter(processes.is_alive, self._signalled or ())), signal.SIGKILL
        )

    def ask_for_stack(self) -> StackRequest:
        pid = self._hooked()
        self._stack_request = StackRequest(pid, self._dump_path(pid), self._watcher)
        return self._stack_request

    def tell_watcher(self, message: said.ToRank) -> None:
        if self._watcher:
            self._watcher.send(message)

    def find_hook(self) -> tuple[int, str]:
        """Its process, or 0, and the file that tells it to open the debugger."""
        pid = self._hooked()
        folder, name = os.path.split(self._dump_path(pid))
        return pid, os.path.join(folder, f"break-{name}")

    def paused(self, where: str | None) -> None:
        self._emit(reports.Paused(**self.place, where=where))

    def ask_for_wait(self) -> None:
        self.waited = 0.0
        if self._watcher and not self._watcher.closed:
            self.waited = None
            self._watcher.send(said.TimeTheWait())

    def describe(self) -> str:
        state = processes.status(self.pid) if self.pid else {}
        text = f"{state['Name']}, {state['State'][2:].strip('()')}" if state else "starting"
        why = None if self._hooked() else nesting.why_unhooked(self._family())
        return f"{text}; {why}" if why else text

    def close(self) -> None:
        del self.group.run.context.listeners[self.token]
        self._calls.clear()
        self.visit.close()
        if self._metrics:
            self._metrics.close()
        for peer in (self.standin, self._worker, self._watcher):
            if peer:
                peer.close()

    def _family(self) -> list[int]:
        return [self.pid, *processes.descendants(self.pid)] if self.pid and self.is_running else []

    def _hooked(self) -> int:
        """The innermost process that has the hook, or 0."""
        hooked = (pid for pid in reversed(self._family()) if os.path.exists(self._dump_path(pid)))
        return next((pid for pid in hooked if processes.catches(pid, signal.SIGURG)), 0)

    def _launcher_among(self, family: list[int]) -> str | None:
        ranks = self.group.order.process["ranks"]
        return nesting.separate_worlds(family, self._hook_folder) or nesting.own_workers(family, ranks)

    def _dump_path(self, pid: int) -> str:
        return os.path.join(self.group.run.folder, f"stack-{self.token.replace('/', '-')}-{pid}")

    def _crash(self) -> str | None:
        prefix = os.path.basename(self._dump_path(0))[:-1]
        with contextlib.suppress(OSError):
            for name in os.listdir(self.group.run.folder):
                path = os.path.join(self.group.run.folder, name)
                dump = processes.read_text(path) if name.startswith(prefix) else ""
                if "Fatal Python error" in dump:
                    return without_our_frames(dump[dump.index("Fatal Python error") :])
        return None

    def _exception_behind(self, code: int) -> str | None:
        """A wrapper script may have carried on after it, and failed for another reason."""
        is_recent = time.monotonic() - self._raised_at < _STUCK_SECONDS
        return self._traceback if is_recent and 0 < code < 128 else None

    def _emit(self, news: reports.RunNews) -> None:
        self._drain_pipes()
        self.group.emit(news)

    def _drain_pipes(self) -> None:
        for pipe in filter(None, [*self._pipes, self._metrics]):
            pipe.drain()

    def _spawned(self, pid: int) -> None:
        self.pid = pid
        self._emit(reports.Started(**self.place, pid=pid))
        # One rank speaks for its host. What only rank 0 starts is no separate world.
        process = self.group.order.process
        if self.number and self.number == process["ranks"][-1] and not process["service"]:
            nesting.watch(self.group.run.context.loop, self._family, self._launcher_among, self.group.tell)
        if self._signalled is not None:  # Its grace ran out before it had a process to kill.
            self.kill()

    def _exited(self, code: int) -> None:
        if self._worker:
            self._worker.drain()  # The end of its value may have been held back.
        self.code = code
        is_foreign_kill = code in (-signal.SIGKILL, 128 + signal.SIGKILL) and self._signalled is None
        news = reports.Exited(
            **self.place,
            code=code,
            at=self._leaving_since or time.monotonic(),
            stopped=self._signalled is not None,
            traceback=(self._crash() or self._exception_behind(code)) if code else None,
            out_of_memory=self.group.run.context.memory.recent_kill() if is_foreign_kill else None,
        )
        if os.path.exists(path := self._stop_paths[False]):
            with contextlib.suppress(OSError), contextlib.closing(StopMark(path)) as mark:
                news.was_told_to_stop = mark.has_turned_true
        self._emit(news)
        self.group.rank_exited(self)

    def _hear(self, peer: Peer, message: said.ToAgent) -> None:
        if isinstance(message, said.Watches):
            if self._watcher:  # That of a wrapper script's earlier command.
                self._watcher.close()
            self._watcher, peer.on_message = peer, lambda later: later.deliver(self)
            if message.pid != self.pid:  # Its exception is no longer the rank's once it has gone.
                peer.on_close = lambda: said.HoldsException().deliver(self)
        elif isinstance(message, said.Prompts):
            self.visit.begin(peer, message)
        elif isinstance(message, said.AwaitsCalls):
            self._worker, peer.on_message = peer, lambda later: later.deliver(self)
            while self._calls:
                call, _arrival = self._calls.pop(0)
                peer.send(call)
        else:
            message.deliver(self)
            peer.close()  # The hook waits for this, so its report always comes before its exit.

    @said.Returns.handler
    def _returns(self, message: said.Returns) -> None:
        uplink, worker = self.group.run.context.uplink, self._worker
        news = reports.Replied(**self.place, reply=message.reply, blob=message.blob)
        if message.size:
            news.size = message.size
        for parcel in map(Parcel, message.fds.values()):
            news.ticket = uplink.hatch.put(parcel) if uplink.hatch else 0
            news.blob = b"" if news.ticket else b"".join(parcel.pieces())
        if message.reply:
            self.is_in_call = False
            self._drain_pipes()
            is_last = not any(rank.is_in_call for rank in self.group.ranks.values())
            (uplink.send if is_last else uplink.send_soon)(news)
            return
        uplink.send(news)
        if worker and uplink.is_congested:  # The rest waits in the rank, which has it in memory anyway.
            worker.pause()
            uplink.loop.when(lambda: not uplink.is_congested, float("inf"), worker.listen, pause=0.005)

    @said.LogsMetrics.handler
    def _logs_metrics(self, message: said.LogsMetrics) -> None:
        if self._metrics:  # That of a wrapper script's earlier command.
            self._metrics.close()
        self._metrics = MetricsPipe(
            self.group.run.context.uplink,
            lambda data: reports.Wrote(**self.place, stream="metrics", blob=data),
            (message.fds[0], -1),
        )
        self._metrics.drain()

    @said.Remarks.handler
    def _remarks(self, message: said.Remarks) -> None:
        self._emit(reports.Remarked(run=self.group.run.id, text=message.text, warning=message.warning))

    @said.WasWarned.handler
    def _was_warned(self, message: said.WasWarned) -> None:
        self._emit(reports.WantsStop(run=self.group.run.id, signal=message.signal))

    @said.HasCollectives.handler
    def _has_collectives(self, message: said.HasCollectives) -> None:
        if self._stack_request:
            self._stack_request.hear(message)

    @said.HasWaited.handler
    def _has_waited(self, message: said.HasWaited) -> None:
        self.waited = message.seconds

    @said.HoldsException.handler
    def _holds_exception(self, held: said.HoldsException) -> None:
        if self.is_running and self._signalled is None:
            news = reports.CleaningUp(
                **self.place, at=time.monotonic(), traceback=held.traceback, blob=held.blob
            )
            news.is_fatal, news.is_slow, news.stuck_in = held.is_fatal, held.is_slow, held.stuck_in
            self._emit(news)

    @said.Uncaught.handler
    def _uncaught(self, message: said.Uncaught) -> None:
        self._traceback, self._raised_at = message.traceback, self._note_leaving(message.pid)
        news = reports.Raised(
            **self.place, at=self._raised_at, traceback=message.traceback, blob=message.blob
        )
        if message.pid == self.pid:
            self._fail(message.pid, news)
        else:  # A wrapper script may tolerate one failed Python command, but not one stuck in its exit.
            self.group.run.context.loop.later(_STUCK_SECONDS, lambda: self._fail(message.pid, news))

    @said.Exiting.handler
    def _exiting(self, message: said.Exiting) -> None:
        self._traceback = None
        news = reports.Stuck(**self.place, at=self._note_leaving(message.pid), code=message.code)
        if message.code:
            self.group.run.context.loop.later(_STUCK_SECONDS, lambda: self._fail(message.pid, news))

    def _note_leaving(self, pid: int) -> float:
        now = time.monotonic()
        if pid == self.pid and self._leaving_since is None:
            self._leaving_since = now
        return now

    def _fail(self, pid: int, news: reports.RankIncident) -> None:
        if self.is_running and (pid == self.pid or processes.is_alive(pid)):
            news.stopped = self._signalled is not None
            self._emit(news)
            self.group.run.has_failed = True
