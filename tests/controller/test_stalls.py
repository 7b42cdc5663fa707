"""A log disk that hangs, and stops and timeouts that come at awkward moments."""

import contextlib
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import alive, faults, namespaces, wait_until
from support.faults import Caller, Victim, launcher_on

from launchlib import Elastic, EnvSpec, Job, JobInfo, JobTimeout, Policy, Role
from launchlib.client import connection

LEASE = 2


@pytest.fixture
def log_disk(tmp_path):
    if not (namespaces.is_isolated() and os.path.exists("/dev/loop-control")):
        pytest.skip("needs root and loop devices, for a disk that can be frozen")
    image, folder = tmp_path / "image", tmp_path / "logs"
    folder.mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-O", "^has_journal", image, "200M"], check=True, capture_output=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    yield folder
    namespaces.unmount(folder)


@contextlib.contextmanager
def frozen(folder):
    """Every write hangs, as on an NFS server that is away. It thaws even if this process is killed."""
    script = 'fsfreeze -f "$0" || exit; echo; read line; fsfreeze -u "$0"'
    pipe = subprocess.PIPE
    with subprocess.Popen(["sh", "-c", script, folder], stdin=pipe, stdout=pipe) as freezer:
        assert freezer.stdout.readline()
        yield


def test_a_write_that_hangs_for_longer_than_the_lease(tmp_path):
    go, beats = tmp_path / "go", tmp_path / "beats"
    wait = f"until [ -e {go} ]; do sleep 0.05; done"
    script = f"echo up >&2; {wait}; if [ $RANK = 0 ]; then head -c 150000000 /dev/zero; exit; fi; "
    script += f"for i in $(seq {20 * LEASE}); do echo $i >> {beats}; sleep 0.1; done"
    launcher = launcher_on(None, lease=LEASE).replace(hosts="localhost:2")
    with launcher.start(["sh", "-c", script]) as job:
        log = job.log_dir / "attempt-0" / "worker-0.stdout"
        wait_until(log.parent.exists)
        os.mkfifo(log)
        go.touch()
        try:
            wait_until(lambda: beats.exists() and len(beats.read_text().split()) == 20 * LEASE, 20)
            status = Path(f"/proc/{faults.controller_pid()}/status").read_text()
            assert int(status.partition("VmHWM:")[2].split()[0]) < 100_000  # kB: the rest waits in the rank.
        finally:
            reader = subprocess.Popen(["wc", "-c", log], stdout=subprocess.PIPE)
        with reader, pytest.warns(RuntimeWarning, match="Illegal seek"):  # Unlike a file.
            assert job.wait(60).ok
            assert int(reader.stdout.read().split()[0]) == 150_000_000


@pytest.mark.filterwarnings("ignore:launchlib. writing to")
def test_a_frozen_log_disk_delays_only_the_results(tmp_path, log_disk):
    first, second = Victim(tmp_path / "first"), Victim(tmp_path / "second")
    launcher = launcher_on(None, lease=LEASE).replace(log_dir=log_disk)
    with launcher.connect() as cluster, ThreadPoolExecutor(1) as pool:
        healthy, stopped = cluster.start(first.command), cluster.start(second.command)
        first.wait()
        second.wait()
        with frozen(log_disk):
            past_the_lease = time.monotonic() + 1.5 * LEASE
            stopping = pool.submit(stopped.stop)
            wait_until(lambda: not any(alive(second.pid(rank)) for rank in range(4)))
            wait_until(lambda: len(healthy.stacks()) == 4 and time.monotonic() > past_the_lease)
            assert first.is_running()
        assert stopping.result().state == "stopped"
        first.finish()
        steps = healthy.wait().stdout(3).splitlines()
    assert [int(line.split()[1]) for line in steps] == list(range(len(steps)))


def slow_start(phase, mark):
    """A launcher and its work, which touch ``mark`` in that phase and then never get past it."""
    launcher, hang = launcher_on(None), f"touch {mark}; sleep 600"
    if phase == "activation":
        return launcher.replace(env=EnvSpec(activate=hang)), ["true"]
    return launcher, [Role("store", f"{hang}; python serve.py", service=True), Role("worker", ["true"])]


@pytest.mark.parametrize("how", ["stop", "Ctrl-C", "timeout"])
@pytest.mark.parametrize("phase", ["activation", "service"])
def test_a_start_that_hangs_can_be_ended(tmp_path, phase, how):
    launcher, work = slow_start(phase, tmp_path / "mark")
    caller = Caller(launcher.replace(policy=Policy(grace=0.5, timeout=2 if how == "timeout" else None)), work)
    if how != "timeout":
        wait_until((tmp_path / "mark").exists)
    if how == "Ctrl-C":
        caller.signal(signal.SIGINT)
    elif how == "stop":
        with Job.attach(wait_until(JobInfo.all)[0].id) as job:
            assert job.stop().state == "stopped"
    verdict = caller.verdict(30)
    assert isinstance(verdict, {"stop": Exception, "Ctrl-C": KeyboardInterrupt, "timeout": JobTimeout}[how])
    assert JobInfo.all()[0].state == ("failed" if how == "timeout" else "stopped")


def test_a_stop_on_the_heels_of_an_exception_keeps_it(tmp_path):
    victim = Victim(tmp_path, "stubborn", "alone")
    with launcher_on(None, restarts=3, grace=600).start(victim.command) as job, ThreadPoolExecutor(1) as pool:
        victim.wait()
        victim.order(2, "raise")
        wait_until(lambda: job.state == "stopping")
        stopping = pool.submit(job.stop)
        wait_until(stopping.running)
        job.stacks()
        victim.finish()
        result = stopping.result()
    assert (result.state, result.attempts) == ("failed", 1)
    assert str(result.error()).startswith("rank 2 on localhost raised ValueError: bad batch")


def test_a_stop_while_a_job_waits_to_start_again_keeps_the_last_failure(tmp_path):
    victim = Victim(tmp_path, "alone", size=1)
    launcher = launcher_on(None, restarts=3, grace=600).replace(hosts="localhost:1", elastic=Elastic(1))
    with launcher.start([*victim.command, "stubborn"]) as job:
        victim.wait()
        victim.order(0, "raise, then block")
        wait_until(lambda: job.state == "stopping")
        job.remove_hosts("localhost")
        faults.kill(victim.pid(0))
        wait_until(lambda: job.state == "waiting")
        result = job.stop()
    assert result.state == "stopped" and "bad batch" in result.failures[1].traceback
    assert "on request\nBefore that, rank 0 on localhost raised ValueError" in str(result.error())


def test_a_job_that_ends_before_it_began_is_reported_though_the_disk_is_slow(monkeypatch):
    slow_disk = (
        "import asyncio; from launchlib.controller.reporter import Reporter; "
        "Reporter.saved = lambda self: asyncio.sleep(0.2); main()"
    )
    monkeypatch.setattr(connection, "_ENTRY", connection._ENTRY.removesuffix("main()") + slow_disk)
    with pytest.raises(JobTimeout):
        launcher_on(None, timeout=0.001).run("true")
