"""Many jobs on one cluster, each on slots of its own. The GPU driver is a stand-in."""

import os
import signal
import sys
import threading
import time
import warnings
from functools import partial

import pytest
from support import faults, wait_until
from support.platforms import fake_gpus, fake_torch

from launchlib import EnvSpec, HostError, JobFailed, JobInfo, Launcher, Policy, Role, SpecError, should_stop

LOCAL = Launcher("localhost:4", via="direct", backend=None, echo=False, policy=Policy(grace=0.5))


def until(path):
    return ["sh", "-c", f"until [ -e {path} ]; do sleep 0.02; done"]


@pytest.fixture
def on_gpus(tmp_path):
    """A host with eight, of which four are ours."""
    fake_gpus(tmp_path, 8)
    fake_torch(tmp_path)
    given = {"LD_LIBRARY_PATH": tmp_path, "PYTHONPATH": tmp_path, "CUDA_VISIBLE_DEVICES": "7,2,5,4"}
    return LOCAL.replace(hosts="localhost", env=EnvSpec(given))


def gpus_of(job):
    return job.plan.processes[0].env["CUDA_VISIBLE_DEVICES"]


@pytest.mark.filterwarnings("error")
def test_jobs_wait_in_turn_for_gpus_of_their_own(on_gpus, tmp_path):
    with on_gpus.replace(backend="auto").connect() as cluster:
        small, large = cluster.pool(1), cluster.pool(2)
        assert (small.size, large.size) == (4, 2)
        first, second = large.start(until(tmp_path / "1")), small.start(until(tmp_path / "2"))
        assert (gpus_of(first), gpus_of(second), first.plan.backend) == ("7,2", "5", "nccl")
        third, given_up, last = large.start(until(tmp_path / "3")), small.start("true"), small.start("true")
        assert [job.state for job in (third, given_up, last)] == ["waiting"] * 3  # None passes the large one.
        assert given_up.stop().state == "stopped"
        (tmp_path / "2").touch()
        wait_until(lambda: third.state == "running")
        assert (gpus_of(third), last.state) == ("5,4", "waiting")
        first.stop()
        assert last.wait().ok and gpus_of(last) == "7"
        assert not any("shares" in text for job in (second, third, last) for text in job.stop().notices)


def test_one_warm_interpreter_serves_every_slot(on_gpus, tmp_path):
    (tmp_path / "ahead.py").write_text("import os; PID = os.getpid()")

    def trial(number):
        (tmp_path / f"here-{number}").touch()
        while len(list(tmp_path.glob("here-*"))) < 4:
            time.sleep(0.01)
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"], sys.modules["ahead"].PID

    with on_gpus.replace(warm=["ahead"]).connect() as cluster:
        gpus, threads, pids = zip(
            *(values[0] for values in cluster.pool(1).map(trial, range(8))), strict=True
        )
    assert (set(gpus[:4]), set(threads), len(set(pids))) == ({"7", "2", "5", "4"}, {"1"}, 1)


def test_jobs_that_share_gpus_outside_a_pool_are_warned(on_gpus):
    def start(visible, command=("python", "-c", "import time; time.sleep(100)"), **options):
        env = on_gpus.env | {"CUDA_VISIBLE_DEVICES": visible}
        return on_gpus.replace(hosts="localhost:2", backend="auto", env=env).start(list(command), **options)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with start("0,1,2", name="baseline"), start("2,3"), start("0,1", ["sleep", "100"]):
            assert caught == []
            with start("1,6"):
                assert "shares GPU 1 of localhost with job baseline. To" in str(caught.pop().message)
        with start("0,1"):
            assert caught == []


