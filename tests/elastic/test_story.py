"""Nodes come and go on real hosts. The tests run from one caller, and with no caller on etcd."""

import contextlib
import os
import signal

import pytest
from support import alive, wait_until
from support.elastic import Ledger, OneCaller, OnEtcd, seats, terminate
from support.etcd import EtcdCluster

pytestmark = pytest.mark.filterwarnings("ignore:launchlib. the working folder")


@pytest.fixture
def ledger(shared):
    return Ledger(shared)


@pytest.fixture(params=["one caller", "etcd"])
def make_job(request, network, ledger, tmp_path):
    with contextlib.ExitStack() as stack:

        def make(nodes, **options):
            if request.param == "one caller":
                job = OneCaller(network, ledger, nodes, **options)
            else:
                etcd = stack.enter_context(EtcdCluster(tmp_path, address=network.controller_address))
                job = OnEtcd(network, ledger, nodes, etcd=etcd, job_id="story", **options)
            return stack.enter_context(contextlib.closing(job))

        yield make
    ledger.assert_no_overlap()


def ready(job, *hosts):
    return f"ready with hosts {[job.name(host) for host in hosts]}"


@pytest.mark.allow_leaks("folders")  # Nobody is left to clean a killed host.
def test_both_nodes_are_replaced_and_no_restart_is_used(make_job, network, ledger):
    first, second, third, fourth = network.hosts[:4]
    job = make_job(2, lease=4, grace=0)
    job.join(first)
    job.expect(first, "not ready")
    assert not ledger.entries()

    job.join(second)
    for host in first, second:
        job.expect(host, ready(job, first, second))
    attempts = [ledger.next_attempt(first, second)]

    terminate(second)
    job.expect(first, "not ready")
    wait_until(lambda: not any(alive(entry["pid"]) for entry in attempts[0]))
    job.join(third)
    job.expect(first, ready(job, first, third))
    attempts.append(ledger.next_attempt(first, third))

    first.kill()
    job.expect(third, "not ready")
    job.join(fourth)
    job.expect(third, ready(job, third, fourth))
    attempts.append(ledger.next_attempt(third, fourth))

    ledger.finish()
    assert [job.returncode(third), job.returncode(fourth)] == [0, 0]
    assert list(map(seats, attempts)) == [["box0", "box1"], ["box0", "box2"], ["box2", "box3"]]
    masters = [ranks[0]["master"] for ranks in attempts]
    assert [master.split(":")[0] for master in masters] == [first.address, first.address, third.address]
    assert masters[0] != masters[1]
    for host, (entry, *_) in zip([first, first, third], attempts, strict=True):
        log = job.log_dir(host) / f"attempt-{entry['attempt']}" / "worker-0.stdout"
        assert log.read_text() == f"attempt {entry['attempt']} on {host.hostname}\n"


@pytest.mark.parametrize("make_job", ["etcd"], indirect=True)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_launching_process_alone_takes_its_node_out(number, make_job, network, ledger):
    staying, going = network.hosts[:2]
    job = make_job("1:2", lease=600)  # It must leave in order: the test would not outlast this lease.
    job.join(staying, going)
    ledger.next_attempt(staying, going)
    job.processes[going].send_signal(number)
    ledger.next_attempt(staying)
    wait_until(lambda: not going.pids())
    ledger.finish()
    assert job.returncode(staying) == 0


@pytest.mark.allow_leaks("folders")
@pytest.mark.parametrize("make_job", ["etcd"], indirect=True)
def test_a_killed_node_is_replaced_without_waiting_for_its_lease(make_job, network, ledger):
    staying, going = network.hosts[:2]
    job = make_job("1:2", lease=600, grace=0)
    job.join(staying, going)
    ledger.next_attempt(staying, going)
    # Until the lookout has been greeted. These ranks make no connections of their own.
    wait_until(lambda: "bytes_received" in staying.run(["ss", "-tni", "dst", going.address]).stdout)
    going.kill()
    ledger.next_attempt(staying)
    ledger.finish()
    assert job.returncode(staying) == 0


def test_a_range_grows_shrinks_waits_and_recovers(make_job, network, ledger):
    hosts = {host.hostname: host for host in network.hosts}
    job = make_job("2:4", settle=0.5)
    job.join(*network.hosts[:3])
    three = seats(ledger.next_attempt(*network.hosts[:3]))

    job.join(network.hosts[3])
    four = seats(ledger.next_attempt(*network.hosts[:4]))
    assert four == [*three, "box3"]

    a, b, c, d = (hosts[name] for name in four)
    terminate(a)
    assert seats(ledger.next_attempt(b, c, d)) == [d.hostname, b.hostname, c.hostname]
    terminate(c)
    assert seats(ledger.next_attempt(b, d)) == [d.hostname, b.hostname]
    terminate(d)
    job.expect(b, "not ready: 1 of 2")

    job.join(network.hosts[4])
    assert seats(ledger.next_attempt(b, network.hosts[4])) == [b.hostname, "box4"]
    ledger.finish()
    assert job.returncode(b) == 0


def test_a_cut_off_node_stops_before_the_next_attempt_and_comes_back(make_job, network, ledger):
    pair = network.hosts[:2]
    job = make_job("1:2", lease=4, grace=2)
    job.join(*pair)
    leader = ledger.next_attempt(*pair)[0]
    cut, survivor = pair if leader["host"] == "box0" else reversed(pair)

    ledger.resist_sigterm(cut)
    cut.cut()
    ledger.next_attempt(survivor)
    assert not alive(leader["pid"])

    cut.heal()
    assert seats(ledger.next_attempt(*pair)) == [survivor.hostname, cut.hostname]
    ledger.finish()
    assert [job.returncode(host) for host in pair] == [0, 0]


def test_crashes_use_restarts_and_the_error_shows_each_cause(make_job, network, ledger):
    pair = network.hosts[:2]
    job = make_job(2, restarts=1)
    job.join(*pair)
    os.kill(ledger.next_attempt(*pair)[1]["pid"], signal.SIGKILL)
    os.kill(ledger.next_attempt(*pair)[0]["pid"], signal.SIGHUP)
    assert 128 + signal.SIGHUP in [job.returncode(host) for host in pair]
    for host in pair:
        assert job.returncode(host)
        *_, verdict, first, second, _ = job.error(host)
        assert "no restart left" in verdict
        assert "attempt 0: " in first and "rank 1 on" in first and "SIGKILL" in first
        assert "attempt 1: " in second and "rank 0 on" in second and "SIGHUP" in second
