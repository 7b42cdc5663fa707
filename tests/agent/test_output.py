"""Output: live, labelled, and whole in the logs."""

import subprocess
import sys

import pytest
from support import wait_until
from support.launching import engine

from launchlib import JobFailed, Launcher, SpecError, Torchrun

AWKWARD = r"b'\xff\xfe bad\n' + b'x' * 10_000_000 + b'\n' + b'10%\r20%\r' + b'no newline'"


@pytest.mark.parametrize("via", ["direct", "torchrun", "openmpi4"])
def test_awkward_output_is_whole_in_each_ranks_log(network, capsys, via):
    launcher = Launcher(network.hostset(1, 2), ssh=network.ssh, via=engine(via), backend=None)
    code = f"with open(1, 'wb') as out: out.write({AWKWARD})"
    result = launcher.run(["python", "-c", code])
    for rank in (0, 1):
        assert (result.log_dir / "attempt-0" / f"worker-{rank}.stdout").read_bytes() == eval(AWKWARD)
        assert result.stderr(rank) == ""
    shown = capsys.readouterr()
    assert shown.out.count("x") == 20_000_000
    assert all(line.startswith(("[rank 0] ", "[rank 1] ")) for line in shown.out.splitlines() if line)
    assert shown.err.startswith("[launchlib] backend ") and shown.err.count("\n") == 1


def test_output_arrives_while_the_rank_runs(capsys):
    launcher, seen = Launcher("localhost:2", via="direct", backend=None), []
    with launcher.start(["python", "-c", "import time; print('hello', end=''); time.sleep(600)"]):
        wait_until(lambda: seen.append(capsys.readouterr().out) or "".join(seen).count("hello") == 2)
    assert sorted("".join(seen).splitlines()) == ["[rank 0] hello", "[rank 1] hello"]


def test_memory_does_not_grow_with_output(tmp_path):
    program = f"""
import resource, sys
from launchlib import Launcher
launcher = Launcher("localhost", via="direct", backend=None, log_dir={str(tmp_path)!r})
result = launcher.run(["head", "-c", "300000000", "/dev/zero"])
(result.log_dir / "attempt-0" / "worker-0.stdout").unlink()
print(*(resource.getrusage(who).ru_maxrss for who in (0, resource.RUSAGE_CHILDREN)), file=sys.stderr)
"""
    # Through a shell's fork, since a child otherwise starts with its parent's peak.
    argv = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", program]
    done = subprocess.run(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=True)
    assert max(map(int, done.stderr.split()[-2:])) < 120_000  # kB, for the caller and for the largest child.


def test_a_failure_names_rank_host_code_and_last_output(network):
    launcher = Launcher(network.hostset(2, 2), ssh=network.ssh, via="direct", backend=None, echo=False)
    command = 'if [ "$RANK" = 3 ]; then echo last words; exit 7; fi; sleep 600'
    with pytest.raises(JobFailed, match=r"(?s)rank 3 on node1 exited with code 7.*last words") as failed:
        launcher.run(command)
    cause = failed.value.cause
    assert (cause.rank, cause.host, cause.exit_code, cause.tail) == (3, "node1", 7, "last words\n")
    assert failed.value.others == ()
    result = launcher.run(command, check=False)
    assert (result.ok, result.returncode) == (False, 7)
    with pytest.raises(SpecError, match="ranks 0 to 3"):
        result.stdout(4)


def test_torchruns_filter_keeps_ranks_out_of_the_echo_and_in_the_logs(network, capsys):
    via = Torchrun("--local-ranks-filter=1")
    launcher = Launcher(network.hostset(2, 2), ssh=network.ssh, via=via, backend=None)
    result = launcher.run(["sh", "-c", "echo out; echo err >&2"])
    shown = capsys.readouterr()
    assert sorted(shown.out.splitlines()) == ["[rank 1] out", "[rank 3] out"]
    assert sorted(line for line in shown.err.splitlines() if "[rank" in line) == [
        "[rank 1] err",
        "[rank 3] err",
    ]
    assert [result.stdout(rank) + result.stderr(rank) for rank in range(4)] == ["out\nerr\n"] * 4


def test_torchruns_filter_holds_for_a_sessions_echo_and_not_for_on_output(capsys):
    heard = []
    with Launcher("localhost:2", via=Torchrun("--local-ranks-filter=0"), backend=None).session() as session:
        session.execute("print('echoed')")
        session.execute("print('heard')", on_output=heard.append)
    assert capsys.readouterr().out == "[rank 0] echoed\n"
    assert {event.rank for event in heard} == {0, 1}


def test_only_a_stream_that_floods_gets_a_larger_pipe():
    code = (
        "import fcntl, os, sys\n"
        "size = lambda fd: fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)\n"
        "for _ in range(32): os.write(1, bytes(1 << 20))\n"
        "print(size(1), size(2) < size(1), file=sys.stderr)"
    )
    launcher = Launcher("localhost", via="direct", backend=None, echo=False)
    assert launcher.run([sys.executable, "-c", code]).stderr(0) == f"{1 << 20} True\n"
