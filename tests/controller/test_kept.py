"""Checkpoints that outlive a job, and a session's copy brought up to date."""

import asyncio
import os
import random
import shutil
from pathlib import Path

import pytest
from support import faults, wait_until
from support.commandline import DIRECT, launchlib
from support.file_hosts import FileHost, contents, write

from launchlib import EnvSpec, HostError, JobFailed, JobInfo, Launcher, SessionBroken, SpecError
from launchlib.controller.files.sync import Shipper

LOCAL = Launcher("localhost", via="direct", backend=None, echo=False)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_kept_paths_are_written_in_one_way():
    env = EnvSpec(keep=["./runs//a", Path("runs"), "v1.5/"]) | EnvSpec(keep="runs-old")
    assert env.keep == ("runs-old/", "runs/", "v1.5/")
    env = EnvSpec(keep=["a.pt", "a.pt.old", "runs/b.pt", "runs", "v1.5", "v1.5/"])
    assert env.keep == ("a.pt", "a.pt.old", "runs/", "v1.5/")


@pytest.mark.parametrize("path", ["", ".", "/data", "../up", "a/../..", "~/x", "run-*", "a\0", 5])
def test_only_paths_inside_the_copy_can_be_kept(path):
    with pytest.raises(SpecError, match="keep takes"):
        EnvSpec(keep=[path])


def test_each_host_keeps_its_own_over_sessions_restarts_jobs_and_cleaning(network, tmp_path):
    project = write(tmp_path / "my project", {"rate": "1", "old": "", "runs/a/stale": "from the laptop"})
    launcher = faults.launcher_on(network).replace(
        hosts=network.hostset(1, count=2), env=EnvSpec(sync=project, keep=["runs/a", "new/b"])
    )
    with launcher.connect() as cluster:
        with cluster.session() as session:
            session.execute("import os; open('runs/a/model.pt', 'w').write(os.uname().nodename)")
            session.execute("open('output', 'w').close()")
            write(project, {"rate": "2"}).joinpath("old").unlink()
            assert (session.sync(), session.sync()) == (["old", "rate"], [])
            seen = session.execute("open('rate').read(), sorted(os.listdir())")
            assert seen == [("2", ["new", "output", "rate", "runs"])] * 2
            session.restart()
            with pytest.raises(JobFailed):
                session.execute("import os; os._exit(1)")
            with pytest.raises(SessionBroken):
                session.sync()
        assert len(session.download("**/*.pt", tmp_path / "back")) == 2
        for job in JobInfo.all():
            job.remove_copies()
        result = cluster.run("cat runs/a/*")
        assert [result.stdout(0), result.stdout(1)] == [host.hostname for host in network.hosts[:2]]
        assert "runs/a/ is not shipped, since the hosts keep their own" in result.notices
        other = cluster.replace(env=launcher.env | EnvSpec(sync=write(tmp_path / "b/my project", {})))
        assert other.run("ls runs/a/").stdout(0) == ""


def test_a_file_is_kept_however_it_is_saved(tmp_path):
    project = write(tmp_path / "project", {"out/m.pt": "from the laptop"})
    with LOCAL.replace(env=EnvSpec(sync=project, keep=["out/m.pt"])).connect() as cluster:
        first = cluster.run("test ! -e out/m.pt && echo 0 > out/m.pt")
        assert "out/m.pt is not shipped, since the hosts keep their own" in first.notices
        assert first.download("out/*", tmp_path / "back")[0].read_text() == "0\n"
        saves = [
            "echo 1 > new; mv new out/m.pt",
            "rm out/m.pt; echo 2 > out/m.pt",
            "echo 3 > out/m.pt",
            "echo 4 > out/step-4; ln -sf step-4 out/m.pt",
            "echo 5 > new; mv new out/m.pt",
        ]
        for before, save in enumerate(saves):
            assert cluster.run(f"cat out/m.pt; {save}").stdout(0) == f"{before}\n"
        for job in JobInfo.all():
            job.remove_copies()
        assert not list(tmp_path.glob("cache/launchlib/kept/*/.jobs/*"))
        assert cluster.run("cat out/m.pt; echo 6 > new; mv new out/m.pt").stdout(0) == "5\n"
        shutil.rmtree(tmp_path / "cache/launchlib/kept")
        cluster.run("test ! -e out/m.pt")


