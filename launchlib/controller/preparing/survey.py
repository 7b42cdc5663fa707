"""Examines the hosts as a launch would, but keeps each failure as a finding."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import time
from collections.abc import Sequence
from typing import Any

import attrs

from launchlib.controller.agents.link import Link
from launchlib.controller.agents.link_set import LinkSet
from launchlib.controller.preparing.comparison import compare
from launchlib.controller.preparing.member import Member
from launchlib.controller.preparing.preparer import Preparer
from launchlib.controller.preparing.routes import beacons_on
from launchlib.controller.waiting import on_all
from launchlib.errors import HostError
from launchlib.planning import hardware, needs
from launchlib.planning.request import Request
from launchlib.protocol.orders import ReachBeacon, ReadClock
from launchlib.report import Finding, HostReport
from launchlib.spec.facts import HostFacts
from launchlib.spec.hosts import Host
from launchlib.spec.ranges import fold_names

_CLOCK_SAMPLES = 3
_REACH_SECONDS = 5.0
_MOST_PEERS = 32  # That each host tries, so that the work grows linearly in a large cluster.
_FACTS = ("python", "python_version", "torch_version", "mpi", "gpus", "shared_memory")
_REMEDY = "Check its firewall, or name the job's network with Host(address=...) or Host(interface=...)"


class Survey:
    """``timeout`` bounds the examination of each host, after its login."""

    def __init__(self, request: Request, link_set: LinkSet, preparer: Preparer, timeout: float) -> None:
        self._request, self._link_set, self._preparer, self._timeout = request, link_set, preparer, timeout
        self._role = request.lead_role
        share = request.hosts.share
        self._hosts = [request.hosts[share.node_rank]] if share else list(request.hosts)
        self._reports = {host.name: HostReport(name=host.name) for host in self._hosts}
        self._facts: dict[str, HostFacts] = {}

    async def run(self) -> list[HostReport]:
        members = [member for member in await on_all(map(self._visit, self._hosts)) if member]
        self._judge_setup(members)
        with contextlib.suppress(HostError):  # The steps below find a host that has gone.
            for text, names in (await compare(self._request, members)).items():
                for name in names:
                    self._blame(name, "folder", text, is_error=False)
        for host in self._hosts:
            self._judge_hardware(host)
        # The only one left of several would report loopback, which their job would not use.
        if len(members) >= min(len(self._hosts), 2) and not self._request.hosts.share:
            await self._try_network(members)
        return list(self._reports.values())

    async def _visit(self, host: Host) -> Member | None:
        topic = "login"
        try:
            link = await self._link_set.link(host)
            topic = "setup"
            self._note(host.name, logged_in=True)
            if self._request.env.uv:  # A first build takes as long as its downloads.
                await self._preparer.furnish(host)
            return await asyncio.wait_for(self._examine(host, link), self._timeout)
        except HostError as error:
            self._blame(host.name, topic, "\n".join(error.hosts.values()))
        except asyncio.TimeoutError:
            why = (
                f"it was not ready within {self._timeout:g} s. Check activate and the disks, or allow longer"
            )
            self._blame(host.name, topic, why)
        return None

    async def _examine(self, host: Host, link: Link) -> Member:
        self._note(host.name, clock_skew=await _clock_skew(link))
        try:
            member = await self._preparer.examine(host)
        except HostError:
            await self._describe(host, link, None)  # So that one check shows all there is to mend.
            raise
        await self._describe(host, link, member.facts[self._role.name])
        return member

    async def _describe(self, host: Host, link: Link, known: HostFacts | None) -> None:
        """A launch asks about torch and MPI only if it needs them, and about the hardware in less detail."""
        facts, cwd = known, known.cwd if known else None
        question = self._preparer.question(self._role, host, link, cwd)
        question.cwd, question.modules, question.thorough = [], ["torch"], True
        for mpirun in (question.mpirun or "mpirun", None):
            question.mpirun = mpirun
            with contextlib.suppress(HostError):  # An MPI that we do not know harms no job that leaves it be.
                facts = HostFacts._from_report(await link.ask(question))
                break
        if facts:
            self._note(host.name, cwd=cwd, **{name: getattr(facts, name) for name in _FACTS})
            self._note(host.name, rdma_ports=hardware.active_ports(facts))
            self._facts[host.name] = facts

    def _judge_setup(self, members: Sequence[Member]) -> None:
        """A host with a broken driver has no say in the backend, or the rest would try only gloo."""
        role, problems = self._role, self._preparer.problems(members)
        rest = [m for m in members if not (m.host.name in problems and m.facts[role.name].driver.failure)]
        if 0 < len(rest) < len(members):
            problems = {**self._preparer.problems(rest), **problems}
        backend = needs.choose_backend(self._request, role, [m.facts[role.name] for m in rest or members])
        for member in members:
            self._note(member.host.name, backend=backend.name if backend else None)
        for name, why in problems.items():
            self._blame(name, "setup", why)

    def _judge_hardware(self, host: Host) -> None:
        if facts := self._facts.get(host.name):
            said = {finding.text for finding in self._reports[host.name].findings}
            ranks = needs.rank_count(self._role, host, facts)
            for finding in hardware.findings(self._request, ranks, facts, self._facts.values()):
                if finding.text not in said:
                    self._blame(host.name, finding.topic, finding.text, is_error=False)

    async def _try_network(self, members: Sequence[Member]) -> None:
        blamed = await self._route(members)
        # When no host reaches the first, and they reach each other, the fault is the first's.
        first = members[0].host.name
        if len(blamed) == len(members) - 1 > 1 and first not in blamed:
            if not await self._route(members[1:]):
                blamed = {first: f"no other host reaches it. {_REMEDY}"}
        elif blamed and len(rest := [member for member in members if member.host.name not in blamed]) > 1:
            blamed.update(await self._route(rest))
        routed = [m for m in members if m.host.name not in blamed and self._reports[m.host.name].address]
        if len(routed) > 1:
            try:
                blamed.update(_fewest_to_blame(await self._broken_pairs(routed)))
            except HostError as error:
                blamed.update(error.hosts)
        for name, why in blamed.items():
            self._blame(name, "network", why, is_error=self._request.needs_network)

    async def _route(self, members: Sequence[Member]) -> dict[str, str]:
        """Note how these hosts reach each other, or return why some cannot."""
        try:
            routes = await self._preparer.find_routes(members)
        except HostError as error:
            return dict(error.hosts)
        for member, route in zip(members, routes, strict=True):
            interface = route.interface.name if route.interface else None
            self._note(member.host.name, address=route.address, interface=interface)
        return {}

    async def _broken_pairs(self, members: Sequence[Member]) -> list[tuple[str, str]]:
        """Who cannot reach whom at the chosen addresses. A launch tries only a few of the pairs."""

        async def reaches(origin: int, target: int) -> bool:
            addresses, (port, token) = [self._reports[names[target]].address or ""], beacons[target]
            order = ReachBeacon(
                addresses=addresses, port=port, token=token, timeout=_REACH_SECONDS, patience=0
            )
            return bool(await members[origin].link.ask(order))

        count, names = len(members), [member.host.name for member in members]
        steps = range(1, min(count, _MOST_PEERS + 1))
        pairs = [(origin, (origin + step) % count) for origin in range(count) for step in steps]
        async with beacons_on([member.link for member in members]) as beacons:
            outcomes = await on_all(reaches(*pair) for pair in pairs)
        return [(names[a], names[b]) for (a, b), works in zip(pairs, outcomes, strict=True) if not works]

    def _note(self, name: str, **fields: Any) -> None:
        self._reports[name] = attrs.evolve(self._reports[name], **fields)

    def _blame(self, name: str, topic: str, why: str, is_error: bool = True) -> None:
        finding = Finding(topic, self._request.mask(why), is_error)
        self._reports[name] = self._reports[name]._with_finding(finding)


def _fewest_to_blame(broken: list[tuple[str, str]]) -> dict[str, str]:
    """One bad host breaks a pair with each good one, so the host in the most broken pairs goes first."""
    blamed = {}
    while broken:
        name = collections.Counter(name for pair in broken for name in reversed(pair)).most_common(1)[0][0]
        targets = fold_names(target for origin, target in broken if origin == name)
        origins = fold_names(origin for origin, target in broken if target == name)
        faults = [targets and f"it cannot reach {targets}", origins and f"{origins} cannot reach it"]
        blamed[name] = f"{', and '.join(filter(None, faults))}. {_REMEDY}"
        broken = [pair for pair in broken if name not in pair]
    return blamed


async def _clock_skew(link: Link) -> float:
    """The quickest round trip leaves the least doubt about when the host read its clock."""
    samples: list[tuple[float, float]] = []
    for _ in range(_CLOCK_SAMPLES):
        asked = time.time()
        theirs = await link.ask(ReadClock())
        answered = time.time()
        samples.append((answered - asked, theirs - (asked + answered) / 2))
    return min(samples)[1]
