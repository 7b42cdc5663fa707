"""UCC, for torch's process group and for Open MPI's collectives."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping, Sequence

import attrs

from launchlib.backends.base import Backend
from launchlib.errors import SpecError
from launchlib.spec.facts import HostFacts
from launchlib.spec.state import restorable

_SONAME = "libucc.so.1"


def _to_path(given: str | os.PathLike[str] | None) -> str | None:
    return os.fspath(given) if isinstance(given, os.PathLike) else given


@restorable
@attrs.frozen(kw_only=True)
class Ucc(Backend):
    """The UCC collectives library, which then works on CPUs even where torch was built without it.

    Args:
        library: The path of libucc on the hosts, or its folder. None leaves the search to the loader.
        tls: UCX's transports, such as ``"tcp,self"``. None allows all.
        device: An interface or an RDMA port, such as ``"mlx5_0:1"``. None lets launchlib choose.
        health_check: Whether each new group first runs an all_reduce and checks the sum.
        shared_comm: Whether all groups share one UCC context, which needs fewer connections.
    """

    name = "ucc"

    library: str | None = attrs.field(default=None, converter=_to_path)
    tls: str | None = None
    device: str | None = None
    health_check: bool = False
    shared_comm: bool = True

    def __attrs_post_init__(self) -> None:
        for field, example in (("library", "/opt/conda/lib"), ("tls", "tcp,self"), ("device", "eth1")):
            if not isinstance(value := getattr(self, field), str | None):
                raise SpecError(f"Ucc.{field} must be text such as {example!r}, not {value!r}")
        for field in ("health_check", "shared_comm"):
            if not isinstance(value := getattr(self, field), bool):
                raise SpecError(f"Ucc.{field} must be True or False, not {value!r}")

    @property
    def libraries(self) -> Sequence[str]:
        given = self.library or ""
        return (given if ".so" in posixpath.basename(given) else posixpath.join(given, _SONAME),)

    @property
    def setup(self) -> str:
        return "from _launchlib.rank.ucc import register; register()"

    def problem(self, host: HostFacts, ranks: int) -> str | None:
        if _has_open_mpi(host) and self.library is None:
            return None  # An MPI program needs no torch, and Open MPI finds its own libucc.
        if self.libraries[0] not in host.libraries:
            return (
                f"{self.libraries[0]} cannot be loaded. Install it (conda install -c conda-forge ucc), "
                "and give its folder as Ucc(library=...) or in LD_LIBRARY_PATH"
            )
        return None if _has_open_mpi(host) else super().problem(host, ranks)

    def variables(self, host: HostFacts, world_hosts: int) -> Mapping[str, str]:
        chosen = {"UCX_TLS": self.tls, "UCX_NET_DEVICES": self.device}
        return {
            "LAUNCHLIB_UCC_LIBRARY": self.libraries[0],
            "TORCH_UCC_ENABLE_HEALTH_CHECK": str(int(self.health_check)),
            "TORCH_UCC_SHARED_COMM": str(int(self.shared_comm)),
            **{name: value for name, value in chosen.items() if value},
        }

    def mpirun_options(self, host: HostFacts) -> Sequence[str]:
        if not _has_open_mpi(host):
            return ()
        # Without the priority Open MPI passes over UCC in silence. A build without UCC ignores both.
        return ("--mca", "coll_ucc_enable", "1", "--mca", "coll_ucc_priority", "100")


def _has_open_mpi(host: HostFacts) -> bool:
    """A host is asked about MPI only for a job under mpirun."""
    return host.mpi is not None and host.mpi.flavor == "openmpi"
