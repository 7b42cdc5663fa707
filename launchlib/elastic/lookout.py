"""Lets the nodes of a job on etcd see that one of them was killed, without waiting for its lease.

Each keeps an idle connection to the one before it. Silence proves nothing, and neither does a reset, which
any router can send. But a connection that shows no proxy and is closed in order, on a port that then refuses,
shows that its controller has ended. Its agent then stops the ranks, as it would have when the lease ran out.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket

from launchlib.protocol.wire import greeting

_MOST_WATCHERS = 16
_MOST_RESETS = 3
_MEET_SECONDS = 10.0


class Post:
    """Where a node can be watched. Leave its block only once the node has no ranks."""

    def __init__(self) -> None:
        is_dual = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual else socket.AF_INET
        self._listener = socket.create_server(("", 0), family=family, dualstack_ipv6=is_dual)
        self.port: int = self._listener.getsockname()[1]
        self._server: asyncio.Server | None = None
        self._watchers: set[asyncio.StreamWriter] = set()

    def __enter__(self) -> Post:
        return self

    def __exit__(self, *_: object) -> None:
        for each in (self._server or self._listener, *self._watchers):
            each.close()

    async def open(self, node: str) -> None:
        async def hold(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if len(self._watchers) < _MOST_WATCHERS and (origin := writer.get_extra_info("peername")):
                self._watchers.add(writer)
                writer.write(greeting(node, origin[1]))
                with contextlib.suppress(OSError):
                    await reader.read(1)
                self._watchers.discard(writer)
            writer.close()

        self._server = await asyncio.start_server(hold, sock=self._listener)


async def see_end(node: str, address: str, port: int) -> bool:
    """Wait for the node's end. False once that can no longer be told."""
    has_hung_up, resets = False, 0
    while resets < _MOST_RESETS:
        with contextlib.ExitStack() as stack:
            try:
                reader = await asyncio.wait_for(_meet(node, address, port, stack), _MEET_SECONDS)
            except ConnectionRefusedError:
                return has_hung_up
            except ConnectionError:  # By a listener that was closed a moment later, or else by a proxy.
                resets += 1
                continue
            except (OSError, EOFError, ValueError, asyncio.TimeoutError):
                return False
            try:
                has_hung_up, resets = not await reader.read(1), 0
            except OSError:
                has_hung_up = False
    return False


async def _meet(node: str, address: str, port: int, stack: contextlib.ExitStack) -> asyncio.StreamReader:
    reader, writer = await asyncio.open_connection(address, port)
    stack.callback(writer.close)
    expected = greeting(node, writer.get_extra_info("sockname")[1])
    if await reader.readexactly(len(expected)) != expected:
        raise ValueError("a proxy is in the way, or something else listens there")
    return reader
