"""The warm interpreter: imports torch once, and turns its forks into what a fresh ``python`` would be."""

from __future__ import annotations

import builtins
import contextlib
import gc
import importlib
import importlib.machinery
import os
import runpy
import signal
import site
import socket
import sys
import time
import types
from typing import TYPE_CHECKING, Mapping

from ..agent.keeper import Keeper, exact
from ..agent.place import PROJECT_HOOKS
from ..protocol.keeper import CannotFork, Spawn
from ..protocol.message import local_frame
from . import absent, forking, hook
from . import watcher as watcher  # Or each rank would import it.
from .ending import Ending
from .store import hasten_rendezvous, wait_for_store

if TYPE_CHECKING:
    from ..protocol.shapes import WarmCall

_READ_AT_START = ("PYTHON", "LD_", "OMP_", "MKL_", "OPENBLAS_", "TORCH_LOGS", "TORCH_DISTRIBUTED_DEBUG")
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def main(arguments: list[str]) -> None:
    connection = socket.socket(fileno=int(arguments[0]))
    connection.set_inheritable(False)
    try:
        warmth = WarmInterpreter(arguments[1:])
        refusal = warmth.why_unsafe
    except BaseException as error:
        refusal = f"importing failed: {type(error).__name__}: {error}"
    if refusal:
        connection.sendall(local_frame(CannotFork(why=refusal)))
        os._exit(0)
    Keeper(connection, warmth).serve(template=True)


class WarmInterpreter:
    def __init__(self, modules: list[str]) -> None:
        with open("/proc/self/environ", "rb") as file:  # As it was given, before Python chose a locale.
            self._given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0") if entry)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self._ending = Ending()
        absent.offer()
        # Lets a library ask whether there is a GPU without initialising CUDA.
        os.environ.setdefault(_NVML_CHECK, "1")
        gc.disable()  # Nothing made here is garbage, and looking takes a tenth of the time.
        ours = modules[: modules.index("_launchlib.rank.worker") + 1]  # The user's own follow.
        for name in ours:
            _import_if_present(name)
        for name in modules[len(ours) :]:
            if name.partition(".")[0] == "torch":
                importlib.import_module(name)
        self._ending.spare_what_is_loaded()
        known_threads = forking.lasting_threads()
        with forking.noting_rank_variables() as rank_variables:
            for name in modules:
                if name not in ours:
                    importlib.import_module(name)
        importlib.invalidate_caches()  # Each fork then lists a folder afresh when it first looks there.
        self._ending.settle()
        gc.enable()
        if _NVML_CHECK.encode() not in self._given:
            del os.environ[_NVML_CHECK]
        self.why_unsafe = forking.why_unsafe(known_threads, rank_variables)
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        self._handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
        self._watched = _watched_paths()
        self._stamps = self._read_stamps()

    def is_stale(self) -> bool:
        return self._read_stamps() != self._stamps

    def run(self, request: Spawn) -> None:
        """Become the requested Python program. Returns only if it has to be started cold after all."""
        call = request.python
        assert call
        call = {**call, "target": _as_read(call["target"]), "args": [*map(_as_read, call["args"])]}
        env = {exact(name): exact(value) for name, value in request.env.items()}
        first_path = _first_path(call)
        why_cold = _why_not_this_program(call, first_path) or self._why_not_these_variables(env)
        if request.is_rank and hook.is_wrapper([call["target"], *call["args"]]):  # torchrun is meant to.
            why_cold = "the program seems to run another Python"
        if why_cold:
            os.write(2, os.fsencode(f"launchlib: starting cold: {why_cold}\n"))
            return
        self._take_on(env)
        if PROJECT_HOOKS in os.environ:
            site.addsitedir(os.environ[PROJECT_HOOKS])
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_IGN)
        if request.is_rank:
            _reseed()
            hasten_rendezvous()
            hook.install()
        elif call["store"]:
            wait_for_store(*call["store"])
        if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
            sys.path.insert(0, first_path)
        if hasattr(sys, "orig_argv"):
            sys.orig_argv = [*map(_as_read, request.argv)]
        self._ending.leave(_run_main(call))

    def _why_not_these_variables(self, env: Mapping[bytes, bytes]) -> str | None:
        """A rank may have variables of its own, which this interpreter did not start with."""
        hook_folder = os.fsencode(os.path.join(os.path.dirname(__file__), "site"))
        for name in sorted({*env, *self._given}):
            wanted = env.get(name)
            if name == b"PYTHONPATH" and wanted and wanted.startswith(hook_folder):
                wanted = None if wanted == hook_folder else wanted[len(hook_folder) + 1 :]
            if wanted != self._given.get(name) and os.fsdecode(name).startswith(_READ_AT_START):
                return f"this rank has its own {os.fsdecode(name)}, which is read as Python or torch starts"
        return None

    def _take_on(self, env: Mapping[bytes, bytes]) -> None:
        """Only the differences are applied, so that what the imports have set stays."""
        for name in self._given.keys() - env.keys():
            os.environb.pop(name, None)
        os.environb.update({name: value for name, value in env.items() if self._given.get(name) != value})
        time.tzset()

    def _read_stamps(self) -> list[int | None]:
        return [os.stat(path).st_mtime_ns if os.path.exists(path) else None for path in self._watched]


