"""What a host says about itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from launchlib.spec.state import restorable


@restorable
@attrs.frozen
class Interface:
    """One address of a network interface. ``speed`` is in Mbit/s, 0 if unknown."""

    name: str
    address: str
    prefix: int
    speed: int = 0
    is_bridge: bool = False


@restorable
@attrs.frozen
class Mpi:
    """An MPI installation. ``flavor`` is ``"openmpi"`` or ``"mpich"``; ``path`` is its mpirun.

    Intel MPI is an MPICH whose version is a year.
    """

    path: str
    flavor: str
    version: str
    library: str | None = None

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])

    @property
    def is_intel(self) -> bool:
        return self.major > 2000


@attrs.frozen
class Card:
    """A GPU that the job would see. ``memory`` and ``used`` are bytes, and 0 unless a check asked."""

    name: str
    capability: tuple[int, ...] = attrs.field(default=(), converter=tuple)
    memory: int = 0
    used: int = 0


@attrs.frozen(kw_only=True)
class Driver:
    """What the GPU driver answered. ``cuda`` is the newest CUDA that it runs.

    ``failure`` has its words if it is broken, and ``refusal`` if it works and gives the job no card.
    ``selection`` shows the variables that choose cards, and ``is_unwanted`` says that they ask for none.
    Where it gave no card, ``on_bus`` has the makers of those that are plugged in.
    """

    cards: tuple[Card, ...] = ()
    cuda: tuple[int, ...] = attrs.field(default=(), converter=tuple)
    failure: str = ""
    refusal: str = ""
    selection: str = ""
    is_unwanted: bool = False
    on_bus: tuple[str, ...] = attrs.field(default=(), converter=tuple)


@attrs.frozen
class RdmaPort:
    """``name`` is as in NCCL_IB_HCA, such as ``mlx5_0:1``. The rest is in the words of sysfs."""

    name: str
    state: str
    link_layer: str

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"


@restorable
@attrs.frozen(kw_only=True)
class HostFacts:
    """One host as a job would find it, for a ``Backend`` to look at. A plan has the defaults.

    Attributes:
        python, python_version, cwd: The job's interpreter and folder there.
        has_plain_python: Whether that interpreter's folder has a program called ``python``.
        torch_version, torch_cuda: Its torch, or None, and the version of CUDA for which that was built.
        torch_has_gpu, torch_has_xpu: Whether it was built for CUDA or ROCm; for Intel's GPUs.
        gpus, driver: The number of visible GPUs, and all that their driver answered.
        has_rdma, rdma_ports: Whether it has an RDMA device, and the ports, which only a check asks for.
        shared_memory: The free bytes in /dev/shm.
        memlock: The bytes that a rank may lock, or None for no limit. Only a check asks for it.
        mpi: Under mpirun, its ``flavor``, ``version`` and ``path``.
        ssh_address, interfaces: The address at which SSH reached it, and its network interfaces.
        variables: The names in the job's environment and in NCCL's own files, without their values.
        modules, programs, libraries, files: Those that were asked about and found.
        is_fleeting: Whether ``cwd`` ends with the job's container.
        uv_variables: Those that put a process into the environment that uv has built for the job.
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
    torch_cuda: tuple[int, ...] = ()
    torch_has_xpu: bool = False
    driver: Driver = attrs.Factory(Driver)
    rdma_ports: tuple[RdmaPort, ...] = ()
    memlock: int | None = None
    is_fleeting: bool = False
    uv_variables: tuple[tuple[str, str], ...] = ()

    @classmethod
    def _from_report(cls, report: Mapping[str, Any]) -> HostFacts:
        fields = dict(report)
        for name in ("variables", "modules", "programs", "libraries", "files"):
            fields[name] = frozenset(fields.get(name, ()))
        fields["interfaces"] = tuple(Interface(**interface) for interface in report["interfaces"])
        fields["mpi"] = report["mpi"] and Mpi(**report["mpi"])
        fields["torch_cuda"] = tuple(report.get("torch_cuda", ()))
        fields["rdma_ports"] = tuple(RdmaPort(**port) for port in report.get("rdma_ports", ()))
        driver = report.get("driver", {})
        fields["driver"] = Driver(**{**driver, "cards": tuple(Card(**c) for c in driver.get("cards", ()))})
        return cls(**fields)
