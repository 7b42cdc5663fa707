"""``signal`` and ``socket`` without their enums, which took a tenth of a short job's time on a host."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    import socket
else:
    import _signal as signal
    import _socket

    class _Socket(_socket.socket):
        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.close()

        def accept(self):
            descriptor, address = self._accept()
            return _Socket(fileno=descriptor), address

    def _pair():
        return tuple(_Socket(fileno=end.detach()) for end in _socket.socketpair())

    socket = type(_socket)("socket")
    vars(socket).update(vars(_socket), socket=_Socket, socketpair=_pair)
    socket.__getattr__ = lambda name: getattr(__import__("socket"), name)

__all__ = ["signal", "socket"]
