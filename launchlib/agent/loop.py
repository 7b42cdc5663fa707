"""A small event loop. asyncio would double the time and memory that an agent needs to start."""

from __future__ import annotations

import _thread
import array
import collections
import contextlib
import errno
import heapq
import itertools
import marshal
import os
import resource
import select
import time

from ..protocol.message import Message, local_frame
from ..protocol.wire import Decoder
from .lean import signal, socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterable, TypeVar

    T = TypeVar("T")
    M = TypeVar("M", bound=Message)
    Callback = Callable[[], object]
    OnError = Callable[[Exception], object]

_SPARE_DESCRIPTORS = 32


class Loop:
    def __init__(self) -> None:
        self._on_error: OnError | None = None
        self.scratch = memoryview(bytearray(1 << 18))  # To read into: new memory costs more than a read.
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

    def contain(self, on_error: OnError | None, work: Callback) -> None:
        """Do ``work``. What it raises goes to ``on_error``, as does what any callback that it sets up raises.

        So one job's trouble stays that job's. With None, an exception ends the process.
        """
        outer, self._on_error = self._on_error, on_error
        try:
            work()
        except Exception as error:
            if on_error is None:
                raise
            self._on_error = None
            on_error(error)
        finally:
            self._on_error = outer

    def in_thread(self, work: Callable[[], T], then: Callable[[T], object]) -> None:
        """For all that may block, such as a look at a shared folder: heartbeats have to go on."""
        on_error = self._on_error

        def run() -> None:
            try:
                result = work()
            except Exception as error:
                failure = error

                def go_on() -> object:
                    raise failure
            else:

                def go_on() -> object:
                    return then(result)

            self._post(lambda: self.contain(on_error, go_on))

        _thread.start_new_thread(run, ())

    def on_readable(self, descriptor: int, callback: Callback | None) -> None:
        self._watch(self._readers, descriptor, callback)

    def on_writable(self, descriptor: int, callback: Callback | None) -> None:
        self._watch(self._writers, descriptor, callback)

    def on_signal(self, number: int, callback: Callback) -> None:
        signal.signal(number, lambda *_: self._post(callback))

    def later(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(
            self._timers, (time.monotonic() + seconds, next(self._order), self._contained(callback))
        )

    def when(
        self, condition: Callable[[], object], seconds: float, callback: Callback, pause: float = 0.05
    ) -> None:
        """Call back once ``condition`` holds, or after ``seconds`` if it never does."""
        began = time.monotonic()

        def look() -> None:
            waited = time.monotonic() - began
            if condition() or waited >= seconds:
                callback()
            else:
                self.later(min(pause, max(0.002, waited / 8)), look)

        look()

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

    def _post(self, callback: Callback) -> None:
        """For other threads and signal handlers."""
        self._posted.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def _contained(self, callback: Callback) -> Callback:
        on_error = self._on_error
        return lambda: self.contain(on_error, callback)

    def _watch(self, table: dict[int, Callback], descriptor: int, callback: Callback | None) -> None:
        if callback is not None:
            table[descriptor] = self._contained(callback)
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
        self.listen()

    def listen(self) -> None:
        """Call it again to move the peer's errors to the present ``Loop.contain``."""
        if not self.closed:
            self._loop.on_readable(self._socket.fileno(), self._read)

    def pause(self) -> None:
        """Until ``listen``."""
        if not self.closed:
            self._loop.on_readable(self._socket.fileno(), None)

    def drain(self) -> None:
        """Take what a process that has ended had sent."""
        while not self.closed and self._read():
            pass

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

    def _read(self) -> bool:
        scratch = self._loop.scratch
        try:
            size, rights, flags, _ = self._socket.recvmsg_into([scratch], 1024, socket.MSG_CMSG_CLOEXEC)  # type: ignore[attr-defined, unused-ignore]
        except BlockingIOError:
            return False
        except OSError:
            size, rights, flags = 0, [], 0
        for _, _, packed in rights:
            self._arrived.extend(array.array("i", packed))
        if not size or flags & socket.MSG_CTRUNC:
            self.close()
            self.on_close()
        if flags & socket.MSG_CTRUNC:
            raise _out_of_descriptors()
        for fields, blob in self._decoder.feed(scratch[:size]):
            fields["fds"] = {number: self._arrived.pop(0) for number in fields["fds"]}
            self.on_message(self._conversation.from_parts(fields, blob))
        return bool(size)


def require_spare_descriptors(*newest: int) -> None:
    """Close these and raise if they are among the last, which running jobs and new logins need.

    A new descriptor gets the lowest free number.
    """
    if 0 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] < max(newest) + _SPARE_DESCRIPTORS:
        close_all(newest)
        raise _out_of_descriptors()


def _out_of_descriptors() -> OSError:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return OSError(errno.EMFILE, f"Too many open files; `ulimit -n` is {limit} there")


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
