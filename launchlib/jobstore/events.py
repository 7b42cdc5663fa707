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
    attempt: int
    state: State


@restorable
@attrs.frozen
class Output(_Stamped):
    """A piece of output, cut anywhere. With ``rank=None`` it comes from the shell text around the ranks."""

    attempt: int
    host: str
    role: str
    rank: int | None
    stream: Literal["stdout", "stderr", "engine", "metrics"]
    data: bytes

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


@restorable
@attrs.frozen
class RankStarted(_Stamped):
    attempt: int
    host: str
    role: str
    rank: int
    pid: int


@restorable
@attrs.frozen
class RankExited(_Stamped):
    """One of ``exit_code`` and ``signal`` is None."""

    attempt: int
    host: str
    role: str
    rank: int
    exit_code: int | None
    signal: Signals | None


@attrs.frozen
class RankPaused(_Stamped):
    """The rank waits in the debugger. ``where`` is such as ``step (train.py:40)``."""

    attempt: int
    host: str
    role: str
    rank: int
    where: str


@restorable
@attrs.frozen
class Notice(_Stamped):
    """launchlib's own words. A ``warning`` reaches the user even with ``echo=False``."""

    text: str
    warning: bool = False


@attrs.frozen
class Metrics(_Stamped):
    """One call of ``log_metrics``. Its ``time`` is by the clock of the rank's host."""

    attempt: int
    host: str
    role: str
    rank: int
    values: dict[str, float] = attrs.field(hash=False)

    def to_dict(self) -> dict[str, Any]:
        """A row of a table. A value that is named like one of the other columns takes its place."""
        place = {"attempt": self.attempt, "role": self.role, "rank": self.rank}
        return {"time": self.time, **place, **self.values}


Event = StateChanged | Output | RankStarted | RankExited | RankPaused | Notice | Metrics
