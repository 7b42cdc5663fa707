"""Training with the real PaddlePaddle on test hosts. `tox -e paddle` runs this file."""

import contextlib
import importlib.util
import json
import re
import shutil

import pytest
from support import wait_until
from support.etcd import EtcdCluster
from support.frameworks import EXAMPLES, PaddleNode, paddle_elastic_variables
from support.launching import REPORT

from launchlib import EnvSpec, Launcher, paddle

pytestmark = pytest.mark.watchdog(300)

LEARNED = "learned [1.0, -2.0, 3.0, 0.5]"
# The example, with no end until the attempt that the test is waiting for.
ENDLESS = """
import os, sys
import paddle, train_paddle
checkpoint = sys.argv[1]
is_last = os.path.exists(f"{checkpoint}.last")
train_paddle.train(paddle.load(checkpoint)["done"] + 100 if is_last else 10**9, checkpoint)
"""
CLOUD = """
import json, os, sys
from paddle.distributed.fleet import cloud_utils, launch_utils
for case in sys.argv[1:]:
    os.environ.update(json.loads(case))
    cluster, _ = cloud_utils.get_cloud_cluster("127.0.0.1", launch_utils.DeviceMode.GPU, [0, 1])
    print(",".join(cluster.trainers_endpoints()))
"""


def test_a_static_job_from_one_caller_needs_no_torch(network, tmp_path):
    assert not importlib.util.find_spec("torch")
    launcher = Launcher(network.hostset([1, 2]), ssh=network.ssh, env=EnvSpec(sync=EXAMPLES))
    paddle.run("train_paddle.py", launcher, worker_logs=tmp_path)
    for rank in range(3):
        assert f"rank {rank} of 3 {LEARNED}" in (tmp_path / f"workerlog.{rank}").read_text()


def test_workers_get_what_paddles_own_launcher_gives_them(network):
    """Given a list of nodes, Paddle's waits for no other, so it runs on the second alone."""
    hosts = first, second = network.hosts[:2]
    variables = dict.fromkeys(["http_proxy", "https_proxy"], "http://127.0.0.1:9")
    variables.update(PADDLE_IPS=f"{first.address},{second.address}", PADDLE_START_PORT=7100)
    arguments = ["--nproc_per_node", "2", "report.py"]
    for host in hosts:
        host.write("report.py", REPORT)
    command = [second.python, "-m", "paddle.distributed.launch", "--log_dir", "theirs", *arguments]
    second.run(command, env={**variables, "POD_IP": second.address}, timeout=200)
    with PaddleNode(first, arguments, variables) as one, PaddleNode(second, arguments, variables) as two:
        assert [one.process.wait(60), two.process.wait(60)] == [0, 0]
    names = ["PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_RANK_IN_NODE", "PADDLE_NNODES"]
    names += ["PADDLE_CURRENT_ENDPOINT", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_MASTER", "PADDLE_DISTRI_BACKEND"]
    names += ["http_proxy", "https_proxy", "https_proxy_original"]
    for worker in "workerlog.0", "workerlog.1":
        ours, theirs = (json.loads(two.read(f"{folder}/{worker}"))["env"] for folder in ("log", "theirs"))
        assert {name: ours.get(name) for name in names} == {name: theirs.get(name) for name in names}


def test_endpoints_are_those_of_paddles_cloud_mode(network):
    """Paddle's older launcher takes that path only with GPUs, so its function is called here."""
    cloud = {"PADDLE_TRAINERS": "a,b", "POD_IP": "b", "PADDLE_TRAINER_ID": "1", "TRAINER_PORTS_NUM": "3"}
    listed = "a:8001,a:8005,a:8009,b:9003,b:9002,b:9001"
    cases = [{"PADDLE_PORT": "7100"}, {"PADDLE_PORT": "7100", "DISTRIBUTED_TRAINER_ENDPOINTS": listed}]
    host = network.hosts[0]
    theirs = host.run([host.python, "-c", CLOUD, *map(json.dumps, cases)], env=cloud, timeout=200).stdout
    for case, endpoints in zip(cases, theirs.split(), strict=True):
        launcher = paddle.launcher_from_environ({**cloud, **case, "PADDLE_NPROC_PER_NODE": "2"})
        [ports] = launcher.env.vars.values()
        plan = launcher.plan(paddle.role("python t.py", ports=ports))
        assert plan.processes[1].rank_env[0]["PADDLE_TRAINER_ENDPOINTS"] == endpoints


def test_a_job_trains_on_the_ports_of_its_definition(network, shared):
    script, hosts = shutil.copy(EXAMPLES / "train_paddle.py", shared), network.hosts[:2]
    variables = {"DISTRIBUTED_TRAINER_ENDPOINTS": ",".join(f"{host.address}:8001" for host in hosts)}
    with PaddleNode(hosts[0], [script], variables) as one, PaddleNode(hosts[1], [script], variables) as two:
        assert [one.process.wait(120), two.process.wait(120)] == [0, 0]
    assert f"rank 1 of 2 {LEARNED}" in two.read()


@pytest.mark.allow_leaks("folders")  # Nobody is left to clean a killed host.
def test_an_elastic_job_goes_on_when_its_first_node_is_killed(network, shared, tmp_path):
    (shared / "endless.py").write_text(ENDLESS)
    shutil.copy(EXAMPLES / "train_paddle.py", shared)
    checkpoint = shared / "checkpoint"
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(EtcdCluster(tmp_path, address=network.controller_address))

        def join(host):
            arguments = [shared / "endless.py", checkpoint]
            return stack.enter_context(PaddleNode(host, arguments, paddle_elastic_variables(etcd, 2)))

        first = join(network.hosts[0])
        first.expect("not ready", "console")
        second = join(network.hosts[1])
        second.expect("rank 1 starts at step 0")
        wait_until(checkpoint.exists, 90)

        first.host.kill()
        (shared / "checkpoint.last").touch()
        third = join(network.hosts[2])
        assert [second.process.wait(120), third.process.wait(120)] == [0, 0]
    for rank, node in enumerate([second, third]):
        assert re.search(rf"rank {rank} starts at step [1-9]", node.read())
        assert f"rank {rank} of 2 {LEARNED}" in node.read()
