"""pdb on a rank: from programs, from a real terminal, and after an exception."""

import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pexpect
import pytest
from support import wait_until
from support.commandline import DIRECT, LAUNCHLIB
from support.pythons import other_pythons

from launchlib import EnvSpec, JobFailed, JobTimeout, Launcher, LaunchError, Policy, RankPaused, SpecError
from launchlib.jobstore.logs import JournalReader, LogWriter

PLAIN = Launcher("localhost:2", via="direct", backend=None, echo=False, policy=Policy(grace=1))
SCRIPT = """\
import os
def step(rank):
    loss = rank + 0.5
    breakpoint()
    loss *= 2
    return loss
print("loss", step(int(os.environ["RANK"])))
"""
SLEEPER = """\
import time
def nap():
    is_done = False
    while not is_done:
        print("asleep")
        time.sleep(0.1)
    print("awake")
nap()
"""
pytestmark = pytest.mark.filterwarnings("ignore:launchlib.*waits at a breakpoint")


def pauses(job, count):
    def found():
        events = [event for event in job.events(follow=False) if isinstance(event, RankPaused)]
        return events if len(events) >= count else None

    return wait_until(found)


def wait_for_output(job, text):
    next(event for event in job.events() if text in getattr(event, "text", ""))


def in_a_terminal(*words):
    words = [*map(str, words)]
    return contextlib.closing(pexpect.spawn(words[0], words[1:], encoding="utf-8", timeout=60))


def answer(terminal, *exchange):
    for awaited, line in exchange:
        terminal.expect_exact(awaited)
        terminal.sendline(line)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return str(tmp_path / "train.py")


@pytest.fixture(scope="module")
def cluster():
    with PLAIN.replace(warm=False).connect() as cluster:
        yield cluster


def test_ranks_on_two_hosts_wait_at_once_and_outlast_the_stall_timeout(network):
    for host in network.hosts[:2]:
        host.write(f"{host.home}/train.py", SCRIPT)
    launcher = PLAIN.replace(hosts=network.hostset(1, 2), ssh=network.ssh, policy=Policy(stall_timeout=2))
    with launcher.start("python ~/train.py") as job:
        assert {(event.rank, event.host) for event in pauses(job, 2)} == {(0, "node0"), (1, "node1")}
        wait_for_output(job, f"launchlib debug {job.id}")
        with pytest.raises(TimeoutError):
            job.wait(1.5)
        with job.debugger(1) as second, job.debugger(0) as first:
            with pytest.raises(LaunchError, match="another debugger has rank 1"):
                job.debugger(1)
            assert "step()" in second.greeting
            assert (first.send("p loss"), second.send("print(loss)")) == ("0.5\n", "1.5\n")
            assert "NameError" in second.send("typo")
            assert "-> return loss" in second.send("until 6")
            second.send("loss = 'é'")
            assert second.send("c") == ""
            with pytest.raises(LaunchError, match="rank 1 has gone on"):
                second.send("p loss")
        result = job.wait()
    assert (result.stdout(0), result.stdout(1)) == ("loss 1.0\n", "loss é\n")


@pytest.mark.parametrize("which", ["this", "oldest", "newest"])
def test_breaking_in_stepping_and_breakpoints(cluster, tmp_path, script, which):
    python = (
        sys.executable if which == "this" else [*other_pythons().values()][0 if which == "oldest" else -1]
    )
    (tmp_path / "nap.py").write_text(SLEEPER + SCRIPT)
    with cluster.replace(hosts="localhost:1").start([python, str(tmp_path / "nap.py")]) as job:
        wait_for_output(job, "asleep")
        with job.debugger(0) as pdb:
            assert "nap()" in pdb.greeting
            assert job.stacks()[0].where.startswith("paused by pdb in nap (nap.py:")
            assert "launchlib" not in pdb.send("where").replace(str(tmp_path), "")
            assert "nap()" in pdb.send("n")
            pdb.send("b 7")
            with pytest.raises(TimeoutError):
                pdb.send("c", timeout=0.1)
        with job.debugger(0) as pdb:
            assert pdb.send("b") == ""  # A debugger takes its breakpoints along.
            pdb.send("is_done = True")
        wait_for_output(job, "awake")
        wait_until(lambda: pauses(job, 1)[-1].where.startswith("step"))
        with job.debugger(0) as pdb:
            pdb.send("interact")
            assert pdb.send("loss * 4") == "2.0\n"
        assert job.wait(60).stdout().endswith("loss 1.0\n")


