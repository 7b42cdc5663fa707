"""Turns values into JSON and a blob, and back, without naming any module.

Lists and JSON's scalars stand for themselves. Anything else is ``{TAG: BODY}``, where the tag is a class's
name. Bytes lie in the blob. Objects of other classes are the user's own, and lie there in one pickle.
"""

from __future__ import annotations

import pickle
import signal
from collections.abc import Callable
from pathlib import PosixPath
from typing import Any

import attrs

from launchlib.errors import HostError, LaunchError, SpecError
from launchlib.spec import signals
from launchlib.spec.mapping import FrozenMap
from launchlib.spec.state import restore

_SCALARS = {str, int, float, bool, type(None)}
# Each is taken apart by the function, and made again by calling its class with the result.
_PLAIN: dict[type, Callable[[Any], object]] = {
    tuple: list,
    frozenset: list,
    dict: lambda mapping: [[*item] for item in mapping.items()],
    FrozenMap: lambda mapping: [[*item] for item in mapping.items()],
    PosixPath: str,
    signal.Signals: signals.to_linux,
}


class Codec:
    """Knows attrs classes, errors, and classes whose ``__dict__`` is all there is to them."""

    def __init__(self, *classes: type) -> None:
        self.classes: dict[str, type] = {}
        self._of_attrs: set[type] = set()
        for cls in (*_PLAIN, *classes):
            self.add(cls)

    def add(self, cls: type) -> None:
        if self.classes.setdefault(cls.__name__, cls) is not cls:
            raise TypeError(f"two classes would travel under the name {cls.__name__}")
        if attrs.has(cls):
            self._of_attrs.add(cls)

    def knows(self, cls: type) -> bool:
        return self.classes.get(cls.__name__) is cls

    def dump(self, value: object) -> tuple[Any, bytes]:
        """Gives data for ``json.dumps``, and the blob."""
        pieces: list[bytes] = []
        foreign: list[object] = []
        data = [self._plain(value, pieces, foreign), _place(_pickle(foreign), pieces) if foreign else None]
        return data, b"".join(pieces)

    def load(self, data: Any, blob: bytes) -> Any:
        """``data`` is used up."""
        body, pickled = data
        return self._build(body, blob, _unpickle(blob[slice(*pickled)]) if pickled else [])

    # Methods, because a closure that calls itself would hold the bytes until the garbage collector runs.
    def _plain(self, value: Any, pieces: list[bytes], foreign: list[object]) -> Any:
        cls = type(value)
        if cls in _SCALARS:
            return value
        if cls is list:
            return [item if type(item) in _SCALARS else self._plain(item, pieces, foreign) for item in value]
        if cls is bytes:
            return {"bytes": _place(value, pieces)}
        if cls in _PLAIN:
            return {cls.__name__: self._plain(_PLAIN[cls](value), pieces, foreign)}
        if isinstance(value, (str, LaunchError)) and cls.__module__.startswith("launchlib."):
            if isinstance(value, str):  # Such as a Lack.
                return value
            argument = value.hosts if isinstance(value, HostError) else str(value)
            return {next(filter(self.knows, cls.__mro__)).__name__: self._plain(argument, pieces, foreign)}
        if self.knows(cls):
            fields = attrs.asdict(value, recurse=False) if cls in self._of_attrs else dict(vars(value))
            for name, field in fields.items():
                if type(field) not in _SCALARS:
                    fields[name] = self._plain(field, pieces, foreign)
            return {cls.__name__: fields}
        foreign.append(value)
        return {"foreign": len(foreign) - 1}

    def _build(self, data: Any, blob: bytes, foreign: list[object]) -> Any:
        if type(data) is list:
            return [self._build(item, blob, foreign) for item in data]
        if type(data) is not dict:
            return data
        [(tag, body)] = data.items()
        if tag == "bytes":
            return blob[slice(*body)]
        if tag == "foreign":
            return foreign[body]
        if (cls := self.classes.get(tag)) is None:
            raise LaunchError(f"the job is run by another version of launchlib, which lacks {tag}")
        if cls is signal.Signals:
            return signals.from_linux(body)
        if cls in _PLAIN or issubclass(cls, LaunchError):
            return cls(self._build(body, blob, foreign))
        value = object.__new__(cls)
        for name, field in body.items():
            if type(field) not in _SCALARS:
                body[name] = self._build(field, blob, foreign)
        restore(value, body) if cls in self._of_attrs else vars(value).update(body)
        return value


def _place(data: bytes, pieces: list[bytes]) -> list[int]:
    start = sum(map(len, pieces))
    pieces.append(data)
    return [start, start + len(data)]


def _pickle(objects: list[object]) -> bytes:
    """A backend or a ``rank_env`` may come from a notebook cell, which only cloudpickle can send."""
    import cloudpickle

    try:
        pickled: bytes = cloudpickle.dumps(objects)
    except Exception as error:
        raise SpecError(f"a backend or rank_env cannot be pickled: {error}") from error
    return pickled


def _unpickle(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        raise SpecError(f"a backend or rank_env could not be loaded in a new process: {error!r}") from None
