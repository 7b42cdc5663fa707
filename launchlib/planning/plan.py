"""What will run, host by host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from launchlib.display import markup
from launchlib.errors import SpecError
from launchlib.planning import script
from launchlib.planning.process import Process
from launchlib.spec.ranges import counted, fold_names, fold_numbers
from launchlib.spec.state import restorable


@restorable
@attrs.frozen(repr=False)
class Plan:
    """What a job starts, host by host. ``print(plan)`` shows shell text that does it without launchlib.

    Attributes:
        processes: A ``Process`` for each role on each host.
        backend: The name of the backend, or None.
        notes: What was assumed without asking the hosts, and what became of a launcher in the command.
        sbatch: The shell text that asks Slurm for the nodes, if the launch would do that.
    """

    processes: tuple[Process, ...]
    backend: str | None
    notes: tuple[str, ...] = ()
    sbatch: str | None = None

    @property
    def world_size(self) -> int:
        """The number of ranks, services aside."""
        return sum(len(process.ranks) for process in self.processes if not process.service)

    @property
    def hosts(self) -> tuple[str, ...]:
        """The hosts' names, in the order of their ranks."""
        return tuple(dict.fromkeys(process.host for process in self.processes))

    def script(self, host: str) -> str:
        """Return the shell text for the one ``host`` of that name. Raises SpecError if the plan lacks it."""
        if host not in self.hosts:
            raise SpecError(f"the plan has no host {host!r}, only {fold_names(self.hosts)}")
        return script.for_host([process for process in self.processes if process.host == host])

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as plain data, fit for JSON."""
        return {
            "backend": self.backend,
            "world_size": self.world_size,
            "notes": [*self.notes],
            "processes": [process._to_dict() for process in self.processes],
            **({"sbatch": self.sbatch} if self.sbatch else {}),
        }

    @classmethod
    def _from_dict(cls, data: Mapping[str, Any]) -> Plan:
        processes = map(Process._from_dict, data["processes"])
        return cls(tuple(processes), data["backend"], tuple(data["notes"]))

    def __str__(self) -> str:
        by_host: dict[str, list[Process]] = {}
        for process in self.processes:
            by_host.setdefault(process.host, []).append(process)
        head = "\n".join(f"# {line}" for line in "\n".join([self._summary(), *self.notes]).split("\n"))
        queueing = [f"# On Slurm's login host:\n{self.sbatch}"] if self.sbatch else []
        return "\n\n".join(
            [head, *queueing, *(f"# On {host}:\n{script.for_host(own)}" for host, own in by_host.items())]
        )

    def __repr__(self) -> str:
        return f"<Plan: {self._summary()}>"

    def _repr_html_(self) -> str:
        rows = [[p.host, p.role, fold_numbers(p.ranks), p.via, p.address, p.cwd] for p in self.processes]
        table = markup.table(["host", "role", "ranks", "via", "address", "folder"], rows)
        return markup.panel(self._summary(), table, markup.details("Shell text", str(self)))

    def _summary(self) -> str:
        ranks = counted(self.world_size, "rank")
        return f"{ranks} on {fold_names(self.hosts)}, backend {self.backend or 'none'}"
