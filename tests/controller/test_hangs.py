"""Real hangs, on two hosts. benchmarks/hangs.py has many more."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import hangs, wait_until
from support.commandline import launchlib

from launchlib import Job, JobFailed, JobTimeout, Notice, Policy, RankPaused

PRELUDE = """
import datetime, os, time, torch, torch.distributed as dist
dist.is_initialized() or dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=600))
rank, x = dist.get_rank(), torch.ones(1)
def load_batch(): time.sleep(600)
dist.barrier()
"""
HANG = "load_batch() if rank == 1 else dist.all_reduce(x)\n"
VERDICT = (
    r"rank 1 on node0 has not entered all_reduce \d, where 2 ranks have waited \d+ s; it is in load_batch"
)
# The ranks' clocks jump, so that nobody waits for a minute.
A_MINUTE_LATER = "time.time_ns = lambda now=time.time_ns: now() + 60 * 10**9\n"


@pytest.fixture(scope="module")
def cluster(shared_network):
    with hangs.connect(shared_network) as cluster:
        yield cluster


def three(cluster, **policy):
    return cluster.replace(hosts="node0:2,node1:1", policy=Policy(grace=0, **policy))


def python(code):
    return ["python", "-c", PRELUDE + code]


def test_planted_faults_are_traced_through_subgroups(cluster):
    faults = ["holds the GIL", "exits", "other shape", "other group", "slow"]
    cases = [hangs.Case(0, fault, "subgroups", 4, 3, 12 if fault == "slow" else 2) for fault in faults]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda case: hangs.first_accusation(cluster, case)[0], cases[::-1]))[::-1]
    assert all(map(hangs.is_right, cases, found)), found


@pytest.mark.filterwarnings("ignore:.*is not shared")
def test_hang_timeout_restarts_the_job_and_its_error_keeps_the_verdict(cluster):
    with pytest.raises(
        JobTimeout, match=rf"^a collective waited for 2 s .*hang_timeout\): {VERDICT}"
    ) as caught:
        three(cluster, hang_timeout=2, restarts=1).run(python(HANG))
    error = caught.value
    assert (error.result.attempts, error.diagnosis.kind, error.diagnosis.ranks) == (2, "missing", (1,))
    assert Job.attach(error.result.id).diagnose() == pickle.loads(pickle.dumps(error)).diagnosis


def test_a_long_wait_brings_a_warning_and_a_shell_gets_the_same_verdict(cluster):
    """The short ``group_timeout``, which the script overrides, only has launchlib ask sooner."""
    with pytest.warns(RuntimeWarning, match=VERDICT):
        job = three(cluster, group_timeout=4).start(python(A_MINUTE_LATER + HANG))
        warning = next(event for event in job.events() if isinstance(event, Notice) and event.warning)
        shown = launchlib("diagnose", job.id).stdout
        assert job.stop().state == "stopped"
    assert shown.startswith(f"missing: {warning.text[:40]}") and "rank 1 in load_batch" in shown


def test_the_backends_timeout_carries_a_mismatch_that_its_ranks_can_no_longer_tell(cluster):
    code = "other = dist.new_group(); dist.barrier(other) if rank == 1 else dist.all_reduce(x, group=other)"
    with pytest.raises(JobFailed, match="\nDiagnosis: the ranks disagree about collective 1") as caught:
        three(cluster, group_timeout=5).run(python(code))
    assert (caught.value.diagnosis.kind, caught.value.diagnosis.ranks) == ("mismatch", (1,))


def test_in_a_session_hang_timeout_ends_the_call_and_not_the_ranks(cluster):
    with three(cluster, hang_timeout=3).session() as session, ThreadPoolExecutor(1) as pool:
        session.execute(PRELUDE)
        assert session.diagnose().kind == "running"
        call = pool.submit(session.execute, HANG)
        assert wait_until(lambda: session.diagnose().ranks) == (1,)
        with pytest.raises(JobTimeout, match=f"hang_timeout.\n.*\nDiagnosis: {VERDICT}") as caught:
            call.result()
        assert caught.value.diagnosis.ranks == (1,) and len(session.stacks()) == 3


@pytest.mark.filterwarnings("ignore:launchlib")
def test_time_in_the_debugger_is_no_hang(cluster):
    code = "rank == 1 and breakpoint(); dist.barrier()"
    with three(cluster, hang_timeout=2).start(python(code)) as job:
        next(event for event in job.events() if isinstance(event, RankPaused))
        with job.debugger(1):
            wait_until(lambda: job.state != "running" or job.stacks()[0].collectives[0].age > 4)
        assert job.wait(60).ok
