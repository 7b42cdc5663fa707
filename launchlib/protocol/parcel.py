"""A large call or value in a nameless file, and how such a file passes between processes of one machine.

Having no name, it is gone with the last process that holds it, however that ends.
"""

from __future__ import annotations

import _socket
import contextlib
import fcntl
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

LARGE_BYTES = 1 << 20  # From here on, a file is quicker than a socket.
PIECE_BYTES = 1 << 18
_MOST_OF_A_DISK = 0.1
_TICKET_BYTES = 8


class Parcel:
    """Written once and only with ``write``, so that a lack of room is an error here and no SIGBUS later."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.size = os.fstat(descriptor).st_size

    @classmethod
    def with_room_for(cls, size: int) -> Parcel:
        descriptor = _nameless_file(size)
        try:  # Kept off 0 to 2, which a caller may have closed and a library may still print to.
            return cls(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3))
        finally:
            os.close(descriptor)

    @classmethod
    def of(cls, parts: Iterable[bytes | memoryview], size: int) -> Parcel:
        parcel = cls.with_room_for(size)
        try:
            if sys.platform == "linux":  # The writes then take a quarter less time.
                os.posix_fallocate(parcel.descriptor, 0, size)
            for part in parts:
                parcel.write(part)
        except BaseException:
            parcel.close()
            raise
        return parcel

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            written = os.write(self.descriptor, rest[: 1 << 26])  # In steps, to let a Ctrl-C in.
            self.size, rest = self.size + written, rest[written:]

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, offset)

    def pieces(self) -> Iterator[bytes]:
        return (self.read(offset, PIECE_BYTES) for offset in range(0, self.size, PIECE_BYTES))

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close


def _nameless_file(size: int) -> int:
    """A local disk's cache fills faster than shared memory does, and gives way when memory is short."""
    if sys.platform == "linux":
        folder = os.environ.get("TMPDIR") or "/tmp"
        with contextlib.suppress(OSError):  # Network file systems refuse O_TMPFILE.
            disk = os.statvfs(folder)
            if size < _MOST_OF_A_DISK * disk.f_bavail * disk.f_frsize:
                return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
        if hasattr(os, "memfd_create"):  # Not in every build of Python.
            return os.memfd_create("launchlib")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def as_rights(parcel: Parcel) -> list[tuple[int, int, bytes]]:
    """For ``sendmsg``."""
    return [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, parcel.descriptor.to_bytes(4, sys.byteorder))]


def receive(connection: _socket.socket, size: int) -> tuple[bytes, Parcel | None]:
    data, rights, _, _ = connection.recvmsg(size, _socket.CMSG_SPACE(4))
    if not (rights and rights[0][2]):
        return data, None
    descriptor = int.from_bytes(rights[0][2], sys.byteorder)
    os.set_inheritable(descriptor, False)
    return data, Parcel(descriptor)


class Hatch:
    """A socket beside a conversation. A parcel is put in first, and a message then names its ticket."""

    def __init__(self, connection: _socket.socket) -> None:
        self._socket = connection
        self._arrived: dict[int, Parcel | None] = {}
        connection.setblocking(False)

    def put(self, parcel: Parcel) -> int:
        """Gives 0 if there is no room now. Then the bytes have to go in the message."""
        ticket = os.urandom(_TICKET_BYTES)
        try:
            self._socket.sendmsg([ticket], as_rights(parcel), getattr(_socket, "MSG_NOSIGNAL", 0))
        except OSError:
            return 0
        return int.from_bytes(ticket, "big")

    def take(self, ticket: int) -> Parcel:
        while ticket not in self._arrived:
            data, parcel = receive(self._socket, _TICKET_BYTES)
            if not data:
                raise OSError("the other process has ended")
            self._arrived[int.from_bytes(data, "big")] = parcel
        if parcel := self._arrived.pop(ticket):
            return parcel
        raise OSError("too many open files; raise `ulimit -n`")

    def close(self) -> None:
        self._socket.close()
        self._arrived.clear()
