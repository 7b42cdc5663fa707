"""Lines and scripts that already start a launcher, run as one job."""

import json
import sys

import pytest
from support import require_mpirun, wait_until
from support.launching import REPORT, engine, reports

from launchlib import EnvSpec, HostSet, Launcher

SUM = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
sys.stdout.write(f"{dist.get_rank()} {int(total)} {sys.argv[1:]}\\n")
dist.destroy_process_group()
"""
# In the shape of Megatron-LM's: written for one host, with its place in variables of its own.
TRAIN_SH = """
set -eux
export PYTHONPATH=$PWD
MASTER_ADDR=localhost; NODE_RANK=0; WORLD_SIZE=$((8 * 1))
ARGS=(--nproc_per_node 8 --nnodes 1 --node_rank $NODE_RANK --master_addr $MASTER_ADDR --master_port 6000)
python -m torch.distributed.launch "${ARGS[@]}" sum.py "$@"
"""


@pytest.fixture(scope="module")
def cluster():
    with Launcher("localhost:2", backend=None, echo=False, warm=["torch.distributed.run"]).connect() as made:
        yield made


@pytest.fixture
def warm(cluster, project):
    """torchrun and its ranks, which share one import of torch with the other tests."""
    return cluster.replace(env=EnvSpec(cwd=project))


@pytest.fixture
def project(tmp_path):
    for name, text in {"fit.py": REPORT, "sum.py": SUM, "train.sh": TRAIN_SH}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def on_hosts(network, project, slots=None, via="direct", **variables):
    hosts = HostSet.parse(network.hostset(1, 2)).with_slots(slots)
    env = EnvSpec(variables, sync=project)
    return Launcher(hosts, ssh=network.ssh, env=env, via=engine(via), backend=None, echo=False)


def local(project, slots=2, via="direct", **variables):
    env = EnvSpec(variables, cwd=project)
    return Launcher(f"localhost:{slots}", env=env, via=via, backend=None, echo=False)


@pytest.mark.parametrize(
    ("line", "arguments", "variables"),
    [
        ("torchrun --nnodes=2 --nproc_per_node=2 --master_addr=$ADDR fit.py --lr 1", ["--lr", "1"], {}),
        ("python -m torch.distributed.launch --nproc_per_node=2 fit.py x", ["--local-rank=1", "x"], {}),
        ("PYTHON=python3; nice $PYTHON -m torch.distributed.run --nproc 2 fit.py", [], {}),
        (
            "python -c pass && deepspeed --include node0:4,5@node1:4,5 fit.py",
            ["--local_rank=1"],
            {"CROSS_RANK": "1", "CROSS_SIZE": "2", "LOCAL_SIZE": "2", "CUDA_VISIBLE_DEVICES": "4,5"},
        ),
        (
            "srun -N 2 -n 4 python fit.py",
            [],
            {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_NODEID": "1", "SLURM_NTASKS": "4"},
        ),
    ],
)
def test_a_line_runs_as_one_world(network, project, line, arguments, variables):
    result = on_hosts(network, project).run(line)
    last = reports(result)[3]
    wanted = {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": network.hosts[0].address, **variables}
    assert (last["argv"], {name: last["env"][name] for name in wanted}) == (arguments, wanted)
    assert any("takes the place of" in notice for notice in result.notices)


@pytest.mark.parametrize("how", ["in the line", "in via"])
def test_mpiruns_x_delivers_the_callers_value(network, project, monkeypatch, how):
    monkeypatch.setenv("NCCL_DEBUG", "the caller's")
    launcher = on_hosts(network, project, slots=1)
    if how == "in via":
        result = launcher.replace(via=engine("openmpi4", "-x", "NCCL_DEBUG")).run("python fit.py")
    else:
        result = launcher.run(f"{require_mpirun('openmpi4')} -np 2 -x NCCL_DEBUG python fit.py")
    for rank, report in enumerate(reports(result)):
        assert (report["env"]["OMPI_COMM_WORLD_RANK"], report["env"]["NCCL_DEBUG"]) == (
            str(rank),
            "the caller's",
        )


def test_a_conflict_is_a_warning(project):
    with pytest.warns(RuntimeWarning, match="has --nproc_per_node=8, but the hosts decide"):
        assert len(reports(local(project).run("torchrun --nproc_per_node=8 fit.py"))) == 2


def test_the_ranks_share_the_file_that_the_launcher_wrote_to(project):
    (project / "fit.py").write_text("import os, sys; os.write(1, f'{sys.argv[1]} '.encode())")
    local(project).run("python -m torch.distributed.launch fit.py > log 2>&1")
    assert sorted((project / "log").read_text().split()) == ["--local-rank=0", "--local-rank=1"]


def test_each_option_and_argument_is_read_as_torchrun_reads_it():
    from torch.distributed.run import get_args_parser

    parser, launcher = get_args_parser(), Launcher("a:2")
    for action in parser._actions:
        for flag in set(action.option_strings) - {"-h", "--help"}:
            value = [] if action.nargs == 0 else [str(next(iter(action.choices or [1])))]
            words = [flag, *value, "t.py", "--", "-x", "--", "--tee"]
            real, program = parser.parse_args(words), launcher.plan(["torchrun", *words]).processes[0].program
            assert [*program[program.index(real.training_script) + 1 :]] == real.training_script_args


def test_a_script_that_ends_in_a_launcher_is_one_world(network, project):
    with pytest.warns(RuntimeWarning, match="asked for 16 rank.*the job has 2"):
        result = on_hosts(network, project, slots=1).run("bash train.sh --lr 1")
    assert [result.stdout(rank) for rank in (0, 1)] == [
        f"{rank} 2 ['--local-rank=0', '--lr', '1']\n" for rank in (0, 1)
    ]
    assert sum("each rank started torchrun" in notice for notice in result.notices) == 1


def test_a_tool_may_start_torchrun_as_a_child_and_then_in_its_own_process(warm, project):
    """As LLaMA-Factory's and torchtune's do. The second world must not meet in the first one's store."""
    (project / "last.py").write_text(f"{SUM}print(os.environ['MASTER_PORT'])")
    (project / "tool.py").write_text(
        "import subprocess, torch.distributed.run as run\n"
        "subprocess.run('torchrun --nproc_per_node 2 --master_port 1234 fit.py'.split())\n"
        "run.run(run.parse_args(['--standalone', '--nproc_per_node=2', 'last.py']))"
    )
    result = warm.run("python tool.py")
    first, total, port = result.stdout(1).splitlines()
    env = json.loads(first)["env"]
    assert (env["RANK"], total) == ("1", "1 2 []")
    assert result.plan.processes[0].env["MASTER_PORT"] == env["MASTER_PORT"] != port
    assert any("the job is one world" in notice for notice in result.notices)


