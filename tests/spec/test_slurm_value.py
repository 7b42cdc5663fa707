"""Slurm(...) as a value: what it refuses, the sbatch text, and the names that stand in for its nodes."""

import json
import pickle
import shlex

import pytest

from launchlib import SSH, EnvSpec, Exec, Host, HostError, HostSet, Launcher, Policy, Slurm, SpecError
from launchlib.spec.access import Access

FULL = Slurm(
    2,
    gpus_per_node="a100:8",
    cpus_per_node=64,
    memory="480G",
    time="4:00:00",
    partition="gpu",
    account="lab",
    options="--qos=high --comment 'it is $HOME'",
    srun_options="--network=job_vni",
    login="me@cluster",
)


def test_the_plan_shows_what_sbatch_gets():
    plan = Launcher(FULL).plan("train.py")
    assert (plan.world_size, plan.hosts) == (16, ("slurm-1", "slurm-2"))
    command = shlex.split(next(line for line in str(plan).splitlines() if line.startswith("sbatch")))
    assert command[command.index("--nodes=2") : -1] == [
        *("--nodes=2", "--gpus-per-node=a100:8", "--cpus-per-task=64", "--mem=480G", "--time=4:00:00"),
        *("--partition=gpu", "--account=lab", "--qos=high", "--comment", "it is $HOME"),
    ]
    assert plan.sbatch in str(plan) and "#!/bin/sh" in plan.sbatch
    assert plan.to_dict()["sbatch"] == plan.sbatch
    assert "# Each node's srun also gets: --network=job_vni\n" in str(plan)


def test_slots_and_the_lines_own_count_win_over_the_gpus():
    assert Launcher(Slurm(2, slots=3, gpus_per_node=8)).plan("train.py").world_size == 6
    assert Launcher(Slurm(2, gpus_per_node=8)).plan("torchrun --nproc_per_node=4 train.py").world_size == 8


def test_a_job_that_is_joined_is_not_submitted():
    plan = Launcher(Slurm(job_id=7)).plan("train.py")
    assert plan.sbatch is None and "Slurm job 7" in str(plan)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"nodes": 0}, "nodes must be a whole number"),
        ({"nodes": "2"}, "nodes must be a whole number"),
        ({"slots": True}, "slots must be a whole number"),
        ({"gpus_per_node": -1}, "such as 'a100:8'"),
        ({"memory": "lots"}, "such as '64G'"),
        ({"time": "4h"}, "such as '4:00:00'"),
        ({"time": 1.5}, "a number of minutes"),
        ({"partition": "a\nb"}, "partition must be a name"),
        ({"account": "a\0"}, "account must be a name"),
        ({"job_id": "--help"}, "job_id must be a number"),
        ({"job_id": 7, "gpus_per_node": 0, "time": 5}, "gpus_per_node, time would have no effect"),
        ({"job_id": 7, "options": "--qos=high"}, "options would have no effect beside job_id"),
        ({"options": "job.sh"}, "begin with a dash"),
        ({"options": ["--array=1-4"]}, "use a pool"),
        ({"options": "-N4"}, r"use Slurm\(nodes"),
        ({"srun_options": "--pty"}, "launchlib decides"),
        ({"srun_options": "--exclusive"}, "launchlib decides"),
        ({"cpus_per_node": 64, "options": "--ntasks-per-node 16"}, "use slots"),
        ({"login": "login[1-2]"}, "one host"),
        ({"login": "cluster:22"}, "for a port"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(SpecError, match=message):
        Slurm(**arguments)


def test_the_nodes_take_the_places_of_their_stand_ins():
    hosts = Launcher(Slurm(3, slots=2)).hosts
    allotted = hosts._allotted("7", ["a", "b", "c"])
    assert (str(allotted), allotted.slurm_job) == ("a:2,b:2,c:2", "7")
    assert str(hosts[1:].with_slots(4)._allotted("7", ["a", "b", "c"])) == "b:4,c:4"
    assert str(allotted._allotted("7", ["a", "b", "c"])) == "a:2,b:2,c:2"


def test_a_joined_job_gives_all_its_nodes_unless_a_number_is_asked_for():
    assert HostSet.parse(Slurm(job_id=7, slots=2))._allotted("7", ["a", "b"]).names == ("a", "b")
    assert HostSet.parse(Slurm(2, job_id=7))._allotted("7", ["a", "b", "c"]).names == ("a", "b")
    with pytest.raises(HostError, match="Slurm job 7 has only 2 nodes"):
        HostSet.parse(Slurm(3, job_id=7))._allotted("7", ["a", "b"])


def test_it_survives_a_record_a_pickle_and_its_repr():
    access = Access(HostSet.parse(FULL), SSH(), Policy())
    assert Access.from_dict(json.loads(json.dumps(access.to_dict()))).hosts.slurm == FULL
    assert pickle.loads(pickle.dumps(FULL)) == eval(repr(FULL), {"Slurm": Slurm, "Host": Host}) == FULL


@pytest.mark.parametrize(
    ("env", "limit", "complaint"),
    [
        (EnvSpec(sync="nowhere"), "", "no folder"),
        (EnvSpec(sync=".", uv=True), "", "needs a uv.lock"),
        (EnvSpec(sync="."), "1", "more than the limit of 1 MB"),
    ],
)
def test_a_folder_that_cannot_be_shipped_is_refused_before_the_queue(
    env, limit, complaint, tmp_path, monkeypatch
):
    (tmp_path / "data").write_bytes(bytes(2_000_000))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAUNCHLIB_SYNC_MAX_MB", limit)
    launcher = Launcher(Slurm(login="cluster"), env=env, transport=Exec("false {host}"))
    with pytest.raises(SpecError, match=complaint):
        launcher.connect()
