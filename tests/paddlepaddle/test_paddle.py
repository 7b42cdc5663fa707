"""launchlib.paddle with workers that need no Paddle. with_paddle.py trains with the real one."""

import contextlib
import json
import signal

import attrs
import pytest
from support import wait_until
from support.etcd import EtcdCluster
from support.frameworks import PaddleNode, paddle_elastic_variables

from launchlib import (
    Elastic,
    Host,
    HostSet,
    JobFailed,
    Launcher,
    Output,
    Policy,
    RankStarted,
    Share,
    SpecError,
    paddle,
)
from launchlib.paddle.logs import numbered

WORKER = """
import json, os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saving", file=sys.stderr)))
print(json.dumps(dict(os.environ)))
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
"""
ELASTIC = {"PADDLE_ELASTIC_SERVER": "127.0.0.1:2379", "PADDLE_ELASTIC_JOB_ID": "j", "PADDLE_ELASTIC_NP": "2"}


@pytest.fixture
def worker(shared):
    """The script and its argument: a file whose presence ends it."""
    (shared / "worker.py").write_text(WORKER)
    return [shared / "worker.py", shared / "finish"]


def attempts_in(text):
    return [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]


def assert_one_world(workers, addresses):
    """``addresses`` has one entry for each worker."""
    workers = sorted(workers, key=lambda worker: int(worker["PADDLE_TRAINER_ID"]))
    endpoints = [worker["PADDLE_CURRENT_ENDPOINT"] for worker in workers]
    assert [endpoint.split(":")[0] for endpoint in endpoints] == addresses
    [master] = {worker["PADDLE_MASTER"] for worker in workers}
    assert len(set(endpoints)) == len(addresses) and master not in endpoints[1:]
    for rank, worker in enumerate(workers):
        assert worker["PADDLE_TRAINER_ID"] == str(rank)
        assert worker["PADDLE_TRAINERS_NUM"] == str(len(addresses))
        assert worker["PADDLE_TRAINERS"] == ",".join(dict.fromkeys(addresses))
        assert worker["PADDLE_TRAINER_ENDPOINTS"] == ",".join(endpoints)
        assert worker["DISTRIBUTED_TRAINER_ENDPOINTS"] == ",".join(endpoints)
        assert worker["PADDLE_MASTER"].startswith(f"{addresses[0]}:")


def test_one_caller_gives_each_rank_its_variables_and_its_log(network, tmp_path, worker):
    worker[1].touch()
    paddle.run(worker, Launcher(network.hostset([1, 2]), ssh=network.ssh), worker_logs=tmp_path / "log")
    workers = [json.loads((tmp_path / f"log/workerlog.{rank}").read_text()) for rank in range(3)]
    assert_one_world(workers, [network.hosts[index].address for index in (0, 1, 1)])
    assert [(w["PADDLE_TRAINER_ID"], w["PADDLE_RANK_IN_NODE"]) for w in workers] == [
        ("0", "0"),
        ("1", "0"),
        ("2", "1"),
    ]


def test_a_log_keeps_both_streams_of_every_attempt_of_a_failed_job(tmp_path):
    launcher = Launcher("localhost:1", policy=Policy(restarts=1))
    command = ["sh", "-c", "echo attempt $LAUNCHLIB_ATTEMPT >&$((LAUNCHLIB_ATTEMPT + 1)); exit 3"]
    with pytest.raises(JobFailed, match="exited with code 3"):
        paddle.run(command, launcher, worker_logs=tmp_path)
    assert (tmp_path / "workerlog.0").read_text() == "attempt 0\nattempt 1\n"


def test_a_log_that_cannot_be_written_does_not_stop_the_job(tmp_path):
    (tmp_path / "workerlog.0").symlink_to("/dev/full")
    with pytest.warns(UserWarning, match="No space left"):
        assert paddle.run(["echo", "hello"], Launcher("localhost:1"), worker_logs=tmp_path).ok


def test_output_that_overtakes_its_workers_start_goes_to_the_right_log():
    def said(attempt, rank, data):
        return Output(attempt, "host", "worker", rank, "stdout", data)

    events = [said(0, 3, b"a"), RankStarted(0, "host", "worker", 2, 1), said(0, None, b"b")]
    events += [RankStarted(1, "host", "worker", 0, 1), said(1, 1, b"c")]
    assert [piece for piece in numbered(events, True) if piece[1]] == [(1, b"a"), (0, b"b"), (1, b"c")]


