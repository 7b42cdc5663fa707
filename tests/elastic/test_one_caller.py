"""Restarts and changing hosts, driven by one caller."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import alive, wait_until
from support.elastic import Ledger, said, seats, terminate
from support.launching import engine

from launchlib import (
    Elastic,
    EnvSpec,
    Host,
    HostError,
    HostSet,
    Job,
    JobFailed,
    JobTimeout,
    Launcher,
    Policy,
    SpecError,
)
from launchlib.spec.hosts import Share

pytestmark = pytest.mark.filterwarnings("ignore:launchlib. (leaving out|the working folder)")
LOCAL = Launcher("localhost:2", via="direct", backend=None)


@pytest.fixture
def ledger(shared):
    ledger = Ledger(shared)
    yield ledger
    ledger.assert_no_overlap()


@pytest.fixture
def launcher(network):
    def make(hosts, nodes, restarts=0, *, via="direct", **elastic):
        elastic = Elastic(nodes, **{"settle": 0, **elastic}) if nodes else None
        policy = Policy(restarts=restarts)
        return Launcher(hosts, ssh=network.ssh, via=via, backend=None, elastic=elastic, policy=policy)

    return make


def test_restarts_back_off_and_the_error_shows_each_cause():
    command = ["sh", "-c", 'echo "try $LAUNCHLIB_ATTEMPT"; exit $((RANK * (3 + LAUNCHLIB_ATTEMPT)))']
    with pytest.raises(JobFailed) as caught:
        LOCAL.replace(policy=Policy(restarts=2)).run(command)
    result = caught.value.result
    assert (caught.value.cause.exit_code, result.attempts) == (5, 3)
    for attempt in range(3):
        assert f"attempt {attempt}: rank 1 on localhost exited with code {3 + attempt}" in str(caught.value)
        assert result.stdout(1, attempt=attempt) == f"try {attempt}\n"
    assert "waiting: backing off before restart 2 of 2" in result.notices


def test_a_function_returns_the_values_of_its_last_attempt():
    def work():
        if (os.environ["LAUNCHLIB_ATTEMPT"], os.environ["RANK"]) == ("0", "1"):
            raise ValueError("bad batch")
        return os.environ["LAUNCHLIB_ATTEMPT"]

    assert LOCAL.replace(policy=Policy(restarts=1)).call(work) == ["1", "1"]


def test_a_stall_is_restarted_and_the_timeout_is_not():
    stalls_once = ["sh", "-c", '[ "$LAUNCHLIB_ATTEMPT" != 0 ] || exec sleep 600']
    assert LOCAL.replace(policy=Policy(restarts=9, stall_timeout=1)).run(stalls_once).attempts > 1
    with pytest.raises(JobTimeout) as caught:
        LOCAL.replace(policy=Policy(restarts=9, timeout=1)).run(["sleep", "600"])
    assert caught.value.result.attempts <= 1


def test_fixed_hosts_wait_for_a_lost_one_while_restarts_last(launcher, network, ledger):
    pair = network.hosts[:2]
    with launcher("node[0-1]", None, restarts=9).start(ledger.command) as job:
        ledger.next_attempt(*pair)
        with pytest.raises(SpecError, match="Elastic"):
            job.add_hosts("node2")
        terminate(pair[1])
        said(job, "starting again after attempt 1: node1")
        pair[1].revive()
        assert seats(ledger.next_attempt(*pair)) == ["box0", "box1"]


def test_it_starts_on_the_hosts_that_it_reaches_and_takes_the_others_later(launcher, network, ledger):
    a, b, c = network.hosts[:3]
    a.kill()
    with launcher("node[0-2]", "2:3").start(ledger.command) as job:
        assert seats(ledger.next_attempt(b, c)) == ["box1", "box2"]
        assert "refused" in said(job, "leaving out node0")[0]
        a.revive()
        assert seats(ledger.next_attempt(a, b, c)) == ["box1", "box2", "box0"]
        assert len(said(job, "leaving out")) == 1


@pytest.mark.parametrize("via", ["direct", "openmpi4", "openmpi5", "mpich"])
def test_spares_stand_in_for_a_removed_and_a_lost_host(via, launcher, network, ledger):
    a, b, c, d = network.hosts[:4]
    with launcher("node[0-3]:2", 2, via=engine(via)).start(ledger.command) as job:
        ledger.next_attempt(a, b, slots=2)
        job.remove_hosts("node1")
        assert seats(ledger.next_attempt(a, c, slots=2)) == ["box0", "box0", "box2", "box2"]
        wait_until(lambda: not b.pids(), what="the job to leave node1")
        terminate(a)
        assert seats(ledger.next_attempt(c, d, slots=2)) == ["box2", "box2", "box3", "box3"]
        with pytest.raises(SpecError, match="no host node9"):
            job.remove_hosts("node9")
        ledger.finish()
        assert job.wait().attempts == 3


def test_a_first_host_that_returns_gives_rank_0_to_the_survivor(launcher, network, ledger):
    pair = network.hosts[:2]
    with launcher("node[0-1]", 2).start(ledger.command):
        ledger.next_attempt(*pair)
        terminate(pair[0])
        pair[0].revive()
        assert seats(ledger.next_attempt(*pair)) == ["box1", "box0"]


def test_a_host_that_keeps_failing_is_set_aside_until_it_is_added_again(launcher, network, ledger):
    a, b = network.hosts[:2]
    with launcher("node[0-1]", "1:2", restarts=2).start(ledger.command) as job:
        for _ in range(2):
            os.kill(ledger.next_attempt(a, b)[1]["pid"], signal.SIGKILL)
        ledger.next_attempt(a)
        said(job, "setting node1 aside")
        job.add_hosts("node1")
        ledger.next_attempt(a, b)


def test_a_newcomer_that_cannot_work_with_the_job_does_not_disturb_it(launcher, network, ledger):
    with launcher("node0", "1:3").replace(backend="auto").start(ledger.command) as job:
        [rank] = ledger.next_attempt(network.hosts[0])
        job.add_hosts([Host("node1", interface="ib9"), Host("node2", interface="docker0")])
        assert "no interface ib9" in said(job, "leaving out node1")[0]
        assert "node0 cannot reach it" in said(job, "leaving out node2")[0]
        assert alive(rank["pid"])


def test_a_first_host_that_nobody_reaches_is_the_one_left_out(launcher, network, ledger):
    hosts = [Host("node0", interface="docker0"), "node1", "node2"]
    elastic = launcher(hosts, 2).replace(backend="auto")
    with elastic.start(ledger.command) as job:
        assert ledger.next_attempt(*network.hosts[1:3])[0]["attempt"] == 0
        assert "no host can work with it" in said(job, "leaving out node0")[0]


def test_a_host_whose_job_network_breaks_is_found_out_after_failures(launcher, network, ledger):
    a, b, c = network.hosts[:3]
    with launcher("node[0-2]", 2, restarts=2).replace(backend="auto").start(ledger.command) as job:
        os.kill(ledger.next_attempt(a, b)[0]["pid"], signal.SIGKILL)
        second = ledger.next_attempt(a, b)[1]
        b.run(f"ip route add unreachable {a.address}", as_root=True)
        try:
            os.kill(second["pid"], signal.SIGKILL)
            assert ledger.next_attempt(a, c)[0]["attempt"] == 2
            assert "cannot reach node0" in said(job, "leaving out node1")[0]
        finally:
            b.run(f"ip route del unreachable {a.address}", as_root=True)


def test_a_mistake_fails_the_launch_instead_of_waiting(launcher):
    with pytest.raises(HostError, match=r"node0: there is no absent.py.*\nnode1: there is no absent.py"):
        launcher("node[0-1]", "1:2").start(["python", "absent.py"])


def test_waiting_can_be_limited_or_stopped(launcher, network, ledger):
    with launcher("node0", 2).start(ledger.command) as job:
        assert (job.state, job.plan.world_size) == ("waiting", 0)
        assert job.stop().state == "stopped"
    with launcher("node[0-1]", 2, wait=0.2).start(ledger.command) as job:
        ledger.next_attempt(*network.hosts[:2])
        terminate(network.hosts[1])
        with pytest.raises(JobFailed, match=r"needs 2 nodes and has 1.*wait=.*\n  attempt 0: .*node1"):
            job.wait()


def test_an_added_host_has_its_secrets_masked_and_its_files_fetched(launcher, network, tmp_path):
    command = ["sh", "-c", '[ -z "$API_TOKEN" ] || { echo kept > out; echo "$API_TOKEN"; exit 1; }']
    elastic = launcher("node0", 2).replace(env=EnvSpec(secrets=["API_TOKEN"]), echo=False)
    with elastic.start(command) as job:
        job.add_hosts(Host("node1", env={"API_TOKEN": "hunter2hunter2"}))
        with pytest.raises(JobFailed, match=r"\*\*\*") as caught:
            job.wait()
    assert "hunter2" not in str(caught.value)
    assert [path.read_text() for path in job.download("out", tmp_path / "back")] == ["kept\n"]


def test_a_detached_job_is_resized_from_another_handle(launcher, network, ledger):
    with launcher("node0", 2).start(ledger.command, detach=True) as started:
        pass
    with Job.attach(started.id) as job:
        job.add_hosts("node1")
        ledger.next_attempt(*network.hosts[:2])
        ledger.finish()
        assert job.wait().ok


def test_a_function_follows_discover_which_runs_in_the_caller(launcher, network, shared):
    answers, failures, lock = [[]], [], threading.Lock()  # A lock cannot be sent to another process.

    def discover():
        with lock:
            if answers[-1] is None:
                failures.append(1)
                raise OSError("the cloud is down")
            return answers[-1]

    def work(folder):
        (folder / os.uname().nodename).touch()
        if os.environ["WORLD_SIZE"] == "1":
            signal.pause()
        return os.uname().nodename

    with ThreadPoolExecutor(1) as pool, pytest.warns(RuntimeWarning, match="the cloud is down") as warned:
        elastic = launcher("node4", "1:2", discover=discover).replace(env=EnvSpec(cwd=shared))
        values = pool.submit(elastic.call, work, shared)
        try:
            answers.append("node0\n")
            wait_until((shared / "box0").exists)
            answers.append(None)
            wait_until(lambda: len(failures) > 1)
        finally:
            answers.append(["node1", Host("node2", 2)])
        assert values.result(90) == ["box1", "box2", "box2"]
    assert len(warned) == 1
    assert not (shared / "box4").exists()


@pytest.mark.parametrize(
    ("changes", "detach", "why"),
    [
        ({"elastic": Elastic(1, discover=lambda: None)}, False, "discover gave no hosts.*NoneType"),
        ({"elastic": Elastic(1, discover=lambda: 1 / 0)}, False, "ZeroDivisionError"),
        ({"elastic": Elastic(1, discover=list)}, True, "detached job outlives"),
        ({"elastic": Elastic(2), "hosts": HostSet("a,b", share=Share(0, 29500))}, False, "agree in etcd"),
    ],
)
def test_what_cannot_work_is_refused(changes, detach, why):
    with pytest.raises(SpecError, match=why):
        LOCAL.replace(**changes).start(["true"], detach=detach)
