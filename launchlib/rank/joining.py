"""The process group that launchlib makes for a function or a session."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from . import hook
from .abort import abort_groups
from .store import hasten_rendezvous, wait_for_all_to_join

_BOTH_DEVICES = "cpu:gloo,cuda:nccl"
_first_store: list[Any] = []  # Rank 0's may be the server.


def join_process_group(**options: Any) -> None:
    backend = os.environ["LAUNCHLIB_BACKEND"]
    if not backend:
        return
    import inspect

    import torch
    import torch.distributed as dist

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    options["timeout"] = hook.group_timeout()
    if backend == "nccl":
        backend = _BOTH_DEVICES
        _keep_calling_it_nccl(dist)
        # torch would give a mixed group gloo's timeout, which is three times as long.
        options["timeout"] = options["timeout"] or getattr(dist.constants, "default_pg_nccl_timeout", None)
        if "device_id" in inspect.signature(dist.init_process_group).parameters:
            options["device_id"] = torch.device("cuda", torch.cuda.current_device())
    hasten_rendezvous()
    dist.init_process_group(backend, **{name: value for name, value in options.items() if value is not None})
    if "gloo" in backend:
        wait_for_all_to_join(dist)


def _keep_calling_it_nccl(dist: Any) -> None:
    """Much code takes the GPU if ``get_backend() == "nccl"``, and would else train on the CPU in silence."""
    get_backend = dist.get_backend

    @functools.wraps(get_backend)
    def plain_name(group: object = None) -> Any:
        name = get_backend(group)
        return "nccl" if name == _BOTH_DEVICES else name

    dist.get_backend = plain_name


def join_anew(recovery: str) -> None:
    dist: Any = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return
    abort_groups(dist.distributed_c10d, recovery)
    _first_store[:] = _first_store or [dist.distributed_c10d._get_default_store()]
    store, backend = dist.PrefixStore(recovery, _first_store[0]), dist.get_backend()
    options = {"store": store, "rank": dist.get_rank(), "world_size": dist.get_world_size()}
    dist.destroy_process_group()
    if os.environ["LAUNCHLIB_BACKEND"]:
        join_process_group(**options)
    else:  # The user's code made it.
        dist.init_process_group(backend, **options)


def leave_process_group() -> None:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
