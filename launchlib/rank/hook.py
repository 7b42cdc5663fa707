"""The hook in each Python rank: reports an uncaught exception, dumps stacks, opens pdb, prepares the backend.

It runs before the user's code, so it imports as little as it can, and it removes its traces from the
environment, so that the rank's child processes start without it. A wrapper leaves it to the Python it runs.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import faulthandler
import os
import sys
import threading

from ..protocol.message import local_frame
from ..protocol.rank import Exiting, Remarks, ToAgent, Uncaught
from . import absent
from .takeover import Takeover

TYPE_CHECKING = False
if TYPE_CHECKING:
    from datetime import timedelta
    from importlib.machinery import ModuleSpec
    from types import FrameType, ModuleType, TracebackType
    from typing import Any, Callable, Mapping, NoReturn, Sequence

    from .debugger import Desk
    from .reporting import Reporting

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))
_SITE = os.path.join(os.path.dirname(__file__), "site")
_WRAPPERS = ("conda", "hatch", "mamba", "pdm", "pipenv", "poetry")  # Whose `run` is written in Python.
installed: Hook | None = None


def start() -> None:
    """As the interpreter starts. What looks like a wrapper and then imports torch is the rank after all."""
    absent.offer()
    if is_wrapper(sys.argv):
        _after_import("torch", lambda _: install())
    else:
        install()


def is_wrapper(argv: Sequence[str]) -> bool:
    """Whether a Python program is there to run another: ``poetry run train``, ``wrap python train.py``."""
    names = [word.rpartition("/")[2] for word in argv]
    if names and names[0] in _WRAPPERS and "run" in names:
        return True
    return any(
        name.rstrip("0123456789.") == "python"
        and any(word in ("-c", "-m") or word.endswith(".py") for word in argv[index + 1 :])
        for index, name in enumerate(names)
        if index
    )


def install() -> None:
    global installed
    rest = [entry for entry in os.environ.get("PYTHONPATH", _SITE).split(":") if entry != _SITE]
    if rest:
        os.environ["PYTHONPATH"] = ":".join(rest)
    else:
        os.environ.pop("PYTHONPATH", None)
    own = os.environ.pop("LAUNCHLIB_BASH_ENV", None)
    if own is not None and os.environ.get("BASH_ENV", "").endswith("/bash-env"):
        os.environ.update(BASH_ENV=own) if own else os.environ.pop("BASH_ENV")
    settings = os.environ.pop("LAUNCHLIB_HOOK", None)
    if settings:
        installed = Hook(*settings.split("\n", 4))


def group_timeout() -> timedelta | None:
    import datetime

    seconds = os.environ.get("LAUNCHLIB_GROUP_TIMEOUT")
    return datetime.timedelta(seconds=float(seconds)) if seconds else None


def user_frames(frames: TracebackType | None) -> TracebackType | None:
    """Drop the leading frames that only show how launchlib called the user's code."""
    while frames and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frames = frames.tb_next
    return frames


def describe(error: BaseException) -> str:
    import traceback

    return "".join(traceback.format_exception(type(error), error, user_frames(error.__traceback__)))


