"""Launch lines in the shapes that training projects publish, and the plans that they give."""

import os
import random
import shlex
import subprocess

import pytest

from launchlib import EnvSpec, Launcher, Mpirun, Policy, Role, SpecError

FIT = "python fit.py"
# Whose shape it is, the line, the ranks on two hosts without slots, the engine, and what the last rank runs.
LINES = [
    ("PyTorch's manual", "torchrun --nnodes=2 --nproc_per_node=8 --master_addr=$ADDR fit.py --lr 1",
     16, "torchrun", f"{FIT} --lr 1"),
    ("nanoGPT", "torchrun --standalone --nproc_per_node=4 fit.py config/small.py",
     8, "torchrun", f"{FIT} config/small.py"),
    ("nanochat", "OMP_NUM_THREADS=1 torchrun --standalone --nproc_per_node=8 -m chat.train -- --depth=20",
     16, "torchrun", "python -m chat.train --depth=20"),
    ("OpenCLIP", "cd . && torchrun --nproc_per_node 4 -m clip.main --data '{0..9}.tar'",
     8, "torchrun", "python -m clip.main --data '{0..9}.tar'"),
    ("Alpaca-LoRA", "WORLD_SIZE=2 CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node=2 "
     "--master_port=1234 fit.py", 4, "torchrun", FIT),
    ("torchtitan", 'NGPU=${NGPU:-"2"}\nALLOC="a:True" \\\ntorchrun --nproc_per_node=${NGPU} '
     '--rdzv_backend c10d \\\n--rdzv_endpoint="localhost:0" '
     '--local-ranks-filter ${LOG} --role rank --tee 3 -m titan.train "$@"',
     4, "torchrun", "python -m titan.train"),
    ("DeiT", "python -m torch.distributed.launch --nproc_per_node=4 --use_env fit.py --model tiny",
     8, "torchrun", f"{FIT} --model tiny"),
    ("Swin", "python -m torch.distributed.launch --nproc_per_node 2 --master_port 12345 fit.py --cfg a.yaml",
     4, "torchrun", f"{FIT} --local-rank=1 --cfg a.yaml"),
    ("MMDetection", 'GPUS=2; PYTHONPATH="$(dirname x/y)":$PYTHONPATH python -m torch.distributed.launch '
     '--node_rank=$NODE_RANK --nproc_per_node=$GPUS $(dirname "x/y")/fit.py --launcher pytorch ${@:3}',
     4, "direct", "python x/fit.py --local-rank=1 --launcher pytorch"),
    ("BasicSR", "PYTHON=python; $PYTHON -u -m torch.distributed.run --nproc-per-node=3 fit.py -opt a.yml",
     6, "direct", "python -u fit.py -opt a.yml"),
    ("Megatron-LM", 'N=8; WORLD_SIZE=$(($N * 2)); D=(--nproc_per_node $N); torchrun ${D[@]} fit.py',
     2, "direct", "torchrun --nproc_per_node 8 fit.py"),
    ("timm", 'NUM=2; torchrun --nproc_per_node=$NUM fit.py "$@" > /dev/stdout', 4, "torchrun", FIT),
    ("a uv project", "uv run --extra deepspeed torchrun --nproc 2 fit.py", 4, "direct",
     "uv run --extra deepspeed python3 fit.py"),
    ("Nsight Systems", "nsys profile -o t.%q{RANK} torchrun --nproc_per_node=2 fit.py", 4, "direct",
     "nsys profile -o t.%q{RANK} python3 fit.py"),
    ("a program", "torchrun --no-python --nproc_per_node 2 -- solver -n 1", 4, "torchrun", "solver -n 1"),
    ("Horovod's mpirun", "mpirun -np 4 -H a:2,b:2 -bind-to none -map-by slot -x NCCL_DEBUG=INFO -x PATH "
     "-mca pml ob1 -mca btl ^openib -mca plm_rsh_args '-p 12345' python fit.py", 4, "mpirun", FIT),
    ("Horovod", "horovodrun -np 8 -H a:4,b:4 python fit.py", 8, "mpirun", FIT),
    ("nccl-tests", "mpirun --allow-run-as-root -np 16 -N 8 solver -g 1", 16, "mpirun", "solver -g 1"),
    ("MPICH", "mpiexec -n 6 -ppn 3 -genv A 1 -genv B=2 -l python fit.py", 6, "mpirun", FIT),
    ("Open MPI", "time mpirun --map-by ppr:4:node --hostfile hosts python fit.py", 8, "mpirun", FIT),
    ("torchrun under mpirun", "mpirun -np 2 -npernode 1 torchrun --nproc_per_node 4 fit.py",
     8, "mpirun", FIT),
    ("LLaVA", "deepspeed fit.py --deepspeed zero3.json", 2, "torchrun",
     f"{FIT} --local_rank=0 --deepspeed zero3.json"),
    ("DeepSpeed", "deepspeed --hostfile=h --num_nodes=2 --num_gpus=8 fit.py", 16, "torchrun",
     f"{FIT} --local_rank=7"),
    ("LOMO", 'port=$(echo 1); deepspeed --master_port "$port" --include a:2,3@b:2,3 fit.py a.yaml',
     4, "torchrun", f"{FIT} --local_rank=1 a.yaml"),
    ("OpenRLHF", "deepspeed --no_local_rank --module rl.sft", 2, "torchrun", "python -m rl.sft"),
    ("TRL", "accelerate launch --config_file z.yaml --multi_gpu --num_processes=4 fit.py --num_processes 9",
     4, "direct",
     "accelerate launch --config_file z.yaml --multi_gpu --num_processes=4 fit.py --num_processes 9"),
    ("Axolotl", "accelerate launch -m axo.train a.yml", 2, "direct", "accelerate launch -m axo.train a.yml"),
    ("torchtune", "tune run --nproc_per_node 2 full_finetune --config 8B", 4, "direct",
     "tune run --nproc_per_node 2 full_finetune --config 8B"),
    ("Lightning", "srun python fit.py", 2, "torchrun", FIT),
    ("MMEngine", "srun -p gpu --job-name=j --gres=gpu:4 --ntasks=8 --ntasks-per-node=4 --cpus-per-task=5 "
     '--kill-on-bad-exit=1 python -u fit.py --launcher="slurm"', 8, "torchrun",
     "python -u fit.py --launcher=slurm"),
    ("PyTorch's Slurm tutorial", "#!/bin/bash\n#SBATCH --nodes=2\nexport RANK=$SLURM_PROCID\necho Node $ip\n"
     "srun -N2 -n2 --gpus-per-task=4 torchrun \\\n--nnodes 2 --nproc_per_node 4 --rdzv_id $RANDOM fit.py 50",
     8, "torchrun", f"Node\n{FIT} 50"),
    ("an MPI program in Slurm", "srun --mpi=pmix -n 4 solver", 4, "mpirun", "solver"),
]  # fmt: skip


