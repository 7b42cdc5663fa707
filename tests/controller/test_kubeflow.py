"""Test hosts as the pods of a Kubeflow job, and with them all that hosts with a share have in common."""

import json
import re
import signal
import socket

import pytest
from support import wait_until
from support.namespaces import SYSTEM_PATH
from support.platforms import TRAIN, fake_gpus, fake_torch, starter

from launchlib import HostSet, Launcher, SpecError

PORT = 23456
LAUNCH = ["launchlib", "run", "--via", "direct", "--backend", "none"]
PRELUDE = """
import sys
from launchlib import *
from launchlib.cli import exit_code_of
def plain(**policy): return Launcher(via="direct", backend=None, policy=Policy(**policy))
"""
WAIT = "echo up; exec sleep 600"


@pytest.fixture(scope="module")
def cluster(make_network):
    with make_network(3, names=["job-node-0-0.job", "second", "third"], resolvable=True) as network:
        yield network


@pytest.fixture
def start(cluster):
    cluster.install_launchlib()  # As in the pods' image.
    with starter() as start:
        yield start
    for host in cluster.hosts:
        host.reset()


@pytest.fixture
def pod(cluster, start):
    """Starts a script in one pod. A launchlib error in it becomes a message and an exit code."""

    def start_pod(rank, source, pods=2, on=None, **more):
        env = {"PET_NNODES": pods, "PET_NODE_RANK": rank, "PET_NPROC_PER_NODE": 2}
        env.update(PET_MASTER_ADDR=cluster.names[0], PET_MASTER_PORT=PORT)
        # As a PyTorchJob sets them: RANK is the pod's.
        env.update(MASTER_ADDR=cluster.names[0], MASTER_PORT=PORT, RANK=rank, WORLD_SIZE=pods)
        script = f"{PRELUDE}\nsys.exit(exit_code_of(lambda: exec({source!r}, globals()) or 0))"
        host = cluster.hosts[rank if on is None else on]
        return start(host, [host.python, "-c", script], env | more)

    return start_pod


def shell(text, **policy):
    return f"plain(**{policy!r}).run(['sh', '-c', {text!r}])"


def until_up(pods):
    wait_until(lambda: all(one.output.count("up\n") == 2 for one in pods), 90, "the ranks")


def test_each_pod_trains_its_own_share_and_then_calls_a_function(pod, cluster):
    for host in cluster.hosts:
        host.write("train.py", TRAIN.read_text())
    source = """
def total():
    import torch, torch.distributed as dist
    dist.all_reduce(x := torch.ones(1))
    return dist.get_rank(), x.item()
with Launcher(warm=True).connect() as cluster:
    cluster.run(["python", "train.py", "--epochs", "5"])
    print(cluster.call(total), cluster.call(total))
"""
    for node, started in enumerate([pod(rank, source) for rank in range(2)]):
        output, own = started.ends_with(0), (2 * node, 2 * node + 1)
        assert [r for r in range(4) if f"rank {r} of 4 learned [1.0, -2.0, 3.0, 0.5]" in output] == [*own]
        assert output.count(str([(rank, 4.0) for rank in own])) == 2


@pytest.mark.parametrize("kind", ["operator 1.6", "elasticPolicy", "PaddleJob", "PADDLE_IPS"])
def test_other_kinds_of_job_are_one_job(cluster, start, kind):
    pods, (first, second) = [], cluster.hosts[:2]
    for rank, host in enumerate([first, second]):
        env = {
            "operator 1.6": {
                "MASTER_ADDR": first.name if rank else "localhost",
                "MASTER_PORT": PORT,
                "WORLD_SIZE": 2,
                "RANK": rank,
            },
            "elasticPolicy": {"PET_NNODES": "2:2", "PET_RDZV_ENDPOINT": f"{first.name}:{PORT}"},
            # The first pod is told its own address, and the others its name.
            "PaddleJob": {
                "PADDLE_NNODES": 2,
                "PADDLE_MASTER": f"{first.name if rank else first.address}:{PORT}",
            },
            "PADDLE_IPS": {"PADDLE_IPS": f"{first.address},{second.address}"},
        }[kind]
        env["KUBERNETES_SERVICE_HOST"] = "api.invalid"
        if kind in ("elasticPolicy", "PaddleJob"):
            env["HOSTNAME"] = f"job-worker-{rank}"
        pods.append(start(host, [*LAUNCH, "sh", "-c", "echo rank $RANK of $WORLD_SIZE"], env))
    for rank, started in enumerate(pods):
        assert f"rank {rank} of 2\n" in started.ends_with(0)


def test_an_mpi_jobs_launcher_pod_runs_on_the_workers(cluster, start):
    cluster.trust()
    launcher, *workers = cluster.hosts
    hostfile = launcher.write("hostfile", "".join(f"{worker.name} slots=2\n" for worker in workers))
    argv = [*LAUNCH, "sh", "-c", "echo rank $RANK on $(hostname)"]
    output = start(launcher, argv, {"OMPI_MCA_orte_default_hostfile": hostfile}).ends_with(0)
    assert sorted(re.findall(r"rank \d on \w+", output)) == [
        f"rank {rank} on {workers[rank // 2].name}" for rank in range(4)
    ]


