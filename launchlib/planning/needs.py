"""What to ask each host, and whether its answers will do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from launchlib.backends import Backend
from launchlib.planning import devices
from launchlib.planning.program import is_opaque, named_interpreter, python_of
from launchlib.planning.request import Request
from launchlib.protocol.orders import GatherFacts
from launchlib.report import describe_mpi
from launchlib.spec.command import Argv
from launchlib.spec.env import IDENTITY, TUNING
from launchlib.spec.facts import HostFacts
from launchlib.spec.hosts import Host
from launchlib.spec.role import Role
from launchlib.spec.via import Mpirun, Torchrun

if TYPE_CHECKING:
    from launchlib.protocol.shapes import Inherited, Recipe


class Lack(str):
    """A reason that says that the backend or the engine is missing."""


def inherited(request: Request, is_local: bool) -> Inherited:
    return {
        "base": dict(request.caller.environ) if is_local and not request.env.container else None,
        "identity": IDENTITY,
        "tuning": TUNING,
    }


def recipe(request: Request, role: Role | None, host: Host, is_local: bool) -> Recipe:
    """How the agent builds the role's environment, or the launcher's own, before the plan adds to it."""
    env = request.env_of(role, host) if role else request.env | host.env
    return {
        "inherited": inherited(request, is_local),
        "activate": env.activate,
        "unset": env.unset,
        "vars": env._resolve(request.caller.environ),
        "prepend": search_paths(request, role) if role else dict(env.prepend),
    }


def search_paths(request: Request, role: Role) -> dict[str, str]:
    paths = dict((request.env | role.env).prepend)
    for backend in request.backends_of(role):
        for name, folders in backend.prepend.items():
            paths[name] = f"{paths[name]}:{folders}" if name in paths else folders
    return paths


def folder_steps(request: Request, role: Role) -> list[str]:
    """The ``cd`` steps that lead from a host's default folder to the role's."""
    own = role.command.cwd if isinstance(role.command, Argv) else None
    return [step for step in ((request.env | role.env).cwd, own) if step]


def default_python(request: Request, role: Role) -> str | None:
    """The caller's, unless its path says nothing of the hosts or the user has chosen an environment."""
    env = request.env | role.env
    return request.caller.python if request.caller.is_linux and not (env.activate or env.container) else None


def question(request: Request, role: Role, host: Host, is_local: bool, shipped: str | None) -> GatherFacts:
    env, via, backends = request.env | role.env, request.via_of(role), request.backends_of(role)
    modules = [module for backend in backends for module in backend.modules]
    programs, files = _what_runs(role)
    return GatherFacts(
        environment=recipe(request, role, host, is_local),
        default_cwd=shipped or (request.caller.cwd if request.caller.is_linux else ""),
        cwd=folder_steps(request, role),
        python=role.env.python if env.uv else env.python,
        default_python=default_python(request, role),
        interpreter=named_interpreter(role.command),
        mpirun=via.program if isinstance(via, Mpirun) else None,
        modules=sorted({*modules, *(["torch"] if isinstance(via, Torchrun) else [])}),
        libraries=[library for backend in backends for library in backend.libraries],
        programs=programs + [program for backend in backends for program in backend.programs],
        files=files,
    )


def _what_runs(role: Role) -> tuple[list[str], list[str]]:
    call = python_of(role.command)
    if call:
        return [], [call.target] if call.kind == "script" else []
    return [role.command.words[0]] if isinstance(role.command, Argv) else [], []


def choose_backend(request: Request, role: Role, hosts: Sequence[HostFacts]) -> Backend | None:
    choices = request.backends_of(role)
    can_use_gpus = all(
        facts.gpus and not devices.is_cpu_build(facts) and not too_many_ranks(request, role, facts)
        for facts in hosts
    )
    return choices[-1 if can_use_gpus else 0] if choices else None


