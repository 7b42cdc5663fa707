"""What the readers have in common."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from launchlib.errors import SpecError
from launchlib.spec.brackets import MAX_HOSTS
from launchlib.spec.host import Host, Share

Environ = Mapping[str, str]


class Allocation(NamedTuple):
    hosts: tuple[Host, ...]
    share: Share | None = None
    srun: bool = False
    slurm_job: str | None = None


THIS_MACHINE = Allocation((Host("localhost"),))


def first_set(environ: Environ, *names: str) -> str | None:
    """The first of these names that has a value."""
    return next((name for name in names if environ.get(name, "").strip()), None)


def required(environ: Environ, name: str) -> str:
    if not (value := environ.get(name, "").strip()):
        raise SpecError(f"{name} is not set; set it, or pass the hosts yourself")
    return value


def integer(environ: Environ, name: str) -> int:
    value = required(environ, name)
    if not re.fullmatch(r"-?[0-9]{1,18}", value):
        raise SpecError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def node_count(environ: Environ, name: str) -> int:
    if not 0 < (count := integer(environ, name)) <= MAX_HOSTS:
        raise SpecError(f"{name} is {count}, but a job has from 1 to {MAX_HOSTS:,} hosts")
    return count


def node_rank(environ: Environ, name: str, hosts: int) -> int:
    if not 0 <= (rank := integer(environ, name)) < hosts:
        raise SpecError(f"{name} is {rank}, but there are {hosts} hosts")
    return rank


def is_a_rank(environ: Environ) -> bool:
    """A launcher gives its ranks some of the variables that a platform gives its nodes."""
    return first_set(environ, "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK") is not None


def host_name(environ: Environ) -> str:
    return environ.get("HOSTNAME", "").strip() or os.uname().nodename


def worker_pod(environ: Environ, pods: int, instead: str) -> tuple[str, int]:
    """The first pod's name and this one's place, which some Kubeflow jobs give only by the pod's name."""
    name = host_name(environ)
    if not (found := re.fullmatch(r"(.+-worker)-([0-9]{1,9})(\..*)?", name)):
        raise SpecError(
            f"nothing says which node this is, and {name} is no pod named JOB-worker-N; {instead}"
        )
    if int(found[2]) >= pods:
        raise SpecError(f"this is {name}, but the job has only {pods} pods")
    return f"{found[1]}-0", int(found[2])


def around(leader: str, count: int, share: Share, kind: str, slots: int | None = None) -> Allocation:
    """For a node that is told only the first one's address. Nothing connects to the others by name."""
    names = [leader, *(f"{kind}-{rank}.invalid" for rank in range(1, count))]
    return Allocation(tuple(Host(name, slots) for name in names), share)
