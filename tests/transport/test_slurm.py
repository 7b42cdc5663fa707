"""Real Slurm on a login node and two nodes. The nodes get launchlib or a common folder only on request."""

import json
import re
import shlex

import pytest
from support import alive, require, require_mpirun, wait_until
from support.launching import REPORT
from support.slurm import SlurmCluster, missing_programs

LAUNCHLIB = ["launchlib", "run"]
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
note = pathlib.Path.home() / os.environ["RANK"]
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
    with (
        make_network(3, names=["login", "n1", "n2"], resolvable=True) as network,
        SlurmCluster(network) as slurm,
    ):
        yield slurm
        for host in network.hosts:
            assert "Accepted" not in host.sshd_log.read_text(), "something logged in over SSH"


@pytest.fixture
def slurm(cluster):
    cluster.login.install_launchlib()
    yield cluster
    cluster.drain()
    for host in cluster.network.hosts:
        host.reset()


@pytest.fixture
def installed(slurm):
    """For a program that Slurm starts on the nodes."""
    for node in slurm.nodes:
        node.install_launchlib()


def submit(slurm, options, text):
    script = slurm.login.write("job.sh", f"#!/bin/sh\n{text}\n")
    return slurm.run("sbatch", "--parsable", "-oout", *options, script).stdout.strip()


def batch_output(slurm):
    return "".join(path.read_text() for node in slurm.nodes for path in node.disk(node.home).glob("out"))


def batch(slurm, options, text):
    submit(slurm, options, text)
    wait_until(lambda: not slurm.jobs(), 150, "the batch job")
    return batch_output(slurm)


def hold(slurm, *options):
    """The id of an allocation that runs nothing."""
    return re.search(r"allocation (\d+)", slurm.run("salloc", "--no-shell", "-N2", *options).stdout)[1]


def environments(output):
    reports = [json.loads(line[line.index("{") :])["env"] for line in output.splitlines() if '{"env"' in line]
    return sorted(reports, key=lambda env: int(env["RANK"]))


def test_one_script_forms_one_group_from_a_batch_job_and_once_per_node(slurm, installed):
    script = shlex.join(["python", "-c", ALL_REDUCE])
    output = batch(slurm, ["-N2", "--gres=gpu:1"], f"{script} && srun {script}")
    seen = sorted(line for line in output.splitlines() if line.startswith("[("))
    assert seen == ["[(0, 2.0), (1, 2.0)]", "[(0, 2.0)]", "[(1, 2.0)]"], output


@pytest.mark.parametrize(
    ("options", "devices"),
    [
        ("--gpus-per-node=1", ["0", "0"]),
        ("--ntasks-per-node=1", ["", ""]),
        ("--gpus=3 --ntasks-per-node=1", ["0,1", "0,1", "0"]),
        ("--ntasks-per-node=2 --gpus-per-task=1 --cpus-per-task=1", ["0,1"] * 4),
        ("--ntasks=4 --ntasks-per-gpu=1", ["0,1"] * 4),
    ],
)
def test_ranks_follow_the_gpus_allotted(slurm, installed, options, devices):
    # From 23.11 on, Slurm has no SLURM_GPUS_PER_TASK.
    newer = ["env", "-uSLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK=gres/gpu=1"] if "task=" in options else []
    output = batch(
        slurm, ["-N2", "-Jmine", *options.split()], shlex.join([*newer, *PLAIN, "python", "-c", REPORT])
    )
    seen = environments(output)
    assert sorted(env["CUDA_VISIBLE_DEVICES"] for env in seen) == sorted(devices), output
    assert [env["SLURMD_NODENAME"] for env in (seen[0], seen[-1])] == ["n1", "n2"]
    assert not any("SLURM_PROCID" in env or "SLURM_NTASKS" in env for env in seen)
    for env in seen:
        job = [env[f"SLURM_{name}"] for name in ("JOB_NAME", "NNODES", "JOB_NUM_NODES", "JOB_NODELIST")]
        assert job == ["mine", "2", "2", "n[1-2]"]
        assert env.get("SLURM_JOB_GPUS", "") == env["CUDA_VISIBLE_DEVICES"]


