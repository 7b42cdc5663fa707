"""A function as a job: its values, wherever they are asked for, and the names of jobs."""

import asyncio
import json
import os
import pickle
import time
from functools import partial

import pytest
from support import alive, faults, wait_until
from support.commandline import DIRECT, launchlib

from launchlib import Job, JobFailed, JobInfo, Launcher, LaunchError, Policy, SpecError
from launchlib.jobstore.values import ValueWriter, value_path

LOCAL = Launcher("localhost:2", via="direct", backend=None, echo=False)


def test_a_function_is_run_started_awaited_and_stopped():
    def scaled(factor):
        return factor * int(os.environ["RANK"])

    async def awaited():
        with cluster.start(partial(scaled, 3)) as job:
            return await job

    with LOCAL.connect() as cluster:
        result = cluster.run(partial(scaled, 2))
        assert result.values == pickle.loads(pickle.dumps(result)).values == [0, 2]
        assert JobInfo.find(result.id).command.endswith("scaled()")
        assert asyncio.run(awaited()).values == [0, 3]
        stopped = cluster.start(partial(time.sleep, 100)).stop()
        with pytest.raises(JobFailed, match="the job was stopped"):
            _ = stopped.values


def test_the_values_are_those_of_the_attempt_that_succeeded():
    def flaky():
        attempt, rank = int(os.environ["LAUNCHLIB_ATTEMPT"]), int(os.environ["RANK"])
        return (attempt, rank) if attempt or not rank else 1 / 0

    assert LOCAL.replace(policy=Policy(restarts=1)).run(flaky).values == [(1, 0), (1, 1)]


def test_a_job_without_values_says_why():
    with LOCAL.connect() as cluster:
        with pytest.raises(SpecError, match=r"missing a required argument: 'rate'.*partial\("):
            cluster.start(lambda rate: rate)
        with pytest.raises(SpecError, match="has no values: only a function"):
            _ = cluster.run("true").values
        with pytest.raises(JobFailed, match="ZeroDivisionError"):
            _ = cluster.run(lambda: 1 / 0, check=False).values
        with pytest.raises(LaunchError, match=r"no value of rank 0.*exited before the function returned"):
            _ = cluster.run(lambda: os._exit(0)).values


def test_call_leaves_no_value_on_disk():
    assert LOCAL.call(bytes, 10) == [bytes(10)] * 2
    assert list(JobInfo.all()[-1].log_dir.rglob("*.value")) == []


def test_a_detached_function_returns_while_the_caller_is_switched_off(network, shared):
    def work():
        while not os.path.exists(f"{shared}/go"):
            time.sleep(0.02)
        return os.environ["RANK"] * 700_000  # Several pieces.

    launcher = faults.launcher_on(network, "direct", lease=3).replace(backend=None)
    with launcher.start(work, detach=True, name="over night"):
        controller = faults.controller_pid()
    faults.kill(controller)
    wait_until(lambda: not alive(controller))
    (shared / "go").touch()
    wait_until(lambda: not any(host.pids() for host in network.hosts), 60)
    with Job.attach("over night") as job:
        assert job.wait().values == [rank * 700_000 for rank in "0123"]
    faults.wait_until_clean(network.hosts)


def test_a_value_is_written_afresh_by_a_new_controller_and_never_in_part(tmp_path):
    path = value_path(tmp_path, 0, 1)
    ValueWriter(tmp_path).write(0, 1, b"ab", False)
    assert not path.exists()
    writer = ValueWriter(tmp_path)
    writer.write(0, 1, b"ab", False)
    writer.write(0, 1, b"c", True)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"abc", 0o600)

    path = value_path(tmp_path, 0, 2)
    path.with_suffix(".part").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        writer.write(0, 2, b"ab", False)
    writer.write(0, 2, b"c", True)
    assert not path.exists()


def test_a_name_means_its_newest_job_to_attach_and_on_the_command_line():
    first = LOCAL.run("echo first", name="lr=0.1 \u03b2")
    launchlib("run", *DIRECT, "--name", "lr=0.1 \u03b2", "echo", "second")
    lookalike = LOCAL.run("echo 'lr=0.1 \u03b2'", name=first.id)
    assert Job.attach("lr=0.1 \u03b2").wait().stdout(0) == "second\n"
    assert (Job.attach(first.id).id, Job.attach(lookalike.id).name) == (first.id, first.id)
    assert launchlib("logs", "lr=0.1 \u03b2", "--rank", 0).stdout == "second\n"
    head, row, *_ = launchlib("ls").stdout.splitlines()
    assert row.index("lr=0.1") == head.index("NAME")
    assert json.loads(launchlib("ls", "--json").stdout)[0]["name"] == first.name == "lr=0.1 \u03b2"


@pytest.mark.parametrize("name", ["", " a", "a/b", "a\nb", "\x1b[2J", "x" * 101, 7])
def test_a_bad_name_is_refused_before_anything_starts(name):
    with pytest.raises(SpecError, match="a job's name is text"):
        LOCAL.start("true", name=name)
    assert JobInfo.all() == []
