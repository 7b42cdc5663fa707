"""Whether the controller is in touch with one agent, and what to do if not. No clock and no I/O.

A `Link` reports each event here, and carries out the decision that comes back, if any:

Dial
    Log in again, and report `connected`, `dial_failed` or `found_no_agent`.
Miss
    Say that the host is silent. Its job is detached, and waits for it.
Lose
    Give the host up, with `lose`.

Over SSH or an Exec, a host ``is_redialled``: neither the end of a connection nor a failed login says anything
about the ranks. Only the agent's farewell does, or another host that saw it end, or a login that finds no
agent, or the end of the lease, whose other side is agent/lease.py.
"""

from __future__ import annotations

import collections
import math

import attrs

from launchlib.agent.lease import NEVER, SILENT_BEATS
from launchlib.protocol.reports import Hearing
from launchlib.spec.policy import Policy

_ALLOWANCE_SECONDS = 5.0
_LOGIN_SECONDS = 4.0  # A login that takes longer may hang on a path that has since changed.
_LEAST_LAST_CALL = 2.0
_MARGIN_SECONDS = 0.25  # For an agent that has given the controller up to send its signals.
_MOST_DAMAGE = 5  # Connections in a row that carried no whole message.
_DRIFT = 1e-4  # Between two machines' clocks.


@attrs.frozen
class Dial:
    """Give up after ``seconds``. ``is_last_call``: the lease is over, and only its allowance is left."""

    seconds: float
    is_last_call: bool = False


@attrs.frozen
class Miss:
    pass


@attrs.frozen
class Lose:
    """``is_certain``: the agent is known to have stopped its ranks, or to be about to."""

    why: str
    is_certain: bool = False
    is_for_silence: bool = attrs.field(default=False, eq=False)


Move = Dial | Miss | Lose | None