def test_a_heterogeneous_job_runs_on_all_its_components(slurm, installed):
    report = shlex.join([*PLAIN, "python", "-c", REPORT])
    where = shlex.join([*PLAIN, "--slots", "1", "sh", "-c", "echo $SLURMD_NODENAME of $WORLD_SIZE"])
    components = ["-wn2", "--gpus=2", "-n1", ":", "-wn1", "-n1"]
    output = batch(slurm, components, f"{report} && srun --het-group=0,1 {where}")
    names = ("SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_NUM_NODES", "SLURM_JOB_NODELIST")
    seen = [[env[name] for name in names] for env in environments(output)]
    assert seen == [["n2", "0,1", "2", "n[2,1]"]] * 2 + [["n1", "", "2", "n[2,1]"]], output
    assert sorted(re.findall(r"n\d of \d", output)) == ["n1 of 2", "n2 of 2"], output


def test_a_job_id_alone_does_not_train_on_the_login_node(slurm):
    job = hold(slurm, "--gres=gpu:1")
    where = [*PLAIN, "sh", "-c", "echo $SLURM_JOB_ID on $SLURMD_NODENAME of $SLURM_JOB_NUM_NODES"]
    refused = slurm.run(*where, env={"SLURM_JOB_ID": job}, check=False)
    assert refused.returncode == 2
    remedy = re.search("export [^;]*", refused.stdout)[0]
    output = slurm.run("sh", "-c", f"{remedy}; {shlex.join(where)}", env={"SLURM_JOB_ID": job}).stdout
    assert sorted(re.findall(r"\d+ on n\d of 2", output)) == [f"{job} on n1 of 2", f"{job} on n2 of 2"]


def test_hosts_keep_the_job_that_they_were_read_from(slurm):
    jobs = [hold(slurm, "--gres=gpu:1", f"-J{name}") for name in ("first", "second")]
    source = f"""
from launchlib import *
for job in {jobs}:
    hosts = HostSet.detect({{"SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": "n[1-2]"}})
    text = "echo $SLURM_JOB_ID $SLURM_JOB_NAME has $CUDA_VISIBLE_DEVICES"
    Launcher(hosts, via="direct", backend=None).run(["sh", "-c", text])
"""
    seen = re.findall(r"\d+ \w+ has \d", slurm.run("python", "-c", source).stdout)
    assert seen == [f"{jobs[0]} first has 0"] * 2 + [f"{jobs[1]} second has 1"] * 2
    assert sorted(slurm.jobs()) == sorted(jobs)


def test_srun_options_reach_each_step(slurm):
    for node in slurm.nodes:
        prolog = node.write("prolog", f"#!/bin/sh\necho export SEEN=by-{node.name}\n", 0o755)
    argv = [*PLAIN, "--ssh-timeout=0.001"]  # A prolog may take far longer than a login.
    argv += [f"--srun-options=--task-prolog {prolog}", "printenv", "SEEN"]
    output = slurm.run("salloc", "-N2", *argv).stdout
    assert sorted(re.findall(r"by-n\d", output)) == ["by-n1", "by-n2"], output
    ended = slurm.run("salloc", "-N2", *PLAIN, "--srun-options=--no-such", "true", check=False)
    assert ended.returncode == 125 and "unrecognized option '--no-such'" in ended.stdout, ended.stdout


def test_no_running_job_means_no_steps_and_no_new_jobs(slurm):
    hold(slurm, "--exclusive")
    pending = submit(slurm, ["-N2"], "true")
    for job, message in [
        ("", "SLURM_JOB_ID is not set"),
        (pending, "is pending"),
        ("9999", "Invalid job id"),
    ]:
        env = {"SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": "n[1-2]"}
        ended = slurm.run(*PLAIN, "true", env=env, check=False)
        assert ended.returncode == 125 and message in ended.stdout, ended.stdout
    assert len(slurm.jobs()) == 2


