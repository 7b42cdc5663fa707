"""What an agent and those who connect to its socket tell each other: stand-ins, and the ranks' hooks.

They are always of the same version. A stand-in is answered with a line that holds its exit code.
"""

from __future__ import annotations

from .message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import CallEnd, CollectiveRow, ProcessSettings

_NO_FDS: dict[int, int] = {}


class ToAgent(Message):
    """In a connection's first message, ``token`` names the role or the rank that it is about."""

    token: str = ""


class StandsIn(ToAgent):
    """``kind`` is what for: "enter" (the training command), "rank", "ssh", or a new login to "resume" or
    "adopt" the link. The rest is how it was started; a login, which boot.py announces, gives only ``fds``.
    """

    kind: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    fds: dict[int, int]
    inherit: ProcessSettings


class Exiting(ToAgent):
    pid: int
    code: int


class Uncaught(ToAgent):
    """The blob is the pickled exception."""

    pid: int
    traceback: str


class AwaitsCalls(ToAgent):
    pass


class Returns(ToAgent):
    """As ``reports.Replied``. A value that is to go through the hatch is the one descriptor."""

    reply: CallEnd | None
    size: int = 0
    fds: dict[int, int] = _NO_FDS


class Watches(ToAgent):
    """From the thread beside a process group."""

    pid: int


class HoldsException(ToAgent):
    """The blob is the pickled exception. Without a traceback, none is held any more."""

    traceback: str | None = None
    is_fatal: bool = False
    is_slow: bool = False
    stuck_in: str | None = None


class HasCollectives(ToAgent):
    asked_at: float
    collectives: list[CollectiveRow]


class HasWaited(ToAgent):
    seconds: float


class LogsMetrics(ToAgent):
    """The one descriptor is a pipe, in which each line is ``[TIME, {NAME: NUMBER}]``."""

    fds: dict[int, int]


class Remarks(ToAgent):
    """Something for the user to read."""

    text: str
    warning: bool = True


class WasWarned(ToAgent):
    """A rank that calls ``should_stop`` has had a scheduler's signal."""

    signal: str


class Prompts(ToAgent):
    """From pdb, until it hangs up. With a ``prompt`` it waits; without ``where`` the rank runs."""

    text: str
    prompt: str | None
    where: str | None


class ToRank(Message):
    pass


class MakeCall(ToRank):
    """As ``orders.PassCall``. The call is the blob or the one descriptor, unless ``trouble`` has lost it."""

    fds: dict[int, int] = _NO_FDS
    is_near: bool = False
    is_withdrawn: bool = False
    trouble: str | None = None

    @property
    def is_the_end(self) -> bool:
        return not (self.blob or self.fds or self.is_withdrawn or self.trouble)


class ListCollectives(ToRank):
    """The stacks are dumped first. ``asked_at`` comes back, and tells a late answer from the present one."""

    asked_at: float


class TimeTheWait(ToRank):
    pass


class TypeLine(ToRank):
    line: str


class LookFromTheSide(ToRank):
    """To the watcher: the main thread does not come to the debugger."""


class AbortGroups(ToRank):
    """To the watcher of a session's rank."""

    recovery: str
