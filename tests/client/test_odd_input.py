"""Text that is no path, no word or not fit for a terminal, and a careless umask."""

import os
import stat

import pytest
from support import wait_until
from support.faults import launcher_on

from launchlib import SSH, EnvSpec, HostError, Job, JobFailed, Launcher, Mpirun, Role, SpecError, Torchrun
from launchlib.jobstore import records


@pytest.mark.parametrize(("odd", "why"), [("\0", "a NUL character"), ("\ud800", "half of a character")])
def test_text_that_no_process_can_receive(odd, why):
    with pytest.raises(SpecError, match=f"log_dir holds .*{why}"):
        Launcher("localhost", log_dir=f"logs{odd}")
    for command in (["echo", odd], f"echo {odd}"):
        with pytest.raises(SpecError, match=f"the command holds .*{why}"):
            Launcher("localhost").run(command)
    for fields in ({"vars": {"A": odd}}, {"cwd": odd}, {"activate": odd}):
        with pytest.raises(SpecError, match=why):
            EnvSpec(**fields)
    for make in (Torchrun, lambda text: Mpirun(program=text), lambda text: SSH(key=text)):
        with pytest.raises(SpecError):
            make(f"x{odd}")


def test_a_byte_that_is_no_text_reaches_the_rank():
    launcher = launcher_on(None).replace(hosts="localhost:1")
    result = launcher.run(["sh", "-c", 'printf %s "$0" | od -An -tx1', os.fsdecode(b"\xff")])
    assert result.stdout(0).split() == ["ff"]


@pytest.mark.parametrize("name", ["x" * 5000, "x/" * 5000, "a\0b", "\ud800"])
def test_an_impossible_job_id(name):
    with pytest.raises(SpecError) as refusal:
        Job.attach(name)
    assert len(str(refusal.value)) < 500


def test_our_messages_give_a_terminal_no_orders():
    hostile = "\x1b[31mred\x1b[0m \x1b]0;title\x07 \x9b2J"
    with pytest.raises(JobFailed) as failed:
        launcher_on(None).replace(hosts="localhost:1").run(["python", "-c", f"raise OSError({hostile!a})"])
    for message in (failed.value, failed.value.cause, HostError({"node": hostile})):
        assert r"red \x1b]0;title\x07 \x9b2J" in str(message)
        assert str(message).replace("\n", "").isprintable()
    assert hostile in failed.value.result.stderr(0)


@pytest.mark.parametrize("has_log_dir", [False, True])
def test_state_folders_are_private_under_any_umask(tmp_path, monkeypatch, has_log_dir):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "local/state"))
    umask = os.umask(0)
    try:
        records.create_folder("job", str(tmp_path / "logs") if has_log_dir else None, False)
    finally:
        os.umask(umask)
    folders = [tmp_path / "local", *(tmp_path / "local").rglob("*")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in folders] == [0o700] * 5


def test_a_signal_for_one_role():
    command = ["sh", "-c", "trap 'echo hup' HUP; echo up; while :; do sleep 0.05; done"]
    with launcher_on(None).start([Role("store", command, service=True), Role("worker", command)]) as job:

        def said():
            return {path.stem: path.read_text() for path in job.log_dir.glob("*/*.stdout")}

        wait_until(lambda: len(said()) == sum(len(process.ranks) for process in job.plan.processes))
        assert job.signal("SIGHUP", [0, 9], role="store") == [9]
        wait_until(lambda: "hup" in said()["store-0"])
        with pytest.raises(SpecError, match="no role 'stor', only store, worker"):
            job.signal("SIGHUP", role="stor")
    assert [name for name, text in said().items() if "hup" in text] == ["store-0"]
