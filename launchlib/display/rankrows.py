"""Which ranks share a row of a job's view: only those that are alike, so that an odd one stands out."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Sequence

import attrs

_MOST_ROWS = 8
_FEW_VALUES = 3  # A number that varies more among the ranks, as a loss does, tells none of them apart.
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_NO_WORD = re.compile(r"[\W\d]+")


@attrs.frozen
class RankView:
    """``said`` is its latest line. ``is_silent``: it has said nothing for a while, though others have."""

    role: str
    number: int
    host: str
    state: str
    said: str = ""
    is_silent: bool = False


def into_rows(ranks: Sequence[RankView]) -> list[list[RankView]]:
    """The finest grouping that fits. Ranks in different states never share a row."""
    alike = _likeness(ranks)
    likenesses: list[Callable[[RankView], object]] = [
        lambda rank: rank.number,
        lambda rank: (rank.host, rank.said),
        lambda rank: rank.said,
        alike,
        lambda rank: _wording(rank.said),
        lambda rank: bool(rank.said),
    ]
    for likeness in likenesses:
        rows: dict[object, list[RankView]] = {}
        for rank in ranks:
            rows.setdefault((rank.role, rank.state, rank.is_silent, likeness(rank)), []).append(rank)
        if len(rows) <= _MOST_ROWS:
            break
    return list(rows.values())


def _wording(line: str) -> str:
    """Without its numbers, and so without a progress bar's fill."""
    return _NO_WORD.sub(" ", _NUMBER.sub("", line)).strip()


def _likeness(ranks: Sequence[RankView]) -> Callable[[RankView], object]:
    """The same words, and the same numbers wherever most ranks agree, as they do on the step."""
    seen = collections.defaultdict[tuple[str, int], set[str]](set)
    for rank in ranks:
        wording = _wording(rank.said)
        for place, number in enumerate(_NUMBER.findall(rank.said)):
            seen[wording, place].add(number)

    def likeness(rank: RankView) -> object:
        wording, numbers = _wording(rank.said), enumerate(_NUMBER.findall(rank.said))
        return wording, *(number for place, number in numbers if len(seen[wording, place]) <= _FEW_VALUES)

    return likeness
