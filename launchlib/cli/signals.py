"""What signals to the ``launchlib`` process do. The library itself installs no handlers."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from launchlib import Job, LaunchError


class Interrupted(KeyboardInterrupt):
    """The library stops its jobs on a KeyboardInterrupt, so SIGTERM and SIGHUP become one too."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


def interruptible() -> AbstractContextManager[None]:
    def interrupt(number: int) -> None:
        raise Interrupted(number)

    return _handling(interrupt, signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def die_by(number: int) -> int:
    """An exit code alone would let a shell's loop go on to its next job after Ctrl-C."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    return 128 + number  # The first process of a container survives that.


def forwarding_to(job: Job) -> AbstractContextManager[None]:
    """Schedulers announce the end of an allocation with SIGUSR1 or SIGUSR2, so that ranks can checkpoint."""

    def send(number: int) -> None:
        with contextlib.suppress(LaunchError):
            job.signal(number)

    def send_soon(number: int) -> None:
        # A handler may have interrupted the holder of a lock that sending needs.
        threading.Thread(target=send, args=[number], daemon=True).start()

    return _handling(send_soon, signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def _handling(handler: Callable[[int], None], *numbers: int) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # As under nohup.
                previous = signal.signal(number, lambda received, frame: handler(received))
                undo.callback(signal.signal, number, previous)
        yield
