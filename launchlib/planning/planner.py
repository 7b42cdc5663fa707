"""The one function that turns a request and what is known of the hosts into a plan."""

from __future__ import annotations

import itertools
import posixpath
import shlex
from collections.abc import Mapping, Sequence

import attrs

from launchlib.backends import Backend
from launchlib.errors import SpecError
from launchlib.planning import engines, needs, network
from launchlib.planning.network import Route
from launchlib.planning.plan import Plan
from launchlib.planning.process import Process
from launchlib.planning.program import Program, named_interpreter, program_for
from launchlib.planning.request import Request
from launchlib.spec.env import EnvSpec, matches, to_variables
from launchlib.spec.facts import HostFacts
from launchlib.spec.hosts import Host
from launchlib.spec.mapping import FrozenMap
from launchlib.spec.role import Place, Role
from launchlib.spec.via import Mpirun, Torchrun

_USUAL_PORT = 29500
_PER_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK")


@attrs.frozen
class Site:
    """One host of an attempt. ``facts`` and ``ports`` are by role; the very first port is the store's."""

    host: Host
    facts: Mapping[str, HostFacts]
    route: Route
    ports: Mapping[str, Sequence[int]]


def ports_needed(role: Role, host: Host, facts: HostFacts, is_first: bool) -> int:
    return is_first + (needs.rank_count(role, host, facts) if role.ports else 0)


def make_plan(request: Request, sites: Sequence[Site], attempt: int = 0) -> Plan:
    plan = _plan(request, sites, attempt)
    _require_true_places(request, sites, plan, _PER_RANK)
    return plan


def _require_true_places(request: Request, sites: Sequence[Site], plan: Plan, names: Sequence[str]) -> None:
    """An env file may repeat what launchlib tells the ranks, but not contradict it."""
    hosts, roles = {site.host.name: site.host for site in sites}, {role.name: role for role in request.roles}
    shared = {name: request.env_of(role).vars for name, role in roles.items()}
    for process in (process for process in plan.processes if not process.service):
        host = hosts[process.host]
        given = request.env_of(roles[process.role], host).vars if host.env else shared[process.role]
        for name, rank in itertools.product(filter(given.__contains__, names), process.ranks):
            if (true := {**process.env, **process.variables_of(rank)}[name]) != given[name]:
                raise SpecError(
                    f"launchlib sets {name} for each rank, and it is {true} for rank {rank}, not "
                    f"{given[name]!r}; leave it out, and describe the hosts"
                )


def _plan(request: Request, sites: Sequence[Site], attempt: int) -> Plan:
    processes: list[Process] = []
    names = []
    for role in request.roles:
        backend = needs.choose_backend(request, role, [site.facts[role.name] for site in sites])
        processes += _RolePlanner(request, role, backend, sites, attempt).processes()
        names += [backend.name] if backend else []
    stores = [p.env["MASTER_PORT"] for p in processes if p.via == "torchrun" and p.ranks.start == 0]
    if len(set(stores)) < len(stores):
        raise SpecError("two roles have the same MASTER_PORT; leave it out, or set it in each role's env")
    warnings = (f"Warning: {conflict}." for conflict in request.conflicts)
    return Plan(tuple(processes), next(iter(names), None), (*request.notes, *warnings))


def alike_sites(
    request: Request,
    hosts: Sequence[Host],
    facts: Mapping[str, HostFacts],
    routes: Sequence[Route],
    port: int,
) -> list[Site]:
    """For hosts that cannot be asked: all have the same facts, and their ports count up from ``port``."""
    sites = []
    for index, (host, route) in enumerate(zip(hosts, routes, strict=True)):
        free = itertools.count(port)
        counts = {role.name: ports_needed(role, host, facts[role.name], index == 0) for role in request.roles}
        # The workers' store gets the agreed port itself.
        ports = {name: list(itertools.islice(free, count)) for name, count in reversed(counts.items())}
        sites.append(Site(host, facts, route, ports))
    return sites