def last_rank_runs(plan, folder):
    """With programs that only print their words."""
    for name in ("python", "python3", "torchrun", "accelerate", "tune", "uv", "nsys", "solver"):
        shown = "python" if name == "python3" else name
        (folder / name).write_text(f'#!/bin/sh\nprintf "%s\\0" {shown} "$@"')
        (folder / name).chmod(0o755)
    process = plan.processes[-1]
    env = {**process.env, **process.variables_of(process.ranks[-1]), "PATH": f"{folder}:{os.defpath}"}
    words = ["bash", "-c", "".join(process.shell)] if process.shell else [*process.program]
    words[0] = os.path.basename(words[0])
    return subprocess.run(words, env=env, cwd=folder, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("line", "ranks", "via", "runs"), [row[1:] for row in LINES], ids=[r[0] for r in LINES]
)
def test_real_shapes(tmp_path, line, ranks, via, runs):
    plan = Launcher("a,b", env=EnvSpec(python="python")).plan(line)
    assert (plan.world_size, plan.processes[0].via) == (ranks, via)
    assert last_rank_runs(plan, tmp_path).replace("\n", "\0").split("\0")[:-1] == shlex.split(runs)
    assert "Warning" not in str(plan)
    subprocess.run(["bash", "-n"], input=str(plan), text=True, check=True)


