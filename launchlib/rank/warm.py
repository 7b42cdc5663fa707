"""The warm interpreter: imports torch once, and turns its forks into what a fresh ``python`` would be."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import ctypes
import gc
import importlib
import importlib.machinery
import io
import os
import runpy
import signal
import socket
import sys
import threading
import time
import types
from typing import Any, NoReturn

from ..agent.keeper import Keeper
from ..agent.wire import frame, to_marshal
from . import hook
from .store import wait_for_store


def main(arguments: list[str]) -> None:
    connection = socket.socket(fileno=int(arguments[0]))
    connection.set_inheritable(False)
    try:
        warmth = Warmth(arguments[1:])
        refusal = _why_forking_is_unsafe()
    except BaseException as error:
        refusal = f"importing failed: {type(error).__name__}: {error}"
    if refusal:
        connection.sendall(frame(to_marshal({"op": "refused", "why": refusal})))
        os._exit(0)
    gc.freeze()  # Collections in the forks then leave these pages shared.
    Keeper(connection, warmth).serve(template=True)


def _why_forking_is_unsafe() -> str | None:
    cuda = sys.modules.get("torch.cuda")
    open_files = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    if (cuda and cuda.is_initialized()) or any(
        path in ("/dev/nvidia-uvm", "/dev/kfd") for path in open_files
    ):
        return "an import initialised CUDA, which does not survive a fork"
    if "mpi4py.MPI" in sys.modules:
        return "an import initialised MPI, which does not survive a fork"
    if threading.active_count() > 1:
        return f"an import started the thread {threading.enumerate()[1].name!r}, which a fork would lose"
    return None


class Warmth:
    def __init__(self, modules: list[str]) -> None:
        before = dict(os.environ)
        # Lets a library ask whether there is a GPU without initialising CUDA.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        gc.disable()  # Nothing made here is garbage, and looking takes a tenth of the time.
        for name in modules:
            importlib.import_module(name)
        gc.enable()
        if "PYTORCH_NVML_BASED_CUDA_CHECK" not in before:
            del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
        self._set_by_imports = {
            name: value for name, value in os.environ.items() if before.get(name) != value
        }
        self._modules = set(sys.modules)
        self._sources = self._watched_paths()
        self._stamps = self._read_stamps()

    def is_stale(self) -> bool:
        return self._read_stamps() != self._stamps

    def run(self, request: dict[str, Any]) -> None:
        """Become the requested Python program. Returns only if it has to be started cold after all."""
        call = request["python"]
        first_path = _first_path(call)
        why_cold = self._why_cold(call, first_path)
        if why_cold:
            os.write(2, f"launchlib: starting cold: {why_cold}\n".encode())
            return
        os.environ.clear()
        os.environ.update({**self._set_by_imports, **request["env"]})
        time.tzset()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_IGN)
        if request["is_rank"]:
            _reseed()
            hook.install()
        elif call["store"]:
            wait_for_store(*call["store"])
        if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
            sys.path.insert(0, first_path)
        importlib.invalidate_caches()
        if hasattr(sys, "orig_argv"):
            sys.orig_argv = request["argv"]
        self._exit(_run_main(call))

    def _why_cold(self, call: dict[str, Any], first_path: str) -> str | None:
        if call["kind"] == "script" and not (
            call["target"].endswith(".py") and os.path.isfile(call["target"])
        ):
            return f"{call['target']} is not a .py file"
        with contextlib.suppress(OSError):
            for entry in os.listdir(first_path or "."):
                name, path = entry[:-3] if entry.endswith(".py") else entry, os.path.join(first_path, entry)
                is_module = entry != name or os.path.exists(os.path.join(path, "__init__.py"))
                loaded = getattr(sys.modules.get(name), "__file__", None) if name != "__main__" else None
                if is_module and loaded and not os.path.realpath(loaded).startswith(os.path.realpath(path)):
                    return f"{path} has the name of a module that was imported ahead"
        return None

    def _watched_paths(self) -> list[str]:
        """Installing changes a package folder's time; editing a module outside of one changes its own."""
        installed = tuple(entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages")))
        settled = (*installed, os.path.dirname(os.__file__))
        files = (
            vars(module).get("__file__")
            for module in list(sys.modules.values())
            if hasattr(module, "__dict__")
        )
        return [
            *installed,
            *(file for file in files if isinstance(file, str) and not file.startswith(settled)),
        ]

    def _read_stamps(self) -> list[int | None]:
        return [os.stat(path).st_mtime_ns if os.path.exists(path) else None for path in self._sources]

    def _exit(self, code: int) -> NoReturn:
        """What the interpreter does at its end, less the slow teardown of the modules imported ahead."""
        try:
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
            fresh = [module for name, module in sys.modules.items() if name not in self._modules]
            for module in [sys.modules["__main__"], *reversed(fresh)]:
                _release_values(module)
            gc.collect()
            for file in [
                *(o for o in gc.get_objects() if issubclass(type(o), io.IOBase)),
                sys.stdout,
                sys.stderr,
            ]:
                with contextlib.suppress(Exception):
                    file.flush()
            ctypes.CDLL(None).fflush(None)
            if code == -signal.SIGINT:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                os.kill(os.getpid(), signal.SIGINT)
        finally:
            os._exit(code & 0xFF)


def _release_values(module: object) -> None:
    """Drop a module's objects, so that finalisers run, while the code that they call is still there."""
    namespace = getattr(module, "__dict__", {})
    for name, value in list(namespace.items()):
        has_finaliser = hasattr(type(value), "__del__") or type(value) in (list, dict, tuple, set)
        is_data = has_finaliser or (namespace.get("__name__") == "__main__" and hasattr(value, "__dict__"))
        is_code = issubclass(type(value), (types.ModuleType, types.FunctionType, type))
        if is_data and not is_code and not name.startswith("__"):
            del value, namespace[name]


def _first_path(call: dict[str, Any]) -> str:
    if call["kind"] == "script":
        return str(os.path.dirname(os.path.realpath(call["target"])))
    return os.getcwd() if call["kind"] == "module" else ""


def _reseed() -> None:
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _run_main(call: dict[str, Any]) -> int:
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
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) & 0xFF
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__ = hook.user_frames(error.__traceback__)
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
        sys.excepthook(type(error), error, frames)
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0
