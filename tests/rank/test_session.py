"""Sessions without torch: state, failures, interrupts and edits."""

import gc
import itertools
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import alive, wait_until
from support.launching import engine
from support.pythons import bare_python

from launchlib import EnvSpec, JobFailed, JobTimeout, Launcher, Policy, SessionBroken, SpecError
from launchlib.client.connection import Connection
from launchlib.client.lockstep import SessionStep
from launchlib.protocol import control

PLAIN = Launcher("localhost:2", via="direct", backend=None, echo=False, policy=Policy(grace=1))
PRELUDE = "import os, signal, sys, time; rank = int(os.environ['RANK'])"


@pytest.fixture(scope="module")
def cluster():
    with PLAIN.replace(warm=True).connect() as cluster:
        yield cluster


@pytest.fixture
def session(cluster):
    with cluster.session() as session:
        session.execute(PRELUDE)
        yield session


def interrupt_once_all_printed(count):
    seen = set()

    def on_output(event):
        if len(seen) < count:
            seen.add(event.rank)
            if len(seen) == count:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    return on_output


@pytest.mark.parametrize("via", ["direct", "openmpi4", "mpich"])
def test_ranks_on_bare_hosts_keep_their_state(network, tmp_path, via):
    env = EnvSpec(python=bare_python(tmp_path / "bare"))
    for host in network.hosts[:2]:
        host.mount(tmp_path / "bare")
    launcher = PLAIN.replace(hosts=network.hostset([1, 2]), ssh=network.ssh, via=engine(via), env=env)
    with launcher.session() as session:
        pids = session.call(os.getpid)
        session.execute(PRELUDE)
        session.push(self=5, name=lambda x: -x)
        assert session.execute("total = name(self + rank)\ntotal") == [-5, -6, -7]
        assert session.execute("total = 0;", [1]) == [None]
        with pytest.raises(JobFailed, match="ZeroDivisionError"):
            session.execute("1 / total")
        wait_until(lambda: session.is_usable)
        assert session.pull("total", [2, 1]) == [-7, 0]
        assert session.call(os.getpid) == pids
        ours = [network.hosts[host].outer_pid(pid) for host, pid in zip([0, 1, 1], pids, strict=True)]
        assert all(map(alive, ours))
    assert not any(map(alive, ours))


def test_functions_bring_the_callers_globals_but_spare_the_ranks_own(session):
    notebook = {"__name__": "__main__"}
    exec("rate, steps = 1, 0\ndef step():\n global steps; steps += 1; return rate, steps, rank", notebook)
    assert session.call(notebook["step"]) == [(1, 1, 0), (1, 1, 1)]
    notebook["rate"] = 2
    assert session.call(notebook["step"]) == [(2, 2, 0), (2, 2, 1)]
    assert session.pull("steps") == [2, 2]


def test_an_edited_module_is_renewed_in_live_ranks(session, project):
    project.write("units.py", "SCALE = 1")
    project.write("model.py", "from units import SCALE\ndef scale(): return SCALE")
    session.execute("import model; from model import scale; kept = 'yes'")
    project.write("units.py", "SCALE = 2")
    assert session.execute("scale()", [0]) == [2]
    assert session.execute("scale(), model.scale(), kept") == [(2, 2, "yes")] * 2
    project.write("units.py", "SCALE = (")
    with pytest.raises(JobFailed, match="SyntaxError"):
        session.execute("scale()")
    wait_until(lambda: session.is_usable)
    project.write("units.py", "SCALE = 3")
    assert session.execute("scale()") == [3, 3]
    session.execute("model.state = 1")
    assert session.execute("model.state") == [1, 1]


def test_an_exception_interrupts_the_other_ranks(session):
    with pytest.raises(JobFailed) as caught:
        session.execute("kept = rank\nif rank: raise KeyError('gone')  # this line\ntime.sleep(1000)")
    cause = caught.value.cause
    assert (cause.rank, type(cause.exception)) == (1, KeyError)
    assert "# this line" in cause.traceback
    wait_until(lambda: session.is_usable)
    assert session.pull("kept") == [0, 1]


