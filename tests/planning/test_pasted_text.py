"""A plan's text, pasted into a shell on each host, runs the same job as a launch."""

import json
import subprocess

import pytest
from support.launching import ENGINES, engine

from launchlib import EnvSpec, Launcher

PROGRAM = """
import json, os, socket, sys
names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE NODE_RANK MASTER_ADDR MASTER_PORT GLOO_SOCKET_IFNAME"
seen = {name: os.environ.get(name) for name in [*names.split(), "ODD", "LIBS", "ACTIVE", "MY_TOKEN", "A"]}
with open(os.environ["RANK"] + ".json", "w") as file:
    json.dump([seen, sys.argv, socket.gethostname(), sys.executable], file)
"""
ARGUMENTS = "--n : '$$' '${local_rank}' \"it's\" ''"


def collect(folder):
    seen = {file.name: json.loads(file.read_text()) for file in folder.glob("*.json")}
    for file in folder.glob("*.json"):
        file.unlink()
    return seen


def paste(plan, shells):
    """``shells`` start bash on each host. The secret is the one thing that the text leaves to its user."""
    running = [
        start(["bash", "-c", plan.script(host)]) for host, start in zip(plan.hosts, shells, strict=True)
    ]
    assert all(plan.script(host) in str(plan) for host in plan.hosts)
    assert [process.wait(120) for process in running] == [0] * len(running)


@pytest.fixture
def env(tmp_path):
    folder = tmp_path / "it's here"
    folder.mkdir()
    (folder / "train.py").write_text(PROGRAM)
    variables = {"ODD": "a 'b' $HOME\n(x2)", "MY_TOKEN": "hidden"}
    return EnvSpec(variables, cwd=folder, prepend={"LIBS": "~/lib"}, activate="export ACTIVE=yes # comment")


@pytest.mark.parametrize(
    ("via", "command"),
    [
        *((via, f"A=1 python train.py {ARGUMENTS}") for via in ENGINES),
        *((via, "A=$((1 + 1)) python train.py 'a b' | cat") for via in ("direct", "torchrun", "openmpi4")),
    ],
)
def test_on_two_hosts(network, env, tmp_path, via, command):
    network.share(env.cwd)
    launcher = Launcher(network.hostset([1, 2]), ssh=network.ssh, env=env, via=engine(via), backend=None)
    plan = launcher.run(command).plan
    launched = collect(tmp_path / "it's here")
    assert len(launched) == 3
    network.trust()
    network.hosts[1].set_shell("/bin/bash")
    secret = {"MY_TOKEN": "hidden"}
    paste(plan, [lambda argv, host=host: host.popen(argv, env=secret) for host in network.hosts[:2]])
    assert collect(tmp_path / "it's here") == launched


@pytest.mark.parametrize("via", ["direct", "openmpi4"])
def test_a_plan_made_without_the_hosts(env, tmp_path, monkeypatch, via):
    monkeypatch.setenv("MY_TOKEN", "hidden")
    plan = Launcher("localhost:2", env=env, via=engine(via), backend=None).plan(f"train.py {ARGUMENTS}")
    paste(plan, [subprocess.Popen])
    seen, argv, *_ = collect(tmp_path / "it's here")["1.json"]
    assert (seen["LOCAL_RANK"], seen["WORLD_SIZE"], seen["ODD"]) == ("1", "2", "a 'b' $HOME\n(x2)")
    assert argv == ["train.py", "--n", ":", "$$", "${local_rank}", "it's", ""]