class Contact:
    """Times are on whichever clock the caller passes as ``now``.

    A host ``is_relayed`` if its stream travels inside another link, which does the logging in.
    """

    def __init__(self, policy: Policy, is_redialled: bool, now: float, is_relayed: bool = False) -> None:
        self.beat, self.is_redialled = min(1.0, policy.lease / 10), is_redialled
        # A network that is back just within the lease still needs time for a new login. A host that stays
        # cut off takes that time from its grace, so it is clean after lease plus grace all the same.
        allowance = min(_ALLOWANCE_SECONDS, policy.grace / 2, policy.lease)
        self.allowance = allowance if is_redialled or is_relayed else 0.0
        self.patience = policy.lease + self.allowance
        self.lost: Lose | None = None
        self.fenced_from = 0.0  # When the lost host's agent has certainly given the controller up.
        self.outlasts_silence = False  # The agent has been told to detach.
        self.is_leaving = False  # It has been told to exit.
        self.is_held_back = False  # Its output waits for our logs.
        self.is_connected = False
        self.last_heard = self._last_spoke = now
        self.in_touch_since = math.inf  # Without a break, up to `last_heard`.
        self._lease = policy.lease
        self._has_ended = self._is_dialling = self._was_missed = self._owes_news = False
        self._next_dial = self._connected_at = now
        self._unheard_since = math.inf  # By the agent.
        self._damage = 0
        self._last_words = self._dial_error = ""
        self._offsets: collections.deque[float] = collections.deque(maxlen=64)
        self._offset_bound = math.inf, now

    def is_silent(self, now: float) -> bool:
        return now - self.last_heard > SILENT_BEATS * self.beat

    def is_missed(self, now: float) -> bool:
        return now - self.last_heard > self.patience

    def owes_heartbeat(self, now: float) -> bool:
        """Asked only when the agent has spoken, so a host that we cannot hear stops hearing us, too."""
        return self._owes_news or now - self._last_spoke > self.beat / 2

    def to_our_clock(self, moment: float) -> float:
        """The packet that took the least time says best how far apart the two clocks are."""
        return moment + min(self._offsets, default=0.0)

    def stamp(self, now: float) -> float:
        """For a packet: what the agent's clock says now, at the least."""
        offset, since = self._offset_bound
        return now - offset - _DRIFT * (now - since)

    def expiry(self, renewed: float) -> float:
        """When the ranks are gone of an agent whose lease was last ``renewed`` then."""
        return renewed + self.patience + _MARGIN_SECONDS

    def begin(self, now: float) -> None:
        self.last_heard = now

    def connected(self, now: float) -> None:
        self.is_connected, self._is_dialling, self._dial_error = True, False, ""
        self._connected_at, self._unheard_since = now, math.inf
        self._next_dial = now + max(SILENT_BEATS * self.beat, self._pause(now))

    def heard(self, now: float, their_clock: float | None = None, whole_message: bool = False) -> None:
        if self.is_silent(now) or self.in_touch_since == math.inf:
            self.in_touch_since = now
        self.last_heard = now
        if self._unheard_since == math.inf:
            self._next_dial = min(self._next_dial, now)
        if whole_message:
            self._damage = 0
        if their_clock is not None:
            self._offsets.append(now - their_clock)
            self._owes_news |= self.stamp(now) == NEVER
            # Not from the recent packets alone: on a slow line they may all have stood in a queue.
            if their_clock > self.stamp(now):
                self._offset_bound = now - their_clock, now

    def told_of(self, hearing: Hearing) -> None:
        if hearing.since is None:
            self._unheard_since = math.inf
        elif self.to_our_clock(hearing.at) > self._connected_at:
            self._unheard_since = self.to_our_clock(hearing.since)

    def jammed(self, since: float) -> None:
        """Nothing that we have sent since then has reached the agent, which hears only what is older."""
        self._unheard_since = min(self._unheard_since, since)

    def spoke(self, now: float) -> None:
        self._last_spoke, self._owes_news = now, False

    def slept(self) -> None:
        """This machine did, and the clock with it."""
        self.in_touch_since = math.inf

    def tick(self, now: float) -> Move:
        """Due twice in a beat."""
        was_missed, self._was_missed = self._was_missed, self.is_missed(now)
        if self._was_missed and not self.outlasts_silence:
            return Lose(self.silence(), is_for_silence=True)
        if self._was_missed and not was_missed:
            return Miss()
        # TCP's retries back off so far that a blip of half the lease could outlast it. A new login does not.
        is_stale = (
            self.is_redialled and (self.is_silent(now) or self._unheard_since < now) and not self.is_leaving
        )
        return self._dial(now) if is_stale or not self.is_connected else None

    def silence(self) -> str:
        login = self._dial_error and f"; its connection ended, and a new login failed: {self._dial_error}"
        return f"nothing was heard from it for {self._lease:g} s (Policy.lease){login}"

    def hung_up(self, last_words: str, now: float) -> Move:
        self.is_connected, self._last_words = False, last_words
        # A detached agent may have left its journal.
        if self._has_ended or not (self.is_redialled or self.outlasts_silence):
            return self.found_no_agent()
        return self._dial(now)

    def damaged(self, how: str, now: float) -> Move:
        self.is_connected, self._next_dial = False, now
        self._damage += 1
        return Lose(f"its connection carried {how}") if self._damage > _MOST_DAMAGE else self._dial(now)

    def dial_failed(self, why: str, now: float) -> Move:
        self._is_dialling, self._next_dial = False, now + self._pause(now)
        if self.is_connected:
            return self.found_no_agent() if self._has_ended else None
        self._dial_error = why
        if self.is_leaving or not self.is_redialled:
            return Lose(f"its connection ended, and a new login failed: {why}")
        return None

    def ended(self) -> Move:
        """The agent has said farewell, or was seen to end. Its last words may still be on their way."""
        self._has_ended = True
        return None if self.is_connected else self.found_no_agent()

    def found_no_agent(self) -> Move:
        said = self._last_words or "it was killed, or gave this controller up, or the host restarted"
        return Lose(f"its agent is gone: {said}", is_certain=True)

    def lose(self, loss: Lose, now: float) -> None:
        self.lost = loss
        self.fenced_from = now + _MARGIN_SECONDS if loss.is_certain else self.expiry(self._last_spoke)

    def _pause(self, now: float) -> float:
        """The longer the trouble has lasted, the less often the host is tried."""
        silence = now - min(self.last_heard, self._unheard_since)
        return min(silence / 10, self._lease / 4 if self.is_missed(now) else self.beat)

    def _dial(self, now: float) -> Move:
        """Each try may last longer than the one before, for a host that is slow to log in to. But one
        begins just as the lease is over, when any fault that is shorter has ended.
        """
        silence = now - min(self.last_heard, self._unheard_since)
        has_last_call = self.allowance - self.beat >= _LEAST_LAST_CALL and silence < self.patience
        to_last_call = self._lease + self.beat / 2 - silence if has_last_call else math.inf
        is_due = now >= self._next_dial or (-self.beat / 2 < to_last_call <= 0 and not self.is_connected)
        if self._is_dialling or not is_due or 0 < to_last_call < self.beat:
            return None
        self._is_dialling = True
        if not self.is_redialled:
            return Dial(math.inf)
        if to_last_call <= 0:
            return Dial(max(_LOGIN_SECONDS, self.allowance), is_last_call=True)
        return Dial(min(max(_LOGIN_SECONDS, min(silence, self._lease / 2)), to_last_call))