@pytest.mark.parametrize("is_listed", [True, False], ids=["ips", "master"])
def test_each_node_of_a_static_job_starts_its_own_workers(network, worker, is_listed):
    worker[1].touch()
    first, second = network.hosts[:2]
    variables = {"POD_IP": "", "http_proxy": "http://127.0.0.1:9"}  # Each node finds its own address.
    if is_listed:
        variables.update(PADDLE_TRAINERS=f"{first.address},{second.address}", PADDLE_NPROC_PER_NODE=5)
        flags = ["--nproc_per_node", "2"]
    else:
        flags = ["--master", f"{first.address}:8090", "--nnodes", "2", "--gpus", "2,3", "--job_id", "j"]
    arguments = [*flags, "--log_dir", "out", *worker]
    with (
        PaddleNode(first, arguments, variables | {"PADDLE_RANK": 0}) as one,
        PaddleNode(second, arguments, variables | {"PADDLE_RANK": 1}) as two,
    ):
        assert [one.process.wait(60), two.process.wait(60)] == [0, 0]
    workers = [json.loads(node.read(f"out/workerlog.{index}")) for node in (one, two) for index in (0, 1)]
    assert_one_world(workers, [first.address] * 2 + [second.address] * 2)
    assert workers[3].get("CUDA_VISIBLE_DEVICES") == (None if is_listed else "2,3")
    assert "http_proxy" not in workers[3] and workers[3]["http_proxy_original"] == "http://127.0.0.1:9"


def test_an_elastic_job_definition_carries_over(network, tmp_path, worker):
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(EtcdCluster(tmp_path, address=network.controller_address))
        # The lists that Paddle wants from outside are out of date here, and must not reach the workers.
        stale = {"PADDLE_TRAINERS": "127.0.0.8", "PADDLE_TRAINER_ID": 7, "PADDLE_MASTER": "127.0.0.8:1"}
        listed = ",".join(f"{host.address}:8001" for host in network.hosts[:2])
        variables = {**paddle_elastic_variables(etcd, 2), **stale, "DISTRIBUTED_TRAINER_ENDPOINTS": listed}

        def join(index):
            return stack.enter_context(PaddleNode(network.hosts[index], worker, variables))

        def assert_ready(old, new, attempts):
            addresses = [old.host.address, new.host.address]
            new.expect(f"ready with hosts {addresses}", "console")
            wait_until(lambda: [len(attempts_in(node.read())) for node in (old, new)] == [attempts, 1], 60)
            assert_one_world([attempts_in(node.read())[-1] for node in (old, new)], addresses)
            assert attempts_in(new.read())[-1]["PADDLE_TRAINER_ENDPOINTS"] == "{}:8001,{}:8001".format(
                *addresses
            )

        first = join(0)
        first.expect("not ready", "console")
        second = join(1)
        assert_ready(first, second, 1)

        second.process.terminate()
        assert second.process.wait(60) == -signal.SIGTERM
        assert second.read().endswith("saving\n")
        third = join(2)
        assert_ready(first, third, 2)

        first.process.terminate()
        third.expect("not ready", "console")
        fourth = join(3)
        assert_ready(third, fourth, 2)
        worker[1].touch()
        assert [third.process.wait(60), fourth.process.wait(60)] == [0, 0]


def test_one_caller_gives_each_attempt_its_own_lists(network, tmp_path, worker):
    launcher = Launcher(network.hostset(1, 2), ssh=network.ssh, elastic=Elastic(2), backend=None)
    with launcher.start(paddle.role(worker)) as job:
        wait_until(lambda: sum(isinstance(event, Output) for event in job.events(follow=False)) >= 2)
        job.remove_hosts("node0")
        job.add_hosts("node2:2")
        wait_until(lambda: job.plan.world_size == 3)
        worker[1].touch()
        paddle.write_worker_logs(job, tmp_path)
        assert job.wait().attempts == 2
    workers = [attempts_in((tmp_path / f"workerlog.{rank}").read_text())[-1] for rank in range(3)]
    assert_one_world(workers, [network.hosts[index].address for index in (1, 2, 2)])


@pytest.mark.parametrize(
    ("environ", "meeting", "endpoints"),
    [
        ({"PADDLE_IPS": "a,b", "PADDLE_START_PORT": "7000"}, 7000, "a:7000,a:7001,b:7000,b:7001"),
        ({"PADDLE_TRAINERS": "a,b", "PADDLE_PORT": "7000"}, 7000, "a:7000,a:7001,b:7000,b:7001"),
        ({"PADDLE_TRAINERS": "a,b", "FLAGS_START_PORT": "7000"}, 7000, "a:7000,a:7001,b:7000,b:7001"),
        ({"DISTRIBUTED_TRAINER_ENDPOINTS": "a:81,a:91,a:99, b:72,b:62"}, 81, "a:81,a:91,b:72,b:62"),
        ({"DISTRIBUTED_TRAINER_ENDPOINTS": "a:81,b:72", "PADDLE_PORT": "5"}, 81, "a:81,a:82,b:72,b:73"),
        ({"DISTRIBUTED_TRAINER_ENDPOINTS": "b:72,a:81", "PADDLE_IPS": "a,b"}, 72, "a:81,a:82,b:72,b:73"),
    ],
)
def test_workers_keep_the_ports_of_the_job_definition(environ, meeting, endpoints):
    launcher = paddle.launcher_from_environ({**environ, "POD_IP": "b", "PADDLE_NPROC_PER_NODE": "2"})
    assert launcher.hosts == HostSet("a:2,b:2", share=Share(1, meeting))
    [ports] = launcher.env.vars.values()
    own = launcher.plan(paddle.role("python t.py", ports=ports)).processes[1].rank_env[1]
    assert own["PADDLE_TRAINER_ENDPOINTS"] == own["DISTRIBUTED_TRAINER_ENDPOINTS"] == endpoints
    assert own["PADDLE_CURRENT_ENDPOINT"] == endpoints.split(",")[3]


