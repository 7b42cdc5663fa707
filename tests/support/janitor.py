"""Empties network namespaces when the process that made them dies, even by SIGKILL."""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time

_PIDFD_OPEN = 434  # conda's builds of Python have no os.pidfd_open.


def pids_in(namespaces):
    """The live processes in the network namespaces that these descriptors hold open."""
    wanted = {os.readlink(f"/proc/self/fd/{fd}") for fd in namespaces}
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{name}/ns/net") in wanted:
                found.append(int(name))
    return found


def _is_janitor(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as argv:
        return os.fsencode(__file__) in argv.read().split(b"\0")
    return False


def kill_all_in(namespaces, but=None):
    spared = (os.getpid(), but)
    while pids := [pid for pid in pids_in(namespaces) if pid not in spared and not _is_janitor(pid)]:
        # Freeze them first, so that none can react to the death of another.
        for signum in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signum)
        time.sleep(0.005)


def own_pidfd():
    descriptor = ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_OPEN, os.getpid(), 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"pidfd_open: {os.strerror(ctypes.get_errno())}")
    return descriptor


def start(namespaces, folder):
    """The janitor holds the namespaces open, so their numbers cannot pass to someone else's."""
    owner = own_pidfd()
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, folder, str(owner), *map(str, namespaces)],
            pass_fds=[owner, *namespaces],
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    finally:
        os.close(owner)


def _main(folder, owner, *namespaces):
    poll = select.poll()
    poll.register(int(owner), select.POLLIN)
    poll.poll()
    kill_all_in(namespaces)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
