"""Flags become the Launcher that one would write in Python."""

import argparse
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchlib import SSH, Elastic, EnvSpec, Etcd, HostSet, Launcher, Mpirun, Policy, SpecError, Torchrun
from launchlib.cli import main
from launchlib.cli.options import add_launcher_options, launcher_from, seconds


def launcher(*words):
    parser = argparse.ArgumentParser()
    add_launcher_options(parser)
    return launcher_from(parser.parse_args(list(map(str, words))))


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("", {}),
        ("--via direct --backend none -q", {"via": "direct", "backend": None, "echo": False}),
        ("--backend gloo --log-dir logs", {"backend": "gloo", "log_dir": "logs"}),
        ("--mpirun /opt/mpirun", {"via": Mpirun(program="/opt/mpirun")}),
        ("--mpirun-options=--quiet", {"via": Mpirun("--quiet")}),
        ("--torchrun-options=--monitor-interval=1", {"via": Torchrun("--monitor-interval=1")}),
        ("--warm", {"warm": True}),
        ("--warm-import numpy", {"warm": ["numpy"]}),
        ("-e A=b=c -e B= --unset C*", {"env": EnvSpec({"A": "b=c", "B": ""}, unset=["C*"])}),
        ("--forward W_* --secret T", {"env": EnvSpec(forward=["W_*"], secrets=["T"])}),
        ("--prepend PATH=/x --cwd ~/p", {"env": EnvSpec(prepend={"PATH": "/x"}, cwd="~/p")}),
        ("--sync . --uv", {"env": EnvSpec(sync=".", uv=True)}),
        ("--uv-options=--no-dev --container=enter", {"env": EnvSpec(uv=["--no-dev"], container="enter")}),
        ("--python py --activate on --sync .", {"env": EnvSpec(python="py", activate="on", sync=".")}),
        ("--ssh-user me --ssh-host-keys off", {"ssh": SSH(user="me", host_keys="off")}),
        ("--timeout 1.5h --grace 0 --restarts 2", {"policy": Policy(timeout=5400, grace=0, restarts=2)}),
        ("--stall-timeout 5m --lease 9", {"policy": Policy(stall_timeout=300, lease=9)}),
        ("--hang-timeout 2m", {"policy": Policy(hang_timeout=120)}),
        ("--group-timeout 2m", {"policy": Policy(group_timeout=120)}),
        ("--join-timeout 1m", {"policy": Policy(join_timeout=60)}),
        ("--elastic 1:2 --settle 0 --wait 1m", {"elastic": Elastic("1:2", settle=0, wait=60)}),
    ],
)
def test_flags_match_the_python_arguments(flags, arguments):
    assert launcher("-H", "a:2", "-H", "b", *flags.split()) == Launcher("a:2,b", **arguments)


def test_files_and_slots(tmp_path):
    (tmp_path / "hosts").write_text("a slots=4\nb slots=4\n")
    (tmp_path / "env").write_text("A=file\nB=file\n")
    made = launcher(
        "--hostfile", tmp_path / "hosts", "--slots", 2, "-e", "A=flag", "--env-file", tmp_path / "env"
    )
    assert made == Launcher("a:2,b:2", env={"A": "flag", "B": "file"})


def test_an_etcd_node_answers_for_itself_and_takes_its_password_from_the_environment(monkeypatch):
    monkeypatch.setenv("LAUNCHLIB_ETCD_PASSWORD", "hunter22")
    made = launcher("--elastic", "2:4", "--etcd", "db:2379", "--job-id", "x", "--etcd-user=me", "--slots=2")
    assert made.hosts == HostSet.local(2)
    assert made.elastic == Elastic("2:4", etcd=Etcd("db:2379", user="me", password="hunter22"), job_id="x")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-H a --hostfile f", "not both"),
        ("--hostfile no-such-file", "no-such-file"),
        ("--env-file no-such-file", "no-such-file"),
        ("--hostfile-format pbs", "--hostfile-format has no effect without --hostfile"),
        ("--slots 0", "slots"),
        ("--backend glue", "glue"),
        ("-e hunter22", "NAME=VALUE"),
        ("--via direct --mpirun x", "--mpirun is for --via mpirun"),
        ("--mpirun x --torchrun-options=-v", "is for --via torchrun"),
        ("--etcd db --job-id x", "--etcd has no effect without --elastic"),
        ("--elastic 2 --job-id x", "--job-id has no effect without --etcd"),
        ("--elastic 2 --etcd db", "--etcd needs --job-id"),
        ("--elastic 4:2", "MIN <= MAX"),
        ("--elastic 2 --etcd db --job-id x --etcd-user me:hunter22", "the name alone"),
        ("--elastic 2 --etcd db --job-id x --etcd-user me", "LAUNCHLIB_ETCD_PASSWORD"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(SpecError, match=message) as caught:
        launcher(*flags.split())
    assert "hunter22" not in str(caught.value)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text("0123456789.smhdeM -_٣", max_size=6))
def test_a_time_is_read_as_written_or_refused(text):
    try:
        value = seconds(text)
    except argparse.ArgumentTypeError:
        assert not (text.isascii() and text.isdigit())
    else:
        plain = text.strip().lower()
        assert value == float(plain.rstrip("smhd")) * {"m": 60, "h": 3600, "d": 86400}.get(plain[-1], 1)


@pytest.mark.parametrize("dashes", [[], ["--"]])
def test_all_after_the_commands_first_word_is_the_commands(capsys, dashes):
    arguments = ["--hosts", "x", "--h", "-h", "--", "--json", "a b", "$HOME", ""]
    assert main(["plan", "--json", "-H", "a:2", *dashes, "python", "train.py", *arguments]) == 0
    wanted = Launcher("a:2").plan(["python", "train.py", *arguments]).to_dict()
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(wanted))


def test_one_argument_is_shell_text(capsys):
    text = "cd sub && python train.py | tee log"
    assert main(["plan", "-H", "a:2,b:2", text]) == 0
    assert capsys.readouterr().out == f"{Launcher('a:2,b:2').plan(text)}\n"


def test_a_launcher_keeps_its_own_flags(capsys):
    assert main(["plan", "-H", "a,b", "torchrun", "--nproc_per_node=3", "-m", "train"]) == 0
    assert capsys.readouterr().out.startswith("# 6 ranks on a,b")


@pytest.mark.parametrize("words", [["run"], ["plan", "--"]])
def test_a_missing_command_is_a_usage_error(capsys, words):
    assert main(words) == 2
    assert "python train.py" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "ending"), [("--nproc_per_node=2", "--slots"), ("-m", "python -m MODULE"), ("--odd", ": --odd")]
)
def test_another_launchers_flag_is_translated(capsys, flag, ending):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", flag, "train.py"])
    assert capsys.readouterr().err.endswith(f"{ending}\n")