def test_stepping_past_the_end_of_a_function_lets_it_return(cluster):
    def work():
        import pdb

        pdb.set_trace()
        return 7

    with cluster.replace(hosts="localhost:1").start(work) as job:
        pauses(job, 1)
        with job.debugger(0) as pdb:
            assert pdb.send("where").count("\n") == 2
            assert "--Return--" in pdb.send("r")
            pdb.send("s")
            assert job.wait(60).values == [7]


def test_bad_requests_and_breakpoints_that_are_turned_off(cluster, script):
    with cluster.start("sleep 100") as job:
        with pytest.raises(SpecError, match="no rank 2, only ranks 0-1"):
            job.debugger(2)
        with pytest.raises(SpecError, match="no role 'server'"):
            job.debug(role="server")
        with pytest.raises(TimeoutError, match="rank 0 has not come"):
            job.debugger(0, timeout=0.1)
    with pytest.raises(LaunchError, match="its state is stopped"):
        job.debug()
    off = cluster.replace(env=EnvSpec(vars={"PYTHONBREAKPOINT": "0"}))
    assert off.run([sys.executable, script]).stdout() == "loss 1.0\n"


def test_a_forgotten_breakpoint_says_where_it_waits_and_obeys_the_timeout(cluster, script):
    with pytest.warns(RuntimeWarning, match=r"waits at a breakpoint in step \(train.py:\d\)"):
        job = cluster.start([sys.executable, script])
        wait_for_output(job, "launchlib debug")
        job.stop()
    with pytest.raises(JobTimeout):
        cluster.replace(policy=Policy(timeout=1)).run([sys.executable, script])


def test_the_prompt_comes_to_a_terminal_for_each_rank_in_turn(tmp_path):
    # Rank 0's step can end only when rank 1 has had its turn.
    meeting = "import os, time\ndef meet():\n open(os.environ['RANK'], 'w').close()\n"
    meeting += " while len(os.listdir()) < 2: time.sleep(0.01)\nbreakpoint()\npass\nmeet()\nprint('met')"
    (tmp_path / "meet.py").write_text(meeting)
    (tmp_path / "room").mkdir()
    flags = [*DIRECT, "--hosts", "localhost:2", "--cwd", tmp_path / "room"]
    with in_a_terminal(*LAUNCHLIB, "run", *flags, sys.executable, tmp_path / "meet.py") as terminal:
        terminal.expect(r"\[rank (\d)\] \(Pdb\) ")
        first = int(terminal.match[1])
        terminal.sendline("until 8")
        answer(terminal, (f"[rank {1 - first}] (Pdb) ", "p 6 * 7"), ("42", "c"))
        terminal.expect_exact(f"[rank {first}] (Pdb) ")
        terminal.sendeof()
        terminal.expect_exact(f"[rank {first}] met")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0


def test_ctrl_c_at_the_prompt_stops_the_run(tmp_path):
    words = [sys.executable, "-c", "while True: breakpoint()"]
    with in_a_terminal(*LAUNCHLIB, "run", *DIRECT, "--hosts", "localhost:2", *words) as terminal:
        terminal.expect_exact("(Pdb) ")
        terminal.sendintr()
        terminal.expect(pexpect.EOF)
    assert terminal.signalstatus == signal.SIGINT


