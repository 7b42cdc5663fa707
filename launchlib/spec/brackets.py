"""Bracket ranges: ``gpu[01-04,9]`` to names."""

from __future__ import annotations

import itertools
import re

from launchlib.errors import SpecError

MAX_HOSTS = 100_000

_BRACKET = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,255})(?:\s*-\s*([0-9]{1,255}))?")


def expand(pattern: str) -> list[str]:
    """The names that one pattern stands for. Several brackets multiply; zero padding is kept."""
    parts = _BRACKET.split(pattern)
    if any("[" in literal or "]" in literal for literal in parts[::2]):
        raise SpecError(f"the brackets in {pattern!r} do not pair up; write ranges like gpu[01-04,9]")
    if len(parts) == 1:
        return parts
    brackets = [[_bounds(item, pattern) for item in body.split(",")] for body in parts[1::2]]
    count = 1
    for bracket in brackets:
        count *= sum(last - first + 1 for first, last, _ in bracket)
        if count > MAX_HOSTS:
            raise SpecError(f"{pattern!r} names more than the limit of {MAX_HOSTS:,} hosts")
    choices = [[literal] for literal in parts]
    choices[1::2] = [
        [str(number).zfill(width) for first, last, width in bracket for number in range(first, last + 1)]
        for bracket in brackets
    ]
    return ["".join(choice) for choice in itertools.product(*choices)]


def _bounds(item: str, pattern: str) -> tuple[int, int, int]:
    match = _RANGE.fullmatch(item.strip())
    if not match:
        raise SpecError(f"{item!r} in {pattern!r} is not a number or a range such as 01-04")
    first, last = match[1], match[2] or match[1]
    if int(last) < int(first):
        raise SpecError(f"the range {item!r} in {pattern!r} runs backwards; write {last}-{first}")
    return int(first), int(last), len(first)
