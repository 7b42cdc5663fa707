"""Communicators that hold the first N ranks of an MPI world."""

from __future__ import annotations

import os
from typing import Any

import attrs
import pytest

from launchlib import SpecError

_communicators: dict[int, Any] = {}


@attrs.frozen
class MpiGroup:
    """What the ``mpi_group`` fixture gives. ``comm`` is an mpi4py communicator."""

    comm: Any

    @property
    def rank(self) -> int:
        return int(self.comm.rank)

    @property
    def size(self) -> int:
        return int(self.comm.size)


def parametrize_mpi_groups(*sizes: int) -> pytest.MarkDecorator:
    """Run a test that takes ``mpi_group`` once for each group size."""
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise SpecError(f"parametrize_mpi_groups takes sizes of 1 or more, as in (2, 4, 8); got {sizes!r}")
    return pytest.mark.parametrize("mpi_group", sizes, indirect=True, ids=[f"ranks{size}" for size in sizes])


def is_under_mpirun() -> bool:
    return "OMPI_COMM_WORLD_SIZE" in os.environ or "PMI_SIZE" in os.environ or "PMIX_RANK" in os.environ


def uses_group(item: pytest.Item) -> bool:
    return "mpi_group" in getattr(item, "fixturenames", ())


def wanted_size(item: pytest.Item) -> int | None:
    size: int | None = item.callspec.params.get("mpi_group") if hasattr(item, "callspec") else None
    return size


def world() -> Any:
    return pytest.importorskip("mpi4py.MPI", reason="needs mpi4py").COMM_WORLD


def first_ranks(size: int) -> Any:
    """Only the group's own ranks may ask, and all of them must."""
    if size not in _communicators:
        everyone = world().Get_group()
        members = everyone.Incl(range(size))
        _communicators[size] = world().Create_group(members)
        members.Free()
        everyone.Free()
    return _communicators[size]


def free_all() -> None:
    while _communicators:
        _communicators.popitem()[1].Free()
