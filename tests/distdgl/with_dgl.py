"""Training with the real DGL on two hosts. `tox -e dgl` runs this file."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support import wait_until
from support.frameworks import DGL_FILES, EXAMPLES, dgl_command_line, dgl_launcher

from launchlib import JobFailed
from launchlib.dgl import DistDGL

pytestmark = pytest.mark.watchdog(300)

RAISE = """
import os, dgl, torch
dgl.distributed.initialize(os.environ["DGL_IP_CONFIG"])
torch.distributed.init_process_group("gloo")
graph = dgl.distributed.DistGraph("toy")
embedding = dgl.distributed.DistTensor((400, 2), torch.float32, "embedding")
print("shared:", len(os.listdir("/dev/shm")))
if torch.distributed.get_rank() == 1:
    raise ValueError("bad batch")
torch.distributed.barrier()
"""


@pytest.fixture
def workspace(network, partitioned):
    return network.share(partitioned)


@pytest.fixture(scope="module")
def partitioned(shared_network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    shutil.copy(EXAMPLES / "train_dgl.py", folder)
    partition = [sys.executable, "train_dgl.py", "--partition", "2"]
    subprocess.run(partition, cwd=folder, env={**os.environ, "DGLBACKEND": "pytorch"}, check=True)
    first, second = shared_network.hosts[:2]
    (folder / "ip_config.txt").write_text(f"{first.address}\n{second.address} 31000\n")
    return folder


def assert_nothing_is_left(network):
    for host in network.hosts[:2]:
        wait_until(lambda host=host: not host.pids())
        assert host.run("ls /dev/shm").stdout == ""


def test_the_command_line_trains_with_backup_servers_and_samplers(network, workspace):
    flags = ["--num_trainers=1", "--num_servers=2", "--num_samplers=1", "python3 train_dgl.py --epochs 4"]
    output = subprocess.check_output(dgl_command_line(network, workspace, *flags), text=True)
    accuracies = dict(re.findall(r"trainer (\d) of 2: accuracy (\S+)", output))
    assert sorted(accuracies) == ["0", "1"]
    assert min(map(float, accuracies.values())) > 0.9  # A node's own features would give 0.84.
    assert_nothing_is_left(network)


def test_a_trainer_that_raises_ends_the_job_and_leaves_nothing(network, workspace):
    (workspace / "fail.py").write_text(RAISE)
    with pytest.raises(JobFailed, match="trainer 1 on node1 raised ValueError: bad batch") as caught:
        DistDGL(workspace, **DGL_FILES, launcher=dgl_launcher(network)).run("python fail.py")
    assert 'fail.py", line 9' in caught.value.cause.traceback
    assert re.search(r"shared: [1-9]", caught.value.result.stdout(1))
    assert_nothing_is_left(network)