def test_a_pod_that_closes_its_session_first_does_not_cut_the_others_short(pod, cluster):
    source = """
import os, time
def save():
    while os.environ["NODE_RANK"] == "1" and not os.path.exists("first-is-gone"):
        time.sleep(0.01)
    return os.environ["RANK"]
with plain(grace=1).session() as session:
    print(session.call(save))
"""
    first, second = (pod(rank, source) for rank in range(2))
    assert "['0', '1']" in first.ends_with(0)
    cluster.hosts[1].write("first-is-gone", "")
    assert "['2', '3']" in second.ends_with(0)


def test_a_stall_on_one_pod_is_a_timeout_on_all(pod):
    chatty = "while :; do echo .; sleep 0.2; done"
    for started in [pod(0, shell(chatty)), pod(1, shell(WAIT, stall_timeout=1))]:
        assert "(Policy.stall_timeout)" in started.ends_with(124)


def test_pods_that_differ_agree_on_ranks_backend_and_job(pod, cluster):
    names = [
        "RANK",
        "WORLD_SIZE",
        "LAUNCHLIB_BACKEND",
        "LAUNCHLIB_JOB_ID",
        "MASTER_PORT",
        "GLOO_SOCKET_IFNAME",
    ]
    source = f"""
result = Launcher(via="direct", echo=False).run(["printenv", *{names!r}])
import json, os
ranks = result.plan.processes[int(os.environ["PET_NODE_RANK"])].ranks
print(json.dumps([result.stdout(rank).split() for rank in ranks]))
"""
    pods = []
    for rank, (host, gpus) in enumerate(zip(cluster.hosts, [2, 0, 3], strict=True)):
        fake_gpus(host.disk(host.home / "image"), gpus)
        fake_torch(host.disk(host.home / "image"))
        env = dict.fromkeys(["PYTHONPATH", "LD_LIBRARY_PATH"], host.home / "image")
        env["PATH"] = f"{host.home}/image:{SYSTEM_PATH}"
        pods.append(pod(rank, source, pods=3, PET_NPROC_PER_NODE="auto", **env))
    seen = [rank for one in pods for rank in json.loads(one.ends_with(0).splitlines()[-1])]
    interfaces = [cluster.hosts[node].interface for node in (0, 0, 1, 2, 2, 2)]
    assert seen == [[str(n), "6", "gloo", seen[0][3], str(PORT), interfaces[n]] for n in range(6)]


@pytest.mark.parametrize("others", ["exec sleep 600", "exit 0"])
def test_one_failure_ends_every_pod_with_its_cause(pod, others):
    text = f"if [ $RANK = 5 ]; then echo no data; exit 7; fi; {others}"
    for started in [pod(rank, shell(text), pods=3) for rank in range(3)]:
        assert "rank 5 on pod-2.invalid exited with code 7\nIts last output:\n  no data" in started.ends_with(
            7
        )


def test_a_rank_that_only_lost_its_peer_is_not_the_cause(pod, cluster, tmp_path):
    cluster.share(tmp_path)
    code = f"""
import os, time
if os.environ["RANK"] == "0":
    open("{tmp_path}/noticed", "w").close()
    raise RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")
while os.environ["RANK"] != "3" or not os.path.exists("{tmp_path}/noticed"):
    time.sleep(0.01)
raise KeyError("label")
"""
    for started in [pod(rank, f"plain().run(['python', '-c', {code!r}])") for rank in range(2)]:
        assert "launchlib: rank 3 on pod-1.invalid raised KeyError: 'label'" in started.ends_with(1)


def test_pods_restart_together(pod):
    source = shell("[ $RANK$LAUNCHLIB_ATTEMPT != 30 ] && echo attempt $LAUNCHLIB_ATTEMPT", restarts=1)
    for started in [pod(rank, source) for rank in range(2)]:
        assert started.ends_with(0).count("] attempt 1\n") == 2


@pytest.mark.allow_leaks("folders")
@pytest.mark.parametrize(("victim", "how"), [(0, "kill"), (1, "cut")])
def test_a_lost_pod_ends_the_others(pod, cluster, victim, how):
    pods = [pod(rank, shell(WAIT, lease=4), pods=3) for rank in range(3)]
    until_up(pods)
    getattr(cluster.hosts[victim], how)()
    name = cluster.names[0] if victim == 0 else "pod-1.invalid"
    for node in {0, 1, 2} - {victim}:
        assert f"the host {name} was lost" in pods[node].ends_with(1)
    pods[victim].process.wait(60)


