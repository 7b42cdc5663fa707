"""Launches that meet in etcd. The nodes are launchers in this process; test_story.py has real hosts."""

import contextlib
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import alive, wait_until
from support.elastic import Ledger, said
from support.etcd import EtcdCluster

from launchlib import Elastic, HostError, HostSet, JobFailed, Launcher, Policy, SpecError
from launchlib.jobstore import presence


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with EtcdCluster(tmp_path_factory.mktemp("shared"), tls=True, auth=True) as cluster:
        yield cluster


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(tmp_path)
    yield ledger
    ledger.assert_no_overlap()


@pytest.fixture
def start(ledger):
    with contextlib.ExitStack() as stack:
        yield lambda launcher: stack.enter_context(launcher.start(ledger.command))


class Here:
    hostname = socket.gethostname()

    @staticmethod
    def outer_pid(pid):
        return pid


def node(etcd, job_id, nodes=2, *, slots=1, wait=None, **policy):
    elastic = Elastic(nodes, etcd=etcd.spec(), job_id=job_id, settle=0, wait=wait)
    return Launcher(
        HostSet.local(slots), via="direct", backend=None, elastic=elastic, policy=Policy(**policy)
    )


def test_a_spare_stands_in_and_a_finished_id_and_a_wrong_count_are_refused(etcd, start, ledger):
    launcher = node(etcd, "spare")
    first, second = start(launcher), start(launcher)
    ledger.next_attempt(Here, Here)
    spare, idle = start(launcher), start(launcher)
    said(idle, "standing by")
    with pytest.raises(SpecError, match=r"runs with nodes=2,.*asks for nodes=2:4"):
        start(node(etcd, "spare", "2:4"))
    with pytest.raises(SpecError, match="start or stop the launch on the node"):
        first.add_hosts("other")

    assert first.stop().state == "stopped"
    ledger.next_attempt(Here, Here)
    ledger.finish()
    assert second.wait().stdout(0).startswith("attempt 1")
    assert spare.wait().stdout(1).startswith("attempt 1")
    assert idle.wait().attempts == 0
    with pytest.raises(SpecError, match="already finished"):
        start(launcher)


def test_each_node_gets_its_own_ranks_values_and_ids_never_mix(etcd):
    def work():
        return os.environ["LAUNCHLIB_JOB_ID"], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    calls = [("one", 1), ("one", 2), ("one/nodes", 1), ("one/nodes", 1)]
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda call: node(etcd, call[0], slots=call[1]).call(work), calls))
    assert list(map(len, values)) == [1, 2, 1, 1]
    assert sorted(values[0] + values[1]) == [("one", rank, 3) for rank in range(3)]
    assert sorted(values[2] + values[3]) == [("one/nodes", rank, 2) for rank in range(2)]


def test_a_cluster_runs_a_node(etcd):
    with node(etcd, "cluster", 1).connect() as cluster:
        assert cluster.run(["echo", "here"]).stdout() == "here\n"


def test_a_node_that_cannot_start_or_wait_leaves_the_id_usable(etcd):
    with pytest.raises(HostError, match="no program absent"):
        node(etcd, "patience", restarts=5).run(["absent"])
    with pytest.raises(JobFailed, match="needs 2 nodes and has 1"):
        node(etcd, "patience", wait=0.1).run(["true"])
    assert node(etcd, "patience", 1).run(["true"]).ok


def test_a_short_outage_changes_nothing(tmp_path, ledger):
    with EtcdCluster(tmp_path) as etcd, contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(node(etcd, "outage").start(ledger.command)) for _ in range(2)]
        ledger.next_attempt(Here, Here)
        etcd.stop()
        for job in jobs:
            said(job, "etcd is unavailable")
        written = len(ledger.entries())
        wait_until(lambda: len(ledger.entries()) > written + 20)
        etcd.start()
        ledger.finish()
        assert [job.wait().attempts for job in jobs] == [1, 1]


def test_the_ranks_of_a_frozen_node_are_gone_before_the_next_attempt(etcd, start, ledger):
    launcher = node(etcd, "frozen", "1:2", lease=3, grace=0)
    frozen = start(launcher)
    ledger.next_attempt(Here)
    start(launcher)
    rank = ledger.next_attempt(Here, Here)[0]["pid"]
    controller = controller_of(frozen)
    os.kill(controller, signal.SIGSTOP)
    try:
        ledger.next_attempt(Here)
        assert not alive(rank)
    finally:
        os.kill(controller, signal.SIGCONT)
    ledger.next_attempt(Here, Here)
    ledger.finish()
    assert frozen.wait().ok


def controller_of(job):
    with presence.dial(job.log_dir) as line:
        return line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"via": "mpirun"}, "mpirun cannot"),
        ({"hosts": "localhost,other"}, "for itself alone"),
        ({"hosts": "other"}, "for itself alone"),
    ],
)
def test_what_cannot_work_is_refused(etcd, changes, why):
    with pytest.raises(SpecError, match=why):
        node(etcd, "refused").replace(**changes).run(["true"])
