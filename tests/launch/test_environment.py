"""What a rank is given: variables, arguments, folder and interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import wait_until
from support.launching import ENGINES, REPORT, engine, reports

from launchlib import EnvSpec, Host, HostError, JobFailed, Launcher

VALUES = {
    "SPACES": "  two  words ",
    "QUOTES": 'it\'s "so" `id` \\',
    "DOLLAR": "$HOME ${local_rank} $$",
    "TASKS": "64(x2)",
    "JSON": '{"a": [1, 2], "b": "c,d;e"}',
    "LINES": "one\ntwo\n",
    "EMPTY": "",
    "BYTES": os.fsdecode(b"caf\xc3\xa9 \xff"),
}
ARGUMENTS = ["--n", "--log", "-m", "--", ":", "-np", "$$", "${local_rank}", "a b", "", "it's", "*", "\n"]
STRANGER = {"RANK": "7", "PET_NNODES": "9", "TORCHELASTIC_X": "1", "OMPI_COMM_WORLD_X": "7", "PMI_X": "7"}


def remote(network, slots=(1, 1), **options):
    options = {"via": "direct", "backend": None, "echo": False, **options}
    return Launcher(network.hostset(list(slots)), ssh=network.ssh, **options)


@pytest.mark.parametrize("via", ENGINES)
def test_values_arguments_and_identity_arrive_unchanged(network, via):
    hosts = [Host("node0", 1), Host("node1", 2, env={"TASKS": "own"})]
    env = EnvSpec(VALUES, prepend={"PATH": "/first", "LIBS": "/libs"})
    launcher = remote(network, via=engine(via), env=env).replace(hosts=hosts)
    result = launcher.run(["python", "-c", REPORT, *ARGUMENTS])

    places = [(0, 0, 1), (1, 0, 2), (1, 1, 2)]
    for rank, (report, (node, local_rank, local_size)) in enumerate(
        zip(reports(result), places, strict=True)
    ):
        seen, host = report["env"], network.hosts[node]
        assert report["argv"] == ARGUMENTS
        assert {name: seen[name] for name in VALUES} == {**VALUES, "TASKS": "own" if node else "64(x2)"}
        numbers = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK"]
        assert [int(seen[name]) for name in numbers] == [rank, 3, local_rank, local_size, node, node]
        assert (seen["LAUNCHLIB_JOB_ID"], seen["LAUNCHLIB_ATTEMPT"]) == (result.id, "0")
        assert seen["MASTER_ADDR"] == network.hosts[0].address
        assert seen["MASTER_PORT"] == result.plan.processes[0].env["MASTER_PORT"]
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES"):
            assert seen[name] == host.interface
        assert seen["PATH"].startswith(f"{Path(sys.executable).parent}:/first:/")
        assert (seen["LIBS"], seen["HOME"], seen["TMPDIR"]) == ("/libs", str(host.home), str(host.tmp))
        assert (report["python"], report["cwd"]) == (sys.executable, os.getcwd())
        assert not {"PYTHONPATH", "LAUNCHLIB_HOOK", "LAUNCHLIB_STANDIN"} & set(seen)


@pytest.mark.parametrize("via", ["direct", "torchrun", "openmpi4"])
def test_another_jobs_identity_stays_out_and_tuning_gets_in(monkeypatch, via):
    for name, value in {**STRANGER, "OMPI_MCA_btl": "self", "KEPT": "yes", "DROPPED": "no"}.items():
        monkeypatch.setenv(name, value)
    env = EnvSpec(forward=["*"], unset=["DROP*"])
    [report] = reports(
        Launcher("localhost:1", env=env, via=engine(via), backend=None).run(["python", "-c", REPORT])
    )
    seen = report["env"]
    assert (seen["RANK"], seen["WORLD_SIZE"], seen["OMPI_MCA_btl"], seen["KEPT"]) == ("0", "1", "self", "yes")
    assert set(seen) & {*STRANGER, "DROPPED"} == {"RANK"}


def test_the_users_network_values_win(network):
    env = {
        "GLOO_SOCKET_IFNAME": "eth0",
        "MASTER_PORT": "23456",
        "MASTER_ADDR": "head",
        "OMP_NUM_THREADS": "3",
    }
    for report in reports(remote(network, (2, 1), env=env).run(["python", "-c", REPORT])):
        assert {name: report["env"][name] for name in env} == env


def test_a_hosts_own_variables_win_over_defaults_and_are_extended(network):
    (network.hosts[1].home / ".bashrc").write_text("export NCCL_SOCKET_IFNAME=ib LIBS=/site RANK=9\n")
    first, second = reports(
        remote(network, env=EnvSpec(prepend={"LIBS": "~/lib"})).run(["python", "-c", REPORT])
    )
    assert (first["env"]["NCCL_SOCKET_IFNAME"], second["env"]["NCCL_SOCKET_IFNAME"]) == ("fab0", "ib")
    assert second["env"]["LIBS"] == f"{network.hosts[1].home}/lib:/site"
    assert second["env"]["RANK"] == "1"


def test_activate_chooses_the_interpreter(network, tmp_path):
    venv = tmp_path / "my env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    env = EnvSpec({"B": "vars"}, activate=f"echo noise\nsource '{venv}/bin/activate'; export A=1 B=2")
    for report in reports(remote(network, env=env, via=engine("openmpi4")).run(["python", "-c", REPORT])):
        assert Path(report["python"]).parent == venv / "bin"
        assert (report["env"]["A"], report["env"]["B"]) == ("1", "vars")


def test_conda_is_found_where_its_installer_puts_it(network):
    conda = network.hosts[0].home / "miniforge3/bin/conda"
    conda.parent.mkdir(parents=True)
    conda.write_text("#!/bin/sh\necho 'conda() { export CHOSEN=$2; }'\n")
    conda.chmod(0o755)
    launcher = remote(network, (1,), env=EnvSpec(activate="conda activate train"))
    assert launcher.run(["printenv", "CHOSEN"]).stdout(0) == "train\n"


def test_a_failing_activate_is_a_host_error_with_its_words(network):
    with pytest.raises(HostError, match=r"node\[0-1\]: EnvSpec.activate failed.*\n.*/nowhere/activate"):
        remote(network, env=EnvSpec(activate="source /nowhere/activate")).run("true")


def test_a_host_without_the_callers_paths_uses_its_own_python_and_home(network, tmp_path, monkeypatch):
    if sys.prefix == sys.base_prefix:
        pytest.skip("needs a virtual environment to hide")
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    network.hosts[1].hide(tmp_path)
    network.hosts[1].hide(sys.prefix)
    first, second = reports(remote(network).run(["python", "-c", REPORT]))
    assert (first["python"], first["cwd"]) == (sys.executable, str(tmp_path / "project"))
    assert (second["python"], second["cwd"]) == ("/usr/bin/python3", str(network.hosts[1].home))


@pytest.mark.parametrize("via", ["direct", "openmpi4", "mpich"])
def test_a_secret_reaches_the_ranks_and_nothing_else(network, monkeypatch, tmp_path, via):
    secret = "s3cr3t-" + os.urandom(8).hex()
    monkeypatch.setenv("VAULT", secret)
    launcher = remote(network, env=EnvSpec({"HF_TOKEN": secret}, secrets=["VAULT"]), via=engine(via))
    code = (
        f"import os, time; os.chdir({str(tmp_path)!r})\n"
        "open(os.environ['RANK'], 'w').write(os.environ['VAULT'])\n"
        "while not os.path.exists('go'): time.sleep(0.01)\n"
        "raise ValueError(os.environ['HF_TOKEN'])"
    )
    with launcher.start(["python", "-c", code]) as job:
        wait_until(lambda: [file.read_text() for file in tmp_path.iterdir()] == [secret] * 2)
        assert secret not in subprocess.check_output(
            ["ps", "axww", "-o", "args"], text=True, errors="replace"
        )
        (tmp_path / "go").touch()
        with pytest.raises(JobFailed, match=r"ValueError: \*\*\*") as failed:
            job.wait()
    plans = [launcher.plan("python x.py"), job.plan]
    texts = [repr(launcher), repr(failed.value.cause), *map(str, plans), *(repr(p.to_dict()) for p in plans)]
    texts += [(job.log_dir / name).read_text() for name in ("job.json", "events.jsonl")]
    assert not [text for text in texts if secret in text]


def test_shell_text_does_not_read_the_start_up_file_again(network):
    (network.hosts[0].home / ".bashrc").write_text("echo welcome; export A=login\n")
    for command in ("echo $A", "printenv A > /dev/stdout; : $RANK"):
        assert remote(network, (1,), env={"A": "job"}).run(command).stdout(0) == "job\n"


@pytest.mark.parametrize("via", ["direct", "openmpi4"])
def test_a_secret_that_is_spelled_out_in_shell_text_stays_out_of_it(network, via):
    command = f"export A_TOKEN='hunter 1'; B_KEY=hunter? python -c \"{REPORT}\" && A_TOKEN=hunter3 true"
    launcher = remote(network, via=engine(via))
    result = launcher.run(command)
    for report in reports(result):
        assert (report["env"]["A_TOKEN"], report["env"]["B_KEY"]) == ("hunter 1", "hunter?")
    texts = [
        str(launcher.plan(command)),
        repr(result.plan.to_dict()),
        (result.log_dir / "job.json").read_text(),
    ]
    assert not [text for text in texts if "hunter" in text]


def test_a_host_with_no_path_still_finds_the_systems_programs(monkeypatch):
    monkeypatch.delenv("PATH")
    assert Launcher("localhost:1", via="direct", backend=None).run(["sh", "-c", "true"]).ok


def test_a_virtual_environment_in_place_of_its_interpreter_is_explained():
    with pytest.raises(HostError, match=f"is a folder.*{sys.prefix}/bin/python"):
        Launcher("localhost:1", env=EnvSpec(python=sys.prefix)).run("hostname")
