"""A real slurmctld, and a slurmd on each of two test hosts. The GPUs are a script and two device files."""

import json
import os
import re
import shlex
import sys

import pytest
from support import alive, require, require_mpirun, wait_until
from support.launching import REPORT
from support.slurm import Slurm, missing_programs

from launchlib.transport.srun import gpus_by_node

LAUNCHLIB = [sys.executable, "-m", "launchlib", "run"]
PLAIN = [*LAUNCHLIB, "--via", "direct", "--backend", "none"]
ALL_REDUCE = """
from launchlib import Launcher
def total():
    import torch, torch.distributed as dist
    dist.all_reduce(x := torch.ones(1))
    return dist.get_rank(), x.item()
print(Launcher(backend="gloo").call(total))
"""
CHECKPOINT = """
import os, pathlib, signal, subprocess, sys, time
note = pathlib.Path(sys.argv[1], os.environ["RANK"])
def save(number, frame):
    signal.signal(number, signal.SIG_IGN)
    time.sleep(0.5)
    note.with_suffix(".saved").touch()
    if os.environ["RANK"] != "1":  # That one has to be killed.
        sys.exit()
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, lambda *_: note.with_suffix(".warned").touch())
child = subprocess.Popen(["sh", "-c", "trap '' TERM USR1; exec sleep 600"], start_new_session=True)
note.with_suffix(".new").write_text(f"{os.getpid()} {child.pid}")
note.with_suffix(".new").rename(note.with_suffix(".pids"))
while True:
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def cluster(make_network):
    require(not missing_programs(), f"needs Slurm and munge: {missing_programs()} are missing")
    with make_network(2, names=["n1", "n2"], resolvable=True) as network, Slurm(network) as slurm:
        yield slurm
        for host in network.hosts:
            assert "Accepted" not in host.sshd_log.read_text(), "something logged in over SSH"


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.drain()


def submit(slurm, folder, options, argv):
    script = folder / "job.sh"
    script.write_text(f"#!/bin/sh\nexec {shlex.join(map(str, argv))}\n")
    return slurm.run("sbatch", "--parsable", "-N2", f"-o{folder}/out", *options, script).stdout.strip()


def batch(slurm, folder, options, argv):
    submit(slurm, folder, options, argv)
    wait_until(lambda: not slurm.jobs(), 150, "the batch job")
    return (folder / "out").read_text()


def environments(output):
    reports = [json.loads(line[line.index("{") :])["env"] for line in output.splitlines() if '{"env"' in line]
    return sorted(reports, key=lambda env: int(env["RANK"]))


def test_one_script_forms_one_group_from_a_batch_job_and_once_per_node(slurm, tmp_path):
    (tmp_path / "launch.py").write_text(ALL_REDUCE)
    script = f"{sys.executable} {tmp_path}/launch.py"
    output = batch(slurm, tmp_path, ["--gres=gpu:1"], ["sh", "-c", f"{script} && srun {script}"])
    seen = sorted(line for line in output.splitlines() if line.startswith("[("))
    assert seen == ["[(0, 2.0), (1, 2.0)]", "[(0, 2.0)]", "[(1, 2.0)]"], output


@pytest.mark.parametrize(
    ("options", "devices"),
    [
        ("--gpus-per-node=1", ["0", "0"]),
        ("--ntasks-per-node=1", ["", ""]),
        ("--gpus=3 --ntasks-per-node=1", ["0,1", "0,1", "0"]),
        ("--ntasks-per-node=2 --gpus-per-task=1 --cpus-per-task=1", ["0,1"] * 4),
    ],
)
def test_ranks_follow_the_gpus_allotted(slurm, tmp_path, options, devices):
    output = batch(slurm, tmp_path, options.split(), [*PLAIN, "python", "-c", REPORT])
    seen = environments(output)
    assert sorted(env["CUDA_VISIBLE_DEVICES"] for env in seen) == sorted(devices), output
    assert [env["SLURMD_NODENAME"] for env in (seen[0], seen[-1])] == ["n1", "n2"]
    assert not any("SLURM_PROCID" in env or "SLURM_NTASKS" in env for env in seen)


def test_another_jobs_gpu_is_left_alone(slurm, tmp_path):
    options = ["--gres=gpu:1", "--ntasks-per-node=1"]
    submit(slurm, tmp_path, options, ["sleep", "600"])
    wait_until((tmp_path / "out").exists)
    output = slurm.run("salloc", "-N2", *options, *PLAIN, "python", "-c", REPORT).stdout
    assert [env["CUDA_VISIBLE_DEVICES"] for env in environments(output)] == ["1", "1"], output


def test_functions_get_their_bytes_and_the_whole_allocation_through_srun(slurm):
    source = """
import os, socket
from launchlib import Launcher
def visit(data):
    return socket.gethostname(), len(os.sched_getaffinity(0)), os.environ["SLURM_CPUS_PER_TASK"], data
data = bytes(range(256)) * 8192
with Launcher(via="direct", backend=None).connect() as cluster:
    print([(*facts, back == data) for *facts, back in cluster.call(visit, data)])
