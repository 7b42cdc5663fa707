"""An ordered set of hosts."""

from __future__ import annotations

import heapq
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import overload

import attrs

from launchlib.display import markup
from launchlib.errors import HostError, SpecError
from launchlib.spec.detect import detect
from launchlib.spec.host import Host, Share
from launchlib.spec.hostfiles import format_hosts, parse_hosts, read_hosts
from launchlib.spec.ranges import counted, fold_names
from launchlib.spec.schedulers.slurm import to_srun_options
from launchlib.spec.slurm import Slurm
from launchlib.spec.state import restorable

__all__ = ["Host", "HostSet", "HostsLike", "Share"]

_MOST_SPREAD = 1_000_000

HostsLike = str | Host | Iterable[str | Host]

_PATH = re.compile(r"[\w.~-]*(/[\w.-]+)+")


def _to_hosts(given: HostsLike) -> tuple[Host, ...]:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and _PATH.fullmatch(given)):
        raise SpecError(f"{os.fspath(given)!r} is a path; read it with HostSet.from_file, or --hostfile")
    if isinstance(given, set | frozenset):
        raise SpecError("the order of hosts assigns ranks, and a set has none; pass a list")
    if isinstance(given, Mapping | bytes) or not isinstance(given, Host | Iterable):
        raise SpecError(f"hosts must be text such as 'a:2,b:2' or a list, not {type(given).__name__}")
    return parse_hosts([given] if isinstance(given, str | Host) else given)