def test_what_cannot_be_kept_or_synced_is_refused(tmp_path):
    project = write(tmp_path / "project", {"runs": "a file", "v1.5/model.pt": ""})
    with pytest.raises(SpecError, match=r"it is a folder in .* Write 'v1\.5/'"):
        LOCAL.replace(env=EnvSpec(sync=project, keep="v1.5")).run("true")
    for path in ("runs", "runs/a"):
        with pytest.raises(SpecError, match=f"Cannot keep {path}: a file or a link is in its way"):
            LOCAL.replace(env=EnvSpec(sync=project, keep=path)).run("true")
    with LOCAL.session() as session, pytest.raises(SpecError, match="has shipped no folder"):
        session.sync()


def test_a_copy_follows_random_edits_also_after_an_update_that_broke_off(tmp_path):
    chance, project = random.Random(16), write(tmp_path / "project", {"first": "0"})
    is_failing = False

    def may_fail(order):
        if is_failing and type(order).__name__ == "DiscardCopy":
            raise HostError({"host": "it is gone"})

    def edit():
        path = project.joinpath(*chance.choices("ab", k=chance.randint(1, 3)))
        for obstacle in (path, *(parent for parent in path.parents if parent.is_file())):
            shutil.rmtree(obstacle) if obstacle.is_dir() else obstacle.is_file() and obstacle.unlink()
        if chance.random() < 0.7:
            write(project, {path.relative_to(project): chance.choice("xy")})

    async def follow():
        nonlocal is_failing
        shipper = Shipper(str(project), "job", print)
        copy = write(Path(await shipper.ship_to("host", FileHost(may_fail))), {"output": "mine"})
        for _ in range(150):
            edit()
            is_failing = chance.random() < 0.3
            try:
                await shipper.update()
            except HostError:
                continue
            assert contents(copy) == {**contents(project), "output": b"mine"}
        shipper.close()

    asyncio.run(follow())


def test_restart_runs_the_new_code_on_the_old_checkpoints_and_download_fetches_them(tmp_path):
    project = write(tmp_path / "project", {"train.sh": 'echo "one $HF_TOKEN" >> runs/log; sleep 100'})
    flags = [*DIRECT, "--name", "baseline", "--sync", ".", "--keep", "runs", "-e", "HF_TOKEN=hf_first_secret"]
    old = launchlib("run", "-d", *flags, "sh", "train.sh", cwd=project).stdout.strip()
    wait_until(lambda: list(tmp_path.glob("cache/launchlib/kept/*/runs/log")))
    assert b"hf_first_secret" not in b"".join(contents(JobInfo.find(old).log_dir).values())

    assert "HF_TOKEN is a secret" in launchlib("restart", "baseline", code=2).stderr
    assert JobInfo.find(old).state == "running"
    write(project, {"train.sh": 'echo "two $HF_TOKEN" >> runs/log'})
    new = launchlib("restart", "baseline", env={**os.environ, "HF_TOKEN": "hf_other_secret"}).stdout.strip()
    launchlib("logs", "-f", "baseline")
    assert (JobInfo.find(old).state, JobInfo.find("baseline").id) == ("stopped", new)

    done = launchlib("download", "baseline", "absent", "runs", "--to", tmp_path / "back", code=2)
    assert "Nothing matches 'absent'" in done.stderr
    assert Path(done.stdout.strip()).read_text() == "one hf_first_secret\ntwo hf_other_secret\n"

    stored = JobInfo.find(new).log_dir / "flags.json"
    for text, why in (("[", "is damaged"), ('{"version": 2}', "needs a newer launchlib")):
        stored.write_text(text)
        assert why in launchlib("restart", new, code=125).stderr


def test_a_command_that_holds_a_secret_is_not_stored_for_restart():
    launchlib("run", *DIRECT, "--name", "leaky", "WANDB_API_KEY=abc", "true")
    assert "its command held a secret" in launchlib("restart", "leaky", code=2).stderr
