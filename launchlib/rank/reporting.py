"""The rank's side of ``log_metrics`` and ``should_stop``. Loaded when either is first called."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import json
import numbers
import os
import select
import signal
import threading
import time

from ..protocol.rank import LogsMetrics, Remarks, ToAgent, WasWarned
from ..protocol.stopmark import TERM_WARNS, StopMark

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from typing import Any

    from .watcher import Reporter

_PIPE_BYTES = 1 << 18
_F_SETPIPE_SZ = 1031
_MOST_WAITING_BYTES = 16 << 20
_LONGEST_LINE = 1 << 16
_MOST_REMARKS = 10
_FLUSH_SECONDS = 2.0
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Reporting:
    """Metrics go into a pipe, a line of JSON each, so what was logged outlives even a killed rank."""

    def __init__(self, hook: Reporter, stop_path: str) -> None:
        self._hook, self._stop_path = hook, stop_path
        self._mark: StopMark | None = None
        self._pipe: int | None = None
        self._waiting: collections.deque[bytes] = collections.deque()
        self._waiting_bytes = 0
        self._writing = threading.Lock()
        self._remarks: set[str] = set()
        self._unheard: list[_socket.socket] = []

    def log_metrics(self, values: dict[str, Any]) -> None:
        for name, value in list(values.items()):
            if type(value) is not float:
                try:
                    values[name] = _number(value)
                except Exception:
                    del values[name]
                    self._remark(f"log_metrics left out {name[:80]!r}: {_kind_of(value)} is not one number")
        if not values:
            return
        line = f"{_encode([round(time.time(), 4), values])}\n".encode()
        if len(line) > _LONGEST_LINE:
            self._remark(f"log_metrics left out a call, whose values take over {_LONGEST_LINE >> 10} kB")
        elif self._waiting_bytes > _MOST_WAITING_BYTES:
            self._remark("metrics came faster than they could be sent, and some were dropped; log less often")
        else:
            self._waiting.append(line)
            self._waiting_bytes += len(line)
        self._write()

    def flush(self) -> None:
        """As a call or the rank ends, so that no news comes after that. Gives up on a silent agent."""
        while self._unheard and self._hook.is_in_rank:
            with contextlib.suppress(OSError), contextlib.closing(self._unheard.pop()) as agent:
                agent.settimeout(_FLUSH_SECONDS)
                agent.recv(1)  # It hangs up once it has the message.
        while self._waiting and self._pipe is not None and self._hook.is_in_rank:
            poller = select.poll()
            poller.register(self._pipe, select.POLLOUT)
            if not poller.poll(_FLUSH_SECONDS * 1000):
                self._remark("the last metrics of a rank could not be sent")
                return
            if not self._write():
                return

    def should_stop(self) -> bool:
        try:
            if self._mark is None:
                self._mark = StopMark(self._stop_path)
                self._listen_for_warnings()
            return self._mark.count_call()
        except OSError as error:
            self._remark(f"should_stop() cannot work: {error}")
            return False

    def _write(self) -> bool:
        """Whether it could try. Another thread, or the code that a signal handler cut into, may be at it."""
        if self._writing.locked():
            return False
        try:
            with self._writing:
                if self._pipe is None:
                    self._pipe = self._open_pipe()
                while self._waiting:
                    line = self._waiting[0]
                    count = os.write(self._pipe, line)
                    self._waiting_bytes -= count
                    if count < len(line):
                        self._waiting[0] = line[count:]
                    else:
                        self._waiting.popleft()
        except BlockingIOError:
            pass
        except OSError as error:
            self._remark(f"log_metrics cannot work: {error}")
            return False
        return True

    def _open_pipe(self) -> int:
        read_end, write_end = os.pipe()  # The first stays open here too, so that no write raises SIGPIPE.
        os.set_blocking(write_end, False)
        with contextlib.suppress(OSError):
            fcntl.fcntl(write_end, _F_SETPIPE_SZ, _PIPE_BYTES)
        self._tell(LogsMetrics(fds={0: read_end}))
        return write_end

    def _listen_for_warnings(self) -> None:
        """A scheduler's warning would kill a rank that has no handler of its own."""

        def warned(number: int, frame: object) -> None:
            self._tell(WasWarned(signal=signal.Signals(number).name))

        def be_mortal() -> None:  # multiprocessing ends its workers with SIGTERM, and waits for them.
            if signal.getsignal(signal.SIGTERM) is warned:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

        warnings = [signal.SIGUSR1, signal.SIGUSR2]
        if os.environ.get(TERM_WARNS):
            warnings.append(signal.SIGTERM)
            os.register_at_fork(after_in_child=be_mortal)
        for number in warnings:
            if signal.getsignal(number) == signal.SIG_DFL:
                with contextlib.suppress(ValueError):  # Only the main thread may.
                    signal.signal(number, warned)
                    signal.siginterrupt(number, False)

    def _remark(self, text: str) -> None:
        if text not in self._remarks and len(self._remarks) < _MOST_REMARKS:
            self._remarks.add(text)
            self._tell(Remarks(text=text))

    def _tell(self, message: ToAgent) -> None:
        if self._hook.is_in_rank:
            with contextlib.suppress(OSError):  # The agent is gone, and the keeper is ending this rank.
                self._unheard.append(self._hook.connect(message))
            if len(self._unheard) > _MOST_REMARKS:
                self._unheard.pop(0).close()


def _number(value: Any) -> float:
    """Whole numbers stay whole, as a step should."""
    if type(value) is not int and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, int) and abs(value) < 1 << 63:
        return int(value)
    if isinstance(value, (float, numbers.Number)):
        return float(value)  # type: ignore[arg-type]
    raise TypeError


def _kind_of(value: object) -> str:
    return "None" if value is None else f"this {type(value).__name__}"
