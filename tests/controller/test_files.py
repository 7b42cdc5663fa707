"""Shipping and downloading through a Launcher, on hosts that lack the caller's folder."""

import json
import os
import random
import sys
from pathlib import Path

import pytest
from support import wait_until
from support.commandline import DIRECT, launchlib
from support.launching import engine

from launchlib import Elastic, EnvSpec, HostError, Job, JobInfo, Launcher, LaunchError, Policy, SpecError

pytestmark = pytest.mark.filterwarnings("ignore:launchlib. the working folder")
AWAIT_GO = "until [ -e ~/go ]; do sleep 0.02; done"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder."""
    folder = tmp_path / "laptop" / "project"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def launcher(network, project):
    env = EnvSpec(sync=".")
    return Launcher(network.hostset(1, 2), ssh=network.ssh, env=env, via="direct", backend=None, echo=False)


def go(network):
    for host in network.hosts[:2]:
        host.write("go", "")


def all_have(network, job, name):
    places = zip(network.hosts, job.plan.processes, strict=False)
    return all(host.disk(Path(process.cwd, name)).exists() for host, process in places)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def outputs(result):
    return [result.stdout(rank) for rank in range(2)]


def copies(network):
    return [
        sorted(path.name for path in host.disk(host.home).glob(".cache/launchlib/jobs/*"))
        for host in network.hosts[:2]
    ]


def test_the_project_runs_on_hosts_that_lack_it(launcher, network, project):
    write({".gitignore": "*.log\ndata/\n", "debug.log": "", "data/big": "", ".git/HEAD": "", "a b/$é": ""})
    write({"run.sh": "#!/bin/sh\nfind . -type f -printf '%P %m\\n' | LC_ALL=C sort; touch made\n"})
    for name, mode in (("run.sh", 0o750), ("a b/$é", 0o400), (".gitignore", 0o644)):
        os.chmod(name, mode)
    with pytest.raises(HostError, match="there is no program"):
        launcher.replace(env=None).run("./run.sh")

    with pytest.raises(HostError, match=r"there is no data/big .* no \.gitignore lists it"):
        launcher.run("python data/big")
    result = launcher.run("./run.sh")
    assert outputs(result) == [".gitignore 644\na b/$é 400\nrun.sh 750\n"] * 2
    assert not (project / "made").exists()
    for host, process in zip(network.hosts, result.plan.processes, strict=False):
        assert process.cwd == f"{host.home}/.cache/launchlib/jobs/{result.id}/shipped/work"
        assert not host.disk(project).exists()
        assert os.listdir(host.disk(host.home)) == [".cache"]


@pytest.mark.parametrize("name", ["torchrun", "openmpi4", "openmpi5", "mpich"])
def test_engines_run_in_each_hosts_own_copy(launcher, network, name):
    write(
        {"sub/train.py": "import os, model; print(model.NAME, os.getcwd())", "sub/model.py": "NAME = 'net'"}
    )
    result = launcher.replace(via=engine(name), env=EnvSpec(sync=".", cwd="sub")).run("python train.py")
    work = f".cache/launchlib/jobs/{result.id}/shipped/work/sub"
    assert outputs(result) == [f"net {host.home}/{work}\n" for host in network.hosts[:2]]


def test_progress_shows_only_changes_travel_and_no_copy_is_stale(launcher, project, capsys):
    Path("weights").write_bytes(random.Random(0).randbytes(6_000_000))
    write({"version": "one", "dropped": "x"})
    with launcher.replace(echo=True).connect() as cluster:
        cluster.run("echo spoilt > version; touch litter")
        said = capsys.readouterr().err.splitlines()
        assert said[0].startswith(f"[launchlib] sending {project}: 0 B of ")
        assert said[-2] == "[launchlib] sent 12 MB to node[0-1]"

        result = cluster.run("cat version; ls")
        assert (outputs(result), result.notices[1:]) == (["onedropped\nversion\nweights\n"] * 2, ())

        stamp = os.stat("version").st_mtime_ns
        write({"version": "two"})
        os.utime("version", ns=(stamp, stamp))
        os.unlink("dropped")
        result = cluster.run("cat version; ls")
        assert outputs(result) == ["twoversion\nweights\n"] * 2
        assert result.notices[-2] == "sent 6 B to node[0-1]"


def test_neither_an_edit_nor_the_next_job_changes_a_running_jobs_files(launcher, network):
    write({"version": "one"})
    with launcher.start(f"{AWAIT_GO}; cat version") as first:
        write({"version": "two"})
        assert outputs(launcher.run("cat version")) == ["two"] * 2
        go(network)
        assert outputs(first.wait()) == ["one"] * 2


def test_a_restart_finds_its_checkpoint_and_the_code_that_it_began_with(launcher, network):
    write({"version": "one"})
    command = f"[ -e saved ] || {{ touch saved; {AWAIT_GO}; exit 1; }}; cat version"
    with launcher.replace(policy=Policy(restarts=1)).start(command) as job:
        wait_until(lambda: all_have(network, job, "saved"))
        write({"version": "two"})
        go(network)
        result = job.wait()
    assert (result.attempts, outputs(result)) == (2, ["one"] * 2)


def test_a_host_that_joins_gets_the_code_that_the_job_began_with(launcher, network, tmp_path):
    write({"version": "one"})
    elastic = launcher.replace(hosts="node0", elastic=Elastic("1:2", settle=0))
    with elastic.start("until [ $WORLD_SIZE = 2 ]; do sleep 1; done; cp version seen$RANK") as job:
        wait_until(lambda: job.state == "running")
        write({"version": "two"})
        job.add_hosts("node1")
        result = job.wait()
    assert [path.read_text() for path in result.download("seen*", tmp_path / "results")] == ["one"] * 2
    JobInfo.find(job.id).remove_copies()
    assert copies(network) == [[], []]


def test_a_function_reads_the_copy_and_imports_from_it(launcher, project, monkeypatch):
    write({"shipped_settings.py": "NAME = 'one'", "notes.txt": "read me"})
    monkeypatch.syspath_prepend(project)

    def read():
        import shipped_settings

        return shipped_settings.NAME, Path("notes.txt").read_text()

    with launcher.connect() as cluster:
        assert cluster.call(read) == [("one", "read me")] * 2
        write({"shipped_settings.py": "NAME = 'two'"})
        assert cluster.call(read) == [("two", "read me")] * 2
    sys.modules.pop("shipped_settings", None)


@pytest.mark.parametrize("elastic", [None, Elastic("1:2")])
def test_a_huge_folder_is_refused_before_any_login(launcher, network, elastic):
    with open("dataset.tar", "wb") as file:
        file.truncate(2_000_000_000)
    logins = network.hosts[0].sshd_log.read_text().count("Accepted")
    with pytest.raises(SpecError, match=r"2,000.0 MB  dataset.tar\n"):
        launcher.replace(elastic=elastic).run("true")
    assert network.hosts[0].sshd_log.read_text().count("Accepted") == logins
    assert JobInfo.all() == []


def test_a_launch_that_fails_on_one_host_leaves_no_copy_on_any(launcher, network):
    full = network.hosts[1]
    full.hide(full.home / ".cache")
    full.run("mount -o remount,size=64k .cache", as_root=True)
    Path("weights").write_bytes(random.Random(0).randbytes(200_000))
    with pytest.raises(HostError, match=r"No space left.*launchlib clean") as caught:
        launcher.run("true")
    assert list(caught.value.hosts) == ["node1"]
    assert list(network.hosts[0].disk("/home/root").glob(".cache/launchlib/chunks/*/*"))
    assert copies(network) == [[], []]


def test_outputs_come_back_during_and_after_the_job(launcher, network, tmp_path):
    to, outside = tmp_path / "results", tmp_path / "outside"
    outside.mkdir()
    save = "mkdir new; echo same > new/model; hostname > new/log.txt; ln -s ../../.. new/up; mv new out"
    with launcher.start(f"{save}; {AWAIT_GO}; echo $RANK > last$RANK; chmod 700 last$RANK") as job:
        wait_until(lambda: all_have(network, job, "out"))
        assert {str(path.relative_to(to)): path.read_text() for path in job.download("out", to)} == {
            "out/log.txt": "box0\n",
            "out/log@node1.txt": "box1\n",
            "out/model": "same\n",
        }
        go(network)
        job.wait()
    later = Job.attach(job.id)
    assert [(p.name, p.stat().st_mode & 0o777) for p in later.download("last*", to)] == [
        ("last0", 0o700),
        ("last1", 0o700),
    ]
    with pytest.raises(SpecError, match="Nothing matches"):
        later.download("*.pt", to)
    with pytest.raises(SpecError, match="inside the job's folder"):
        later.download("../*", to)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/out").symlink_to(outside)
    with pytest.raises(LaunchError, match="symbolic link, which a download never follows"):
        later.download("out", tmp_path / "linked")
    assert list(outside.iterdir()) == []


def test_a_dead_host_keeps_back_only_its_own_files_and_its_jobs_record(launcher, network, tmp_path):
    result = launcher.run("echo $RANK > part$RANK")
    network.hosts[0].kill()
    with pytest.raises(HostError, match="What the other hosts hold has arrived") as caught:
        result.download("part*", tmp_path / "results")
    assert (list(caught.value.hosts), os.listdir(tmp_path / "results")) == (["node0"], ["part1"])

    assert "node0" in launchlib("clean", "--logs", result.id, code=125).stderr
    assert (copies(network), result.log_dir.exists()) == ([[result.id], []], True)
    network.hosts[0].revive()
    launchlib("clean", "--logs", result.id)
    assert (copies(network), result.log_dir.exists()) == ([[], []], False)


def test_the_command_line_ships_detaches_and_cleans_only_its_own(project, network, tmp_path):
    write(
        {"train.py": "import os; open('model', 'w').write('weights'); os.symlink(os.environ['DATA'], 'data')"}
    )
    data = tmp_path / "data"
    write({data / "precious": ""})
    network.share(data)
    flags = ["-H", network.hostset(1, 2), "--ssh-config", network.ssh.config_file, "-e", f"DATA={data}"]
    started = launchlib("run", *DIRECT, *flags, "--sync", ".", "--detach", "python train.py")
    assert "[launchlib] sent " in started.stderr
    with Job.attach(started.stdout.strip()) as job:
        [model] = job.wait().download("model", "results")
    assert model.read_text() == "weights"
    assert json.loads(launchlib("ls", "--json").stdout)[0]["has_copies"]

    launchlib("clean", "--all")
    assert copies(network) == [[], []]
    assert (data / "precious").exists() and job.log_dir.exists()
    with pytest.raises(HostError, match="no longer there"):
        job.download("model", "results")
