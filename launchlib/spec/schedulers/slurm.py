"""Slurm's allocations and steps."""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from launchlib.errors import SpecError
from launchlib.spec.host import Host, Share
from launchlib.spec.hostfiles import parse_hosts
from launchlib.spec.schedulers.base import (
    THIS_MACHINE,
    Allocation,
    Environ,
    first_set,
    integer,
    node_count,
    node_rank,
    required,
)
from launchlib.spec.via import _to_options

#: Holds the job's id in the steps that launchlib makes. A job that is submitted from there has another.
IN_OUR_STEP = "LAUNCHLIB_SLURM_JOB"
# Slurm numbers the batch script, salloc's shell and adopted SSH logins as steps from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# fmt: off
_OWN_SRUN_OPTIONS = (
    "jobid", "het-group", "nodes", "nodelist", "nodefile", "ntasks", "ntasks-per-node", "ntasks-per-gpu",
    "output", "input", "label", "pty", "multi-prog", "exclusive",
)
# fmt: on


def to_srun_options(given: str | Iterable[str]) -> tuple[str, ...]:
    """Words for the command line of each node's step."""
    words = _to_options(given)
    if words and not words[0].startswith("-"):
        raise SpecError(f"srun's options begin with a dash, and it would run {words[0]!r} as the program")
    for flag in (word.partition("=")[0] for word in words if word.startswith("-")):
        # srun takes any beginning of a long name for that name.
        if re.match("-[NnwFoil]", flag) or any(f"--{name}".startswith(flag) for name in _OWN_SRUN_OPTIONS):
            raise SpecError(
                f"launchlib decides srun's {flag}: it runs one task on each node, and talks to it"
            )
    return words


def job_id(environ: Environ) -> str | None:
    name = first_set(environ, "SLURM_JOB_ID", "SLURM_JOBID")
    return name and environ[name].strip()


