"""One try at logging in: its deadline, the ways in which it fails, and when the next may follow."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

# A refusal adds 5 or 10 s to an address's penalty, and sshd locks it out once more than 15 s are owed.
_FIRST_REST, _LONGEST_REST = 6.0, 30.0
_URGENT_REST = 1.0  # So that the hosts behind one jump host do not each earn a refusal there.


class LoginFailed(Exception):
    """The message is the reason and its remedy. Another try would end the same way."""


class Dropped(LoginFailed):
    """The peer hung up before it named itself, as a busy sshd does. Another try costs nothing."""


class Refused(LoginFailed):
    """The server was reached, and the login was not completed. sshd holds that against our address."""


class NeedsOpenSSH(Exception):
    """Paramiko cannot do this login, but the ssh program may. The message says what is in the way."""


class Refusals:
    """Repeats a fresh refusal without a login, because more of them would lock the user's own ssh out."""

    def __init__(self) -> None:
        self._last: dict[object, tuple[float, float, str]] = {}

    @contextlib.contextmanager
    def minding(self, server: object, is_urgent: bool = False) -> Iterator[None]:
        when, stands, reason = self._last.get(server, (0.0, 0.0, ""))
        if time.monotonic() < when + (min(stands, _URGENT_REST) if is_urgent else stands):
            raise LoginFailed(reason)
        try:
            yield
        except Refused as error:
            self._last[server] = time.monotonic(), min(2 * stands or _FIRST_REST, _LONGEST_REST), str(error)
            raise
        self._last.pop(server, None)


class LoginTry:
    """Many of Paramiko's waits have no deadline. Each is ended by closing what it waits on."""

    def __init__(self, seconds: float, is_urgent: bool = False) -> None:
        self.is_urgent = is_urgent
        self.aborted = threading.Event()
        self._deadline = time.monotonic() + seconds
        self._lock = threading.Lock()
        self._interrupts: list[Callable[[], object]] = []
        self._timer = threading.Timer(seconds, self.abort)
        self._timer.name = "launchlib-ssh-deadline"
        self._timer.daemon = True

    def __enter__(self) -> LoginTry:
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
    def holding(self, lock: threading.Lock | threading.Semaphore) -> Iterator[None]:
        while not lock.acquire(timeout=0.1):
            self._raise_if_aborted()
        try:
            yield
        finally:
            lock.release()

    def _raise_if_aborted(self) -> None:
        if self.aborted.is_set():
            raise TimeoutError