def test_a_proxys_password_stays_out_of_the_plan():
    launcher = paddle.launcher_from_environ({"https_proxy": "http://me:hunter2@127.0.0.1:9"})
    assert "hunter2" not in str(launcher.plan(paddle.role("python t.py")))


def test_gpu_workers_get_one_device_each():
    [process] = (
        Launcher("localhost:2", backend=None).plan(paddle.role("python t.py", backend="nccl")).processes
    )
    assert [own["FLAGS_selected_gpus"] for own in process.rank_env] == ["0", "1"]
    assert process.rank_env[0]["PADDLE_DISTRI_BACKEND"] == "nccl"


@pytest.mark.parametrize(("text", "nodes"), [("2", "2"), (" 2:4 ", "2:4"), ("0:3", "1:3"), ("3:0", "3")])
def test_the_elastic_variables_are_read(text, nodes):
    given = {"PADDLE_ELASTIC_NP": text, "POD_IP": "127.0.0.5", "PADDLE_ELASTIC_TIMEOUT": "0"}
    launcher = paddle.launcher_from_environ(ELASTIC | given | {"PADDLE_ELASTIC_TTL": "9"})
    assert launcher.elastic == Elastic(
        nodes, etcd="127.0.0.1:2379", job_id="j", address="127.0.0.5", settle=0
    )
    assert launcher.policy == attrs.evolve(Policy(), lease=9)


def test_other_ways_to_describe_a_job():
    service = {"PADDLE_ELASTIC_ETCD_SERVICE_HOST": "127.0.0.2", "PADDLE_ELASTIC_ETCD_SERVICE_PORT": "99"}
    elastic = paddle.launcher_from_environ(ELASTIC | service | {"PADDLE_ELASTIC_SERVER": ""}).elastic
    assert elastic.etcd.endpoints == ("http://127.0.0.2:99",)
    static = {"PADDLE_TRAINERS": "a, b", "PADDLE_TRAINER_ID": "1", "FLAGS_START_PORT": "7000"}
    assert paddle.launcher_from_environ(static).hosts == HostSet("a,b", share=Share(1, 7000))
    assert paddle.launcher_from_environ({}).hosts == HostSet.local()


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"PADDLE_ELASTIC_NP": "2"}, "needs PADDLE_ELASTIC_SERVER and PADDLE_ELASTIC_JOB_ID"),
        (ELASTIC | {"PADDLE_ELASTIC_NP": "2-4"}, "PADDLE_ELASTIC_NP must be"),
        (ELASTIC | {"PADDLE_ELASTIC_TTL": "0"}, "PADDLE_ELASTIC_TTL must be"),
        ({"PADDLE_TRAINERS": "a,b", "POD_IP": "c"}, "cannot tell which"),
        ({"PADDLE_TRAINERS": "a,a"}, "each node's address once"),
        ({"PADDLE_NNODES": "2"}, "PADDLE_NNODES is 2, but the job has 1 node"),
        ({"PADDLE_NNODES": "2:4"}, "give --np"),
        ({"PADDLE_NNODES": "2", "PADDLE_MASTER": "a", "PADDLE_RANK": "0"}, "address:port"),
        ({"PADDLE_NNODES": "2", "PADDLE_MASTER": "a:8090"}, "its own --rank"),
        ({"PADDLE_NNODES": "2", "PADDLE_MASTER": "a:8090", "PADDLE_RANK": "2"}, "there are 2 hosts"),
        ({"PADDLE_START_PORT": "70000"}, "PADDLE_START_PORT must be a port"),
        ({"DISTRIBUTED_TRAINER_ENDPOINTS": "a:1,b"}, "list of address:port; got 'b'"),
        ({"PADDLE_NPROC_PER_NODE": "two"}, "PADDLE_NPROC_PER_NODE must be"),
    ],
)
def test_bad_variables_are_refused(environ, message):
    with pytest.raises(SpecError, match=message):
        paddle.launcher_from_environ(environ)


def test_what_paddle_cannot_do_is_refused(tmp_path):
    with pytest.raises(SpecError, match="Paddle's backend must be"):
        paddle.run("python t.py", Launcher("localhost", backend="ucc"), worker_logs=tmp_path)
    with pytest.raises(SpecError, match="cannot use the IPv6 address"):
        Launcher([Host("a", address="fd00::1"), "b"], backend=None).plan(paddle.role("python t.py"))
    with pytest.raises(SpecError, match="ports past 65535"):
        Launcher("a:2", backend=None).plan(paddle.role("python t.py", ports=65535))
    with pytest.raises(SpecError, match="cannot make the folder"):
        paddle.run("python t.py", Launcher("localhost"), worker_logs="/dev/null/log")
