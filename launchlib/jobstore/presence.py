"""Whether a job has a controller, and the way to it.

The proof is a lock on the job's folder, which nobody can delete without the job. The socket is only the way
in. The file ``lock`` is for launchlib 0.1.0, whose controllers hold nothing else.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from launchlib.errors import LaunchError

RETURN_SECONDS = 1.0  # A controller puts a removed socket back within this time.
_LOOK_SECONDS = 0.5  # Longer than a reader holds a lock.


class Taken(LaunchError):
    """Another process was first to give a job a new controller."""


def claim(folder: Path) -> contextlib.ExitStack:
    """Be the job's controller, until the result is closed."""
    with contextlib.ExitStack() as undo:
        for path, flags in ((folder, os.O_RDONLY), (folder / "lock", os.O_WRONLY | os.O_CREAT)):
            with contextlib.suppress(OSError):  # The disk is full, or has no locks.
                undo.callback(os.close, descriptor := os.open(path, flags, 0o600))
                deadline = time.monotonic() + _LOOK_SECONDS
                while not _takes(descriptor, fcntl.LOCK_EX):
                    if time.monotonic() > deadline:
                        raise Taken(f"another process is attaching to {folder.name}; try again")
                    time.sleep(0.005)
        for name in ("control", "lock"):
            undo.callback(_remove, folder / name)
        return undo.pop_all()


def listen(folder: Path) -> socket.socket | None:
    """None on a full disk, or one without sockets. That costs only the attaching."""
    _remove(folder / "control")
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo, _socket_path(folder) as path:
        server = undo.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(path)
        server.listen()
        undo.pop_all()
        return server
    return None


def has_socket(folder: Path) -> bool:
    return os.path.exists(folder / "control")


def has_controller(folder: Path) -> bool:
    """Waits for no answer, so it holds for a controller of any version, even a frozen one."""
    for path in (folder, folder / "lock"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            undo.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            if not _takes(descriptor, fcntl.LOCK_SH):
                return True
    if line := _dial(folder):
        line.close()
    return line is not None


def dial(folder: Path) -> socket.socket | None:
    """None if the job has no controller."""
    deadline = time.monotonic() + 5 * RETURN_SECONDS
    while not (line := _dial(folder)) and has_controller(folder):
        if time.monotonic() > deadline:
            raise LaunchError(
                f"job {folder.name} is running, but its controller does not answer at {folder / 'control'}. "
                "Nothing was changed. Is that disk full or stalled, or does it allow no sockets?"
            )
        time.sleep(0.05)
    return line


def _dial(folder: Path) -> socket.socket | None:
    line = socket.socket(socket.AF_UNIX)
    try:
        with _socket_path(folder) as path:
            line.connect(path)
    except OSError:
        line.close()
        return None
    return line


def _takes(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def _socket_path(folder: Path) -> Iterator[str]:
    """A socket's path holds only about 100 bytes."""
    path = str(folder / "control")
    with contextlib.ExitStack() as undo:
        if len(os.fsencode(path)) < 100:
            yield path
        elif sys.platform == "linux":
            undo.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            yield f"/proc/self/fd/{descriptor}/control"
        else:
            link = f"/tmp/launchlib-{os.urandom(8).hex()}"
            os.symlink(folder.absolute(), link)
            undo.callback(os.unlink, link)
            yield f"{link}/control"
