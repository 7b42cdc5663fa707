"""How long an agent goes on without its controller. No clock and no I/O.

The controller's side of the same bargain is its ``contact.py``.
"""

from __future__ import annotations

from ..protocol.reports import Hearing

SILENT_BEATS = 3  # A peer that has missed so many heartbeats is away.
NEVER = float("-inf")


class Orphaned:
    """The controller is gone: end the ranks and leave. ``late`` seconds come off their grace."""

    def __init__(self, why: str, late: float = 0.0) -> None:
        self.why, self.late = why, late


class Roll:
    """The hosts of one attempt vouch for each other, so that it can outlast the controller and still be
    replaced safely: once any one of them has left the roll, no lease is renewed by it any more.

    Once in a beat, each host `reports` to the first, which `takes` that and replies. Each names times only
    on the clock of the one who reads them, so a message that is held up never counts as fresh.
    """

    def __init__(self, place: int, size: int, now: float) -> None:
        self.place = place
        self.is_done = self.are_all_done = False  # With their ranks.
        self.whole_at = NEVER  # When all hosts were last known to be on the roll.
        self.vouched_at = now  # Should this host leave now, no host's `whole_at` will ever be later.
        self._size, self._echo = size, NEVER
        self._others: dict[int, tuple[float, bool]] = {}

    def reports(self) -> tuple[int, float, bool]:
        return self.place, self._echo, self.is_done

    def takes(self, place: int, echo: float, is_done: bool, now: float) -> tuple[float, float, bool]:
        if 0 < place < self._size and echo <= now:
            self._others[place] = max(self._others.get(place, (NEVER, False)), (echo, is_done))
        self.count(now)
        return now, now - self.whole_at, self.are_all_done

    def hears(self, clock: float, age: float, are_all_done: bool, asked_at: float, now: float) -> None:
        self._echo, self.are_all_done, self.vouched_at = clock, are_all_done, now
        self.whole_at = max(self.whole_at, asked_at - age)

    def count(self, now: float) -> None:
        if self.place == 0 and len(self._others) == self._size - 1:
            self.whole_at = min([now, *(echo for echo, _ in self._others.values())])
            self.vouched_at = max(self.vouched_at, self.whole_at)
            self.are_all_done = self.is_done and all(is_done for _, is_done in self._others.values())


class Lease:
    """Times are on whichever clock the caller passes as ``now``.

    ``is_redialled``: the connection crosses a network, so its end is no sign of the controller's.
    """

    def __init__(self, seconds: float, allowance: float, beat: float, is_redialled: bool, now: float) -> None:
        self.beat = beat
        self.is_detached = False  # Until the launch is complete, even a detached job needs its controller.
        self.is_leaving = False
        self.roll: Roll | None = None
        self._seconds, self._allowance, self._is_redialled = seconds + allowance, allowance, is_redialled
        self._last_heard = self._renewed = now
        self._is_connected = self._has_met = self._is_orphaned = self._is_deaf = False

    def is_away(self, now: float) -> bool:
        """Whether the controller is, for the moment."""
        return not self._is_connected or now - self._last_heard > SILENT_BEATS * self.beat

    def is_alone(self, now: float) -> bool:
        """Whether the agent has to do by itself what the controller would have ordered."""
        return (self.is_detached or self.roll is not None) and self.is_away(now)

    def connected(self, now: float) -> None:
        """This renews nothing: the controller may have given the login up."""
        self._is_connected, self._is_deaf, self._last_heard = True, False, now

    def hearing(self, now: float) -> Hearing | None:
        """Due with each heartbeat. A connection can be stuck one way, which only its receiver can tell."""
        was_deaf, self._is_deaf = self._is_deaf, now - self._last_heard > (SILENT_BEATS - 0.5) * self.beat
        if self._is_deaf == was_deaf or not self._is_redialled:
            return None
        return Hearing(at=now, since=self._renewed if self._is_deaf else None)

    def heard(self, sent: float, now: float) -> None:
        """A packet renews the lease from when it was ``sent``, which is where the controller counts from."""
        self._is_connected = self._has_met = True
        self._last_heard, self._renewed = now, max(self._renewed, min(sent, now))

    def hung_up(self) -> Orphaned | None:
        self._is_connected = False
        if self.roll or self.is_leaving or (self._is_redialled and self._has_met):
            return None
        return self._give_up(Orphaned("its connection was closed"))

    def leave_roll(self, now: float) -> float:
        """Gives the roll's last `Roll.vouched_at`."""
        roll, self.roll = self.roll, None
        return roll.vouched_at if roll else now

    def tick(self, now: float, is_idle: bool) -> Orphaned | None:
        """``is_idle``: the agent has no run."""
        roll = self.roll
        if roll:
            roll.is_done = is_idle
            roll.count(now)
            self._renewed = max(self._renewed, roll.whole_at)
        has_lapsed = now - self._renewed > self._seconds
        if is_idle and self.is_alone(now) and (not roll or roll.are_all_done or has_lapsed):
            self.is_leaving = True
        elif has_lapsed:
            whom = "the controller, nor from all of the job's other hosts" if roll else "the controller"
            return self._give_up(Orphaned(f"it heard nothing from {whom} (Policy.lease)", self._allowance))
        return None

    def next_tick(self, now: float) -> float:
        """In how many seconds."""
        left = self._renewed + self._seconds - now
        return left if 0 < left < self.beat else self.beat

    def _give_up(self, verdict: Orphaned) -> Orphaned | None:
        """Also if it is leaving already: that may be with more grace than an orphan gets."""
        if self.is_detached or self._is_orphaned:
            return None
        self.is_leaving = self._is_orphaned = True
        self.roll = None
        return verdict
