"""A queue of bytes that moves to disk when its reader falls behind."""

from __future__ import annotations

import collections
import os

MEMORY_BYTES = 16 << 20
UNSHOWN_BYTES = 256 << 20  # The limit for output that only waits to be shown, and is in the logs as well.
UNLOGGED_BYTES = 4 << 30
FILE_BYTES = 64 << 20
_PIECE_BYTES = 1 << 16


class Spool:
    """Bytes are addressed by their offset since the first. Older ones lie on disk, newer in memory.

    On disk they fill one nameless file after another, so that what is released is freed while more arrives.
    ``file`` is an open one that holds the first bytes.
    """

    def __init__(self, limit: float = UNLOGGED_BYTES, file: int | None = None) -> None:
        self.disk_failed = False
        self.start = 0  # Of what has not been released.
        self._limit = limit
        self._files = [] if file is None else [(0, file)]  # Each with the offset at which it begins.
        # As it was appended: one growing buffer would be copied again and again.
        self._memory: collections.deque[bytes | bytearray] = collections.deque()
        self.end = self._memory_start = 0 if file is None else os.fstat(file).st_size

    @property
    def full(self) -> bool:
        """Whether the writer should drop what it can do without."""
        return self._is_memory_full or self.end - self.start > self._limit

    @property
    def _is_memory_full(self) -> bool:
        return self.end - max(self.start, self._memory_start) > MEMORY_BYTES

    def append(self, data: bytes) -> None:
        memory = self._memory
        if len(data) >= _PIECE_BYTES:
            memory.append(bytes(data))
        elif memory and isinstance(memory[-1], bytearray) and len(memory[-1]) < _PIECE_BYTES:
            memory[-1] += data
        else:
            memory.append(bytearray(data))
        self.end += len(data)
        if self._is_memory_full:
            try:
                self._save()
            except OSError:
                self.disk_failed = True

    def read(self, offset: int, size: int) -> bytes:
        if offset < self.start:
            return b""
        if offset >= self._memory_start:
            pieces, skip = [], offset - self._memory_start
            for piece in self._memory if offset < self.end else ():
                if skip < len(piece):
                    pieces.append(memoryview(piece)[skip : skip + size])
                    if not (size := size - len(pieces[-1])):
                        break
                skip = max(0, skip - len(piece))
            return b"".join(pieces)
        start, file = next(entry for entry in reversed(self._files) if entry[0] <= offset)
        data = os.pread(file, size, offset - start)
        return data + self.read(offset + len(data), size - len(data)) if 0 < len(data) < size else data

    def release(self, offset: int) -> None:
        """Forget the bytes before ``offset``."""
        self.start = max(self.start, offset)
        while len(self._files) > 1 and self._files[1][0] <= offset:
            os.close(self._files.pop(0)[1])
        if offset >= self._memory_start:
            self.close()
            while self._memory and self._memory_start + len(self._memory[0]) <= offset:
                self._memory_start += len(self._memory.popleft())

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop()[1])

    def _save(self) -> None:
        import tempfile

        if not self._files or self._memory_start - self._files[-1][0] >= FILE_BYTES:
            file, name = tempfile.mkstemp(prefix="launchlib-spool-")
            self._files.append((self._memory_start, file))
            os.unlink(name)
        start, file = self._files[-1]
        while self._memory:
            piece = self._memory[0]
            written = os.pwrite(file, piece, self._memory_start - start)
            self._memory.popleft()
            if written < len(piece):
                self._memory.appendleft(piece[written:])
            self._memory_start += written
