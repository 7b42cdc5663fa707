"""``launchlib run``: exit codes, signals, streams."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import alive, wait_until
from support.commandline import DIRECT, LAUNCHLIB, launchlib
from support.etcd import EtcdCluster

from launchlib import Job, JobInfo

ROOT = Path(__file__).parents[2]
# Writes ready.RANK with its pid, and got.RANK.NAME for each signal; leaves on SIGTERM unless told to stay.
LISTENER = """\
import os, signal, sys, time
def note(name, text):
    with open("draft" + os.environ["RANK"], "w") as file:
        file.write(text)
    os.rename(file.name, name % os.environ["RANK"])
def hear(number, frame):
    note("got.%s." + signal.Signals(number).name, "")
    if number == signal.SIGTERM and "stay" not in sys.argv:
        sys.exit()
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
    signal.signal(number, hear)
note("ready.%s", str(os.getpid()))
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def _work_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def listening(*flags, arguments=(), ignored=()):
    """A running ``launchlib run`` in its own process group, and its two ranks' pids."""

    def set_signals():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)

    argv = [*LAUNCHLIB, "run", *DIRECT, "--slots", "2", *flags, "python", "-c", LISTENER, *arguments]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, "preexec_fn": set_signals}
    with subprocess.Popen(argv, **options) as process:
        try:
            wait_until(lambda: len(list(Path().glob("ready.*"))) == 2, 60, "the ranks")
            wait_until(lambda: catches(process.pid, signal.SIGUSR1), what="the launch to be complete")
            yield process, [int(path.read_text()) for path in Path().glob("ready.*")]
        finally:
            process.kill()


def catches(pid, number):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["SigCgt"], 16) >> (number - 1) & 1


def got():
    return sorted(path.name.removeprefix("got.") for path in Path().glob("got.*"))


def test_the_installed_command_trains_the_example():
    program = Path(sys.executable).with_name("launchlib")
    argv = [program, "run", "--hosts", "localhost:2", "python", ROOT / "examples/train.py", "--epochs", "2"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    assert "[rank 1] rank 1 of 2 learned [1.0, -2.0, 3.0, 0.5]" in done.stdout


def test_output_is_labelled_on_its_own_stream_unless_quiet():
    done = launchlib("run", *DIRECT, "--slots", 2, "sh", "-c", "echo out $RANK; echo err $RANK >&2")
    assert sorted(done.stdout.splitlines()) == ["[rank 0] out 0", "[rank 1] out 1"]
    chosen, *rest = done.stderr.splitlines()
    assert chosen.startswith("[launchlib] backend none, 2 ranks on localhost, ")
    assert sorted(rest) == ["[rank 0] err 0", "[rank 1] err 1"]
    assert launchlib("run", *DIRECT, "-q", "echo", "hello").stdout == ""


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--slots", 2, "[ $RANK = 0 ] && sleep 600; exit 7"], 7, "rank 1 on localhost exited with code 7"),
        (["python", "-c", "1 / 0"], 1, "raised ZeroDivisionError"),
        (["sh", "-c", "kill -KILL $$"], 137, "SIGKILL"),
        (["--timeout", "0.5", "sleep", 600], 124, "did not end within 0.5 s"),
        (["no-such-program"], 125, "there is no program no-such-program"),
        (["--slots", 0, "true"], 2, "slots"),
        (["--grace", "soon", "true"], 2, "'soon' is not a time"),
    ],
)
def test_the_exit_code_tells_what_happened(words, code, message):
    said = launchlib("run", *DIRECT, "-q", *words, code=code).stderr
    assert message in said
    assert "launchlib/cli" not in said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_ranks_in_good_order_and_then_ends_the_command(number):
    with listening() as (process, ranks):
        os.killpg(process.pid, number)  # As a terminal sends it.
        said = process.communicate(timeout=60)[1]
    assert process.returncode == -number
    assert not any(map(alive, ranks))
    assert got() == ["0.SIGTERM", "1.SIGTERM"]
    [job] = JobInfo.all()
    assert job.state == "stopped"
    assert said.splitlines()[1:] == [f"launchlib: stopping job {job.id}; its logs are in {job.log_dir}"]


def test_a_second_ctrl_c_returns_at_once_and_the_job_still_ends():
    with listening("--grace", "600", arguments=["stay"]) as (process, ranks):
        process.send_signal(signal.SIGINT)
        wait_until(lambda: len(got()) == 2)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
        assert all(map(alive, ranks))  # They keep their grace.
        for pid in ranks:
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: JobInfo.all()[0].state == "stopped")


