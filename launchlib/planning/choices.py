"""What a launch says of its own choices, before any rank starts."""

from __future__ import annotations

from collections.abc import Mapping

from launchlib.planning import devices, needs
from launchlib.planning.plan import Plan
from launchlib.planning.process import Process
from launchlib.planning.request import Request
from launchlib.spec.facts import HostFacts
from launchlib.spec.ranges import counted, fold_names

_MOST_INTERFACES = 3


def summary(request: Request, plan: Plan, seen: Mapping[str, HostFacts]) -> str:
    """One line. ``seen`` has the lead role's facts on the hosts that were asked, which may be only one."""
    backend = needs.choose_backend(request, request.lead_role, list(seen.values()))
    variable = "NCCL_SOCKET_IFNAME" if backend and backend.needs_gpus else "GLOO_SOCKET_IFNAME"
    own = [p for p in plan.processes if p.host in seen and p.role == request.lead_role.name]
    interfaces = dict.fromkeys(_interface(process, seen[process.host], variable) for process in own)
    gpus = devices.describe(list(seen.values())) + ("" if len(seen) == len(plan.hosts) else " here")
    ranks = f"{counted(plan.world_size, 'rank')} on {fold_names(plan.hosts)}"
    return f"backend {plan.backend or 'none'}, {ranks}, {gpus}, interface {_some_of([*interfaces])}"


def _some_of(names: list[str]) -> str:
    more = len(names) - _MOST_INTERFACES
    return "/".join(names[:_MOST_INTERFACES]) + (f" and {more} more" if more > 0 else "")


def _interface(process: Process, facts: HostFacts, variable: str) -> str:
    if variable in process.env:
        return process.env[variable].lstrip("=")
    return f"as the host's {variable} says" if variable in facts.variables else "as the backend chooses"


def warnings(request: Request, seen: Mapping[str, HostFacts], is_mixed: bool = False) -> list[str]:
    """Where GPUs stay idle though the user may well count on them. Hosts with one reason share a line.

    ``is_mixed`` says that the hosts that were not asked differ from these in having GPUs.
    """
    alike: dict[str, list[str]] = {}
    for name, facts in seen.items():
        if why := idle_gpus(request, facts) or _unlike_others(request, facts, seen, is_mixed):
            alike.setdefault(why, []).append(name)
    sequel = "the job runs on CPUs, with gloo" if request.backend == "auto" else "the job has no GPU there"
    return [f"{sequel}. {fold_names(names)}: {why}" for why, names in alike.items()]


def fleeting_folders(request: Request, seen: Mapping[str, HostFacts]) -> list[str]:
    """Without a shipped folder, the user has chosen where the job writes."""
    names = [name for name, facts in seen.items() if facts.is_fleeting]
    if not (names and request.env.sync):
        return []
    return [
        f"on {fold_names(names)} the job's copy lies in the container, and ends with it: its outputs, its "
        "kept folders and its uv environment too. Mount your home, as with -v $HOME:$HOME -e HOME"
    ]


def idle_gpus(request: Request, facts: HostFacts) -> str | None:
    """Why a host's GPUs are lost to a job that has left the choice to launchlib, with the remedy."""
    if request.backend != "auto":
        # With no backend, or with one rank for each GPU, the job goes by the count all the same.
        goes_by_count = request.backend is None or any(host.slots is None for host in request.hosts)
        return devices.breakdown(facts) if goes_by_count else None
    if facts.gpus and devices.is_cpu_build(facts) and not facts.torch_has_xpu:
        return (
            f"torch {facts.torch_version} is a CPU build, and cannot use the {counted(facts.gpus, 'GPU')}. "
            "Install a CUDA build, or choose backend='gloo'"
        )
    if facts.gpus and (ranks := needs.too_many_ranks(request, request.lead_role, facts)):
        return (
            f"nccl needs a GPU for each of the {ranks} ranks, and there {'is' if facts.gpus == 1 else 'are'} "
            f"{facts.gpus}. Lower the slots, or choose backend='gloo'"
        )
    return devices.absence(facts)


def _unlike_others(
    request: Request, facts: HostFacts, seen: Mapping[str, HostFacts], is_mixed: bool
) -> str | None:
    if request.backend == "auto" and not facts.gpus and (is_mixed or any(f.gpus for f in seen.values())):
        return "no GPU is visible, though other hosts have some. Leave it out, or choose backend='gloo'"
    return "another host has no GPU that it can use, and says why in its own output" if is_mixed else None
