"""Functions and their arguments on the way to the ranks, and values on the way back."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import linecache
import os
import pickle
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from launchlib.client import sources
from launchlib.errors import LaunchError, SpecError
from launchlib.jobstore.values import value_path
from launchlib.protocol.control import RankReply
from launchlib.protocol.parcel import LARGE_BYTES, Parcel
from launchlib.rank import packing, reducers

_sent_classes: weakref.WeakSet[type] = weakref.WeakSet()
_SHARDS = (
    "the ranks returned a {}, as in an FSDP state_dict(), which holds only one rank's shard. Return "
    "tensor.full_tensor(), or get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))"
)


class Call:
    """One call of a function, from its pickle to its values. A job makes one, and a session many."""

    def __init__(self, fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not callable(fn):
            hint = "; run a command with run()" if isinstance(fn, str | list) else ""
            raise SpecError(f"call() takes a function, not {type(fn).__name__}{hint}")
        self._body = packing.Packing()
        pickler = _Pickler(self._body)
        try:
            pickler.dump((fn, args, kwargs))
            pickler.dump(pickler.classes_of_main.copy())
        except Exception as error:
            raise SpecError(
                f"{_culprit(fn, args, kwargs)} cannot be sent to the ranks: {error}. "
                "Make it inside the function instead"
            ) from error
        self.name = f"{name_of(fn)}()"
        self.returned: dict[int, RankReply] = {}
        self._modules = pickler.modules
        self._lines = {name: linecache.getlines(name) for name in pickler.files}

    def read_modules(self, also: Iterable[str] = ()) -> dict[str, sources.Source]:
        """Those of the caller's own that the call refers to."""
        return sources.collect([*also, *self._modules])

    def payload(self, modules: dict[str, sources.Source] | None) -> bytes | Parcel:
        """What a rank needs first, the call, and its classes by name. With None it keeps its modules."""
        parts, self._body = self._body.parts(pickle.dumps((modules, self._lines))), packing.Packing()
        if (size := sum(map(len, parts))) < LARGE_BYTES:
            return b"".join(parts)
        try:
            return Parcel.of(parts, size)
        except OSError as error:
            raise LaunchError(
                f"there is no room here for the {size:,} bytes of the call of {self.name}: {error.strerror}. "
                "Set TMPDIR to a folder that has it"
            ) from None

    def take(self, reply: RankReply) -> None:
        self.returned[reply.rank] = reply

    def values(self, log_dir: Path, attempt: int, ranks: Collection[int]) -> list[Any]:
        """Each pickle is let go as it is loaded."""
        for rank in ranks:
            if rank not in self.returned or self.returned[rank].attempt != attempt:
                raise LaunchError(
                    f"rank {rank} exited before {self.name} returned; its output is in {log_dir}"
                )
            if why := self.returned[rank].lost:
                raise LaunchError(f"the value from rank {rank} was lost on the way: {why}")
        return [_load_value(self.returned.pop(rank).data, rank) for rank in ranks]


def name_of(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__qualname__", type(fn).__name__))


def require_no_arguments(fn: Callable[..., object]) -> None:
    try:
        signature = inspect.signature(fn, follow_wrapped=False)  # A decorator may supply them.
    except (TypeError, ValueError):
        return
    try:
        signature.bind()
    except TypeError as error:
        name = name_of(fn)
        raise SpecError(
            f"{name} cannot be called as it is ({error}); give its arguments with partial({name}, ...)"
        ) from None


def stored_value(log_dir: Path, attempt: int, rank: int) -> Any:
    path = value_path(log_dir, attempt, rank)
    try:
        with path.open("rb") as file:  # Not mapped: it may be deleted, and lie on a shared disk.
            size = os.fstat(file.fileno()).st_size
            blob = packing.new_memory(size or 1)
            blob = blob[: file.readinto(blob)]
    except OSError as error:
        raise LaunchError(
            f"there is no value of rank {rank} ({path}: {error.strerror}). It exited before the function "
            "returned, or the value could not be written, which the job's notices would say"
        ) from None
    return _load_value(blob, rank)


def _load(blob: bytes | memoryview) -> Any:
    file, arrays = packing.unpack(blob)
    return _Unpickler(file, buffers=arrays).load()


def _load_value(blob: bytes | memoryview, rank: int) -> Any:
    try:
        return _load(blob)
    except Exception as error:
        raise LaunchError(
            f"the value from rank {rank} cannot be loaded here: {error!r}. Return plainer data"
        ) from error


def load_exception(blob: bytes | memoryview) -> BaseException | None:
    """None if it cannot be rebuilt here. Its traceback always comes as text."""
    try:
        error = _load(blob)
    except Exception:
        return None
    return error if isinstance(error, BaseException) else None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: packing.Packing) -> None:
        super().__init__(file, buffer_callback=file.stays_inside)
        self.modules: set[str] = set()
        self.files: set[str] = set()
        self.classes_of_main: dict[str, type] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, (type, types.FunctionType)):
            with _by_value_while_importing(getattr(value, "__module__", None)):
                reduced = super().reducer_override(value)
            if kind is types.FunctionType and reduced is not NotImplemented:
                reduced = reducers.reduce_compiled(value) or reduced
        else:
            reduced = reducers.reduce(value) or super().reducer_override(value)
        if kind is types.CodeType:
            self.files.add(value.co_filename)
        elif issubclass(kind, types.ModuleType):
            self.modules.add(value.__name__)
        elif reduced is not NotImplemented:
            if kind is types.FunctionType:
                self.modules.update(sources.imported_by(value.__code__, value.__globals__.get("__package__")))
            elif issubclass(kind, type):
                _sent_classes.add(value)
                name, main = value.__qualname__, vars(sys.modules["__main__"])
                if name in main and main[name] is value:
                    self.classes_of_main[name] = value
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
        if module.startswith("torch.distributed.") and name in ("DTensor", "ShardedTensor"):
            warnings.warn(_SHARDS.format(name), RuntimeWarning, stacklevel=2)
        found = super().find_class(module, name)
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _load_storage
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            # cloudpickle would replace the methods of the caller's own class with copies from the rank.
            return lambda cls, state: cls if cls in _sent_classes else found(cls, state)
        return found


def _culprit(fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Follows functions to the first thing in them that cannot be pickled."""
    suspects = {f"argument {number}": value for number, value in enumerate(args, 1)}
    suspects.update({f"argument {name!r}": value for name, value in kwargs.items()})
    pending, seen = [*suspects.items(), ("the function", fn)], {}
    culprit = "the function"
    while pending:
        what, value = pending.pop(0)
        if id(value) in seen:
            continue
        seen[id(value)] = value
        try:
            _Pickler(packing.Packing()).dump(value)
        except Exception:
            culprit, parts = what, _parts(value)
            if not parts:
                break
            pending[:0] = parts
    return culprit


def _parts(value: object) -> list[tuple[str, object]]:
    if isinstance(value, functools.partial):
        given = [*value.args, *value.keywords.values()]
        return [("the function", value.func), *(("an argument of the partial", part) for part in given)]
    if isinstance(value, types.MethodType):
        owner = f"the {type(value.__self__).__name__} that {value.__name__} belongs to"
        return [("the function", value.__func__), (owner, value.__self__)]
    if not isinstance(value, types.FunctionType):
        return []
    names = (step.argval for step in sources.instructions(value.__code__) if step.opname == "LOAD_GLOBAL")
    used = {name: value.__globals__[name] for name in names if name in value.__globals__}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            used[name] = cell.cell_contents
    return [(f"{name!r}, which {value.__name__} uses,", part) for name, part in used.items()]
