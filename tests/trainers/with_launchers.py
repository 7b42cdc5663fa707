"""What the real accelerate and deepspeed give a script, with launchlib and without. For tox -e trainers."""

import json
import os
import subprocess
import sys

import pytest

from launchlib import EnvSpec, Launcher

FIT = """
import json, os, sys
with open(f"seen-{os.environ.get('RANK')}.json", "w") as file:
    json.dump({**os.environ, "argv": sys.argv[1:]}, file)
"""
# With a config file's type, accelerate takes its way for GPUs even where there are none.
CONFIG = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: fp16
num_processes: 2
fsdp_config: {fsdp_version: 2, fsdp_offload_params: true}
"""
COMPARED = ("argv", "RANK", "WORLD_SIZE", "LOCAL_", "CROSS_", "ACCELERATE_", "FSDP_")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "fit.py").write_text(FIT)
    (tmp_path / "fsdp.yaml").write_text(CONFIG)
    return tmp_path


def seen_by_rank_1(project):
    path = project / "seen-1.json"
    seen = json.loads(path.read_text())
    path.unlink()
    return {name: value for name, value in seen.items() if name.startswith(COMPARED)}


@pytest.mark.parametrize(
    "line",
    ["accelerate launch --config_file fsdp.yaml fit.py --lr 1", "deepspeed --num_gpus 2 fit.py --lr 1"],
    ids=["accelerate", "deepspeed"],
)
def test_a_rank_sees_what_the_launcher_would_give_it(project, line):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    subprocess.run(line.split(), cwd=project, env={**os.environ, "PATH": path}, check=True)
    by_hand = seen_by_rank_1(project)
    assert by_hand["WORLD_SIZE"] == "2"
    (project / "train.sh").write_text(line)
    # accelerate stays in the rank either way, so a script would show nothing new.
    for command in (line, "bash train.sh") if line.startswith("deepspeed") else (line,):
        result = Launcher("localhost:2", env=EnvSpec(cwd=project), via="direct").run(command)
        seen = seen_by_rank_1(project)
        assert {name: seen.get(name) for name in by_hand} == by_hand
        assert any("its place" in notice or "the place of" in notice for notice in result.notices)


def test_accelerate_trains_as_one_world_on_two_hosts(network, project):
    (project / "fit.py").write_text(
        "import accelerate, torch\nown = accelerate.Accelerator()\n"
        "print(own.gather(torch.tensor([own.process_index])).tolist())"
    )
    launcher = Launcher(network.hostset(1, 2), ssh=network.ssh, env=EnvSpec(sync=project))
    result = launcher.run(
        "python -m accelerate.commands.launch --cpu --num_processes 2 --num_machines 2 fit.py"
    )
    assert result.stdout(1) == "[0, 1]\n"