def test_workers_that_a_rank_spawns_are_a_warning(warm):
    code = "import torch.multiprocessing as mp; mp.start_processes(id, nprocs=2, start_method='fork')"
    with pytest.warns(RuntimeWarning, match="spawns workers of its own"):
        warm.run(["python", "-c", code])


def test_one_torchrun_on_each_host_keeps_its_workers(network, project):
    (project / "node.sh").write_text(
        "python -m torch.distributed.run --nnodes 2 --node_rank 0 --nproc_per_node 2 fit.py"
    )
    (project / "fit.py").write_text(
        "import os; os.write(1, '{RANK}/{WORLD_SIZE} '.format(**os.environ).encode())"
    )
    result = on_hosts(network, project, slots=1).run("bash node.sh")
    assert sorted(result.stdout(1).split()) == ["2/4", "3/4"]


def test_a_script_that_moves_a_rank_is_a_warning(warm):
    code = f"import os; os.environ['WORLD_SIZE'] = '8'{SUM}"
    with pytest.warns(RuntimeWarning, match="changed WORLD_SIZE"), warm.start(["python", "-c", code]) as job:
        next(event for event in job.events() if getattr(event, "warning", False))
        job.stop()


def test_a_launcher_beside_the_training_command_is_a_warning(project):
    (project / "torchrun").write_text("import time; time.sleep(600)")
    (project / "run.sh").write_text("python ./torchrun")
    with (
        pytest.warns(RuntimeWarning, match="text around the training command has started torchrun"),
        local(project).start("python fit.py && bash run.sh") as job,
    ):
        next(event for event in job.events() if getattr(event, "warning", False))
        job.stop()


