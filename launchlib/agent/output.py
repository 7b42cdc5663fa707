"""Carries what a process writes from a pipe to the controller."""

from __future__ import annotations

import contextlib
import fcntl
import os

from .loop import require_spare_descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from ..protocol.reports import Wrote
    from .uplink import Uplink

_READ_BYTES = 1 << 16
# A stream that floods gets a larger pipe and larger messages. Linux limits the pipes of one user together.
_FLOOD_BYTES, _WIDE_PIPE_BYTES, _WIDE_READ_BYTES, _MOST_WIDE_PIPES = 1 << 21, 1 << 20, 1 << 18, 8
_SET_PIPE_SIZE = 1031
_RECENT_BYTES = 1 << 15  # As much as a failure's message may quote.
_wide: set[OutputPipe] = set()


class OutputPipe:
    """``write_end`` is for the process; whoever hands it over closes it."""

    _gather_seconds = 0.003
    _may_widen = True

    def __init__(
        self, uplink: Uplink, label: Callable[[bytes], Wrote], ends: tuple[int, int] | None = None
    ) -> None:
        self._uplink, self._label = uplink, label
        self.read_end, self.write_end = ends or os.pipe()
        if not ends:
            require_spare_descriptors(self.read_end, self.write_end)
        self._identity = os.fstat(self.read_end)
        self._closed = False
        self._dropped = self._in_bulk = 0
        self._read_bytes, self._short_read = _READ_BYTES, _READ_BYTES // 8
        self._recent = b""
        os.set_blocking(self.read_end, False)
        self._resume()

    @property
    def recent_text(self) -> str:
        return self._recent.decode("utf-8", "surrogateescape")

    def is_at(self, descriptor: int) -> bool:
        return os.path.samestat(self._identity, os.fstat(descriptor))

    def drain(self) -> None:
        """Send what was written so far. Bounded, because a grandchild may never stop writing."""
        for _ in range(16):
            if self._closed or self._forward() < self._read_bytes:
                return

    def close(self) -> None:
        self.drain()
        self._shut()

    def _shut(self) -> None:
        if not self._closed:
            self._closed = True
            _wide.discard(self)
            self._report_gap()
            self._uplink.loop.on_readable(self.read_end, None)
            os.close(self.read_end)

    def _resume(self) -> None:
        if not self._closed:
            self._uplink.loop.on_readable(self.read_end, self._read)

    def _read(self) -> None:
        size = 0 if self._uplink.is_congested else self._forward()
        if self._closed:
            return
        if size < self._short_read:  # Let small writes gather: a message for each costs more than the text.
            self._uplink.loop.on_readable(self.read_end, None)
            self._uplink.loop.later(self._gather_seconds, self._resume)
        elif self._may_widen:
            self._in_bulk += size
            if self._in_bulk > _FLOOD_BYTES and len(_wide) < _MOST_WIDE_PIPES:
                self._widen()

    def _widen(self) -> None:
        self._may_widen = False
        with contextlib.suppress(OSError):
            fcntl.fcntl(self.read_end, _SET_PIPE_SIZE, _WIDE_PIPE_BYTES)
            self._read_bytes = self._short_read = _WIDE_READ_BYTES
            self._gather_seconds /= 3
            _wide.add(self)

    def _forward(self) -> int:
        try:
            data = os.read(self.read_end, self._read_bytes)
        except BlockingIOError:
            return 0
        if not data:
            self._shut()
        elif self._uplink.is_full:
            self._dropped += len(data)
        else:
            self._report_gap()
            self._send(data)
            self._recent = (self._recent + data[-_RECENT_BYTES:])[-_RECENT_BYTES:]
        return len(data)

    def _send(self, data: bytes) -> None:
        self._uplink.send(self._label(data))

    def _report_gap(self) -> None:
        if self._dropped:
            note = f"\n[launchlib: {self._dropped} bytes of output were dropped: the host had no room]\n"
            self._uplink.send(self._label(note.encode()))
            self._dropped = 0


class MetricsPipe(OutputPipe):
    """Sends whole lines only, so that each piece can be read by itself."""

    _gather_seconds = 0.05
    _may_widen = False  # An event's position has room for only so many lines of one piece.
    _unfinished = b""

    def _send(self, data: bytes) -> None:
        lines, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            super()._send(lines + newline)

    def _report_gap(self) -> None:
        if self._dropped:
            self._unfinished = b"#"  # The halves of two lines could join to a number that nobody logged.
        super()._report_gap()