def spans_hosts(request: Request) -> bool:
    """Whether the job has several hosts, or may come to."""
    elastic = request.elastic
    return len(request.hosts) > 1 or bool(elastic and (elastic.etcd or elastic.discover))


def too_many_ranks(request: Request, role: Role, facts: HostFacts) -> int:
    """The number of ranks, if they outnumber the GPUs of the job's only host.

    That is someone trying a job out. Among several hosts it is a fault, and is refused.
    """
    ranks = 0 if spans_hosts(request) else rank_count(role, request.hosts[0], facts)
    return ranks if ranks > facts.gpus else 0


def rank_count(role: Role, host: Host, facts: HostFacts) -> int:
    return role.per_host or (1 if role.service else host.slots or facts.gpus or 1)


def problem(
    request: Request, role: Role, backend: Backend | None, host: Host, facts: HostFacts, leader: HostFacts
) -> str | None:
    """Why the host cannot run the role, with the remedy."""
    via, command = request.via_of(role), role.command
    programs, files = _what_runs(role)
    if programs and programs[0] not in facts.programs:
        return f"there is no program {programs[0]} on PATH or in {facts.cwd}, or it is not executable"
    if files and files[0] not in facts.files:
        remedy = "Set EnvSpec(cwd=...), or ship it with sync=..."
        if request.env.sync:
            remedy = f"Give its path inside {request.env.sync}, and see that no .gitignore lists it"
        return f"there is no {files[0]} in {facts.cwd}. {remedy}"
    if host.interface and host.interface not in ["lo", *(i.name for i in facts.interfaces)]:
        present = ", ".join(dict.fromkeys(i.name for i in facts.interfaces)) or "lo"
        return f"there is no interface {host.interface} with an address, only {present}"
    wanted, found = (v.rsplit(".", 1)[0] for v in (request.caller.python_version, facts.python_version))
    if request.mode != "command" and wanted != found:
        return (
            f"{facts.python} is Python {found} and the caller is Python {wanted}, and functions travel only "
            "between equal versions. Set EnvSpec(python=...), have uv bring it with EnvSpec(sync=..., "
            "uv=True), or run a script"
        )
    if isinstance(via, Mpirun) and facts.mpi is None:
        return Lack(f"{via.program} is not on PATH. Install Open MPI or MPICH, or set Mpirun(program=...)")
    if (
        facts.mpi
        and leader.mpi
        and (facts.mpi.flavor, facts.mpi.major) != (leader.mpi.flavor, leader.mpi.major)
    ):
        ours, theirs = describe_mpi(facts.mpi), describe_mpi(leader.mpi)
        return f"it has {ours} and the first host has {theirs}. Use one MPI, with Mpirun(program=...)"
    if "torch" not in facts.modules:
        if is_opaque(command):
            return None  # The shell text may bring an environment of which the probe has seen nothing.
        if request.env.uv and isinstance(via, Torchrun):
            return Lack(
                "the project's environment has no torch, which torchrun is a part of. Run `uv add torch`, "
                "name its extra as in uv='--extra NAME', or use via='direct'"
            )
        if isinstance(via, Torchrun):
            return Lack(
                f"{facts.python} has no torch, which torchrun is a part of. Install it, "
                "set EnvSpec(python=...) or activate=..., or use via='direct'"
            )
        if request.backend == "auto" and request.mode == "command":
            return None  # Nothing says that this program uses torch.
    wants_gpus, ranks = bool(backend and backend.needs_gpus), rank_count(role, host, facts)
    fault = devices.breakdown(facts) or (devices.mismatch(facts, ranks) if wants_gpus else None)
    if fault and facts.torch_has_gpu and (wants_gpus or request.backend == "auto"):
        return fault  # No Lack, for which a test would be skipped: this host was meant to have GPUs.
    why = backend.problem(facts, ranks) if backend else None
    return Lack(f"the backend {backend.name} cannot run here: {why}") if backend and why else None