@pytest.mark.parametrize("call", ["eval $CMD", 'eval "${CMD}" 2>/dev/null'])
def test_a_launch_in_a_variable_is_the_training_command(project, call):
    (project / "torchrun").write_text('#!/bin/sh\necho "$RANK $@"')
    (project / "torchrun").chmod(0o755)
    text = f"RUN='A=1 ./torchrun'; CMD=$RUN' x $LR'; LR=3; python fit.py >> once; {call}"
    assert local(project).run(text).stdout(1) == "1 x 3\n"
    assert len((project / "once").read_text().splitlines()) == 1


def test_around_a_launcher_the_rank_is_the_hosts(network, project):
    text = 'set -u -- a "b c"; export N=$SLURM_PROCID; echo $RANK; deepspeed --num_gpus 2 fit.py "$@" $N'
    result = on_hosts(network, project).run(text)
    last = reports(result)[3]
    assert (last["argv"], last["env"]["RANK"]) == (["--local_rank=1", "a", "b c", "1"], "3")
    assert result.stdout("node1") == "1\n"


@pytest.mark.parametrize("wrapper", ["env -i", "env MASTER_ADDR=elsewhere RANK=0"])
def test_a_wrapper_cannot_take_a_ranks_place_away(project, wrapper):
    env = reports(local(project).run(f"{wrapper} {sys.executable} -m torch.distributed.run fit.py"))[1]["env"]
    assert (env["RANK"], env["MASTER_ADDR"], env["GLOO_SOCKET_IFNAME"]) == ("1", "127.0.0.1", "lo")


def test_a_job_can_ask_for_separate_worlds(project):
    separate = local(project, LAUNCHLIB_SEPARATE_WORLDS=1).replace(warm=["torch.distributed.launcher"])
    result = separate.run("python -m torch.distributed.run --standalone fit.py")
    assert [report["env"]["WORLD_SIZE"] for report in reports(result)] == ["1", "1"]
    assert not any("separate" in notice for notice in result.notices)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{mpirun} --allow-run-as-root -n 1 sleep 600", "started mpirun, so each may run a separate world"),
        ("for n in 0 1; do RANK=$n LOCAL_RANK=$n sleep 600 & done; wait", "another RANK"),
        ("PYTHONPATH=. python3 torchrun", r"started torchrun.*PYTHONPATH=FOLDER:\$PYTHONPATH"),
    ],
)
def test_a_launcher_that_the_hook_cannot_see_is_a_warning(project, line, message):
    (project / "torchrun").write_text("import time; time.sleep(600)")
    (project / "run.sh").write_text(line.format(mpirun=require_mpirun("openmpi4")))
    with pytest.warns(RuntimeWarning, match=message), local(project).start("bash run.sh") as job:
        next(event for event in job.events() if getattr(event, "warning", False))
        job.stop()


@pytest.mark.parametrize(
    ("script", "where"),
    [
        ("set -eux; export PYTHONPATH=$PWD\npython hang.py", "hang.py:3"),
        ("PYTHONPATH=$PWD python hang.py", "without launchlib's hook: write PYTHONPATH=FOLDER:$PYTHONPATH"),
    ],
)
def test_a_script_that_sets_pythonpath_has_stacks_or_a_reason(project, script, where):
    (project / "hang.py").write_text("import time\nopen('ready', 'w')\ntime.sleep(600)")
    (project / "run.sh").write_text(script)
    with local(project, slots=1).start("bash run.sh") as job:
        wait_until(lambda: (project / "ready").exists() and where in str(job.stacks()))
        job.stop()


def test_a_script_keeps_its_own_bash_env_and_python_sees_none_of_ours(project):
    (project / "site.sh").write_text("export SEEN=yes")
    (project / "run.sh").write_text(
        f"false | true; export PYTHONPATH=${{PIPESTATUS[0]}}$?\n{sys.executable} fit.py"
    )
    env = reports(local(project, slots=1, BASH_ENV=project / "site.sh").run("bash run.sh"))[0]["env"]
    assert (env["SEEN"], env["BASH_ENV"], env["PYTHONPATH"]) == ("yes", f"{project}/site.sh", "10")
    assert not {"LAUNCHLIB_BASH_ENV", "LAUNCHLIB_HOOK"} & set(env)
