"""What the released code started, recorded or pickled works with today's. It comes from git's history."""

import contextlib
import json
import pickle
import signal
import socket
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import alive, faults, require, wait_until

import launchlib
from launchlib import (
    EnvSpec,
    HostSet,
    Job,
    JobFailed,
    JobInfo,
    Launcher,
    LaunchError,
    Output,
    Plan,
    Policy,
    RankExited,
    RankStarted,
    Share,
    SpecError,
)

RELEASE = "e21820846290263e9f1858eed09ae38824554805"
# It counts until it is stopped. On SIGUSR1 it says so, and on SIGUSR2 it raises.
COUNTER = """
import itertools, os, signal, time
def fail(*_):
    raise ValueError("bad batch")
signal.signal(signal.SIGUSR1, lambda *_: os.write(2, b"poked"))
signal.signal(signal.SIGUSR2, fail)
for step in itertools.count():
    os.write(1, b"%d\\n" % step)
    time.sleep(0.02)
"""
VALUES = """[
    Launcher("localhost:2", via="direct", backend=None, echo=False, env={"WORD": "kept"}),
    Launcher(
        "me@gpu[1-2]:8",
        via=Mpirun("--bind-to numa"),
        backend="ucc",
        ssh=SSH(user="me", host_keys="accept-new"),
        elastic=Elastic("1:2", etcd=Etcd("etcd:2379"), job_id="run-7"),
        warm=["json"],
    ),
    Launcher("gpu1", backend="nccl"),
    EnvSpec({"A": 1}, forward="NCCL_*", secrets="HF_TOKEN", prepend={"PATH": ["/a", "/b"]}, cwd="/work"),
    HostSet([Host("a", 2, port=2222, env={"B": "2"}), "b:4"], share=Share(1, 29500)),
    HostSet("a,b", srun=True),
    Policy(timeout=60, grace=1, restarts=2),
    Role("trainer", "cd x && python fit.py", per_host=2),
    Role("server", ["python", "serve.py"], service=True),
]"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs source text with the release's names and launcher, and gives the value of its ``answer``."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(
        ["git", "archive", RELEASE, "launchlib"], cwd=Path(__file__).parents[2], capture_output=True
    )
    require(archive.returncode == 0, f"needs a clone with its history: {archive.stderr.decode()}")
    # An environment of its own, so that the controller it starts is the release's too.
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/python*/site-packages")
    subprocess.run(["tar", "-x", "-C", packages], input=archive.stdout, check=True)
    (packages / "requirements.pth").write_text(sysconfig.get_path("purelib"))

    def run(source):
        program = (
            "import pickle, sys, launchlib\nfrom launchlib import *\n"
            f"assert launchlib.__file__.startswith({str(packages)!r})\n"
            "launcher = Launcher('localhost:2', via='direct', backend=None, echo=False)\n"
            f"{source}\nsys.stdout.buffer.write(pickle.dumps(answer))"
        )
        return pickle.loads(subprocess.check_output([folder / "bin/python", "-I", "-c", program], timeout=90))

    return run


@pytest.fixture
def detach(released):
    """Gives the id of a job that the release has started, once both of its ranks count."""
    started = []

    def start(*, is_switched_off, changes=""):
        job_id = released(
            f"job = launcher.replace({changes}).start(['python', '-c', {COUNTER!r}], detach=True)\n"
            "ranks = set()\n"
            "for event in job.events():\n"
            "    ranks |= {event.rank} if isinstance(event, Output) else set()\n"
            "    if len(ranks) == 2: break\n"
            "answer = job.id"
        )
        started.append(job_id)
        if is_switched_off:
            faults.kill(faults.controller_pid())
            wait_until(lambda: JobInfo.find(job_id).state == "unknown")
        return job_id

    yield start
    for job_id in started:
        with contextlib.suppress(launchlib.LaunchError), Job.attach(job_id) as job:
            job.stop()


@pytest.mark.parametrize("is_switched_off", [False, True])
@pytest.mark.parametrize("is_remote", [False, True])
def test_its_detached_job_is_attached_followed_and_stopped(request, is_switched_off, is_remote):
    network = request.getfixturevalue("network") if is_remote else None
    changes = f"hosts={network.hostset(1, 2)!r}, ssh={network.ssh!r}" if is_remote else ""
    job_id = request.getfixturevalue("detach")(is_switched_off=is_switched_off, changes=changes)
    with Job.attach(job_id) as job, Job.attach(job_id) as second:
        assert (job.state, job.plan.world_size) == ("running", 2)
        assert [stack.frames[0].function for stack in second.stacks()] == ["<module>"] * 2
        if is_switched_off:  # Its agents know no roles, so no rank gets the signal.
            assert job.signal(signal.SIGKILL, role="worker") == [0, 1]
        else:
            with pytest.raises(LaunchError, match="cannot signal one role alone"):
                job.signal(signal.SIGKILL, role="worker")
        assert job.signal(signal.SIGUSR1, ranks=[1]) == []
        poked = next(event for event in job.events() if getattr(event, "stream", "") == "stderr")
        assert (poked.rank, poked.data) == (1, b"poked")
        with pytest.raises(SpecError, match="Elastic"):
            second.add_hosts("other")
        result, events = job.stop(), list(job.events())
        assert result.state == second.wait(check=False).state == "stopped"
    for rank in range(2):
        steps = result.stdout(rank).split()
        assert steps == [str(step) for step in range(len(steps))] != []
        started, exited = (e for e in events if isinstance(e, RankStarted | RankExited) and e.rank == rank)
        assert exited.signal == signal.SIGTERM
        assert not (network.hosts[rank].outer_pid(started.pid) if is_remote else alive(started.pid))
    if is_remote:
        wait_until(lambda: faults.litter_on(network.hosts) == [])
    assert JobInfo.find(job_id).state == "stopped"


@pytest.mark.parametrize("is_switched_off", [False, True])
def test_its_detached_job_fails_with_the_cause(detach, is_switched_off):
    with Job.attach(detach(is_switched_off=is_switched_off)) as job:
        job.signal(signal.SIGUSR2, ranks=[1])
        with pytest.raises(JobFailed, match=r"^rank 1 on localhost raised ValueError: bad batch") as caught:
            job.wait(60)
    assert [stack.rank for stack in caught.value.stacks] == [0]


def test_its_elastic_job_can_lose_a_host(detach):
    with Job.attach(detach(is_switched_off=False, changes="elastic=Elastic('1:2')")) as job:
        job.remove_hosts("localhost")
        wait_until(lambda: job.state == "waiting")
        assert job.stop().state == "stopped"


def test_its_records_and_results_open(released):
    good, error, count = released(
        "good = launcher.run(['sh', '-c', 'echo rank $RANK'])\n"
        "script = '[ $RANK = 0 ] && exec sleep 60; echo no >&2; exit 3'\n"
        "bad = launcher.run(['sh', '-c', script], check=False)\n"
        "answer = good, bad.error(), len(list(Job.attach(bad.id).events()))"
    )
    assert [(job.id, job.returncode) for job in JobInfo.all()] == [(good.id, 0), (error.result.id, 3)]
    assert Job.attach(good.id).wait() == good
    assert (good.stdout(1), good.plan.hosts) == ("rank 1\n", ("localhost",))
    job = Job.attach(error.result.id)
    with pytest.raises(JobFailed) as caught:
        job.wait()
    assert (str(caught.value), caught.value.cause) == (str(error), error.cause)
    assert caught.value.stacks == error.stacks
    events = list(job.events())
    assert len(events) == count
    assert [event.data for event in events if isinstance(event, Output)] == [b"no\n"]


def test_its_pickled_values_equal_todays_and_work(released):
    values, plan, as_json = released(
        "import json\n"
        "plan = Launcher('gpu[1-2]:2', backend='gloo').plan('python fit.py')\n"
        f"answer = {VALUES}, plan, json.dumps(plan.to_dict())"
    )
    today = eval(VALUES, {name: getattr(launchlib, name) for name in launchlib.__all__})
    assert values == today and set(values) == set(today) and repr(values) == repr(today)
    assert pickle.loads(pickle.dumps(values)) == today
    assert plan == Plan._from_dict(json.loads(as_json))
    assert "--node-rank=1" in plan.script("gpu2").replace("node_rank", "node-rank")

    def first(kind):
        return next(value for value in values if isinstance(value, kind))

    launcher = first(Launcher).replace(policy=first(Policy))
    assert launcher.run([sys.executable, "-c", "import os; print(os.environ['WORD'])"]).stdout(1) == "kept\n"
    plan = launcher.replace(hosts=first(HostSet), env=first(EnvSpec)).plan("true")
    assert (plan.world_size, plan.processes[0].cwd) == (6, "/work")


@pytest.mark.parametrize(
    ("value", "saved"),
    [
        (Policy(grace=1), {"grace": 1, "since_removed": 2}),
        (EnvSpec(cwd="/work"), {"cwd": "/work"}),  # Its defaults stand only in its own __init__.
    ],
)
def test_fields_that_a_pickle_lacks_get_their_defaults(value, saved):
    class Older:
        def __reduce__(self):
            return object.__new__, (type(value),), saved

    assert pickle.loads(pickle.dumps(Older())) == value


def test_it_cannot_attach_to_a_job_of_today_and_leaves_that_as_it_is(released):
    with Launcher("localhost", via="direct", backend=None).start("sleep 60") as job:
        record = (job.log_dir / "job.json").read_bytes()
        # The record's version would stop it at the record, before it meets the controller.
        refusal = released(
            "Record = launchlib.runtime.records.Record\n"
            "Record.read = lambda folder: Record(id=folder.name, command='', created=0, access={})\n"
            f"try: Job.attach({job.id!r})\n"
            "except RuntimeError as error: answer = str(error)"
        )
        assert "run by a newer launchlib" in refusal
        assert (job.log_dir / "job.json").read_bytes() == record
        assert len(job.stacks()) == 1


@pytest.mark.parametrize("own_rank", [0, 1])
def test_its_host_and_one_of_today_run_their_shares_of_one_job(released, own_rank, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    hosts, gate = "127.0.0.1,127.0.0.2", tmp_path / "gate"
    command = ["sh", "-c", f"echo $RANK of $WORLD_SIZE; until [ -e {gate} ]; do sleep 0.02; done"]
    ours = Launcher(HostSet(hosts, share=Share(own_rank, port)), via="direct", backend=None, echo=False)
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(
            released,
            f"hosts, policy = HostSet({hosts!r}, share=Share({1 - own_rank}, {port})), Policy(timeout=60)\n"
            f"answer = launcher.replace(hosts=hosts, policy=policy).run({command!r}).stdout({1 - own_rank})",
        )
        with ours.replace(policy=Policy(timeout=30)).start(command) as job:
            next(event for event in job.events() if isinstance(event, Output))
            with pytest.raises(LaunchError, match="beside a host that runs launchlib"):
                job.request_stop()
            gate.touch()
            assert job.wait().stdout(own_rank) == f"{own_rank} of 2\n"
        assert theirs.result() == f"{1 - own_rank} of 2\n"