def test_map_outlives_a_failed_trial_and_loses_no_value():
    def trial(number):
        return os._exit(3) if number == 2 else (6 // number, int(os.environ["RANK"]))

    with LOCAL.connect() as cluster:
        pool = cluster.pool(2)
        with pytest.raises(JobFailed, match=r"(?s)ZeroDivisionError.*item 1; 2 of 4 failed") as caught:
            pool.map(trial, [1, 0, 2, 3])
        first, raised, exited, last = caught.value.outcomes
        assert (first, last) == ([(6, 0), (6, 1)], [(2, 0), (2, 1)])
        assert (type(raised.cause.exception), exited.cause.exit_code) == (ZeroDivisionError, 3)
        assert JobInfo.find("trial[2]").state == "failed"
        unsendable, fine = pool.map(str, iter([threading.Lock(), 5]), check=False)
        assert (type(unsendable), fine) == (SpecError, ["5", "5"])
        assert (pool.map(str, []), pool.call(abs, -1)) == ([], [1, 1])


def test_map_shows_progress_on_a_terminal_and_an_interrupt_stops_all_its_jobs(capsys, monkeypatch):
    def interrupt():
        wait_until(lambda: [job.state for job in JobInfo.all()].count("running") == 2)
        wait_until(lambda: "1/50 2 running, 1 failed" in capsys.readouterr().err)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with LOCAL.replace(echo=True).connect() as cluster:
        pool, user = cluster.pool(2), threading.Thread(target=interrupt)
        user.start()
        with pytest.raises(KeyboardInterrupt):
            pool.map(time.sleep, [-1, *[100] * 49])
        user.join()
        assert sorted(job.state for job in JobInfo.all()) == ["failed", "stopped", "stopped"]


def test_an_interrupt_of_map_lets_the_trials_that_listen_save_and_leave(tmp_path, capsys, monkeypatch):
    def trial(listens):
        while not (listens and should_stop()):
            (tmp_path / f"began-{listens}").touch()
            time.sleep(0.01)

    def interrupt():
        wait_until(lambda: len(list(tmp_path.glob("began-*"))) == 2)
        wait_until(lambda: "0/3 2 running" in capsys.readouterr().err)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with LOCAL.replace(echo=True).connect() as cluster:
        pool, user = cluster.pool(2), threading.Thread(target=interrupt)
        user.start()
        with pytest.raises(KeyboardInterrupt):
            pool.map(trial, [True, False, True])
        user.join()
    assert {job.name: job.state for job in JobInfo.all()} == {"trial[0]": "succeeded", "trial[1]": "stopped"}


def test_the_timeout_does_not_count_the_queue(tmp_path):
    with LOCAL.connect() as cluster:
        blocker = cluster.pool(4).start(until(tmp_path / "go"))
        job = cluster.replace(policy=Policy(timeout=2.5)).pool(1).start("true")
        with pytest.raises(TimeoutError):
            job.wait(2.6)
        blocker.stop()
        assert job.wait().ok


def test_what_a_pool_cannot_do_is_refused():
    with LOCAL.connect() as cluster:
        for ranks, why in (
            (5, "the cluster's 4 slots"),
            (0, "whole number"),
            ("2", "whole number"),
        ):
            with pytest.raises(SpecError, match=why):
                cluster.pool(ranks)
        pool = cluster.pool(2)
        with pytest.raises(SpecError, match="the pool sets CUDA_VISIBLE_DEVICES"):
            pool.run("CUDA_VISIBLE_DEVICES=0 python train.py")
        with pytest.raises(SpecError, match="gives each job 2 ranks"):
            pool.run(Role("many", "true", per_host=3))
        with pytest.raises(SpecError, match="takes a function"):
            pool.map("python train.py", [1])
        with pytest.raises(HostError, match=r"there is no absent\.py"):
            pool.run("python absent.py")
    with pytest.raises(SpecError, match="the cluster is closed"):
        pool.run("true")


@pytest.mark.allow_leaks("folders")  # The killed host keeps its temporary one.
@pytest.mark.filterwarnings("ignore:.*is not shared")
def test_a_pool_outlives_a_host_and_takes_it_back(network):
    node0, node1 = network.hosts[:2]
    launcher = faults.launcher_on(network, lease=3, restarts=1)
    node1.write(f"{node1.home}/only_here.py", "")
    first_try_hangs = ["sh", "-c", '[ "$LAUNCHLIB_ATTEMPT" = 1 ] || sleep 100']
    with launcher.connect() as cluster:
        pool, whole = cluster.pool(2), cluster.pool(4)
        impatient = cluster.replace(policy=Policy(lease=3, join_timeout=0.2)).pool(4)
        with pytest.warns(RuntimeWarning, match=r"(?s)node0: there is no only_here\.py.*takes other slots"):
            moved = cluster.replace(env=EnvSpec(cwd="~")).pool(2).run("python only_here.py")
        assert list(moved.plan.hosts) == ["node1"]

        victim = pool.start(first_try_hangs)
        assert list(victim.plan.hosts) == ["node0"]
        node0.kill()
        result = victim.wait(60)
        assert (result.attempts, list(result.plan.hosts)) == (2, ["node1"])
        assert pool.map(lambda _: os.uname().nodename, range(2)) == [[node1.hostname] * 2] * 2

        with pytest.warns(RuntimeWarning, match="waits for node0 to come back"):
            with pytest.raises(JobFailed, match=r"node0: it did not come back within 0\.2 s"):
                impatient.run("true")
            patient = whole.start(partial(os.getenv, "RANK"))
        node0.revive()
        assert patient.wait(90).values == list("0123")
    faults.wait_until_clean([node1])
