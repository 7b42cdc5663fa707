"""Kubeflow's TrainJob, PyTorchJob and MPIJob."""

from __future__ import annotations

import re

import attrs

from launchlib.errors import SpecError
from launchlib.spec.brackets import MAX_HOSTS
from launchlib.spec.host import Host, Share
from launchlib.spec.hostfiles import parse_hosts, read_hosts
from launchlib.spec.schedulers.base import (
    Allocation,
    Environ,
    around,
    first_set,
    host_name,
    integer,
    is_a_rank,
    node_count,
    node_rank,
    required,
    worker_pod,
)
from launchlib.spec.textfile import read_text

_TORCH_PORT, _PYTORCH_JOB_PORT = 29500, 23456
# Each MPI's variable for its default host file, and the one for the slots that the file leaves out.
_HOST_FILES = {
    "OMPI_MCA_orte_default_hostfile": "OMPI_MCA_orte_set_default_slots",
    "PRTE_MCA_prte_default_hostfile": "PRTE_MCA_prte_set_default_slots",
    "I_MPI_HYDRA_HOST_FILE": "I_MPI_PERHOST",
    "HYDRA_HOST_FILE": "",
}


def read_torch_job(environ: Environ) -> Allocation | None:
    """From torchrun's own variables."""
    if not (nodes := environ.get("PET_NNODES", "").strip()):
        return None
    fixed = re.fullmatch(r"([1-9][0-9]{0,8})(:\1)?", nodes)
    if not fixed or int(fixed[1]) > MAX_HOSTS:
        raise SpecError(f"PET_NNODES is {nodes!r}; give the job a fixed number of pods, up to {MAX_HOSTS:,}")
    count = int(fixed[1])
    if count == 1:
        return Allocation((Host("localhost", _slots(environ)),))
    if not first_set(environ, "PET_MASTER_ADDR"):
        if _has_master(environ):
            return _around_master(environ, count)
        if first_set(environ, "PET_RDZV_ENDPOINT"):
            return _workers_alone(environ, count)
    leader, port = required(environ, "PET_MASTER_ADDR"), _port(environ, "PET_MASTER_PORT")
    share = Share(node_rank(environ, "PET_NODE_RANK", count), port)
    return around(leader, count, share, "pod", _slots(environ))


def read_plain_torch_job(environ: Environ) -> Allocation | None:
    """Up to 1.6 the operator describes each pod as if it were one rank."""
    if not (_has_master(environ) and first_set(environ, "WORLD_SIZE")):
        return None
    count = node_count(environ, "WORLD_SIZE")
    return _around_master(environ, count) if count > 1 else None


def _has_master(environ: Environ) -> bool:
    if is_a_rank(environ) or not (first_set(environ, "MASTER_ADDR") and first_set(environ, "RANK")):
        return False
    # Outside Kubernetes, that address was set by hand for processes on this machine.
    return not _is_loopback(environ["MASTER_ADDR"]) or "KUBERNETES_SERVICE_HOST" in environ


def _is_loopback(address: str) -> bool:
    return address.strip().lower() in ("localhost", "::1") or address.strip().startswith("127.")


def _around_master(environ: Environ, count: int) -> Allocation:
    leader, rank = required(environ, "MASTER_ADDR"), node_rank(environ, "RANK", count)
    if _is_loopback(leader):
        if rank:
            raise SpecError(f"RANK is {rank}, so MASTER_ADDR must be the first pod's address, not {leader}")
        leader = host_name(environ)  # Some operators say "localhost" to the first pod itself.
    return around(leader, count, Share(rank, _port(environ, "MASTER_PORT")), "pod", _slots(environ))


def _workers_alone(environ: Environ, count: int) -> Allocation:
    """An ``elasticPolicy`` gives no pod a rank. Its endpoint is the first worker, or else an etcd."""
    instead = "set PET_NODE_RANK from the pod's label training.kubeflow.org/replica-index"
    if environ.get("PET_RDZV_BACKEND", "").strip().startswith("etcd"):
        leader, rank = worker_pod(environ, count, f"{instead}, and set PET_MASTER_ADDR to the first pod")
        return around(leader, count, Share(rank, _PYTORCH_JOB_PORT), "pod", _slots(environ))
    endpoint = required(environ, "PET_RDZV_ENDPOINT")
    if not (found := re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::([0-9]{1,5}))?", endpoint)):
        raise SpecError(f"PET_RDZV_ENDPOINT should look like job-worker-0:23456 but is {endpoint!r}")
    if first_set(environ, "PET_NODE_RANK"):
        rank = node_rank(environ, "PET_NODE_RANK", count)
    else:
        rank = worker_pod(environ, count, instead)[1]
    share = Share(rank, int(found[3] or _TORCH_PORT))
    return around(found[1] or found[2], count, share, "pod", _slots(environ))


def _slots(environ: Environ) -> int | None:
    by_device = environ.get("PET_NPROC_PER_NODE", "").strip().lower() in ("", "auto", "gpu", "cpu", "xpu")
    return None if by_device else integer(environ, "PET_NPROC_PER_NODE")


def _port(environ: Environ, name: str) -> int:
    return integer(environ, name) if first_set(environ, name) else _TORCH_PORT


def read_mpi_job(environ: Environ) -> Allocation | None:
    """The launcher pod is told mpirun's default host file, and reaches the workers over SSH."""
    name = first_set(environ, *_HOST_FILES)
    if not name or environ[name] == "none" or is_a_rank(environ):
        return None
    text = read_text(environ[name], f"file in {name}")
    if text.strip() and not parse_hosts([text]):  # Open MPI ships one that has only comments.
        return None
    for shell in (environ.get("OMPI_MCA_plm_rsh_agent", ""), environ.get("I_MPI_HYDRA_BOOTSTRAP_EXEC", "")):
        if "kubexec" in shell:
            raise SpecError(
                f"this MPIJob's workers run no sshd, and are reached through {shell}; "
                "use the MPIJob of kubeflow.org/v2beta1, a PyTorchJob or a TrainJob"
            )
    hosts = read_hosts(environ[name])
    if environ.get(slots := _HOST_FILES[name], "").strip().isdigit():
        hosts = tuple(attrs.evolve(host, slots=host.slots or integer(environ, slots)) for host in hosts)
    return Allocation(hosts)