def test_deleting_one_pod_gives_all_ranks_their_grace(pod):
    source = shell("trap 'echo saved; exit' TERM; echo up; while :; do sleep 0.1; done")
    first, second = pods = [pod(rank, source) for rank in range(2)]
    until_up(pods)
    second.process.terminate()
    assert second.ends_with(-signal.SIGTERM).count("saved\n") == 2
    assert "the job was stopped on pod-1.invalid" in first.ends_with(1)
    assert first.output.count("saved\n") == 2


def test_one_pods_missing_file_starts_nothing_anywhere(pod, cluster):
    first = cluster.hosts[0]
    first.write("only_here.py", "open('ran', 'w')")
    for started in [pod(rank, "plain().run('only_here.py')") for rank in range(2)]:
        assert "pod-1.invalid: there is no only_here.py" in started.ends_with(125)
    assert not first.disk(first.home / "ran").exists()


@pytest.mark.parametrize(
    ("rank", "env", "message"),
    [
        (0, {}, f"pod-1.invalid: it did not join job-node-0-0.job on port {PORT} within 1 s"),
        (1, {}, f"job-node-0-0.job: it started no job on port {PORT} within 1 s"),
        (1, {"PET_MASTER_ADDR": "unborn.invalid"}, "(Policy.join_timeout): its name does not resolve"),
    ],
)
def test_the_wait_for_other_pods_is_bounded(pod, rank, env, message):
    assert message in pod(rank, shell("true", join_timeout=1), **env).ends_with(125)


def test_strangers_on_the_port_do_not_spoil_the_job(pod, cluster):
    def probe():
        with socket.socket() as line:
            return line.connect_ex((cluster.hosts[0].address, PORT)) == 0 and line.send(b"GET / HTTP/1.0\n\n")

    first = pod(0, shell("true"))
    wait_until(probe, 90)
    assert "its job has 2 hosts, and this one has 3" in pod(2, shell("true"), pods=3).ends_with(125)
    assert f"cannot listen on port {PORT}: Address already in use" in pod(0, shell("true")).ends_with(125)
    pod(1, shell("true")).ends_with(0)
    first.ends_with(0)


def test_mpirun_is_refused_since_pods_have_no_names():
    hosts = HostSet.detect({"PET_NNODES": "2", "PET_NODE_RANK": "0", "PET_MASTER_ADDR": "first"})
    with pytest.raises(SpecError, match="via='torchrun'"):
        Launcher(hosts, via="mpirun").plan("train.py")


def test_every_pod_warns_once_of_scripts_that_differ_and_of_a_folder_that_is_not_shared(pod, cluster):
    for host in cluster.hosts[:2]:
        host.write("fit.sh", f"[ $LAUNCHLIB_ATTEMPT = 1 ] # {host.name}")
    for started in [pod(rank, "plain(restarts=1).run('sh fit.sh')") for rank in range(2)]:
        output = started.ends_with(0)
        assert output.count("[launchlib] fit.sh on pod-1.invalid differs from the one on") == 1
        assert (
            output.count("[launchlib] the working folder of job-node-0-0.job is not shared with pod-1") == 1
        )
    assert not [mark for host in cluster.hosts for mark in host.disk(host.home).glob(".launchlib-*")]


@pytest.mark.parametrize(("asker", "how"), [(0, "assert job.request_stop()"), (2, "job.signal('SIGUSR1')")])
def test_one_pod_asks_all_to_stop_at_the_same_call(pod, asker, how):
    source = f"""
import os, time
def train():
    step = 0
    while not should_stop():
        log_metrics(step=(step := step + 1))
        time.sleep(0.001 * (1 + int(os.environ["RANK"])))
    return step
job = plain().replace(warm=False).start(train)
if os.environ["PET_NODE_RANK"] == "{asker}":
    next(point for point in job.metrics() if point.values["step"] > 20)
    {how}
print("stopped at", set(job.wait().values))
"""
    outputs = [started.ends_with(0) for started in [pod(rank, source, pods=3) for rank in range(3)]]
    [step] = {re.search(r"stopped at {(\d+)}", output)[1] for output in outputs}
    assert int(step) > 20


def test_pods_that_are_deleted_just_after_an_exception_still_name_it(pod, cluster):
    stubborn = "trap 'echo told' TERM; echo up; while :; do sleep 0.1; done"
    fails = "until [ -e go ]; do sleep 0.1; done; exec python -c 'raise KeyError(7)'"
    text = f'if [ "$RANK" = 0 ]; then echo up; {fails}; fi; {stubborn}'
    pods = [pod(rank, shell(text, grace=2)) for rank in range(2)]
    until_up(pods)
    cluster.hosts[0].write("go", "")
    wait_until(lambda: all("told" in one.output for one in pods))
    for one in pods:
        one.process.terminate()
    for one, host in zip(pods, cluster.hosts, strict=False):
        one.process.wait(30)
        (record,) = host.disk(host.home).glob(".local/state/launchlib/jobs/*/job.json")
        assert json.loads(record.read_text())["message"].startswith(
            "rank 0 on job-node-0-0.job raised KeyError"
        )
