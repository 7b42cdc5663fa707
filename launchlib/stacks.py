"""Where each rank is, with equal stacks grouped so that the odd one stands out."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator

import attrs

from launchlib import markup
from launchlib.spec.ranges import counted, fold_numbers
from launchlib.spec.role import DEFAULT_ROLE

_FRAME = re.compile(r'^ +File "(.*)", line (\d+|\?\?\?) in (.*)$', re.M)
_THREAD = re.compile(r"^(?:Current thread|Thread|Stack)\b.*$", re.M)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3|^<frozen")
_ESCAPED = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")  # How a dump spells non-ASCII text.
_REPORTING = re.compile(r'/_launchlib/rank/hook\.py", line \S+ in (report|_excepthook|_exiting)$', re.M)
_GLUE = ("wrapper", "inner", "decorate_context")


def name_ranks(role: str, ranks: Iterable[int]) -> str:
    """``rank 3``, ``ranks 0-2``, or ``server 0`` for a role of that name."""
    numbers = sorted(ranks)
    noun = role if role != DEFAULT_ROLE else "rank" if len(numbers) == 1 else "ranks"
    return f"{noun} {fold_numbers(numbers)}"


@attrs.frozen
class Frame:
    file: str
    line: int
    function: str


@attrs.frozen
class Stack:
    """One rank's. ``text`` shows every thread; if it is empty, ``state`` says why."""

    role: str
    rank: int
    host: str
    text: str
    state: str = ""

    @property
    def frames(self) -> tuple[Frame, ...]:
        """The main thread's, outermost first, without launchlib's own."""
        main = _ESCAPED.sub(lambda code: chr(int(code[0][2:], 16)), _THREAD.split(self.text)[-1])
        found = [Frame(file, int(line.strip("?") or 0), name) for file, line, name in _FRAME.findall(main)]
        ours = [index for index, frame in enumerate(found) if "/_launchlib/" in frame.file]
        if ours and ours[0] == 0:
            return ()
        return tuple(reversed(found[: ours[0]] if ours else found))

    @property
    def where(self) -> str:
        """The call that the rank is in, at the last line of the user's own code."""
        frames = self.frames
        if _REPORTING.search(self.text):
            return "already exiting"
        if not frames:
            return (
                "idle in launchlib" if "/_launchlib/" in self.text else f"with no Python stack ({self.state})"
            )
        own = [index for index, frame in enumerate(frames) if not _LIBRARY.search(frame.file)]
        last = own[-1] if own else len(frames) - 1
        called = (
            f.function for f in frames[last + 1 :] if f.function not in _GLUE and f.function[0] not in "_<"
        )
        place = frames[last]
        is_importing = any(
            frame.file.startswith("<frozen importlib") for frame in frames[last + 1 : last + 2]
        )
        call = "an import" if is_importing else next(called, place.function)
        return f"in {call} ({posixpath.basename(place.file)}:{place.line})"


@attrs.frozen(repr=False)
class Stacks:
    """``str`` gives one line; ``details()`` gives each group's whole stack; ``stacks[rank]`` gives one."""

    ranks: tuple[Stack, ...] = ()

    @property
    def groups(self) -> list[list[Stack]]:
        """Ranks whose own code is at the same place, largest group first."""
        groups: dict[object, list[Stack]] = {}
        for stack in self.ranks:
            own = [(posixpath.basename(f.file), f.line) for f in stack.frames if not _LIBRARY.search(f.file)]
            groups.setdefault((stack.role, stack.where, *own), []).append(stack)
        return sorted(groups.values(), key=len, reverse=True)

    def details(self) -> str:
        return "\n\n".join(f"{_title(group)}\n{_trace(group[0])}".rstrip() for group in self.groups)

    def __getitem__(self, rank: int) -> Stack:
        # Services come first in a job, and a bare number means a worker.
        for stack in reversed(self.ranks):
            if stack.rank == rank:
                return stack
        raise KeyError(f"rank {rank} was not running")

    def __len__(self) -> int:
        return len(self.ranks)

    def __iter__(self) -> Iterator[Stack]:
        return iter(self.ranks)

    def __str__(self) -> str:
        return "; ".join(map(_title, self.groups)) or "no rank is running"

    def __repr__(self) -> str:
        return f"<Stacks: {self}>"

    def _repr_html_(self) -> str:
        parts = [markup.details(_title(group), _trace(group[0])) for group in self.groups]
        return markup.panel(f"Stacks of {counted(len(self), 'rank')}", *parts)


def _title(group: list[Stack]) -> str:
    return f"{name_ranks(group[0].role, (stack.rank for stack in group))} {group[0].where}"


def _trace(stack: Stack) -> str:
    return "\n".join(
        f'  File "{frame.file}", line {frame.line}, in {frame.function}' for frame in stack.frames
    )
