"""What an agent tells the controller.

Version 1 may still run detached jobs, and its journals are replayed: no ``op`` or field here can change.
A controller passes over a report that it does not know. ``at`` is on the host's monotonic clock.
"""

from __future__ import annotations

from .message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Sequence

    from .shapes import CallEnd, StackRow, StreamName


class HostNews(Message):
    pass


class Answered(HostNews, op="answer"):
    ask: str
    answer: Any = None
    error: str | None = None

    @classmethod
    def of(cls, ask: str, value: Any) -> Answered:
        """A dict's blob travels as the message's."""
        if isinstance(value, dict) and isinstance(value.get("blob"), bytes):
            return cls(ask=ask, answer={**value, "blob": None}, blob=value["blob"])
        return cls(ask=ask, answer=value)

    @property
    def value(self) -> Any:
        has_blob = isinstance(self.answer, dict) and self.answer.get("blob", "") is None
        return {**self.answer, "blob": self.blob} if has_blob else self.answer


class Terminated(HostNews, op="terminated"):
    why: str = "its agent got SIGTERM, as when a scheduler ends a job or a host shuts down"


class Hearing(HostNews):
    """The agent hears nothing, and has its lease from ``since``; or, with None, it hears again."""

    at: float
    since: float | None


class Farewell(HostNews):
    """The host is clean, and the agent leaves no journal."""


class OutputGap(HostNews, op="gap"):
    """From version 1: a replay lacks the output, for which the disk had no room."""


class LinkLost(HostNews):
    """From the link itself, as its last word. ``since`` is on the controller's clock."""

    why: str
    since: float


class LinkSilent(HostNews):
    """From the link itself, about a detached job's host."""


class RelayOutput(HostNews):
    """The blob is what a program on Slurm's login host wrote."""

    relay: str
    is_error: bool


class RelayEnded(HostNews):
    relay: str


class RunNews(HostNews):
    run: str


class RunClosed(RunNews, op="closed"):
    pass


class SawEnd(RunNews):
    """The agent of that other host has ended, and left no journal."""

    host: str


class LastStacks(RunNews, op="last_stacks"):
    """Taken as a detached job's host stopped its ranks unasked."""

    stacks: list[StackRow]


class Wrote(RunNews, op="output"):
    """The blob. Without a rank it is from the shell text, or with ``stream="engine"`` from the engine."""

    role: str
    rank: int | None
    stream: StreamName


class Skipped(RunNews):
    """A replay leaves out the first ``size`` bytes of this stream, which an earlier controller has logged."""

    role: str
    rank: int | None
    stream: StreamName
    size: int


class WantsDaemon(RunNews, op="daemon"):
    role: str
    address: str
    command: list[str]


class Started(RunNews, op="started"):
    role: str
    rank: int
    pid: int


class Replied(RunNews, op="reply"):
    """The blob is a piece of a pickled value or exception, unless that lies in the hatch under ``ticket``.

    Only the last piece has a ``reply``, and only the first of several has the ``size`` of the whole.
    """

    role: str
    rank: int
    reply: CallEnd | None
    size: int = 0
    ticket: int = 0


class Remarked(RunNews):
    """Becomes a notice, once for each text."""

    text: str
    warning: bool = True


class Paused(RunNews):
    """The rank sits in pdb; or, with None, it no longer does."""

    role: str
    rank: int
    where: str | None


class WantsStop(RunNews):
    """The job should be asked to stop, because of this signal to a rank."""

    signal: str


class Timed(RunNews):
    at: float


class Finished(Timed, op="finished"):
    """The role's ranks, engine and shell text have all ended well on this host."""

    role: str


class Incident(Timed):
    """May be quoted in an error. An adopting controller knows no secrets, and learns those ``exposed``."""

    traceback: str | None = None
    exposed: Sequence[str] = ()


class Broke(Incident, op="broke"):
    """Something that is no rank has failed."""

    role: str | None
    what: str
    code: int | None
    detail: str | None


class RankIncident(Incident):
    """``stopped``: launchlib had signalled the rank by then."""

    role: str
    rank: int
    stopped: bool = False


class Raised(RankIncident, op="raised"):
    """The blob is the pickled exception."""

    traceback: str


class CleaningUp(RankIncident):
    """An exception is held up in a ``finally`` block. Without a traceback, it no longer is."""

    is_fatal: bool = False
    is_slow: bool = False
    stuck_in: str | None = None


class Stuck(RankIncident, op="stuck"):
    """The rank called ``sys.exit(code)``, and is still there."""

    code: int


class Exited(RankIncident, op="exited"):
    """``was_told_to_stop``: its ``should_stop()`` had turned true, so its work may be unfinished."""

    code: int
    out_of_memory: str | None
    was_told_to_stop: bool = False