def test_an_exception_is_heard_through_a_flood_of_output(session):
    source = "if rank: time.sleep(0.3); raise KeyError\nwhile True: print('x' * 50)"
    with pytest.raises(JobFailed, match="KeyError"):
        session.execute(source, on_output=lambda event: threading.Event().wait(0.001))


def test_all_output_of_a_call_arrives_before_it_returns(session):
    for _ in range(20):
        heard = []
        session.execute("print('a' * 99999, end='')", on_output=heard.append)
        assert sum(len(event.data) for event in heard) == 2 * 99999


def test_an_interrupt_at_any_step_of_a_quick_call_keeps_the_session(session):
    """Python raises one as a function begins, or as a call into C returns."""
    places = set()

    def interrupt_at_a_new_place(frame, event, argument):
        place = frame.f_code, frame.f_lasti
        is_ours = frame.f_code.co_filename.endswith(("/session_ranks.py", "/inbox.py", "/connection.py"))
        if is_ours and event in ("call", "c_return") and place not in places:
            places.add(place)
            raise KeyboardInterrupt  # This also ends the profiling.

    for number in itertools.count():
        try:
            sys.setprofile(interrupt_at_a_new_place)
            session.call(int)
        except KeyboardInterrupt:
            wait_until(lambda: session.is_usable, 30)
            assert session.call(abs, -number) == [number] * 2
        else:
            break
        finally:
            sys.setprofile(None)
    assert number > 30


