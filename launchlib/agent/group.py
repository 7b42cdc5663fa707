"""One role of one attempt on this host: its shell text, its engine and its ranks.

The shell and the engine start stand-ins, never the user's program. A stand-in reports the arguments,
variables and descriptors that it was given, and the keeper starts the real process with them. So the
agent knows each rank's true exit status, no engine rewrites an argument or cuts the grace short, and a
rank can be forked warm.
"""

from __future__ import annotations

import os
import resource
import time

from ..protocol.keeper import Spawn
from ..protocol.rank import StandsIn, ToAgent
from ..protocol.reports import Broke, Finished, Incident, Remarked, RunNews, WantsDaemon, Wrote
from . import environment, mpi, nesting, processes
from .lean import signal
from .loop import Peer, close_all
from .output import OutputPipe
from .place import PLACE
from .rank import Rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from ..protocol.orders import Launch
    from ..protocol.shapes import StreamName, WarmCall
    from .context import Owner

_ENGINE_START_SECONDS = 600
# torchrun would count its own restarts, of which there are none.
_RESTART_VARIABLES = ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS")


class Group:
    def __init__(self, run: Owner, index: int, order: Launch) -> None:
        self.run, self.order, self.process = run, order, order.process
        self.token, self._role, self._via = f"{run.id}/{index}", order.process["role"], order.process["via"]
        self.program, self.cwd = order.process["program"], order.process["cwd"]
        # Each standard stream of a rank: its own pipe by name, or the descriptor that the shell redirected.
        self.streams: dict[int, int | str] = {0: run.context.null, 1: "stdout", 2: "stderr"}
        env = {**environment.compose(order.recipe, self.cwd), "PWD": self.cwd}
        self._env = mpi.with_mpich_alias(env, os.path.join(run.folder, f"lib-{index}"))
        self._inherit = environment.settings(order.recipe, self.cwd)
        self._pipes: list[OutputPipe] = []
        self._shell_pipes: dict[str, OutputPipe] = {}
        self._entry: Peer | None = None
        self._entry_fds: list[int] = []
        # The shell, the engine and mpirun's daemon, while they run.
        self._helpers: dict[str, int | None] = {}
        self._secrets = [self._env[name] for name in self.process["secrets"] if self._env.get(name)]
        self._daemon_command: list[str] | None = None
        self._remote_shells: list[Peer] = []
        self._has_begun = self._is_released = self.is_finished = False
        self.ranks = {  # Last, since they begin to listen.
            number: Rank(self, number, env)
            for number, env in zip(order.process["ranks"], order.rank_variables)
        }
        run.context.listeners[self.token] = self._hear

    @property
    def shell_is_running(self) -> bool:
        return "shell" in self._helpers

    @property
    def is_needed(self) -> bool:
        """mpirun fails the job if it loses a daemon, even one whose ranks have finished."""
        return not self.is_finished or "daemon" in self._helpers

    def place_in(self, env: dict[str, str]) -> dict[str, str]:
        return {} if self.process["service"] else {name: env[name] for name in PLACE if name in env}

    def start(self) -> None:
        if self.process["shell"] is None:
            self._begin()
            return
        before, after = self.process["shell"]
        text = f"{before}{environment.quote_all(self.run.context.standin('enter', self.token))} {after}"
        try:
            self._shell_pipes["stdout"] = self.pipe(None, "stdout")
            self._shell_pipes["stderr"] = self.pipe(None, "stderr")
        except OSError:
            close_all(pipe.write_end for pipe in self._shell_pipes.values())
            raise
        ends = [pipe.write_end for pipe in self._shell_pipes.values()]
        self._spawn_helper("shell", environment.shell_argv(text), self._env, ends, self._shell_exited)

    def emit(self, news: RunNews) -> None:
        if self._secrets and isinstance(news, Incident):
            said = [news.traceback or "", *(pipe.recent_text for pipe in self._pipes)]
            news.exposed = [secret for secret in self._secrets if any(secret in text for text in said)]
        self.run.context.uplink.send(news)

    def tell(self, text: str, warning: bool = False) -> None:
        self.emit(Remarked(run=self.run.id, text=text, warning=warning))

    def pipe(self, rank: int | None, stream: StreamName) -> OutputPipe:
        pipe = OutputPipe(
            self.run.context.uplink,
            lambda data: Wrote(run=self.run.id, role=self._role, rank=rank, stream=stream, blob=data),
        )
        self._pipes.append(pipe)
        self.run.hold(pipe.read_end)
        return pipe

    def start_daemon(self, command: list[str]) -> None:
        """Run what mpirun would have run here over ssh, once the shell text has reached its command."""
        if self._daemon_command is None:  # A controller that adopts the job hears mpirun's request again.
            self._daemon_command = command
            if self._has_begun:
                self._begin()

    def release(self, everywhere: bool) -> None:
        """Let the engine go. torchrun was kept waiting, because the first host's holds the store."""
        while self._remote_shells:
            self._remote_shells.pop().write(b"0\n")
        if self._is_released or self._via != "torchrun" or not self._ranks_succeeded():
            return
        self._is_released = True
        if everywhere:
            self._kill("engine")
        self._dismiss_standins()

    def rank_exited(self, rank: Rank) -> None:
        if rank.code:
            # Its stand-in stays, or the engine would stop the other ranks on its own terms.
            self.run.has_failed = True
        elif self._via == "mpirun" and rank.standin and not self.run.is_stopping:
            rank.standin.write(b"0\n")
        if self.order.alone:
            self.release(everywhere=False)
        self._finish_if_done()

    def wind_down(self) -> None:
        """The ranks are gone: end the engine, and let a pipeline see the end of its input."""
        self._kill("engine")
        self._kill("daemon")
        self._dismiss_standins()
        self._leave_shell(next((rank.code for rank in self.ranks.values() if rank.code), 0), kill_shell=True)

    def close(self) -> None:
        del self.run.context.listeners[self.token]
        self._leave_shell(1)
        for pipe in self._pipes:
            pipe.close()
        for rank in self.ranks.values():
            rank.close()

    def _hear(self, peer: Peer, report: ToAgent) -> None:
        assert isinstance(report, StandsIn)
        if report.kind == "enter" and not (self.run.is_stopping or self._has_begun):
            self._enter(peer, report)
            return
        try:
            self._serve(peer, report)
        finally:
            close_all(report.fds.values())

    def _serve(self, peer: Peer, report: StandsIn) -> None:
        if self.run.is_stopping or report.kind == "enter":
            peer.close()
        elif report.kind == "rank":
            self._place_rank(peer, report)
        else:
            address, command = mpi.read_remote_command(report.argv)
            self.emit(WantsDaemon(run=self.run.id, role=self._role, address=address, command=command))
            if self.order.mpi and mpi.is_hydra(self.order.mpi["remote_shell"]):
                self._remote_shells.append(peer)  # It takes an ssh that ends early for a failed launch.
            else:
                peer.write(b"0\n")  # Open MPI runs only so many at a time.

    def _enter(self, peer: Peer, report: StandsIn) -> None:
        self._entry, self._entry_fds = peer, [*report.fds.values()]
        self.program, self.cwd, self._inherit = report.argv, report.cwd, report.inherit
        # Text that was written for one launcher on each host often has its own idea of these.
        place = self.place_in(self._env)
        for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            if name in place and report.env.get(name, place[name]) != place[name]:
                self.tell(f"the command sets another {name}, but the hosts decide what the ranks get", True)
        self._env = {**report.env, **place}
        for number, descriptor in report.fds.items():
            captured = [name for name, pipe in self._shell_pipes.items() if pipe.is_at(descriptor)]
            self.streams[number] = captured[0] if captured else descriptor
        self._begin()

    def _begin(self) -> None:
        self._has_begun = True
        if self._via == "direct":
            for rank in self.ranks.values():
                rank.start(self._env, {}, self._inherit)
        elif self.process["engine"]:
            self._start_engine()
        elif self._daemon_command and self.order.mpi:
            self._spawn_engine("daemon", mpi.own_daemon(self._daemon_command, self.order.mpi["mpirun"]), None)

    def _start_engine(self) -> None:
        if self.order.mpi:
            self._start_mpirun(self.order.mpi["remote_shell"])
        else:
            self._start_torchrun()
        self.run.context.loop.later(_ENGINE_START_SECONDS, self._check_started)

    def _start_torchrun(self) -> None:
        process, (python, *options) = self.process, self.process["engine"]
        if process["shell"]:  # If the training command is Python's, the text may have chosen which.
            python = self.program[0] if process["shell"][1].startswith(f"{python} ") else self.order.python
        logs, standin = (
            os.path.join(self.run.folder, "torchrun"),
            self.run.context.standin("rank", self.token),
        )
        argv = [python, *options, f"--log-dir={logs}", "--no-python", "--", *standin]
        store = process["env"]["MASTER_ADDR"], int(process["env"]["MASTER_PORT"])
        call: WarmCall = {"kind": "module", "target": argv[2], "args": argv[3:], "store": None}
        if process["ranks"][0] and not process["service"]:
            call["store"] = store
        self._spawn_engine("engine", argv, call if self.order.warm_call else None)

    def _start_mpirun(self, option: list[str]) -> None:
        path = os.path.join(self.run.folder, f"ssh-{self.token.replace('/', '-')}")
        ssh = environment.quote_all(self.run.context.standin("ssh", self.token))
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o700), "w") as script:
            script.write(f'#!/bin/sh\nexec {ssh} "$@"\n')
        # The stand-in's path differs from host to host, so each host's daemon passes down its own.
        standin = ["/bin/sh", "-c", 'eval "exec $LAUNCHLIB_STANDIN"']
        self._spawn_engine(
            "engine", [*self.process["engine"], *mpi.remote_shell(option, path), *standin], None
        )

    def _spawn_engine(self, what: str, argv: list[str], python: WarmCall | None) -> None:
        env = dict(self._env)
        if self._via == "mpirun":
            env = {name: value for name, value in env.items() if not name.startswith(mpi.SCHEDULER_PREFIXES)}
            env["LAUNCHLIB_STANDIN"] = environment.quote_all(self.run.context.standin("rank", self.token))
            env["TMPDIR"] = self.run.folder  # Open MPI's session files go where the keeper removes them.
            env.update(mpi.DAEMON_VARIABLES)
        log = self.pipe(None, "engine").write_end
        self._spawn_helper(
            what, argv, env, [log, os.dup(log)], lambda code: self._engine_exited(what, code), python
        )

    def _spawn_helper(
        self,
        what: str,
        argv: list[str],
        env: dict[str, str],
        outputs: list[int],
        exited: Callable[[int], None],
        python: WarmCall | None = None,
    ) -> None:
        def ended(code: int) -> None:
            del self._helpers[what]
            for pipe in self._pipes:
                pipe.drain()
            exited(code)

        def spawned(pid: int) -> None:
            self._helpers[what] = pid
            if what == "shell" and self.place_in(env).get("WORLD_SIZE", "1") != "1":
                nesting.watch(self.run.context.loop, self._shell_family, nesting.beside_the_ranks, self.tell)

        self._helpers[what] = None
        fds = {0: self.run.context.null, 1: outputs[0], 2: outputs[1]}
        request = Spawn(
            argv=argv, env=env, cwd=self.cwd, fds=fds, inherit=self._inherit, python=python, is_rank=False
        )
        self.run.spawn(request, spawned, ended)
        close_all(outputs)

    def _place_rank(self, peer: Peer, report: StandsIn) -> None:
        env, setup = report.env, self.order.mpi
        number = env.get(setup["rank_variable"] if setup else "RANK", "")
        rank = self.ranks.get(int(number)) if number.isdigit() else None
        if rank is None or rank.is_started:
            self._break(self._via, None, f"put rank {number or '?'} on this host, against the plan")
            peer.close()
            return
        if self._via == "mpirun":
            # mpirun rewrites PATH and copies the first host's values to the others; this host's own win.
            env = {name: value for name, value in env.items() if name not in mpi.ENGINE_VARIABLES}
            # Set here, since mpirun would hand the first host's folder to all.
            env = {**dict.fromkeys(mpi.SHARED_MEMORY_VARIABLES, self.run.shared_memory()), **env, **self._env}
        else:
            env.update({name: self._env[name] for name in _RESTART_VARIABLES if name in self._env})
        rank.standin = peer
        rank.start(env, {number: fd for number, fd in report.fds.items() if number > 2}, report.inherit)

    def _check_started(self) -> None:
        if not all(rank.is_started for rank in self.ranks.values()):
            self._break(self._via, None, f"did not start its ranks within {_ENGINE_START_SECONDS} s")

    def _engine_exited(self, what: str, code: int) -> None:
        if self.is_finished:
            return  # Only a daemon outlasts that, and mpirun says whether its end matters.
        name = "mpirun's daemon" if what == "daemon" else self._via
        if code and not self._is_released:
            self._break(name, code, self._shortage(code))
        elif what == "engine" and not all(rank.is_started for rank in self.ranks.values()):
            self._break(name, None, "ended without starting its ranks")
        else:
            self._finish_if_done()

    def _shortage(self, code: int) -> str | None:
        """mpirun keeps two pipes and a socket for each rank, and may end in silence if it cannot."""
        limit, count = resource.getrlimit(resource.RLIMIT_NOFILE)[0], len(self.ranks)
        if self._via != "mpirun" or code < 0 or not 0 < limit < 3 * count:
            return None
        cause = f"Too many open files; `ulimit -n` is {limit}, for {count} ranks"
        return f"exited with code {code}. Likely cause: {cause}"

    def _shell_family(self) -> list[int]:
        pid = self._helpers.get("shell")
        return [pid, *processes.descendants(pid)] if pid else []

    def _shell_exited(self, code: int) -> None:
        if code:
            self._break("the shell", code)
        elif not self._ranks_succeeded():
            self._break("the shell", None, "ended without waiting for the training command")
        else:
            self._finish_if_done()

    def _ranks_succeeded(self) -> bool:
        return all(rank.code == 0 for rank in self.ranks.values())

    def _finish_if_done(self) -> None:
        if (
            self.is_finished
            or self.run.is_stopping
            or not self._ranks_succeeded()
            or "engine" in self._helpers
        ):
            return
        self._leave_shell(0)
        if not self.shell_is_running:
            self.is_finished = True
            self.emit(Finished(run=self.run.id, role=self._role, at=time.monotonic()))

    def _break(self, what: str, code: int | None, detail: str | None = None) -> None:
        if not self.run.is_stopping:
            now = time.monotonic()
            self.emit(Broke(run=self.run.id, role=self._role, what=what, code=code, detail=detail, at=now))
            self.run.has_failed = True

    def _kill(self, what: str) -> None:
        pid = self._helpers.get(what)
        if pid:
            processes.send([pid, *processes.descendants(pid)], signal.SIGKILL)

    def _dismiss_standins(self) -> None:
        for rank in self.ranks.values():
            if rank.standin:
                rank.standin.write(b"0\n")

    def _leave_shell(self, code: int, kill_shell: bool = False) -> None:
        shell = self._helpers.get("shell")
        if kill_shell and shell:
            # The shell alone: it must not run what follows a stopped command, but `tee` should finish.
            processes.send([shell], signal.SIGKILL)
        if self._entry:
            self._entry.write(b"%d\n" % (code if code >= 0 else 128 - code))
            self._entry.close()
        close_all(self._entry_fds)
        self._entry, self._entry_fds = None, []