def test_a_detached_job_is_debugged_from_a_shell_and_outlives_a_killed_debugger(script):
    with PLAIN.start([sys.executable, script], detach=True) as job:
        try:
            pauses(job, 2)
            piped = subprocess.run(
                [*LAUNCHLIB, "debug", job.id, "--rank", "1"],
                input=b"p loss\n",
                capture_output=True,
                timeout=60,
            )
            assert (piped.returncode, b"(Pdb) 1.5" in piped.stdout) == (0, True)
            with in_a_terminal(*LAUNCHLIB, "debug") as terminal:
                answer(terminal, ("[rank 0] (Pdb) ", "loss = 4"))
                terminal.expect_exact("(Pdb) ")
                os.kill(terminal.pid, signal.SIGKILL)
            assert job.wait(60).stdout(0) == "loss 8\n"
        finally:
            job.stop()


def test_a_replay_stores_each_pause_once(tmp_path):
    first, second = (RankPaused(0, "a", "worker", 1, where) for where in ("load (a.py:1)", "step (a.py:9)"))
    for events in ([first], [first, second]):
        with contextlib.closing(LogWriter(tmp_path)) as writer:
            writer.rewind(0)
            for event in events:
                writer.write(event)
    assert list(JournalReader(tmp_path).read()) == [first, second]


def test_a_session_opens_at_the_failing_frame(cluster):
    with cluster.session() as session:
        session.execute("import os, time\nrank = int(os.environ['RANK'])")
        source = (
            "def load(batch):\n    if rank: return batch['label']\n    time.sleep(1000)\nload({'text': 1})"
        )
        with pytest.raises(JobFailed, match="KeyError"):
            session.execute(source)
        wait_until(lambda: session.is_usable)
        assert session.pull("rank") == [0, 1]
        with session.debugger(1) as failed, session.debugger(0) as interrupted:
            assert failed.greeting.startswith("KeyError: 'label'\n> <cell 2>(2)load()\n-> if rank")
            assert failed.send("p batch") == "{'text': 1}\n"
            assert failed.send("where").count("<cell 2>") == failed.send("where").count("->") == 2
            assert "-> time.sleep(1000)" in interrupted.greeting
        session.execute("1")
        with session.debugger(1) as idle:
            assert "KeyError" not in idle.greeting
            idle.send("rank += 10")
        assert session.pull("rank") == [0, 11]


def test_a_cells_breakpoint_holds_the_stall_timeout_and_yields_to_another_ranks_exception(cluster, tmp_path):
    with cluster.replace(policy=Policy(stall_timeout=1)).session() as session, ThreadPoolExecutor() as pool:
        session.execute("import os, time; rank = int(os.environ['RANK'])")
        cell = pool.submit(session.execute, "x = 1\nif rank: breakpoint()\nx + 1")
        wait_until(lambda: session.stacks()[1].where.startswith("paused by pdb in <module> (<cell 2>:"))
        with session.debugger(1) as pdb:
            pdb.send("x = 5; time.sleep(1.5)")
        assert cell.result(60) == [2, 6]
        with pytest.raises(JobFailed, match="ZeroDivisionError"):
            session.execute("breakpoint() if rank else 1 / 0\ntime.sleep(1000)")
        wait_until(lambda: session.is_usable)


def test_idle_ranks_answer_while_another_is_stuck(cluster, tmp_path):
    with cluster.session() as session:
        session.push(gate=str(tmp_path / "gate"))
        session.execute("import os, signal, time; rank = int(os.environ['RANK'])")
        session.execute("signal.signal(signal.SIGINT, signal.SIG_IGN);", [0])
        with pytest.raises(JobFailed, match=r"rank 0 did not come back. Idle ranks still answer"):
            session.execute("1 / (1 - rank)\nwhile not os.path.exists(gate): time.sleep(0.01)\n'late'")
        assert session.pull("rank", [1]) == [1]
        with pytest.raises(LaunchError, match="rank 0 did not come back"):
            session.pull("rank")
        assert session.execute("open(gate, 'w').close(); time.sleep(0.3); 'own'", [1]) == ["own"]
        wait_until(lambda: session.is_usable)
        assert session.pull("rank") == [0, 1]
