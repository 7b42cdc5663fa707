"""The keeper: the parent of every process that one attempt has on this host.

It adopts orphans, so nothing escapes it, and it ends them all when the agent says so or is gone.
A keeper that has imported torch forks Python programs instead of executing them, and can fork
further keepers: that is the warm interpreter.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import gc
import os
import resource
import sys
import time

from ..protocol.keeper import KeepOpen, Prepare, Ready, Reaped, Spawn, Spawned, Split, Sweep, Swept, ToKeeper
from . import processes
from .lean import signal, socket
from .loop import Loop, Peer, close_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, NoReturn, Protocol

    from ..protocol.shapes import ProcessSettings

    class Forker(Protocol):
        """The warm interpreter."""

        def is_stale(self) -> bool: ...
        def run(self, request: Spawn) -> None: ...


def fork_and(body: Callable[[], object]) -> int:
    """Run ``body`` in a child that never returns into the parent's code."""
    # Blocked until the child has its own handlers, or an early signal would be swallowed by the parent's.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    pid = None
    try:
        pid = os.fork()
    finally:
        if pid != 0:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if pid:
        return pid
    try:
        body()
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def fork_cold_keeper(connection: socket.socket) -> int:
    def keep() -> None:
        gc.freeze()  # A collected object would close a descriptor number that has since been reused.
        signal.set_wakeup_fd(-1)
        os.closerange(3, connection.fileno())
        for name in os.listdir("/proc/self/fd"):
            if int(name) > connection.fileno():
                with contextlib.suppress(OSError):
                    os.close(int(name))
        Keeper(connection, None).serve()

    return fork_and(keep)


class Keeper:
    def __init__(self, connection: socket.socket, warmth: Forker | None) -> None:
        self._warmth = warmth
        self._loop = Loop()
        self._agent = Peer(
            self._loop, connection, ToKeeper, lambda order: order.deliver(self), self._carry_on_alone
        )
        self._names: dict[int, str] = {}
        self._ranks: set[int] = set()
        self._held: list[int] = []
        self._grace = 0.0
        self._folders: list[str] = []
        self._is_template = False

    def serve(self, template: bool = False) -> NoReturn:
        """A ``template`` only forks other keepers; they answer for themselves."""
        self._is_template = template
        if not template:
            os.setsid()
            processes.adopt_orphans()
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            # A scheduler signals every process of a job; this one has to outlast the ranks.
            self._loop.on_signal(number, lambda: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._agent.send(Ready(pid=os.getpid()))
        while True:
            self._loop.step()

    @Prepare.handler
    def _prepare(self, order: Prepare) -> None:
        self._grace, self._folders = order.grace, order.folders

    @KeepOpen.handler
    def _keep_open(self, order: KeepOpen) -> None:
        self._held += order.fds.values()

    @Sweep.handler
    def _sweep(self, order: Sweep) -> None:
        self._end(order.deadline)

    @Spawn.handler
    def _spawn(self, request: Spawn) -> None:
        keeper = os.getpid()
        try:
            pid = fork_and(lambda: self._become(request, keeper))
        except OSError as error:
            os.write(request.fds[2], f"launchlib: cannot start a process: {error}\n".encode())
            self._agent.send(Reaped(name=request.name, code=126))
        else:
            self._names[pid] = request.name
            if request.is_rank:
                self._ranks.add(pid)
            self._agent.send(Spawned(name=request.name, pid=pid))
        close_all(request.fds.values())

    @Split.handler
    def _split(self, order: Split) -> None:
        connection = socket.socket(fileno=order.fds[0])

        def keep() -> None:
            self._let_go()
            Keeper(connection, self._warmth).serve()

        assert self._warmth
        if self._warmth.is_stale():
            os._exit(0)
        fork_and(keep)
        connection.close()

    def _let_go(self) -> None:
        self._agent.close()
        self._loop.close()
        close_all(self._held)

    def _become(self, request: Spawn, keeper: int) -> None:
        os.setsid()
        processes.die_with_parent(keeper)
        self._let_go()
        _place_descriptors(request.fds)
        # A scheduler warns every process of a job, and only the ranks should hear it.
        kept = set() if request.is_rank else {signal.SIGUSR1, signal.SIGUSR2}
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP} - kept:
            if signal.getsignal(number) not in (None, signal.SIG_DFL):
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        env = {exact(name): exact(value) for name, value in request.env.items()}
        argv = [exact(word) for word in request.argv]
        try:
            _inherit(request.inherit)
            os.chdir(exact(request.cwd))
            if self._warmth and request.python:
                self._warmth.run(request)
            os.execvpe(argv[0], argv, env)
        except OSError as error:
            what = f"launchlib: cannot run {request.argv[0]} in {request.cwd}"
            os.write(2, exact(f"{what}: {error.strerror}{_exec_hint(error)}\n"))
            os._exit(127 if isinstance(error, FileNotFoundError) else 126)

    def _reap(self) -> None:
        for pid, code in processes.reap()[0]:
            self._ranks.discard(pid)
            if pid in self._names:
                self._agent.send(Reaped(name=self._names.pop(pid), code=code))

    def _carry_on_alone(self) -> None:
        if self._is_template:
            os._exit(0)
        for descriptor in self._held:
            self._discard_output(descriptor)
        # The agent's guard would remove the agent's folder, but it may have been killed as well.
        self._folders += [os.path.dirname(folder) for folder in self._folders[:1]]
        deadline = time.monotonic() + self._grace
        ranks = [pid for rank in self._ranks for pid in processes.through_shells(rank)]
        processes.terminate(ranks)
        self._loop.when(
            lambda: not any(map(processes.is_alive, ranks)), self._grace, lambda: self._end(deadline)
        )

    def _discard_output(self, descriptor: int) -> None:
        def read() -> None:
            with contextlib.suppress(BlockingIOError):
                if not os.read(descriptor, 1 << 16):
                    self._loop.on_readable(descriptor, None)

        self._loop.on_readable(descriptor, read)

    def _end(self, deadline: float) -> None:
        processes.sweep(deadline)
        for folder in self._folders:
            processes.remove_tree(folder)
        self._agent.send(Swept())
        os._exit(0)


def exact(text: str) -> bytes:
    """The caller's bytes, whatever this host's locale is."""
    return text.encode("utf-8", "surrogateescape")


def _exec_hint(error: OSError) -> str:
    if error.errno == errno.ENOEXEC:
        return ". A script needs a first line such as #!/bin/bash"
    if error.errno == errno.E2BIG:
        return ". Linux takes no argument or variable above 128 KiB; pass a file"
    if error.errno == errno.ENOENT and error.filename and os.path.isfile(error.filename):
        return ". Its #! line names a missing program, or has a Windows line end"
    return ""


def _place_descriptors(wanted: dict[int, int]) -> None:
    # Moved out of the way first, because one's target number may be another's source.
    parked = {
        number: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(wanted) + 1) for number, fd in wanted.items()
    }
    close_all(list(wanted.values()))
    for number, descriptor in parked.items():
        os.dup2(descriptor, number)
        os.close(descriptor)


def _inherit(settings: ProcessSettings) -> None:
    """Take on what a child of the stand-in would have had: ``ulimit``, ``umask``, mpirun's binding."""
    if "umask" in settings:
        os.umask(settings["umask"])
    if "cpus" in settings:
        os.sched_setaffinity(0, settings["cpus"])  # type: ignore[attr-defined, unused-ignore]
    for kind, limits in settings.get("limits", ()):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(kind, limits)
