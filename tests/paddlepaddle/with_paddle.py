"""Training with the real PaddlePaddle on test hosts. `tox -e paddle` runs this file."""

import contextlib
import importlib.util
import re

import pytest
from support import wait_until
from support.etcd import EtcdCluster
from support.frameworks import EXAMPLES, PaddleNode, paddle_elastic_variables

from launchlib import Launcher, paddle

pytestmark = pytest.mark.watchdog(300)

SCRIPT = EXAMPLES / "train_paddle.py"
LEARNED = "learned [1.0, -2.0, 3.0, 0.5]"
# The example, with no end until the attempt that the test is waiting for.
ENDLESS = """
import os, sys
sys.path.insert(0, sys.argv[1])
import paddle, train_paddle
checkpoint = sys.argv[2]
is_last = os.path.exists(f"{checkpoint}.last")
train_paddle.train(paddle.load(checkpoint)["done"] + 100 if is_last else 10**9, checkpoint)
"""


def test_a_static_job_from_one_caller_needs_no_torch(network, tmp_path):
    assert not importlib.util.find_spec("torch")
    paddle.run([SCRIPT], Launcher(network.hostset([1, 2]), ssh=network.ssh), worker_logs=tmp_path)
    for rank in range(3):
        assert f"rank {rank} of 3 {LEARNED}" in (tmp_path / f"workerlog.{rank}").read_text()


@pytest.mark.allow_leaks("folders")  # Nobody is left to clean a killed host.
def test_an_elastic_job_goes_on_when_its_first_node_is_killed(network, tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS)
    checkpoint = tmp_path / "checkpoint"
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(EtcdCluster(tmp_path, address=network.controller_address))

        def join(host):
            arguments = [tmp_path / "endless.py", EXAMPLES, checkpoint]
            return stack.enter_context(
                PaddleNode(host, tmp_path, arguments, paddle_elastic_variables(etcd, 2))
            )

        first = join(network.hosts[0])
        first.expect("not ready", "console")
        second = join(network.hosts[1])
        second.expect("rank 1 starts at step 0")
        wait_until(checkpoint.exists, 90)

        first.host.kill()
        (tmp_path / "checkpoint.last").touch()
        third = join(network.hosts[2])
        assert [second.process.wait(120), third.process.wait(120)] == [0, 0]
    for rank, node in enumerate([second, third]):
        assert re.search(rf"rank {rank} starts at step [1-9]", node.read())
        assert f"rank {rank} of 2 {LEARNED}" in node.read()
