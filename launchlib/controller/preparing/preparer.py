"""Asks the hosts, makes the plan, and has every host ready before any rank starts."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from launchlib import backends
from launchlib.controller.agents.link import Link
from launchlib.controller.agents.link_set import LinkSet
from launchlib.controller.preparing import comparison, routes
from launchlib.controller.preparing.member import Member
from launchlib.controller.waiting import on_all
from launchlib.errors import HostError, Unavailable
from launchlib.jobstore.events import Notice
from launchlib.planning import choices, devices, engines, needs, network, planner, warmth
from launchlib.planning.network import Route
from launchlib.planning.plan import Plan
from launchlib.planning.planner import Site
from launchlib.planning.process import Process
from launchlib.planning.request import Request
from launchlib.protocol import orders
from launchlib.spec.command import Argv, python_call
from launchlib.spec.facts import HostFacts
from launchlib.spec.hosts import Host, Share
from launchlib.spec.programs import wrapped_python_call
from launchlib.spec.role import Role
from launchlib.spec.slots import visible_gpus

if TYPE_CHECKING:
    from launchlib.controller.files.sync import Shipper
    from launchlib.controller.preparing.uv import Built, UvBuilder
    from launchlib.protocol.shapes import MpiSetup, WarmCall, WarmWish

_IMPORT_SECONDS = 700.0
_UNRESERVED = 29500


@attrs.frozen
class Prepared:
    """``launches`` are the plan's processes that are ours to start. ``notices`` go before them.

    ``gpus`` holds, by host, those that the ranks will take.
    """

    plan: Plan
    links: dict[str, Link]
    launches: list[orders.Launch]
    notices: Sequence[Notice] = ()
    gpus: dict[str, list[str]] = attrs.Factory(dict)


class Preparer:
    """Serves all the attempts of one job."""

    def __init__(self, request: Request, link_set: LinkSet, notice: Callable[[str], None]) -> None:
        self._request, self._link_set, self._notice = request, link_set, notice
        self._backend_asked = request.backend
        self._lead = request.lead_role
        self.shipper: Shipper | None = None
        if folder := request.sync_folder:
            from launchlib.controller.files import sync

            self.shipper = sync.Shipper(
                folder, request.job_id, notice, request.env.keep, bool(request.env.uv)
            )
        self._uv: UvBuilder | None = None
        if request.env.uv:
            from launchlib.controller.preparing import uv

            self._uv = uv.UvBuilder(request, notice)
        self._built: dict[Link, Built] = {}
        self._told: set[str] = set()
        self._slips: set[str] = set()
        self._announced: Sequence[Notice] = ()

    async def furnish(self, host: Host) -> tuple[Link, str | None]:
        """Connect, ship the project, and build its environment. Gives the link and the copy's path."""
        if self.shipper:
            await self.shipper.snapshot()  # A folder that cannot be shipped is refused before any login.
        link = await self._link_set.link(host)
        shipped = await self.shipper.ship_to(host.name, link.ask) if self.shipper else None
        if self._uv and shipped and link not in self._built:
            self._built[link] = await self._uv.build(link, shipped)
        return link, shipped

    def question(self, role: Role, host: Host, link: Link, shipped: str | None) -> orders.GatherFacts:
        question = needs.question(self._request, role, host, link.is_local, shipped)
        if (built := self._built.get(link)) and not question.python:
            question.python = built.python
            question.environment["vars"].update(built.variables)
        return question

    async def examine(self, host: Host) -> Member:
        """Furnish the host, and learn its facts. Raises HostError."""
        request = self._request
        link, shipped = await self.furnish(host)
        facts = {}
        for role in request.roles:
            question = self.question(role, host, link, shipped)
            key = json.dumps(vars(question))
            facts[role.name] = link.cache.get(key) or HostFacts._from_report(await link.ask(question))
            own = facts[role.name]
            if not (own.driver.failure or needs.problem(request, role, None, host, own, own)):
                link.cache[key] = own
            if (built := self._built.get(link)) and question.python == built.python:
                facts[role.name] = attrs.evolve(own, uv_variables=tuple(built.variables.items()))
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

    async def examine_alone(self, host: Host) -> Member:
        """Raises HostError if the host cannot run the job."""
        return (await self.examine_all([host]))[0]

    def count_gpus(self, member: Member) -> int:
        """Those that ``"auto"`` can use."""
        facts = member.facts[self._lead.name]
        return 0 if self._backend_asked == "auto" and devices.is_cpu_build(facts) else facts.gpus

    def fall_in(self, job_id: str, gpus: Sequence[int]) -> None:
        """Plan as the other hosts do, each of which runs the program and has so many GPUs."""
        is_mixed = self._backend_asked == "auto" and any(gpus) and not all(gpus)
        backend = backends.get("gloo") if is_mixed else self._backend_asked
        self._request = attrs.evolve(self._request, job_id=job_id, backend=backend)

    def narrow_to(self, hosts: Sequence[Host]) -> None:
        """Plan as if the job had never had more than these slots of its pool."""
        self._request = attrs.evolve(self._request, hosts=self._request.hosts._holding(hosts))

    async def prepare(self, run: str, attempt: int, hosts: Sequence[Host], share: Share | None) -> Prepared:
        """Open ``run`` on the hosts; with a ``share``, on this one alone. Whoever calls this closes it."""
        members = await self.examine_all([hosts[share.node_rank]] if share else hosts)
        links = {member.host.name: member.link for member in members}
        try:
            sites = await (self._shared_sites(hosts, share, members[0]) if share else self._sites(members))
            # Opening a run needs a role's ports but not the store's, so one round trip serves for both.
            is_later = not share and not any(role.ports for role in self._request.roles)
            if not (share or is_later):
                sites = await self._with_ports(run, members, sites)
            plan, launches = self._plan(run, attempt, members, sites, bool(share))
            processes = [process for process in plan.processes if process.host in links]
            first = {p.host: (p, launch) for p, launch in reversed([*zip(processes, launches, strict=True)])}
            work: list[Awaitable[Any]] = [
                comparison.compare(self._request, members),
                on_all(self._open(member, *first[member.host.name]) for member in members),
                *([self._with_ports(run, members, sites)] if is_later else []),
            ]
            differences, warm_calls, *reserved = await on_all(work)
            if reserved:
                plan, launches = self._plan(run, attempt, members, reserved[0], False)
            by_host = dict(zip(links, warm_calls, strict=True))
            for launch in launches:
                if call := by_host.pop(launch.process["host"], None):
                    launch.warm_call = call
        except BaseException:
            for link in links.values():
                link.send(orders.CloseRun(run=run))
                link.send(orders.LetGo(token=run))
            raise
        warnings = [*self._request.warnings, *differences]
        return Prepared(
            plan, links, launches, self._notices(plan, members, warnings), self._gpus(plan, members)
        )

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
        if key not in self._link_set.cache:
            facts = [member.facts[self._lead.name] for member in members]
            self._link_set.cache[key] = await routes.find_routes(
                hosts, [m.link for m in members], facts, named
            )
        found: list[Route] = self._link_set.cache[key]
        return found

    def close(self) -> None:
        if self.shipper:
            self.shipper.close()

    def _gpus(self, plan: Plan, members: Sequence[Member]) -> dict[str, list[str]]:
        """Outside a pool, only a Python program with a backend for GPUs is known to take any."""
        request, lead = self._request, self._lead
        facts = {member.host.name: member.facts[lead.name] for member in members}
        backend = needs.choose_backend(request, lead, list(facts.values()))
        is_other_program = isinstance(lead.command, Argv) and not wrapped_python_call(lead.command.words)
        if not request.pool and (is_other_program or not (backend and backend.needs_gpus)):
            return {}
        stocks = request.pool.stocks if request.pool else ()
        shared_on_purpose = {stock.host.name for stock in stocks if len(stock.slots) > len(stock.gpus)}
        return {
            process.host: list(visible_gpus(facts[process.host])[1][: len(process.ranks)])
            for process in plan.processes
            if process.role == lead.name and process.host in facts.keys() - shared_on_purpose
            if facts[process.host].gpus
        }

    def _notices(self, plan: Plan, members: Sequence[Member], differences: Iterable[str]) -> list[Notice]:
        seen = {member.host.name: member.facts[self._lead.name] for member in members}
        asked = attrs.evolve(self._request, backend=self._backend_asked)
        idle = choices.warnings(asked, seen, is_mixed=asked.backend != self._request.backend)
        fleeting = choices.fleeting_folders(asked, seen)
        warnings = [
            Notice(text, warning=True)
            for text in (*asked.conflicts, *idle, *fleeting, *differences, *self._slips)
        ]
        return [Notice(choices.summary(self._request, plan, seen)), *map(Notice, asked.notes), *warnings]

    def _plan(
        self, run: str, attempt: int, members: Sequence[Member], sites: Sequence[Site], is_alone: bool
    ) -> tuple[Plan, list[orders.Launch]]:
        plan = planner.make_plan(self._request, sites, attempt)
        by_name = {member.host.name: member for member in members}
        ours = [process for process in plan.processes if process.host in by_name]
        return plan, [self._launch(run, process, by_name[process.host], is_alone) for process in ours]

    async def _sites(self, members: Sequence[Member]) -> list[Site]:
        """Their ports are still to be reserved."""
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
        ports = {role.name: [_UNRESERVED] for role in request.roles}
        return [Site(m.host, m.facts, route, ports) for m, route in zip(members, found, strict=True)]

    async def _with_ports(self, run: str, members: Sequence[Member], sites: Sequence[Site]) -> list[Site]:
        ports = await on_all(self._reserve(run, member, member is members[0]) for member in members)
        return [attrs.evolve(site, ports=own) for site, own in zip(sites, ports, strict=True)]

    async def _reserve(self, run: str, member: Member, is_first: bool) -> dict[str, list[int]]:
        """Only a store's port stays held: a role's own program may bind without SO_REUSEADDR."""
        link, briefly = member.link, f"{run}-roles"
        ports: dict[str, list[int]] = {role.name: [] for role in self._request.roles}
        for role in self._request.roles:
            own = planner.ports_needed(role, member.host, member.facts[role.name], False)
            for token, count in ((run, int(is_first)), (briefly, own)):
                if count:
                    ports[role.name] += await link.ask(orders.ReservePorts(token=token, count=count))
        if any(role.ports for role in self._request.roles):
            link.send(orders.LetGo(token=briefly))
        return ports

    async def _shared_sites(self, hosts: Sequence[Host], share: Share, own: Member) -> list[Site]:
        """The other hosts are taken to be like this one, and ports are counted up from the agreed one."""
        if len(hosts) == 1:
            found = await self.find_routes([own])
        else:
            found = await routes.own_route(hosts, share.node_rank, own.link, own.facts[self._lead.name])
        return planner.alike_sites(self._request, hosts, own.facts, found, share.master_port)

    def _launch(self, run: str, process: Process, member: Member, is_alone: bool) -> orders.Launch:
        request, facts = self._request, member.facts[process.role]
        role = next(role for role in request.roles if role.name == process.role)
        backend = next(
            (b for b in request.backends_of(role) if b.process_group == process.env["LAUNCHLIB_BACKEND"]),
            None,
        )
        mpi: MpiSetup | None = None
        if facts.mpi:
            variable = engines.RANK_VARIABLES[facts.mpi.flavor]
            option = engines.remote_shell_option(facts.mpi)
            mpi = {"mpirun": facts.mpi.path, "rank_variable": variable, "remote_shell": option}
        return orders.Launch(
            run=run,
            process=process._to_dict(),
            rank_variables=[engines.added_variables(process, rank) for rank in process.ranks],
            inherited=needs.inherited(request, member.link.is_local),
            secrets=request.secrets_of(role, member.host),
            python=facts.python,
            mpi=mpi,
            backend_setup=backend.setup if backend else "",
            alone=is_alone,
        )

    async def _open(self, member: Member, process: Process, launch: orders.Launch) -> WarmCall | None:
        """Gives what the host can fork in place of the process."""
        request, link, grace = self._request, member.link, self._request.policy.grace
        warm = warmth.decide(request, process, "torch" in member.facts[process.role].modules)
        wish: WarmWish | None = None
        if argv := warm.interpreter:
            recipe = launch.recipe
            if request.pool and (stock := request.pool.stock_of(process.host)).gpus:
                # One interpreter serves all the slots. CUDA reads the variable only after the fork.
                recipe["vars"] = {**recipe["vars"], stock.selector: ",".join(stock.gpus)}
            wish = {"argv": argv, "modules": warm.modules, "environment": recipe, "cwd": process.cwd}
        has_setup = any(backend.setup for role in request.roles for backend in request.backends_of(role))
        if wish or has_setup or request.mode != "command":
            link.install_rank_files()
        if request.mode != "command":
            await link.open_hatch()
        may_move = bool(request.elastic or request.policy.restarts)
        order = orders.OpenRun(run=launch.run, warm=wish, grace=grace, orphan_grace=0 if may_move else grace)
        refusal = await link.ask(order, _IMPORT_SECONDS)
        if why_cold := warm.why_cold or refusal:
            if "ModuleNotFoundError" in why_cold:  # A slip in warm=[...], and not the way things are.
                self._slips.add(f"starting cold: {why_cold}; check the names in warm=[...]")
            else:
                self._tell_once(f"starting cold: {why_cold}")
        elif wish and (call := python_call(process.program)):
            return {"kind": call.kind, "target": call.target, "args": call.args, "store": None}
        return None

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._notice(text)
