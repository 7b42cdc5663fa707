"""A small file through which a rank and its agent settle the call at which ``should_stop()`` turns true.

The rank writes how often it has called, and then reads the limit. The agent holds the limit, and then reads
the count. So no rank gets past a call that its agent has not seen, and one more than the highest count is a
call that all ranks have before them. That needs no answer from a rank, which may be inside a collective.
"""

from __future__ import annotations

import os
import time

SAFE_POINT = "a safe point"  # Where a session's rank is stopped by the mark that counts optimizer steps.
TERM_WARNS = "LAUNCHLIB_SIGTERM_WARNS"  # Set where SIGTERM is all the notice that a scheduler gives.
_COUNT, _LIMIT = 0, 8  # Offsets. A file that is too short holds zeros.
_HELD = -1
_POLL_SECONDS = 0.001


class StopMark:
    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    @property
    def is_decided(self) -> bool:
        return self._read(_LIMIT) > 0

    @property
    def has_turned_true(self) -> bool:
        return 0 < self._read(_LIMIT) <= self._read(_COUNT)

    def count_call(self) -> bool:
        """For the rank: whether to stop. Waits while the limit is held."""
        count = self._read(_COUNT) + 1
        self._write(_COUNT, count)
        while (limit := self._read(_LIMIT)) == _HELD:
            time.sleep(_POLL_SECONDS)
        return 0 < limit <= count

    def hold(self) -> int:
        """Gives the last call that may have been told to go on."""
        if self.is_decided:
            return self._read(_LIMIT) - 1
        self._write(_LIMIT, _HELD)
        return self._read(_COUNT)

    def release(self, limit: int) -> None:
        """Zero lets the rank go on as before."""
        if self._read(_LIMIT) == _HELD:
            self._write(_LIMIT, limit)

    def close(self) -> None:
        os.close(self._file)

    def _read(self, offset: int) -> int:
        return int.from_bytes(os.pread(self._file, 8, offset), "little", signed=True)

    def _write(self, offset: int, number: int) -> None:
        os.pwrite(self._file, number.to_bytes(8, "little", signed=True), offset)


def stop_path(folder: str, token: str, of_steps: bool = False) -> str:
    return os.path.join(folder, f"{'steps' if of_steps else 'stop'}-{token.replace('/', '-')}")
