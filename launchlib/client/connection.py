"""The caller's end of a connection to a controller."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import queue
import select
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol, TypeVar

from launchlib.display import jupyter
from launchlib.errors import LaunchError
from launchlib.failure import describe_exit
from launchlib.jobstore import presence
from launchlib.protocol import control, unversioned
from launchlib.protocol.parcel import Hatch, Parcel
from launchlib.protocol.wire import Decoder
from launchlib.spec import signals
from launchlib.spec.access import Access

if TYPE_CHECKING:
    from subprocess import Popen

T = TypeVar("T")

TICK_SECONDS = 0.1
# The standard library stays in front, so that a stray types.py beside the user's script breaks nothing.
# Imports make many objects and no garbage: collecting less often takes a fifth off them.
# asyncio does without ssl if that is missing, and none of its connections here has TLS.
_ENTRY = (
    "import gc, json, sys; gc.set_threshold(50_000); "
    "sys.path[:] = [p for p in sys.path if '-packages' not in p] + json.loads(sys.argv[1]); "
    "sys.modules['ssl'] = None; import asyncio; del sys.modules['ssl']; "
    "from launchlib.controller.main import main; main()"
)
# The user's program may have restored SIGPIPE's default. A Mac turns it off for a socket, not for a call.
_NO_SIGPIPE = socket.MSG_NOSIGNAL if sys.platform == "linux" else 0
_SO_NOSIGPIPE = 0x1022
_left_running: list[int] = []  # Controllers of detached jobs, to be reaped in passing.


class Listener(Protocol):
    """Called in the connection's thread."""

    def hear(self, news: control.News) -> None: ...
    def tick(self) -> None: ...
    def disconnected(self, why: str) -> None: ...


