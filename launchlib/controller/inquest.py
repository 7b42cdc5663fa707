"""Asks Slurm what has become of a job. ``failure/slurm_ends.py`` reads the answers."""

from __future__ import annotations

import asyncio
import subprocess
from collections.abc import Collection, Sequence

import attrs

from launchlib.controller.agents.link import Link
from launchlib.controller.agents.link_set import LinkSet, RunSlurm
from launchlib.controller.course import AttemptEnd
from launchlib.controller.waiting import within
from launchlib.errors import HostError
from launchlib.failure import Failure
from launchlib.failure.slurm_ends import SlurmEnd, SlurmState, ending
from launchlib.spec.ranges import fold_names

_ANSWER_SECONDS = 10.0  # Slurm's SIGKILL may be on its way.


async def run_here(argv: Sequence[str]) -> tuple[int, str, str]:
    try:
        ended = await asyncio.to_thread(
            subprocess.run, argv, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        return 127, "", str(error)
    return ended.returncode, ended.stdout, ended.stderr


async def standing_of(job: str, run: RunSlurm) -> SlurmState | None:
    """None if slurmctld does not answer."""
    code, shown, complaint = await run(["env", "SLURM_TIME_FORMAT=%s", "scontrol", "show", "job", job])
    if not code:
        standing = SlurmState.parse(shown)
        return standing if standing.state else None
    if "Invalid job id" not in complaint:
        return None
    # Many sites have no accounting.
    code, shown, _ = await run(["sacct", "-nPX", f"--jobs={job}", "--format=State,Timelimit"])
    state, _, limit = shown.strip().rpartition("\n")[2].partition("|")
    remembered = SlurmState(state.partition(" ")[0], "", {"TimeLimit": limit})
    return remembered if not code and remembered.is_gone else SlurmState()


async def standing_soon(job: str, run: RunSlurm) -> SlurmState | None:
    try:
        return await within(standing_of(job, run), _ANSWER_SECONDS)
    except HostError:
        return None


async def why_lost(link_set: LinkSet, links: Collection[Link], lost: Collection[str]) -> SlurmEnd | None:
    """For an attempt that has ``lost`` some of the nodes that it had ``links`` to."""
    if (job := link_set.slurm_job) is None:
        return None
    standing = await standing_soon(job, link_set.run_slurm or run_here)
    found = ending(job, "\n".join(link.last_words for link in links), standing)
    # Slurm takes minutes to give a node up. If all were silent, it is more likely we who were cut off.
    silent = [link.host.name for link in links if link.contact.lost and link.contact.lost.is_for_silence]
    if not found and silent and standing and (len(lost) < len(links) or len(links) == 1):
        return SlurmEnd(job, "node failure", f"{fold_names(silent)} stopped answering", is_final=False)
    return found


def explained(outcome: AttemptEnd, found: SlurmEnd) -> AttemptEnd:
    """What the hosts made of it adds nothing, but a rank may have had something to say."""
    host = next(iter(outcome.lost), None) if not found.is_final else None
    rest = [failure for failure in outcome.failures if failure.rank is not None and failure.traceback]
    return attrs.evolve(outcome, has_succeeded=False, failures=[Failure(reason=str(found), host=host), *rest])