def preview(request: Request) -> Plan:
    """The plan with defaults in place of what only the hosts can tell."""
    hosts = request.hosts
    facts = {role.name: _assumed_facts(request, role) for role in request.roles}
    stays_inside = len(hosts) == 1 and not hosts[0].address
    routes = [network.LOOPBACK] if stays_inside else [Route(host.address or host.name) for host in hosts]
    sites = alike_sites(
        request, hosts, facts, routes, hosts.share.master_port if hosts.share else _USUAL_PORT
    )
    assumed = ["the port"]
    assumed += ["addresses", "interfaces"] if len(sites) > 1 else []
    assumed += ["interpreters", "folders"] if not all(host.is_local for host in request.hosts) else []
    assumed += ["slots"] if any(host.slots is None for host in request.hosts) else []
    assumed += ["the backend"] if request.backend == "auto" else []
    assumed += ["the kind of MPI"] if any(one.mpi for one in facts.values()) else []
    notes = [f"A launch asks the hosts for what is assumed here: {', '.join(assumed)}."]
    notes += [f"Copy {request.env.sync} to each host first, as a launch does."] if request.env.sync else []
    if request.transport:
        notes.append(f"A launch reaches the hosts through {request.transport.command[0]}.")
    if uv := request.env.uv:
        sync = shlex.join(["uv", "sync", *(() if uv is True else uv)])
        notes.append(f"Then run `{sync}` in the copy; a launch builds that environment once, in its cache.")
    if request.env.container:
        notes.insert(1, f"All of this runs in a container. Enter it with: {request.env.container} bash")
    if hosts.srun and hosts.srun_options:
        notes.append(f"Each node's srun also gets: {shlex.join(hosts.srun_options)}")
    sbatch = None
    if hosts.slurm and hosts.slurm.job_id:
        notes += [f"The nodes are those of Slurm job {hosts.slurm.job_id}; the names here stand in for them."]
    elif hosts.slurm:
        notes += ["Slurm chooses the nodes; the names here stand in for them."]
        argv, script = hosts.slurm._holding(request.policy.lease)
        sbatch = f"{shlex.join(argv)} <<'END'\n{script}END"
    plan = _plan(request, sites, 0)
    _require_true_places(
        request, sites, plan, [n for n in _PER_RANK if "SIZE" not in n or "slots" not in assumed]
    )
    return attrs.evolve(plan, notes=(*notes, *plan.notes), sbatch=sbatch)


def _assumed_facts(request: Request, role: Role) -> HostFacts:
    env, via = request.env | role.env, request.via_of(role)
    cwd = posixpath.join(request.caller.cwd, env.sync or "")
    if not request.caller.is_linux:
        cwd = posixpath.join("~", posixpath.basename(request.sync_folder or ""))
    built = posixpath.normpath(posixpath.join(cwd if request.caller.is_linux else "", ".venv/bin/python"))
    for step in needs.folder_steps(request, role):
        cwd = step if step.startswith("~") else posixpath.join(cwd, step)
    python = (
        named_interpreter(role.command)
        or role.env.python
        or (built if env.uv else env.python)
        or needs.default_python(request, role)
        or "python3"
    )
    is_local = not env.container and all(host.is_local for host in request.hosts)
    return HostFacts(
        python=python,
        cwd=posixpath.normpath(cwd),
        gpus=request.hosts.slurm._gpus if request.hosts.slurm else 0,
        mpi=engines.assumed_mpi(via) if isinstance(via, Mpirun) else None,
        variables=frozenset(_inherited(request, env) if is_local else ()),
    )


def _inherited(request: Request, env: EnvSpec) -> list[str]:
    return [name for name in request.caller.environ if not matches(name, env.unset)]


def _endpoint(address: str, port: int | str) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _endpoints(role: Role, sites: Sequence[Site]) -> tuple[str, ...]:
    return tuple(
        _endpoint(site.route.address, port)
        for index, site in enumerate(sites)
        for port in site.ports[role.name][index == 0 :]
    )


