"""The Slurm step that carries one node's agent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from launchlib.spec.env import matches
from launchlib.spec.hostfiles import parse_hosts

# srun takes these as options. They describe the user's tasks, and would give the agent one task's part of the
# node, or the whole job's GPUs on one node, or would label or divert its streams.
# fmt: off
_NOT_FOR_THE_AGENT = (
    "SLURM_NTASKS*", "SLURM_NPROCS", "SLURM_DISTRIBUTION", "SLURM_HOSTFILE", "SLURM_ARBITRARY_NODELIST",
    "SLURM_GPUS", "SLURM_GPUS_PER_*", "SLURM_GPU_BIND", "SLURM_GRES*", "SLURM_STEP_GRES", "SLURM_TRES_*",
    "S*_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU", "SLURM_CPU_BIND*", "SLURM_HINT", "SLURM_MEM_*",
    "SLURM_EXACT", "SLURM_EXCLUSIVE", "SLURM_LABELIO", "SLURM_STD*MODE", "SLURM_PTY_*",
)
# fmt: on


def has_started(nodes: Sequence[str], environ: Mapping[str, str]) -> bool:
    """Whether this process is a task of a step that runs on all of ``nodes``."""
    listed = environ.get("SLURM_STEP_NODELIST")
    return bool(listed and {host.name for host in parse_hosts([listed])}.issuperset(nodes))


def step(node: str, argv: Sequence[str], environ: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The srun command that runs ``argv`` with all that the job has on ``node``, and srun's environment."""
    withheld = {name: value for name, value in environ.items() if matches(name, _NOT_FOR_THE_AGENT)}
    command = [
        *("srun", "--job-name=launchlib", "--nodes=1", "--ntasks=1", f"--nodelist={node}", "--overlap"),
        *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--unbuffered"),
        # Scripts read some of them, such as SLURM_CPUS_PER_TASK, so the node gets them back.
        *("/usr/bin/env", *(f"{name}={value}" for name, value in withheld.items()), *argv),
    ]
    return command, {name: value for name, value in environ.items() if name not in withheld}
