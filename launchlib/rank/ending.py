"""Ends a warm rank as Python ends any program, less the teardown of torch.

The interpreter's own shutdown runs, so threads, exit hooks, finalisers and files fare as in a cold rank.
Taking torch apart would cost more than all the rest of a warm job, so it is hidden from that shutdown.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import signal
import sys
import types
from typing import Any, Iterable, NoReturn

_LIBC = ctypes.CDLL(None)
_ALWAYS_TORN_DOWN = {"__main__", "__mp_main__", "sys", "builtins"}
_spared: set[str] = set()


def prepare() -> None:
    """Call before the imports: exit hooks run in reverse, and this one has to be the last."""
    atexit.register(_hide_spared_modules)


def spare(modules: Iterable[str]) -> None:
    """Leave these modules standing at the end, with the C libraries that are loaded by now."""
    _spared.update(set(modules) - _ALWAYS_TORN_DOWN)
    if hasattr(_LIBC, "on_exit"):  # glibc's, which hands the exit status to its function.
        _LIBC.on_exit(_LIBC._exit, None)
        _at_c_exit(_LIBC.fflush, 0)


def leave(code: int) -> NoReturn:
    """``-SIGINT`` ends by that signal, as after an uncaught KeyboardInterrupt."""
    if code == -signal.SIGINT:
        _at_c_exit(_LIBC["raise"], signal.SIGINT)
    ctypes.pythonapi.Py_Exit(code if code >= 0 else 128 - code)
    raise AssertionError("Py_Exit returned")


def _at_c_exit(function: object, argument: int) -> None:
    _LIBC["__cxa_atexit"](function, ctypes.c_void_p(argument), None)


def _hide_spared_modules() -> None:
    hidden = [sys.modules.pop(name, None) for name in _spared]
    last_rites = types.ModuleType(f"{__name__}.last")
    vars(last_rites)["sweeper"] = _Sweeper(sys.modules.values())
    sys.modules[last_rites.__name__] = last_rites
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([hidden, last_rites]))


class _Sweeper:
    """Releases what only a spared module still holds, such as the globals of a hook given to torch.

    Python empties the modules that outlive its last collection, the newest first, which drops this object.
    """

    def __init__(self, modules: Iterable[object]) -> None:
        self._namespaces = {id(vars(module)) for module in modules if type(module) is types.ModuleType}

    def __del__(self) -> None:
        young = gc.get_objects()  # All that was imported ahead is frozen, and not among these.
        files = [found for found in young if issubclass(type(found), io.IOBase)]
        held = [d for d in young if id(d) in self._namespaces and type(d) is dict and "__spec__" in d]
        del young
        for namespace in held:
            _release_values(namespace)
        gc.collect()
        while files:
            with contextlib.suppress(Exception):
                files.pop().flush()


def _release_values(namespace: dict[str, Any]) -> None:
    """The newest first, and no code, so that a finaliser still finds what it uses."""
    for name in reversed(list(namespace)):
        kind = type(namespace.get(name))
        is_code = issubclass(kind, (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type))
        if not is_code and kind not in (str, bytes, int, float, bool) and not name.startswith("__"):
            namespace.pop(name, None)
