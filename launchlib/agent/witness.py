"""Lets one host see that another's agent has ended, which a login that fails cannot show.

The two keep a connection open. Any router can reset it, and a proxy closes it in order when it is idle. So
an end counts only on a connection that shows no proxy, is closed in order with nothing said, and whose port
then refuses.
"""

from __future__ import annotations

import contextlib
import errno
import time

from ..protocol.wire import greeting
from .lean import socket
from .loop import Loop
from .network import encoded, reserve_port

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_CONNECT_SECONDS = 10.0
_KNOCK_PAUSES = (0, 0.02, 0.2)  # A process that ends closes its sockets one after the other.
_KNOCK_SECONDS = 1.0


class Watched:
    """``is_ending``: this agent is about to exit, and leaves no journal."""

    def __init__(self, loop: Loop, token: str, is_ending: Callable[[], bool]) -> None:
        self._loop, self._token, self._is_ending = loop, token, is_ending
        self._listener = reserve_port()
        self._connection: socket.socket | None = None
        self.port: int = self._listener.getsockname()[1]
        self._listener.listen()
        self._listener.setblocking(False)
        loop.on_readable(self._listener.fileno(), self._accept)

    def close(self) -> None:
        self._loop.on_readable(self._listener.fileno(), None)
        if self._connection and self._is_ending():
            self._connection.detach()  # The exit closes both.
            self._listener.detach()
            return
        if self._connection:
            with contextlib.suppress(OSError), self._connection:
                self._connection.send(b".")
        self._listener.close()

    def _accept(self) -> None:
        """It takes one witness. From then on it listens only to show that it is there."""
        self._loop.on_readable(self._listener.fileno(), None)
        with contextlib.suppress(OSError):
            self._connection, origin = self._listener.accept()
            self._connection.send(greeting(self._token, origin[1]))


class Witness:
    _place: tuple[int, Any]  # The family and the address at which the other was met.

    def __init__(self, loop: Loop, token: str, target: tuple[str, int], on_end: Callable[[], object]) -> None:
        # Not in the thread, where no import must be under way when a keeper is forked.
        name, port = encoded(target[0]), target[1]

        def connect() -> socket.socket | None:
            with contextlib.suppress(OSError):
                for family, kind, _, _, address in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM):
                    with contextlib.ExitStack() as unless_met:
                        connection = unless_met.enter_context(socket.socket(family, kind))
                        connection.settimeout(_CONNECT_SECONDS)
                        if not connection.connect_ex(address):
                            expected = greeting(token, connection.getsockname()[1])
                            if connection.recv(len(expected)) == expected:
                                self._place = family, address
                                unless_met.pop_all()
                                return connection
            return None

        self._loop, self._on_end = loop, on_end
        self._connection: socket.socket | None = None
        self._is_closed = False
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
                self._loop.in_thread(self._is_refused, lambda is_refused: is_refused and self._on_end())
        self.close()

    def _is_refused(self) -> bool:
        family, address = self._place
        for pause in _KNOCK_PAUSES:
            time.sleep(pause)
            with contextlib.suppress(OSError), socket.socket(family) as knock:
                knock.settimeout(_KNOCK_SECONDS)
                if knock.connect_ex(address) == errno.ECONNREFUSED:
                    return True
        return False