"""
    options = ["-N2", "--gres=gpu:1", "--cpus-per-task=2"]
    output = slurm.run("salloc", *options, sys.executable, "-c", source, env={"SLURM_LABELIO": "1"}).stdout
    assert str([(name, 2, "2", True) for name in ("n1", "n2")]) in output


@pytest.mark.parametrize("start", [["salloc"], ["srun"]])
def test_mpirun_stays_inside_the_allocation(slurm, start):
    flags = ["--mpirun", require_mpirun("openmpi4"), "--backend", "none"]
    code = "from mpi4py.MPI import COMM_WORLD as world; print('sum', world.allreduce(1))"
    output = slurm.run(*start, "-N2", "--gres=gpu:1", *LAUNCHLIB, *flags, "python", "-c", code).stdout
    assert output.count("sum 2\n") == 2, output


def test_what_an_interactive_shell_starts_is_not_taken_for_that_shell(slurm, tmp_path):
    launch = shlex.join([*PLAIN, "--slots", "1", "sh", "-c", "echo $WHERE $RANK on $SLURMD_NODENAME"])
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\nWHERE=batch {launch}\n")
    (tmp_path / "shell.sh").write_text(
        f"[ $SLURM_PROCID = 0 ] || exit 0\nWHERE=shell {launch}\nWHERE=step srun --overlap {launch} || exit\n"
        "sbatch -N2 -oout job.sh\n"
    )
    terminal = ["script", "--quiet", "--return", "--command", "srun -N2 --pty sh shell.sh", "/dev/null"]
    output = slurm.run(*terminal, cwd=tmp_path).stdout
    wait_until(lambda: not slurm.jobs(), 150, "the batch job")
    seen = re.findall(r"\w+ \d on n\d", output + (tmp_path / "out").read_text())
    assert sorted(seen) == [f"{how} {n} on n{n + 1}" for how in ("batch", "shell", "step") for n in (0, 1)]


def test_several_tasks_on_a_node_start_nothing(slurm, tmp_path):
    ended = slurm.run("srun", "-N2", "--ntasks-per-node=2", *PLAIN, "touch", tmp_path / "ran", check=False)
    assert ended.returncode == 2 and "--ntasks-per-node=1" in ended.stdout
    assert not (tmp_path / "ran").exists()


def test_once_per_node_a_failure_ends_every_task(slurm):
    text = "[ $RANK = 0 ] || exit 5; exec sleep 600"
    ended = slurm.run("srun", "-N2", "--gres=gpu:1", *PLAIN, "sh", "-c", text, check=False)
    assert ended.returncode == 5 and ended.stdout.count("rank 1 on n2 exited with code 5") == 2, ended.stdout


def test_a_node_outside_the_allocation_is_named(slurm):
    source = "from launchlib import *; Launcher(HostSet.detect() + 'n2', via='direct').run('hostname')"
    ended = slurm.run("salloc", "-N1", "-wn1", sys.executable, "-c", source, check=False)
    assert "HostError: n2: " in ended.stdout and "srun: error" in ended.stdout, ended.stdout


@pytest.mark.parametrize("how", ["library", "torchrun", "once per node"])
def test_scancel_gives_the_ranks_their_grace_and_leaves_nothing(slurm, tmp_path, how):
    rank = ["python", "-c", CHECKPOINT, str(tmp_path)]
    library = (
        f"from launchlib import *; Launcher(via='direct', backend=None, policy=Policy(grace=3)).run({rank})"
    )
    argv = {
        "library": [sys.executable, "-c", library],
        "torchrun": [*LAUNCHLIB, "--backend", "none", "--grace", "3", *rank],
        "once per node": ["srun", *PLAIN, "--grace", "3", *rank],
    }
    before = set(os.listdir(slurm.env["TMPDIR"]))
    job = submit(slurm, tmp_path, ["--gres=gpu:2"], argv[how])
    wait_until(lambda: len([*tmp_path.glob("*.pids")]) == 4, 150, f"the ranks; see {tmp_path}/out")
    pids = [int(pid) for path in tmp_path.glob("*.pids") for pid in path.read_text().split()]
    for target in ([], ["--batch"]) if how == "torchrun" else ():  # The steps, then the script alone.
        slurm.run("scancel", *target, "--signal=USR1", job)
        wait_until(lambda: len([*tmp_path.glob("*.warned")]) == 4)
        for path in tmp_path.glob("*.warned"):
            path.unlink()
    slurm.run("scancel", job)
    wait_until(lambda: not slurm.jobs(), 45, "the job to end, well before Slurm's own SIGKILL")
    assert len([*tmp_path.glob("*.saved")]) == 4, (tmp_path / "out").read_text()
    wait_until(lambda: not any(map(alive, pids)))
    wait_until(lambda: set(os.listdir(slurm.env["TMPDIR"])) <= before, what="the temporary folders to go")


def test_scontrols_other_ways_to_list_gpus():
    details = """
   JOB_GRES=gpu:a100:9
     Nodes=a[1,3] CPU_IDs=0-7,9 Mem=4096 GRES=gpu:a100:3(IDX:0-1,4),nic:2(IDX:0-1)
     Nodes=b CPU_IDs=0 Mem=0 GRES=gpu:3090:1(IDX:0),gpu:1g.5gb:2(IDX:1-2)
     Nodes=c CPU_IDs=0 Mem=0 GRES=
"""
    assert gpus_by_node(details) == {"a1": 3, "a3": 3, "b": 3, "c": 0}
