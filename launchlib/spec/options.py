"""Reads the options of torchrun and mpirun."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from launchlib.errors import SpecError

MCA_OPTIONS = ("mca", "gmca", "omca", "gomca", "prtemca", "pmixmca", "gpmixmca")
# Their values are the user's text, and may begin with a dash.
_VALUE_COUNTS = {"x": 1, **dict.fromkeys((*MCA_OPTIONS, "genv", "env"), 2)}


@attrs.frozen
class Option:
    """``flag`` is as it was typed. ``name`` is without the leading dashes, and with ``-`` for ``_``."""

    flag: str
    values: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.flag.lstrip("-").replace("_", "-")


def read_options(words: Sequence[str]) -> list[Option]:
    found: list[Option] = []
    for word in words:
        if found and (_lacks_a_value(found[-1]) or not word.startswith("-")):
            found[-1] = Option(found[-1].flag, (*found[-1].values, word))
        elif word.startswith("-"):
            flag, equals, value = word.partition("=")
            found.append(Option(flag, (value,) if equals else ()))
    return found


def _lacks_a_value(option: Option) -> bool:
    is_assignment = option.name in ("genv", "env") and "=" in "".join(option.values[:1])
    return not is_assignment and len(option.values) < _VALUE_COUNTS.get(option.name, 0)


def local_ranks_filter(words: Sequence[str]) -> set[int] | None:
    """The local ranks whose output torchrun is asked to show, or None for all. The last mention counts."""
    given = [o for o in read_options(words) if o.name.startswith("local-r")]
    text = "".join(given[-1].values[:1]) if given else ""
    try:
        return set(map(int, text.split(","))) if text else None
    except ValueError:
        raise SpecError(f"torchrun's {given[-1].flag} takes local ranks such as 0,1, not {text!r}") from None
