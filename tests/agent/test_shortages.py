"""A host that runs out of something fails the job that needs more, and no other."""

import os
import signal

import pytest
from support import faults, wait_until
from support.faults import Victim, launcher_on
from support.launching import engine

from launchlib import LaunchError, Role
from launchlib.agent.loop import Loop


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


@pytest.mark.parametrize("via", ["direct", "openmpi4"])
def test_a_second_job_that_meets_a_full_disk(network, shared, via):
    host, victim = network.hosts[0], Victim(shared, size=2)
    host.hide("/var/small")
    host.run("mount -o remount,size=2m,nr_inodes=400 /var/small")
    host.write(".bashrc", "export TMPDIR=/var/small")
    launcher = launcher_on(network).replace(hosts="node0:2", via=engine(via))
    with launcher.connect() as cluster, cluster.start(victim.command) as first:
        victim.wait()
        cluster.run(["true"])
        fill = "seq -f f%g 400 | xargs touch" if via == "direct" else "head -c 3000000 /dev/zero > f"
        host.run(f"cd /var/small && {fill}; true")
        for second in (lambda: cluster.run(["true"]), lambda: cluster.call(int)):
            with pytest.raises(LaunchError, match=r"node0.*No space left on device"):
                second()
        host.run("cd /var/small && rm f*")
        assert cluster.call(int) == [0, 0]
        victim.finish()
        assert first.wait().ok


@pytest.mark.parametrize("command", [["sleep", "600"], "true; sleep 600"])
def test_a_second_job_that_runs_out_of_descriptors(network, shared, command):
    host, victim = network.hosts[0], Victim(shared, size=2)
    host.write(".bashrc", "ulimit -n 80")
    with launcher_on(network).replace(hosts="node0:2").connect() as cluster:
        first = cluster.start(victim.command)
        victim.wait()
        agent = faults.helpers(host)["agent"]
        before = descriptors(agent)
        with pytest.raises(LaunchError, match=r"node0.*Too many open files; `ulimit -n` is 80"):
            cluster.run(Role("worker", command, per_host=50))
        wait_until(lambda: descriptors(agent) == before)
        assert cluster.run(["true"]).ok and len(first.stacks()) == 2
        victim.finish()
        assert first.wait().ok


def test_a_daemon_that_runs_out_of_descriptors_in_silence(network):
    network.hosts[2].write(".bashrc", "ulimit -n 70")
    launcher = launcher_on(network).replace(hosts="node0:1,node2:40", via=engine("openmpi5"))
    with pytest.raises(LaunchError, match=r"node2.*Too many open files; `ulimit -n` is 70"):
        launcher.run(["sleep", "600"])


def test_an_error_goes_to_whoever_set_the_callback_up():
    wakeup = signal.set_wakeup_fd(-1)
    loop, heard = Loop(), []

    def set_up(name):
        loop.later(0, lambda: loop.later(0, lambda: {}[f"{name}'s timer"]))
        loop.in_thread(lambda: {}[f"{name}'s thread"], print)
        loop.in_thread(str, lambda _: {}[f"{name}'s sequel"])

    try:
        for name in "ab":
            loop.contain(lambda e, name=name: heard.append((name, e.args[0])), lambda name=name: set_up(name))
        while len(heard) < 6:
            loop.step()
        assert sorted(heard) == [(n, f"{n}'s {what}") for n in "ab" for what in ("sequel", "thread", "timer")]
        loop.later(0, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loop.step()
    finally:
        loop.close()
        signal.set_wakeup_fd(wakeup)
