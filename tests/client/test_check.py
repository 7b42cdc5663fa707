"""``Launcher.check`` on real hosts."""

import contextlib
import json
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support import require_mpirun
from support.commandline import DIRECT, launchlib
from support.platforms import fake_gpus

from launchlib import Backend, EnvSpec, Host, JobInfo, Launcher, Mpirun, SpecError

NO_TORCH = {"via": "direct", "backend": None}


@pytest.fixture(autouse=True)
def _work_in(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def project(network):
    """The working folder, which every host has too."""
    return network.share(Path.cwd())


def findings(report, name):
    return {finding.topic: finding for finding in report[name].findings}


@contextlib.contextmanager
def refusing(*pairs):
    """The first host of each pair sends nothing to the second, and knows it."""
    rules = [(a, f"to {address} prohibit") for a, b in pairs for address in (b.address, b.ssh_address)]
    with contextlib.ExitStack() as undo:
        for host, rule in rules:
            host.run(f"ip rule add {rule}", as_root=True)
            undo.callback(host.run, f"ip rule del {rule}", as_root=True)
        yield


def test_a_dead_host_is_reported_and_the_others_all_reduce(network, project, capfd):
    network.hosts[1].kill()
    report = Launcher(network.hostset([2, 1, 1]), ssh=network.ssh).check()
    assert not report.ok and not report
    assert (report["node1"].logged_in, list(findings(report, "node1"))) == (False, ["login"])
    assert report.all_reduce.startswith("passed with gloo and torchrun, 3 ranks on node[0,2]"), report
    for machine in (network.hosts[0], network.hosts[2]):
        host = report[machine.name]
        assert host.ok and host.logged_in
        assert (host.python, host.python_version) == (f"{machine.python}3", platform.python_version())
        assert (host.torch_version.partition("+")[0], host.backend) == (
            version("torch").split("+")[0],
            "gloo",
        )
        assert (host.cwd, host.address, host.interface) == (str(project), machine.address, machine.interface)
        assert host.shared_memory > 0 and host.clock_skew is not None
    assert str(report).startswith("Not ready: node1\n")
    assert JobInfo.all() == []
    assert capfd.readouterr() == ("", "")


def test_a_wrong_sum_under_mpirun_fails_the_check_and_keeps_its_logs():
    class Idle(Backend):
        name = "idle"
        process_group = "gloo"
        setup = "import torch.distributed as d; d.all_reduce = lambda tensor: None"

    report = Launcher("localhost:2", via=Mpirun(program=require_mpirun("mpich")), backend=Idle()).check()
    assert not report.ok and report.all_reduce_failed
    assert "the numbers 1 to 2 add up to" in findings(report, "localhost")["all_reduce"].text
    assert report["localhost"].mpi.flavor == "mpich"
    [job] = JobInfo.all()
    assert str(job.log_dir) in report.all_reduce


def test_hosts_that_differ_stand_out_with_remedies(network, project, tmp_path):
    _, bare, small, _ = network.hosts[:4]
    shift = "import time; now = time.time; time.time = lambda: now() + 3600; "
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").write_text(
        f'#!/bin/sh\n[ "$3" = -X ] && set -- -I -S -X utf8 -c "{shift}$6"\n'
        f'exec {os.path.realpath(sys.executable)} -S "$@"\n'
    )
    (tmp_path / "bin/python3").chmod(0o755)
    bare.mount(tmp_path / "bin", at=Path(bare.python).parent)
    fake_gpus(project, 1)
    small.disk.unmount_all()  # So it has neither the working folder nor a GPU.
    small.hide("/dev/shm")
    small.run("mount -o remount,size=64000k /dev/shm")
    env = EnvSpec(prepend={"LD_LIBRARY_PATH": str(project)})

    report = Launcher(network.hostset(1, 4), ssh=network.ssh, env=env, via="direct").check()
    assert report.ok, report
    assert [sorted(findings(report, f"node{index}")) for index in range(4)] == [
        ["gpus"],  # Its torch is a CPU build.
        ["clock", "torch"],
        ["/dev/shm", "folder", "gpus"],
        ["gpus"],
    ]
    assert report["node1"].clock_skew == pytest.approx(3600, abs=60)
    assert report.all_reduce == "not run, since there is no torch on node1"
    for remedy in ("NTP", "Install one build", "--shm-size", "sync=", "puts the whole job on gloo"):
        assert remedy in str(report)


