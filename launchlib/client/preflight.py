"""Checks a launcher's hosts, and then runs one real all_reduce on those that passed."""

from __future__ import annotations

import time
from collections.abc import Sequence

import attrs

from launchlib.client.connection import Connection
from launchlib.client.job import Job
from launchlib.client.result import JobFailed, JobTimeout, Result
from launchlib.client.starter import Describer, Starter, access_for, with_nodes
from launchlib.display.echo import Silence
from launchlib.errors import HostError
from launchlib.jobstore import records
from launchlib.planning import hardware
from launchlib.planning.differences import with_warnings
from launchlib.planning.program import named_interpreter
from launchlib.planning.request import Request
from launchlib.protocol import control
from launchlib.report import Finding, HostReport, Report
from launchlib.spec.command import Argv
from launchlib.spec.policy import Policy, require_seconds
from launchlib.spec.ranges import counted, fold_names
from launchlib.spec.role import Work

# A command, since a function would need the caller's version of Python on the hosts.
_ALL_REDUCE = """\
import os

# For NCCL to say on stdout which network it takes, whatever the site's files ask for.
os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET,ENV", NCCL_DEBUG_FILE="")

import torch
import torch.distributed as dist

device = "cpu"
if {on_gpu}:
    device = "cuda"
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(os.environ["LAUNCHLIB_BACKEND"])
size = dist.get_world_size()
total = torch.tensor([dist.get_rank() + 1], dtype=torch.int64, device=device)
dist.all_reduce(total)
if total.item() != size * (size + 1) // 2:
    raise ArithmeticError("all_reduce says that the numbers 1 to %d add up to %d" % (size, total.item()))
dist.barrier()
dist.destroy_process_group()
"""
_REMEDY = "Ranks connect to each other on any TCP port: check the firewalls, or allow a longer timeout"


def check(launcher: Describer, command: Work | None, timeout: float) -> Report:
    require_seconds("the timeout of a check", timeout, 1)
    work = ["python", "-c", ""] if command is None else command
    request = launcher._request(work, elastic=None)
    connection = Connection.to_new_controller(access_for(request))
    try:
        launcher = with_nodes(launcher, request, connection)
        request = launcher._request(work, elastic=None)
        hosts = with_warnings(request, connection.ask(control.SurveyHosts(request=request, timeout=timeout)))
        if not any(host.ok for host in hosts):
            return Report(tuple(hosts), "not run, since no host is ready")
        if request.backend is None:
            return Report(tuple(hosts), "not run, since there is no backend")
        if lacking := [host.name for host in hosts if host.ok and not host.torch_version]:
            return Report(tuple(hosts), f"not run, since there is no torch on {fold_names(lacking)}")
        return _all_reduce(Starter(launcher, connection), _trial(request, hosts, timeout), hosts)
    finally:
        connection.close()


def _trial(request: Request, hosts: Sequence[HostReport], timeout: float) -> Request:
    """The user's job with another program. It keeps the id, so that it runs in the survey's shipped copy."""
    role = request.lead_role
    name = next(host.backend for host in hosts if host.ok)
    backend = next(backend for backend in request.backends_of(role) if backend.name == name)
    words = [named_interpreter(role.command) or "python", "-c", _ALL_REDUCE.format(on_gpu=backend.needs_gpus)]
    command = attrs.evolve(role.command, words=words) if isinstance(role.command, Argv) else Argv(words)
    bad = {host.name for host in hosts if not host.ok}
    return attrs.evolve(
        request,
        roles=(attrs.evolve(role, command=command, rank_env=None),),
        hosts=request.hosts - [host for host in request.hosts if host.name in bad],
        backend=backend,
        policy=Policy(timeout=timeout, grace=2, lease=request.policy.lease),
    )


def _all_reduce(starter: Starter, request: Request, hosts: Sequence[HostReport]) -> Report:
    began = time.monotonic()
    try:
        with Job(starter.launch(request, "launchlib check", watcher=Silence()), owns_job=True) as job:
            result = job.wait()
    except HostError as error:
        return _failed(hosts, "could not start", error.hosts)
    except JobTimeout as error:
        return _failed(hosts, f"failed: {error}\n{_REMEDY}", {})
    except JobFailed as error:
        host = error.cause.host
        return _failed(hosts, f"failed: {error}", {host: str(error.cause)} if host else {})
    hosts = [_with_transport(host, result) for host in hosts]
    records.remove_folder(result.log_dir)  # Ours, not the user's; those of a failure stay as evidence.
    plan, seconds = result.plan, time.monotonic() - began
    how = f"{request.backends_of(request.roles[0])[0].name} and {request.via_of(request.roles[0]).name}"
    ranks = f"{counted(plan.world_size, 'rank')} on {fold_names(plan.hosts)}"
    networks = " and ".join(dict.fromkeys(host.transport for host in hosts if host.transport))
    over = f", over {networks}" if networks else ""
    return Report(tuple(hosts), f"passed with {how}, {ranks}{over}, in {seconds:.1f} s")


def _with_transport(host: HostReport, result: Result) -> HostReport:
    """Within one host NCCL needs no network, so which one it took does not matter."""
    own = [process for process in result.plan.processes if process.host == host.name]
    if not own or len(result.plan.hosts) == 1:
        return host
    log = result.stdout(own[0].ranks.start, role=own[0].role)
    host = attrs.evolve(host, transport=hardware.transport(log))
    finding = hardware.on_sockets(host, log)
    return host._with_finding(finding) if finding else host


def _failed(hosts: Sequence[HostReport], how: str, blamed: dict[str, str]) -> Report:
    marked = (
        host._with_finding(Finding("all_reduce", blamed[host.name], True)) if host.name in blamed else host
        for host in hosts
    )
    return Report(tuple(marked), how, all_reduce_failed=True)