def _import_if_present(name: str) -> None:
    """Not every installation of torch has every part."""
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name or name == "torch":
            raise


def _watched_paths() -> list[str]:
    """Installing changes a package folder's time; editing a module outside of one changes its own."""
    installed = tuple(entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages")))
    settled = (*installed, os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    editable = [file for file in files if isinstance(file, str) and not file.startswith(settled)]
    return [*installed, *filter(None, [site.USER_SITE]), *editable]


def _why_not_this_program(call: WarmCall, first_path: str) -> str | None:
    if call["kind"] == "script" and not (call["target"].endswith(".py") and os.path.isfile(call["target"])):
        return f"{call['target']} is not a .py file"
    with contextlib.suppress(OSError):
        for entry in os.listdir(first_path or "."):
            name = entry[:-3] if entry.endswith(".py") else entry
            loaded = getattr(sys.modules.get(name), "__file__", None) if name != "__main__" else None
            if not loaded:
                continue
            path = os.path.join(first_path, entry)
            is_module = entry != name or os.path.exists(os.path.join(path, "__init__.py"))
            if is_module and not os.path.realpath(loaded).startswith(os.path.realpath(path)):
                return f"{path} has the name of a module that was imported ahead"
    return None


def _as_read(word: str) -> str:
    """What this interpreter would have made of the word on its command line."""
    return os.fsdecode(exact(word))


def _first_path(call: WarmCall) -> str:
    if call["kind"] == "script":
        return str(os.path.dirname(os.path.realpath(call["target"])))
    return os.getcwd() if call["kind"] == "module" else ""


def _reseed() -> None:
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _run_main(call: WarmCall) -> int:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = module
    vars(module).update(
        __builtins__=builtins, __annotations__={}, __loader__=importlib.machinery.BuiltinImporter
    )
    target = call["target"]
    sys.argv = [{"module": "-m", "code": "-c"}.get(call["kind"], target), *call["args"]]
    try:
        if call["kind"] == "module":
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        elif call["kind"] == "code":
            exec(compile(target, "<string>", "exec", dont_inherit=True), vars(module))
        else:
            path = os.path.join(os.getcwd(), target) if sys.version_info >= (3, 9) else target
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(module).update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))
    except SystemExit as request:
        return _exit_code(request)
    except BaseException as error:
        frames = error.__traceback__ = hook.user_frames(error.__traceback__)
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
        if sys.version_info >= (3, 12):
            sys.last_exc = error
        try:
            sys.excepthook(type(error), error, frames)
        except SystemExit as request:
            return _exit_code(request)
        except BaseException as broken:
            broken.__context__ = None
            for title, shown in (("Error in sys.excepthook:", broken), ("\nOriginal exception was:", error)):
                print(title, hook.describe(shown), sep="\n", end="", file=sys.stderr)
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _exit_code(request: SystemExit) -> int:
    if request.code is None or isinstance(request.code, int):
        return (request.code or 0) & 0xFF
    print(request.code, file=sys.stderr)
    return 1