@pytest.mark.parametrize(
    ("hosts", "line", "slots", "conflict"),
    [
        (None, "torchrun --nproc_per_node=2 t.py", [2], None),
        (None, "mpirun -np 3 -H localhost:4 t", [3], None),
        (None, "horovodrun -H localhost:4 t", [4], None),
        (None, "torchrun --nnodes=2 --nproc_per_node=8 t.py", [8], "--nnodes=2"),
        ("a:2,b:2", "torchrun --nnodes=1:4 --nproc_per_node=gpu t.py", [2, 2], None),
        ("a:2,b:2", "torchrun --nnodes=2 --nproc_per_node=8 t.py", [2, 2], "--nproc_per_node=8"),
        ("a:2,b", "deepspeed --num_gpus 4 t.py", [2, 4], "--num_gpus 4"),
        ("a:2,b:2", "accelerate launch --num_processes 8 t.py", [2, 2], "--num_processes 8"),
        ("a,b", "mpirun -n 3 t", [2, 1], None),
        ("a", "if true; then N=4; else N=8; fi; torchrun --nproc_per_node $N t.py", [1], None),
        ("a:2", "torchrun --nnodes ${SLURM_NNODES:-4} t.py", [2], None),
        ("a:2", "accelerate launch --quiet $SCRIPT", [2], None),
        ("a,b", "srun -n1 t", [1, 1], "-n1"),
        ("a,b", "mpirun -n 2 -H x,y,z t", [1, 1], "-H x,y,z"),
        ("a:4", "srun --ntasks-per-node=1 bash node.sh", [4], None),
    ],
)
def test_the_hosts_decide_and_a_conflict_is_said(hosts, line, slots, conflict):
    plan = Launcher(hosts).plan(line)
    assert [len(process.ranks) for process in plan.processes] == slots
    warned = [note.partition(", but")[0] for note in plan.notes if note.startswith("Warning")]
    assert warned == ([f"Warning: the line has {conflict}"] if conflict else [])


def test_the_plan_shows_what_became_of_each_option():
    line = "torchrun --max-restarts 3 --numa-binding node --master_port $P --tee 3 --nproc 2 t.py"
    plan = Launcher("a").plan(shlex.split(line))
    assert plan.notes[-1].splitlines() == [
        "launchlib takes the place of torchrun",
        "  --max-restarts 3: Policy(restarts=3)",
        "  --numa-binding node: kept",
        "  --master_port $P: launchlib chooses where the ranks meet",
        "  --tee 3: each rank's output is in the job's logs",
        "  --nproc 2: kept, since the hosts have no slots",
    ]
    assert plan.processes[0].env["TORCHELASTIC_MAX_RESTARTS"] == "3"
    assert plan.processes[0].engine[-2:] == ("--numa-binding", "node")
    assert "runs with Policy(restarts=1)" in str(Launcher("a", policy=Policy(restarts=1)).plan(line))


def test_mpiruns_variables(monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "caller's")
    line = (
        "/opt/mpi/mpirun -x NCCL_DEBUG -x PATH -x 'A=b c' -x MASTER_ADDR=x -x HF_TOKEN=hunter2 "
        "--bind-to numa t"
    )
    plan = Launcher("a,b", via=Mpirun("--oversubscribe")).plan(line)
    first, last = plan.processes
    assert (last.env["NCCL_DEBUG"], last.env["A"], last.env["MASTER_ADDR"]) == ("caller's", "b c", "a")
    assert "PATH" not in last.env
    assert first.engine[0] == "/opt/mpi/mpirun"
    assert {"--oversubscribe", "numa"} < set(first.engine)
    assert last.secrets == ("HF_TOKEN",)
    assert "hunter2" not in str(plan.to_dict())


@pytest.mark.parametrize(
    ("line", "python"),
    [
        ("/env/bin/torchrun t.py", "/env/bin/python3"),
        ("/env/bin/python3.12 -m torch.distributed.run t.py", "/env/bin/python3.12"),
        ("/home/me/.local/bin/torchrun t.py", "/own/python"),
    ],
)
def test_the_launchers_interpreter_runs_the_script(line, python):
    assert Launcher("a", env=EnvSpec(python="/own/python")).plan(line).processes[0].program == (
        python,
        "t.py",
    )


def test_the_jobs_variable_beats_the_lines_default():
    assert Launcher("a", env={"N": 3}).plan("N=${N:-8}; torchrun --nproc_per_node $N t.py").world_size == 3


@pytest.mark.parametrize("option", ["-o t", "--output=t"])
def test_a_profile_that_all_ranks_would_write_is_a_warning(option):
    assert "write -o t.%q{RANK}" in str(Launcher("a:2").plan(f"nsys profile {option} torchrun t.py"))


