"""One true cause, and hangs with evidence."""

import pickle
import shlex
import signal
import sys
import traceback
from pathlib import Path

import pytest
from support import faults, wait_until
from support.faults import Victim, failure_of, launcher_on

from launchlib import JobFailed, JobTimeout, Stack, Stacks, failure

TRAIN = """
import os, time, torch, torch.distributed as dist
import data
dist.init_process_group("gloo")
try:
    data.load_batch(dist.get_rank())
    dist.all_reduce(torch.ones(1))
finally:
    dist.destroy_process_group()  # The peers fail before this rank's exception reaches the top.
    time.sleep(0.5 * (os.environ["RANK"] == "2"))
"""
DATA = """
import ctypes, os
def load_batch(rank):
    while rank == 2 and not os.path.exists("go"):
        ctypes.PyDLL(None).usleep(200_000)
    if rank == 2:
        raise KeyError("label")
"""
MPI = """
import sys
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 3:
    {fault}
MPI.COMM_WORLD.Barrier()
"""
HANDLED = """
import atexit, pickle, sys, threading, time
assert pickle.loads(pickle.dumps(sys.exit)) is sys.exit
try:
    sys.exit(2)
except SystemExit as request:
    assert pickle.loads(pickle.dumps(request)).code == 2
thread = threading.Thread(target=sys.exit, args=[3])
thread.start()
thread.join()
try:
    1 / 0
except ZeroDivisionError:
    sys.excepthook(*sys.exc_info())
atexit.register(time.sleep, 5.5)
raise SystemExit(0)
"""


def run(launcher, code):
    with pytest.raises(JobFailed) as caught:
        launcher.run(["python", "-c", code])
    return caught.value


def assert_fits_a_screen(error):
    assert len(str(error).splitlines()) <= 30
    assert len(str(error)) < 5000


def test_torch_ranks_in_a_hang_and_then_a_failure(network, shared, monkeypatch):
    monkeypatch.chdir(shared)
    Path("train.py").write_text(TRAIN)
    Path("data.py").write_text(DATA)
    launcher = launcher_on(network, "torchrun").replace(hosts=network.hostset([2, 1]), backend="gloo")
    with launcher.start("python train.py") as job:
        expected = "ranks 0-1 in all_reduce (train.py:7); rank 2 in load_batch (data.py:5)"
        wait_until(lambda: str(job.stacks()) == expected, 150)
        assert 'train.py", line 6, in <module>' in job.stacks().details()
        Path("go").touch()
        error = failure_of(job)
    assert str(error).startswith("rank 2 on node1 raised KeyError: 'label'\n  Traceback")
    assert "lost the connection to a peer, as a consequence" in str(error)
    assert all(other.is_consequence for other in error.others)
    assert "ChildFailedError" not in str(error) and "gloo" not in str(error)
    assert_fits_a_screen(error)


@pytest.mark.parametrize("via", ["openmpi5", "mpich"])
def test_an_exception_before_mpi_finalize_blocks(network, via):
    error = run(launcher_on(network, via), MPI.format(fault="raise ValueError('no')"))
    assert str(error.cause) == "rank 3 on node1 raised ValueError: no"
    assert "-----" not in str(error) and "=====" not in str(error)


def test_a_sys_exit_behind_a_blocked_exit_hook_is_a_failure_unless_the_user_handled_it(network):
    with launcher_on(None).replace(hosts="localhost:1").start([sys.executable, "-c", HANDLED]) as handled:
        error = run(launcher_on(network, "openmpi4"), MPI.format(fault="sys.exit(7)"))
        assert handled.wait().ok
    assert (error.cause.rank, error.cause.exit_code, error.result.returncode) == (3, 7, 7)


@pytest.mark.parametrize("via", ["openmpi4", "mpich"])
def test_mpi_abort_names_its_rank(network, via):
    error = run(launcher_on(network, via), MPI.format(fault="MPI.COMM_WORLD.Abort(5)"))
    assert (error.cause.rank, error.cause.exit_code) == (3, 5), error


