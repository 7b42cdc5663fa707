"""Hugging Face and Lightning on two hosts. tox -e trainers runs this."""

import re
from functools import partial
from pathlib import Path

import pytest
from support.launching import engine

from launchlib import EnvSpec, Launcher

HERE = Path(__file__).parent


@pytest.mark.parametrize("via", ["torchrun", "openmpi4", "direct"])
@pytest.mark.parametrize(
    ("script", "slots"),
    [(HERE.parents[1] / "examples" / "train_huggingface.py", 1), (HERE / "lightning_script.py", 2)],
    ids=["huggingface", "lightning"],
)
def test_every_rank_ends_with_the_same_weights(network, script, slots, via):
    launcher = Launcher(
        network.hostset(slots, 2), ssh=network.ssh, env=EnvSpec(sync=script.parent), via=engine(via)
    )
    result, size = launcher.run([script.name]), 2 * slots
    said = [re.findall(rf"rank {rank} of {size}: weights (.*)", result.stdout(rank)) for rank in range(size)]
    assert len(said[0]) == 1
    assert said == said[:1] * size


def test_a_trainer_reports_its_loss_and_saves_when_asked_to_stop(network, monkeypatch):
    monkeypatch.syspath_prepend(HERE.parents[1] / "examples")
    from watch_huggingface import train

    with Launcher(network.hostset(1, 2), ssh=network.ssh).start(partial(train, 100_000)) as job:
        losses = (event.values["loss"] for event in job.metrics() if "loss" in event.values)
        first = next(losses)
        assert any(loss < first / 2 for loss in losses)
        assert job.request_stop()
        steps, other = job.wait().values
    assert steps == other < 100_000
    host = network.hosts[0]
    saved = host.disk(f"{job.plan.processes[0].cwd}/trainer-output/checkpoint-{steps}/model.safetensors")
    assert saved.exists()
