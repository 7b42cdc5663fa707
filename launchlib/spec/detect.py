"""Reads the hosts that a scheduler has allotted to this process."""

from __future__ import annotations

import contextlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from launchlib.errors import SpecError
from launchlib.spec.host import Host, Share
from launchlib.spec.hostfiles import parse_hosts, read_hosts
from launchlib.spec.ranges import MAX_HOSTS
from launchlib.spec.textfile import read_text

SAGEMAKER_MASTER_PORT = 7777

# Slurm numbers the batch script, salloc's shell and adopted SSH logins as steps from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0

Environ = Mapping[str, str]


class Allocation(NamedTuple):
    hosts: tuple[Host, ...]
    share: Share | None = None
    srun: bool = False


_THIS_MACHINE = Allocation((Host("localhost"),))


def detect(environ: Environ) -> Allocation:
    schedulers: dict[str, Callable[[Environ], Allocation | None]] = {
        "Slurm": _slurm,
        "PBS": _pbs,
        "LSF": _lsf,
        "SageMaker": _sagemaker,
        "Kubeflow": _kubeflow,
    }
    for scheduler, read in schedulers.items():
        try:
            if allocation := read(environ):
                return allocation
        except SpecError as error:
            raise SpecError(f"cannot take the hosts from {scheduler}: {error}") from None
    return _THIS_MACHINE


def _required(environ: Environ, name: str) -> str:
    if not (value := environ.get(name, "").strip()):
        raise SpecError(f"{name} is not set; set it, or pass the hosts yourself")
    return value


def _integer(environ: Environ, name: str) -> int:
    value = _required(environ, name)
    if not re.fullmatch(r"-?[0-9]{1,18}", value):
        raise SpecError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def _share(environ: Environ, name: str, hosts: int, port: int) -> Share:
    node_rank = _integer(environ, name)
    if not 0 <= node_rank < hosts:
        raise SpecError(f"{name} is {node_rank}, but there are {hosts} hosts")
    return Share(node_rank, port)


def _slurm(environ: Environ) -> Allocation | None:
    nodes = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    if not nodes:
        return None
    if _is_in_step(environ):
        # Under `srun --pty bash` only task 0 has a terminal and lives on, so it drives the whole allocation.
        if not _is_in_terminal_step(environ):
            return _slurm_step(environ)
        if environ.get("SLURM_PROCID", "0") != "0":
            raise SpecError("srun --pty has started this program several times; leave out --pty")
    hosts = parse_hosts([nodes])
    if environ.get("SLURM_NTASKS") or environ.get("SLURM_NTASKS_PER_NODE"):
        name = "SLURM_TASKS_PER_NODE"
        if environ.get(name):
            tasks = _task_counts(environ, name, len(hosts))
        else:
            tasks = [_integer(environ, "SLURM_NTASKS_PER_NODE")] * len(hosts)
        # One task per node is how torchrun jobs ask for whole nodes: there the GPUs count.
        if set(tasks) != {1}:
            hosts = tuple(Host(host.name, count) for host, count in zip(hosts, tasks, strict=True) if count)
    return Allocation(hosts, srun=True)


def _is_in_step(environ: Environ) -> bool:
    """A batch job inherits the variables of the step that submitted it, so its slurmstepd has to tell."""
    if not (environ.get("SLURM_STEP_ID") and 0 <= _integer(environ, "SLURM_STEP_ID") < _FIRST_SPECIAL_STEP):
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


def _slurm_step(environ: Environ) -> Allocation:
    hosts = parse_hosts([_required(environ, "SLURM_STEP_NODELIST")])
    if environ.get("SLURM_STEP_TASKS_PER_NODE"):
        tasks = sum(_task_counts(environ, "SLURM_STEP_TASKS_PER_NODE", len(hosts)))
    else:
        tasks = _integer(environ, "SLURM_STEP_NUM_TASKS")
    if tasks > len(hosts):
        raise SpecError(
            f"srun has started this program {tasks} times on {len(hosts)} node(s), so the job would start "
            "several times; run the program without srun, or with srun --ntasks-per-node=1"
        )
    if len(hosts) == 1:
        return _THIS_MACHINE
    # The tasks cannot talk yet, so each derives the same port, below the ephemeral range.
    step = f"{_required(environ, 'SLURM_JOB_ID')}.{environ['SLURM_STEP_ID']}"
    port = 20000 + zlib.crc32(step.encode()) % 9000
    return Allocation(hosts, _share(environ, "SLURM_NODEID", len(hosts), port))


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


def _pbs(environ: Environ) -> Allocation | None:
    path = environ.get("PBS_NODEFILE")
    return _whole_hosts(host.name for host in read_hosts(path, "pbs")) if path else None


def _lsf(environ: Environ) -> Allocation | None:
    if words := environ.get("LSB_MCPU_HOSTS", "").split():
        if len(words) % 2 or not all(count.isdigit() for count in words[1::2]):
            raise SpecError(f"LSB_MCPU_HOSTS should look like 'a 4 b 2' but is {' '.join(words)!r}")
        return _whole_hosts(words[::2])
    names = environ.get("LSB_HOSTS", "").split()
    return _whole_hosts(names) if names else None


