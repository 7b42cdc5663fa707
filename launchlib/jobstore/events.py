"""What a job tells those who follow it."""

from __future__ import annotations

import time
from signal import Signals
from typing import Any, Literal

import attrs

from launchlib.spec.state import restorable

State = Literal[
    "starting", "waiting", "running", "stopping", "succeeded", "failed", "stopped", "inconclusive"
]
ENDED: tuple[State, ...] = ("succeeded", "failed", "stopped", "inconclusive")


@attrs.frozen(kw_only=True)
class _Stamped:
    """``time`` is in seconds since the epoch; launchlib 0.1.0 stored none.

    ``position`` grows along a job's stored events, and lets a reader go on after this one.
    """

    time: float | None = attrs.field(factory=time.time, eq=False, repr=False)
    position: int = attrs.field(default=0, eq=False, repr=False)


@restorable
@attrs.frozen
class StateChanged(_Stamped):
    """The job has entered ``state`` (see ``Job.state``), in its ``attempt``, which counts from 0.

    ``time`` is in seconds since the epoch, and ``position`` is for ``Job.events(after=...)``.
    """

    attempt: int
    state: State


@restorable
@attrs.frozen
class Output(_Stamped):
    """A piece of output: the bytes ``data`` on ``stream``, cut anywhere and not at lines.

    It comes from ``rank`` of ``role`` on ``host``, in ``attempt``; with ``rank=None``, from the shell text
    around the ranks. ``time`` is in seconds since the epoch, and ``position`` is for ``events(after=...)``.
    """

    attempt: int
    host: str
    role: str
    rank: int | None
    stream: Literal["stdout", "stderr", "engine", "metrics"]
    data: bytes

    @property
    def text(self) -> str:
        """The data as UTF-8, with a replacement character for what is not valid."""
        return self.data.decode(errors="replace")


@restorable
@attrs.frozen
class RankStarted(_Stamped):
    """The ``rank`` of ``role`` has started in ``attempt``, as the process ``pid`` on ``host``.

    ``time`` is in seconds since the epoch, and ``position`` is for ``Job.events(after=...)``.
    """

    attempt: int
    host: str
    role: str
    rank: int
    pid: int


@restorable
@attrs.frozen
class RankExited(_Stamped):
    """The ``rank`` of ``role`` on ``host`` has ended in ``attempt``, with ``exit_code`` or by ``signal``.

    The other of the two is None. ``time`` is in seconds since the epoch, and ``position`` is for
    ``Job.events(after=...)``.
    """

    attempt: int
    host: str
    role: str
    rank: int
    exit_code: int | None
    signal: Signals | None


@attrs.frozen
class RankPaused(_Stamped):
    """The ``rank`` of ``role`` on ``host`` waits in the debugger in ``attempt``; ``Job.debug()`` reaches it.

    ``where`` is such as ``step (train.py:40)``. ``time`` is in seconds since the epoch, and ``position`` is
    for ``Job.events(after=...)``.
    """

    attempt: int
    host: str
    role: str
    rank: int
    where: str


@restorable
@attrs.frozen
class Notice(_Stamped):
    """A message of launchlib's own, in ``text``. A ``warning`` is shown even with ``echo=False``.

    ``time`` is in seconds since the epoch, and ``position`` is for ``Job.events(after=...)``.
    """

    text: str
    warning: bool = False


@attrs.frozen
class Metrics(_Stamped):
    """The ``values`` of one call of ``log_metrics``, by ``rank`` of ``role`` on ``host``, in ``attempt``.

    ``time`` is in seconds since the epoch, by that host's clock. ``position`` is for ``metrics(after=...)``.
    """

    attempt: int
    host: str
    role: str
    rank: int
    values: dict[str, float] = attrs.field(hash=False)

    def to_dict(self) -> dict[str, Any]:
        """Return a row for ``pandas.DataFrame``: time, attempt, role, rank, and over them the values."""
        place = {"attempt": self.attempt, "role": self.role, "rank": self.rank}
        return {"time": self.time, **place, **self.values}


Event = StateChanged | Output | RankStarted | RankExited | RankPaused | Notice | Metrics
