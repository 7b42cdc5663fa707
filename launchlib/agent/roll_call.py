"""Carries a `Roll`'s messages between the hosts of an attempt, each over a short connection of its own."""

from __future__ import annotations

import contextlib
import socket
import struct
import time

from .lease import Lease, Roll
from .loop import Loop
from .network import reserve_port

_REPORT = struct.Struct("!32sId?")  # The token comes first, in both.
_REPLY = struct.Struct("!32sdd?")
_LEAST_PATIENCE = 1.0


class RollCall:
    """It falls silent once the lease has left this roll."""

    def __init__(self, loop: Loop, lease: Lease, roll: Roll, token: str) -> None:
        self._loop, self._lease, self._roll, self._token = loop, lease, roll, token.encode()
        self._patience = max(_LEAST_PATIENCE, 2 * lease.beat)
        lease.roll = roll

    def listen(self) -> int:
        """On the first host. Gives the port."""
        listener = reserve_port()
        listener.listen(1024)
        listener.setblocking(False)
        self._loop.on_readable(listener.fileno(), lambda: self._accept(listener))
        self._loop.when(lambda: not self._is_on, float("inf"), lambda: self._close(listener), self._patience)
        port: int = listener.getsockname()[1]
        return port

    def report_to(self, address: str, port: int) -> None:
        """On each of the others."""

        def exchange(report: bytes) -> bytes:
            with contextlib.suppress(OSError), socket.create_connection(target, self._patience) as first:
                first.sendall(report)
                return first.recv(_REPLY.size)
            return b""

        def hear(reply: bytes, asked_at: float) -> None:
            if self._is_sound(reply, _REPLY):
                _, clock, age, are_all_done = _REPLY.unpack(reply)
                self._roll.hears(clock, age, are_all_done, asked_at, time.monotonic())
            self._loop.later(asked_at + self._lease.beat - time.monotonic(), ask)

        def ask() -> None:
            if self._is_on:
                report, asked_at = _REPORT.pack(self._token, *self._roll.reports()), time.monotonic()
                self._loop.in_thread(lambda: exchange(report), lambda reply: hear(reply, asked_at))

        target = address, port
        address.encode("idna")  # Its import must not be under way in the thread when a keeper is forked.
        ask()

    def obstacle(self, address: str, port: int) -> str | None:
        """Why the first host cannot be called. Blocks."""
        try:
            socket.create_connection((address, port), self._patience).close()
        except OSError as error:
            return error.strerror or str(error)
        return None

    @property
    def _is_on(self) -> bool:
        return self._lease.roll is self._roll

    def _is_sound(self, data: bytes, layout: struct.Struct) -> bool:
        return self._is_on and len(data) == layout.size and data.startswith(self._token)

    def _accept(self, listener: socket.socket) -> None:
        def answer() -> None:
            with contextlib.suppress(OSError):
                if self._is_sound(report := visitor.recv(_REPORT.size), _REPORT):
                    _, place, echo, is_done = _REPORT.unpack(report)
                    reply = self._roll.takes(place, echo, is_done, time.monotonic())
                    visitor.send(_REPLY.pack(self._token, *reply))
            self._close(visitor)

        with contextlib.suppress(OSError):
            visitor = listener.accept()[0]
            visitor.setblocking(False)
            self._loop.on_readable(visitor.fileno(), answer)
            self._loop.later(self._patience, lambda: self._close(visitor))

    def _close(self, connection: socket.socket) -> None:
        if connection.fileno() >= 0:
            self._loop.on_readable(connection.fileno(), None)
            connection.close()
