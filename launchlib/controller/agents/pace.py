"""Keeps one host's output in step with the logs."""

from __future__ import annotations

from collections.abc import Callable

from launchlib.controller.scribe import Scribe
from launchlib.protocol.wire import WINDOW_BYTES

_STRIDE_BYTES = WINDOW_BYTES // 2
_AHEAD_BYTES = WINDOW_BYTES
_AHEAD_FOR_AN_ANSWER_BYTES = 12 * WINDOW_BYTES


class Pace:
    """What is far ahead of the logs is not acknowledged, so it waits on the host and not in our memory.

    ``on_logged`` hears how many of the host's bytes are in the logs; with ``durably``, for good.
    """

    def __init__(self, scribe: Scribe, durably: bool, on_logged: Callable[[int], object]) -> None:
        self._scribe, self._durably, self._on_logged = scribe, durably, on_logged
        self._taken = self._marked = self._logged = 0

    @property
    def is_holding_back(self) -> bool:
        return self._taken > self.limit(False)

    def limit(self, awaits_answer: bool) -> int:
        """An answer stands behind the output, and a stop must not wait for a disk."""
        return self._logged + (_AHEAD_FOR_AN_ANSWER_BYTES if awaits_answer else _AHEAD_BYTES)

    def taken(self, offset: int) -> None:
        """All messages before ``offset`` have been passed on."""

        def logged() -> None:
            self._logged = offset
            self._on_logged(offset)

        self._taken = offset
        if offset - self._marked >= _STRIDE_BYTES:
            self._marked = offset
            self._scribe.then(logged, self._durably)
