"""A real CUDA build of torch, which tox installs. The driver is a stand-in, so no kernel runs."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from support.commandline import launchlib
from support.platforms import TRAIN, fake_gpus

from launchlib import HostError, Launcher

# torch counts afresh each time, until CUDA is in use.
COUNT = """
import json, os, sys, torch
def count(visible):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    return torch.cuda.device_count()
print(json.dumps([torch.version.cuda, torch.distributed.is_nccl_available(), *map(count, sys.argv[1:])]))
"""


@pytest.fixture(autouse=True)
def driver(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda count, **options: fake_gpus(tmp_path, count, **{"cuda": "99.0", **options})


def direct(hosts="localhost", **options):
    return Launcher(hosts, via="direct", echo=False, **options)


def test_the_gpus_and_the_build_are_those_that_torch_finds(driver):
    driver(8)
    lists = ["0,1,2,3,4,5,6,7", "5", "3,1", "0,9,1", "2,-1,3", "GPU-02,GPU-07", "GPU-02,GPU-ff"]
    cuda, has_nccl, *counts = json.loads(subprocess.check_output([sys.executable, "-c", COUNT, *lists]))
    assert has_nccl and counts == [8, 1, 2, 1, 1, 2, 1]
    plans = [direct(env={"CUDA_VISIBLE_DEVICES": visible}).run("true").plan for visible in lists]
    assert [(plan.backend, plan.world_size) for plan in plans] == [("nccl", count) for count in counts]

    driver(8, cuda="11.8")
    with pytest.raises(
        HostError, match=rf"too old: .*torch {version('torch')}\S* is built for CUDA {cuda}\."
    ):
        direct().run("true")


def test_a_broken_driver_is_refused(driver):
    driver(8, error=803)
    with pytest.raises(HostError, match="unsupported display driver / cuda driver combination"):
        Launcher("localhost").run(["python", TRAIN])


def test_the_example_trains_with_torchrun_on_a_host_with_one_gpu(driver):
    driver(1)
    done = launchlib("run", "--hosts", "localhost:2", "python", TRAIN)
    assert "backend gloo, 2 ranks on localhost, 1 GPU (Stand-in GPU)" in done.stderr
    assert "nccl needs a GPU for each of the 2 ranks, and there is 1" in done.stderr
    assert "rank 1 of 2 learned [1.0, -2.0, 3.0, 0.5]" in done.stdout


def test_warm_ranks_fork_from_a_process_that_has_not_touched_cuda(driver):
    def look():
        import torch

        total = torch.ones(1)
        torch.distributed.all_reduce(total)
        is_warm = "_launchlib.rank.warm" in sys.modules
        return total.item(), torch.cuda.device_count(), is_warm, torch.cuda._is_in_bad_fork()

    driver(8)
    assert Launcher("localhost:2", backend="gloo", echo=False).call(look) == [(2, 8, True, False)] * 2


def test_a_rank_for_each_of_eight_gpus_is_given_its_card_and_nccl(driver):
    def look():
        import torch

        return torch.cuda.device_count(), os.environ["LOCAL_RANK"]

    driver(8)
    with direct().connect() as cluster:
        assert cluster.run(["printenv", "LAUNCHLIB_BACKEND"]).stdout(7) == "nccl\n"
        assert cluster.replace(backend=None, warm=["torch"]).call(look) == [(8, str(n)) for n in range(8)]
