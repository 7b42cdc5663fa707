"""An immutable mapping of strings, so that frozen values are frozen all the way down."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn


class FrozenMap(Mapping[str, str]):
    """Keeps insertion order. Like a dict, it ignores that order when compared."""

    __slots__ = ("_items",)
    _items: dict[str, str]

    def __init__(self, items: Mapping[str, str] | Iterable[tuple[str, str]] = ()) -> None:
        object.__setattr__(self, "_items", dict(items))

    def __getitem__(self, key: str) -> str:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __or__(self, other: Mapping[str, str]) -> FrozenMap:
        return FrozenMap({**self, **other})

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a FrozenMap cannot be changed")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._items,)

    def __repr__(self) -> str:
        return f"FrozenMap({self._items!r})"


def names_only(variables: Mapping[str, str]) -> str:
    """A repr for variables whose values may be secret."""
    return "{" + ", ".join(f"{name!r}: ..." for name in variables) + "}"