class _RolePlanner:
    def __init__(
        self, request: Request, role: Role, backend: Backend | None, sites: Sequence[Site], attempt: int
    ) -> None:
        self._request, self._role, self._backend, self._sites = request, role, backend, sites
        self._via, self._attempt = request.via_of(role), attempt
        self._facts = [site.facts[role.name] for site in sites]
        counts = [needs.rank_count(role, s.host, f) for s, f in zip(sites, self._facts, strict=True)]
        self._ranks = [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]
        self._addresses = tuple(site.route.address for site in sites)
        self._endpoints = {one.name: _endpoints(one, sites) for one in request.roles if one.ports}
        self._has_gpus = all(facts.gpus for facts in self._facts)
        self._search_paths = needs.search_paths(request, role)
        self._env = request.env_of(role)
        told = request.scheduler_variables(len(sites))
        self._scheduler = {name: value for name, value in told.items() if not matches(name, self._env.unset)}
        self._shared = self._user_variables(None)
        leader = self._user_variables(sites[0].host)[0]
        self._master = {
            "MASTER_ADDR": leader.get("MASTER_ADDR", sites[0].route.address),
            "MASTER_PORT": leader.get("MASTER_PORT", str(sites[0].ports[role.name][0])),
        }

    def processes(self) -> list[Process]:
        programs = [self._program(facts) for facts in self._facts]
        bare = [self._process(index, program) for index, program in enumerate(programs)]
        via = self._via
        if isinstance(via, Torchrun):
            pairs = zip(bare, programs, strict=True)
            return [engines.with_torchrun(process, program, via, len(bare)) for process, program in pairs]
        if isinstance(via, Mpirun):
            options = [*(self._backend.mpirun_options(self._facts[0]) if self._backend else ()), *via.options]
            interfaces = filter(None, (site.route.interface for site in self._sites))
            subnets = list(dict.fromkeys(map(network.subnet, interfaces)))
            return engines.with_mpirun(bare, programs[0], self._facts[0], options, subnets)
        return [engines.with_direct(process) for process in bare]

    def _program(self, facts: HostFacts) -> Program:
        program = program_for(self._role.command, self._via.name, facts)
        if self._backend and isinstance(self._via, Mpirun):
            return program.wrapped_in(tuple(self._backend.mpirun_wrapper(facts)))
        return program

    def _user_variables(self, host: Host | None) -> tuple[dict[str, str], tuple[str, ...]]:
        """Those that may be shown, and the names of the secrets."""
        env = self._request.env_of(self._role, host)
        given = env._resolve(self._request.caller.environ)
        port = given.get("MASTER_PORT", "1")
        if not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
            raise SpecError(f"MASTER_PORT must be a number from 1 to 65535, not {port!r}")
        secrets = tuple(filter(env.is_secret, given))
        return {name: value for name, value in given.items() if name not in secrets}, secrets

    def _process(self, index: int, program: Program) -> Process:
        site, facts, ranks = self._sites[index], self._facts[index], self._ranks[index]
        given, secrets = self._user_variables(site.host) if site.host.env else self._shared
        defaults = {
            name: value
            for name, value in self._defaults(site, facts, len(ranks)).items()
            if name not in facts.variables and not matches(name, self._env.unset)
        }
        defaults.update(self._scheduler)
        defaults.update(facts.uv_variables)
        prepend = dict(self._search_paths)
        if interpreter_folder := posixpath.dirname(facts.python):
            prepend["PATH"] = ":".join(filter(None, [interpreter_folder, prepend.get("PATH")]))
        return Process(
            host=site.host.name,
            role=self._role.name,
            via=self._via.name,
            ranks=ranks,
            address=site.route.address,
            argv=(),
            cwd=facts.cwd,
            env=FrozenMap({**defaults, **given, **self._identity(index)}),
            secrets=secrets,
            prepend=FrozenMap(prepend),
            unset=self._env.unset,
            activate=self._env.activate,
            rank_env=tuple(self._rank_env(index, rank) for rank in ranks) if self._role.rank_env else (),
            program=program.words,
            shell=program.shell,
            service=self._role.service,
        )

    def _defaults(self, site: Site, facts: HostFacts, ranks: int) -> dict[str, str]:
        defaults = {"PYTHONUNBUFFERED": "1"}
        if not self._role.service:
            # Lightning takes its ranks from the variables only if it sees this one.
            defaults["TORCHELASTIC_RUN_ID"] = self._request.job_id
        pool = self._request.pool
        if (len(pool.stock_of(site.host.name).slots) if pool else ranks) > 1:
            defaults["OMP_NUM_THREADS"] = "1"  # As torchrun does, so that ranks do not fight over the cores.
        interface = site.host.interface or (site.route.interface.name if site.route.interface else None)
        if interface:
            defaults.update(network.variables(interface, facts))
        if facts.mpi:
            defaults.update(engines.mpi_variables(facts.mpi, interface))
        if self._backend:
            defaults.update(to_variables(self._backend.variables(facts, len(self._sites))))
        return defaults

    def _identity(self, index: int) -> dict[str, str]:
        job = {"LAUNCHLIB_JOB_ID": self._request.job_id, "LAUNCHLIB_ATTEMPT": str(self._attempt)}
        if self._role.service:
            return {**job, "NODE_RANK": str(index)}
        if seconds := self._request.policy.group_timeout:
            job["LAUNCHLIB_GROUP_TIMEOUT"] = str(float(seconds))
        return {
            **self._master,
            "WORLD_SIZE": str(self._ranks[-1].stop),
            "LOCAL_WORLD_SIZE": str(len(self._ranks[index])),
            "GROUP_WORLD_SIZE": str(len(self._sites)),
            "GROUP_RANK": str(index),
            "NODE_RANK": str(index),
            "TORCHELASTIC_RESTART_COUNT": str(self._attempt),
            "TORCHELASTIC_MAX_RESTARTS": str(self._request.policy.restarts),
            "LAUNCHLIB_BACKEND": self._backend.process_group if self._backend else "",
            **job,
        }

    def _rank_env(self, index: int, rank: int) -> FrozenMap:
        assert self._role.rank_env
        place = Place(
            rank=rank,
            local_rank=rank - self._ranks[index].start,
            node_rank=index,
            world_size=self._ranks[-1].stop,
            local_world_size=len(self._ranks[index]),
            host=self._sites[index].host.name,
            addresses=self._addresses,
            endpoints=self._endpoints,
            master=_endpoint(self._master["MASTER_ADDR"], self._master["MASTER_PORT"]),
            has_gpus=self._has_gpus,
        )
        try:
            variables = to_variables(self._role.rank_env(place))
        except SpecError as error:
            raise SpecError(f"rank_env of role {self._role.name}: {error}") from None
        except Exception as error:
            raise SpecError(f"rank_env of role {self._role.name} raised {error!r} for rank {rank}") from error
        if secret := next(filter(self._env.is_secret, variables), None):
            raise SpecError(
                f"{secret} is a secret, and rank_env's values are part of the plan; put it in env"
            )
        return variables
