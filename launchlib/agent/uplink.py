"""The agent's end of its connection to the controller."""

from __future__ import annotations

import os
import time

from ..protocol.orders import Order
from ..protocol.reports import Answered, HostNews
from ..protocol.spool import MEMORY_BYTES, Spool
from ..protocol.wire import Channel, WireError
from .lease import NEVER, Lease
from .loop import Loop, Peer, close_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from ..protocol.message import T
    from ..protocol.parcel import Hatch
    from .journal import Journal

_GATHER_SECONDS = 0.005


class Uplink:
    """``journal`` keeps a detached job's story."""

    def __init__(
        self,
        loop: Loop,
        lease: Lease,
        journal: Journal | None,
        on_message: Callable[[Order[Any]], object],
        on_hangup: Callable[[], object],
    ) -> None:
        self.loop = loop
        self.channel, self._journal = Channel(journal or Spool(), hears_a_throttle=True), journal
        self._lease, self._on_message, self._on_hangup = lease, on_message, on_hangup
        self.hatch: Hatch | None = None
        self._is_gathering = False
        self._descriptors: list[int] = []
        self._standin: Peer | None = None
        self._unwritten = memoryview(b"")
        self._heartbeat()

    @property
    def is_congested(self) -> bool:
        """Ranks may be slowed to the network's pace, but never held up by a network that is down."""
        return self.channel.backlog > MEMORY_BYTES // 2 and not self._lease.is_away(time.monotonic())

    @property
    def is_full(self) -> bool:
        return self.channel.outbox.full

    def connect(self, incoming: int, outgoing: int, standin: Peer | None = None) -> None:
        """Take over a connection. A ``standin`` keeps a later login open for as long as it is in use."""
        self.disconnect()
        self._descriptors, self._standin = [incoming, outgoing], standin
        self._lease.connected(time.monotonic())
        self.channel.reconnected()
        for descriptor in self._descriptors:
            os.set_blocking(descriptor, False)
        self.loop.on_readable(incoming, self._read)
        self._flush(even_if_empty=True)

    def disconnect(self) -> None:
        if self._descriptors:
            self.loop.on_readable(self._descriptors[0], None)
            self.loop.on_writable(self._descriptors[1], None)
        close_all(self._descriptors)
        self._descriptors, self._unwritten = [], memoryview(b"")
        if self._standin:
            self._standin.close()

    def start_over(self) -> None:
        """Tell a new controller the whole story."""
        self.disconnect()
        if self._journal:
            self._journal.start_over()
        self.channel.meet_new_peer(0)

    def send(self, news: HostNews) -> None:
        self.channel.send(*news.taken_apart())
        self._flush()

    def send_soon(self, news: HostNews) -> None:
        """For news that more of its kind will follow: one packet for all wakes the other side only once."""

        def flush() -> None:
            self._is_gathering = False
            self._flush()

        self.channel.send(*news.taken_apart())
        if not self._is_gathering:
            self._is_gathering = True
            self.loop.later(_GATHER_SECONDS, flush)

    def answer(self, order: Order[T], answer: T) -> None:
        if order.ask:
            self.send(Answered.of(order.ask, answer))

    def refuse(self, order: Order[Any], why: str) -> None:
        if order.ask:
            self.send(Answered(ask=order.ask, error=why))

    def _heartbeat(self) -> None:
        if news := self._lease.hearing(time.monotonic()):
            self.send(news)
        self._flush(even_if_empty=True)
        self.loop.later(self._lease.beat, self._heartbeat)

    def _flush(self, even_if_empty: bool = False) -> None:
        if not self._descriptors:
            return
        outgoing = self._descriptors[1]
        try:
            while True:
                if not self._unwritten:
                    self._unwritten = memoryview(self.channel.packet(time.monotonic(), even_if_empty))
                    even_if_empty = False
                if not self._unwritten:
                    break
                self._unwritten = self._unwritten[os.write(outgoing, self._unwritten) :]
        except BlockingIOError:
            pass
        except OSError:
            self._unwritten = memoryview(b"")  # The reading side reports the end.
        self.loop.on_writable(outgoing, self._flush if self._unwritten else None)

    def _read(self) -> None:
        try:
            size = os.readv(self._descriptors[0], [self.loop.scratch])
            messages = self.channel.feed(self.loop.scratch[:size])
        except BlockingIOError:
            return
        except (OSError, WireError):
            size, messages = 0, []
        if not size:
            self.disconnect()
            self._on_hangup()
            return
        self._lease.heard(self.channel.peer_clock or NEVER, time.monotonic())
        for parts in messages:
            self._on_message(Order.from_parts(*parts))
        self._flush()
