"""A detached job, and coming back to it."""

import contextlib
import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import alive, faults, wait_until
from support.elastic import said
from support.faults import Caller, Victim, failure_of, launcher_on

from launchlib import (
    EnvSpec,
    HostError,
    Job,
    JobInfo,
    LaunchError,
    Notice,
    Output,
    RankExited,
    RankStarted,
    Role,
)
from launchlib.client.connection import Connection
from launchlib.jobstore import presence


def detach(launcher, victim):
    """Starts the job from a process that then exits, and gives its id."""
    job_id = Caller(launcher, victim.command, detach=True).verdict()
    assert isinstance(job_id, str), job_id
    return job_id


def switch_off(number=signal.SIGKILL):
    controller = faults.controller_pid()
    faults.kill(controller, number=number)
    wait_until(lambda: not alive(controller))


def assert_whole(job):
    """No step is lost or told twice, in the logs or in the events."""
    result, events = job.wait(120, check=False), list(job.events())
    for rank in range(4):
        steps = [int(line.split()[1]) for line in result.stdout(rank).splitlines()]
        assert steps == list(range(len(steps))) != []
        told = [e for e in events if getattr(e, "rank", None) == rank]
        text = "".join(e.text for e in told if isinstance(e, Output) and e.stream == "stdout")
        assert text == result.stdout(rank)
        assert [type(e) for e in told if not isinstance(e, Output)] == [RankStarted, RankExited]


def held_on_disk(pid):
    """The bytes in the files that a process has open."""
    with contextlib.suppress(FileNotFoundError):
        found = [path.stat() for path in Path(f"/proc/{pid}/fd").iterdir()]
        return sum(status.st_size for status in found if stat.S_ISREG(status.st_mode))
    return None


def wait_until_idle(hosts):
    wait_until(lambda: not any(host.pids() for host in hosts), 60, "the hosts to end the job by themselves")


@pytest.mark.parametrize("is_switched_off", [False, True])
def test_another_process_sees_signals_and_stops_the_job(network, shared, is_switched_off):
    victim = Victim(shared, "litter")
    job_id = detach(launcher_on(network), victim)
    victim.wait()
    if is_switched_off:
        switch_off(signal.SIGTERM)
    with Job.attach(job_id) as job, Job.attach(job_id[-6:]) as second:
        assert job.state == "running"
        assert all("victim.py" in stack.where for stack in job.stacks()) and len(second.stacks()) == 4
        assert job.signal(signal.SIGUSR1) == []
    assert victim.is_running()
    with pytest.raises(LaunchError, match="this handle is closed"):
        job.stacks()
    with Job.attach(job_id) as job:
        next(event for event in job.events() if isinstance(event, Output) and event.data.startswith(b"got"))
        assert job.stop().state == "stopped"
    assert Job.attach(job_id).state == "stopped"
    faults.wait_until_clean(network.hosts)


@pytest.mark.parametrize("via", ["openmpi4", "torchrun"])
def test_a_job_that_succeeds_while_nobody_looks(network, shared, via):
    victim = Victim(shared, "litter")
    job_id = detach(launcher_on(network, via, lease=3), victim)
    switch_off()
    victim.wait()
    victim.finish()
    wait_until_idle(network.hosts)
    idle_since = time.time()
    with Job.attach(job_id) as job:
        assert job.wait().ok
        assert_whole(job)
    info = JobInfo.find(job_id)
    assert info.created < info.ended < idle_since
    faults.wait_until_clean(network.hosts)


@pytest.mark.parametrize("via", ["openmpi4", "openmpi5", "mpich5"])
def test_a_host_that_finishes_early_while_nobody_looks_stays_for_mpirun(network, shared, via):
    go = shared / "go"
    script = f'until [ -e {go} ]; do sleep 0.05; done; [ "$RANK" != 0 ] || sleep 2.5'  # Rank 0 works longer.
    with launcher_on(network, via, lease=3).start(["sh", "-c", script], detach=True) as job:
        pass
    switch_off()
    go.touch()
    wait_until_idle(network.hosts)
    with Job.attach(job.id) as job:
        assert job.wait().ok