@pytest.mark.parametrize("start", ["salloc", "srun"])
def test_a_job_that_would_die_with_the_command_is_not_detached(slurm, installed, start):
    ended = slurm.run(start, "-N2", *PLAIN, "--detach", "sleep", "600", check=False)
    assert ended.returncode == 2 and "submit the command with sbatch" in ended.stdout, ended.stdout


def test_a_script_that_waits_may_detach_and_is_warned(slurm):
    start = shlex.join([*PLAIN, "--detach", "echo", "done"])
    text = f"id=$({start}) && {shlex.join(LAUNCHLIB[:-1])} logs -f $id"
    output = slurm.run("salloc", "-N2", "sh", "-c", text).stdout
    assert "still ends with its Slurm allocation" in output and "] done" in output, output


def test_another_jobs_gpu_is_left_alone(slurm):
    options = ["--gres=gpu:1", "--ntasks-per-node=1"]
    hold(slurm, *options)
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
    diverting = {"SLURM_LABELIO": "1", "SLURM_SRUN_MULTI": "1"}
    diverting |= dict.fromkeys(["SLURM_STDOUTMODE", "SRUN_OUTPUT", "SRUN_INPUT"], "/dev/null")
    output = slurm.run("salloc", *options, "python", "-c", source, env=diverting).stdout
    assert str([(name, 2, "2", True) for name in ("n1", "n2")]) in output


@pytest.mark.parametrize("start", [["salloc"], ["srun"]])
def test_mpirun_stays_inside_the_allocation(slurm, installed, start):
    flags = ["--mpirun", require_mpirun("openmpi4"), "--backend", "none"]
    code = "from mpi4py.MPI import COMM_WORLD as world; print('sum', world.allreduce(1))"
    output = slurm.run(*start, "-N2", "--gres=gpu:1", *LAUNCHLIB, *flags, "python", "-c", code).stdout
    assert output.count("sum 2\n") == 2, output


def test_what_an_interactive_shell_starts_is_not_taken_for_that_shell(slurm, installed):
    launch = shlex.join([*PLAIN, "--slots", "1", "sh", "-c", "echo $WHERE $RANK on $SLURMD_NODENAME"])
    slurm.nodes[0].write("job.sh", f"#!/bin/sh\nWHERE=batch {launch}\n")
    shell = (
        f"[ $SLURM_PROCID = 0 ] || exit 0\nWHERE=shell {launch}\nWHERE=step srun --overlap {launch} || exit\n"
        "sbatch -N2 -oout job.sh\n"
    )
    start = shlex.join(["srun", "-N2", "--pty", "sh", "-c", shell])
    output = slurm.run("script", "--quiet", "--return", "--command", start, "/dev/null").stdout
    wait_until(lambda: not slurm.jobs(), 150, "the batch job")
    seen = re.findall(r"\w+ \d on n\d", output + batch_output(slurm))
    assert sorted(seen) == [f"{how} {n} on n{n + 1}" for how in ("batch", "shell", "step") for n in (0, 1)]


def test_a_shell_on_one_node_drives_the_whole_allocation(slurm, installed):
    launch = [*PLAIN, "sh", "-c", "echo $SLURMD_NODENAME of $SLURM_JOB_NUM_NODES with $CUDA_VISIBLE_DEVICES"]
    job = hold(slurm, "--gres=gpu:1")
    start = shlex.join(["srun", f"--jobid={job}", "-N1", "-n1", "-wn2", "--pty", *launch])
    output = slurm.run("script", "--quiet", "--return", "--command", start, "/dev/null").stdout
    assert sorted(re.findall(r"n\d of \d with \d", output)) == ["n1 of 2 with 0", "n2 of 2 with 0"], output


def test_what_a_rank_launches_stays_on_its_node(slurm, installed):
    inner = [*PLAIN, "sh", "-c", "echo $WORLD_SIZE on $(hostname)"]
    output = slurm.run("salloc", "-N2", *PLAIN, *inner).stdout
    assert sorted(re.findall(r"\d on n\d", output)) == ["1 on n1", "1 on n2"], output


