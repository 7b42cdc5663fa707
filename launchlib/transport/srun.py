"""The Slurm step that carries one node's agent."""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping, Sequence

from launchlib.errors import HostError
from launchlib.spec.env import matches
from launchlib.spec.hostfiles import parse_hosts
from launchlib.spec.hosts import HostSet
from launchlib.spec.schedulers.slurm import IN_OUR_STEP, job_id
from launchlib.transport import slurm_job
from launchlib.transport.slurm_job import AllocatedNode, SlurmJob

# fmt: off
# srun takes these as options. They describe the user's tasks, and would give the agent one task's part of the
# node, or the whole job's GPUs on one node, or would label or divert its streams, or copy its program.
_NOT_FOR_THE_AGENT = (
    "SLURM_NTASKS*", "SLURM_NPROCS", "SLURM_DISTRIBUTION", "SLURM_HOSTFILE", "SLURM_ARBITRARY_NODELIST",
    "SLURM_GPUS", "SLURM_GPUS_PER_*", "SLURM_GPU_BIND", "SLURM_GRES*", "SLURM_STEP_GRES", "SLURM_TRES_*",
    "SLURM_CPUS_PER_*", "SLURM_CPU_BIND*", "SLURM_HINT", "SLURM_MEM_*", "SLURM_EXACT", "SLURM_EXCLUSIVE",
    "SLURM_LABELIO", "SLURM_STD*MODE", "SLURM_PTY_*", "SLURM_SRUN_MULTI", "SLURM_BCAST*", "SLURM_SEND_LIBS",
    "SRUN_*",
)
_FOR_THE_AGENT = ("SRUN_CONTAINER*",)
# A step sets these to its own name and its one node.
_OF_THE_JOB = (
    "SLURM_JOB_NAME", "SLURM_JOB_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NODELIST", "SLURM_NODELIST",
    "SLURM_JOB_CPUS_PER_NODE",
)
# These say where Slurm is, or are the user's wishes for any job. The rest of SLURM_* belongs to one job.
_OF_NO_JOB = ("SLURM_CONF*", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_NETWORK", "SLURM_SPANK_*")
# The rest of what a job leaves in a shell, and what would change the next one.
_OF_SOME_JOB = (
    "SLURM*", "SBATCH_*", "SALLOC_*", "SCANCEL_*", IN_OUR_STEP,
    "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK",
)
# Sites tell people to put these in their start-up files. Inside a job, all but the first may be that job's.
_OF_THE_USER = ("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION", "SBATCH_WCKEY")
# fmt: on

# Slurm sends `sbatch --signal` to every process of a step, and it is meant for the ranks. SLURM_JOB_GPUS
# comes from the batch script's node. Without cgroups, a step that has none of a node's GPUs sees them all,
# though they are other jobs'.
_ON_THE_NODE = """
trap '' USR1 USR2
unset SLURM_JOB_GPUS
if [ -n "$SLURM_STEP_GPUS" ]; then
  export SLURM_JOB_GPUS="$SLURM_STEP_GPUS"
elif [ -z "$CUDA_VISIBLE_DEVICES" ]; then
  scontrol show node "$SLURMD_NODENAME" 2>/dev/null | grep -q '^ *Gres=.*gpu' && export CUDA_VISIBLE_DEVICES=
fi
exec "$@"
"""


def has_started(nodes: Sequence[str], environ: Mapping[str, str]) -> bool:
    """Whether this process is a task of a step that runs on all of ``nodes``."""
    listed = environ.get("SLURM_STEP_NODELIST")
    return bool(listed and {host.name for host in parse_hosts([listed])}.issuperset(nodes))


def outside_any_job(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables with which to submit a job and make its steps."""
    kept = (*_OF_NO_JOB, *(_OF_THE_USER[:1] if job_id(environ) else _OF_THE_USER))
    return {n: value for n, value in environ.items() if matches(n, kept) or not matches(n, _OF_SOME_JOB)}


class Steps:
    """Makes the steps of the job that ``hosts`` name, else of the one in ``environ``. Thread-safe.

    Without a description of the ``job``, it asks this machine's scontrol.
    """

    def __init__(self, environ: Mapping[str, str], hosts: HostSet, job: SlurmJob | None = None) -> None:
        self._id = hosts.slurm_job or job_id(environ)
        self._options = hosts.srun_options
        # A job's id is also exported by hand, and then comes alone.
        self._is_inside = self._id == job_id(environ) and "SLURM_JOB_NUM_NODES" in environ
        self._environ = {
            name: value
            for name, value in environ.items()
            if self._id == job_id(environ) or not name.startswith("SLURM_") or matches(name, _OF_NO_JOB)
        }
        self._environ.pop("SLURM_STEP_GPUS", None)  # Those of the caller's node.
        self._job = job
        self._lock = threading.Lock()

    def step(self, node: str, argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """The command that runs ``argv`` with all that the job has on ``node``, and its environment."""
        job = self._describe(node)
        place = job.nodes.get(node, AllocatedNode())
        withheld = {name: value for name, value in self._environ.items() if _is_withheld(name)}
        # Scripts read some of them, such as SLURM_CPUS_PER_TASK and SLURM_NNODES, so the node gets them back.
        restored = {**withheld, **self._variables_of(job), IN_OUR_STEP: self._id}
        command = [
            *("srun", f"--jobid={self._id}", "--job-name=launchlib", "--overlap"),
            *("--nodes=1", "--ntasks=1", f"--nodelist={node}"),
            *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--unbuffered"),
            *([] if place.group is None else [f"--het-group={place.group}"]),
            *([place.gpu_option] if place.gpu_option else []),
            *self._options,
            *("/usr/bin/env", *(f"{name}={value}" for name, value in restored.items())),
            *("/bin/sh", "-c", _ON_THE_NODE, "launchlib", *argv),
        ]
        return command, {name: value for name, value in self._environ.items() if name not in withheld}

    def _variables_of(self, job: SlurmJob) -> dict[str, str]:
        """The caller's own come first, since people rename a job to steer a framework."""
        own = {name: self._environ[name] for name in _OF_THE_JOB if name in self._environ}
        if job.is_heterogeneous:
            own.pop("SLURM_JOB_CPUS_PER_NODE", None)
        return {"SLURM_JOB_NAME": job.name, **own, **(job.size if job.nodes else {})}

    def _describe(self, node: str) -> SlurmJob:
        if self._id is None:  # srun would submit a new job for each node.
            remedy = f"Run this in an allocation that has the node, as with salloc --nodelist={node}"
            raise HostError({node: f"it is reached through srun, but SLURM_JOB_ID is not set. {remedy}"})
        with self._lock:
            try:
                self._job = self._job or slurm_job.ask(self._id, self._environ)
            except slurm_job.Unanswered as error:
                if not self._can_do_without_scontrol():
                    why = f"scontrol cannot say what Slurm job {self._id} has here: {error}"
                    raise HostError({node: why}) from None
                self._job = SlurmJob(self._environ.get("SLURM_JOB_NAME", ""), "RUNNING", {})
            job = self._job
            if job.state not in ("RUNNING", "CONFIGURING"):
                self._job = None
                raise HostError({node: f"Slurm job {self._id} is {job.state.lower()}, not running"})
            return job

    def _can_do_without_scontrol(self) -> bool:
        """Whether the job's variables show that a step inherits the right GPUs."""
        signs = ("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET", "SLURM_NTASKS_PER_GPU")
        is_plain = not self._environ.keys() & {*signs, "SLURM_HET_SIZE"}
        return self._is_inside and is_plain and "gpu" not in self._environ.get("SLURM_TRES_PER_TASK", "")


def _is_withheld(name: str) -> bool:
    plain = re.sub(r"_(HET|PACK)_GROUP_[0-9]+$", "", name)
    return matches(plain, _NOT_FOR_THE_AGENT) and not matches(plain, _FOR_THE_AGENT)
