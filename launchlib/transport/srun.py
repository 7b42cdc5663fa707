"""The Slurm step that carries one node's agent."""

from __future__ import annotations

import re
import subprocess
import threading
from collections.abc import Mapping, Sequence

from launchlib.errors import HostError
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

# Slurm sends `sbatch --signal` to every process of a step, and it is meant for the ranks. Without cgroups, a
# step that has none of a node's GPUs sees them all, though they are other jobs'.
_ON_THE_NODE = """
trap '' USR1 USR2
if [ -z "$CUDA_VISIBLE_DEVICES$SLURM_STEP_GPUS" ] && command -v nvidia-smi >/dev/null; then
  case $(sinfo --noheader --nodes="$SLURMD_NODENAME" --format=%G 2>/dev/null) in
    *gpu*) export CUDA_VISIBLE_DEVICES=;;
  esac
fi
exec "$@"
"""


def has_started(nodes: Sequence[str], environ: Mapping[str, str]) -> bool:
    """Whether this process is a task of a step that runs on all of ``nodes``."""
    listed = environ.get("SLURM_STEP_NODELIST")
    return bool(listed and {host.name for host in parse_hosts([listed])}.issuperset(nodes))


class Steps:
    """Makes the steps of the job that ``environ`` describes. Thread-safe."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = dict(environ)
        self._gpus: dict[str, int] | None = None
        self._lock = threading.Lock()

    def step(self, node: str, argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """The command that runs ``argv`` with all that the job has on ``node``, and its environment."""
        withheld = {name: value for name, value in self._environ.items() if matches(name, _NOT_FOR_THE_AGENT)}
        command = [
            *("srun", "--job-name=launchlib", "--nodes=1", "--ntasks=1", f"--nodelist={node}", "--overlap"),
            *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--unbuffered", *self._gpu_options(node)),
            # Scripts read some of them, such as SLURM_CPUS_PER_TASK, so the node gets them back.
            *("/usr/bin/env", *(f"{name}={value}" for name, value in withheld.items())),
            *("/bin/sh", "-c", _ON_THE_NODE, "launchlib", *argv),
        ]
        return command, {name: value for name, value in self._environ.items() if name not in withheld}

    def _gpu_options(self, node: str) -> list[str]:
        """A step inherits the job's request, which fits one task on one node only if it is per node."""
        if not self._environ.keys() & {"SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET"}:
            return []
        with self._lock:
            if self._gpus is None:
                self._gpus = gpus_by_node(self._describe_job(node))
        return [f"--gpus={count}" if (count := self._gpus.get(node)) else "--gres=none"]

    def _describe_job(self, node: str) -> str:
        argv = ["scontrol", "--details", "show", "job", self._environ.get("SLURM_JOB_ID", "")]
        try:
            ended = subprocess.run(
                argv, env=self._environ, capture_output=True, text=True, errors="replace", timeout=120
            )
            why = ended.stderr.strip() if ended.returncode else None
        except (OSError, subprocess.TimeoutExpired) as error:
            why = str(error)
        if why is not None:
            remedy = "Ask for them with --gpus-per-node, which needs no scontrol"
            raise HostError({node: f"scontrol cannot say which GPUs the job has here: {why}. {remedy}"})
        return ended.stdout


def gpus_by_node(details: str) -> dict[str, int]:
    """From lines such as ``Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:3(IDX:0-1,4)``."""
    counts = {}
    for nodes, resources in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", details, re.M):
        count = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:(),]+)?:([0-9]+)(?=[(,]|$)", resources)))
        counts.update(dict.fromkeys((host.name for host in parse_hosts([nodes])), count))
    return counts
