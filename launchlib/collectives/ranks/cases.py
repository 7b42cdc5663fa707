"""Each collective with its inputs and the output that it must give.

Values are random whole numbers, seeded by sender and receiver, so data that goes to the wrong place cannot
pass. Every rank works out what it should get in plain Python, with no communication.
"""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable

from launchlib.collectives.ranks.group import Blocks, Buffer, Group, Handle

COLLECTIVES = (
    "broadcast",
    "reduce",
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "gather",
    "scatter",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "all_to_all",
    "all_to_all_single",
    "all_to_all_uneven",
)
ROOTED = ("broadcast", "reduce", "gather", "scatter")
WIDTHS = {"float32": 4, "float64": 8, "float16": 2, "bfloat16": 2, "int32": 4, "int64": 8}

_PERIOD = 251  # A prime, so that no chunk of a power of two lands on equal values.
_EXACT_UP_TO = {"float16": 1 << 11, "bfloat16": 1 << 8}
_BLANK = [-1]
_FOLDS: dict[str, Callable[[tuple[int, ...]], int]] = {
    "SUM": sum,
    "PRODUCT": math.prod,
    "MIN": min,
    "MAX": max,
}


class Case:
    """One call on one rank. Without ``expected``, this rank receives nothing."""

    def __init__(self, group: Group, what: str, dtype: str, before: Blocks, expected: Blocks | None) -> None:
        self._group, self._what = group, what
        self.output: Buffer = group.buffer(before, dtype)
        self._before = group.buffer(before, dtype)
        self._expected = None if expected is None else group.buffer(expected, dtype)
        self.start: Callable[[], Handle]

    def reset(self) -> None:
        self.output[:] = self._before

    def fault(self) -> str | None:
        if self._expected is None or self._group.are_equal(self.output, self._expected):
            return None
        pairs = enumerate(zip(self.output.tolist(), self._expected.tolist(), strict=True))
        index, (got, wanted) = next((index, pair) for index, pair in pairs if pair[0] != pair[1])
        return f"element {index} is {got:.10g} and should be {wanted:.10g} ({self._what})"


class Cases:
    """Makes cases in which each rank's share has ``count`` elements. Each ``seed`` gives other values."""

    def __init__(self, group: Group, count: int, dtype: str = "float32", seed: int = 0) -> None:
        self._group, self._count, self._dtype, self._seed = group, count, dtype, seed
        self._ranks = range(group.size)

    def collective(self, name: str, root: int = 0, op: str = "SUM") -> Case:
        group, rank, count = self._group, self._group.rank, self._count
        data: Blocks | None = None
        blank, own = [(_BLANK, count)], [(self._values(rank, op=op), count)]
        wide_blank = [(_BLANK, count * group.size)]
        for_each = [(self._values(rank, peer), count) for peer in self._ranks]
        arguments: list[object] = [root] if name in ROOTED else []
        before: Blocks
        if name == "broadcast":
            before, expected = own, [(self._values(root), count)]
        elif name in ("reduce", "all_reduce"):
            before, expected = own, [(self._reduced(0, op), count)]
            arguments.insert(0, op)
        elif name in ("gather", "all_gather", "all_gather_into_tensor"):
            data, before, expected = own, wide_blank, [(self._values(peer), count) for peer in self._ranks]
        elif name == "scatter":
            data, before, expected = for_each, blank, [(self._values(root, rank), count)]
        elif name in ("reduce_scatter", "reduce_scatter_tensor"):
            data, before, expected = for_each, blank, [(self._reduced(rank, op), count)]
        elif name in ("all_to_all", "all_to_all_single"):
            data, before = for_each, wide_blank
            expected = [(self._values(peer, rank), count) for peer in self._ranks]
        else:
            given = [_uneven(rank, peer) * count for peer in self._ranks]
            taken = [_uneven(peer, rank) * count for peer in self._ranks]
            data = [(self._values(rank, peer), given[peer]) for peer in self._ranks]
            before = [(_BLANK, sum(taken))]
            expected = [(self._values(peer, rank), taken[peer]) for peer in self._ranks]
            arguments = [taken, given]
        what = [f"{name} of {count} {self._dtype}"]
        what += [op] if op != "SUM" else []
        what += [f"root {root}"] if name in ROOTED else []
        is_idle = name in ("reduce", "gather") and rank != root
        case = Case(group, ", ".join(what), self._dtype, before, None if is_idle else expected)
        inputs = [] if data is None else [group.buffer(data, self._dtype)]
        case.start = functools.partial(getattr(group, name), case.output, *inputs, *arguments)
        return case

    def sending(self, target: int) -> Case:
        blocks = [(self._values(self._group.rank, target), self._count)]
        case = Case(self._group, f"{self._count} {self._dtype} to rank {target}", self._dtype, blocks, blocks)
        case.start = functools.partial(self._group.send, case.output, target)
        return case

    def receiving(self, source: int) -> Case:
        what = f"{self._count} {self._dtype} from rank {source}"
        expected = [(self._values(source, self._group.rank), self._count)]
        case = Case(self._group, what, self._dtype, [(_BLANK, self._count)], expected)
        case.start = functools.partial(self._group.recv, case.output, source)
        return case

    def _values(self, source: int, target: int = 0, op: str = "SUM") -> list[int]:
        """So small that a reduction is exact in any order. Among many ranks, that makes most neutral."""
        exact = _EXACT_UP_TO.get(self._dtype, 1 << 24)
        if op == "PRODUCT":
            neutral, largest, most_ranks = 1, 7, int(math.log(exact, 7))
        else:
            neutral, largest = 0, min(9999, max(7, exact // self._group.size))
            most_ranks = exact // largest
        turn = math.ceil(self._group.size / most_ranks)
        draw = random.Random(f"{self._seed} {source} {target}")
        values = draw.choices(range(neutral + 1, largest + 1), k=min(self._count, _PERIOD))
        return [value if (index + source) % turn == 0 else neutral for index, value in enumerate(values)]

    def _reduced(self, target: int, op: str) -> list[int]:
        rows = [self._values(source, target, op) for source in self._ranks]
        return [_FOLDS[op](column) for column in zip(*rows, strict=True)]


def _uneven(source: int, target: int) -> int:
    """Nothing, one share or two, and never the same in both directions between neighbours."""
    return (source + 2 * target + 1) % 3
