"""What a rank is given: variables, arguments, folder and interpreter."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import require, wait_until
from support.launching import ENGINES, REPORT, engine, reports

from launchlib import EnvSpec, Host, HostError, JobFailed, Launcher, Policy, Torchrun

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
        assert seen["PATH"].startswith(f"{Path(host.python).parent}:/first:/")
        assert (seen["LIBS"], seen["HOME"]) == ("/libs", str(host.home))
        assert report["python"].startswith(host.python) and report["cwd"] == str(host.home)
        assert not {"PYTHONPATH", "LAUNCHLIB_HOOK", "LAUNCHLIB_STANDIN", "TMPDIR"} & set(seen)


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
    network.hosts[1].write(".cshrc", "setenv NCCL_SOCKET_IFNAME ib; setenv LIBS /site; setenv RANK 9\n")
    first, second = reports(
        remote(network, env=EnvSpec(prepend={"LIBS": "~/lib"})).run(["python", "-c", REPORT])
    )
    assert (first["env"]["NCCL_SOCKET_IFNAME"], second["env"]["NCCL_SOCKET_IFNAME"]) == ("fab0", "ib")
    assert second["env"]["LIBS"] == f"{network.hosts[1].home}/lib:/site"
    assert second["env"]["RANK"] == "1"


def test_activate_chooses_the_interpreter(network, shared):
    venv = shared / "my env"
    network.hosts[0].run(["python", "-m", "venv", "--without-pip", "--copies", venv])
    env = EnvSpec({"B": "vars"}, activate=f"echo noise\nsource '{venv}/bin/activate'; export A=1 B=2")
    for report in reports(remote(network, env=env, via=engine("openmpi4")).run(["python", "-c", REPORT])):
        assert Path(report["python"]).parent == venv / "bin"
        assert (report["env"]["A"], report["env"]["B"]) == ("1", "vars")


def test_conda_is_found_where_its_installer_puts_it(network):
    network.hosts[0].write("miniforge3/bin/conda", "#!/bin/sh\necho 'conda() { export CHOSEN=$2; }'\n", 0o755)
    launcher = remote(network, (1,), env=EnvSpec(activate="conda activate train"))
    assert launcher.run(["printenv", "CHOSEN"]).stdout(0) == "train\n"


def test_micromamba_activates_as_conda_does(tmp_path):
    require(shutil.which("micromamba"), "needs micromamba")
    (tmp_path / "envs" / "train" / "conda-meta").mkdir(parents=True)
    env = EnvSpec(activate=f"export MAMBA_ROOT_PREFIX={tmp_path} && micromamba activate train")
    result = Launcher("localhost", env=env, via="direct", backend=None).run(["printenv", "CONDA_PREFIX"])
    assert result.stdout(0) == f"{tmp_path}/envs/train\n"


def test_a_failing_activate_is_a_host_error_with_its_words(network):
    with pytest.raises(HostError, match=r"node\[0-1\]: EnvSpec.activate failed.*\n.*/nowhere/activate"):
        remote(network, env=EnvSpec(activate="source /nowhere/activate")).run("true")


def test_a_host_uses_the_callers_python_and_folder_if_it_has_them(network, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (tmp_path, sys.prefix):
        network.hosts[0].mount(folder)
    first, second = reports(remote(network).run(["python", "-c", REPORT]))
    assert (first["python"], first["cwd"]) == (sys.executable, str(tmp_path))
    assert (second["python"], second["cwd"]) == ("/srv/envs/train/bin/python3", "/home/guest")


@pytest.mark.parametrize("via", ["direct", "openmpi4", "mpich"])
def test_a_secret_reaches_the_ranks_and_nothing_else(network, monkeypatch, shared, via):
    secret = "s3cr3t-" + os.urandom(8).hex()
    monkeypatch.setenv("VAULT", secret)
    launcher = remote(network, env=EnvSpec({"HF_TOKEN": secret}, secrets=["VAULT"]), via=engine(via))
    code = (
        f"import os, time; os.chdir({str(shared)!r})\n"
        "open(os.environ['RANK'], 'w').write(os.environ['VAULT'])\n"
        "while not os.path.exists('go'): time.sleep(0.01)\n"
        "raise ValueError(os.environ['HF_TOKEN'])"
    )
    with launcher.start(["python", "-c", code]) as job:
        wait_until(lambda: [file.read_text() for file in shared.iterdir()] == [secret] * 2)
        assert secret not in subprocess.check_output(
            ["ps", "axww", "-o", "args"], text=True, errors="replace"
        )
        (shared / "go").touch()
        with pytest.raises(JobFailed, match=r"ValueError: \*\*\*") as failed:
            job.wait()
    plans = [launcher.plan("python x.py"), job.plan]
    texts = [repr(launcher), repr(failed.value.cause), *map(str, plans), *(repr(p.to_dict()) for p in plans)]
    texts += [(job.log_dir / name).read_text() for name in ("job.json", "events.jsonl")]
    assert not [text for text in texts if secret in text]


def test_shell_text_does_not_read_the_start_up_file_again(network):
    network.hosts[0].write(".bashrc", "echo welcome; export A=login\n")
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


@pytest.mark.parametrize("via", ["direct", "torchrun", "openmpi4"])
def test_limits_from_activate_and_the_count_of_restarts_reach_the_ranks(via):
    env = EnvSpec(activate="ulimit -Sl 123; umask 027", python=sys.executable)
    launcher = Launcher("localhost:1", env=env, via=engine(via), backend=None, policy=Policy(restarts=2))
    script = "ulimit -l; umask; printenv TORCHELASTIC_{RESTART_COUNT,MAX_RESTARTS}; ((LAUNCHLIB_ATTEMPT))"
    result = launcher.replace(warm=False).run(["bash", "-c", script])
    assert result.stdout(0).split() == ["123", "0027", "1", "2"]


def test_torchrun_can_give_each_rank_one_visible_gpu():
    launcher = Launcher("localhost:2", via=Torchrun("--virtual-local-rank"), backend=None, echo=False)
    result = launcher.run(["printenv", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES"])
    assert [result.stdout(rank).split() for rank in range(2)] == [["0", "0"], ["0", "1"]]
