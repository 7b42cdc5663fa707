"""Plans, made with no host at hand."""

import json
import os
import pickle
import socket
import subprocess
import sys

import pytest

from launchlib import EnvSpec, Host, Launcher, Mpirun, Plan, Policy, SpecError, Torchrun
from launchlib.planning import choices
from launchlib.spec.facts import HostFacts

FLAGS = ("-m", "torch.distributed.run", "--nproc_per_node=2", "--nnodes=2", "--node_rank=1")
FLAGS += ("--master_addr=a", "--master_port=29500")


def test_planning_opens_nothing(monkeypatch):
    for owner, name in ((socket, "socket"), (socket, "getaddrinfo"), (subprocess, "Popen"), (os, "fork")):
        monkeypatch.setattr(owner, name, None)
    plan = Launcher("gpu[01-03]:8,spare:1").plan("python train.py")
    assert plan.world_size == 25
    assert [list(process.ranks)[-1] for process in plan.processes] == [7, 15, 23, 24]
    assert repr(plan) == "<Plan: 25 ranks on gpu[01-03],spare, backend gloo>"


@pytest.mark.parametrize(
    ("command", "tail"),
    [
        ("python train.py --n python", ("--", "train.py", "--n", "python")),
        ("train.py '$$'", ("--", "train.py", "$$$$")),
        ("python -m pkg.train", ("-m", "--", "pkg.train")),
        ("python -X dev train.py", ("--no-python", "--", sys.executable, "-X", "dev", "train.py")),
        (["./trainer", "python"], ("--no-python", "--", "./trainer", "python")),
    ],
)
def test_torchrun_lines(command, tail):
    assert Launcher("a:3,b:2").plan(command).processes[1].argv == (sys.executable, *FLAGS, *tail)


def test_only_the_training_command_is_wrapped():
    plan = Launcher("a:3,b:2").plan("echo python && /opt/python3/bin/python3 python.py python | tee python")
    assert plan.processes[1].argv[-1] == (
        f"echo python && /opt/python3/bin/python3 {' '.join(FLAGS)} --no-python -- "
        "/opt/python3/bin/python3 python.py python | tee python"
    )


def test_mpirun_runs_on_the_first_host_and_the_users_options_win():
    first, second = Launcher("a:3,b:2", via=Mpirun("--bind-to numa")).plan("python t.py").processes
    assert first.argv[:5] == ("mpirun", "-np", "5", "--host", "a:3,b:2")
    assert [first.argv[i + 1] for i, word in enumerate(first.argv) if word == "--bind-to"] == ["numa"]
    assert second.argv == ()


def test_plans_and_launchers_are_values():
    hosts = [Host("a", 2, env={"X": "1"}), Host("b")]
    launcher = Launcher(hosts, env=EnvSpec({"A": "b"}, prepend={"PATH": "/x"}), backend="ucc", warm=["json"])
    plan = launcher.plan("cd x && python t.py | cat")
    assert plan == launcher.plan("cd x && python t.py | cat") == pickle.loads(pickle.dumps(plan))
    assert Plan._from_dict(json.loads(json.dumps(plan.to_dict()))) == plan
    assert pickle.loads(pickle.dumps(launcher)) == launcher == launcher.replace()
    assert len({launcher, launcher.replace(), launcher.replace(via="direct"), plan}) == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Launcher(via="slurm"), "via must be"),
        (lambda: Launcher(backend="ncll"), "no backend 'ncll'.*nccl"),
        (lambda: Launcher(policy={"grace": 1}), r"policy must be Policy\(...\)"),
        (lambda: Launcher(warm="a b"), "warm must be"),
        (lambda: Policy(grace=-1), "Policy.grace"),
        (lambda: Policy(timeout=float("nan")), "Policy.timeout"),
        (lambda: Policy(restarts=1.5), "Policy.restarts"),
        (lambda: Torchrun("--nproc_per_node=3"), "describe the hosts"),
        (lambda: Mpirun(["-np", 3]), "describe the hosts"),
        (lambda: Mpirun("--map-by node:PE=4"), "host by host"),
        (lambda: Mpirun({"--bind-to": "numa"}), "lose its values"),
        (lambda: Mpirun(program=None), "program must be"),
        (lambda: Launcher("a,b").plan("t.py").script("c"), "no host 'c', only a,b"),
        (lambda: Launcher("a", env={"RANK": "1"}).plan("t.py"), "sets RANK"),
        (lambda: Launcher("a", env={"MASTER_PORT": "http"}).plan("t.py"), "MASTER_PORT must be"),
    ],
)
def test_bad_arguments_name_their_cause(make, message):
    with pytest.raises(SpecError, match=message):
        make()


@pytest.mark.parametrize(
    ("command", "cwd", "remedy"),
    [
        ("python /work/project/train.py", None, "train.py"),
        ("python /work/project/a/train.py | tee log", None, "a/train.py"),
        ("cd /work/project/a && python train.py", None, "a"),
        ("python train.py", "/work/project", "."),
    ],
)
def test_a_full_path_into_the_shipped_folder_would_run_a_stale_copy(command, cwd, remedy):
    with pytest.raises(SpecError, match=f"each host's own version.*'{remedy}'"):
        Launcher("a", env=EnvSpec(sync="/work/project/", cwd=cwd)).plan(command)
    Launcher("a", env=EnvSpec(sync="/work/proj", cwd=cwd)).plan(command)


@pytest.mark.parametrize("command", ["python a.py && python b.py", "python train.py &"])
def test_with_no_engine_too_python_in_shell_text_must_be_one_training_command(command):
    launcher = Launcher("a:2", via="direct")
    with pytest.raises(SpecError, match=r"cannot tell which|followed by &"):
        launcher.plan(command)
    launcher.plan(command.replace("python", "./run").replace(".py", ""))


def test_the_start_line_names_only_a_few_interfaces():
    hosts = [Host(f"n{i}", 1, env={"GLOO_SOCKET_IFNAME": f"eth-n{i}"}) for i in range(200)]
    launcher = Launcher(hosts)
    seen = {host.name: HostFacts(python="python", cwd="/") for host in hosts}
    line = choices.summary(launcher._request("true"), launcher.plan("true"), seen)
    assert line.endswith(", interface eth-n0/eth-n1/eth-n2 and 197 more")
