"""What will run, host by host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import attrs

from launchlib import markup
from launchlib.errors import SpecError
from launchlib.planning import script
from launchlib.spec.mapping import FrozenMap
from launchlib.spec.ranges import counted, fold_names, fold_numbers

if TYPE_CHECKING:
    from launchlib.protocol.shapes import PlannedProcess


@attrs.frozen(kw_only=True)
class Process:
    """One role on one host.

    ``argv`` is what you would type there. With ``via="direct"`` it runs once per rank, and under mpirun
    it is empty on all hosts but the first. ``engine``, ``program`` and ``shell`` are its parts: a launch
    puts a stand-in between them. ``shell`` is the text before the training command, and from it on.
    ``env`` holds no secret's value; ``secrets`` names them. ``rank_env`` is by local rank, or empty.
    """

    host: str
    role: str
    via: str
    ranks: range
    address: str
    argv: tuple[str, ...]
    cwd: str
    env: FrozenMap
    secrets: tuple[str, ...] = ()
    prepend: FrozenMap = attrs.Factory(FrozenMap)
    unset: tuple[str, ...] = ()
    activate: str | None = None
    rank_env: tuple[FrozenMap, ...] = ()
    engine: tuple[str, ...] = ()
    program: tuple[str, ...] = ()
    shell: tuple[str, str] | None = None
    service: bool = False

    def _to_dict(self) -> PlannedProcess:
        """As users see it in ``Plan.to_dict()``, and as its agent gets it."""
        fields = attrs.asdict(self, recurse=False)
        return cast("PlannedProcess", {name: _plain(value) for name, value in fields.items()})

    def variables_of(self, rank: int) -> dict[str, str]:
        """What one rank gets on top of ``env``."""
        local_rank = rank - self.ranks.start
        own = {} if self.service else {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}
        return {**own, **(self.rank_env[local_rank] if self.rank_env else {})}


@attrs.frozen(repr=False)
class Plan:
    """``str(plan)`` is shell text for each host that runs the same job without launchlib.

    ``notes`` say what was assumed in place of asking the hosts.
    """

    processes: tuple[Process, ...]
    backend: str | None
    notes: tuple[str, ...] = ()

    @property
    def world_size(self) -> int:
        """The number of ranks, services aside."""
        return sum(len(process.ranks) for process in self.processes if not process.service)

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(process.host for process in self.processes))

    def script(self, host: str) -> str:
        """The shell text for one host."""
        if host not in self.hosts:
            raise SpecError(f"the plan has no host {host!r}, only {fold_names(self.hosts)}")
        return script.for_host([process for process in self.processes if process.host == host])

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return {
            "backend": self.backend,
            "world_size": self.world_size,
            "notes": [*self.notes],
            "processes": [process._to_dict() for process in self.processes],
        }

    @classmethod
    def _from_dict(cls, data: Mapping[str, Any]) -> Plan:
        processes = []
        for plain in data["processes"]:
            fields: dict[str, Any] = {name: _frozen(value) for name, value in plain.items()}
            fields["ranks"] = range(plain["ranks"][0], plain["ranks"][-1] + 1)
            processes.append(Process(**fields))
        return cls(tuple(processes), data["backend"], tuple(data["notes"]))

    def __str__(self) -> str:
        by_host: dict[str, list[Process]] = {}
        for process in self.processes:
            by_host.setdefault(process.host, []).append(process)
        head = "\n".join(f"# {line}" for line in (self._summary(), *self.notes))
        return "\n\n".join(
            [head, *(f"# On {host}:\n{script.for_host(own)}" for host, own in by_host.items())]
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


def _plain(value: object) -> object:
    if isinstance(value, tuple | range):
        return [_plain(item) for item in value]
    return dict(value) if isinstance(value, FrozenMap) else value


def _frozen(value: object) -> object:
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    return FrozenMap(value) if isinstance(value, dict) else value
