"""The ``__main__`` of a submitted job's ``runtime.zip``: ``python runtime.zip COMMAND FOLDER``."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import zipfile


def visit(folder: str) -> None:
    """Join the standard streams to the controller's socket, which only its own node can reach."""
    line = socket.socket(socket.AF_UNIX)
    os.chdir(folder)
    line.connect("control")

    def pass_questions() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, 1 << 16):
                line.sendall(data)
        os._exit(0)

    threading.Thread(target=pass_questions, daemon=True).start()
    while data := line.recv(1 << 16):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def unpack_and(command: str, folder: str) -> None:
    """Not into the job's folder: a sweep would use up the home's quota of files."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.path[0] = unpacked = tempfile.mkdtemp(prefix="launchlib-runtime-")
    try:
        with zipfile.ZipFile(sys.argv[0]) as runtime:
            runtime.extractall(unpacked)
        code = getattr(importlib.import_module("launchlib.controller.batch.allotment"), command)(folder)
    finally:
        shutil.rmtree(unpacked, ignore_errors=True)
    os._exit(code)  # A thread may be stuck in a call to Slurm.


if __name__ == "__main__":
    if sys.argv[1] == "visit":
        visit(sys.argv[2])
    elif sys.argv[1] != "nothing":
        unpack_and(*sys.argv[1:])
