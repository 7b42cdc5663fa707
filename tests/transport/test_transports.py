"""What every transport must do. A new one needs a function in support/ways.py, and its name below."""

import contextlib
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import alive, faults, outages, require, wait_until, ways
from support.launching import engine
from support.slurm import SlurmCluster, missing_programs

from launchlib import EnvSpec, Job, JobFailed, Output, Policy
from launchlib.spec.access import Access
from launchlib.transport.reach import Reach

OVER_SSH = ["fabric", "ssh_program", "exec_ssh"]
REDIALLED = [*OVER_SSH, "exec_nsenter"]
ALL = ["local", "srun", *REDIALLED]
ATTACHED = [*ALL, "slurm_login"]  # A detached job on Slurm's queue has its controller on a node.
WAITER = """
import os, signal, time
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"got it\\n"))
os.write(1, b"ready\\n")
while not os.path.exists(os.path.expanduser("~/finish")):
    time.sleep(0.02)
"""
pytestmark = [pytest.mark.hosts, pytest.mark.filterwarnings("ignore:launchlib. the job is detached, but")]


def over(names):
    return pytest.mark.parametrize("way", names, indirect=True)


@pytest.fixture
def way(request):
    return getattr(ways, request.param)(request)


@pytest.fixture(scope="module")
def allocation(make_network):
    require(not missing_programs(), f"needs Slurm and munge: {missing_programs()} are missing")
    with make_network(3, names=["login", "n1", "n2"], resolvable=True) as net, SlurmCluster(net) as slurm:
        yield slurm, re.search(r"allocation (\d+)", slurm.run("salloc", "--no-shell", "-N2").stdout)[1]


@contextlib.contextmanager
def stream_of(way, command):
    launcher = way.launcher
    access = Access(launcher.hosts, launcher.ssh, launcher.policy, transport=launcher.transport)
    reach, host = Reach(access), launcher.hosts[0]
    command = f"setsid -w sh -c '{command}'"  # As the agent does, it leaves the program's process group.
    with contextlib.closing(reach), contextlib.closing(reach.open(host, command)) as stream:
        yield stream


def waiter(way, **options):
    return way.launcher.start(["python", "-I", "-S", "-c", WAITER], **options)


def both_print(job, text):
    seen = set()
    for event in job.events():
        if isinstance(event, Output) and text in event.text:
            seen.add(event.rank)
        if seen == {0, 1}:
            return
    raise AssertionError(f"{job} ended before its ranks printed {text!r}")


def assert_it_finishes(way, job):
    for machine in way.machines:
        machine.write("finish", "")
    result = job.wait(60)
    assert (result.attempts, result.stdout(0), result.stdout(1)) == (1, "ready\n", "ready\n")


def wait_until_clean(way):
    def is_clean(machine):
        return not faults.helpers(machine) and not (machine and machine.disk.litter())

    wait_until(lambda: all(map(is_clean, way.machines or [None])), 60, "the agents to leave")


@over([*ALL, "ssh_jump"])
def test_bytes_arrive_unchanged_beside_a_flood_of_errors(way):
    data = random.Random(0).randbytes(3 << 20)
    command = f"head -c 9000000 /dev/zero >&2; echo last >&2; head -c {len(data)}"
    with stream_of(way, command) as stream, ThreadPoolExecutor() as pool:
        pool.submit(stream.write, data)
        assert b"".join(iter(stream.read, b"")) == data
        wait_until(lambda: stream.errors().endswith("last\n"))
        assert len(stream.errors()) < 100_000


@over([*ALL, "ssh_jump"])
def test_close_delivers_what_was_written_then_ends_the_input(way, tmp_path):
    home = way.machines[0].home if way.machines else tmp_path
    whole = way.machines[0].disk(home / "whole") if way.machines else home / "whole"
    with stream_of(way, f"cd {home}; echo; cat >part && mv part whole") as stream:
        assert stream.read() == b"\n"
        stream.write(b"goodbye")
        stream.close()
        wait_until(whole.exists)
        assert whole.read_text() == "goodbye"
        assert stream.read() == b""
        with pytest.raises(OSError):
            stream.write(b"more")


@over(ATTACHED)
def test_functions_files_mpirun_and_a_failure(way, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "project").mkdir()
    (tmp_path / "project/job.sh").write_text("hostname >out-$OMPI_COMM_WORLD_RANK")
    with way.launcher.connect() as cluster:
        data, second = bytes(range(256)) * 4096, cluster.hosts[-1].name
        assert cluster.call(bytes.swapcase, data) == [data.swapcase()] * 2
        shipping = cluster.replace(via=engine("openmpi4"), env=EnvSpec(sync=tmp_path / "project"))
        fetched = shipping.run(["sh", "job.sh"]).download("out-*", tmp_path / "fetched")
        with pytest.raises(JobFailed, match=f"rank 1 on {second} exited with code 5"):
            cluster.run(["sh", "-c", "[ $RANK = 0 ] || exit 5; exec sleep 600"])
    assert [path.name for path in fetched] == ["out-0", "out-1"]
    assert all(path.read_text() == f"{m.hostname}\n" for path, m in zip(fetched, way.machines, strict=False))
    wait_until_clean(way)


@over(ALL)
def test_a_detached_job_outlives_its_controller_and_is_signalled_and_stopped(way):
    with waiter(way, detach=True) as job:
        both_print(job, "ready")
    controller = faults.controller_pid()
    faults.kill(controller)
    wait_until(lambda: not alive(controller))
    with Job.attach(job.id) as job:
        assert job.state == "running"
        assert job.signal(signal.SIGUSR1) == []
        both_print(job, "got it")
        assert job.stop().state == "stopped"
    wait_until_clean(way)


@over(ATTACHED)
@pytest.mark.filterwarnings("ignore:launchlib")
def test_a_killed_controller_leaves_nothing_long_before_the_lease_ends(way):
    way = ways.Way(way.launcher.replace(policy=Policy(grace=0.5, lease=3600)), way.machines)
    with waiter(way) as job:
        both_print(job, "ready")
        faults.kill(faults.controller_pid())
        assert not job.wait(60, check=False).ok
    wait_until_clean(way)


@pytest.mark.parametrize(
    ("way", "end"), [*((name, "controller") for name in OVER_SSH), ("fabric", "host")], indirect=["way"]
)
def test_a_connection_that_a_router_resets(way, end):
    with waiter(way) as job:
        both_print(job, "ready")
        outages.reset(way.machines[1], end)
        assert_it_finishes(way, job)
    outages.dismiss_sshd(*way.machines)


@over(["fabric", "exec_nsenter"])
def test_a_host_that_is_slow_to_answer_keeps_its_job(way):
    """The controller logs in again while the old connection is sound, and then ends the old one."""
    host = way.machines[1]
    with waiter(way) as job:
        both_print(job, "ready")
        agent = faults.helpers(host)["agent"]
        faults.kill(agent, number=signal.SIGSTOP)
        wait_until(lambda: any("launchlib-standin" in left for left in faults.litter_on([host])))
        faults.kill(agent, number=signal.SIGCONT)
        assert_it_finishes(way, job)
