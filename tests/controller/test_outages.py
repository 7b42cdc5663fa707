"""Connections that end, logins that fail, and a controller that goes away. The ranks are well throughout."""

import re

import pytest
from support import alive, faults, outages, wait_until
from support.elastic import Ledger, said
from support.faults import failure_of, launcher_on
from support.namespaces import find

from launchlib import Elastic, Host, Job, JobInfo

LEASE = 2
pytestmark = pytest.mark.filterwarnings("ignore:launchlib. the working folder of node0 is not shared")


@pytest.fixture
def ledger(shared):
    return Ledger(shared)


@pytest.fixture
def hosts(network):
    yield network.hosts[:2]
    outages.dismiss_sshd(*network.hosts)


def pair(network, **policy):
    return launcher_on(network, **policy).replace(hosts=network.hostset(1, count=2))


def see_them_write(ledger, seconds):
    """Each of the two ranks writes at most 20 times in a second."""

    def written():
        return [sum(entry["rank"] == rank for entry in ledger.entries()) for rank in range(2)]

    wanted = max(written()) + 20 * seconds
    wait_until(lambda: min(written()) >= wanted, what="both ranks to go on")


def assert_it_cost_nothing(job, ledger):
    ledger.finish()
    result = job.wait(60)
    assert result.attempts == 1
    assert [result.stdout(rank) for rank in range(2)] == [f"attempt 0 on box{rank}\n" for rank in range(2)]


def switch_the_controller_off():
    controller = faults.controller_pid()
    faults.kill(controller)
    wait_until(lambda: not alive(controller))


@pytest.mark.parametrize("outage", [outages.sshd_away, outages.handshakes_dropped])
def test_a_reset_while_no_login_is_possible(network, hosts, ledger, outage):
    with pair(network, restarts=2).replace(elastic=Elastic("1:2")).start(ledger.command) as job:
        ledger.next_attempt(*hosts)
        with outage(hosts[0]):
            outages.reset(hosts[0], "controller")
            see_them_write(ledger, 1)
        assert_it_cost_nothing(job, ledger)


def test_a_jump_host_that_restarts(network, hosts, ledger, tmp_path):
    jump = network.hosts[2]
    launcher = pair(network).replace(ssh=outages.through(jump, hosts[0], tmp_path))
    with launcher.start(ledger.command) as job:
        ledger.next_attempt(*hosts)
        with outages.switched_off(jump):
            see_them_write(ledger, 1)
        assert_it_cost_nothing(job, ledger)


@pytest.mark.filterwarnings("ignore:launchlib. leaving out node1")
def test_a_host_that_dies_is_replaced_without_waiting_for_its_lease(network, hosts, ledger):
    with pair(network, lease=3600, restarts=1).replace(elastic=Elastic("1:2")).start(ledger.command) as job:
        ledger.next_attempt(*hosts)
        wait_until(lambda: hosts[1].run(["ss", "-Htn", "dst", hosts[0].address]).stdout.count("ESTAB") == 2)
        with outages.switched_off(hosts[1]):
            ledger.next_attempt(hosts[0])
            ledger.finish()
            assert job.wait(60).ok
    hosts[1].disk.empty_temporary_folders()


@pytest.mark.parametrize(("deleted", "ending"), [("/_launchlib", "stopped"), ("", "succeeded")])
def test_the_agent_s_files_are_deleted_while_nobody_looks(network, hosts, ledger, deleted, ending):
    with pair(network).start(ledger.command, detach=True) as job:
        ledger.next_attempt(*hosts)
    switch_the_controller_off()
    logins = hosts[1].sshd_log.read_text().count("Accepted")
    hosts[1].run(f"rm -r /tmp/launchlib-*{deleted}")
    with Job.attach(job.id) as job:
        assert job.state == "running"
        job.stop() if ending == "stopped" else assert_it_cost_nothing(job, ledger)
        assert job.state == ending
    assert hosts[1].sshd_log.read_text().count("Accepted") - logins <= 2
    faults.wait_until_clean(hosts)