def test_a_job_that_fails_while_nobody_looks_keeps_its_cause_and_its_secret(network, shared):
    victim, secret = Victim(shared, "litter"), "hunter2-" + os.urandom(4).hex()
    env = EnvSpec({"VICTIM_TOKEN": secret}, secrets=["VICTIM_TOKEN"])
    job_id = detach(launcher_on(network, "openmpi4").replace(env=env), victim)
    victim.wait()
    switch_off()
    victim.order(3, "raise")
    wait_until_idle(network.hosts)
    with Job.attach(job_id) as job:
        assert str(failure_of(job)).startswith("rank 3 on node1 raised ValueError: bad batch ***\n")
    assert failure_of(Job.attach(job.log_dir)).cause.rank == 3
    assert secret not in (job.log_dir / "job.json").read_text()
    assert {stat.S_IMODE(path.stat().st_mode) for path in [job.log_dir, *job.log_dir.rglob("*")]} == {
        0o600,
        0o700,
    }


def test_hosts_that_do_not_notice_a_failure_are_stopped_on_attach(network, shared):
    victim = Victim(shared, "alone")
    job_id = detach(launcher_on(network), victim)
    victim.wait()
    switch_off()
    victim.order(0, "raise")
    wait_until_idle(network.hosts[:1])
    assert alive(victim.pid(2))
    with Job.attach(job_id) as job:
        error = failure_of(job)
    assert error.cause.rank == 0
    assert [stack.rank for stack in error.stacks] == [1, 2, 3]
    assert not alive(victim.pid(2))


@pytest.mark.filterwarnings("ignore:launchlib. node. does not answer")
@pytest.mark.parametrize("ends_meanwhile", [False, True])
def test_a_closed_laptop(network, shared, ends_meanwhile):
    victim, hosts = Victim(shared), network.hosts[:2]
    with launcher_on(network, lease=2).start(victim.command, detach=True) as job:
        victim.wait()
        for host in hosts:
            host.cut(management_only=True)
        warning = next(event for event in job.events() if isinstance(event, Notice) and event.warning)
        assert "does not answer. A detached job goes on" in warning.text
        assert victim.is_running()
        if ends_meanwhile:
            victim.finish()
            wait_until(lambda: not any(map(faults.helpers, hosts)))
        for host in hosts:
            host.heal()
        victim.finish()
        assert job.wait(120).ok
        assert_whole(job)
    for host in hosts:
        faults.kill(*(pid for pid in host.pids() if faults.name_of(pid).startswith("sshd")))


@pytest.mark.filterwarnings("ignore:launchlib. node1")
def test_attaching_changes_nothing_if_hosts_cannot_be_reached(network, shared):
    victim = Victim(shared)
    job_id = detach(launcher_on(network), victim)
    victim.wait()
    switch_off()
    for host in network.hosts[:2]:
        host.configure_sshd(f"DenyUsers {host.user}")
    with pytest.raises(HostError):
        Job.attach(job_id)
    network.hosts[0].configure_sshd()
    with Job.attach(job_id) as job:
        assert said(job, "The job goes on, and waits for it")[0].startswith("node1: ")
        network.hosts[1].configure_sshd()
        victim.finish()
        assert job.wait().ok
        assert_whole(job)


def test_ctrl_c_while_attaching_leaves_the_job_running(tmp_path):
    victim = Victim(tmp_path)
    job_id = detach(launcher_on(None), victim)
    victim.wait()
    agent = faults.helpers(None)["agent"]  # Now: a walk of the tree can miss a process that changes parents.
    switch_off()
    faults.kill(agent, number=signal.SIGSTOP)
    with subprocess.Popen([sys.executable, "-m", "launchlib", "logs", job_id]) as logs:
        wait_until(lambda: JobInfo.find(job_id).state == "running")
        logs.send_signal(signal.SIGINT)
    faults.kill(agent, number=signal.SIGCONT)
    with Job.attach(job_id) as job:
        assert len(job.stacks()) == 4
        victim.finish()
        assert job.wait().ok


