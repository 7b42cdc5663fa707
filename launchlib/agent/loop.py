"""A small event loop. asyncio would double the time and memory that an agent needs to start."""

from __future__ import annotations

import array
import collections
import contextlib
import heapq
import itertools
import marshal
import os
import select
import signal
import socket
import time

from ..protocol.message import Message, local_frame
from ..protocol.wire import Decoder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterable, TypeVar

    M = TypeVar("M", bound=Message)
    Callback = Callable[[], object]


class Loop:
    def __init__(self) -> None:
        self._poller = select.poll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()
        self._posted: collections.deque[Callback] = collections.deque()
        self._wake, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self.on_readable(self._wake, lambda: os.read(self._wake, 4096))
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)

    def on_readable(self, descriptor: int, callback: Callback | None) -> None:
        self._watch(self._readers, descriptor, callback)

    def on_writable(self, descriptor: int, callback: Callback | None) -> None:
        self._watch(self._writers, descriptor, callback)

    def on_signal(self, number: int, callback: Callback) -> None:
        signal.signal(number, lambda *_: self.post(callback))

    def later(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def when(self, condition: Callable[[], object], seconds: float, callback: Callback) -> None:
        """Call back once ``condition`` holds, or after ``seconds`` if it never does."""
        began = time.monotonic()

        def look() -> None:
            waited = time.monotonic() - began
            if condition() or waited >= seconds:
                callback()
            else:
                self.later(min(0.05, max(0.002, waited / 8)), look)

        look()

    def post(self, callback: Callback) -> None:
        """The one method that other threads may call."""
        self._posted.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def step(self) -> None:
        timeout = max(0.0, self._timers[0][0] - time.monotonic()) * 1000 if self._timers else None
        for descriptor, events in self._poller.poll(timeout):
            if events & ~select.POLLOUT and descriptor in self._readers:
                self._readers[descriptor]()
            if events & ~select.POLLIN and descriptor in self._writers:
                self._writers[descriptor]()
        while self._posted:
            self._posted.popleft()()
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            heapq.heappop(self._timers)[2]()

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        os.close(self._wake)
        os.close(self._waker)

    def _watch(self, table: dict[int, Callback], descriptor: int, callback: Callback | None) -> None:
        if callback is not None:
            table[descriptor] = callback
        elif table.pop(descriptor, None) is None:
            return
        mask = select.POLLIN * (descriptor in self._readers) | select.POLLOUT * (descriptor in self._writers)
        if mask:
            self._poller.register(descriptor, mask)
        else:
            self._poller.unregister(descriptor)


class Peer:
    """Messages, with open descriptors, to and from another process of this host. Never blocks.

    The descriptors in a received message's ``fds`` are the receiver's to close.
    """

    def __init__(
        self,
        loop: Loop,
        connection: socket.socket,
        conversation: type[M],
        on_message: Callable[[M], object],
        on_close: Callback = lambda: None,
    ) -> None:
        self.on_message: Callable[[Any], object] = on_message
        self.on_close, self._conversation = on_close, conversation
        self.closed = False
        self._loop, self._socket = loop, connection
        self._decoder = Decoder(marshal.loads)
        self._arrived: list[int] = []
        self._queue: collections.deque[tuple[memoryview, list[int]]] = collections.deque()
        connection.setblocking(False)
        loop.on_readable(connection.fileno(), self._read)

    def send(self, message: Message) -> None:
        self.write(local_frame(message), getattr(message, "fds", {}).values())

    def write(self, data: bytes, fds: Iterable[int] = ()) -> None:
        if not self.closed:
            self._queue.append((memoryview(data), [os.dup(fd) for fd in fds]))
            self._flush()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.on_readable(self._socket.fileno(), None)
        self._loop.on_writable(self._socket.fileno(), None)
        self._socket.close()
        close_all(self._arrived)
        self._drop_queue()

    def _drop_queue(self) -> None:
        while self._queue:
            close_all(self._queue.popleft()[1])

    def _flush(self) -> None:
        try:
            while self._queue:
                data, fds = self._queue[0]
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
                sent = self._socket.sendmsg([data], rights)
                close_all(fds)
                self._queue.popleft()
                if sent < len(data):
                    self._queue.appendleft((data[sent:], []))
        except BlockingIOError:
            pass
        except OSError:
            self._drop_queue()  # The reading side reports the end.
        self._loop.on_writable(self._socket.fileno(), self._flush if self._queue else None)

    def _read(self) -> None:
        try:
            data, rights, _, _ = self._socket.recvmsg(1 << 18, 1024, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return
        except OSError:
            data, rights = b"", []
        for _, _, packed in rights:
            self._arrived.extend(array.array("i", packed))
        if not data:
            self.close()
            self.on_close()
        for fields, blob in self._decoder.feed(data):
            fields["fds"] = {number: self._arrived.pop(0) for number in fields["fds"]}
            self.on_message(self._conversation.from_parts(fields, blob))


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
