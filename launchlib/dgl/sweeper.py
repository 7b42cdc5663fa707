"""Runs beside DGL's servers as ``python -c``, and removes the shared memory that they leave.

A server removes its own only if it is stopped after it has loaded its partition: not before, and not if it
crashes or is killed.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import signal
import sys
import time

FOLDER = "/dev/shm"
PATIENCE = 5


def mapped() -> str:
    found = []
    for path in glob.glob("/proc/[0-9]*/maps"):
        with contextlib.suppress(OSError), open(path, errors="replace") as maps:
            found += [line for line in maps if FOLDER in line]
    return "".join(found)


def sweep(graph: str) -> None:
    endings = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, endings)
    older = set(os.listdir(FOLDER))
    signal.sigwait(endings)
    name = re.escape(graph)
    ours = re.compile(rf"{name}(({name}_\d+)?_(node|edge|csc|csr|coo)_.+)?|.+-kv(data|meta)-")
    deadline = time.monotonic() + PATIENCE
    # What a process still maps belongs to a server on its way out, or to another job.
    while time.monotonic() < deadline:
        time.sleep(0.05)
        left = [f"{FOLDER}/{entry}" for entry in set(os.listdir(FOLDER)) - older if ours.fullmatch(entry)]
        if not left:
            return
        in_use = mapped()
        for path in left:
            with contextlib.suppress(OSError):
                if os.stat(path).st_uid == os.getuid() and f" {path}\n" not in in_use:
                    os.unlink(path)


if __name__ == "__main__":
    sweep(sys.argv[1])
