"""Gives a value the fields that another process, or another version of launchlib, saved."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

C = TypeVar("C", bound=type)


def restore(value: Any, saved: Mapping[str, Any]) -> None:
    """Fill an empty instance of an attrs class. Fields that the class does not have are left out."""
    fields = attrs.fields(type(value))
    if all(field.name in saved for field in fields):
        for field in fields:
            object.__setattr__(value, field.name, saved[field.name])
    else:  # Saved before a field was added. Only the constructor knows every default.
        value.__init__(**{field.alias: saved[field.name] for field in fields if field.name in saved})


def restorable(cls: C) -> C:
    """Its pickles keep loading once it has gained a field, which needs nothing but a default."""
    cls.__setstate__ = restore  # type: ignore[attr-defined]
    return cls
