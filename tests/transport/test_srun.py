"""What releases and sites other than the tests' Slurm say. A script answers in scontrol's place."""

import os
import types

import pytest

from launchlib import SSH, HostError, HostSet, Policy
from launchlib.agent import login
from launchlib.controller.agents.bootstrap import Bootstrap
from launchlib.spec.access import Access
from launchlib.transport.reach import Reach
from launchlib.transport.slurm_job import gpus_by_node
from launchlib.transport.srun import Steps

JOB = {"SLURM_JOB_ID": "5", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NAME": "bash"}
DETAILS = """\
JobId=5 ArrayJobId=5 ArrayTaskId=1 JobName=my job
   JobState=RUNNING Reason=None Dependency=(null)
     Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:h100:2(IDX:0-1)
   TresPerTask=cpu=4,gres/gpu=1

JobId=6 ArrayJobId=5 ArrayTaskId=0 JobName=my job
   JobState=RUNNING Reason=None Dependency=(null)
     Nodes=n[2-3] CPU_IDs=8-11 Mem=0 GRES=gpu:h100:1(IDX:2)
   TresPerTask=cpu=4,gres/gpu=1
"""


@pytest.fixture
def step(tmp_path):
    """srun's options, the variables that the node gets back, and srun's own."""

    def make(environ, details=DETAILS, hosts=None):
        if details:
            (tmp_path / "details").write_text(details)
            (tmp_path / "scontrol").write_text(f"#!/bin/sh\nexec /bin/cat {tmp_path}/details\n")
            (tmp_path / "scontrol").chmod(0o755)
        steps = Steps({**environ, "PATH": os.fspath(tmp_path)}, hosts or HostSet("n[1-2]", srun=True))
        argv, env = steps.step("n2", ["agent"])
        start, end = argv.index("/usr/bin/env"), argv.index("/bin/sh")
        return argv[1:start], dict(word.split("=", 1) for word in argv[start + 1 : end]), env

    return make


def test_the_last_task_of_an_array_has_its_own_nodes_and_gpus(step):
    options, restored, _ = step(JOB)
    assert "--gpus=2" in options and restored["SLURM_JOB_NODELIST"] == "n[1-2]"


@pytest.mark.parametrize(("total", "option"), [("gres:gpu:4", "--gpus=2"), ("gres/gpu:4", "--gres=gpu:2")])
def test_a_share_of_the_jobs_gpus_is_asked_for_as_the_release_needs_it(step, total, option):
    assert option in step(JOB, DETAILS.replace("TresPerTask=cpu=4,gres/gpu=1", f"TresPerJob={total}"))[0]


def test_sruns_input_variables_reach_the_node_and_not_srun(step):
    inputs = dict.fromkeys(
        ["SRUN_OUTPUT", "SRUN_INPUT", "SLURM_TRES_PER_TASK", "SLURM_GPUS_HET_GROUP_1"], "x"
    )
    _, restored, env = step({**JOB, **inputs, "SRUN_CONTAINER": "bundle"})
    assert inputs.items() <= restored.items() and not inputs.keys() & env.keys()
    assert env["SRUN_CONTAINER"] == "bundle"


def test_nothing_of_the_callers_job_gets_into_another(step):
    caller = {**JOB, "SLURM_JOB_ID": "9", "SLURM_CPUS_PER_TASK": "3", "SLURM_CONF": "/etc/other.conf"}
    options, restored, env = step(caller, hosts=HostSet("n2", srun=True, slurm_job=5))
    assert "--jobid=5" in options and [name for name in env if "SLURM" in name] == ["SLURM_CONF"]
    assert restored["SLURM_JOB_NAME"] == "my job" and "SLURM_CPUS_PER_TASK" not in restored


def test_without_scontrol_only_gpus_per_node_will_do(step):
    options, restored, _ = step(JOB, details=None)
    assert not any("gpus" in option for option in options) and restored["SLURM_JOB_NAME"] == "bash"
    with pytest.raises(HostError, match="scontrol cannot say"):
        step({**JOB, "SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=1"}, details=None)


def test_gpus_in_an_unknown_notation_are_not_taken_for_none(step):
    with pytest.raises(HostError, match="lists no GPUs"):
        step({**JOB, "SLURM_GPUS": "4"}, DETAILS.replace("GRES=gpu:h100:2", "GRES=gres/gpu=2"))


def test_scontrols_other_ways_to_list_gpus():
    details = """
   JOB_GRES=gpu:a100:9
     Nodes=a[1,3] CPU_IDs=0-7,9 Mem=4096 GRES=gpu:a100:3(IDX:0-1,4),nic:2(IDX:0-1)
     Nodes=b CPU_IDs=0 Mem=0 GRES=gpu:3090:1(IDX:0),gpu:1g.5gb:2(IDX:1-2)
     Nodes=c CPU_IDs=0 Mem=0 GRES=
     Nodes=d CPU_IDs=0 Mem=0 GRES=gpu:(null):4(IDX:0-3)
"""
    assert gpus_by_node(details) == {"a1": 3, "a3": 3, "b": 3, "c": 0, "d": 4}


def test_a_step_that_is_late_is_explained_in_sruns_words():
    hosts = HostSet("n1", srun=True)
    program = Reach(Access(hosts, SSH(), Policy())).program(hosts[0])
    why = Bootstrap(program).why_late(330, "srun: Job 5 step creation temporarily disabled, retrying")
    assert why.startswith("Slurm did not start") and why.endswith("temporarily disabled, retrying")


def test_a_job_is_cancelled_though_slurmctld_is_down_for_ten_minutes(monkeypatch):
    slept, codes = [], []

    def scancel(argv, env):
        codes.append(int(sum(slept) < 600))
        return codes[-1], "", ""

    monkeypatch.setattr(login, "time", types.SimpleNamespace(monotonic=lambda: 0, sleep=slept.append))
    monkeypatch.setattr(login, "_run", scancel)
    duty = login.LoginDuty(None, grace=0)
    duty._owned.append(("5", {}))
    duty.close()
    assert codes[-1] == 0 and codes.count(0) == 1 and len(codes) < 20
