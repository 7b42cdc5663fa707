"""Nodes to ask Slurm for, and the sbatch command that does so."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

import attrs

from launchlib.errors import SpecError
from launchlib.spec.brackets import MAX_HOSTS
from launchlib.spec.host import Host, check_number
from launchlib.spec.hostfiles import parse_hosts
from launchlib.spec.schedulers.slurm import to_srun_options
from launchlib.spec.state import restorable
from launchlib.spec.via import _to_options

MOST_RUNS = 100  # Of a detached job, however often Slurm itself is to blame.
_WARNING_SECONDS = 120
_OWN_SBATCH_OPTIONS = {
    "--nodes -N": "use Slurm(nodes=...)",
    "--array -a": "for many jobs, use a pool",
    "--wrap --wait -W --test-only --quiet -Q --help -h --usage --version -V": "leave it out",
    ":": "for a heterogeneous job, submit it yourself and pass its job_id",
}
_OF_A_NEW_JOB = "gpus_per_node cpus_per_node memory time partition account options"
# Each is as sbatch takes it, so that what the site's manual says can be copied.
_FORMS = {
    "gpus_per_node": (r"([\w.-]+:)?[0-9]{1,4}", "a number, or text such as 'a100:8'"),
    "memory": (r"(?i)[0-9]{1,15}([KMGT]B?)?", "text such as '64G', or a number of megabytes"),
    "time": (
        r"(?i)([0-9]{1,5}-)?[0-9]{1,9}(:[0-9]{1,9}){0,2}|infinite|unlimited",
        "text such as '4:00:00' or '2-0', or a number of minutes",
    ),
    "partition": (r"\S+", "a name"),
    "account": (r"\S+", "a name"),
    "job_id": (r"[1-9][0-9]{0,17}", "a number, as in SLURM_JOB_ID"),
}
# The owner of the nodes cancels the job. Should it die with its machine, the job has to end by itself.
# Slurm sends `sbatch --signal` here too. An answer that lacks even this script's own step says nothing, and
# must end no training.
_HOLDING = """\
#!/bin/sh
# Holds the nodes for as long as there is a step on any of them.
trap '' USR1 USR2
idle=0
while [ "$idle" -lt {looks} ]; do
  sleep {pause}
  case $(scontrol --all show step "$SLURM_JOB_ID") in
    *"StepId=$SLURM_JOB_ID."[0-9]*) idle=0 ;;
    *"StepId=$SLURM_JOB_ID.batch"*) idle=$((idle + 1)) ;;
  esac