def test_each_host_gets_its_own_reason_and_no_secret_shows(network, project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter22")
    Path("train.py").write_text("open('ran', 'w')")
    network.hosts[1].disk.unmount_all()
    hosts = ["node0", "node1", Host("node2", interface="ib7"), "node3"]
    activate = '[ "$(hostname)" != box3 ] || { echo no licence for hunter22; false; }'
    launcher = Launcher(
        hosts, ssh=network.ssh, env=EnvSpec(activate=activate, secrets=["MY_TOKEN"]), **NO_TORCH
    )
    report = launcher.check("python train.py")
    assert report["node0"].ok and not Path("ran").exists()
    assert "there is no train.py" in findings(report, "node1")["setup"].text
    assert "no interface ib7" in findings(report, "node2")["setup"].text
    assert "no licence for ***" in findings(report, "node3")["setup"].text
    assert "hunter22" not in json.dumps(report.to_dict())


def test_a_missing_folder_hides_no_other_fact():
    [host] = Launcher("localhost", env=EnvSpec(cwd="gone"), **NO_TORCH).check().hosts
    assert not host.ok and "there is no folder" in host.findings[0].text
    assert (host.cwd, host.python) == (None, sys.executable)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"backend": "nccl", "env": {"CUDA_VISIBLE_DEVICES": ""}}, "no GPU is visible"),
        ({"via": Mpirun(program="no-such-mpirun")}, "no-such-mpirun is not on PATH"),
    ],
)
def test_what_the_backend_or_engine_lacks_is_reported(arguments, reason):
    report = Launcher("localhost", **arguments).check()
    assert not report.ok and reason in str(report)
    assert report.all_reduce == "not run, since no host is ready"


def test_a_bare_folder_named_torch_is_no_torch():
    Path("torch").mkdir()
    Path("python").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    Path("python").chmod(0o755)
    assert "has no torch" in str(Launcher("localhost", env=EnvSpec(python=os.path.abspath("python"))).check())


def test_a_host_that_hangs_is_given_up():
    report = Launcher("localhost", env=EnvSpec(activate="sleep 600"), **NO_TORCH).check(timeout=1)
    assert "not ready within 1 s" in findings(report, "localhost")["setup"].text


def test_a_broken_pair_that_a_launch_would_not_try_is_found(network):
    one, three = network.hosts[1], network.hosts[3]
    with refusing((one, three), (three, one)):
        report = Launcher(network.hostset(1, 4), ssh=network.ssh, **NO_TORCH).check()
    assert [host.name for host in report.hosts if host.findings] == ["node3"]
    assert "it cannot reach node1, and node1 cannot reach it" in findings(report, "node3")["network"].text
    assert report.ok  # With no engine and no backend, the ranks need no network.


@pytest.mark.parametrize("index", [0, 1])
def test_the_host_that_is_cut_off_is_blamed_even_if_it_is_the_first(network, index):
    lone = network.hosts[index]
    others = [host for host in network.hosts[:3] if host is not lone]
    with refusing(*((lone, host) for host in others), *((host, lone) for host in others)):
        report = Launcher(network.hostset(1, 3), ssh=network.ssh, backend=None).check()
    assert [host.name for host in report.hosts if not host.ok] == [lone.name]
    assert "firewall" in findings(report, lone.name)["network"].text
    assert [report[host.name].address for host in others] == [host.address for host in others]


def test_a_shipped_folder_is_checked_and_taken_back(network):
    Path("train.py").touch()
    host = network.hosts[0]
    report = Launcher("node0", ssh=network.ssh, env=EnvSpec(sync="."), **NO_TORCH).check("python train.py")
    assert report.ok and report["node0"].cwd.startswith(str(host.home))
    assert list(host.disk(host.home / ".cache/launchlib/jobs").iterdir()) == []


@pytest.mark.parametrize("timeout", [0, None, "60", float("inf"), float("nan")])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(SpecError, match="number of seconds"):
        Launcher("localhost").check(timeout=timeout)


def test_the_command_exits_with_the_verdict():
    assert launchlib("check", *DIRECT).stdout.startswith("Ready")
    data = json.loads(launchlib("check", *DIRECT, "--json", "python", "lost.py", code=1).stdout)
    assert (data["ok"], data["hosts"][0]["name"], data["hosts"][0]["ok"]) == (False, "localhost", False)
