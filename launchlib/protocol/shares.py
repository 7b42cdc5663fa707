"""What the controllers of one job tell each other, when each host starts its own share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

from .message import Message

VERSION = 1


class RosterEntry(TypedDict):
    slots: int | None
    gpus: int
    address: str | None


class ShareEnd(TypedDict):
    """``failures`` and ``stacks`` hold the fields of Failure and Stack."""

    node: int
    failures: list[dict[str, Any]]
    timed_out: bool
    stacks: list[dict[str, Any]]


class BetweenShares(Message):
    pass


class Greeting(BetweenShares, op="launchlib-meeting"):
    """The first host speaks first."""

    version: int


class Hello(BetweenShares, op="hello"):
    """``problem`` is why this host cannot take part. Any program may connect, so all has a default."""

    node: int = -1
    nodes: int = 0
    slots: int | None = None
    gpus: int = 0
    problem: str | None = None
    address: str | None = None
    scripts: dict[str, str] | None = None  # Their fingerprints.
    mark: str | None = None  # A file in its working folder.
    knows_stops: bool = False  # 0.1.0 would take a message about stopping for a lost host.


class TurnedAway(BetweenShares, op="refused"):
    why: str


class Roster(BetweenShares, op="roster"):
    job: str
    entries: list[RosterEntry]
    problems: dict[str, str]
    warnings: Sequence[str] = ()
    all_know_stops: bool = False


class Alarm(BetweenShares, op="alarm"):
    """A share has failed. It comes ahead of the details, so that all ranks have their grace together."""


class StopWanted(BetweenShares):
    """To the first host, which then holds and releases every host's ``should_stop()``."""


class HoldChecks(BetweenShares):
    round: int


class ChecksHeld(BetweenShares):
    round: int
    held: list[tuple[str, int, bool]] | None


class ReleaseChecks(BetweenShares):
    limits: dict[str, int]


class ShareEnds(BetweenShares, op="reports"):
    """From the first host, ``absent`` has the stacks of ranks that others may have waited for in vain."""

    reports: list[ShareEnd]
    absent: Sequence[dict[str, Any]] = ()
