"""Counts what a session's rank has begun in each process group, for the caller to compare."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any, Callable

# What each method stands for: collectives, and messages sent less those received. gloo's own count of
# collectives takes in every message, also those of which a monitored barrier is made.
_METHODS = {"send": (0, 1), "recv": (0, -1), "recv_anysource": (0, -1), "monitored_barrier": (1, 0)}
_corrections: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


def watch_messages() -> None:
    c10d = _c10d()
    for kind in {c10d.ProcessGroup, type(c10d.GroupMember.WORLD)} if c10d else ():
        for name in _METHODS.keys() & vars(kind).keys():
            setattr(kind, name, _counted(getattr(kind, name), *_METHODS[name]))


def read() -> dict[str, tuple[int | None, int]]:
    """By group: the collectives, or None if the backend does not count them, and the messages' balance.

    Making a group is a collective too, of all the ranks.
    """
    c10d = _c10d()
    if c10d is None:
        return {}
    progress: dict[str, tuple[int | None, int]] = {"groups": (c10d._world.group_count, 0)}
    for group, name in list(c10d._world.pg_names.items()):
        count, (correction, balance) = _sequence_number(group), _corrections.get(group, (0, 0))
        first = min(c10d._world.pg_group_ranks.get(group, ()), default=0)
        progress[f"{name} from {first}"] = (None if count is None else count + correction, balance)
    return progress


def _c10d() -> Any:
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return module if module and module.is_initialized() else None


def _sequence_number(group: Any) -> int | None:
    try:
        parts = [group]
        if "," in _c10d()._world.pg_backend_config.get(group, ""):
            # Each backend of a mixed group has its own count. One that serves two devices is counted once.
            found = [group._get_backend(device) for device in group._device_types]
            parts = list({part.name(): part for part in found}.values()) or parts
        return sum(int(part._get_sequence_number_for_group()) for part in parts)
    except (RuntimeError, AttributeError):
        return None


def _counted(method: Callable[..., Any], collectives: int, messages: int) -> Callable[..., Any]:
    @functools.wraps(method)
    def counted(group: Any, *args: Any, **kwargs: Any) -> Any:
        before = _sequence_number(group) or 0
        try:
            return method(group, *args, **kwargs)
        finally:
            correction, balance = _corrections.get(group, (0, 0))
            correction += collectives + before - (_sequence_number(group) or 0)
            _corrections[group] = correction, balance + messages

    return counted