def test_sigusr1_reaches_the_ranks_nohup_is_honoured_and_a_stop_from_elsewhere_is_no_success():
    with listening(ignored=[signal.SIGHUP]) as (process, _):
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGUSR1)
        wait_until(lambda: got() == ["0.SIGUSR1", "1.SIGUSR1"])
        launchlib("stop", JobInfo.all()[0].id)
        assert "stopped from another process" in process.communicate(timeout=60)[1]
    assert process.returncode == 143


@pytest.mark.parametrize("code", [0, 5])
def test_a_reader_that_leaves_changes_neither_the_job_nor_its_code(code):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as gone:
        done = launchlib("run", *DIRECT, f"echo a; touch finished; exit {code}", code=code, stdout=gone)
    assert Path("finished").exists()
    assert done.stderr.splitlines()[1].startswith("launchlib: cannot write to stdout")


def test_closed_streams_do_no_harm():
    closed = {"stdout": None, "stderr": None, "preexec_fn": lambda: (os.close(1), os.close(2))}
    launchlib("run", *DIRECT, "echo a; exit 5", code=5, **closed)


def test_a_plan_that_cannot_be_written_is_no_success():
    with open("/dev/full", "w") as full:
        assert "No space left" in launchlib("plan", "python train.py", code=125, stdout=full).stderr


def test_a_plan_keeps_its_bytes_in_any_locale():
    Path(".env").write_bytes(b"A=caf\xc3\xa9\xff")
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = launchlib("plan", "--env-file", ".env", "train.py", env=ascii_only, text=False)
    assert b"A='caf\xc3\xa9\xff'" in done.stdout


def test_a_detached_job_on_hosts_outlives_the_command(network):
    flags = [*DIRECT, "-H", network.hostset(1, 2), "--ssh-config", network.ssh.config_file]
    command = "hostname; until [ -e go ]; do sleep 0.02; done; exit $((RANK * 4))"
    job_id = launchlib("run", "--detach", *flags, command).stdout.removesuffix("\n")
    with Job.attach(job_id) as job:
        assert (job.id, job.state) == (job_id, "running")
    network.hosts[1].write("go", "")
    done = launchlib("logs", "--follow", job_id, code=4)
    assert "[rank 1] box1\n" in done.stdout
    assert "rank 1 on node1 exited with code 4" in done.stderr


def test_nodes_that_each_run_the_command_meet_in_etcd(network, tmp_path):
    def start(host):
        flags = ["--elastic", "2:4", "--etcd", etcd.endpoints[0], "--job-id", "x", "--address", host.address]
        flags += ["--settle", "0"]
        command = "echo one of $WORLD_SIZE; until [ -e ~/go ]; do sleep 0.02; done"
        with open(f"{host.name}.log", "w") as log:
            process = host.popen(["launchlib", "run", *DIRECT, *flags, command], stdout=log, stderr=log)
        running.enter_context(process)
        running.callback(process.kill)
        return process

    def await_first(text, count):
        wait_until(lambda: Path("node0.log").read_text().count(text) >= count, 60, text)

    network.install_launchlib()
    with EtcdCluster(tmp_path, address=network.controller_address) as etcd, contextlib.ExitStack() as running:
        first = start(network.hosts[0])
        await_first("not ready", 1)
        second = start(network.hosts[1])
        await_first("one of 2", 1)
        second.terminate()
        assert second.wait(60) == -signal.SIGTERM
        await_first("not ready", 2)
        third = start(network.hosts[2])
        await_first("one of 2", 2)
        for host in network.hosts:
            host.write("go", "")
        assert (first.wait(60), third.wait(60)) == (0, 0)
    assert Path("node0.log").read_text().count("ready with hosts") == 2


def test_the_command_loads_nothing_heavy_and_every_help_page_prints():
    source = """\
import contextlib, sys
from launchlib.cli import main
for name in "run plan check ls logs stacks stop clean verify benchmark".split():
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
sys.exit(" ".join({"torch", "fabric", "asyncio", "matplotlib"} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("usage: launchlib") == 10


def test_variables_may_stand_before_the_command():
    done = launchlib("run", *DIRECT, "A=it's $HOME", "B=", "sh", "-c", 'echo "$A,$B,$0"', "C=*")
    assert done.stdout.endswith("it's $HOME,,C=*\n")
