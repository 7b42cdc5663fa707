"""What a host says about itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class Interface:
    """One address of a network interface. ``speed`` is in Mbit/s, 0 if unknown."""

    name: str
    address: str
    prefix: int
    speed: int = 0
    is_bridge: bool = False


@attrs.frozen
class Mpi:
    """An MPI installation. ``flavor`` is ``"openmpi"`` or ``"mpich"``; ``path`` is its mpirun."""

    path: str
    flavor: str
    version: str
    library: str | None = None

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])


@attrs.frozen(kw_only=True)
class HostFacts:
    """One host as a job would find it. The defaults are what a plan assumes before it has asked.

    ``modules``, ``programs``, ``libraries`` and ``files`` hold those that were asked about and found.
    ``variables`` holds the names in the job's environment, without their values.
    """

    python: str
    cwd: str
    python_version: str = ""
    has_plain_python: bool = True
    torch_version: str | None = None
    torch_has_gpu: bool = False
    gpus: int = 0
    has_rdma: bool = False
    shared_memory: int = 0
    mpi: Mpi | None = None
    ssh_address: str | None = None
    interfaces: tuple[Interface, ...] = ()
    variables: frozenset[str] = frozenset()
    modules: frozenset[str] = frozenset()
    programs: frozenset[str] = frozenset()
    libraries: frozenset[str] = frozenset()
    files: frozenset[str] = frozenset()

    @classmethod
    def _from_report(cls, report: Mapping[str, Any]) -> HostFacts:
        fields = dict(report)
        for name in ("variables", "modules", "programs", "libraries", "files"):
            fields[name] = frozenset(fields.get(name, ()))
        fields["interfaces"] = tuple(Interface(**interface) for interface in report["interfaces"])
        fields["mpi"] = report["mpi"] and Mpi(**report["mpi"])
        return cls(**fields)
