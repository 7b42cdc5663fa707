"""The functions of DGL's tools/launch.py give the same strings."""

import shlex
import socket
import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.frameworks import DGL_FILES, write_dgl_files

from launchlib import SpecError, dgl

TORCHRUN = (
    "-m torch.distributed.run --nproc_per_node=2 --nnodes=2 --node_rank=1 "
    "--master_addr=127.0.0.1 --master_port=1234"
)
SHARED = {"part_config": "p/g.json", "ip_config": "ips.txt", "num_servers": 5, "graph_format": "csc,coo"}


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def wrap(command, **changes):
    options = {"num_trainers": 2, "num_nodes": 2, "node_rank": 1, "master_addr": "127.0.0.1"}
    return dgl.wrap_udf_in_torch_dist_launcher(udf_command=command, master_port=1234, **options | changes)


def arguments(workspace, **changes):
    counts = {"num_trainers": 8, "num_samplers": 1, "num_servers": 4, "num_server_threads": 1}
    rest = {"num_omp_threads": 3, "graph_format": "csc", "extra_envs": []}
    return SimpleNamespace(workspace=str(workspace), **DGL_FILES | counts | rest | changes)


@pytest.mark.parametrize(
    "marked",
    [
        "cd d && python3.7@ t.py a",
        "python@ t.py",
        "python2.7@  t.py   'a b' \"c'd\"",
        "python3.10@ t.py",
        "/opt/python3/bin/python3@ my_python_job.py --python python3",
        "cd python3 && A=python3 python3@ -m pkg.train > python.log 2>&1",
        "source activate python3; numactl -N 0 python@ t.py | tee log",
    ],
)
def test_torchrun_goes_after_the_interpreter_and_nowhere_else(marked):
    assert wrap(marked.replace("@", "")) == marked.replace("@", f" {TORCHRUN}")


def test_the_interpreters_options_do_not_become_torchruns():
    assert wrap("python3 -u t.py") == f"python3 {TORCHRUN} --no-python python3 -u t.py"


@pytest.mark.parametrize(
    ("command", "changes", "message"),
    [
        ("./train.sh", {}, "starts no Python"),
        ("python -m torch.distributed.run t.py", {}, "already starts torchrun"),
        ("python a.py && python b.py", {}, "cannot tell which"),
        ("python t.py", {"node_rank": 2}, "node_rank must be"),
        ("python t.py", {"num_trainers": 0}, "at least 1"),
    ],
)
def test_what_cannot_be_wrapped_is_refused(command, changes, message):
    with pytest.raises(SpecError, match=message):
        wrap(command, **changes)


def test_the_variables_come_in_order_and_end_in_a_space():
    common = "DGL_NUM_CLIENT=4 DGL_CONF_PATH=p/g.json DGL_IP_CONFIG=ips.txt "
    common += "DGL_NUM_SERVER=5 DGL_GRAPH_FORMAT=csc,coo "
    server = dgl.construct_dgl_server_env_vars(
        num_samplers=2, num_server_threads=3, tot_num_clients=4, **SHARED
    )
    assert server == f"DGL_ROLE=server DGL_NUM_SAMPLER=2 OMP_NUM_THREADS=3 {common}"
    client = dgl.construct_dgl_client_env_vars(
        num_samplers=2, tot_num_clients=4, num_omp_threads=6, group_id=7, pythonpath="a:b/", **SHARED
    )
    assert client == (
        f"DGL_DIST_MODE=distributed DGL_ROLE=client DGL_NUM_SAMPLER=2 {common}"
        "OMP_NUM_THREADS=6 DGL_GROUP_ID=7 PYTHONPATH=a:b/ "
    )
    assert dgl.wrap_cmd_with_local_envvars("ls && pwd", "A=1 B=2") == "(export A=1 B=2; ls && pwd)"


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text("a '\"$;`\\\n*é", min_size=1))
def test_any_value_stays_one_word(value):
    text = dgl.construct_dgl_server_env_vars(0, 1, 1, value, "ips", 1, "csc", value)
    assert {f"DGL_CONF_PATH={value}", f"PYTHONPATH={value}"} <= set(shlex.split(text))


def test_a_dry_run_gives_every_string_and_connects_to_nothing(tmp_path, monkeypatch, capsys):
    write_dgl_files(tmp_path, [f"127.0.0.{index} 30050" for index in range(8)])
    monkeypatch.delattr(socket, "socket")
    monkeypatch.delattr(subprocess, "Popen")
    args = arguments(tmp_path, extra_envs=["NCCL_DEBUG=INFO", "A=b"])
    clients, servers = dgl.submit_jobs(args, "python3 t.py --epochs 10", dry_run=True)
    start = f"cd {tmp_path}; (export NCCL_DEBUG=INFO A=b; (export"
    common = (
        "DGL_NUM_CLIENT=128 DGL_CONF_PATH=data/toy.json DGL_IP_CONFIG=ip_config.txt "
        "DGL_NUM_SERVER=4 DGL_GRAPH_FORMAT=csc"
    )
    assert servers == [
        f"{start} DGL_ROLE=server DGL_NUM_SAMPLER=1 OMP_NUM_THREADS=1 {common}  DGL_SERVER_ID={number}; "
        "python3 t.py --epochs 10))"
        for number in range(32)
    ]
    assert clients == [
        f"{start} DGL_DIST_MODE=distributed DGL_ROLE=client DGL_NUM_SAMPLER=1 {common} "
        "OMP_NUM_THREADS=3 DGL_GROUP_ID=0 ; python3 -m torch.distributed.run --nproc_per_node=8 --nnodes=8 "
        f"--node_rank={rank} --master_addr=127.0.0.0 --master_port=1234 t.py --epochs 10))"
        for rank in range(8)
    ]
    assert "dry run" in capsys.readouterr().out


def test_the_launchers_own_variables_are_passed_on(tmp_path, monkeypatch):
    write_dgl_files(tmp_path, ["127.0.0.9"])
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    monkeypatch.setenv("PYTHONPATH", "/lib")
    [client], [server] = dgl.submit_jobs(arguments(tmp_path, num_servers=1), "python t.py", dry_run=True)
    assert client.startswith(f"cd {tmp_path}; (export DGL_DIST_MODE=")
    assert "OMP_NUM_THREADS=7 DGL_GROUP_ID=0 PYTHONPATH=/lib ; " in client
    assert "--master_addr=127.0.0.9 " in client
    assert "OMP_NUM_THREADS=1 " in server
    assert "PYTHONPATH=/lib  DGL_SERVER_ID=0; " in server


def test_a_dry_runs_text_is_safe_to_run(tmp_path):
    workspace, value = tmp_path / "it's; a $(place)", "x'; echo `no` $HOME"
    workspace.mkdir()
    write_dgl_files(workspace, ["127.0.0.1"])
    (workspace / "t.py").write_text("import os, sys; print(os.environ['A'], *sys.argv[1:])")
    args = arguments(workspace, extra_envs=[f"A={value}"])
    _, servers = dgl.submit_jobs(args, 'python3 t.py "it\'s"', dry_run=True)
    assert subprocess.check_output(["bash", "-c", servers[0]], text=True) == f"{value} it's\n"
