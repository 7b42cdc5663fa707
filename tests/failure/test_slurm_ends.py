"""Slurm's words and states, as 22.05 gives them, and as later releases word an out-of-memory kill."""

import pytest

from launchlib.failure.slurm_ends import SlurmState, ending, unexplained

SHOWN = """JobId=7 JobName=my JobState=FAILED job
   JobState=COMPLETING Reason=TimeLimit Dependency=(null)
   Requeue=1 Restarts=2 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:16 TimeLimit=00:01:00 TimeMin=N/A
   PreemptEligibleTime=1798593434 PreemptTime=None
   Comment=Restarts=9
   StdOut=/home/a b/slurm.out
"""
RUNNING, COMPLETING, FORGOTTEN = SlurmState("RUNNING"), SlurmState("COMPLETING"), SlurmState()
STEP_MEMORY = "slurmstepd-n2: error: StepId=6.0 exceeded memory limit (158740480 > 104857600), being killed"


def cancelled(why=""):
    return f"srun: got SIGCONT\nslurmstepd-n2: error: *** STEP 7.0 ON n2 CANCELLED AT 01:17:06 {why}***\n"


def test_scontrols_answer_is_not_confused_by_a_jobs_own_text():
    state = SlurmState.parse(SHOWN)
    assert (state.state, state.restarts, state.is_preempted) == ("COMPLETING", 2, False)
    assert state.fields["StdOut"] == "/home/a b/slurm.out"
    assert str(ending("7", "", state)) == "Slurm job 7 reached its time limit (00:01:00)"


@pytest.mark.parametrize(
    ("words", "state", "why", "is_final"),
    [
        (cancelled(), COMPLETING, "cancelled", True),
        (cancelled(), FORGOTTEN, "cancelled", True),
        (cancelled(), None, "cancelled", True),
        (cancelled("DUE TO TIME LIMIT "), COMPLETING, "time limit", True),
        (cancelled("DUE TO TIME LIMIT "), FORGOTTEN, "time limit", True),
        (cancelled("DUE TO PREEMPTION "), SlurmState("PENDING"), "preempted", True),
        (cancelled("DUE TO PREEMPTION "), SlurmState("CANCELLED"), "cancelled", True),
        (cancelled("DUE TO JOB REQUEUE "), COMPLETING, "requeued", True),
        (cancelled("DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS "), COMPLETING, "node failure", True),
        ("srun: error: Node failure on n2", COMPLETING, "node failure", True),
        ("srun: error: Node failure on n2", RUNNING, "node failure", False),
        ("", SlurmState("RUNNING", "", {"PreemptTime": "1798593434"}), "preempted", True),
        ("", SlurmState("NODE_FAIL"), "node failure", True),
        ("", SlurmState("TIMEOUT"), "time limit", True),
        ("", SlurmState("OUT_OF_MEMORY"), "memory", True),
        (STEP_MEMORY, RUNNING, "memory", False),
        (STEP_MEMORY + cancelled(), SlurmState("CANCELLED"), "cancelled", True),
        ("srun: error: n1: task 0: Out Of Memory", None, "memory", False),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.", FORGOTTEN, "memory", True),
        (
            "slurmstepd: error: Detected 2 oom-kill event(s) in StepId=7.0.",
            SlurmState("FAILED"),
            "memory",
            True,
        ),
        ("", SlurmState("FAILED"), "unexplained", True),
        ("", FORGOTTEN, "unexplained", True),
    ],
)
def test_each_end_is_named(words, state, why, is_final):
    found = ending("7", words, state)
    assert (found.why, found.is_final) == (why, is_final)


@pytest.mark.parametrize(("words", "state"), [("", None), ("Killed", RUNNING), (cancelled(), RUNNING)])
def test_slurm_is_not_blamed_while_the_job_runs_on(words, state):
    assert ending("7", words, state) is None


def test_an_end_that_nobody_explains_is_not_guessed_at():
    assert "cancelled in the queue, or" in unexplained("7", FORGOTTEN, "/jobs/x", None)
    assert unexplained("7", SlurmState("FAILED"), "/jobs/x", "a\nb").endswith("and said:\n  a\n  b")
