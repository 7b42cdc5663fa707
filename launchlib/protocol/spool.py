"""A queue of bytes that moves to disk when its reader falls behind."""

from __future__ import annotations

import os

MEMORY_BYTES = 16 << 20
_LIMIT_BYTES = 4 << 30


class Spool:
    """Bytes are addressed by their offset since the first. Older ones lie on disk, newer in memory.

    With ``path`` the file has that name, and a spool made later reads what ``save`` left there.
    """

    def __init__(self, path: str | None = None) -> None:
        self.disk_failed = False
        self._path = path
        self._file: int | None = None
        self._disk_start = self._memory_start = 0
        self._memory = bytearray()
        if path is not None and os.path.exists(path):
            self._memory_start = os.fstat(self._open()).st_size

    @property
    def end(self) -> int:
        return self._memory_start + len(self._memory)

    @property
    def is_whole(self) -> bool:
        return self._disk_start == 0

    @property
    def full(self) -> bool:
        """Whether the writer should drop what it can do without."""
        on_disk = 0 if self._path else self._memory_start - self._disk_start
        return len(self._memory) > MEMORY_BYTES or on_disk > _LIMIT_BYTES

    def append(self, data: bytes) -> None:
        self._memory += data
        if len(self._memory) > MEMORY_BYTES:
            self.save()

    def read(self, offset: int, size: int) -> bytes:
        if offset >= self._memory_start:
            start = offset - self._memory_start
            return bytes(self._memory[start : start + size])
        if offset < self._disk_start:
            return b""
        return os.pread(self._open(), min(size, self._memory_start - offset), offset - self._disk_start)

    def release(self, offset: int) -> None:
        """Forget the bytes before ``offset``."""
        if offset < self._memory_start:
            return
        if self._memory_start > self._disk_start:
            os.ftruncate(self._open(), 0)
        del self._memory[: offset - self._memory_start]
        self._disk_start = self._memory_start = offset

    def save(self) -> bool:
        """Move all to disk. Says whether every byte since the first is there."""
        try:
            while self._memory:
                written = os.pwrite(self._open(), self._memory, self._memory_start - self._disk_start)
                del self._memory[:written]
                self._memory_start += written
        except OSError:
            self.disk_failed = True
        return self.is_whole and not self._memory

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _open(self) -> int:
        if self._file is None and self._path is not None:
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        elif self._file is None:
            import tempfile

            self._file, name = tempfile.mkstemp(prefix="launchlib-spool-")
            os.unlink(name)
        return self._file
