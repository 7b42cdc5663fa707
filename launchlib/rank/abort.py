"""Frees a session's rank from its process groups."""

from __future__ import annotations

import contextlib
import datetime
import sys
import threading
from typing import Any

_UNUSED_TAG = 0x7FFF_FF00
_MOST_INTERFACES = 8  # gloo has a set of connections for each, and picks one by the tag.
_aborting = threading.Lock()
_done: set[str] = set()


def abort_groups(c10d: Any, recovery: str) -> None:
    """What waits in a group raises. Once for each recovery, so that a late thread spares the new group."""
    with _aborting:
        groups = [] if recovery in _done else list(c10d._world.pg_names)
        _done.add(recovery)
        for group in reversed(groups):
            with contextlib.suppress(Exception):
                _break_gloo(group)
            with contextlib.suppress(Exception):
                group.abort()


def _break_gloo(group: Any) -> None:
    """gloo's ``abort()`` does nothing. But after a receive that has timed out, it closes every connection."""
    torch = sys.modules["torch"]
    gloo = group._get_backend(torch.device("cpu"))
    peers = [peer for peer in range(gloo.size()) if peer != gloo.rank()] if gloo.name() == "gloo" else []
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + _MOST_INTERFACES):
        for peer in peers:  # One whose connection is closed already fails with no timeout.
            with contextlib.suppress(RuntimeError):
                gloo.recv([torch.zeros(1, device="cpu")], peer, tag).wait(datetime.timedelta(milliseconds=1))
