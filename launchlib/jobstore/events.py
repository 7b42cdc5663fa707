"""What a job tells those who follow it."""

from __future__ import annotations

from signal import Signals
from typing import Literal

import attrs

State = Literal["starting", "waiting", "running", "stopping", "succeeded", "failed", "stopped"]
ENDED: tuple[State, ...] = ("succeeded", "failed", "stopped")


@attrs.frozen
class StateChanged:
    attempt: int
    state: State


@attrs.frozen
class Output:
    """A piece of output, cut anywhere. With ``rank=None`` it comes from the shell text around the ranks."""

    attempt: int
    host: str
    role: str
    rank: int | None
    stream: Literal["stdout", "stderr", "engine"]
    data: bytes

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


@attrs.frozen
class RankStarted:
    attempt: int
    host: str
    role: str
    rank: int
    pid: int


@attrs.frozen
class RankExited:
    """One of ``exit_code`` and ``signal`` is None."""

    attempt: int
    host: str
    role: str
    rank: int
    exit_code: int | None
    signal: Signals | None


@attrs.frozen
class Notice:
    """launchlib's own words. A ``warning`` reaches the user even with ``echo=False``."""

    text: str
    warning: bool = False


Event = StateChanged | Output | RankStarted | RankExited | Notice
