"""Ends a warm rank as Python ends any program, less the teardown of torch.

The interpreter's own shutdown runs, so threads, exit hooks, finalisers and files fare as in a cold rank.
Taking torch apart would cost more than all the rest of a warm job, so it is hidden from that shutdown.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import importlib.machinery
import io
import signal
import sys
import types
import weakref
from typing import Any, Iterable, NoReturn

_LIBC = ctypes.PyDLL(None)  # Holds the GIL through its calls.
_ALWAYS_TORN_DOWN = ("sys", "builtins", "__main__", "__mp_main__")


class Ending:
    """Make it before the imports: exit hooks run in reverse, and its own has to be the last."""

    def __init__(self) -> None:
        self._spared: set[str] = set()
        self._files: weakref.WeakSet[Any] = weakref.WeakSet()
        self._code: int | None = None
        atexit.register(self._hide_spared_modules)

    def spare_what_is_loaded(self) -> None:
        """Leave the modules standing at the end, with the C libraries that are loaded by now."""
        self._spared = set(sys.modules)
        sys.modules[__name__] = sys.modules.pop(__name__)  # Marks where the spared ones end.
        for finaliser, info in list(getattr(weakref.finalize, "_registry", {}).items()):
            if getattr(info.func, "__module__", None) == "torch.library":  # Unregisters operators.
                finaliser.atexit = False
        if hasattr(_LIBC, "on_exit"):  # glibc's, which hands the exit status to its function.
            _LIBC.on_exit(_LIBC._exit, None)
            _at_c_exit(_LIBC.fflush, 0)
        gc.freeze()  # Collections in the forks then leave these pages shared.

    def settle(self) -> None:
        """Call after the last import. Frozen objects are never collected, so their files need flushing."""
        self._files.update(_open_files(gc.get_objects()))
        _flush([*self._files, sys.stdout, sys.stderr])  # Or every fork would write it.
        gc.freeze()

    def leave(self, code: int) -> NoReturn:
        """``-SIGINT`` ends by that signal, as after an uncaught KeyboardInterrupt."""
        if code == -signal.SIGINT:
            _at_c_exit(_LIBC["raise"], signal.SIGINT)
        self._code = code if code >= 0 else 128 - code
        ctypes.pythonapi.Py_Exit(self._code)
        raise AssertionError("Py_Exit returned")

    def _hide_spared_modules(self) -> None:
        modules = sys.modules
        later = list(iter(reversed(modules).__next__, __name__))  # In one step, whatever other threads do.
        names = [*_ALWAYS_TORN_DOWN, *(name for name in reversed(later) if name not in self._spared)]
        kept = {name: modules.pop(name) for name in names if name in modules}
        # Unlike any other way to empty it, this changes no reference count, and so copies no shared page.
        hidden = [modules.popitem() for _ in range(len(modules))]
        modules.update(kept)
        last_rites = types.ModuleType(f"{__name__}.last")
        code = self._code if _flush([sys.stdout, sys.stderr]) else None  # Else Python has a code of its own.
        vars(last_rites)["sweeper"] = _Sweeper(sys.modules.values(), self._files, code)
        sys.modules[last_rites.__name__] = last_rites
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([hidden, last_rites]))


class _Sweeper:
    """Releases what only a spared module still holds, such as the globals of a hook given to torch.

    Python empties the modules that outlive its last collection, the newest first, which drops this object.
    All that is left after that is to free memory, which in a fork copies every page that it touches.
    """

    def __init__(self, modules: Iterable[object], files: Iterable[Any], code: int | None) -> None:
        namespaces = [vars(module) for module in modules if type(module) is types.ModuleType]
        self._namespaces = set(map(id, namespaces))
        self._files, self._code = files, code
        # An extension may have asked to be called at the very end, as mpi4py does.
        self._may_skip_the_rest = code is not None and not any(map(_is_foreign_extension, namespaces))

    def __del__(self) -> None:
        young = gc.get_objects()  # All that was imported ahead is frozen, and not among these.
        files = [*self._files, *_open_files(young)]
        held = [d for d in young if id(d) in self._namespaces and type(d) is dict and "__spec__" in d]
        del young
        for release in (_release_values, dict.clear) if held else ():
            for namespace in held:
                release(namespace)
            gc.collect()
        _flush([*files, sys.stdout, sys.stderr])
        del files
        if self._may_skip_the_rest:
            _LIBC.exit(self._code)


def _at_c_exit(function: object, argument: int) -> None:
    _LIBC["__cxa_atexit"](function, ctypes.c_void_p(argument), None)


def _is_foreign_extension(namespace: dict[str, Any]) -> bool:
    is_extension = type(namespace.get("__loader__")) is importlib.machinery.ExtensionFileLoader
    return is_extension and "/lib-dynload/" not in str(namespace.get("__file__"))


def _open_files(objects: list[Any]) -> list[Any]:
    kinds = {kind for kind in set(map(type, objects)) if io.IOBase.__base__ in kind.__mro__}
    return [found for found in objects if type(found) in kinds]


def _flush(files: Iterable[Any]) -> bool:
    is_flushed = True
    for file in files:
        try:
            with contextlib.suppress(ValueError):  # It is closed.
                file.flush()
        except Exception:
            is_flushed = False
    return is_flushed


def _release_values(namespace: dict[str, Any]) -> None:
    """The newest first, and no code, so that a finaliser still finds what it uses."""
    for name in reversed(list(namespace)):
        kind = type(namespace.get(name))
        is_code = issubclass(kind, (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type))
        if not is_code and kind not in (str, bytes, int, float, bool) and not name.startswith("__"):
            namespace.pop(name, None)