def read(environ: Environ) -> Allocation | None:
    job, nodes = job_id(environ), first_set(environ, "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    if not nodes:
        if job:
            raise SpecError(
                f"SLURM_JOB_ID is {job}, but SLURM_JOB_NODELIST is not set. To use that job's nodes, "
                f"export SLURM_JOB_NODELIST=$(squeue -h -j {job} -o %N); to stay here, use the host localhost"
            )
        return None
    if job and environ.get(IN_OUR_STEP) == job:  # Else every rank would launch on every node.
        return THIS_MACHINE
    if _is_in_step(environ):
        # Under `srun --pty bash` only task 0 has a terminal and lives on, so it drives the whole allocation.
        if not _is_in_terminal_step(environ):
            return _step(environ)
        if environ.get("SLURM_PROCID", "0") != "0":
            raise SpecError("srun --pty has started this program several times; leave out --pty")
        # Under `srun --jobid`, only the older variable lists more than the shell's own node.
        if first_set(environ, "SLURM_NODELIST"):
            nodes = max(nodes, "SLURM_NODELIST", key=lambda name: len(parse_hosts([environ[name]])))
        # The shell's own step says nothing of the job's tasks.
        if environ.get("SLURM_STEP_NUM_TASKS") == "1":
            environ = {n: v for n, v in environ.items() if n not in ("SLURM_NTASKS", "SLURM_TASKS_PER_NODE")}
    parts = [_hosts(environ, "SLURM_JOB_NODELIST" + group, group) for group in _het_groups(environ)]
    hosts = tuple(host for part in parts for host in part) or _hosts(environ, nodes, "")
    if len({host.name for host in hosts}) < len(hosts):
        raise SpecError(
            "components of this heterogeneous job share a node; ask for whole nodes (--exclusive)"
        )
    return Allocation(hosts, srun=True, slurm_job=job)


def _het_groups(environ: Environ) -> list[str]:
    """The ending of each component's variables. The plain ones describe only the first component."""
    if not first_set(environ, "SLURM_HET_SIZE"):
        return []
    groups = [f"_HET_GROUP_{number}" for number in range(node_count(environ, "SLURM_HET_SIZE"))]
    ids = {environ.get("SLURM_JOB_ID" + group) for group in groups} - {None}
    is_inherited = ids and job_id(environ) not in ids  # From the job that submitted this one.
    return [] if is_inherited else groups


def _hosts(environ: Environ, nodes: str, group: str) -> tuple[Host, ...]:
    hosts = parse_hosts([required(environ, nodes)])
    if not first_set(environ, "SLURM_NTASKS" + group, "SLURM_NTASKS_PER_NODE" + group):
        return hosts
    if name := first_set(environ, "SLURM_TASKS_PER_NODE" + group):
        tasks = _task_counts(environ, name, len(hosts))
    else:
        tasks = [integer(environ, "SLURM_NTASKS_PER_NODE" + group)] * len(hosts)
    if set(tasks) == {1}:  # That is how torchrun jobs ask for whole nodes: there the GPUs count.
        return hosts
    return tuple(Host(host.name, count) for host, count in zip(hosts, tasks, strict=True) if count)


def _is_in_step(environ: Environ) -> bool:
    """A batch job inherits the variables of the step that submitted it, so its slurmstepd has to tell."""
    if not (environ.get("SLURM_STEP_ID") and 0 <= integer(environ, "SLURM_STEP_ID") < _FIRST_SPECIAL_STEP):
        return False
    with contextlib.suppress(OSError):
        parent = (_task_folder(environ) / "stat").read_bytes().rpartition(b")")[2].split()[1]
        return b".batch]" not in Path("/proc", parent.decode(), "cmdline").read_bytes()
    return True


def _is_in_terminal_step(environ: Environ) -> bool:
    """Steps started from the terminal inherit its variable, but their tasks read from srun through a pipe."""
    with contextlib.suppress(OSError):
        if (_task_folder(environ) / "fd/0").is_fifo():
            return False
    return bool(environ.get("SLURM_PTY_PORT"))


def _task_folder(environ: Environ) -> Path:
    return Path("/proc", environ.get("SLURM_TASK_PID") or "unknown")


def _step(environ: Environ) -> Allocation:
    hosts = parse_hosts([required(environ, "SLURM_STEP_NODELIST")])
    if environ.get("SLURM_STEP_TASKS_PER_NODE"):
        tasks = sum(_task_counts(environ, "SLURM_STEP_TASKS_PER_NODE", len(hosts)))
    else:
        tasks = integer(environ, "SLURM_STEP_NUM_TASKS")
    if tasks > len(hosts):
        raise SpecError(
            f"srun has started this program {tasks} times on {len(hosts)} node(s), so the job would start "
            "several times; run the program without srun, or with srun --ntasks-per-node=1"
        )
    if len(hosts) == 1:
        return THIS_MACHINE
    # The tasks cannot talk yet, so each derives the same port, below the ephemeral range.
    step = f"{required(environ, 'SLURM_JOB_ID')}.{environ['SLURM_STEP_ID']}"
    port = 20000 + zlib.crc32(step.encode()) % 9000
    # By name, since a heterogeneous step numbers its nodes by component, whatever the list's order is.
    names, own = [host.name for host in hosts], environ.get("SLURMD_NODENAME", "")
    place = names.index(own) if own in names else node_rank(environ, "SLURM_NODEID", len(hosts))
    return Allocation(hosts, Share(place, port))


def _task_counts(environ: Environ, name: str, hosts: int) -> list[int]:
    """``4(x2),1`` is 4, 4, 1."""
    counts: list[int] = []
    for item in environ[name].split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,6})\))?", item.strip())
        if not match:
            raise SpecError(f"{name} should look like 4(x2),1 but is {environ[name]!r}")
        counts += [int(match[1])] * int(match[2] or 1)
        if len(counts) > hosts:
            break
    if len(counts) != hosts:
        raise SpecError(f"{name} is {environ[name]!r}, which does not fit {hosts} node(s)")
    return counts
