"""The resumable channel that carries messages between the controller and an agent.

A message travels as JSON and a blob. The channel treats all of them as one numbered byte stream, cut into
checksummed packets. Bytes are kept until the peer acknowledges them, so a new connection carries on
where a dead one stopped. An empty packet is a heartbeat. No sockets or clocks are used here.
"""

from __future__ import annotations

import json
import struct
import zlib

from .message import frame

TYPE_CHECKING = False  # Importing typing would slow every host's start.
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, List, Protocol, Tuple

    Head = Dict[str, Any]
    Received = List[Tuple[Head, bytes]]

    class Outbox(Protocol):
        """As a ``Spool``."""

        @property
        def end(self) -> int: ...
        @property
        def full(self) -> bool: ...
        def append(self, data: bytes) -> None: ...
        def read(self, offset: int, size: int) -> bytes: ...
        def release(self, offset: int) -> None: ...
        def close(self) -> None: ...


_JSON = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_SIZES = struct.Struct("!IQ")
_MAGIC = b"\xf7LL1"
_HEADER = struct.Struct("!4sQQdI")  # magic, offset, acknowledged, the agent's clock, length
_CHECKSUM_BYTES = 4  # Of the header and the payload, after both.
_LEAST_ACKNOWLEDGED = 1 << 14
PACKET_BYTES = 1 << 18
WINDOW_BYTES = 1 << 22


class WireError(Exception):
    """The bytes on a connection were damaged."""


def to_json(message: Head) -> bytes:
    """For the network: reading JSON runs no code."""
    return _JSON.encode(message).encode()


def _checksum(header: bytes, payload: bytes) -> bytes:
    return zlib.crc32(payload, zlib.crc32(header)).to_bytes(_CHECKSUM_BYTES, "big")


class Decoder:
    """Turns a byte stream, however it is split, back into messages."""

    def __init__(self, loads: Callable[[bytes], Any]) -> None:
        self._loads = loads
        self._buffer = bytearray()

    @property
    def held(self) -> int:
        """How many bytes it has of a message that is not whole yet."""
        return len(self._buffer)

    def feed(self, data: bytes | memoryview) -> list[tuple[Any, bytes]]:
        buffer = self._buffer
        buffer += data
        messages, start = [], 0
        with memoryview(buffer) as view:
            while len(buffer) - start >= _SIZES.size:
                head_size, blob_size = _SIZES.unpack_from(buffer, start)
                head = start + _SIZES.size
                blob = head + head_size
                if len(buffer) < blob + blob_size:
                    break
                start = blob + blob_size
                messages.append((self._loads(bytes(view[head:blob])), bytes(view[blob:start])))
        del buffer[:start]
        return messages


class Channel:
    """One end of the stream. Nothing past ``accepts_until`` is acknowledged, which slows the peer down.

    An end that ``hears_a_throttle`` acknowledges every few packets: their size tells of the peer's window.
    """

    def __init__(self, outbox: Outbox, hears_a_throttle: bool = False) -> None:
        self.outbox = outbox
        self.window, self.packet_bytes = WINDOW_BYTES, PACKET_BYTES
        self._hears_a_throttle, self._reports_after = hears_a_throttle, WINDOW_BYTES // 4
        self.peer_clock: float | None = None
        self.accepts_until = 1 << 62
        self.acknowledged = self.sent = 0
        self._received = self._reported = 0
        self._incoming = bytearray()
        self._undelivered: Received = []
        self._decoder = Decoder(json.loads)

    @property
    def backlog(self) -> int:
        return self.outbox.end - self.acknowledged

    @property
    def received(self) -> int:
        return self._received

    def send(self, message: Head, blob: bytes = b"") -> None:
        self.outbox.append(frame(to_json(message), blob))
        if self.outbox.full:  # Make room now: until the next acknowledgement, output would be dropped.
            self.outbox.release(self.acknowledged)

    def reconnected(self) -> None:
        self.sent = self.acknowledged
        self._incoming.clear()

    def meet_new_peer(self, delivered: int) -> None:
        """Say everything again, to a peer that has ``delivered`` so many bytes to whoever was here before."""
        self.acknowledged, self._received, self._reported = 0, delivered, delivered
        self._decoder = Decoder(json.loads)

    def packet(self, now: float, even_if_empty: bool = False) -> bytes:
        """The next packet to write, or nothing."""
        room = max(0, min(self.packet_bytes, self.acknowledged + self.window - self.sent))
        payload = self.outbox.read(self.sent, room)
        accepted = min(self._received, self.accepts_until)
        if not (payload or even_if_empty or accepted - self._reported >= self._reports_after):
            return b""
        header = _HEADER.pack(_MAGIC, self.sent, accepted, now, len(payload))
        self.sent += len(payload)
        self._reported = accepted
        return b"".join((header, payload, _checksum(header, payload)))

    def feed(self, data: bytes | memoryview) -> Received:
        """After a WireError the channel is sound, and needs a new connection."""
        self._incoming += data
        while (payload := self._next_payload()) is not None:
            self._undelivered += self._decoder.feed(payload)
        messages, self._undelivered = self._undelivered, []
        return messages

    def _next_payload(self) -> bytes | None:
        incoming = self._incoming
        start = incoming.find(_MAGIC)  # A background job of the login shell may print between two packets.
        del incoming[: start if start >= 0 else max(0, len(incoming) - len(_MAGIC) + 1)]
        if len(incoming) < _HEADER.size:
            return None
        header = bytes(incoming[: _HEADER.size])
        _, offset, acknowledged, clock, size = _HEADER.unpack(header)
        if size > PACKET_BYTES or offset > self._received or acknowledged > self.outbox.end:
            raise WireError(f"a packet out of place: {header!r}")
        end = _HEADER.size + size
        if len(incoming) < end + _CHECKSUM_BYTES:
            return None
        payload = bytes(memoryview(incoming)[_HEADER.size : end])
        if incoming[end : end + _CHECKSUM_BYTES] != _checksum(header, payload):
            raise WireError("a damaged packet; does a shell start-up file print in the background?")
        del incoming[: end + _CHECKSUM_BYTES]
        self.peer_clock = clock
        if size and self._hears_a_throttle:
            self._reports_after = max(_LEAST_ACKNOWLEDGED, 4 * size)
        self._acknowledge(acknowledged)
        fresh = payload[self._received - offset :]
        self._received += len(fresh)
        return fresh

    def _acknowledge(self, offset: int) -> None:
        self.acknowledged = max(self.acknowledged, offset)
        self.sent = max(self.sent, offset)
        self.outbox.release(self.acknowledged)


def greeting(token: str, visitor_port: int) -> bytes:
    """What a process tells one that watches for its end. Behind a proxy, the two disagree on the port."""
    return token.encode() + visitor_port.to_bytes(2, "big")