def _whole_hosts(names: Iterable[str]) -> Allocation:
    """PBS and LSF count cores, and a GPU node should not get a rank per core, so counts are dropped."""
    hosts = tuple(map(Host, dict.fromkeys(names)))
    # The job script runs on the first host, so a single host needs no SSH.
    return Allocation(hosts) if len(hosts) > 1 else _THIS_MACHINE


@attrs.frozen
class SageMakerResources:
    """What SageMaker tells a training container. The first of ``hosts`` is the leader."""

    hosts: tuple[str, ...]
    current_host: str
    network_interface_name: str
    current_instance_type: str


def read_sagemaker(environ: Environ) -> SageMakerResources | None:
    """From ``resourceconfig.json``, else from ``SM_*``; ``None`` outside SageMaker.

    The instance groups in ``SM_DISTRIBUTION_INSTANCE_GROUPS``, else all, train together. A host outside
    them gets its own group.
    """
    source = os.path.join(environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml", "input/config/resourceconfig.json")
    if os.path.exists(source):
        config = _json(source, read_text(source, "resource config"))
    elif environ.get("SM_RESOURCE_CONFIG"):
        source = "SM_RESOURCE_CONFIG"
        config = _json(source, environ[source])
    elif environ.get("SM_HOSTS"):
        source = "SM_HOSTS"
        config = {
            "hosts": _json(source, environ[source]),
            "current_host": _required(environ, "SM_CURRENT_HOST"),
            "network_interface_name": environ.get("SM_NETWORK_INTERFACE_NAME"),
            "current_instance_type": environ.get("SM_CURRENT_INSTANCE_TYPE"),
        }
    else:
        return None
    name = "SM_DISTRIBUTION_INSTANCE_GROUPS"
    groups = _json(name, environ.get(name) or "[]")
    try:
        hosts, current = _training_hosts(config, list(groups or ())), config["current_host"]
    except (KeyError, TypeError, AttributeError):
        raise SpecError(f"{source} needs current_host and a list of hosts") from None
    if not (isinstance(hosts, list) and all(isinstance(host, str) for host in hosts) and current in hosts):
        raise SpecError(f"{source}: the current host {current!r} is not in the list of hosts {hosts!r}")
    interface = config.get("network_interface_name") or "eth0"
    instance_type = config.get("current_instance_type") or "local"
    if not (isinstance(interface, str) and isinstance(instance_type, str)):
        raise SpecError(f"{source}: network_interface_name and current_instance_type must be text")
    return SageMakerResources(tuple(dict.fromkeys(hosts)), current, interface, instance_type)


def _training_hosts(config: Any, wanted: list[str]) -> Any:
    groups = config.get("instance_groups")
    if not groups:
        return config["hosts"]
    names = [group["instance_group_name"] for group in groups]
    if unknown := [name for name in wanted if name not in names]:
        raise SpecError(f"the job has no instance group {unknown[0]!r}, only {', '.join(names)}")
    chosen = [group for group in groups if not wanted or group["instance_group_name"] in wanted]
    own = [group for group in groups if config["current_host"] in group["hosts"]]
    return [host for group in (chosen if own and own[0] in chosen else own) for host in group["hosts"]]


def _json(source: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise SpecError(f"{source} is not valid JSON: {error}") from None


def _sagemaker(environ: Environ) -> Allocation | None:
    if (resources := read_sagemaker(environ)) is None:
        return None
    hosts = tuple(Host(name, interface=resources.network_interface_name) for name in resources.hosts)
    return Allocation(hosts, Share(resources.hosts.index(resources.current_host), SAGEMAKER_MASTER_PORT))


def _kubeflow(environ: Environ) -> Allocation | None:
    if not (nodes := environ.get("PET_NNODES", "").strip()):
        return None
    fixed = re.fullmatch(r"([1-9][0-9]{0,8})(:\1)?", nodes)
    if not fixed or int(fixed[1]) > MAX_HOSTS:
        raise SpecError(f"PET_NNODES is {nodes!r}; give the job a fixed number of pods, up to {MAX_HOSTS:,}")
    count = int(fixed[1])
    by_device = environ.get("PET_NPROC_PER_NODE", "").strip().lower() in ("", "auto", "gpu", "cpu", "xpu")
    slots = None if by_device else _integer(environ, "PET_NPROC_PER_NODE")
    if count == 1:
        return Allocation((Host("localhost", slots),))
    # A pod is told only the first pod's address. Nothing connects to the others by name.
    leader = _required(environ, "PET_MASTER_ADDR")
    names = [leader, *(f"pod-{rank}.invalid" for rank in range(1, count))]
    port = _integer(environ, "PET_MASTER_PORT") if environ.get("PET_MASTER_PORT") else 29500
    hosts = tuple(Host(name, slots) for name in names)
    return Allocation(hosts, _share(environ, "PET_NODE_RANK", count, port))