@restorable
@attrs.frozen(repr=False)
class HostSet(Sequence[Host]):
    """An ordered list of hosts, of which the first holds rank 0. It takes slices, ``+`` and ``-``.

    Make one with ``parse``, ``from_file``, ``local`` or ``detect``.

    Args:
        hosts: Text such as ``"gpu[01-04]:8"``, a ``Host``, or a list of those. A repeat adds its slots.
        share: A ``Share``, if every host runs this same program and starts only its own ranks.
        srun: Whether the hosts belong to a Slurm allocation, and are reached through srun.
        slurm_job: That allocation's id. None means the one that this process is in.
        srun_options: Options to add to each node's srun.
        slurm: The ``Slurm`` request that the hosts come from. Until it is granted, their names are made up.

    Example:
        >>> print(HostSet.parse("gpu[01-04]:8") - "gpu02" + "spare:2")
        gpu[01,03-04]:8,spare:2
    """

    hosts: tuple[Host, ...] = attrs.field(converter=_to_hosts)
    share: Share | None = attrs.field(default=None, kw_only=True)
    srun: bool = attrs.field(default=False, kw_only=True)
    # Not compared: what detect() finds equals the same nodes written out.
    slurm_job: str | None = attrs.field(
        default=None, kw_only=True, eq=False, converter=attrs.converters.optional(str)
    )
    srun_options: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=to_srun_options)
    slurm: Slurm | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not self.hosts:
            raise SpecError("there are no hosts; name at least one, or use HostSet.local()")
        if not isinstance(self.srun, bool):
            raise SpecError(f"srun must be True or False, not {self.srun!r}")
        if self.slurm_job is not None and not re.fullmatch("[0-9]{1,18}", self.slurm_job):
            raise SpecError(f"a Slurm job's id is a number, as in SLURM_JOB_ID, not {self.slurm_job!r}")
        if self.slurm_job and not self.srun:
            raise SpecError("slurm_job has no use without srun=True")
        if self.slurm is not None and not (isinstance(self.slurm, Slurm) and self.srun):
            raise SpecError("for nodes from Slurm's queue, pass Slurm(...) in place of the hosts")
        if self.share is None:
            return
        if not isinstance(self.share, Share):
            raise SpecError(f"share must be a Share(node_rank, master_port), not {self.share!r}")
        if self.share.node_rank >= len(self):
            raise SpecError(f"node_rank is {self.share.node_rank}, but there are {len(self)} hosts")
        if self.srun:
            raise SpecError("with share each host starts its own ranks, so srun has no use; drop one of them")

    @classmethod
    def local(cls, slots: int | None = None) -> HostSet:
        """Return this machine, with ``slots`` ranks. None means one for each visible GPU, or else 1."""
        return cls(Host("localhost", slots))

    @classmethod
    def parse(cls, hosts: HostsLike | Slurm) -> HostSet:
        """Read ``hosts``: text such as ``"gpu[01-04]:8,me@other:2"``, or a list of such texts and hosts.

        The number after a colon is the ranks on that host, never a port. Raises SpecError for bad text.
        """
        if isinstance(hosts, Slurm):
            stand_ins = [Host(name, hosts.slots) for name in hosts._stand_ins]
            return cls(stand_ins, srun=True, srun_options=hosts.srun_options, slurm=hosts)
        return hosts if isinstance(hosts, HostSet) else cls(hosts)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], format: str | None = None) -> HostSet:
        """Read the host file at ``path``, as written for Open MPI, MPICH, DeepSpeed, Horovod, PBS or DGL.

        ``format`` is needed only where a line could mean two things, as ``host 8`` can: ``"slots"``,
        ``"dgl"``, ``"mpich"``, ``"pbs"``, ``"deepspeed"``, ``"horovod"`` or ``"openmpi"``. Raises SpecError,
        with the line, for a bad file.
        """
        return cls(read_hosts(path, format))

    @classmethod
    def detect(cls, environ: Mapping[str, str] | None = None) -> HostSet:
        """Return the hosts that Slurm, PBS, Kubeflow or the like has allotted; outside any, this machine.

        ``environ`` stands in for ``os.environ``. Raises SpecError for an allocation that it cannot read.
        """
        return cls(**detect(os.environ if environ is None else environ)._asdict())

    @property
    def names(self) -> tuple[str, ...]:
        """The hosts' names, in order."""
        return tuple(host.name for host in self.hosts)

    def with_slots(self, slots: int | None) -> HostSet:
        """Return these hosts with ``slots`` ranks on each. None means one for each visible GPU, or else 1."""
        return self._holding(attrs.evolve(host, slots=slots) for host in self.hosts)

    def with_srun_options(self, options: str | Iterable[str]) -> HostSet:
        """Return these hosts with ``options`` for each node's srun. Outside Slurm they have no effect."""
        return attrs.evolve(self, srun_options=options)

    def spread(self, ranks: int) -> HostSet:
        """Return hosts with ``ranks`` ranks in all, dealt out in turn. Those that get none are left out.

        No host gets more than its slots until all are full.
        """
        if isinstance(ranks, bool) or not isinstance(ranks, int) or not 0 < ranks <= _MOST_SPREAD:
            raise SpecError(f"ranks must be a whole number from 1 to {_MOST_SPREAD:,}, not {ranks!r}")
        turns = [(False, 0, index) for index in range(len(self))]  # Is it full, its ranks, its place.
        for _ in range(ranks):
            _, count, index = turns[0]
            heapq.heapreplace(turns, (count + 1 >= (self[index].slots or ranks), count + 1, index))
        counts = sorted((index, count) for _, count, index in turns if count)
        return self._holding(attrs.evolve(self[index], slots=count) for index, count in counts)

    @property
    def _awaits_slurm(self) -> bool:
        return self.slurm is not None and self.slurm_job is None

    def _allotted(self, job: str, nodes: Sequence[str]) -> HostSet:
        """With the ``nodes`` of a Slurm job in the places of their stand-ins."""
        slurm, hosts = self.slurm, self.hosts
        assert slurm
        if len(nodes) < slurm.nodes:
            why = f"Slurm job {job} has only {counted(len(nodes), 'node')}, {fold_names(nodes)}"
            raise HostError(dict.fromkeys(slurm._stand_ins[len(nodes) :], why))
        if slurm.job_id and self.names == ("slurm-1",) and slurm.nodes == 1:
            hosts = tuple(attrs.evolve(hosts[0], name=name) for name in nodes)
        else:
            names = dict(zip(slurm._stand_ins, nodes, strict=False))
            hosts = tuple(attrs.evolve(host, name=names.get(host.name, host.name)) for host in hosts)
        return attrs.evolve(self, hosts=hosts, slurm_job=job)

    def _holding(self, hosts: Iterable[Host]) -> HostSet:
        """Other hosts, reached in the same way. A share follows its host to its new place."""
        result = attrs.evolve(self, hosts=hosts, share=None)
        if self.share is None:
            return result
        own = self.hosts[self.share.node_rank].name
        if own not in result.names:
            raise SpecError(
                f"this process starts the ranks of {own}, which {result} leaves out; "
                "check hosts.share.node_rank, and launch only on the hosts that take part"
            )
        return attrs.evolve(result, share=Share(result.names.index(own), self.share.master_port))

    def __len__(self) -> int:
        return len(self.hosts)

    def __iter__(self) -> Iterator[Host]:
        return iter(self.hosts)

    def __contains__(self, host: object) -> bool:
        return host in (self.names if isinstance(host, str) else self.hosts)

    @overload
    def __getitem__(self, index: int) -> Host: ...
    @overload
    def __getitem__(self, index: slice) -> HostSet: ...
    def __getitem__(self, index: int | slice) -> Host | HostSet:
        return self._holding(self.hosts[index]) if isinstance(index, slice) else self.hosts[index]

    def __add__(self, other: HostsLike) -> HostSet:
        """These hosts, then the others, all reached as these are. A host in both gets the slots of both."""
        return self._holding(self.hosts + _to_hosts(other))

    def __sub__(self, other: HostsLike) -> HostSet:
        """These hosts without those of the same name."""
        unwanted = {host.name for host in _to_hosts(other)}
        return self._holding(host for host in self.hosts if host.name not in unwanted)

    def __str__(self) -> str:
        return format_hosts(self.hosts)

    def __repr__(self) -> str:
        hosts = list(self.hosts) if any(host.env for host in self.hosts) else str(self)
        reach = f", share={self.share!r}" if self.share else ", srun=True" if self.srun else ""
        reach += f", slurm_job={self.slurm_job!r}" if self.slurm_job else ""
        reach += f", srun_options={self.srun_options!r}" if self.srun_options else ""
        reach += f", slurm={self.slurm!r}" if self.slurm else ""
        return f"HostSet({hosts!r}{reach})"

    def _repr_html_(self) -> str:
        """Neighbours that differ only in name share a row. The values of variables may be secrets."""
        rows = []
        for fields, alike in itertools.groupby(self.hosts, _shown_fields):
            rows.append([fold_names([host.name for host in alike]), *fields])
        head = ["host", "slots", "user", "port", "address", "interface", "variables"]
        used = [index for index in range(len(head)) if any(row[index] for row in rows)]
        table = markup.table([head[i] for i in used], [[row[i] or "" for i in used] for row in rows])
        slots = [host.slots or 0 for host in self.hosts]
        title = counted(len(self), "host") + (f", {counted(sum(slots), 'slot')}" if all(slots) else "")
        reach = f"this is node {self.share.node_rank}" if self.share else "through srun" if self.srun else ""
        return markup.panel(title, table, aside=reach)


def _shown_fields(host: Host) -> tuple[object, ...]:
    return host.slots or "auto", host.user, host.port, host.address, host.interface, ", ".join(host.env)
