"""Waits for torch's store to listen."""

from __future__ import annotations

import functools
import os
import socket
import sys
import time
from typing import Any


def hasten_rendezvous() -> None:
    """Have ``init_process_group`` use ``wait_for_store`` where rank 0, not torchrun, opens the store."""
    module: Any = sys.modules.get("torch.distributed.rendezvous")
    create = getattr(module, "_create_c10d_store", None)
    if (
        not create
        or hasattr(create, "__wrapped__")
        or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    ):
        return

    @functools.wraps(create)
    def create_once_it_listens(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        if rank != 0 and 0 < port < 1 << 16:
            wait_for_store(hostname, port)
        return create(hostname, port, rank, *args, **kwargs)

    module._create_c10d_store = create_once_it_listens


def wait_for_store(address: str, port: int) -> None:
    """torch's own retries back off by whole seconds, which is longer than a warm start takes."""
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            socket.create_connection((address, port), timeout=1).close()
            return
        except OSError:
            time.sleep(0.005)