@pytest.mark.parametrize(
    ("order", "reason", "code", "evidence"),
    [
        ("raise then block", "raised ValueError: bad batch number 7", 1, "in load_batch"),
        ("exit", "exited with code 3", 3, "step 0"),
        ("segfault", "was killed by SIGSEGV", 139, "in load_batch"),
        ("kill", "was killed by SIGKILL", 137, "step 0"),
    ],
)
def test_the_failing_rank_leads_with_its_evidence(network, shared, order, reason, code, evidence):
    victim = Victim(shared)
    with launcher_on(network).start(victim.command) as job:
        next(event for event in job.events() if getattr(event, "data", 0) and event.rank == 3)
        faults.kill(victim.pid(3)) if order == "kill" else victim.order(3, order)
        error = failure_of(job)
    assert str(error).splitlines()[0] == f"rank 3 on node1 {reason}"
    assert evidence in (error.cause.traceback or error.cause.tail)
    assert error.result.returncode == code
    assert {other.rank for other in error.others} | {stack.rank for stack in error.stacks} <= {0, 1, 2}
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize("first", [0, 3])
def test_the_hosts_clocks_need_not_agree(network, shared, first):
    shell = shared / "sh"
    shell.write_text('#!/bin/sh\nexec unshare --time --monotonic 86400 --fork /bin/sh "$@"\n')
    shell.chmod(0o755)
    network.hosts[0].set_shell(shell)
    code = f"""
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
rank = int(os.environ["RANK"])
open(f"{shared}/{{rank}}", "w")
while not all(os.path.exists(f"{shared}/{{other}}") for other in range(4)):
    time.sleep(0.01)
if rank == {first}:
    import atexit
    atexit.register(open, "{shared}/failed", "w")
    raise ValueError("first")
while not os.path.exists("{shared}/failed"):
    time.sleep(0.001)
raise ValueError("second")
"""
    error = run(launcher_on(network, grace=30), code)
    assert error.cause.rank == first


def test_out_of_memory_is_said_on_evidence(network, shared):
    """The kernel's counter is a stand-in here, on one test host."""
    host, victim = network.hosts[0], Victim(shared)
    host.hide("/sys/fs/cgroup")
    write = """for group in $(sed -n 's/^0:://p' /proc/self/cgroup); do mkdir -p /sys/fs/cgroup$group
        printf 'oom 0\\noom_kill %s\\n' > /sys/fs/cgroup$group/memory.events; done""".replace("%s", "{}")
    host.run(write.format(4))
    with launcher_on(network).start(victim.command) as job:
        victim.wait()
        host.run(write.format(5))
        faults.kill(victim.pid(1))
        assert failure_of(job).cause.reason == "was killed by SIGKILL: the kernel ran out of memory"


def test_a_dead_host_is_the_cause_and_not_the_peers_that_noticed(network, shared):
    victim = Victim(shared)
    with launcher_on(network, "openmpi4").start(victim.command) as job:
        victim.wait()
        network.hosts[0].kill()
        error = failure_of(job)
    assert str(error).startswith("the host node0 was lost: ")
    assert all(other.is_consequence for other in error.others)
    network.hosts[0].revive()
    network.hosts[0].disk.empty_temporary_folders()


def test_an_agent_that_is_told_to_end_is_a_lost_host_even_if_its_ranks_exit_well(network):
    code = "import signal as s, sys; s.signal(s.SIGTERM, lambda *_: sys.exit()); print(flush=True); s.pause()"
    with launcher_on(network).start(["python", "-c", code]) as job:
        next(event for event in job.events() if getattr(event, "data", 0) and event.rank == 3)
        faults.kill(faults.helpers(network.hosts[1])["agent"], number=signal.SIGTERM)
        assert str(failure_of(job)).startswith("the host node1 was lost: its agent got SIGTERM")


def test_a_huge_traceback_and_many_kinds_of_failure_fit_a_screen():
    code = """
import os
def a(n): return b(n - 1) if n else {}[os.environ["RANK"] * 5000 + "\\n" * 500]
def b(n): return a(n)
try:
    a(100)
except KeyError as error:
    raise ValueError(error.args[0]) from error
"""
    error = run(launcher_on(None).replace(hosts="localhost:8"), code)
    assert_fits_a_screen(error)
    assert error.cause.traceback.count("in b") == 100


@pytest.mark.parametrize(
    ("code", "headline"),
    [
        ("raise ImportError('\\nneeds a package\\nInstall it')", "ImportError: needs a package"),
        ("def f():\n class Bäd(Exception): pass\n raise Bäd('one\\nTwo')\nf()", "f.<locals>.Bäd: one"),
        ("""raise OSError('remote:\\n  File "x.py", line 1, in f\\n    y')""", "OSError: remote:"),
        ("try: 1 / 0\nexcept Exception: raise KeyError('k')", "KeyError: 'k'"),
        pytest.param(
            "try: 1 / 0\nexcept Exception as e: raise ExceptionGroup('tasks', [e])",
            "ExceptionGroup: tasks (1 sub-exception)",
            marks=pytest.mark.skipif(sys.version_info < (3, 11), reason="needs exception groups"),
        ),
    ],
)
@pytest.mark.parametrize("limit", [None, 0])
def test_the_first_line_names_the_exception(code, headline, limit):
    try:
        exec(code, {"__name__": "__main__"})
    except Exception:
        text = traceback.format_exc(limit)
    assert failure.raised("host", "worker", 0, text).reason == f"raised {headline}"


