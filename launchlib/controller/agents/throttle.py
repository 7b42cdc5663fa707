"""How much may be on its way to an agent. No clock and no I/O.

A packet renews the lease from when it was sent. So on a slow line, an upload must not queue up for long in
front of the heartbeats, and the window is held to what the line carries in two beats.
"""

from __future__ import annotations

import collections

from launchlib.protocol.wire import PACKET_BYTES, WINDOW_BYTES

_LEAST_BYTES, _FIRST_BYTES = 1 << 16, 1 << 18
_MOST_GROWTH = 4  # A short burst says little about a line that is shaped.


class Throttle:
    """For one connection. Offsets are those of the channel."""

    def __init__(self, beat: float) -> None:
        self.window = _FIRST_BYTES
        self._seconds = 2 * beat
        self._packets: collections.deque[tuple[int, int, float]] = collections.deque()

    @property
    def packet_bytes(self) -> int:
        return min(PACKET_BYTES, self.window // 8)

    def sent(self, end: int, acknowledged: int, now: float) -> None:
        if end - acknowledged >= _LEAST_BYTES // 2 and not (self._packets and self._packets[-1][0] == end):
            self._packets.append((end, end - acknowledged, now))

    def heard(self, acknowledged: int, now: float) -> None:
        while self._packets and self._packets[0][0] <= acknowledged:
            _, ahead, since = self._packets.popleft()
            fitting = int(ahead * self._seconds / max(now - since, self._seconds / _MOST_GROWTH))
            window = fitting if fitting < ahead else max(self.window, fitting)
            self.window = max(_LEAST_BYTES, min(window, WINDOW_BYTES))

    def jammed_since(self, now: float) -> float | None:
        """If the line has slowed down with much on its way. Only a new connection gets past that."""
        if not self._packets or self._packets[-1][0] - self._packets[0][0] <= _FIRST_BYTES:
            return None
        since = self._packets[0][2]
        return since if now - since > 2 * self._seconds else None
