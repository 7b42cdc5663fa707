"""The forms that a command may take."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support.launching import REPORT, engine

from launchlib import EnvSpec, HostError, JobFailed, Launcher, SpecError

SCRIPT = "import os, sys; print(os.environ['RANK'], os.environ.get('A'), sys.flags.dev_mode, sys.argv[1:])\n"
VIAS = ["direct", "torchrun", "openmpi4"]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "my python").mkdir()
    for folder in (tmp_path, tmp_path / "my python"):
        (folder / "train.py").write_text(SCRIPT)
    return tmp_path


def local(project, via="direct"):
    return Launcher("localhost:2", env=EnvSpec(cwd=project), via=engine(via), backend=None, echo=False)


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("train.py python", "None False ['python']"),
        (f"python{sys.version_info[0]}.{sys.version_info[1]} -u train.py", "None False []"),
        (f"{sys.executable} -X dev train.py -X", "None True ['-X']"),
        ("-m train 'a b'", "None False ['a b']"),
        ("A=$((1)) -m train", "1 False []"),
        ("python -m train 'a b'", "None False ['a b']"),
        ("cd 'my python' && A='x y' python3 train.py", "x y False []"),
        ("env A=$((1 + 1)) python train.py *.py", "2 False ['train.py']"),
        ("train.py --rank $RANK", "None False ['--rank', '1']"),
    ],
)
def test_spellings(project, command, printed):
    assert local(project).run(command).stdout(1) == f"1 {printed}\n"


@pytest.mark.parametrize("via", VIAS)
def test_shell_text_runs_once_around_the_ranks(project, via):
    command = (
        "echo python >> once && cd 'my python' && export A=$(echo set) && ulimit -n 321 && "
        "python -X dev ../limit.py : '$$' | sort | tee ../seen && echo done python"
    )
    (project / "limit.py").write_text(
        "import os, resource, sys\n"
        "words = os.environ['RANK'], os.environ['A'], os.listdir(), sys.argv[1:], sys.flags.dev_mode\n"
        "sys.stdout.write(f'{words} {resource.getrlimit(resource.RLIMIT_NOFILE)[0]}\\n')"
    )
    result = local(project, via).run(command)
    lines = "".join(f"('{rank}', 'set', ['train.py'], [':', '$$'], True) 321\n" for rank in (0, 1))
    assert (project / "once").read_text() == "python\n"
    assert (project / "seen").read_text() == lines
    assert result.stdout("localhost") == lines + "done python\n"


@pytest.mark.parametrize("via", ["direct", "openmpi4"])
def test_only_the_training_command_is_expanded_for_each_rank(project, via):
    result = local(project, via).run(
        "set -u; touch once && echo x >> once; ARGS=(--tag 'a b')\n"
        'A=$OMPI_COMM_WORLD_LOCAL_RANK python train.py "${ARGS[@]}" $((LOCAL_RANK + 1)) $SLURM_NTASKS'
    )
    assert (project / "once").read_text() == "x\n"
    assert result.stdout(1) == "1 1 False ['--tag', 'a b', '2', '2']\n"


@pytest.mark.parametrize("via", ["direct", "openmpi4"])
def test_text_cannot_move_a_rank_out_of_its_place(network, via):
    launcher = Launcher(network.hostset(1, 2), ssh=network.ssh, via=engine(via), backend=None, echo=False)
    with pytest.warns(RuntimeWarning, match="sets another WORLD_SIZE"):
        result = launcher.run(
            f'NODE_RANK=0\nWORLD_SIZE=$((4 * 2))\nexport MASTER_ADDR=localhost\npython -c "{REPORT}"'
        )
    env = json.loads(result.stdout(1))["env"]
    assert (env["NODE_RANK"], env["WORLD_SIZE"]) == ("1", "2")
    assert env["MASTER_ADDR"] == network.hosts[0].address


@pytest.mark.parametrize("via", ["torchrun", "mpich"])
def test_shell_text_runs_on_each_host_and_output_keeps_its_rank(network, via):
    launcher = Launcher(network.hostset(1, 2), ssh=network.ssh, via=engine(via), backend=None, echo=False)
    result = launcher.run(f'cd ~ && A=$(hostname) python -c "{REPORT}" 2> errors.txt')
    for rank, host in enumerate(network.hosts[:2]):
        report = json.loads(result.stdout(rank))
        assert (report["cwd"], report["env"]["A"]) == (str(host.home), host.hostname)
        assert host.disk(host.home / "errors.txt").exists()


@pytest.mark.parametrize("via", VIAS)
def test_a_program_that_is_not_python(project, via):
    shutil.copy(shutil.which("printenv"), project / "show")
    result = local(project, via).run("./show RANK WORLD_SIZE")
    assert [result.stdout(0), result.stdout(1)] == ["0\n2\n", "1\n2\n"]


@pytest.mark.parametrize(("text", "hint"), [("true\n", "needs a first line"), ("#!/bin/sh\r\n", "Windows")])
def test_a_script_that_the_kernel_will_not_run_is_explained(project, text, hint):
    (project / "run.sh").write_text(text)
    (project / "run.sh").chmod(0o755)
    with pytest.raises(JobFailed, match=hint):
        local(project).run("./run.sh")


def test_a_pipe_does_not_hide_a_failure_and_what_follows_does_not_run(project):
    with pytest.raises(JobFailed) as failed:
        local(project).run("python -c 'import sys; sys.exit(3)' | cat; touch after")
    assert (failed.value.cause.exit_code, failed.value.result.returncode) == (3, 3)
    assert not (project / "after").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("cd $PWD/nowhere && python train.py", r"(?s)the shell on localhost exited with code 1.*nowhere"),
        ("test -f nothing && python train.py; true", "without waiting for the training command"),
        ("python train.py && exit 4", "the shell on localhost exited with code 4"),
    ],
)
def test_the_shells_own_failures(project, command, message):
    with pytest.raises(JobFailed, match=message):
        local(project).run(command)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("python missing.py", "there is no missing.py in"),
        ("./missing", "there is no program ./missing"),
        ("python3.99 train.py", "found no interpreter python3.99"),
        ("cd nowhere && python train.py", "there is no folder .*nowhere"),
    ],
)
def test_what_is_missing_is_named_before_anything_runs(project, command, message):
    with pytest.raises(HostError, match=f"localhost: {message}"):
        local(project).run(command)


@pytest.mark.parametrize("command", ["python a.py && python b.py", "torchrun a.py; torchrun b.py", ""])
def test_commands_that_cannot_be_wrapped_are_refused(command):
    with pytest.raises(SpecError):
        Launcher("localhost").run(command)


def test_files_beside_the_script_do_not_disturb_launchlib(project, monkeypatch):
    for name in ("types", "json", "socket", "asyncio", "select"):
        Path(project, "my python", f"{name}.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(project / "my python")
    monkeypatch.syspath_prepend(project / "my python")
    assert local(project / "my python").run("python train.py").stdout(0) == "0 None False []\n"
