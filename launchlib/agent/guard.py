"""The guard: the agent's parent, which cleans up should the agent be killed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time

from . import processes
from .lean import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.shapes import BootOptions


def split(folder: str, options: BootOptions) -> tuple[int, int]:
    """Returns only in the child, which is to be the agent, and gives it the two ends of the connection.

    Call it before the agent is imported: after a fork, every page that is touched has to be copied.
    """
    link = os.dup(0), os.dup(1)
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.close(null)
    os.chdir("/")
    lock(folder)
    if options["is_redialled"]:  # The program that brought us may be killed, with its process group.
        with contextlib.suppress(PermissionError):
            os.setsid()
    # The caller's own choices are inherited, and either would hide the end of a child.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    processes.adopt_orphans()
    agent = os.fork()
    if agent == 0:
        processes.adopt_orphans()
        return link
    os.close(link[0])  # The other end stays open, so the controller sees it close once the host is clean.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if state := os.waitpid(agent, 0)[1]:
        if os.WIFSIGNALED(state):
            with contextlib.suppress(OSError):
                os.write(2, b"it was killed by signal %d\n" % os.WTERMSIG(state))
        processes.wait_for_children(time.monotonic() + options["grace"] + 1)  # The keepers give the grace.
        processes.sweep(0)
        for run in os.listdir(folder) if os.path.isdir(folder) else ():
            processes.remove_tree(shared_memory_of(folder, run))
        processes.remove_tree(folder)
    elif not processes.wait_for_children(0):  # A thread of the agent started it after the last sweep.
        processes.sweep(0)
    os._exit(0)


def lock(folder: str) -> None:
    """systemd ages old temporary files out, unless their folder is locked."""
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)


def shared_memory_of(agent_folder: str, run: str) -> str:
    return f"/dev/shm/{os.path.basename(agent_folder)}-{run}"
