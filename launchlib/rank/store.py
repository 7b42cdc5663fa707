"""Waits around torch's store: for it to listen, and for every rank to be through with it."""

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


def wait_for_all_to_join(dist: Any) -> None:
    """gloo lets a rank go on while its peers still connect. If it then leaves, it takes their store along.

    Only the store is used, so that the count of collectives stays the user's.
    """
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    if rank:
        store.set(f"launchlib/joined/{rank}", "")
        store.wait(["launchlib/all"])
        store.set(f"launchlib/through/{rank}", "")  # Gets no answer, which rank 0 might no longer give.
    elif others := range(1, dist.get_world_size()):
        store.wait([f"launchlib/joined/{other}" for other in others])
        store.set("launchlib/all", "")
        store.wait([f"launchlib/through/{other}" for other in others])


def wait_for_store(address: str, port: int) -> None:
    """torch's own retries back off by whole seconds, which is longer than a warm start takes."""
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            socket.create_connection((address, port), timeout=1).close()
            return
        except OSError:
            time.sleep(0.005)
