"""Asks the hosts, makes the plan, and has every host ready before any rank starts."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

from launchlib import backends
from launchlib.errors import HostError, Unavailable
from launchlib.planning import choices, devices, engines, needs, network, planner, warmth
from launchlib.planning.network import Route
from launchlib.planning.plan import Plan, Process
from launchlib.planning.planner import Site
from launchlib.planning.request import Request
from launchlib.runtime.controller import comparison, routes
from launchlib.runtime.controller.fleet import Fleet
from launchlib.runtime.controller.line import Message
from launchlib.runtime.controller.link import Link
from launchlib.runtime.controller.waiting import on_all
from launchlib.runtime.events import Notice
from launchlib.spec.command import python_call
from launchlib.spec.facts import HostFacts
from launchlib.spec.hosts import Host, Share

if TYPE_CHECKING:
    from launchlib.runtime.sync import Shipper

_IMPORT_SECONDS = 700.0


@attrs.frozen
class Member:
    """A connected host, and its facts by role."""

    host: Host
    link: Link
    facts: dict[str, HostFacts]


@attrs.frozen
class Prepared:
    """``orders`` start the plan's processes that are ours to start, in order. ``notices`` go before them."""

    plan: Plan
    links: dict[str, Link]
    orders: list[tuple[Process, Message]]
    notices: Sequence[Notice] = ()


