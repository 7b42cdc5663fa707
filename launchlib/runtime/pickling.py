"""Functions and their arguments on the way to the ranks, and values on the way back."""

from __future__ import annotations

import io
import linecache
import pickle
import types
import weakref
from typing import Any

import cloudpickle

from launchlib.errors import LaunchError, SpecError
from launchlib.runtime import sources

_sent_classes: weakref.WeakSet[type] = weakref.WeakSet()


def dump_call(fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    """Two pickles: the modules and source lines that a rank needs first, then the call."""
    if not callable(fn):
        hint = "; run a command with run()" if isinstance(fn, str | list) else ""
        raise SpecError(f"call() takes a function, not {type(fn).__name__}{hint}")
    body = io.BytesIO()
    pickler = _Pickler(body)
    try:
        pickler.dump((fn, args, kwargs))
    except Exception as error:
        raise SpecError(
            f"{_culprit(fn, args, kwargs)} cannot be sent to the ranks: {error}. "
            "Make it inside the function instead"
        ) from error
    lines = {name: linecache.getlines(name) for name in pickler.files}
    return pickle.dumps((sources.collect(pickler.modules), lines)) + body.getbuffer()


def load_value(blob: bytes, rank: int) -> Any:
    try:
        return _Unpickler(io.BytesIO(blob)).load()
    except Exception as error:
        raise LaunchError(
            f"the value from rank {rank} cannot be loaded here: {error!r}. Return plainer data"
        ) from error


def load_exception(blob: bytes) -> BaseException | None:
    """None if it cannot be rebuilt here. Its traceback always comes as text."""
    try:
        error = _Unpickler(io.BytesIO(blob)).load()
    except Exception:
        return None
    return error if isinstance(error, BaseException) else None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.files: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        kind = type(value)
        if kind is types.CodeType:
            self.files.add(value.co_filename)
            self.modules.update(sources.imported_by(value))
        elif issubclass(kind, types.ModuleType):
            self.modules.add(value.__name__)
        elif reduced is not NotImplemented:
            if issubclass(kind, type):
                _sent_classes.add(value)
        elif callable(value) and isinstance(module := getattr(value, "__module__", None), str):
            self.modules.add(module)
        return reduced


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("_launchlib."):
            module = module.removeprefix("_launchlib.") if "cloudpickle" in module else module[1:]
        found = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            # cloudpickle would replace the methods of the caller's own class with copies from the rank.
            return lambda cls, state: cls if cls in _sent_classes else found(cls, state)
        return found


def _culprit(fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    suspects = {f"argument {number}": value for number, value in enumerate(args, 1)}
    suspects.update({f"argument {name!r}": value for name, value in kwargs.items()})
    if isinstance(fn, types.FunctionType):
        import inspect

        used = inspect.getclosurevars(fn)
        suspects.update(
            {
                f"{name!r}, which {fn.__name__} uses,": v
                for name, v in {**used.globals, **used.nonlocals}.items()
            }
        )
    for what, value in suspects.items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            return what
    return "the function"
