"""Carries what a process writes from a pipe to the controller."""

from __future__ import annotations

import os

from .loop import require_spare_descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from ..protocol.reports import Wrote
    from .uplink import Uplink

_READ_BYTES = 1 << 16
_RECENT_BYTES = 1 << 15  # As much as a failure's message may quote.


class OutputPipe:
    """``write_end`` is for the process; whoever hands it over closes it."""

    _gather_seconds = 0.003

    def __init__(
        self, uplink: Uplink, label: Callable[[bytes], Wrote], ends: tuple[int, int] | None = None
    ) -> None:
        self._uplink, self._label = uplink, label
        self.read_end, self.write_end = ends or os.pipe()
        if not ends:
            require_spare_descriptors(self.read_end, self.write_end)
        self._identity = os.fstat(self.read_end)
        self._closed = False
        self._dropped = 0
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
            if self._closed or self._forward() < _READ_BYTES:
                return

    def close(self) -> None:
        self.drain()
        self._shut()

    def _shut(self) -> None:
        if not self._closed:
            self._closed = True
            self._report_gap()
            self._uplink.loop.on_readable(self.read_end, None)
            os.close(self.read_end)

    def _resume(self) -> None:
        if not self._closed:
            self._uplink.loop.on_readable(self.read_end, self._read)

    def _read(self) -> None:
        # After a short read, let small writes gather: a message for each would cost more than the text.
        if (self._uplink.is_congested or self._forward() < _READ_BYTES // 8) and not self._closed:
            self._uplink.loop.on_readable(self.read_end, None)
            self._uplink.loop.later(self._gather_seconds, self._resume)

    def _forward(self) -> int:
        try:
            data = os.read(self.read_end, _READ_BYTES)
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
    _unfinished = b""

    def _send(self, data: bytes) -> None:
        lines, newline, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        if newline:
            super()._send(lines + newline)

    def _report_gap(self) -> None:
        if self._dropped:
            self._unfinished = b"#"  # The halves of two lines could join to a number that nobody logged.
        super()._report_gap()
