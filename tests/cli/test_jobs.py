"""``ls``, ``logs``, ``stacks``, ``stop`` and ``clean``."""

import json
import os
import signal
import socket
import struct
from pathlib import Path

import pytest
from support import alive, wait_until

from launchlib import EnvSpec, Job, JobInfo, Launcher, Output, Policy, RankStarted, Role, SpecError
from launchlib.cli import main

LOCAL = Launcher("localhost:2", via="direct", backend=None, echo=False)
WAITER = """\
import os, time
def train():
    print("ready"); time.sleep(600)
def load_batch():
    print("ready"); time.sleep(600)
load_batch() if os.environ["RANK"] == "1" else train()
"""


@pytest.fixture
def cli(capsysbinary, tmp_path, monkeypatch):
    """Runs a command in this process, asserts its exit code, and returns its stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(*words, code=0):
        returned = main(list(map(str, words)))
        out, err = (data.decode(errors="surrogateescape") for data in capsysbinary.readouterr())
        assert returned == code, err
        return out, err

    return run


def start_waiting(launcher=LOCAL, detach=False):
    job = launcher.start(["python", "-u", "-c", WAITER], detach=detach)
    wait_until(lambda: len({e.rank for e in job.events(follow=False) if isinstance(e, Output)}) == 2)
    return job


def test_ls_shows_each_job_on_one_line(cli, tmp_path):
    assert cli("ls") == ("ID  STATE  EXIT  TIME  HOSTS  COMMAND\n", "")
    good = LOCAL.replace(log_dir=tmp_path / "elsewhere").run(["true", "{0}\x1b[2J\nnext"])
    bad = LOCAL.run("exit 3", check=False)
    with start_waiting() as running:
        rows = [line.split(maxsplit=5) for line in cli("ls")[0].splitlines()[1:]]
        [active] = json.loads(cli("ls", "--active", "--json")[0])
    assert [row[:3] for row in rows] == [
        [good.id, "succeeded", "0"],
        [bad.id, "failed", "3"],
        [running.id, "running", "-"],
    ]
    assert rows[0][4:] == ["localhost", "true '{0} [2J next'"]
    assert (active["id"], active["log_dir"], active["returncode"]) == (running.id, str(running.log_dir), None)


@pytest.mark.parametrize("damage", ["", "[]", '{"version": 1}', '{"version": 99}', "\xff"])
def test_a_damaged_record_hides_no_other_job_and_is_explained(cli, damage):
    broken, good = LOCAL.run("true"), LOCAL.run("true")
    (broken.log_dir / "job.json").write_text(damage, "latin-1")
    assert [line.split()[0] for line in cli("ls")[0].splitlines()] == ["ID", good.id]
    assert "job.json" in cli("logs", broken.id, code=125)[1]


def test_logs_labels_whole_lines_and_gives_one_rank_byte_for_byte(cli):
    result = LOCAL.run(["sh", "-c", r"printf 'a%s\n10%%\r99%%\r\n\377end' $RANK; echo e$RANK >&2"])
    out, err = cli("logs")
    for rank in (0, 1):
        own = [line for line in out.split("\n") if line.startswith(f"[rank {rank}] ")]
        assert own == [f"[rank {rank}] {text}" for text in (f"a{rank}", "99%", "\udcffend")]
    chosen, *rest = err.splitlines()
    assert chosen.startswith("launchlib: backend none") and sorted(rest) == ["[rank 0] e0", "[rank 1] e1"]
    for name in (result.id, result.id[-6:], result.log_dir):
        assert cli("logs", name, "--rank", 1) == ("a1\n10%\r99%\r\n\udcffend", "e1\n")
    assert "only 0 to 1" in cli("logs", "--rank", 2, code=2)[1]
    assert "only worker" in cli("logs", "--role", "server", code=2)[1]
    assert "no attempt 1" in cli("logs", "--attempt", 1, code=2)[1]


def test_logs_of_attempts_and_roles_end_with_the_cause(cli):
    roles = [
        Role("server", "echo serving; touch up; exec sleep 600", service=True),
        Role(
            "trainer", "until [ -e up ]; do sleep 0.01; done; echo try $LAUNCHLIB_ATTEMPT; exit 6", per_host=1
        ),
    ]
    LOCAL.replace(policy=Policy(restarts=1)).run(roles, check=False)
    out, err = cli("logs", "--follow", code=6)
    assert [line for line in out.splitlines() if "try" in line] == ["[trainer 0] try 0", "[trainer 0] try 1"]
    assert "trainer 0 on localhost exited with code 6" in err
    assert cli("logs", "--rank", 0, "--attempt", 1)[0] == "try 1\n"
    assert cli("logs", "--role", "server", "--attempt", 0)[0] == "[server 0] serving\n"


def test_looking_at_a_job_leaves_it_running_and_stop_ends_it(cli):
    with start_waiting() as job, start_waiting() as other:
        assert cli("logs", job.id, "--rank", 0)[0].startswith("ready")
        assert "rank 1 in load_batch (<string>:5)" in cli("stacks", job.id)[0]
        assert "line 3 in train" in cli("stacks", job.id, "--rank", 0)[0]
        assert "no stack of rank 7" in cli("stacks", job.id, "--rank", 7, code=2)[1]
        assert job.state == "running"
        pids = [event.pid for event in job.events(follow=False) if isinstance(event, RankStarted)]
        out, err = cli("stop", "nothing", job.id, code=2)
        assert (out, "no job 'nothing'" in err) == (f"{job.id} stopped\n", True)
        assert len(pids) == 2 and not any(map(alive, pids))
        assert other.state == "running"
    assert cli("stop", job.id)[0] == f"{job.id} stopped\n"


def test_stacks_of_an_ended_job_are_those_of_its_failure(cli):
    assert "you have no jobs" in cli("stacks", code=2)[1]
    LOCAL.run("true")
    assert "no stacks to show; its state is succeeded" in cli("stacks", code=1)[1]
    with start_waiting() as job:
        job.signal(signal.SIGKILL, [0])
        job.wait(check=False)
    assert "rank 1 in load_batch" in cli("stacks")[0]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_detached_job_whose_controller_died_is_unknown_until_it_is_stopped(cli, number):
    job = start_waiting(detach=True)
    job.close()
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(os.path.join(job.log_dir, "control"))
        controller = struct.unpack("3i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    os.kill(controller, number)
    try:
        wait_until(lambda: cli("ls")[0].splitlines()[1].split()[:2] == [job.id, "unknown"])
        cli("clean", "--all", "--logs")
        assert cli("stop", job.id)[0] == f"{job.id} stopped\n"
    finally:
        Job.attach(job.id).stop()


def test_clean_removes_only_what_it_is_asked_to(cli, tmp_path):
    Path("project").mkdir()
    shipping = LOCAL.replace(env=EnvSpec(sync="project"), log_dir="logs")
    old, new = shipping.run("true"), shipping.run("true")
    record = json.loads((old.log_dir / "job.json").read_text())
    (old.log_dir / "job.json").write_text(json.dumps({**record, "ended": record["ended"] - 8 * 86400}))
    Path("logs/mine.txt").touch()

    def left():
        return {path.name for path in Path("cache/launchlib/jobs").iterdir()}, set(os.listdir("logs"))

    with start_waiting(shipping) as running:
        before = left()
        assert "say which jobs" in cli("clean", code=2)[1]
        assert "say which jobs" in cli("clean", "--logs", code=2)[1]
        assert "say which jobs" in cli("clean", old.id, "--all", code=2)[1]
        assert "has not ended" in cli("clean", "--logs", running.id, code=2)[1]
        with pytest.raises(SpecError, match="has not ended"):
            JobInfo.find(running.id).remove_logs()
        assert cli("clean", "--all", "--logs", "--dry-run")[0].count("would remove") == 4
        assert left() == before

        assert cli("clean", "--older-than", "7d")[0] == f"{old.id}: removed its copies on localhost\n"
        assert left() == ({new.id, running.id}, before[1])
        assert "logs go only with --logs" in cli("clean", old.id)[1]
        cli("clean", "--all", "--logs")
        assert left() == ({running.id}, {running.id, "mine.txt"})
        assert [job.id for job in JobInfo.all()] == [running.id]


def test_clean_leaves_a_folder_that_merely_holds_a_record(cli):
    record = LOCAL.run("true").log_dir / "job.json"
    Path("thesis").mkdir()
    Path("thesis/job.json").write_bytes(record.read_bytes())
    assert "not the folder that launchlib made" in cli("clean", "--logs", "./thesis", code=2)[1]
    assert Path("thesis/job.json").exists()