def test_text_around_a_launcher_that_stays_runs_once_per_host():
    assert Launcher("a:2").plan("./fetch; tune run recipe").processes[0].shell == (
        "./fetch; ",
        "tune run recipe",
    )


@pytest.mark.parametrize("call", ["$CMD", '"${CMD[@]}"'])
def test_a_launch_in_a_variable_beats_a_python_command(call):
    before = "CMD=(torchrun t.py); python prepare.py; "
    assert Launcher("a:2").plan(before + call).processes[0].shell == (before, call)


def test_set_up_that_runs_once_per_rank_is_said():
    assert "all of it runs once per rank" in str(Launcher("a:2").plan("python a.py && python b.py $RANK"))


def test_each_role_keeps_its_own_line():
    plan = Launcher("a").plan(
        [Role("x", "torchrun --nproc 2 x.py"), Role("y", "mpirun -n 3 y"), Role("z", "z")]
    )
    assert [(p.via, len(p.ranks)) for p in plan.processes] == [
        ("torchrun", 2),
        ("mpirun", 3),
        ("torchrun", 1),
    ]


def test_a_job_can_ask_for_separate_worlds():
    plan = Launcher("a:2", env={"LAUNCHLIB_SEPARATE_WORLDS": 1}).plan("torchrun --standalone t.py")
    assert plan.processes[0].program == ("torchrun", "--standalone", "t.py")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("torchrun --new-flag t.py", "cannot honour its --new-flag"),
        ("torchrun --nproc_per_node", "needs a value"),
        ("torchrun --nproc_per_node=0 t.py", "1 or more"),
        ("torchrun --standalone", "nothing to run"),
        ("torchrun --numa-binding $B t.py", "write its value out"),
        ("for s in 1 2; do torchrun t.py $RANK; done", "loop"),
        ("nohup torchrun t.py > log &", "followed by &"),
        ("sudo mpirun -n 2 t", "sudo would run around each rank"),
        ("mpirun -n 1 a : -n 2 b", "its own Role"),
        ("mpirun --map-by node t", "host by host"),
        ("mpirun -wdir /x t", "-wdir; begin the command with 'cd"),
        ("mpirun -H a:2,b:2 t", r"Launcher\('a:2,b:2'\)"),
        ("srun ${SRUN_ARGS} python t.py", "SRUN_ARGS. holds options"),
        ("srun -p gpu python t.py", "inside salloc"),
        ("srun --gpus-per-task=1 python t.py", r"CUDA_VISIBLE_DEVICES=\$LOCAL_RANK"),
        ("srun --container-image=x python t.py", "--container-image"),
        ("deepspeed --hostfile h t.py", "HostSet.from_file"),
        ("deepspeed --include a:0@b:1 t.py", "--include"),
        ("deepspeed --autotuning run t.py", "--autotuning"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, message):
    with pytest.raises(SpecError, match=message):
        Launcher("localhost").plan(line)


def test_any_jumble_of_these_words_gives_a_plan_or_a_spec_error():
    dice, words = random.Random(0), [word for row in LINES for word in row[1].split()]
    starts = [
        "torchrun",
        "mpirun",
        "srun",
        "deepspeed",
        "accelerate launch",
        "python -m torch.distributed.launch",
    ]
    planned = 0
    for _ in range(500):
        line = " ".join([dice.choice(starts), *dice.choices(words, k=dice.randrange(5))])
        try:
            planned += Launcher(dice.choice(["a,b", "a:2", "localhost"])).plan(line).world_size > 0
        except SpecError:
            continue
    assert planned > 100


@pytest.mark.parametrize(("name", "true", "false"), [("LOCAL_WORLD_SIZE", 8, 4), ("WORLD_SIZE", 16, 8)])
def test_an_env_file_may_repeat_the_truth(tmp_path, name, true, false):
    (tmp_path / ".env").write_text(f"{name}={true}\n")
    assert Launcher("a:8,b:8", env=EnvSpec.from_file(tmp_path / ".env")).plan("t.py").world_size == 16
    with pytest.raises(SpecError, match=f"it is {true} for rank 0, not '{false}'"):
        Launcher("a:8,b:8", env={name: false}).plan("t.py")
