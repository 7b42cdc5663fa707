"""What slurmctld says about a job. Its variables change from release to release, and may be another job's."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping

import attrs

from launchlib.spec.hostfiles import parse_hosts
from launchlib.spec.ranges import fold_names

#: For scontrol. Its own times are in the cluster's zone, and do not say which that is.
VARIABLES = {"SLURM_TIME_FORMAT": "%s"}


class Unanswered(Exception):
    """scontrol has failed, for this reason."""


@attrs.frozen
class AllocatedNode:
    """``group`` is its component of a heterogeneous job.

    A step inherits the job's request for GPUs, which fits one task on one node only if it is per node. For
    any other request, ``gpu_option`` is what the step has to ask for.
    """

    group: int | None = None
    gpu_option: str | None = None


@attrs.frozen
class SlurmJob:
    """While it waits, ``reason`` says why, and ``start`` is Slurm's estimate as a Unix time."""

    name: str
    state: str
    nodes: Mapping[str, AllocatedNode]
    reason: str = ""
    start: float | None = None

    @property
    def is_waiting(self) -> bool:
        """In the queue, or for nodes that boot or run their prolog."""
        is_in_prolog = self.state == "RUNNING" and self.reason == "Prolog"
        return is_in_prolog or self.state.startswith(("PENDING", "CONFIGURING", "REQUEUE"))

    @property
    def is_heterogeneous(self) -> bool:
        return any(node.group is not None for node in self.nodes.values())

    @property
    def size(self) -> dict[str, str]:
        """As the variables of a step on all nodes."""
        return {
            **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), str(len(self.nodes))),
            **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), fold_names(list(self.nodes))),
        }


def question(job: str) -> list[str]:
    return ["scontrol", "--details", "show", "job", job]


def ask(job: str, environ: Mapping[str, str]) -> SlurmJob:
    argv, environ = question(job), {**environ, **VARIABLES}
    try:
        ended = subprocess.run(
            argv, env=environ, capture_output=True, text=True, errors="replace", timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unanswered(str(error)) from None
    if ended.returncode:
        raise Unanswered(ended.stderr.strip())
    return parse(job, ended.stdout)


def parse(job: str, details: str) -> SlurmJob:
    """For the id that an array shares with its last task, scontrol lists all of its tasks."""
    records = re.split(r"^(?=JobId=)", details, flags=re.M)
    own = [record for record in records if job in (_field(record, "JobId"), _field(record, "HetJobId"))]
    if not own:
        raise Unanswered(f"its answer is about something else: {details.strip()[:200]}")
    nodes = {}
    for record in own:
        group, gpus = _field(record, "HetJobOffset"), gpus_by_node(record)
        must_ask = re.search(r"\b(TresPer(Job|Task|Socket)=\S*gpu|NtasksPerTRES[=:][1-9])", record)
        state = _field(record, "JobState")
        if must_ask and state == "RUNNING" and not any(gpus.values()):
            raise Unanswered("it lists no GPUs on any node, though the job asked for some")
        # Where a job's total is spread unevenly, 22.05 refuses --gres on the larger node, and 24.11 waits for
        # ever with --gpus on the smaller. The former spells it gres:gpu.
        form = "--gres=gpu:" if re.search(r"\bTresPerJob=\S*gres/gpu", record) else "--gpus="
        for name, count in gpus.items():
            option = f"{form}{count}" if count else "--gres=none"
            nodes[name] = AllocatedNode(int(group) if group else None, option if must_ask else None)
    name = own[0].partition("\n")[0].partition(" JobName=")[2]
    state, reason, start = (_field(own[0], field) for field in ("JobState", "Reason", "StartTime"))
    reason = "" if reason == "None" else reason.replace("_", " ")
    return SlurmJob(name, state, nodes, reason, float(start) if start.isdecimal() else None)


def _field(record: str, name: str) -> str:
    found = re.search(rf"(?<!\S){name}=(\S*)", record)
    return found[1] if found else ""


def gpus_by_node(details: str) -> dict[str, int]:
    """From lines such as ``Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:3(IDX:0-1,4)``."""
    counts = {}
    for nodes, resources in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", details, re.M):
        count = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:(),]+|:\(null\))?:([0-9]+)(?=[(,]|$)", resources)))
        counts.update(dict.fromkeys((host.name for host in parse_hosts([nodes])), count))
    return counts
