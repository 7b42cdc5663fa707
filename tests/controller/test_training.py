"""One unchanged DDP script on this machine. test_wheel.py trains it on hosts."""

from pathlib import Path

import pytest
from support import require_mpirun

from launchlib import EnvSpec, Launcher, Mpirun

EXAMPLES = EnvSpec(cwd=Path(__file__).parents[2] / "examples")


def assert_trained(result, world_size):
    assert result.ok
    assert result.plan.world_size == world_size
    for rank in range(world_size):
        assert f"rank {rank} of {world_size} learned [1.0, -2.0, 3.0, 0.5]" in result.stdout(rank)


def test_trains_on_this_machine_under_mpirun():
    """The command line's tests do the same under torchrun."""
    via = Mpirun(program=require_mpirun("openmpi4"))
    assert_trained(Launcher("localhost:2", env=EXAMPLES, via=via).run("python train.py"), 2)


@pytest.mark.gpu
@pytest.mark.parametrize("via", ["torchrun", "mpirun"])
def test_trains_with_nccl_on_every_gpu(via):
    via = Mpirun(program=require_mpirun("openmpi4")) if via == "mpirun" else via
    result = Launcher("localhost", env=EXAMPLES, via=via).run("python train.py")
    assert result.plan.backend == "nccl"
    assert_trained(result, result.plan.world_size)