def test_a_controller_that_dies_as_it_detaches_the_hosts(tmp_path):
    def die_once_detached(place):
        """The controller calls this."""
        from launchlib.controller.agents.link import Link

        async def ask(link, order, *seconds, really_ask=Link.ask):
            answer = await really_ask(link, order, *seconds)
            return os.kill(os.getpid(), signal.SIGKILL) if order.op == "detach" else answer

        Link.ask = ask
        return {}

    victim = Victim(tmp_path)
    with pytest.raises(LaunchError, match=r"SIGKILL\nThe ranks may run on; Job.attach"):
        launcher_on(None).start(Role("worker", victim.command, rank_env=die_once_detached), detach=True)
    victim.wait()
    with Job.attach(JobInfo.all()[0].id) as job:
        victim.finish()
        assert job.wait().ok


def test_two_who_attach_at_once_get_one_verdict(monkeypatch):
    """The second finds no controller, and its own comes up only after the first has ended the job."""
    with launcher_on(None).start(["sleep", "600"], detach=True) as job:
        pass
    switch_off()
    to_new_controller = Connection.to_new_controller

    def after_the_other(*arguments, **options):
        monkeypatch.undo()
        with Job.attach(job.id) as first:
            first.stop()
        return to_new_controller(*arguments, **options)

    monkeypatch.setattr(Connection, "to_new_controller", after_the_other)
    assert Job.attach(job.id).wait(check=False).state == "stopped"


def test_an_adopted_job_is_not_restarted_and_says_so(tmp_path):
    victim = Victim(tmp_path)
    job_id = detach(launcher_on(None, restarts=1), victim)
    victim.wait()
    switch_off()
    with Job.attach(job_id) as job:
        victim.order(1, "raise")
        error = failure_of(job)
    assert error.cause.rank == 1
    assert "It was not started again" in str(error)


def test_a_job_whose_controller_died_unseen_is_not_timed_to_the_attach():
    caller = Caller(launcher_on(None), ["sleep", "600"])
    [info] = wait_until(lambda: [info for info in JobInfo.all() if info.state == "running"])
    faults.kill(caller.process.pid, number=signal.SIGSTOP)  # It would write the verdict.
    switch_off()
    caller.signal(signal.SIGKILL)
    caller.verdict()
    gone_since = time.time()
    Job.attach(info.id).close()
    info = JobInfo.find(info.id)
    assert info.state == "failed" and info.created <= info.ended < gone_since


def test_a_controller_that_dies_in_the_middle_of_a_stop(network, shared):
    victim = Victim(shared, "stubborn", "alone")
    job_id = detach(launcher_on(network, grace=600), victim)
    victim.wait()
    with Job.attach(job_id) as job, ThreadPoolExecutor(1) as pool:
        pool.submit(job.stop)
        wait_until(lambda: job.state == "stopping" and job.stacks())
        switch_off()
    victim.finish()
    wait_until_idle(network.hosts)
    with Job.attach(job_id) as job:
        error = failure_of(job)
    assert (str(error.cause), list(error.others)) == (
        "the job was being stopped when its controller ended",
        [],
    )


def test_an_agent_that_was_killed_while_nobody_looked(network, shared):
    victim = Victim(shared, "litter")
    job_id = detach(launcher_on(network), victim)
    victim.wait()
    agent = faults.helpers(network.hosts[1])["agent"]
    switch_off()
    faults.kill(agent)
    wait_until_idle(network.hosts)
    with Job.attach(job_id) as job:
        assert str(failure_of(job)).startswith("the host node1 was lost: its agent is gone")


