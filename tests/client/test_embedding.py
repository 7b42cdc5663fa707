"""launchlib as a guest in someone else's process."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import alive, namespaces, require_mpirun
from support.faults import Victim, launcher_on

from launchlib import Job, JobFailed, LaunchError, Output, RankExited, RankStarted, StateChanged

PRELUDE = """
import os, signal, sys
from launchlib import Launcher, Mpirun
launcher = Launcher("localhost:2", via="direct", backend=None)
"""


def program(code, **options):
    options = {"capture_output": True, "text": True, "timeout": 120, **options}
    return subprocess.run([sys.executable, "-c", PRELUDE + code], check=False, **options)


def test_events_are_typed_and_in_order():
    with launcher_on(None).start(["sh", "-c", "echo out; echo err >&2"]) as job:
        events = list(job.events())
    assert [e.state for e in events if isinstance(e, StateChanged)] == ["starting", "running", "succeeded"]
    assert events[-1] == StateChanged(0, "succeeded")
    own = [event for event in events if getattr(event, "rank", None) == 2]
    assert RankStarted in map(type, own)
    assert {(e.stream, e.text) for e in own if isinstance(e, Output)} == {
        ("stdout", "out\n"),
        ("stderr", "err\n"),
    }
    assert own[-1] == RankExited(0, "localhost", "worker", 2, 0, None)
    assert list(job.events()) == events


def test_a_wait_that_times_out_leaves_the_job_running(tmp_path):
    victim = Victim(tmp_path)
    with launcher_on(None).start(victim.command) as job:
        with pytest.raises(TimeoutError, match="is still running"):
            job.wait(0.01)
        victim.finish()
        assert job.wait().ok
    assert job.stop().ok and job.signal(signal.SIGUSR1) == [] and not job.stacks()


def test_a_job_outlives_the_thread_that_started_it(tmp_path):
    victim, handlers = Victim(tmp_path), [signal.getsignal(number) for number in range(1, 32)]
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(launcher_on(None).start, victim.command).result()
    with job, ThreadPoolExecutor(3) as pool:
        victim.wait()
        assert [len(stacks) for stacks in pool.map(lambda _: job.stacks(), range(3))] == [4] * 3
        waiting = [pool.submit(job.wait) for _ in range(3)]
        victim.finish()
        assert all(future.result().ok for future in waiting)
    assert handlers == [signal.getsignal(number) for number in range(1, 32)]


def test_under_asyncio(tmp_path):
    launcher, victim = launcher_on(None), Victim(tmp_path)

    async def main():
        assert launcher.run(["true"]).ok
        with launcher.start(["true"]) as good, launcher.start(["false"]) as bad:
            result, error = await asyncio.gather(good, bad, return_exceptions=True)
        assert result.ok and isinstance(error, JobFailed)
        with launcher.start(victim.command) as job, pytest.raises(asyncio.TimeoutError):
            await asyncio.to_thread(victim.wait)
            await asyncio.wait_for(job, 0.05)
        assert job.state == "stopped" and not alive(victim.pid(0))

    asyncio.run(main())


@pytest.mark.parametrize("capture", ["capsys", "capfd"])
def test_under_pytests_capture(request, capture):
    captured = request.getfixturevalue(capture)
    launcher_on(None).replace(echo=True).run(["echo", "hello"])
    assert "[rank 3] hello\n" in captured.readouterr().out


def test_after_the_caller_imported_mpi4py():
    done = program(f"""
from mpi4py import MPI
code = "from mpi4py import MPI; print('sum', MPI.COMM_WORLD.allreduce(1))"
launcher.replace(via=Mpirun(program={require_mpirun("openmpi4")!r})).run([sys.executable, "-c", code])
""")
    assert "[rank 1] sum 2" in done.stdout, done.stderr


def test_a_caller_that_ignores_and_blocks_signals():
    done = program("""
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
launcher.run(["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"])
print(launcher.run(["sh", "-c", "exit 5"], check=False).returncode)
""")
    assert (done.stdout.count("0" * 16), done.stdout[-2:]) == (4, "5\n")
    assert all(line.startswith("[launchlib] backend ") for line in done.stderr.splitlines())


@pytest.mark.parametrize(
    "closing",
    ["sys.stdout.close()", "os.close(0); os.close(1)", "r, w = os.pipe(); os.dup2(w, 1); os.close(r)"],
)
def test_a_closed_stdout_is_reported_and_the_job_goes_on(closing):
    done = program(f"""{closing}
result = launcher.run(["seq", "50000"])
print(result.state, result.stdout(1)[-6:], file=sys.stderr, flush=True)
os._exit(0)
""")
    assert "succeeded 50000" in done.stderr
    assert done.stderr.count("cannot write to stdout") == 1


@pytest.fixture
def small_disk(tmp_path):
    if not namespaces.is_isolated():
        pytest.skip("needs root, to mount a small disk")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], check=True)
    yield tmp_path
    namespaces.unmount(tmp_path)


def test_a_log_disk_that_fills_up_is_reported_and_keeps_the_verdict(small_disk):
    launcher = launcher_on(None).replace(hosts="localhost:1", log_dir=small_disk)
    with pytest.warns(RuntimeWarning, match="No space left on device. The job goes on"):
        result = launcher.run(["sh", "-c", "seq 500000; exit 4"], check=False)
    assert result.failures[0].tail.endswith("500000\n")
    again = Job.attach(result.id)
    assert again.wait(check=False).returncode == 4
    assert list(again.events())[-1] == StateChanged(0, "failed")


def test_a_log_disk_that_is_full_from_the_start(small_disk):
    subprocess.run(f"cat /dev/zero > {small_disk}/filler", shell=True, check=False, capture_output=True)
    with pytest.warns(RuntimeWarning, match="No space left on device"):
        assert launcher_on(None).replace(log_dir=small_disk).run(["echo", "hello"]).ok


@pytest.mark.parametrize("full", ["logs", "state"])
def test_a_detached_job_is_refused_on_a_full_disk(small_disk, tmp_path_factory, monkeypatch, full):
    roomy = tmp_path_factory.mktemp("roomy")
    subprocess.run(f"cat /dev/zero > {small_disk}/filler", shell=True, check=False, capture_output=True)
    if full == "state":  # With room for the logs, but not for the link that leads to them.
        subprocess.run(["mount", "-o", "remount,nr_inodes=2", small_disk], check=True)
        monkeypatch.setenv("XDG_STATE_HOME", str(small_disk))
    launcher = launcher_on(None).replace(log_dir=small_disk if full == "logs" else roomy)
    with pytest.raises(LaunchError, match=r"No space left on device\. Nothing was started"):
        launcher.start(["touch", roomy / "ran"], detach=True).stop()
    assert [path.name for path in (*small_disk.iterdir(), *roomy.iterdir())] == ["filler"]


def test_no_thread_is_left_once_a_job_is_waited_for():
    before = threading.active_count()
    launcher_on(None).start(["true"]).wait()
    assert threading.active_count() == before