done
"""


def _to_sbatch_options(given: str | Iterable[str]) -> tuple[str, ...]:
    words = _to_options(given)
    if words and not words[0].startswith("-"):
        raise SpecError(f"sbatch's options begin with a dash, and it would take {words[0]!r} for the script")
    for word in words:
        flag = word.partition("=")[0] if word.startswith("--") else word[:2]
        for flags, remedy in _OWN_SBATCH_OPTIONS.items():
            if flag in flags.split():
                raise SpecError(f"launchlib cannot pass {flag} to sbatch; {remedy}")
    return words


def _to_login(given: str | Host | None) -> Host | None:
    if given is None or isinstance(given, Host):
        return given
    hosts = parse_hosts([given]) if isinstance(given, str) and given.strip() else ()
    if len(hosts) != 1:
        raise SpecError(f"login must be one host, such as 'me@cluster', not {given!r}")
    if hosts[0].slots:
        raise SpecError(
            f"login runs no ranks, so {given!r} has no slots; for a port, use Host(name, port=...)"
        )
    return hosts[0]


@restorable
@attrs.frozen(repr=False)
class Slurm:
    """Asks Slurm's queue for nodes, in place of a list of hosts: ``Launcher(Slurm(nodes=2, ...))``.

    They are held for as long as the job, session or cluster lasts. What you leave None is up to the site.

    Args:
        nodes: How many to ask for.
        slots: The ranks on each. None means one for each of its GPUs, or else 1.
        gpus_per_node: A count, or a type and a count, such as ``"a100:8"``.
        cpus_per_node: The CPUs on each node, for all its ranks together.
        memory: For each node, such as ``"64G"``. A number is megabytes.
        time: The limit, such as ``"4:00:00"``. A number is minutes.
        partition, account: As for sbatch.
        options: More options for sbatch, as text or a list of words.
        srun_options: Options for the srun that reaches each node.
        login: The host to submit from, over SSH, such as ``"me@cluster"``. None means this machine.
        job_id: Joins a job that exists, with all its nodes unless ``nodes`` is above 1. That job is never
            released. It has its resources already, so none can be asked for beside it.
        requeues: How often a detached job is queued again after its time limit. With 0 it never is, not even
            after preemption or a failed node.
    """

    nodes: int = 1
    slots: int | None = attrs.field(default=None, kw_only=True)
    gpus_per_node: int | str | None = attrs.field(default=None, kw_only=True)
    cpus_per_node: int | None = attrs.field(default=None, kw_only=True)
    memory: int | str | None = attrs.field(default=None, kw_only=True)
    time: int | str | None = attrs.field(default=None, kw_only=True)
    partition: str | None = attrs.field(default=None, kw_only=True)
    account: str | None = attrs.field(default=None, kw_only=True)
    options: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_to_sbatch_options)
    srun_options: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=to_srun_options)
    login: Host | None = attrs.field(default=None, kw_only=True, converter=_to_login)
    job_id: int | str | None = attrs.field(default=None, kw_only=True)
    requeues: int = attrs.field(default=3, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_number("nodes", self.nodes, 1, MAX_HOSTS)
        check_number("requeues", self.requeues, 0, MOST_RUNS - 1)
        for name in ("slots", "cpus_per_node"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 1)
        for name, (pattern, form) in _FORMS.items():
            value = getattr(self, name)
            fits = (
                type(value) in (int, str) and str(value).isprintable() and re.fullmatch(pattern, str(value))
            )
            if value is not None and not fits:
                raise SpecError(f"{name} must be {form}, not {value!r}")
        unused = [name for name in _OF_A_NEW_JOB.split() if getattr(self, name) not in (None, ())]
        if self.job_id and unused:
            raise SpecError(
                f"job {self.job_id} has its resources already, so {', '.join(unused)} would have no effect "
                "beside job_id; to use a part of the job, give nodes or slots"
            )
        if self.cpus_per_node and re.search(r"--n?tasks-per-node[= ](?!1\b)", " ".join(self.options)):
            raise SpecError("each task would get all of cpus_per_node; for --ntasks-per-node, use slots")

    @property
    def _gpus(self) -> int:
        return int(str(self.gpus_per_node or 0).rpartition(":")[2])

    @property
    def _stand_ins(self) -> list[str]:
        """The names of the nodes, until Slurm has chosen them."""
        return [f"slurm-{number + 1}" for number in range(self.nodes)]

    def _sbatch(self, *ours: str) -> list[str]:
        """Not #SBATCH lines: a variable such as SBATCH_PARTITION would win over those."""
        asked = {
            "nodes": self.nodes,
            "gpus-per-node": self.gpus_per_node if self._gpus else None,
            "cpus-per-task": self.cpus_per_node,  # A job has one task on each node, unless it asks for more.
            "mem": self.memory,
            "time": self.time,
            "partition": self.partition,
            "account": self.account,
        }
        resources = (f"--{name}={value}" for name, value in asked.items() if value is not None)
        return ["sbatch", "--parsable", "--job-name=launchlib", *ours, *resources, *self.options]

    def _holding(self, lease: float) -> tuple[list[str], str]:
        """The command, and the script for its input, of a job that only holds the nodes."""
        pause = seconds_between_looks(lease)
        # The first step may come a look at the queue, a network fault and a login after the job's start.
        script = _HOLDING.format(pause=pause, looks=math.ceil(lease / pause) + 2)
        return self._sbatch("--no-requeue", "--output=/dev/null"), script

    def _running(self, output: str, commands: str) -> tuple[list[str], str]:
        """The same, of a job that runs its own controller. That reads in ``output`` why Slurm ends it."""
        lead = min(_WARNING_SECONDS, self._seconds // 4) or _WARNING_SECONDS
        ours = self._sbatch("--requeue" if self.requeues else "--no-requeue", f"--signal=B:USR1@{lead}")
        streams = [f"--{name}={output.replace('%', '%%')}" for name in ("output", "error")]
        return [*ours, *streams, "--open-mode=append"], f"#!/bin/sh\ntrap '' USR1 USR2\n{commands}\n"

    @property
    def _seconds(self) -> int:
        """Of the time limit; 0 if it has none, or is a day or more."""
        days, _, rest = str(self.time).rpartition("-")
        if not rest[0].isdecimal() or int(days or 0):
            return 0
        parts = rest.split(":")
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        return sum(int(part) * unit for part, unit in zip(parts, units, strict=False))

    def __repr__(self) -> str:
        fields = [field for field in attrs.fields(Slurm) if getattr(self, field.name) != field.default]
        return f"Slurm({', '.join(f'{field.name}={getattr(self, field.name)!r}' for field in fields)})"


def seconds_between_looks(lease: float) -> int:
    """How often a job that holds nodes sees whether they are in use."""
    return min(60, max(4, math.ceil(2 * lease)))


@attrs.frozen
class Standing:
    """A job in the queue has ``nodes`` once it runs. ``start`` is Slurm's estimate, as a Unix time.

    ``remarks`` are sbatch's, such as that the site has changed the request, and come only once.
    """

    job: str
    reason: str = ""
    start: float | None = None
    nodes: tuple[str, ...] = ()
    remarks: str = ""
