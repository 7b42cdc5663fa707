"""Where each rank is, with equal stacks grouped so that the odd one stands out."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from launchlib.display import markup
from launchlib.spec.ranges import counted, fold_numbers
from launchlib.spec.role import DEFAULT_ROLE
from launchlib.spec.state import restorable

_FRAME = re.compile(r'^ +File "(.*)", line (\d+|\?\?\?) in (.*)$', re.M)
_THREAD = re.compile(r"^(?:Current thread|Thread|Stack)\b.*$", re.M)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3|/torch/distributed/|^<frozen")
_ESCAPED = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")  # How a dump spells non-ASCII text.
_REPORTING = re.compile(r'/_launchlib/rank/hook\.py", line \S+ in (report|_excepthook|_exiting)$', re.M)
_DISTRIBUTED = re.compile(r"/torch/distributed/distributed_c10d\.py$")
_MAY_WAIT = re.compile(r"/torch/(distributed|autograd|nn/parallel)/|/rank/ucc/")
_UNDER_TORCH = re.compile(r"/_launchlib/rank/(ucc/|progress\.py)")  # Ours, but called by the user's code.
_IN_PDB = re.compile(r'/_launchlib/rank/debugger\.py", line \S+ in interaction$', re.M)
_TO_PDB = re.compile(r"/bdb\.py$|/_launchlib/rank/(debugger|hook)\.py$")
_GLUE = ("wrapper", "inner", "decorate_context")


def name_ranks(role: str, ranks: Iterable[int]) -> str:
    """``rank 3``, ``ranks 0-2``, or ``server 0`` for a role of that name."""
    numbers = sorted(ranks)
    noun = role if role != DEFAULT_ROLE else "rank" if len(numbers) == 1 else "ranks"
    return f"{noun} {fold_numbers(numbers)}"


@restorable
@attrs.frozen
class Frame:
    file: str
    line: int
    function: str


def _to_frames(frames: Iterable[Frame | Mapping[str, Any]]) -> tuple[Frame, ...]:
    return tuple(frame if isinstance(frame, Frame) else Frame(**frame) for frame in frames)


def _to_collectives(found: Iterable[Collective | Mapping[str, Any]]) -> tuple[Collective, ...]:
    return tuple(one if isinstance(one, Collective) else Collective(**one) for one in found)


def _to_numbers(numbers: Iterable[int]) -> tuple[int, ...]:
    return tuple(numbers)


@attrs.frozen
class Collective:
    """How far a rank is in one process group: its oldest open collective, or else its last.

    ``name`` is empty if none is on record. It began ``age`` seconds ago at ``frames``, outermost first, with
    an input of that ``shape`` and ``dtype``. ``earlier`` are the few before it. ``members`` is empty for a
    group of all ranks; they and ``rank`` are torch's numbers. ``starts`` has the number and the time of many
    collectives, and is kept only until the ranks are diagnosed.
    """

    group: str
    name: str = ""
    number: int = 0
    is_open: bool = False
    frames: tuple[Frame, ...] = attrs.field(default=(), converter=_to_frames)
    age: float = attrs.field(default=0.0, eq=False)
    shape: tuple[int, ...] = attrs.field(default=(), converter=_to_numbers)
    dtype: str = ""
    backend: str = ""
    members: tuple[int, ...] = attrs.field(default=(), converter=_to_numbers)
    rank: int | None = None
    earlier: tuple[Collective, ...] = attrs.field(default=(), converter=_to_collectives, repr=False)
    starts: Sequence[tuple[int, float]] = attrs.field(default=(), eq=False, repr=False)

    @property
    def channel(self) -> object:
        """What the numbers count in. Disjoint groups may share a name; each backend counts for itself."""
        return self.group, self.members, self.backend

    @property
    def place(self) -> str:
        frames = _without_ours(self.frames)
        return _place(frames) if frames else ""


@restorable
@attrs.frozen
class Stack:
    """Where the ``rank`` of ``role`` on ``host`` is. ``where`` says it in a few words.

    Attributes:
        text: The Python stack of every thread. If it is empty, ``state`` says why.
        collectives: For each process group, its oldest open collective or else its last, if torch's flight
            recorder could be read.
    """

    role: str
    rank: int
    host: str
    text: str
    state: str = ""
    collectives: tuple[Collective, ...] = attrs.field(default=(), converter=_to_collectives)

    @property
    def frames(self) -> tuple[Frame, ...]:
        """The main thread's frames, outermost first, each with its ``file``, ``line`` and ``function``."""
        return _without_ours(self._main_thread)

    @property
    def where(self) -> str:
        """The call that the rank is in, at the last line of the user's own code.

        NCCL's calls return at once, so an open collective comes first, wherever Python has got to.
        """
        frames, begun = self.frames, self._open
        if self._is_exiting:
            return "already exiting"
        if not frames:
            return (
                "idle in launchlib" if "/_launchlib/" in self.text else f"with no Python stack ({self.state})"
            )
        if self._is_paused:
            return f"paused by pdb in {_place(frames)}"
        origin = _without_ours(begun.frames) if begun else ()
        if begun is None or (origin and _place(origin) == _place(frames)):
            return f"in {_place(frames)}"
        return f"in {_place(origin) if origin else begun.name}, with Python ahead in {_place(frames)}"

    @property
    def _waits_in(self) -> str | None:
        """The function of torch.distributed that it is in, or else its open collective."""
        calls = (frame.function for frame in self._main_thread if _DISTRIBUTED.search(frame.file))
        return next(calls, self._open.name if self._open else None)

    @property
    def _may_be_waiting(self) -> bool:
        """Going by its frames alone. DDP waits in the backward pass."""
        return not self._is_paused and any(_MAY_WAIT.search(frame.file) for frame in self._main_thread[-1:])

    @property
    def _is_paused(self) -> bool:
        return bool(_IN_PDB.search(_THREAD.split(self.text)[-1]))

    @property
    def _is_stopped(self) -> bool:
        return ", stopped" in self.state

    def _shifted(self, seconds: float) -> Stack:
        """With its collectives' starts on another clock."""
        moved = [
            attrs.evolve(one, starts=[(number, at + seconds) for number, at in one.starts])
            for one in self.collectives
        ]
        return attrs.evolve(self, collectives=moved)

    @property
    def _is_exiting(self) -> bool:
        return bool(_REPORTING.search(self.text))

    @property
    def _open(self) -> Collective | None:
        return next((one for one in self.collectives if one.is_open), None)

    @property
    def _main_thread(self) -> list[Frame]:
        main = _ESCAPED.sub(lambda code: chr(int(code[0][2:], 16)), _THREAD.split(self.text)[-1])
        found = reversed(_FRAME.findall(main))
        frames = [Frame(file, int(line.strip("?") or 0), name) for file, line, name in found]
        if self._is_paused:
            return list(itertools.takewhile(lambda frame: not _TO_PDB.search(frame.file), frames))
        return frames