class Connection:
    """``listeners`` hear about their jobs, by id."""

    def __init__(
        self, line: socket.socket, reap: Callable[[bool], str] = lambda wait: "", hatch: Hatch | None = None
    ) -> None:
        self.listeners: dict[str, Listener] = {}
        self._reap, self._hatch = reap, hatch
        self._line = _off_standard_streams(line)
        self._line.setblocking(True)  # Whatever socket.setdefaulttimeout() says.
        self._sending = threading.Lock()
        self._unsent: list[memoryview] = []
        self._steps: list[int] = []  # The sizes of what has gone of the first.
        self._numbers = itertools.count()
        self._answers: dict[int, queue.SimpleQueue[control.Answer]] = {}
        self._encode, self._decode = control.encode, control.decode
        self._is_greeted = threading.Event()
        self._mismatch: str | None = None
        self._ended: str | None = None
        self._is_abandoned = False
        self._send(control.greeting())
        self._thread = threading.Thread(target=self._read, name="launchlib", daemon=True)
        self._thread.start()

    @classmethod
    def to_new_controller(
        cls, access: Access, *, serves_one_job: bool = False, journal: bool = False
    ) -> Connection:
        import subprocess

        ours, theirs = socket.socketpair()
        hatch, far_hatch = map(_off_standard_streams, socket.socketpair())
        errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed by _reap
        path = [
            *(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)),
            str(Path(__file__).parents[2]),
        ]
        with theirs, far_hatch:
            inherited = far_hatch.fileno()
            process = subprocess.Popen(
                [sys.executable, "-I", "-c", _ENTRY, json.dumps(path)],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=errors,
                pass_fds=[inherited],
                env=dict(os.environ),  # Not the C library's, where MPI_Init leaves this process's identity.
                start_new_session=True,  # Ctrl-C is the caller's to act on.
            )
        connection = cls(ours, lambda wait: _reap(process, errors, wait), Hatch(hatch))
        connection.send(
            control.Configure(access=access, journal=journal, serves_one_job=serves_one_job, hatch=inherited)
        )
        return connection

    @classmethod
    def to_running_job(cls, folder: Path) -> Connection | None:
        """None if no controller is there. Raises LaunchError if it is one that we cannot talk with."""
        if (line := presence.dial(folder)) is None:
            return None
        connection = cls(line)
        connection._is_greeted.wait()
        if connection._mismatch:
            connection.join()
            raise LaunchError(f"cannot attach to {folder.name}: {connection._mismatch}")
        return connection

    def hand_over(self, call: bytes | Parcel) -> tuple[bytes, int]:
        """Gives the payload and the ticket for a question. A parcel is closed."""
        if isinstance(call, bytes):
            return call, 0
        with contextlib.closing(call):
            ticket = self._hatch.put(call) if self._hatch else 0
            return b"" if ticket else b"".join(call.pieces()), ticket

    def send(self, question: control.Question[Any], receipts: list[bool] | None = None) -> None:
        """Without waiting for an answer. After an interrupt, ``receipts`` has grown if the question goes."""
        self._send(self._encode(question, None), receipts)

    def ask(self, question: control.Question[T]) -> T:
        """The controller bounds every question, and its death answers all."""
        number, answers = next(self._numbers), queue.SimpleQueue[control.Answer]()
        self._answers[number] = answers
        try:
            if self._ended is not None:
                raise LaunchError(self._ended)
            self._send(self._encode(question, number))
            with jupyter.brief_interrupts():
                answer = answers.get()
        finally:
            del self._answers[number]
        if answer.error:
            raise answer.error
        value: T = answer.value
        return value

    def close(self) -> None:
        """Have the controller stop its jobs and exit, and wait for that."""
        self.send(control.Close())
        self.join()

    def abandon(self) -> None:
        """Hang up, and leave the controller to its jobs."""
        self._is_abandoned = True
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)
        self.join()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _send(self, data: bytes, receipts: list[bool] | None = None) -> None:
        """An interrupt leaves no half message on the line.

        Python raises one only around a call or at a loop's turn. So none comes between two assignments,
        or between a step and the note of it, if one call into C does both.
        """
        receipts, message = [] if receipts is None else receipts, memoryview(data)
        with self._sending:
            try:
                self._unsent += [message]
                receipts += [True]
                self._flush()
            finally:
                self._flush()

    def _flush(self) -> None:
        while self._unsent:
            try:
                if rest := self._unsent[0][sum(self._steps) :]:
                    self._steps.extend(map(self._line.send, [rest], [_NO_SIGPIPE]))
                    continue
            except OSError as error:  # The reading side reports the end.
                if error.errno is None:  # A signal handler's, such as a TimeoutError.
                    raise
            self._unsent, self._steps = self._unsent[1:], []

    def _read(self) -> None:
        decoder, poller, ticked = Decoder(bytes), select.poll(), 0.0
        scratch = memoryview(bytearray(1 << 18))
        poller.register(self._line, select.POLLIN)
        try:
            while not self._mismatch:
                if poller.poll(TICK_SECONDS * 1000):
                    if not (data := scratch[: self._line.recv_into(scratch)]):
                        break
                    for head, blob in decoder.feed(data):
                        (self._dispatch if self._is_greeted.is_set() else self._take_greeting)(head, blob)
                if time.monotonic() - ticked >= TICK_SECONDS:
                    ticked = time.monotonic()
                    for listener in list(self.listeners.values()):
                        listener.tick()
        except OSError:
            pass
        finally:
            self._line.close()
            if self._hatch:
                self._hatch.close()
            fate = self._reap(not self._is_abandoned)
            self._ended = (
                self._mismatch or f"launchlib's controller process {fate or 'has closed the connection'}"
            )
            self._is_greeted.set()
            for answers in list(self._answers.values()):
                answers.put(control.Answer(error=LaunchError(self._ended)))
            for listener in list(self.listeners.values()):
                listener.disconnected(self._ended)

    def _take_greeting(self, head: bytes, version: bytes) -> None:
        if head != control.HELLO:
            self._encode, self._decode = unversioned.encode, unversioned.decode
        elif int(version) != control.VERSION:
            age = "a newer" if int(version) > control.VERSION else "an older"
            self._mismatch = (
                f"the controller is of {age} launchlib than this process has loaded "
                f"(protocol {int(version)}, not {control.VERSION}). Nothing was changed; use that version"
            )
        self._is_greeted.set()

    def _fetch(self, reply: control.RankReply) -> None:
        from launchlib.rank.packing import mapped

        assert self._hatch
        try:
            reply.data = mapped(self._hatch.take(reply.ticket))
        except OSError as error:
            reply.lost = str(error)

    def _dispatch(self, head: bytes, blob: bytes) -> None:
        number, message = self._decode(head, blob)
        if isinstance(message, control.RankReply) and message.ticket:
            self._fetch(message)
        if isinstance(message, control.JobEvent) and not message.job:  # About the connection itself.
            from launchlib.display.echo import Echo

            Echo().show(message.event)
        elif isinstance(message, control.News):
            if listener := self.listeners.get(message.job):
                listener.hear(message)
        elif number is not None and (answers := self._answers.get(number)):
            answers.put(
                message
                if isinstance(message, control.Answer)
                else control.Answer(error=LaunchError(str(message)))
            )


def _off_standard_streams(line: socket.socket) -> socket.socket:
    """A caller may have closed descriptors 0 to 2, and a library may still print to them."""
    with line:
        if sys.platform == "darwin":
            with contextlib.suppress(OSError):  # The other end has closed already.
                line.setsockopt(socket.SOL_SOCKET, _SO_NOSIGPIPE, 1)
        return socket.socket(fileno=fcntl.fcntl(line, fcntl.F_DUPFD_CLOEXEC, 3))


def _still_runs(child: int) -> bool:
    try:
        return not os.waitpid(child, os.WNOHANG)[0]
    except ChildProcessError:
        return False


def _reap(process: Popen[bytes], errors: IO[bytes], wait: bool) -> str:
    """How a controller ended and what it had to say, if it ended badly."""
    with errors:
        if not wait:
            _left_running[:] = [*filter(_still_runs, _left_running), process.pid]
            process.returncode = 0  # Or Popen would warn that it was left running.
            return ""
        if (code := process.wait()) < 0:
            with contextlib.suppress(KeyError, ValueError):
                code = -signals.to_linux(-code)
        errors.seek(0)
        said = errors.read()[-2000:].decode(errors="replace").strip()
        return f"{describe_exit(code)}\n{said}".strip() if code else ""