class Hook:
    def __init__(self, address: str, token: str, folder: str, place: str, backend_setup: str) -> None:
        self._settings = "\n".join([address, token, folder, place, backend_setup])
        self._address, self._token, self._pid = address, token, os.getpid()
        self._folder, self._has_reported = folder, False
        self._reporting: Reporting | None = None
        self._desk: Desk | None = None
        self.last_error: BaseException | None = None  # Of a session's call, for the debugger.
        self.exit_code = 0  # Of a sys.exit() that nothing caught.
        self.pickle_exception: Callable[[BaseException], bytes] = lambda error: b""
        name = f"stack-{token.replace('/', '-')}-{self._pid}"
        dump = os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._dump, self._break_in_path = dump, os.path.join(folder, f"break-{name}")
        # The first waits for the interpreter, and is safe. The second is for a rank that is inside C code.
        _signal.signal(_signal.SIGWINCH, self._heed_agent)
        _signal.siginterrupt(_signal.SIGWINCH, False)
        faulthandler.register(_signal.SIGURG, dump, all_threads=True)
        if not faulthandler.is_enabled():
            faulthandler.enable(dump)
        os.register_at_fork(after_in_child=self._leave_child)
        self._next_excepthook, sys.excepthook = sys.excepthook, self._excepthook
        sys.exit = _watched_exit
        # Runs before threads are joined and before atexit hooks, either of which may block for good.
        getattr(threading, "_register_atexit", lambda function: None)(self._exiting)
        _after_import("torch", lambda _: self._meet_torch(backend_setup))
        _after_import("pdb", self._meet_pdb)
        self.takeover = Takeover(self, dict(word.split("=", 1) for word in place.split()))
        for module, patch in self.takeover.patches.items():
            _after_import(module, patch)
        self.takeover.import_instead_of_running()

    @property
    def is_in_rank(self) -> bool:
        """And not in a fork of it."""
        return os.getpid() == self._pid

    @property
    def reporting(self) -> Reporting:
        """``experiment.py`` of any version relies on this name, and on ``is_in_rank``."""
        if self._reporting is None:
            from .reporting import Reporting

            made = Reporting(self, self.stop_path())
            self._reporting = self._reporting or made  # Another thread may have been quicker.
        return self._reporting

    @property
    def desk(self) -> Desk:
        if self._desk is None:
            from .debugger import Desk

            made = Desk(self.connect)
            self._desk = self._desk or made
        return self._desk

    def debug_from_the_side(self) -> None:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if frame and self._take_break_in():
            self.desk.look_from_the_side(frame)

    def _take_break_in(self) -> bool:
        """Whether a debugger wants to come in. Only the first to ask is told so."""
        try:
            os.unlink(self._break_in_path)
        except OSError:
            return False
        return True

    def stop_path(self, of_steps: bool = False) -> str:
        from ..protocol.stopmark import stop_path

        return stop_path(self._folder, self._token, of_steps)

    def flush_metrics(self) -> None:
        if self._reporting:
            self._reporting.flush()

    def passed_on(self, env: Mapping[str, str]) -> dict[str, str]:
        """The variables for a program that goes on as this rank."""
        path = ":".join(filter(None, [_SITE, env.get("PYTHONPATH")]))
        return {**env, "PYTHONPATH": path, "LAUNCHLIB_HOOK": self._settings}

    def tell(self, text: str, warning: bool = False) -> None:
        """The caller hears each text once, however many ranks say it."""
        self.connect(Remarks(text=text, warning=warning)).close()

    def account_of(self, error: BaseException) -> tuple[str, bytes]:
        return describe(error), self.pickle_exception(error)

    def _meet_torch(self, backend_setup: str) -> None:
        c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
        if c10d:
            from . import watcher

            watcher.attend(self, c10d)
            if timeout := group_timeout():  # For each group that is made without one.
                c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
        exec(compile(backend_setup, "<backend setup>", "exec"), {})

    def _meet_pdb(self, pdb: Any) -> None:
        """Python's and torch's ``breakpoint()`` both end in ``Pdb.set_trace``."""
        plain = getattr(getattr(pdb, "Pdb", None), "set_trace", None)  # The user may have a pdb.py.

        def set_trace(debugger: Any, frame: FrameType | None = None, **options: Any) -> None:
            frame = frame or sys._getframe(1)
            if debugger.use_rawinput and self.is_in_rank:
                self.desk.set_trace(frame, **options)
            elif plain:  # It has streams of its own, as ours has.
                plain(debugger, frame, **options)

        if plain:
            pdb.Pdb.set_trace = set_trace

    def connect(self, introduction: ToAgent) -> _socket.socket:
        agent = _socket.socket(_socket.AF_UNIX)
        agent.connect(self._address)
        introduction.token = self._token
        data = local_frame(introduction)
        for descriptor in getattr(introduction, "fds", {}).values():
            rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor.to_bytes(4, sys.byteorder))
            data = data[agent.sendmsg([data[:1]], [rights]) :]
        agent.sendall(data)
        return agent

    def dump_stacks(self) -> None:
        if self.is_in_rank:
            faulthandler.dump_traceback(self._dump, all_threads=True)
            try:  # noqa: SIM105 - importing contextlib would slow every rank's start
                os.write(self._dump, b"\0")  # Marks the end.
            except OSError:
                pass

    def _heed_agent(self, number: int, frame: FrameType | None) -> None:
        if self.is_in_rank:
            self.dump_stacks()
            if self._desk:
                self._desk.tidy()
            if self._take_break_in():
                self.desk.break_in(frame, self.last_error)

    def _leave_child(self) -> None:
        faulthandler.unregister(_signal.SIGURG)

    def _excepthook(
        self, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        # Libraries also call the hook to print an exception that they have handled.
        if getattr(sys, "last_value", None) is error:
            self.report(error)
        self._next_excepthook(kind, error, frames)

    def _exiting(self) -> None:
        # This finds the exception when the user's code has replaced sys.excepthook. It must have
        # reached the top: pytest and debuggers also leave theirs in sys.last_value.
        error, frames = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
        is_uncaught = frames is not None and frames.tb_frame.f_code.co_name in (
            "<module>",
            "_run_module_as_main",
        )
        self.report(error if is_uncaught and frames and _is_outermost(frames) else None)

    def report(self, error: BaseException | None) -> None:
        if self._has_reported or not self.is_in_rank:
            return
        self._has_reported = True
        self.flush_metrics()
        try:
            if error is None:
                agent = self.connect(Exiting(pid=self._pid, code=self.exit_code))
            else:
                traceback, blob = self.account_of(error)
                agent = self.connect(Uncaught(pid=self._pid, traceback=traceback, blob=blob))
            agent.settimeout(5)
            agent.recv(1)
            agent.close()
        except OSError:
            pass  # The agent is gone, and the keeper is ending this rank.
        if type(error) is KeyboardInterrupt:
            # Python ends by SIGINT if its last eval() was interrupted, and our imports have run others.
            with __import__("contextlib").suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")


_plain_exit = sys.exit


def _watched_exit(status: Any = None, /) -> NoReturn:
    try:
        _plain_exit(status)
    except SystemExit as request:
        vars(request)["_launchlib"] = _Witness(request.code)
        raise


_watched_exit.__module__, _watched_exit.__doc__ = "sys", _plain_exit.__doc__
_watched_exit.__name__ = _watched_exit.__qualname__ = "exit"


class _Witness:
    """No hook is told of an uncaught SystemExit, but only such a one is freed with no user code running.

    Without it, ``sys.exit(1)`` on one rank would hang the job: MPI_Finalize waits for the others.
    """

    def __init__(self, status: object) -> None:
        self._code = int(status) & 0xFF if isinstance(status, int) else int(status is not None)

    def __del__(self) -> None:
        caller = sys._getframe().f_back
        is_at_top = caller is None or caller.f_code.co_filename.startswith(_PACKAGE_FOLDER)
        if installed and is_at_top and threading.get_ident() == threading.main_thread().ident:
            installed.exit_code = self._code

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # Whoever unpickles the exception may not have this module.


def _is_outermost(frames: TracebackType) -> bool:
    caller = frames.tb_frame.f_back
    return caller is None or caller.f_code.co_filename.startswith(_PACKAGE_FOLDER)


class _Imports:
    """Acts once the user's code has imported a module, so that its own settings come first."""

    def __init__(self) -> None:
        self._actions: dict[str, Callable[[Any], object]] = {}
        self._sought: str | None = None

    def after(self, name: str, action: Callable[[Any], object]) -> None:
        if name in sys.modules:
            action(sys.modules[name])
            return
        self._actions[name] = action
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self._actions or self._sought == name:
            return None
        import importlib.util

        self._sought = name
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._sought = None
        if spec and spec.loader:
            loader: Any = spec.loader

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self._actions.pop(name, id)(module)

            loader.exec_module = exec_module
        return spec


_after_import = _Imports().after
