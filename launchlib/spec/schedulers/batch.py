"""Schedulers that run the job script on the first host, and leave the others to SSH."""

from __future__ import annotations

from collections.abc import Iterable

from launchlib.errors import SpecError
from launchlib.spec.host import Host
from launchlib.spec.hostfiles import read_hosts
from launchlib.spec.schedulers.base import THIS_MACHINE, Allocation, Environ

# By a variable that only the scheduler sets: those that a login over SSH would lack.
_JOB_VARIABLES = {
    "PBS_NODEFILE": ("PBS_JOBID", "PBS_JOBNAME", "PBS_O_WORKDIR", "PBS_ARRAY_INDEX", "PBS_ARRAYID"),
    "LSB_JOBID": ("LSB_JOBID", "LSB_JOBNAME", "LS_SUBCWD", "LSB_JOBINDEX"),
    "PE_HOSTFILE": ("JOB_ID", "JOB_NAME", "SGE_O_WORKDIR", "SGE_TASK_ID"),
}


def job_variables(environ: Environ) -> dict[str, str]:
    """The job's id, name, folder and place in its array."""
    names = [name for sign, names in _JOB_VARIABLES.items() if environ.get(sign) for name in names]
    return {name: environ[name] for name in names if name in environ}


def read_pbs(environ: Environ) -> Allocation | None:
    path = environ.get("PBS_NODEFILE")
    return _whole_hosts(host.name for host in read_hosts(path, "pbs")) if path else None


def read_lsf(environ: Environ) -> Allocation | None:
    if words := environ.get("LSB_MCPU_HOSTS", "").split():
        if len(words) % 2 or not all(count.isdigit() for count in words[1::2]):
            raise SpecError(f"LSB_MCPU_HOSTS should look like 'a 4 b 2' but is {' '.join(words)!r}")
        return _whole_hosts(words[::2])
    names = environ.get("LSB_HOSTS", "").split()
    return _whole_hosts(names) if names else None


def read_grid_engine(environ: Environ) -> Allocation | None:
    path = environ.get("PE_HOSTFILE")
    return _whole_hosts(host.name for host in read_hosts(path, "slots")) if path else None


def _whole_hosts(names: Iterable[str]) -> Allocation:
    """These schedulers count cores, and a GPU node should not get a rank per core, so counts are dropped."""
    hosts = tuple(map(Host, dict.fromkeys(names)))
    # The job script runs on the first host, so a single host needs no SSH.
    return Allocation(hosts) if len(hosts) > 1 else THIS_MACHINE
