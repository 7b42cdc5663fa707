"""Bracket ranges: ``gpu[01-04,9]`` to names, and back."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from launchlib.errors import SpecError

MAX_HOSTS = 100_000

_BRACKET = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,255})(?:\s*-\s*([0-9]{1,255}))?")
_DIGITS = re.compile(r"([0-9]+)")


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


def counted(number: int, noun: str) -> str:
    """``1 rank``, ``2 ranks``."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def fold_numbers(numbers: Iterable[int]) -> str:
    """``[0, 1, 2, 4]`` becomes ``0-2,4``. The order is kept."""
    return _fold_digits(map(str, numbers))


def _fold_digits(numbers: Iterable[str]) -> str:
    runs: list[list[str]] = []
    for number in numbers:
        if runs and number == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)


def fold_names(names: Iterable[str]) -> str:
    """``gpu01``, ``gpu02``, ``login`` becomes ``gpu[01-02],login``. The order is kept."""
    return ",".join(fold_patterns(names))


def fold_patterns(names: Iterable[str]) -> list[str]:
    """One pattern for each stretch of neighbours that differ in the same number."""
    stretches: list[_Stretch] = []
    for name in names:
        # The digits of an IPv6 address are not a counter.
        parts = [name] if ":" in name else _DIGITS.split(name)
        if not (stretches and stretches[-1].take(parts)):
            stretches.append(_Stretch(parts))
    return [stretch.pattern() for stretch in stretches]


class _Stretch:
    def __init__(self, parts: list[str]) -> None:
        self.parts = parts  # text and numbers alternate, so numbers have odd indexes
        self.varying = 0
        self.numbers: list[str] = []

    def take(self, parts: list[str]) -> bool:
        if len(parts) != len(self.parts):
            return False
        differing = [index for index, part in enumerate(parts) if part != self.parts[index]]
        if len(differing) != 1 or differing[0] % 2 == 0 or self.varying not in (0, differing[0]):
            return False
        if not self.varying:
            self.varying = differing[0]
            self.numbers.append(self.parts[self.varying])
        self.numbers.append(parts[self.varying])
        return True

    def pattern(self) -> str:
        parts = list(self.parts)
        if self.varying:
            parts[self.varying] = f"[{_fold_digits(self.numbers)}]"
        return "".join(parts)
