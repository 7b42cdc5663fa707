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
        """This process's rank in the group."""
        return int(self.comm.rank)

    @property
    def size(self) -> int:
        """The number of ranks in the group."""
        return int(self.comm.size)


class _Sizes(tuple[int, ...]):
    """Tells ``parametrize_mpi_groups`` from a suite's own parameters for a fixture of the same name."""


@pytest.fixture
def mpi_group(request: pytest.FixtureRequest) -> MpiGroup:
    """A fixture for the first ranks of the MPI world, as many as ``parametrize_mpi_groups`` says.

    pytest passes ``request``. Ranks outside the group skip the test.
    """
    everyone = world()
    size = getattr(request, "param", everyone.size)
    if size > everyone.size:
        pytest.skip(f"needs {size} ranks, and mpirun started {everyone.size}")
    if everyone.rank >= size:
        pytest.skip(f"outside the group of {size}")
    return MpiGroup(first_ranks(size))


def parametrize_mpi_groups(*sizes: int) -> pytest.MarkDecorator:
    """Decorate a test that takes ``mpi_group``, to run it once for each of ``sizes``, which count ranks."""
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise SpecError(f"parametrize_mpi_groups takes sizes of 1 or more, as in (2, 4, 8); got {sizes!r}")
    ids = [f"ranks{size}" for size in sizes]
    return pytest.mark.parametrize("mpi_group", _Sizes(sizes), indirect=True, ids=ids)


def is_under_mpirun() -> bool:
    return "OMPI_COMM_WORLD_SIZE" in os.environ or "PMI_SIZE" in os.environ or "PMIX_RANK" in os.environ


def gets_our_fixture(item: pytest.Item, name: str) -> bool:
    """False where the suite has its own of that name, unless that one builds on launchlib's."""
    info = getattr(item, "_fixtureinfo", None)  # pytest has no public way to ask before the set-up.
    for definition in reversed(info.name2fixturedefs.get(name, ()) if info else ()):
        if getattr(definition.func, "__module__", "").startswith("launchlib.testing."):
            return True
        if name not in definition.argnames:
            break
    return False


def uses_group(item: pytest.Item) -> bool:
    arguments = (argument for mark in item.iter_markers("parametrize") for argument in mark.args)
    return gets_our_fixture(item, "mpi_group") or any(isinstance(given, _Sizes) for given in arguments)


def wanted_size(item: pytest.Item) -> int | None:
    if not (uses_group(item) and hasattr(item, "callspec")):
        return None
    size: int | None = item.callspec.params.get("mpi_group")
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