@pytest.mark.parametrize("has_room", [True, False])
def test_a_host_forgets_the_output_that_is_in_the_logs(network, shared, has_room):
    host, go = network.hosts[0], shared / "go"
    if not has_room:
        host.hide("/var/small")
        host.run("mount -o remount,size=2m /var/small")
        host.write(".bashrc", "export TMPDIR=/var/small")
    script = f"head -c 60000000 /dev/zero; until [ -e {go} ]; do sleep 0.05; done; echo end"
    with launcher_on(network).replace(hosts="node0:1").start(["sh", "-c", script], detach=True) as job:
        log = job.log_dir / "attempt-0" / "worker-0.stdout"
        wait_until(lambda: log.exists() and log.stat().st_size == 60_000_000, 60)
        wait_until(lambda: held_on_disk(faults.helpers(host)["agent"]) == 0)
    switch_off()
    with Job.attach(job.id) as job:
        go.touch()
        result = job.wait(60)
    assert result.stdout(0).endswith("\0end\n")
    assert len(result.stdout(0)) == 60_000_004


@pytest.mark.filterwarnings("ignore:launchlib. the logs lack")
@pytest.mark.parametrize("loses_logs", [False, True])
def test_a_journal_that_has_forgotten_much_is_replayed_after_the_job(tmp_path, loses_logs):
    go = tmp_path / "go"
    script = f"seq 1000000; until [ -e {go} ]; do sleep 0.05; done; seq 1000001 1001000; exit 3"
    whole = "".join(f"{number}\n" for number in range(1, 1_001_001))
    with launcher_on(None).replace(hosts="localhost:1").start(["sh", "-c", script], detach=True) as job:
        log = job.log_dir / "attempt-0" / "worker-0.stdout"
        wait_until(lambda: log.exists() and log.stat().st_size == whole.index("1000001"))
        job.stacks()  # Its order follows the one to forget.
        guard = faults.helpers(None)["guard"]
    switch_off()
    go.touch()
    wait_until(lambda: not alive(guard))
    if loses_logs:
        (job.log_dir / "events.jsonl").unlink()
    with Job.attach(job.id) as job:
        result = job.wait(60, check=False)
    assert result.returncode == 3 and result.failures[0].tail.endswith("1001000\n")
    assert whole.endswith(result.stdout(0)) and (result.stdout(0) != whole) == loses_logs
    assert ("the logs lack some" in result.notices[-1]) == loses_logs


@pytest.mark.parametrize("detach", [False, True])
def test_a_job_whose_socket_and_lock_are_removed(detach):
    with launcher_on(None).start(["sleep", "600"], detach=detach) as job:
        controller, record = faults.controller_pid(), (job.log_dir / "job.json").read_bytes()
        faults.kill(controller, number=signal.SIGSTOP)
        try:
            for name in ("control", "lock"):
                (job.log_dir / name).unlink()
            info = JobInfo.find(job.id)
            assert info.state == "running"
            with pytest.raises(LaunchError, match="has not ended"):
                info.remove_logs()
            with (
                pytest.MonkeyPatch.context() as patch,
                pytest.raises(LaunchError, match="Nothing was changed"),
            ):
                patch.setattr(presence, "RETURN_SECONDS", 0.01)
                Job.attach(job.id)
            assert (job.log_dir / "job.json").read_bytes() == record
        finally:
            faults.kill(controller, number=signal.SIGCONT)
        with Job.attach(job.id) as outside:
            assert outside.stop().state == "stopped"
        assert job.wait(30, check=False).state == "stopped"


def test_a_job_that_is_not_detached_can_be_watched_and_stopped_from_outside(tmp_path):
    victim = Victim(tmp_path)
    with launcher_on(None).start(victim.command) as job, Job.attach(job.id) as outside:
        victim.wait()
        outside.stop()
        assert str(failure_of(job)).startswith("the job was stopped from another process")
