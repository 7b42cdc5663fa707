"""Lets one host see that another's agent has ended, which a login that fails cannot show.

The two keep a connection open. A network can reset it, but only the end of the process closes it in order
and with nothing said.
"""

from __future__ import annotations

import contextlib

from .lean import socket
from .loop import Loop
from .network import encoded, reserve_port

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

_CONNECT_SECONDS = 10.0


class Watched:
    """``is_ending``: this agent is about to exit, and leaves no journal."""

    def __init__(self, loop: Loop, token: str, is_ending: Callable[[], bool]) -> None:
        self._loop, self._token, self._is_ending = loop, token.encode(), is_ending
        self._socket = reserve_port()  # The listener, and then the one connection that it has taken.
        self.port: int = self._socket.getsockname()[1]
        self._socket.listen()
        self._socket.setblocking(False)
        loop.on_readable(self._socket.fileno(), self._accept)

    def close(self) -> None:
        self._loop.on_readable(self._socket.fileno(), None)
        if self._is_ending():
            self._socket.detach()  # The exit closes it.
            return
        with contextlib.suppress(OSError), self._socket:
            self._socket.send(b".")

    def _accept(self) -> None:
        self._loop.on_readable(self._socket.fileno(), None)
        with contextlib.suppress(OSError), self._socket as listener:
            self._socket = listener.accept()[0]
            self._socket.send(self._token)


class Witness:
    def __init__(self, loop: Loop, token: str, target: tuple[str, int], on_end: Callable[[], object]) -> None:
        def connect() -> socket.socket | None:
            with contextlib.suppress(OSError):
                for family, kind, _, _, address in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM):
                    connection = socket.socket(family, kind)
                    connection.settimeout(_CONNECT_SECONDS)
                    if not connection.connect_ex(address) and connection.recv(len(token)) == token.encode():
                        return connection
            return None

        self._loop, self._on_end = loop, on_end
        self._connection: socket.socket | None = None
        self._is_closed = False
        # Not in the thread, where no import must be under way when a keeper is forked.
        name, port = encoded(target[0]), target[1]
        loop.in_thread(connect, self._watch)

    def close(self) -> None:
        self._is_closed = True
        if self._connection:
            self._loop.on_readable(self._connection.fileno(), None)
            self._connection.close()
            self._connection = None

    def _watch(self, connection: socket.socket | None) -> None:
        self._connection = connection
        if self._is_closed:
            self.close()
        elif connection:
            self._loop.on_readable(connection.fileno(), lambda: self._read(connection))

    def _read(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            if not connection.recv(1):
                self._on_end()
        self.close()
