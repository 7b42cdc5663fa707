"""Unchanged Hugging Face and Lightning scripts on two hosts. tox -e trainers runs this."""

import re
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
