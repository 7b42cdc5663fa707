"""Nothing is left behind, and nothing is ended that should live. The leak check watches every test."""

import ctypes
import os
import signal
import subprocess
import sys
import threading

import pytest
from support import alive, faults, require, wait_until
from support.faults import Caller, Victim, failure_of, launcher_on
from support.namespaces import find

from launchlib import EnvSpec, RankStarted, SpecError

CHECKPOINT = """
import os, signal, subprocess, sys, time
worker = subprocess.Popen(["sleep", "600"])
def save(*_):
    time.sleep(2.5 if os.environ["RANK"] == "3" else 0)
    print("saved; worker:", worker.poll(), flush=True)
    sys.exit(1)
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, lambda *_: os.write(2, b"got SIGUSR1"))
print("ready", flush=True)
time.sleep(600)
"""


@pytest.fixture
def victim(request, tmp_path):
    folder = request.getfixturevalue("shared") if "network" in request.fixturenames else tmp_path
    return Victim(folder, "litter", "stubborn")


def wait_for_output(job, text, stream="stdout"):
    def read(rank):
        return "".join(path.read_text() for path in job.log_dir.glob(f"attempt-0/*-{rank}.{stream}"))

    wait_until(lambda: all(text in read(rank) for rank in range(4)), 120, f"every rank to print {text!r}")


@pytest.mark.parametrize(
    ("via", "ending"), [("direct", "success"), ("openmpi4", "failure"), ("mpich", "stop")]
)
def test_the_hosts_are_clean_when_the_verdict_comes(network, victim, via, ending):
    with launcher_on(network, via).start(victim.command) as job:
        victim.wait()
        assert sum(faults.name_of(pid) == "sleep" for pid in network.hosts[1].pids()) >= 2
        {"success": victim.finish, "failure": lambda: victim.order(2, "raise"), "stop": job.stop}[ending]()
        state = job.wait(check=False).state
        assert [left for left in faults.litter_on(network.hosts) if not left.startswith("sshd")] == []
    assert state == {"success": "succeeded", "failure": "failed", "stop": "stopped"}[ending]


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_and_a_killed_caller(network, victim, is_local, number):
    caller = Caller(launcher_on(None if is_local else network), victim.command)
    victim.wait()
    caller.signal(number)
    verdict = caller.verdict()
    if number == signal.SIGINT:
        assert isinstance(verdict, KeyboardInterrupt)
        assert not any(alive(victim.pid(rank)) for rank in range(4))
    wait_until(lambda: not faults.controller_pid(), 60)
    faults.wait_until_clean(network.hosts)


