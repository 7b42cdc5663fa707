"""A torch process group over libucc, for CPU tensors on a torch that was built without UCC."""

from __future__ import annotations

__all__ = ["register"]


def register() -> None:
    """Make `init_process_group("ucc")` work. Does nothing where torch has its own ProcessGroupUCC.

    libucc is loaded only when the first group is created, so the process may still fork after this call.
    """
    import torch.distributed as dist

    if dist.is_ucc_available():
        return
    from .group import UccGroup

    dist.Backend.register_backend("ucc", UccGroup, devices=["cpu"])