def test_the_verdict_outlasts_a_folder_that_was_deleted_before_the_end(network, hosts, ledger):
    with pair(network).start(ledger.command, detach=True) as job:
        ledger.next_attempt(*hosts)
    switch_the_controller_off()
    hosts[1].run("rm -r /tmp/launchlib-*")
    ledger.finish()
    wait_until(lambda: not any(map(faults.helpers, hosts)))
    with Job.attach(job.id) as job:
        assert_it_cost_nothing(job, ledger)


@pytest.mark.filterwarnings("ignore:launchlib. node1 was lost")
def test_a_host_that_reboots_after_its_ranks_finished_unseen(network, hosts, ledger):
    with pair(network).start(ledger.command, detach=True) as job:
        ledger.next_attempt(*hosts)
    switch_the_controller_off()
    ledger.finish()
    wait_until(lambda: not any(map(faults.helpers, hosts)))
    outages.reboot(hosts[1])
    with Job.attach(job.id) as job:
        text = str(failure_of(job))
    assert text.startswith("it is not known how rank 1 ended: ")
    assert "Nothing was seen to fail, and rank 0 succeeded" in text
    assert (job.state, JobInfo.find(job.id).state) == ("inconclusive", "inconclusive")


@pytest.mark.filterwarnings("ignore:launchlib. node1 was lost")
def test_a_host_that_reboots_after_its_ranks_were_seen_to_finish(network, hosts, shared):
    script = f"until [ $RANK = 1 -o -e {shared}/go ]; do sleep 0.05; done"
    with pair(network).start(["sh", "-c", script], detach=True) as job:
        next(event for event in job.events() if getattr(event, "exit_code", None) == 0)
        outages.reboot(hosts[1])
        said(job, "node1 was lost")
        (shared / "go").touch()
        assert job.wait(60).ok


def test_a_job_that_may_restart_outlasts_its_controller(network, hosts, ledger):
    with pair(network, lease=LEASE, restarts=1).start(ledger.command, detach=True) as job:
        ledger.next_attempt(*hosts)
    switch_the_controller_off()
    see_them_write(ledger, 1.5 * LEASE)
    with Job.attach(job.id) as job:
        assert_it_cost_nothing(job, ledger)


@pytest.mark.filterwarnings("ignore:launchlib. node1 cannot reach")
def test_a_roll_call_that_a_firewall_blocks_is_warned_of(network, hosts):
    rule = f"ip daddr {hosts[0].address} meta l4proto tcp reject with tcp reset"
    table = f"table ip wall {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}"
    named = [Host(host.name, 1, address=host.address) for host in hosts]
    hosts[1].run([find("nft"), table], as_root=True)
    try:
        with pair(network, restarts=1).replace(hosts=named).start("sleep 600", detach=True) as job:
            job.stop()
            [text] = [
                event.text for event in job.events() if "cannot reach port" in getattr(event, "text", "")
            ]
    finally:
        hosts[1].run([find("nft"), "delete table ip wall"], as_root=True)
    assert re.match(r"node1 cannot reach port \d+ of node0 \(Connection refused\), so the job ends", text)


@pytest.mark.filterwarnings("ignore:launchlib. (node. does not answer|leaving out node1)")
def test_an_elastic_job_outlasts_a_closed_laptop_and_then_replaces_a_host(network, hosts, ledger):
    launcher = pair(network, lease=LEASE, restarts=1).replace(elastic=Elastic("1:2"))
    ledger.resist_sigterm(hosts[1])
    with launcher.start(ledger.command, detach=True) as job:
        ledger.next_attempt(*hosts)
        with outages.unplugged(*hosts):
            see_them_write(ledger, 1.5 * LEASE)
        wait_until(lambda: all(stack.state != "its host does not answer" for stack in job.stacks()))
        with outages.unplugged(hosts[1]):  # It goes on answering the roll.
            assert ledger.next_attempt(hosts[0])[0]["attempt"] == 1
            wait_until(lambda: not faults.helpers(hosts[1]))
            ledger.finish()
            assert job.wait(60).ok
    ledger.assert_no_overlap()
    hosts[1].disk.empty_temporary_folders()  # Its journal stays until somebody logs in.