def test_a_killed_caller_whose_forked_child_lives_on(victim):
    code = f"""
import os, sys, launchlib
launchlib.Launcher("localhost:4", via="direct", backend=None, echo=False,
                   policy=launchlib.Policy(grace=0.5)).start({victim.command!r})
sys.stdin.read() if os.fork() == 0 else os.kill(os.getpid(), 9)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as caller:
        assert caller.wait(60) == -signal.SIGKILL
        wait_until(lambda: not faults.controller_pid(), 60)
        assert not faults.helpers(None)


@pytest.mark.parametrize(
    ("via", "index", "name"),
    [
        ("torchrun", 1, "torchrun"),
        ("openmpi4", 0, "mpirun"),
        ("openmpi4", 1, "mpirun's daemon"),
        ("openmpi5", 1, "mpirun's daemon"),
        ("mpich", 0, "mpirun"),
    ],
)
def test_a_killed_engine(network, victim, via, index, name):
    with launcher_on(network, via).start(victim.command) as job:
        victim.wait()
        faults.kill(faults.engine_pid(network.hosts[index]))
        assert str(failure_of(job).cause) == f"{name} on node{index} was killed by SIGKILL"
    faults.wait_until_clean(network.hosts)


@pytest.mark.parametrize("names", ["agent", "keeper", "guard agent", "agent keeper"])
def test_killed_helpers(network, victim, names):
    with launcher_on(network, "openmpi4").start(victim.command) as job:
        victim.wait()
        pids = [faults.helpers(network.hosts[1])[name] for name in names.split()]
        faults.kill(*pids, number=signal.SIGSTOP)
        faults.kill(*pids)
        cause = failure_of(job).cause
    assert (cause.host, cause.rank) == ("node1", None)
    faults.wait_until_clean(network.hosts)


def test_a_killed_local_agent(victim):
    with launcher_on(None).start(victim.command) as job:
        victim.wait()
        faults.kill(faults.helpers(None)["agent"])
        cause = failure_of(job).cause
        assert str(cause) == "the host localhost was lost: its agent is gone: it was killed by signal 9"
        assert not any(alive(victim.pid(rank)) for rank in range(4))


def test_a_host_that_is_cut_off_ends_its_own_ranks(network, victim):
    host = network.hosts[1]
    with launcher_on(network, "openmpi4", lease=4).start(victim.command) as job:
        victim.wait()
        host.cut()
        error = failure_of(job)
    assert str(error).startswith("the host node1 was lost: nothing was heard from it for 4 s (Policy.lease)")
    wait_until(lambda: all(left.startswith("sshd") for left in faults.litter_on([host])))
    faults.kill(*host.pids())  # sshd keeps a cut connection for hours.


def test_an_identical_job_beside_it_is_untouched(network, shared):
    victim, launcher = Victim(shared, "litter", "alone"), launcher_on(network, "openmpi4")
    with launcher.start(victim.command) as first, launcher.start(victim.command) as twin:
        for job in (first, twin):
            wait_for_output(job, "step 0")
        started = next(event for event in first.events() if isinstance(event, RankStarted))
        faults.kill(network.hosts[started.rank // 2].outer_pid(started.pid))
        failure_of(first)
        assert sum(faults.name_of(pid) == "sleep" for pid in network.hosts[1].pids()) == 4
        victim.finish()
        assert twin.wait().ok


@pytest.mark.parametrize("via", ["torchrun", "openmpi4"])
def test_a_signal_reaches_each_rank_once_and_a_stop_gives_the_whole_grace(network, via):
    # Each engine's own patience is made shorter than the checkpoint, as its default is for a real one.
    impatient = EnvSpec({"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 1, "OMPI_MCA_odls_base_sigkill_timeout": 0})
    launcher = launcher_on(network, via, grace=60).replace(env=impatient)
    with launcher.start(["python", "-c", CHECKPOINT]) as job:
        wait_for_output(job, "ready")
        assert job.signal(signal.SIGUSR2) == [0, 1, 2, 3]  # They have no handler for it.
        assert job.signal(signal.SIGUSR1) == []
        wait_for_output(job, "got", "stderr")
        assert job.signal("SIGUSR1", ranks=[2, 9]) == [9]
        with pytest.raises(SpecError, match="not a signal"):
            job.signal("SIGNOPE")
        result = job.stop()
    assert (result.state, result.returncode) == ("stopped", 143)
    assert [result.stderr(rank).count("got SIGUSR1") for rank in range(4)] == [1, 1, 2, 1]
    assert [result.stdout(rank) for rank in range(4)] == ["ready\nsaved; worker: None\n"] * 4


def steps_of(result, rank):
    return [int(line.split()[1]) for line in result.stdout(rank).splitlines()]


def test_a_blip_costs_nothing(network, shared):
    victim, host = Victim(shared, "alone"), network.hosts[1]
    with launcher_on(network, "openmpi4", stall_timeout=20).start(victim.command) as job:
        victim.wait()
        host.cut()
        assert job.stacks()[3].state == "its host does not answer"
        host.heal()
        wait_until(lambda: job.stacks()[3].text)
        victim.finish()
        steps = steps_of(job.wait(), 3)
    assert steps == list(range(len(steps)))


def test_a_start_up_file_that_prints_into_the_middle_of_a_packet(network):
    host = network.hosts[0]
    host.write(".bashrc", "(for i in $(seq 100); do echo noise; sleep 0.005; done) &\n")
    result = launcher_on(network).replace(hosts="node0:1").run(["seq", "1000000"])
    assert result.stdout(0) == "".join(f"{number + 1}\n" for number in range(1000000))


def test_a_caller_that_holds_the_gil_for_longer_than_the_lease(network, shared):
    victim = Victim(shared)
    with launcher_on(network, lease=3).replace(echo=True).start(victim.command) as job:
        victim.wait()
        ctypes.PyDLL(None).sleep(4)
        victim.finish()
        assert job.wait().ok


def test_a_stopped_rank_still_hears_sigterm(tmp_path):
    victim = Victim(tmp_path, "alone")
    with launcher_on(None, grace=600).start(victim.command) as job:
        victim.wait()
        os.kill(victim.pid(1), signal.SIGSTOP)
        wait_until(lambda: "stopped" in job.stacks()[1].where)
        assert job.stop().state == "stopped"


def test_ranks_that_are_still_being_started_get_no_more_than_their_grace():
    with launcher_on(None, grace=0).replace(hosts="localhost:16").start(["sleep", "600"]) as job:
        threading.Thread(target=job.stop).start()
        assert job.wait(4, check=False).state == "stopped"  # The keeper's own sweep comes after 5 s.


def test_a_job_outlasts_the_ageing_of_temporary_files(network, shared):
    host, victim = network.hosts[0], Victim(shared, "alone")
    host.write(".bashrc", "export TMPDIR=/var/tmp")
    rule = host.write("ageing.conf", "d /var/tmp 1777 root root mM:10d\n")
    with launcher_on(network).start(victim.command) as job:
        victim.wait()
        host.run("touch /var/tmp/unlocked; find /var/tmp/* -exec touch -d '11 days ago' {} +")
        host.run([require(find("systemd-tmpfiles"), "needs systemd-tmpfiles"), "--clean", rule])
        [folder] = host.disk("/var/tmp").iterdir()
        assert (folder / "_launchlib/agent/standin.py").exists()
        victim.finish()
        assert job.wait().ok


def test_a_probe_that_starts_while_the_agent_exits_is_ended_too(tmp_path):
    """A stop can overtake the thread that is about to run ``activate``."""
    script = f"""
import os, subprocess
from launchlib.agent import guard
guard.split({str(tmp_path)!r}, {{"is_redialled": False}})
probe = subprocess.Popen(["sleep", "600"], stderr=subprocess.DEVNULL, start_new_session=True)
os.write(2, b"%d" % probe.pid)
os._exit(0)
"""
    guard = subprocess.run([sys.executable, "-c", script], stderr=subprocess.PIPE, check=True)
    assert not alive(int(guard.stderr))