def test_an_interrupt_leaves_no_half_message_on_the_line():
    questions = [control.CallRanks(job="job", payload=os.urandom(3 << 20)), control.WithdrawCall(job="job")]
    expected = control.greeting() + b"".join(control.encode(question, None) for question in questions)
    ours, theirs = socket.socketpair()

    def read_and_interrupt():
        with theirs, theirs.makefile("rb") as file:
            beginning = file.read(1 << 16)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return beginning + file.read(len(expected) - len(beginning))

    with ThreadPoolExecutor(1) as pool:
        connection, arrived = Connection(ours), pool.submit(read_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            connection.send(questions[0])
        connection.send(questions[1])
        connection.abandon()
    assert arrived.result() == expected


def test_an_interrupt_returns_control_and_keeps_the_state(session):
    with pytest.raises(KeyboardInterrupt):
        session.execute("kept = 1; print(); time.sleep(1000)", on_output=interrupt_once_all_printed(2))
    wait_until(lambda: session.is_usable)
    assert session.execute("kept") == [1, 1]


def test_a_late_answer_is_never_taken_for_the_next_calls(session, tmp_path):
    session.push(gate=str(tmp_path / "gate"))
    session.execute("signal.signal(signal.SIGINT, signal.SIG_IGN);", [1])
    source = "print()\nwhile not os.path.exists(gate): time.sleep(0.01)\n'old'"
    with pytest.raises(KeyboardInterrupt):
        session.execute(source, on_output=interrupt_once_all_printed(2))
    with pytest.raises(SessionBroken, match=r"1 did not come back.*restart\(\)"):
        session.execute("'new'")
    (tmp_path / "gate").touch()
    wait_until(lambda: session.is_usable)
    assert session.execute("'new'") == ["new", "new"]


@pytest.mark.parametrize(
    ("end", "words"),
    [("os._exit(0)", "exited with code 0"), ("os.kill(os.getpid(), 9)", "killed by SIGKILL")],
)
def test_a_rank_that_dies_calls_for_a_restart(session, end, words):
    with pytest.raises(JobFailed, match=rf"(?s)rank 1 .*{words}.*restart\(\)"):
        session.execute(f"{end} if rank else time.sleep(1000)")
    with pytest.raises(SessionBroken, match=r"restart\(\)"):
        session.execute("1")
    session.restart()
    assert session.execute("'rank' in globals()") == [False, False]


def test_a_rank_that_dies_between_calls_is_noticed(session):
    os.kill(session.call(os.getpid)[0], signal.SIGKILL)
    wait_until(lambda: not session.is_usable)
    with pytest.raises(SessionBroken, match="ranks have ended"):
        session.execute("1")


@pytest.mark.parametrize(("end", "code"), [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_a_fork_of_a_rank_ends_with_the_cell_and_never_answers(session, end, code):
    source = f"if not os.fork(): {end}\nelse: status = os.waitstatus_to_exitcode(os.wait()[1])"
    session.execute(source, timeout=20)
    assert session.pull("status") == [code, code]


def test_on_output_cannot_take_the_answers_of_its_own_call(session):
    def on_output(event):
        assert not session.is_usable
        with pytest.raises(SpecError, match="during one of its calls"):
            session.execute("'inner'")

    assert session.execute("print(); 'outer'", on_output=on_output) == ["outer", "outer"]


def test_only_a_semicolon_in_the_code_hides_the_value(session):
    assert session.execute("('é',\n 'é') ;  # quiet") == [None, None]
    assert session.execute("x = 1; x  # loud;") == [1, 1]


def test_sys_exit_does_not_end_a_rank(session):
    with pytest.raises(JobFailed, match="SystemExit: 4"):
        session.execute("sys.exit(4)")
    wait_until(lambda: session.is_usable)


@pytest.mark.parametrize("policy", [Policy(), Policy(timeout=0.3), Policy(stall_timeout=0.3)])
def test_timeouts_apply_to_a_call(cluster, policy):
    with cluster.replace(policy=policy).session() as session:
        with pytest.raises(JobTimeout) as caught:
            session.execute("import time; time.sleep(1000)", timeout=0.3 if policy == Policy() else None)
        assert [stack.rank for stack in caught.value.stacks] == [0, 1]
        wait_until(lambda: session.is_usable)


@pytest.mark.parametrize("action", ["close", "restart"])
def test_another_thread_can_look_at_a_stuck_call_and_end_it(session, action):
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(session.execute, "def nap(): time.sleep(1000)\nnap()")
        wait_until(lambda: all("nap" in stack.text for stack in session.stacks()))
        getattr(session, action)()
        with pytest.raises(SessionBroken, match="ended during the call"):
            stuck.result()
    assert session.is_usable == (action == "restart")


def test_closing_runs_exit_hooks_and_leaves_the_cluster(cluster, session, tmp_path):
    with cluster.session() as other:
        other.push(note=tmp_path / "note")
        other.execute("import atexit; atexit.register(note.touch);")
    assert (tmp_path / "note").exists()
    for use in (other.restart, lambda: other.execute("1")):
        with pytest.raises(SessionBroken, match="closed"):
            use()
    assert session.pull("rank") == [0, 1]


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_dropped_session_frees_its_ranks(cluster, is_shared):
    pids = (cluster if is_shared else PLAIN).session().call(os.getpid)
    gc.collect()
    wait_until(lambda: not any(map(alive, pids)))


def test_bad_arguments_are_refused(session):
    for ranks in ([], [2], [-1], 0, "0"):
        with pytest.raises(SpecError, match="ranks must list some of 0 to 1"):
            session.execute("1", ranks)
    with pytest.raises(SpecError, match="takes source text"):
        session.execute(print)
    with pytest.raises(SpecError, match="timeout"):
        session.execute("1", timeout=-1)
    with pytest.raises(SpecError, match="'session', which <lambda> uses"):
        session.call(lambda: session.world_size)
    assert session.is_usable


@pytest.mark.parametrize(
    ("endings", "is_in_step"),
    [
        ([None, None], True),
        (["NameError\n", "NameError\n"], True),
        (["NameError\n", None], False),
        (["KeyboardInterrupt\n", "KeyboardInterrupt\n"], False),
    ],
)
def test_a_backend_that_counts_nothing_is_trusted_only_after_equal_endings(endings, is_in_step):
    lockstep = SessionStep()
    for rank, ending in enumerate(endings):
        lockstep.record(rank, {"0": (None, 0)}, ending)
    lockstep.compare()
    assert (lockstep.why_lost is None) == is_in_step


def test_on_output_may_ask_for_stacks_in_a_flood_and_the_timeout_still_holds():
    flood, seen = "import os\nwhile True: os.write(1, bytes(1 << 16))", []
    with Launcher("localhost:2", via="direct", backend=None, echo=False).session() as session:

        def look(event):
            time.sleep(0.5)  # A slow consumer, behind which the output piles up.
            seen.append(len(session.stacks()))

        with pytest.raises(JobTimeout):
            session.execute(flood, on_output=look, timeout=1)
    assert set(seen) == {2}