def test_several_tasks_on_a_node_start_nothing(slurm, installed):
    ended = slurm.run("srun", "-N2", "--ntasks-per-node=2", *PLAIN, "touch", "ran", check=False)
    assert ended.returncode == 2 and "--ntasks-per-node=1" in ended.stdout
    assert not any(node.disk(node.home / "ran").exists() for node in slurm.nodes)


def test_once_per_node_a_failure_ends_every_task(slurm, installed):
    text = "[ $RANK = 0 ] || exit 5; exec sleep 600"
    ended = slurm.run("srun", "-N2", "--gres=gpu:1", *PLAIN, "sh", "-c", text, check=False)
    assert ended.returncode == 5 and ended.stdout.count("rank 1 on n2 exited with code 5") == 2, ended.stdout


def test_a_node_outside_the_allocation_is_named(slurm):
    source = "from launchlib import *; Launcher(HostSet.detect() + 'n2', via='direct').run('hostname')"
    ended = slurm.run("salloc", "-N1", "-wn1", "python", "-c", source, check=False)
    assert "HostError: n2: " in ended.stdout and "srun: error" in ended.stdout, ended.stdout


@pytest.mark.parametrize("how", ["library", "torchrun", "once per node"])
def test_scancel_gives_the_ranks_their_grace_and_leaves_nothing(slurm, installed, how):
    def notes(kind):
        return [(node, path) for node in slurm.nodes for path in node.disk(node.home).glob(f"*.{kind}")]

    rank = ["python", "-c", CHECKPOINT]
    library = (
        f"from launchlib import *; Launcher(via='direct', backend=None, policy=Policy(grace=3)).run({rank})"
    )
    argv = {
        "library": ["python", "-c", library],
        "torchrun": [*LAUNCHLIB, "--backend", "none", "--grace", "3", *rank],
        "once per node": ["srun", *PLAIN, "--grace", "3", *rank],
    }
    job = submit(slurm, ["-N2", "--gres=gpu:2"], f"exec {shlex.join(argv[how])}")
    wait_until(lambda: len(notes("pids")) == 4 or not slurm.jobs(), 150, "the ranks")
    pids = [node.outer_pid(int(pid)) for node, path in notes("pids") for pid in path.read_text().split()]
    assert sum(map(alive, pids)) == 8, batch_output(slurm)
    for target in ([], ["--batch"]) if how == "torchrun" else ():  # The steps, then the script alone.
        slurm.run("scancel", *target, "--signal=USR1", job)
        wait_until(lambda: len(notes("warned")) == 4)
        for _, path in notes("warned"):
            path.unlink()
    slurm.run("scancel", job)
    wait_until(lambda: not slurm.jobs(), 45, "the job to end, well before Slurm's own SIGKILL")
    assert len(notes("saved")) == 4, batch_output(slurm)
    wait_until(lambda: not any(map(alive, pids)))
    wait_until(lambda: not any(node.disk.litter() for node in slurm.nodes), what="temporary folders to go")


@pytest.mark.parametrize("target", [[], ["--batch"]], ids=["to the ranks", "to the script"])
def test_slurms_warning_asks_code_that_listens_to_stop(slurm, installed, target):
    source = (
        "import itertools, time; from launchlib import should_stop\n"
        "for step in itertools.takewhile(lambda _: not should_stop(), itertools.count()):\n"
        "    time.sleep(0.01); step or print('listening')\n"
        "print('saved at', step)"
    )
    job = submit(slurm, ["-N2", "--gres=gpu:2"], f"exec {shlex.join([*PLAIN, 'python', '-c', source])}")
    wait_until(lambda: batch_output(slurm).count("listening") == 4, 150, "the ranks")
    slurm.run("scancel", *target, "--signal=USR1", job)
    wait_until(lambda: not slurm.jobs(), 60, "the job to end")
    steps = re.findall(r"saved at (\d+)", batch_output(slurm))
    assert (len(steps), len(set(steps))) == (4, 1), batch_output(slurm)
