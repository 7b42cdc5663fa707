"""Finding and ending processes by ancestry, through Linux's /proc."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time

from .lean import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Container, Iterable

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_UNKILLABLE_AFTER = 10.0  # A process in uninterruptible sleep cannot be waited out.
_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4


def adopt_orphans() -> None:
    """Keep every descendant below this process, whichever of its parents exit."""
    _prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(parent: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def read_text(path: str) -> str:
    """A file that may vanish or be missing reads as empty."""
    try:
        with open(path, "rb") as file:
            return file.read().decode("utf-8", "surrogateescape")
    except OSError:
        return ""


def status(pid: int) -> dict[str, str]:
    fields = (line.partition(":") for line in read_text(f"/proc/{pid}/status").splitlines())
    return {name: value.strip() for name, _, value in fields}


def is_alive(pid: int) -> bool:
    return status(pid).get("State", "Z")[0] not in "ZX"


def catches(pid: int, number: int) -> bool:
    return bool(int(status(pid).get("SigCgt", "0"), 16) >> (number - 1) & 1)


def is_handling(pid: int, number: int) -> bool:
    """A signal is blocked for as long as its handler runs."""
    return bool(int(status(pid).get("SigBlk", "0"), 16) >> (number - 1) & 1)


def children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    if os.path.exists("/proc/thread-self/children"):
        return [int(child) for t in threads for child in read_text(f"/proc/{pid}/task/{t}/children").split()]
    # Kernels built without that file make us ask every process for its parent.
    everyone = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [p for p in everyone if read_text(f"/proc/{p}/stat").rpartition(")")[2].split()[1:2] == [str(pid)]]


def descendants(pid: int, spare: Container[int] = ()) -> list[int]:
    """Parents come before their children. The trees under ``spare`` are left out."""
    found = [pid]
    for parent in found:
        found.extend(child for child in children(parent) if child not in spare)
    return found[1:]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def terminate(pids: list[int]) -> None:
    send(pids, signal.SIGTERM)
    send(pids, signal.SIGCONT)  # A stopped process would never see the first.


def through_shells(pid: int) -> list[int]:
    """A process and, since shells pass no signals on, the commands that it runs if it is one.

    A program's own children are left out: a DataLoader worker that dies first ruins the checkpoint.
    """
    if status(pid).get("Name") not in _SHELLS:
        return [pid]
    return [pid] + [command for child in children(pid) for command in through_shells(child)]


def reap() -> tuple[list[tuple[int, int]], bool]:
    """The children that ended, with exit codes (negative for a signal), and whether any are left."""
    ended: list[tuple[int, int]] = []
    while True:
        try:
            pid, state = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return ended, False
        if not pid:
            return ended, True
        ended.append((pid, -os.WTERMSIG(state) if os.WIFSIGNALED(state) else os.WEXITSTATUS(state)))


def wait_for_children(deadline: float) -> bool:
    pause = 0.001
    while reap()[1]:
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(0.02, pause * 1.5)
    return True


def sweep(deadline: float) -> None:
    """End every descendant: SIGTERM now, SIGKILL from ``deadline`` until none is left."""
    terminate(descendants(os.getpid()))
    give_up = max(deadline, time.monotonic()) + _UNKILLABLE_AFTER
    while not wait_for_children(deadline) and time.monotonic() < give_up:
        send(descendants(os.getpid()), signal.SIGKILL)
        deadline = time.monotonic() + 0.02


def remove_tree(path: str) -> None:
    """``shutil.rmtree`` without its imports, which cost more than all the rest of a short job."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(path)):
            if entry.is_dir(follow_symlinks=False):
                remove_tree(entry.path)
            else:
                with contextlib.suppress(OSError):
                    os.unlink(entry.path)
        os.rmdir(path)
