"""Whether the controller is in touch with one agent, and what to do if not. No clock and no I/O.

A `Link` reports each event here, and carries out the decision that comes back, if any:

Dial
    Log in again, and report `connected`, `dial_failed` or `found_no_agent`.
Miss
    Say that the host is silent. Its job is detached, and waits for it.
Lose
    Give the host up, with `lose`.

The agent's side of the same bargain is ``agent/lease.py``.
"""

from __future__ import annotations

import collections
import re

import attrs

from launchlib.agent.lease import SILENT_BEATS
from launchlib.spec.policy import Policy

_ALLOWANCE_SECONDS = 4.0
_MARGIN_SECONDS = 0.25  # For an agent that has given the controller up to send its signals.
_MOST_DAMAGE = 5  # Connections in a row that carried no whole message.
_NO_WAY_THERE = re.compile(r"within [\d.]+ s|timed out|unreachable|no route|resol", re.I)


@attrs.frozen
class Dial:
    pass


@attrs.frozen
class Miss:
    pass


@attrs.frozen
class Lose:
    """``is_certain``: the agent is known to have stopped its ranks, or to be about to."""

    why: str
    is_certain: bool = False


Decision = Dial | Miss | Lose | None


class Contact:
    """Times are on whichever clock the caller passes as ``now``."""

    def __init__(self, policy: Policy, is_ssh: bool, now: float) -> None:
        self.beat = min(1.0, policy.lease / 10)
        # A network that is back just within the lease still needs time for a new login. A host that stays
        # cut off takes that time from its grace, so it is clean after lease plus grace all the same.
        self.allowance = min(_ALLOWANCE_SECONDS, policy.grace / 2, policy.lease) if is_ssh else 0.0
        self.lost: str | None = None
        self.fenced_from = 0.0  # When the lost host's agent has certainly given the controller up.
        self.outlasts_silence = False  # The agent has been detached.
        self.is_leaving = False  # It has been told to exit.
        self.is_held_back = False  # Its output waits for our logs.
        self.is_connected = False
        self.last_heard = self._last_spoke = now
        self._lease, self._is_ssh = policy.lease, is_ssh
        self._is_dialling = self._is_missed = False
        self._damage = 0
        self._last_words = ""
        self._offsets: collections.deque[float] = collections.deque(maxlen=64)

    def is_silent(self, now: float) -> bool:
        return now - self.last_heard > SILENT_BEATS * self.beat

    def owes_heartbeat(self, now: float) -> bool:
        """Asked only when the agent has spoken, so a host that we cannot hear stops hearing us, too."""
        return now - self._last_spoke > self.beat / 2

    def to_our_clock(self, moment: float) -> float:
        """The packet that took the least time says best how far apart the two clocks are."""
        return moment + min(self._offsets, default=0.0)

    def read_clock(self, theirs: float, now: float) -> None:
        self._offsets.append(now - theirs)

    def connected(self, now: float) -> None:
        self.is_connected, self._is_dialling, self.last_heard = True, False, now

    def heard(self, now: float, whole_message: bool = False) -> None:
        self.last_heard = now
        if whole_message:
            self._damage = 0

    def spoke(self, now: float) -> None:
        self._last_spoke = now

    def tick(self, now: float) -> Decision:
        """Due twice in a beat."""
        was_missed, self._is_missed = self._is_missed, now - self.last_heard > self._lease + self.allowance
        if self._is_missed and not self.outlasts_silence:
            return Lose(f"nothing was heard from it for {self._lease:g} s (Policy.lease)")
        if self._is_missed and not was_missed:
            return Miss()
        # TCP's retries back off so far that a blip of half the lease could outlast it. A new login does not.
        return self._dial() if not self.is_connected or (self._is_ssh and self.is_silent(now)) else None

    def hung_up(self, last_words: str) -> Decision:
        self.is_connected, self._last_words = False, last_words
        # A router or VPN may have reset only our end. A detached agent may have left its journal.
        if self.is_leaving or not (self._is_ssh or self.outlasts_silence):
            return self.found_no_agent()
        return self._dial()

    def damaged(self, how: str) -> Decision:
        self.is_connected = False
        self._damage += 1
        if self._damage > _MOST_DAMAGE or self.is_leaving:
            return Lose(f"its connection carried {how}")
        return self._dial()

    def dial_failed(self, why: str) -> Decision:
        self._is_dialling = False
        if self.is_connected or (self._is_ssh and (self.outlasts_silence or _NO_WAY_THERE.search(why))):
            return None
        return Lose(f"its connection ended, and a new login failed: {why}", is_certain=True)

    def found_no_agent(self) -> Decision:
        said = self._last_words or "it was killed, or lost its connection, or the host restarted"
        return Lose(f"its agent is gone: {said}", is_certain=True)

    def lose(self, loss: Lose, now: float) -> None:
        expiry = max(self.last_heard, self._last_spoke) + self._lease + self.allowance
        self.lost, self.fenced_from = loss.why, (now if loss.is_certain else expiry) + _MARGIN_SECONDS

    def _dial(self) -> Decision:
        if self._is_dialling or self.is_leaving:
            return None
        self._is_dialling = True
        return Dial()
