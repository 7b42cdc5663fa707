"""One try at logging in: its deadline, and the ways in which it fails."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator


class LoginFailed(Exception):
    """The message is the reason and its remedy. Another try would end the same way."""


class Dropped(LoginFailed):
    """The peer hung up during the handshake, as a busy sshd does. Worth another try."""


class NeedsOpenSSH(Exception):
    """Paramiko cannot do what this login takes, but the ssh program may."""


class Attempt:
    """Many of Paramiko's waits have no deadline. Each is ended by closing what it waits on."""

    def __init__(self, seconds: float) -> None:
        self.aborted = threading.Event()
        self._deadline = time.monotonic() + seconds
        self._lock = threading.Lock()
        self._interrupts: list[Callable[[], object]] = []
        self._timer = threading.Timer(seconds, self.abort)
        self._timer.name = "launchlib-ssh-deadline"
        self._timer.daemon = True

    def __enter__(self) -> Attempt:
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self._timer.join()

    def remaining(self) -> float:
        return 0.0 if self.aborted.is_set() else max(0.0, self._deadline - time.monotonic())

    def abort(self) -> None:
        with self._lock:
            self.aborted.set()
            while self._interrupts:
                self._interrupts.pop()()

    @contextlib.contextmanager
    def interrupting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Call ``interrupt`` if the attempt is aborted before the block ends."""
        with self._lock:
            self._raise_if_aborted()
            self._interrupts.append(interrupt)
        try:
            yield
        finally:
            with self._lock:
                interrupted = interrupt not in self._interrupts
                if not interrupted:
                    self._interrupts.remove(interrupt)
            if interrupted:
                self._raise_if_aborted()

    @contextlib.contextmanager
    def holding(self, lock: threading.Lock) -> Iterator[None]:
        while not lock.acquire(timeout=0.1):
            self._raise_if_aborted()
        try:
            yield
        finally:
            lock.release()

    def _raise_if_aborted(self) -> None:
        if self.aborted.is_set():
            raise TimeoutError
