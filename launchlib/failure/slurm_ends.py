"""Why Slurm took a job's nodes away, from what it has said. No I/O.

Its state alone will not do. A job is merely COMPLETING for as long as any of its processes runs, PENDING once
it is requeued, and forgotten minutes after its end. So the words count too that srun and slurmstepd print.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Literal

import attrs

Why = Literal["time limit", "cancelled", "preempted", "requeued", "node failure", "memory", "unexplained"]

_FINAL_STATES: dict[str, Why] = {
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), "time limit"),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL"), "node failure"),
    **dict.fromkeys(("COMPLETED", "FAILED", "REVOKED"), "unexplained"),
    "CANCELLED": "cancelled",
    "PREEMPTED": "preempted",
    "OUT_OF_MEMORY": "memory",
}
_REASONS: dict[str, Why] = {"TimeLimit": "time limit", "NodeDown": "node failure"}
_WORDS: dict[str, Why] = {
    "CANCELLED AT .* DUE TO TIME LIMIT": "time limit",
    "CANCELLED AT .* DUE TO PREEMPTION": "preempted",
    "CANCELLED AT .* DUE TO NODE FAILURE|Node failure on ": "node failure",
    "CANCELLED AT .* DUE TO JOB REQUEUE": "requeued",
}
_MEMORY = re.compile(
    r"\S+ exceeded memory limit [^,\n]*|Exceeded job memory limit|Detected \d+ oom.kill event"
)
_TASK_MEMORY = re.compile(r"\S+: tasks? [\d,-]+: Out Of Memory")
_PHRASES: dict[Why, str] = {
    "time limit": "reached its time limit",
    "cancelled": "was cancelled, as by scancel",
    "preempted": "was preempted",
    "requeued": "was requeued, as by scontrol requeue",
    "node failure": "lost a node that failed",
    "memory": "ran out of memory",
    "unexplained": "has ended",
}


@attrs.frozen
class SlurmState:
    """What Slurm says of a job when asked. With no ``state`` it has forgotten the job."""

    state: str = ""
    reason: str = ""
    fields: Mapping[str, str] = attrs.field(factory=dict, eq=False)

    @classmethod
    def parse(cls, shown: str) -> SlurmState:
        """From ``scontrol show job``. The first line has the job's name, which may be any text."""
        fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", shown.partition("\n")[2])))
        if output := re.search(r"^ +StdOut=(.*)", shown, re.M):
            fields["StdOut"] = output[1]
        return cls(fields.get("JobState", ""), fields.get("Reason", ""), fields)

    @property
    def is_gone(self) -> bool:
        """Nothing of the job runs, and nothing will."""
        return not self.state or self.state in _FINAL_STATES

    @property
    def has_nodes(self) -> bool:
        return self.state in ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING")

    @property
    def is_preempted(self) -> bool:
        """Also while it runs on, for its partition's GraceTime."""
        return self.fields.get("PreemptTime", "None") != "None"

    @property
    def restarts(self) -> int:
        return int(self.fields.get("Restarts", 0))


@attrs.frozen
class SlurmEnd:
    """``is_final``: the nodes are gone, or going, so that no attempt can follow on them."""

    job: str
    why: Why
    detail: str = ""
    is_final: bool = True

    def __str__(self) -> str:
        detail = self.detail and f" ({self.detail})"
        remedy = "; ask for more, as with Slurm(memory=...) or --mem" if self.why == "memory" else ""
        return f"Slurm job {self.job} {_PHRASES[self.why]}{detail}{remedy}"


def ending(job: str, words: str, standing: SlurmState | None) -> SlurmEnd | None:
    """None if Slurm had no hand in it. With no ``standing``, Slurm could not be asked."""
    said = next((why for pattern, why in _WORDS.items() if re.search(pattern, words)), None)
    memory = _MEMORY.search(words) or _TASK_MEMORY.search(words)
    state = standing.state if standing else ""
    final = _FINAL_STATES.get(state)
    signs: list[Why | None] = [
        None if final == "unexplained" else final,
        said,
        "preempted" if standing and standing.is_preempted else None,
        _REASONS.get(standing.reason) if standing and state == "COMPLETING" else None,
        "memory" if memory and state != "COMPLETING" else None,
        final,
        "requeued" if state == "PENDING" else None,
        "cancelled" if state == "COMPLETING" or (not state and " CANCELLED AT " in words) else None,
        "unexplained" if standing and not state else None,
    ]
    if (why := next(filter(None, signs), None)) is None:
        return None
    node, limit = re.search(r"Node failure on (\S+)", words), standing and standing.fields.get("TimeLimit")
    details = {"time limit": limit, "node failure": node and node[1], "memory": memory and memory[0]}
    # With --no-kill a job goes on without a node, and a step may run out of memory alone.
    goes_on = why in ("node failure", "memory") and (standing.has_nodes if standing else why == "memory")
    return SlurmEnd(job, why, str(details.get(why) or ""), not goes_on)


def unexplained(job: str, standing: SlurmState, folder: str, output: str | None) -> str:
    """For a batch job that ended with no verdict. ``output`` is its last run's; None if it never had any."""
    remedy = (
        f"its nodes cannot write to {folder}. A detached job needs a folder that they share with the login "
        "host; set XDG_STATE_HOME there to one"
    )
    if standing.state and output is None:
        return f"Slurm job {job} ended without a trace, most likely because {remedy}"
    if output is None:
        return (
            f"Slurm has forgotten job {job}, which never started. It was cancelled in the queue, or {remedy}"
        )
    state = f"is {standing.state}" if standing.state else "has ended, and Slurm has forgotten why"
    said = "".join(f"\n  {line}" for line in output.splitlines()[-10:])
    return (
        f"Slurm job {job} {state}. launchlib's controller in it left no verdict{said and ', and said:'}{said}"
    )
