"""One stream to a host, made usable from the controller's event loop."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

from launchlib.controller.agents.bootstrap import Booted, BootFailed, Bootstrap, Interpreters, pack_agent
from launchlib.controller.agents.contact import Dial
from launchlib.controller.agents.container import PULL_SECONDS
from launchlib.controller.scribe import Scribe
from launchlib.errors import HostError
from launchlib.spec.access import Access
from launchlib.spec.hosts import Host
from launchlib.spec.policy import Policy
from launchlib.transport.process import ProcessStream
from launchlib.transport.reach import Reach
from launchlib.transport.stream import Stream

if TYPE_CHECKING:
    from launchlib.protocol.shapes import BootOptions

# A node's prolog runs ahead of the job's first step there, and a busy slurmctld keeps srun waiting.
_STEP_SECONDS = 300
_logins = threading.BoundedSemaphore(64)


@attrs.frozen
class LinkSettings:
    reach: Reach
    interpreters: Interpreters
    policy: Policy
    boot_seconds: float
    journal: bool
    scribe: Scribe = attrs.Factory(Scribe)

    @classmethod
    def of(cls, access: Access, journal: bool) -> LinkSettings:
        interpreters = Interpreters(sys.executable, access.python, access.activate, access.container)
        may_pull = access.container or any(w.startswith("--container") for w in access.hosts.srun_options)
        more = PULL_SECONDS if may_pull else _STEP_SECONDS if access.hosts.srun else 0
        seconds = (access.transport or access.ssh).connect_timeout + more
        _start_thread(pack_agent)  # While the first login is under way.
        return cls(Reach(access), interpreters, access.policy, seconds, journal)


class Line:
    """One stream to the host. A child's pipes are left to the loop; any other has two threads."""

    def __init__(
        self,
        host: Host,
        settings: LinkSettings,
        options: BootOptions,
        dial: Dial | None,
        receive: Callable[[Line, bytes, float], None],
    ) -> None:
        self._host, self._settings, self._receive = host, settings, receive
        self._loop = asyncio.get_running_loop()
        self.opened: asyncio.Future[Booted] = self._loop.create_future()
        self.finished: asyncio.Future[None] = self._loop.create_future()
        self._stream: Stream | None = None
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._may_read = threading.Event()
        self._pipes: _Pipes | None = None
        self._first_bytes = b""
        self._is_closed = False
        _start_thread(lambda: self._read(options, dial))

    def begin_reading(self) -> None:
        if isinstance(self._stream, ProcessStream) and not self._is_closed:
            with contextlib.suppress(OSError):  # The threads need no further descriptors.
                self._pipes = _Pipes(*self._stream.descriptors(), self._hear)
        self._may_read.set()
        if self._first_bytes and self._pipes:
            self._loop.call_soon(self._hear, self._first_bytes)
        if not self._pipes:
            _start_thread(self._write)
        while self._pipes and not self._outgoing.empty():
            self._pipes.write(self._outgoing.get())

    def write(self, data: bytes) -> None:
        (self._pipes.write if self._pipes else self._outgoing.put)(data)

    def errors(self) -> str:
        return self._stream.errors() if self._stream else ""

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            if self._pipes:
                self._pipes.close()
            self._outgoing.put(b"")
            self._may_read.set()
            _start_thread(self._close_stream)

    def _hear(self, data: bytes) -> None:
        self._receive(self, data, time.monotonic())

    def _close_stream(self) -> None:
        if self._stream:
            self._stream.close()
        self._post(self.finished.set_result, None)

    def _read(self, options: BootOptions, dial: Dial | None) -> None:
        try:
            stream, booted, data = self._open(options, dial)
        except Exception as error:
            is_plain = isinstance(error, BootFailed | OSError)
            self._post(self._settle, HostError({self._host.name: str(error)}) if is_plain else error)
            return
        self._first_bytes = data
        self._post(self._settle, booted)
        self._may_read.wait()
        if self._pipes:
            return
        while data := data or stream.read():
            self._post(self._receive, self, data, time.monotonic())
            data = b""
        self._post(self._receive, self, b"", time.monotonic())

    def _open(self, options: BootOptions, dial: Dial | None) -> tuple[Stream, Booted, bytes]:
        bootstrap = Bootstrap(self._settings.reach.program(self._host))
        with _logins:
            if self._is_closed:
                raise BootFailed("the login was cancelled")
            limits = (dial.seconds, dial.is_last_call) if dial else (None, False)
            stream = self._stream = self._settings.reach.open(self._host, bootstrap.command, *limits)
        if self._is_closed:
            stream.close()
        self._post(self._loop.call_later, self._settings.boot_seconds, self._give_up, bootstrap)
        return stream, *bootstrap.run(stream, self._settings.interpreters, options)

    def _give_up(self, bootstrap: Bootstrap) -> None:
        if self.opened.done():
            return
        why = bootstrap.why_late(self._settings.boot_seconds, self.errors())
        self._settle(HostError({self._host.name: why}))

    def _settle(self, outcome: Booted | Exception) -> None:
        if self.opened.done():
            return
        if isinstance(outcome, Booted):
            self.opened.set_result(outcome)
        else:
            self.opened.set_exception(outcome)

    def _write(self) -> None:
        assert self._stream
        with contextlib.suppress(OSError):  # The reading side reports the end.
            while data := self._outgoing.get():
                self._stream.write(data)

    def _post(self, function: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The controller is exiting.
            self._loop.call_soon_threadsafe(function, *arguments)


class _Pipes:
    """``hear`` gets what arrives, and no bytes at the end. ``outgoing`` does not block."""

    def __init__(self, incoming: int, outgoing: int, hear: Callable[[bytes], None]) -> None:
        self._incoming, self._outgoing, self._hear = incoming, outgoing, hear
        self._loop = asyncio.get_running_loop()
        self._unwritten: collections.deque[memoryview] = collections.deque()
        self._is_waiting = self._is_closed = False
        self._loop.add_reader(incoming, self._read)

    def write(self, data: bytes) -> None:
        if not self._is_closed:
            self._unwritten.append(memoryview(data))
            if not self._is_waiting:
                self._flush()

    def close(self) -> None:
        self._is_closed = True
        self._loop.remove_reader(self._incoming)
        self._loop.remove_writer(self._outgoing)
        os.close(self._incoming)
        os.close(self._outgoing)

    def _read(self) -> None:
        if not (data := os.read(self._incoming, 1 << 16)):
            self._loop.remove_reader(self._incoming)
        self._hear(data)

    def _flush(self) -> None:
        unwritten = self._unwritten
        try:
            while unwritten:
                unwritten[0] = unwritten[0][os.write(self._outgoing, unwritten[0]) :]
                if not unwritten[0]:
                    unwritten.popleft()
        except BlockingIOError:
            pass
        except OSError:
            unwritten.clear()  # The reading side reports the end.
        was_waiting, self._is_waiting = self._is_waiting, bool(unwritten)
        if self._is_waiting and not was_waiting:
            self._loop.add_writer(self._outgoing, self._flush)
        elif was_waiting and not self._is_waiting:
            self._loop.remove_writer(self._outgoing)


def _start_thread(work: Callable[[], object]) -> None:
    threading.Thread(target=work, daemon=True).start()
