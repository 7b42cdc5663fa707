"""Waits for torch's store to listen."""

from __future__ import annotations

import socket
import time


def wait_for_store(address: str, port: int) -> None:
    """torch's own retries back off by whole seconds, which is longer than a warm start takes."""
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            socket.create_connection((address, port), timeout=1).close()
            return
        except OSError:
            time.sleep(0.005)
