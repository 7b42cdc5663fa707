"""How long an agent goes on without its controller. No clock and no I/O.

The controller's side of the same bargain is its ``contact.py``.
"""

from __future__ import annotations

SILENT_BEATS = 3  # A peer that has missed so many heartbeats is away.


class Orphaned:
    """The controller is gone: end the ranks and leave. ``late`` seconds come off their grace."""

    def __init__(self, why: str, late: float = 0.0) -> None:
        self.why, self.late = why, late


class Lease:
    """Times are on whichever clock the caller passes as ``now``."""

    def __init__(self, seconds: float, allowance: float, beat: float, now: float) -> None:
        self.beat = beat
        self.is_detached = False  # Until the launch is complete, even a detached job needs its controller.
        self.is_leaving = False
        self._seconds, self._allowance = seconds + allowance, allowance
        self._last_heard = now
        self._is_connected = False

    def is_away(self, now: float) -> bool:
        """Whether the controller is, for the moment."""
        return not self._is_connected or now - self._last_heard > SILENT_BEATS * self.beat

    def is_alone(self, now: float) -> bool:
        """Whether the agent has to do by itself what the controller would have ordered."""
        return self.is_detached and self.is_away(now)

    def heard(self, now: float) -> None:
        """A new login counts, as any byte does."""
        self._is_connected, self._last_heard = True, now

    def hung_up(self) -> Orphaned | None:
        self._is_connected = False
        return self._give_up(Orphaned("its connection was closed"))

    def tick(self, now: float) -> Orphaned | None:
        if now - self._last_heard <= self._seconds:
            return None
        return self._give_up(Orphaned("it heard nothing from the controller (Policy.lease)", self._allowance))

    def next_tick(self, now: float) -> float:
        """In how many seconds."""
        left = self._last_heard + self._seconds - now
        return left if 0 < left < 1 else 1

    def _give_up(self, verdict: Orphaned) -> Orphaned | None:
        if self.is_detached or self.is_leaving:
            return None
        self.is_leaving = True
        return verdict