def test_an_exception_is_not_spelled_out_twice():
    failures = [failure.raised("host", "worker", rank, "NameError: no x\n") for rank in range(3)]
    assert failure.explain(failures, Stacks()).splitlines() == [
        "rank 0 on host raised NameError: no x",
        "Then ranks 1-2 raised the same",
    ]


def test_an_interrupted_rank_ends_by_sigint_as_it_would_alone():
    error = run(launcher_on(None, grace=30).replace(hosts="localhost:1"), "raise KeyboardInterrupt")
    assert (error.cause.reason, error.cause.signal) == ("raised KeyboardInterrupt", signal.SIGINT)


def test_a_replaced_excepthook_and_a_thread_that_never_ends():
    code = """
import os, sys, threading, time
sys.excepthook = lambda *_: None
threading.Thread(target=time.sleep, args=[600]).start()
assert os.environ["RANK"] != "1", "hidden"
"""
    assert str(run(launcher_on(None), code).cause) == "rank 1 on localhost raised AssertionError: hidden"


def test_a_rank_behind_a_wrapper_script(network, shared):
    victim, wrapper = Victim(shared), shared / "run.sh"
    wrapper.write_text(f"python -c 1/0\n{shlex.join(victim.command)}\nexit $?\n")
    with launcher_on(network).start(["sh", str(wrapper)]) as job:
        victim.wait()
        assert job.signal(signal.SIGUSR1) == []
        assert all("victim.py" in stack.where for stack in job.stacks())
        victim.order(1, "segfault")
        cause = failure_of(job).cause
    assert str(cause) == "rank 1 on node0 exited with code 139 (a shell's code for SIGSEGV)"
    assert "load_batch" in cause.traceback


def test_a_rank_that_leaves_early_with_code_0_is_pointed_at(tmp_path):
    victim = Victim(tmp_path)
    with launcher_on(None).start(victim.command) as job:
        victim.wait()
        victim.order(0, "leave")
        assert "rank 0 had exited with code 0, too early" in str(failure_of(job))


def test_a_stall_raises_with_the_odd_rank_standing_out(network, shared):
    victim = Victim(shared)
    with launcher_on(network, stall_timeout=4).start(victim.command) as job:
        victim.wait()
        victim.order(1, "hang")
        with pytest.raises(JobTimeout, match="no rank printed anything for 4 s") as caught:
            job.wait()
    groups = caught.value.stacks.groups
    assert [[stack.rank for stack in group] for group in groups] == [[0, 2, 3], [1]]
    assert "rank 1 in load_batch (victim.py:" in str(caught.value)
    assert str(job.stacks()) == str(caught.value.stacks)


def test_output_puts_off_a_stall_but_not_the_timeout():
    launcher = launcher_on(None, timeout=3, stall_timeout=2).replace(hosts="localhost:1")
    with pytest.raises(JobTimeout, match=r"did not end within 3 s \(Policy.timeout\)") as caught:
        launcher.run(["sh", "-c", "while echo; do sleep 0.1; done"])
    assert caught.value.result.returncode == 124
    assert caught.value.stacks[0].where.startswith("with no Python stack (sh, ")


@pytest.mark.parametrize(
    ("innermost", "where"),
    [
        ('"<frozen importlib._bootstrap>", line 9 in exec_module', "in an import (träin.py:4)"),
        ('"/tmp/x/_launchlib/rank/hook.py", line 9 in report', "already exiting"),
        ('"/env/site-packages/torch/c10d.py", line ??? in barrier', "in barrier (träin.py:4)"),
    ],
)
def test_how_a_place_is_put(innermost, where):
    dump = f'Current thread 0x1:\n  File {innermost}\n  File "/p/tr\\xe4in.py", line 4 in <module>\n'
    assert Stack("worker", 0, "host", dump).where == where


def test_stacks_do_no_harm_to_a_busy_interpreter():
    """Dumped straight from a signal handler, this loop crashes about once in a few hundred times."""
    code = "def step(n): return n and list(map(step, [n - 1]))\nprint(flush=True)\nwhile True: step(9)"
    with launcher_on(None).replace(hosts="localhost:1").start([sys.executable, "-c", code]) as job:
        next(event for event in job.events() if getattr(event, "data", 0))
        for _ in range(300):
            assert job.stacks()[0].frames[0].function == "<module>"


def test_stacks_are_taken_before_the_survivors_are_stopped(network, shared):
    victim = Victim(shared, "alone")
    with launcher_on(network).start(victim.command) as job:
        victim.wait()
        victim.order(0, "hang")
        wait_until(lambda: "load_batch" in job.stacks()[0].where)
        victim.order(2, "raise")
        error = failure_of(job)
    assert [stack.rank for stack in error.stacks] == [0, 1, 3]
    assert "rank 0 in load_batch" in str(error)
