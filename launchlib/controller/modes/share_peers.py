"""Connects the hosts of a job in which each one runs the program: the others dial the first.

They meet on the job's own port, which is the only one that a platform is sure to let through. The first
host stops listening before torch's store needs the port, and the connections stay. Only JSON travels.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import socket
import sys

from launchlib.controller.waiting import within
from launchlib.protocol.shares import VERSION, BetweenShares, Greeting, Hello, TurnedAway

_LONGEST_MESSAGE = 1 << 24
_ANSWER_SECONDS = 5.0
_DIAL_SECONDS = 30.0
_LONGEST_PAUSE = 1.0


class SharePeer:
    """A connection to another host's controller. The kernel ends it after ``lease`` seconds of silence."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, lease: float) -> None:
        self._reader, self._writer = reader, writer
        line = writer.get_extra_info("socket")
        self.own_address: str = line.getsockname()[0].removeprefix("::ffff:")
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if sys.platform == "linux":  # As every host that runs a share is.
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                line.setsockopt(socket.IPPROTO_TCP, option, max(1, min(60, int(lease / 10))))
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(lease, 1e6) * 1000))

    @property
    def has_left(self) -> bool:
        return self._reader.at_eof() or self._writer.is_closing()

    def send(self, message: BetweenShares) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message.taken_apart()[0]).encode() + b"\n")

    async def receive(self, seconds: float = math.inf) -> BetweenShares | None:
        """None if the connection has ended, or carries something else."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            fields = json.loads(await within(self._reader.readline(), seconds) or b"")
            return BetweenShares.from_parts(fields) if isinstance(fields, dict) else None
        return None

    async def close(self) -> None:
        self._writer.close()
        with contextlib.suppress(OSError):
            await within(self._writer.wait_closed(), _ANSWER_SECONDS)


class Reception:
    """The first host's side. ``guests`` holds each other host's connection and introduction, by node rank."""

    def __init__(self, nodes: int, lease: float) -> None:
        self.guests: dict[int, tuple[SharePeer, Hello]] = {}
        self._nodes, self._lease = nodes, lease
        self._arrived = asyncio.Event()
        self._is_open = True

    @property
    def missing(self) -> list[int]:
        present = {node for node, (peer, _) in self.guests.items() if not peer.has_left}
        return [node for node in range(1, self._nodes) if node not in present]

    async def admit(self, port: int) -> None:
        """Returns when all are here. Raises OSError if the port is taken."""
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(("", port), family=family, dualstack_ipv6=both)
        server = await asyncio.start_server(self._greet, sock=listener, limit=_LONGEST_MESSAGE, backlog=4096)
        try:
            while self.missing:
                await self._arrived.wait()
                self._arrived.clear()
        finally:
            self._is_open = False
            server.close()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = SharePeer(reader, writer, self._lease)
        peer.send(Greeting(version=VERSION))
        hello = await peer.receive(self._lease)
        if not (self._is_open and isinstance(hello, Hello)):
            pass  # A health check, perhaps.
        elif (nodes := hello.nodes) != self._nodes:
            peer.send(TurnedAway(why=f"its job has {self._nodes} hosts, and this one has {nodes}"))
        elif (node := hello.node) not in self.missing:
            peer.send(TurnedAway(why=f"another process has joined it as node {node} already"))
        else:
            earlier = self.guests.get(node)
            self.guests[node] = peer, hello
            self._arrived.set()
            if not earlier:
                return
            peer = earlier[0]
        await peer.close()


class Visitor:
    """The other hosts' side. ``setback`` says why the last try came to nothing."""

    def __init__(self, address: str, port: int, lease: float) -> None:
        self.setback = "it cannot be reached"
        self._address, self._port, self._lease = address, port, lease

    async def join(self, hello: Hello) -> tuple[SharePeer, BetweenShares]:
        """Dial until the first host has answered ``hello``."""
        pause = 0.02
        while True:
            if peer := await self._dial():
                answer = None
                try:
                    answer = await self._introduce(peer, hello)
                finally:
                    if not answer:
                        await peer.close()
                if answer:
                    return peer, answer
            await asyncio.sleep(pause)
            pause = min(_LONGEST_PAUSE, pause * 1.2)

    async def _dial(self) -> SharePeer | None:
        opening = asyncio.open_connection(self._address, self._port, limit=_LONGEST_MESSAGE)
        try:
            if streams := await within(opening, _DIAL_SECONDS):
                return SharePeer(*streams, self._lease)
            self.setback = "it cannot be reached"
        except socket.gaierror:
            self.setback = "its name does not resolve"
        except ConnectionError:
            self.setback = "nothing listens there"
        except OSError:
            self.setback = "it cannot be reached"
        return None

    async def _introduce(self, peer: SharePeer, hello: Hello) -> BetweenShares | None:
        # Speak second: the store of the job before may still be there.
        self.setback = "some other program listens there"
        greeting = await peer.receive(_ANSWER_SECONDS)
        if not isinstance(greeting, Greeting):
            return None
        if greeting.version != VERSION:
            return TurnedAway(why="it has another version of launchlib")
        self.setback = "it was waiting for other hosts"
        hello.address = peer.own_address
        peer.send(hello)
        return await peer.receive()