class Preparer:
    """Serves all the attempts of one job."""

    def __init__(self, request: Request, fleet: Fleet, notice: Callable[[str], None]) -> None:
        self._request, self._fleet, self._notice = request, fleet, notice
        self._backend_asked = request.backend
        self._lead = request.lead_role
        self.shipper: Shipper | None = None
        if folder := request.sync_folder:
            from launchlib.runtime import sync

            self.shipper = sync.Shipper(folder, request.job_id, notice)
        self._told: set[str] = set()
        self._announced: Sequence[Notice] = ()

    async def examine(self, host: Host) -> Member:
        """Connect, ship the project, and learn the host's facts. Raises HostError."""
        request = self._request
        if self.shipper:
            await self.shipper.snapshot()  # A folder that cannot be shipped is refused before any login.
        link = await self._fleet.link(host)
        shipped = await self.shipper.ship_to(host.name, link.ask_about_files) if self.shipper else None
        facts = {}
        for role in request.roles:
            question = needs.question(request, role, host, link.is_local, shipped)
            key = json.dumps(question)
            facts[role.name] = link.cache.get(key) or HostFacts._from_report(
                await link.ask("facts", **question)
            )
            own = facts[role.name]
            if not (own.driver.failure or needs.problem(request, role, None, host, own, own)):
                link.cache[key] = own
        return Member(host, link, facts)

    def problems(self, members: Sequence[Member]) -> dict[str, str]:
        """Why some of these hosts cannot run the job together."""
        found: dict[str, str] = {}
        for role in self._request.roles:
            facts = [member.facts[role.name] for member in members]
            backend = needs.choose_backend(self._request, role, facts)
            for member, own in zip(members, facts, strict=True):
                if why := needs.problem(self._request, role, backend, member.host, own, facts[0]):
                    found.setdefault(member.host.name, why)
                    member.link.cache.clear()  # The user is about to change the host.
        return found

    async def examine_all(self, hosts: Sequence[Host]) -> list[Member]:
        """Raises one HostError for all that is wrong, be it a login or a missing package."""
        members: dict[str, Member] = {}

        async def examine(host: Host) -> None:
            members[host.name] = await self.examine(host)

        reasons: dict[str, str] = {}
        try:
            await on_all(map(examine, hosts))
        except HostError as error:
            reasons = error.hosts
        found = [members[host.name] for host in hosts if host.name in members]
        reasons.update(self.problems(found))
        if reasons:
            kind = Unavailable if all(isinstance(why, needs.Lack) for why in reasons.values()) else HostError
            raise kind({host.name: reasons[host.name] for host in hosts if host.name in reasons})
        return found

    async def count_gpus(self, host: Host) -> int:
        """Those that ``"auto"`` can use. Raises HostError if the host cannot run the job."""
        facts = (await self.examine_all([host]))[0].facts[self._lead.name]
        return 0 if self._backend_asked == "auto" and devices.is_cpu_build(facts) else facts.gpus

    def fall_in(self, job_id: str, gpus: Sequence[int]) -> None:
        """Plan as the other hosts do, each of which runs the program and has so many GPUs."""
        is_mixed = self._backend_asked == "auto" and any(gpus) and not all(gpus)
        backend = backends.get("gloo") if is_mixed else self._backend_asked
        self._request = attrs.evolve(self._request, job_id=job_id, backend=backend)

    async def prepare(self, run: str, attempt: int, hosts: Sequence[Host], share: Share | None) -> Prepared:
        """Open ``run`` on the hosts; with a ``share``, on this one alone. Whoever calls this closes it."""
        members = await self.examine_all([hosts[share.node_rank]] if share else hosts)
        links = {member.host.name: member.link for member in members}
        try:
            sites = await (
                self._shared_sites(hosts, share, members[0]) if share else self._sites(run, members)
            )
            differences = await comparison.compare(self._request, members)
            plan = planner.make_plan(self._request, sites, attempt)
            by_name = {member.host.name: member for member in members}
            ours = [process for process in plan.processes if process.host in by_name]
            orders = [(process, self._order(process, by_name[process.host], bool(share))) for process in ours]
            first = {process.host: (process, order) for process, order in reversed(orders)}
            await on_all(self._open(run, member, *first[member.host.name]) for member in members)
        except BaseException:
            for link in links.values():
                link.send("close", run=run)
                link.send("let_go", token=run)
            raise
        warnings = [*self._request.warnings, *differences]
        return Prepared(plan, links, orders, self._notices(plan, members, warnings))

    def news(self, prepared: Prepared) -> Sequence[Notice]:
        """What to say as this attempt starts: nothing, if the last one was alike."""
        last, self._announced = self._announced, prepared.notices
        return () if last == prepared.notices else prepared.notices

    async def find_routes(self, members: Sequence[Member]) -> list[Route]:
        request, hosts = self._request, [member.host for member in members]
        named = network.named_interfaces(
            request.env_of(self._lead, hosts[0])._resolve(request.caller.environ)
        )
        key = (tuple((member.link, member.host) for member in members), tuple(named))
        if key not in self._fleet.cache:
            facts = [member.facts[self._lead.name] for member in members]
            self._fleet.cache[key] = await routes.find_routes(hosts, [m.link for m in members], facts, named)
        found: list[Route] = self._fleet.cache[key]
        return found

    def close(self) -> None:
        if self.shipper:
            self.shipper.close()

    def _notices(self, plan: Plan, members: Sequence[Member], differences: Iterable[str]) -> list[Notice]:
        seen = {member.host.name: member.facts[self._lead.name] for member in members}
        asked = attrs.evolve(self._request, backend=self._backend_asked)
        idle = choices.warnings(asked, seen, is_mixed=asked.backend != self._request.backend)
        warnings = [Notice(text, warning=True) for text in (*idle, *differences)]
        return [Notice(choices.summary(self._request, plan, seen)), *warnings]

    async def _sites(self, run: str, members: Sequence[Member]) -> list[Site]:
        request = self._request
        try:
            found = await self.find_routes(members)
        except HostError as error:
            if request.needs_network:
                raise
            self._tell_once(f"MASTER_ADDR may not work: {str(error).splitlines()[0]}")
            found = [Route(member.host.address or member.host.name) for member in members]
        if len(found) > 1 and request.uses_mpirun:
            addresses = {m.host.name: route.address for m, route in zip(members, found, strict=True)}
            if reasons := network.unfit_for_mpirun(addresses):
                raise HostError(reasons)
        ports = await on_all(self._reserve(run, member, member is members[0]) for member in members)
        return [
            Site(m.host, m.facts, route, own) for m, route, own in zip(members, found, ports, strict=True)
        ]

    async def _reserve(self, run: str, member: Member, is_first: bool) -> dict[str, list[int]]:
        """Only a store's port stays held: a role's own program may bind without SO_REUSEADDR."""
        link, briefly = member.link, f"{run}-roles"
        ports: dict[str, list[int]] = {role.name: [] for role in self._request.roles}
        for role in self._request.roles:
            own = planner.ports_needed(role, member.host, member.facts[role.name], False)
            for token, count in ((run, int(is_first)), (briefly, own)):
                if count:
                    ports[role.name] += (await link.ask("ports", token=token, count=count))["ports"]
        if any(role.ports for role in self._request.roles):
            link.send("let_go", token=briefly)
        return ports

    async def _shared_sites(self, hosts: Sequence[Host], share: Share, own: Member) -> list[Site]:
        """The other hosts are taken to be like this one, and ports are counted up from the agreed one."""
        if len(hosts) == 1:
            found = await self.find_routes([own])
        else:
            found = await routes.own_route(hosts, share.node_rank, own.link, own.facts[self._lead.name])
        return planner.alike_sites(self._request, hosts, own.facts, found, share.master_port)

    def _order(self, process: Process, member: Member, is_alone: bool) -> Message:
        request, facts = self._request, member.facts[process.role]
        role = next(role for role in request.roles if role.name == process.role)
        backend = next(
            (b for b in request.backends_of(role) if b.process_group == process.env["LAUNCHLIB_BACKEND"]),
            None,
        )
        recipe = needs.recipe(request, role, member.host, member.link.is_local)
        recipe.update(
            vars={**process.env, **request.secrets_of(role, member.host)}, prepend=dict(process.prepend)
        )
        runs_python = (
            process.shell and process.engine and process.shell[1].startswith(f"{process.engine[0]} ")
        )
        is_follower = process.ranks.start > 0
        return {
            "role": process.role,
            "service": process.service,
            "via": process.via,
            "alone": is_alone,
            "ranks": [[rank, engines.added_variables(process, rank)] for rank in process.ranks],
            "environment": recipe,
            "cwd": process.cwd,
            "program": process.program,
            "shell": process.shell,
            "shell_python": None if runs_python else facts.python,
            "engine": process.engine,
            "rank_variable": engines.RANK_VARIABLES[facts.mpi.flavor] if facts.mpi else "RANK",
            "mpirun": facts.mpi and facts.mpi.path,
            "remote_shell": engines.remote_shell_option(facts.mpi) if facts.mpi else None,
            "store": [process.env["MASTER_ADDR"], int(process.env["MASTER_PORT"])]
            if is_follower and not process.service
            else None,
            "setup": backend.setup if backend else "",
            "python": None,
        }

    async def _open(self, run: str, member: Member, process: Process, order: Message) -> None:
        request, link = self._request, member.link
        warm = warmth.decide(request, process, "torch" in member.facts[process.role].modules)
        wish = None
        if warm.interpreter:
            wish = {"argv": warm.interpreter, "modules": warm.modules}
            wish.update(environment=order["environment"], cwd=order["cwd"])
        has_setup = any(backend.setup for role in request.roles for backend in request.backends_of(role))
        if wish or has_setup or request.mode != "command":
            link.install_rank_files()
        may_move = bool(request.elastic or request.policy.restarts)
        graces = {"grace": request.policy.grace, "orphan_grace": 0 if may_move else request.policy.grace}
        answer = await link.ask("open", b"", _IMPORT_SECONDS, run=run, warm=wish, **graces)
        if "why_cold" not in answer:
            raise HostError({member.host.name: "its agent is shutting down"})
        if why_cold := warm.why_cold or answer["why_cold"]:
            self._tell_once(f"starting cold: {why_cold}")
        elif wish and (call := python_call(process.program)):
            order["python"] = {"kind": call.kind, "target": call.target, "args": call.args}

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._notice(text)
