"""Functions and their arguments on the way to the ranks, and values on the way back."""

from __future__ import annotations

import contextlib
import io
import linecache
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import cloudpickle

from launchlib.errors import LaunchError, SpecError
from launchlib.runtime import sources

_sent_classes: weakref.WeakSet[type] = weakref.WeakSet()


class Parcel:
    """A pickled call. ``modules`` names those that it refers to."""

    def __init__(self, fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not callable(fn):
            hint = "; run a command with run()" if isinstance(fn, str | list) else ""
            raise SpecError(f"call() takes a function, not {type(fn).__name__}{hint}")
        self._body = io.BytesIO()
        pickler = _Pickler(self._body)
        try:
            pickler.dump((fn, args, kwargs))
        except Exception as error:
            raise SpecError(
                f"{_culprit(fn, args, kwargs)} cannot be sent to the ranks: {error}. "
                "Make it inside the function instead"
            ) from error
        self.modules = pickler.modules
        self._lines = {name: linecache.getlines(name) for name in pickler.files}

    def payload(self, modules: dict[str, sources.Source] | None) -> bytes:
        """Two pickles: what a rank needs first, then the call. With None it keeps the modules that it has."""
        return pickle.dumps((modules, self._lines)) + self._body.getbuffer()


def dump_call(fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    parcel = Parcel(fn, args, kwargs)
    return parcel.payload(sources.collect(parcel.modules))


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
        kind = type(value)
        if issubclass(kind, (type, types.FunctionType)):
            with _by_value_while_importing(getattr(value, "__module__", None)):
                reduced = super().reducer_override(value)
        else:
            reduced = super().reducer_override(value)
        if kind is types.CodeType:
            self.files.add(value.co_filename)
            self.modules.update(sources.imported_by(value))
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle 3.1.3 would drop the file's name.
        if issubclass(kind, types.ModuleType):
            self.modules.add(value.__name__)
        elif reduced is not NotImplemented:
            if issubclass(kind, type):
                _sent_classes.add(value)
        elif callable(value) and isinstance(module := getattr(value, "__module__", None), str):
            self.modules.add(module)
        return reduced


@contextlib.contextmanager
def _by_value_while_importing(name: object) -> Iterator[None]:
    """A module that launches as it is imported would launch again on each rank that imported it."""
    module = sys.modules.get(name) if isinstance(name, str) else None
    is_importing = getattr(getattr(module, "__spec__", None), "_initializing", False)
    if not is_importing or name in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _load_storage(data: bytes) -> Any:
    """A rank moves its tensors off the GPU. This covers those that a subclass pickles in its own way."""
    return sys.modules["torch"].load(io.BytesIO(data), map_location="cpu", weights_only=False)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("_launchlib."):
            module = module.removeprefix("_launchlib.") if "cloudpickle" in module else module[1:]
        found = super().find_class(module, name)
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _load_storage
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
