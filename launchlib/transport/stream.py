"""What every transport gives: a command's standard streams on one host."""

from __future__ import annotations

from typing import Protocol


class Stream(Protocol):
    """One thread may read while another writes and a third closes."""

    def read(self) -> bytes:
        """Block for the command's next output. Empty once it has ended or the stream is closed."""

    def write(self, data: bytes) -> None:
        """Block until all of ``data`` is sent. Raises OSError once the stream is broken or closed."""

    def close(self) -> None:
        """Give the command an end of input, wake blocked readers and writers, and free everything.

        Returns within a bound even if the network is dead, and may be called again.
        """

    def errors(self) -> str:
        """The last few kilobytes that the command wrote to its standard error."""
