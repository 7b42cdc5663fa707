"""Folds names and numbers into ranges, such as ``gpu[01-04,9]``."""

from __future__ import annotations

import re
from collections.abc import Iterable

_DIGITS = re.compile(r"([0-9]+)")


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
