"""Sets what a launch line says of hosts and ranks against the hosts that were given."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import attrs

from launchlib.errors import SpecError
from launchlib.planning.request import Request
from launchlib.spec.hosts import HostSet
from launchlib.spec.ranges import counted
from launchlib.spec.statements import Statement, lasting_assignments

_HOSTS_DECIDE = "the hosts decide"
_HOW_TO_NAME = {
    "hosts": "give them to launchlib, as in Launcher({value!r}) or --hosts",
    "hostfile": "give them to launchlib, as in Launcher(HostSet.from_file({value!r})) or --hostfile",
    "allocation": "launch from inside salloc or sbatch, or name the hosts",
}


class Layout:
    """Hosts that have slots decide. For those that have none, the line's counts do."""

    ABOUT = ("per_host", "total", "nodes", *_HOW_TO_NAME)

    def __init__(self, request: Request, variables: Mapping[str, str], before: Sequence[Statement]) -> None:
        self._hosts = request.hosts
        self._may_change = request.elastic is not None
        self._known, seen = dict(variables), set()
        for word in (word for statement in before for word in lasting_assignments(statement)):
            name, equals, value = word.text.partition("=")
            if equals:  # Of two assignments, as in an if and its else, only the shell knows which holds.
                self._known[name] = f"${name}" if name in seen else self.expanded(value)
                seen.add(name)
        self._said: dict[str, tuple[str, str]] = {}

    def expanded(self, value: str) -> str:
        """``$GPUS`` is known if the text or the job's variables set it, and ``${GPUS:-8}`` in any case."""
        found = re.fullmatch(r'\$\{?(\w+)(?::?-"?(\d+)"?)?\}?', value)
        if not found or found[1].startswith("SLURM_"):  # A host may have its own.
            return value
        return self._known.get(found[1]) or found[2] or value

    def take(self, about: str, label: str, value: str) -> str:
        """Gives what becomes of the option."""
        hosts, value = self._hosts, self.expanded(value)
        if about in _HOW_TO_NAME:
            is_here = about == "hosts" and re.fullmatch(r"(localhost|127\.0\.0\.1)(:\d+)?", value)
            # Or a job for a cluster would run on its login node.
            if hosts == HostSet.local() and not is_here:
                remedy = _HOW_TO_NAME[about].format(value=value)
                raise SpecError(f"the line's {label} asks for other hosts than this one; {remedy}")
            if about == "hosts" and "$" not in value and "[" not in value:
                self._said.setdefault("nodes", (label, str(len({n.split(":")[0] for n in value.split(",")}))))
                if len(slots := set(re.findall(r":(\d+)", value))) == 1:
                    self._said.setdefault("slots", (label, slots.pop()))
            return _HOSTS_DECIDE
        if re.fullmatch(r"0+|-\d+|", value):
            raise SpecError(f"the line's {label} must be a count of 1 or more")
        if not re.fullmatch(r"\d{1,7}([:-]\d{1,7})?" if about == "nodes" else r"\d{1,7}", value):
            return (
                _HOSTS_DECIDE if hosts[0].slots or about == "nodes" else "one rank for each GPU, or else one"
            )
        self._said[about] = (label, value)
        return _HOSTS_DECIDE if hosts[0].slots or about == "nodes" else "kept, since the hosts have no slots"

    def settle(self) -> tuple[HostSet, list[str]]:
        """The hosts with their slots, and where the line wanted others."""
        hosts, said = self._hosts, self._said
        per_host = said.get("per_host") or (None if "total" in said else said.get("slots"))
        if per_host:
            filled = (attrs.evolve(host, slots=host.slots or int(per_host[1])) for host in hosts)
            hosts = hosts._holding(filled)
        elif "total" in said and not any(host.slots for host in hosts):
            total = int(said["total"][1])
            hosts = hosts.spread(total) if total >= len(hosts) else hosts.with_slots(1)
        slots = [host.slots for host in hosts if host.slots]
        wrong = [per_host[0]] if per_host and set(slots) != {int(per_host[1])} else []
        if not self._may_change:
            if "total" in said and sum(slots) != int(said["total"][1]):
                wrong.append(said["total"][0])
            ends = [int(end) for end in re.findall(r"\d+", said["nodes"][1])] if "nodes" in said else []
            if ends and not ends[0] <= len(hosts) <= ends[-1]:
                wrong.append(said["nodes"][0])
        ranks = f"{counted(sum(slots), 'rank')} " if len(slots) == len(hosts) else ""
        outcome = f"the hosts decide: the job runs {ranks}on {counted(len(hosts), 'host')}"
        return hosts, [f"the line has {' and '.join(dict.fromkeys(wrong))}, but {outcome}"] if wrong else []
