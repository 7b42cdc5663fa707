"""What ``Launcher.check`` found."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from launchlib.display import markup
from launchlib.spec.facts import Mpi
from launchlib.spec.ranges import fold_names
from launchlib.spec.state import restorable

_COLUMNS = ("login", "python", "torch", "backend", "mpi", "gpus", "folder", "/dev/shm", "clock", "network")
_WIDEST_FOLDER = 30


@restorable
@attrs.frozen
class Finding:
    """One thing that ``Launcher.check`` found on a host.

    Attributes:
        topic: A column of the report's table, ``"setup"`` or ``"all_reduce"``.
        text: What is wrong, and what to do.
        is_error: Whether a launch would fail on it. If not, it is a warning.
    """

    topic: str
    text: str
    is_error: bool = False


@restorable
@attrs.frozen(kw_only=True)
class HostReport:
    """What ``Launcher.check`` found on the host ``name``. What that lacks, or could not tell, is None.

    Attributes:
        findings: Its errors and warnings, each a ``Finding``.
        logged_in: Whether launchlib could log in and start there.
        python, python_version, torch_version, mpi, cwd, backend: What a job would use.
        gpus: The number of visible GPUs.
        shared_memory: The free bytes in /dev/shm.
        clock_skew: The seconds by which its clock is ahead of this machine's.
        address, interface: Where the other hosts reach it.
        rdma_ports: Those that are active.
        transport: The network that NCCL took in the all_reduce, such as ``"IB"``.
    """

    name: str
    logged_in: bool = False
    python: str | None = None
    python_version: str | None = None
    torch_version: str | None = None
    backend: str | None = None
    mpi: Mpi | None = None
    gpus: int | None = None
    cwd: str | None = None
    shared_memory: int | None = None
    clock_skew: float | None = None
    address: str | None = None
    interface: str | None = None
    findings: tuple[Finding, ...] = ()
    rdma_ports: tuple[str, ...] = ()
    transport: str | None = None

    @property
    def ok(self) -> bool:
        """Whether the host has no error. Warnings do not count."""
        return not any(finding.is_error for finding in self.findings)

    def _with_finding(self, finding: Finding) -> HostReport:
        return attrs.evolve(self, findings=(*self.findings, finding))


@restorable
@attrs.frozen(repr=False)
class Report:
    """What ``Launcher.check`` found. Print it for a table; ``report["gpu01"]`` is one host's part.

    Attributes:
        hosts: A ``HostReport`` for each host.
        all_reduce: Text that says how that test went, or why it did not run.
        all_reduce_failed: Whether it ran and failed.
    """

    hosts: tuple[HostReport, ...]
    all_reduce: str
    all_reduce_failed: bool = False

    @property
    def ok(self) -> bool:
        """Whether a job can run on all the hosts. Warnings do not count."""
        return not self.all_reduce_failed and all(host.ok for host in self.hosts)

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, name: str) -> HostReport:
        return {host.name: host for host in self.hosts}[name]

    def __iter__(self) -> Iterator[HostReport]:
        return iter(self.hosts)

    def to_dict(self) -> dict[str, object]:
        """Return the report as plain data, fit for JSON."""
        hosts = [{"ok": host.ok, **attrs.asdict(host)} for host in self.hosts]
        return {"ok": self.ok, **attrs.asdict(self, recurse=False), "hosts": hosts}

    def __str__(self) -> str:
        table = markup.columns([("hosts", "status", *_COLUMNS), *self._rows()])
        return "\n\n".join([self._summary(), table, "\n".join(self._remarks())])

    def __repr__(self) -> str:
        return str(self)  # A report is made to be read, also at a prompt.

    def _repr_html_(self) -> str:
        table = markup.table(("hosts", "status", *_COLUMNS), self._rows())
        tone = "bad" if not self.ok else "plain" if any(host.findings for host in self.hosts) else "good"
        return markup.panel(self._summary(), table, markup.pre("\n".join(self._remarks())), tone=tone)

    def _summary(self) -> str:
        if bad := [host.name for host in self.hosts if not host.ok]:
            return f"Not ready: {fold_names(bad)}"
        if not self.ok:
            return "Not ready: the all_reduce failed"
        warned = ", with warnings" if any(host.findings for host in self.hosts) else ""
        return f"Ready{warned}: {fold_names(host.name for host in self.hosts)}"

    def _rows(self) -> list[tuple[str, ...]]:
        """Equal hosts share a row, and the worst come first, so that the odd one of a hundred is seen."""
        alike: dict[tuple[str, ...], list[str]] = {}
        for host in sorted(self.hosts, key=lambda host: (host.ok, not host.findings)):
            alike.setdefault(_cells(host), []).append(host.name)
        return [(fold_names(names), *cells) for cells, names in alike.items()]

    def _remarks(self) -> list[str]:
        alike: dict[Finding, list[str]] = {}
        for host in self.hosts:
            for finding in host.findings:
                alike.setdefault(finding, []).append(host.name)
        lines = [
            f"{_mark(finding)} {fold_names(names)}: {finding.text}"
            for finding, names in sorted(alike.items(), key=lambda item: not item[0].is_error)
        ]
        return [line.replace("\n", "\n    ") for line in (*lines, f"all_reduce: {self.all_reduce}")]


def describe_bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{int(count < 10 * size)}f} {unit}"
    return f"{count} B"


def describe_mpi(mpi: Mpi | None) -> str | None:
    return f"{'intel' if mpi.is_intel else mpi.flavor} {mpi.version}" if mpi else None


def _mark(finding: Finding) -> str:
    return "!" if finding.is_error else "*"


def _cells(host: HostReport) -> tuple[str, ...]:
    values = (
        "ok" if host.logged_in else "failed",
        host.python_version,
        host.torch_version,
        host.backend,
        describe_mpi(host.mpi),
        host.gpus,
        f"...{host.cwd[-_WIDEST_FOLDER:]}" if host.cwd and len(host.cwd) > _WIDEST_FOLDER + 3 else host.cwd,
        None if host.shared_memory is None else describe_bytes(host.shared_memory),
        None if host.clock_skew is None else f"{round(host.clock_skew):+d} s",
        host.interface or host.address,
    )
    marks = {f.topic: f" {_mark(f)}" for f in sorted(host.findings, key=lambda finding: finding.is_error)}
    status = "FAILED" if not host.ok else "warning" if host.findings else "ok"
    pairs = zip(_COLUMNS, values, strict=True)
    return (status, *(f"{'-' if value is None else value}{marks.get(topic, '')}" for topic, value in pairs))