def _without_ours(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    frames = [frame for frame in frames if not _UNDER_TORCH.search(frame.file)]
    ours = [index for index, frame in enumerate(frames) if "/_launchlib/" in frame.file]
    return tuple(frames[ours[-1] + 1 :] if ours else frames)


def _place(frames: Sequence[Frame]) -> str:
    own = [index for index, frame in enumerate(frames) if not _LIBRARY.search(frame.file)]
    real = own or [index for index, frame in enumerate(frames) if not _is_frozen(frame)]
    if not real:
        return "an import"
    last = real[-1]
    called = (f.function for f in frames[last + 1 :] if f.function not in _GLUE and f.function[0] not in "_<")
    place = frames[last]
    is_importing = any(frame.file.startswith("<frozen importlib") for frame in frames[last + 1 : last + 2])
    call = "an import" if is_importing else next(called, place.function)
    return f"{call} ({posixpath.basename(place.file)}:{place.line})"


def _is_frozen(frame: Frame) -> bool:
    """Python's own machinery for imports, which says nothing about where a program is."""
    return frame.file.startswith(("<frozen importlib", "<frozen runpy"))


@restorable
@attrs.frozen(repr=False)
class Stacks:
    """Where all ranks are. ``print(stacks)`` gives one line, with ranks at the same place grouped.

    ``stacks[3]`` is the ``Stack`` of rank 3, and ``ranks`` holds all of them.
    """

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
        """Return text with the whole stack of the main thread, once for each group of ranks."""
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
    def lines(frames: Iterable[Frame]) -> list[str]:
        return [f'  File "{f.file}", line {f.line}, in {f.function}' for f in frames if not _is_frozen(f)]

    shown = lines(stack.frames)
    begun = stack._open
    origin = _without_ours(begun.frames) if begun else ()
    if begun and origin and stack.frames and _place(origin) != _place(stack.frames):
        shown += [
            f"  Its {begun.name}, number {begun.number} in group {begun.group}, began at:",
            *lines(origin),
        ]
    return "\n".join(shown)
