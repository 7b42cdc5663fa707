"""Jobs that are left to Slurm's queue, and why Slurm ends a job. The caller can reach only the login host."""

import functools
import json
import os
import re
import signal
import stat
import time
from pathlib import Path

import pytest
from support import faults, outages, require, slurm, slurm_lab, wait_until
from support.commandline import DIRECT, launchlib
from support.uv_projects import Index, install_uv

from launchlib import (
    EnvSpec,
    HostError,
    Job,
    JobFailed,
    JobInfo,
    JobTimeout,
    Output,
    Policy,
    SpecError,
    log_metrics,
)

pytestmark = pytest.mark.watchdog(400)

LATER = "--begin=now+2hours"
SLEEP = ["sh", "-c", "echo up; exec sleep 600"]
# It goes on for ever in its first attempt, and says where each attempt began and ended.
RESUMES = """
import os, pathlib, time
from launchlib import should_stop
saved = pathlib.Path(f"saved-{os.environ['LAUNCHLIB_JOB_ID']}-{os.environ['RANK']}")
step = int(saved.read_text()) if saved.exists() else 0
should_stop()
print("up from", step, flush=True)
while os.environ["LAUNCHLIB_ATTEMPT"] in os.environ.get("ENDLESS", "0") and not should_stop():
    step += 1
    time.sleep(0.02)
saved.write_text(str(step))
print("saved", step)
"""
TRAIN = ["python", "-c", RESUMES]


@pytest.fixture(scope="module")
def shared_lab(make_network):
    require(not slurm.missing_programs(), f"needs Slurm and munge: {slurm.missing_programs()} are missing")
    settings = [
        *("PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE"),
        *("JobAcctGatherType=jobacct_gather/linux", "JobAcctGatherParams=OverMemoryKill"),
        *("JobAcctGatherFrequency=3600", "SelectTypeParameters=CR_CPU_Memory", "DefMemPerNode=400"),
    ]
    with slurm_lab.make_lab(make_network, settings) as lab:
        yield lab


@pytest.fixture
def home(lab):
    return lab.share_home()


def submit(lab, work, nodes=1, **arguments):
    """Nothing follows the job afterwards."""
    with lab.launcher(nodes, echo=False, **arguments).start(work, detach=True) as job:
        return JobInfo.find(job.id)


def admin(lab, *words):
    return lab.run("scontrol", *words, on=lab.controller, as_root=True).stdout


def on_cluster(home, job):
    return home / ".local/state/launchlib/jobs" / job.id


def wait_for_ranks(folder, count=1, attempt=0):
    def are_up():
        return sum("up" in path.read_text() for path in folder.glob(f"attempt-{attempt}/*.stdout")) == count

    wait_until(are_up, 150, f"the ranks in {folder}")


def hurry(lab, job, restarts=1):
    """Slurm holds a requeued job back for two minutes, and refuses it within the second of its last end."""

    def is_requeued():
        shown = admin(lab, "show", "job", job.slurm_job)
        return "JobState=PENDING" in shown and f"Restarts={restarts}" in shown

    wait_until(is_requeued, 150, "the job to be requeued")
    admin(lab, "update", f"jobid={job.slurm_job}", "StartTime=now+2", "TimeLimit=60")


def outcome(job):
    with Job.attach(job.id) as attached:
        return attached.wait(200, check=False)


def slurm_job(job):
    return JobInfo.find(job.id).slurm_job


def first_node(lab, job):
    shown = admin(lab, "show", "job", job.slurm_job)
    return next(node for node in lab.nodes if f"BatchHost={node.name}" in shown)


def test_the_guides_example(lab, home, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs/guides/slurm-detached.md").read_text()
    [source] = re.findall(r"^```python\n(.*?)^```", guide, re.M | re.S)
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    source = source.replace('"me@cluster")', '"login"), ssh=ssh, via="direct", backend=None, echo=False')
    exec(source, {"__name__": "__main__", "ssh": lab.ssh})
    assert len(outcome(JobInfo.find("baseline")).metrics) == 20


def test_what_is_refused_leaves_nothing(lab, home, tmp_path):
    (tmp_path / "train.py").touch()
    with pytest.raises(HostError, match=r"(?s)Slurm refused the job.*nowhere"):
        submit(lab, SLEEP, partition="nowhere", env=EnvSpec(sync=tmp_path))
    with pytest.raises(SpecError, match="leave out job_id"):
        submit(lab, SLEEP, job_id=5)
    assert not JobInfo.all() and not lab.jobs()
    assert not [*home.glob(".local/state/launchlib/jobs/*"), *home.glob(".cache/launchlib/jobs/*")]


def test_what_sbatch_remarks_is_shown_and_a_home_that_is_not_shared_is_named(lab):
    with pytest.warns(RuntimeWarning, match="can't run 1 processes on 2 nodes"):
        job = submit(lab, SLEEP, 2, options="--ntasks=1")
    assert "share with the login host" in str(outcome(job).error())


def test_a_job_that_slurm_has_forgotten_takes_no_other_job_with_it(lab, home):
    forgotten, other = (submit(lab, SLEEP, options=[LATER]) for _ in range(2))
    receipt = forgotten.log_dir / "slurm.json"
    stored = json.loads(receipt.read_text())
    with outages.sshd_away(lab.login), pytest.raises(HostError, match=r"(?s)^login: .*left as it is"):
        Job.attach(forgotten.id)
    receipt.write_text(json.dumps(stored | {"slurm_job": other.slurm_job}))  # Slurm uses its ids again.
    with Job.attach(forgotten.id) as job:
        assert "Slurm has forgotten job" in str(job.stop().error())
    assert other.slurm_job in lab.jobs()


def test_a_time_limit_warns_requeues_and_is_named(lab, home):
    """Slurm looks at limits twice a minute, so four jobs share that wait, and few tests go before."""
    listens, sleeps = submit(lab, TRAIN, time=60), submit(lab, SLEEP, time=60, requeues=1)
    once = submit(lab, SLEEP, time=60, requeues=0)
    with lab.launcher(1, time=60, echo=False, policy=Policy(restarts=3)).start(SLEEP) as attached:
        for job in (listens, sleeps, once):
            wait_for_ranks(on_cluster(home, job))
        for job, seconds in ((listens, 100), (sleeps, 5), (once, 5), (attached, 5)):
            admin(lab, "update", f"jobid={slurm_job(job)}", f"EndTime=now+{seconds}")
        with pytest.raises(JobTimeout, match=r"^Slurm job \d+ reached its time limit") as caught:
            attached.wait(150)
    assert caught.value.result.attempts == 1
    for job in (listens, sleeps):
        hurry(lab, job)
    assert re.search(
        r"reached its time limit.*\nIt was not requeued, since Slurm\(requeues=0\)",
        str(outcome(once).error()),
    )
    result = outcome(listens)
    [step] = re.findall(r"saved (\d+)", result.stdout(attempt=0))
    assert result.ok and result.stdout(attempt=1) == f"up from {step}\nsaved {step}\n"
    assert any(re.search("time limit.*; it was requeued", notice) for notice in result.notices)
    wait_for_ranks(on_cluster(home, sleeps), attempt=1)


def test_a_function_runs_and_restarts_with_no_caller(lab, home, tmp_path, monkeypatch):
    def train(size):
        attempt = int(os.environ["LAUNCHLIB_ATTEMPT"])
        print("attempt", attempt, "reads", Path("data.txt").read_text())
        log_metrics(attempt=attempt)
        assert attempt or os.environ["RANK"] == "0"
        time.sleep(0 if attempt else 600)
        Path(f"out-{os.environ['RANK']}").write_text("kept")
        return os.environ["SLURMD_NODENAME"], len(os.environ["HF_TOKEN"]), "UNSENT" in os.environ, b"x" * size

    (project := tmp_path / "project").mkdir()
    (project / "data.txt").write_text("as submitted")
    monkeypatch.setenv("HF_TOKEN", secret := os.urandom(12).hex())
    monkeypatch.setenv("UNSENT", unsent := os.urandom(12).hex())
    env, policy = EnvSpec(sync=project, secrets=["HF_TOKEN"]), Policy(restarts=1)
    job = submit(lab, functools.partial(train, 5 << 20), 2, env=env, policy=policy, options=[LATER])
    (project / "data.txt").write_text("edited since")
    wait_until(lambda: not lab.login.disk.litter(), 60, "the caller to leave the login host")
    folder = on_cluster(home, job)
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]} == {0o600, 0o700}
    assert [path.name for path in files if secret.encode() in path.read_bytes()] == ["order"]
    assert not any(unsent.encode() in path.read_bytes() for path in files)
    assert secret not in admin(lab, "write", "batch_script", job.slurm_job, "-")
    assert re.search(rf"waiting .* \(BeginTime\) +{job.slurm_job} ", launchlib("ls").stdout)

    admin(lab, "update", f"jobid={job.slurm_job}", "StartTime=now")
    wait_until(lambda: not lab.jobs(), 200, "the job to end")
    assert not (folder / "batch").exists(), (folder / "slurm.out").read_text()
    assert re.search(rf"succeeded +0 .* n\[1-2\] +{job.slurm_job} ", launchlib("ls").stdout)
    result = outcome(job)
    assert result.values == [(node, 24, False, b"x" * (5 << 20)) for node in ("n1", "n2")]
    assert result.stdout(1, attempt=0) == "attempt 0 reads as submitted\n"
    assert [event.values for event in result.metrics if event.rank == 1] == [{"attempt": 0}, {"attempt": 1}]
    assert [path.name for path in result.download("out-*", tmp_path / "back")] == ["out-0", "out-1"]
    lab.login.install_launchlib()
    assert "[rank 1] attempt 1 reads" in lab.run("launchlib", "logs", job.id).stdout
    lab.login.cut()
    assert outcome(job).stdout(0) == "attempt 1 reads as submitted\n"
    lab.login.heal()
    launchlib("clean", "--logs", job.id)
    assert not (folder.exists() or job.log_dir.exists() or any(home.glob(".cache/launchlib/jobs/*")))


def test_a_preempted_job_saves_goes_on_and_can_be_looked_into(lab, home):
    job = submit(lab, TRAIN, 2, env={"ENDLESS": "01"}, options=["--exclusive"], policy=Policy(grace=50))
    wait_for_ranks(on_cluster(home, job), 2)
    admin(lab, "create", "PartitionName=urgent", "Nodes=ALL", "PriorityTier=5")
    try:
        lab.run("srun", "--partition=urgent", "-N2", "--exclusive", "true")
    finally:
        wait_until(lambda: lab.jobs() == [job.slurm_job], 60)
        admin(lab, "delete", "PartitionName=urgent")
    hurry(lab, job)
    wait_for_ranks(on_cluster(home, job), 2, attempt=1)
    with Job.attach(job.id) as attached:
        wait_until(lambda: attached.state == "running", 60)
        assert sorted(stack.host for stack in attached.stacks()) == ["n1", "n2"]
        assert attached.diagnose().kind != "missing"
        assert attached.request_stop()
        result = attached.wait(150)
    assert f"Slurm job {job.slurm_job} was preempted; it was requeued" in result.notices
    for rank in (0, 1):
        [step] = re.findall(r"saved (\d+)", result.stdout(rank, attempt=0))
        assert result.stdout(rank, attempt=1).startswith(f"up from {step}\n")
    assert result.stdout(0, attempt=0) == result.stdout(1, attempt=0)


def test_requeues_are_bounded_and_work_that_was_finished_is_not_redone(lab, home):
    finishes = "import os, time, launchlib; launchlib.should_stop(); print('up', flush=True)\n"
    finishes += "while not os.path.exists('finish'): time.sleep(0.05)"
    endless = submit(lab, TRAIN, env={"ENDLESS": "01"}, requeues=1)
    late = submit(lab, ["python", "-c", finishes])
    for job in (endless, late):
        wait_for_ranks(on_cluster(home, job))
        lab.run("scancel", "--batch", "--signal=USR1", job.slurm_job)
    wait_until(lambda: "asked to stop" in (on_cluster(home, late) / "events.jsonl").read_text(), 60)
    (home / "finish").touch()
    hurry(lab, endless)
    assert (outcome(late).ok, outcome(late).attempts) == (True, 1)
    wait_for_ranks(on_cluster(home, endless), attempt=1)
    lab.run("scancel", "--batch", "--signal=USR1", endless.slurm_job)
    result = outcome(endless)
    assert (result.state, result.returncode, result.attempts) == ("failed", 124, 2)
    assert "Slurm(requeues=1) allows no more" in str(result.error())


def test_a_job_is_stopped_or_cancelled_in_the_queue_or_as_it_runs(lab, home):
    flags = ["--slurm-nodes", "1", "--slurm-login", "login", "--ssh-config", lab.ssh.config_file, *DIRECT]
    pending = JobInfo.find(launchlib("run", "-d", *flags, f"--slurm-options={LATER}", *SLEEP).stdout.strip())
    stopped = pending, submit(lab, SLEEP, 2)
    cancelled = submit(lab, SLEEP, options=[LATER]), submit(lab, SLEEP, 2)
    for _, running in (stopped, cancelled):
        wait_for_ranks(on_cluster(home, running), 2)
    lab.run("scancel", *(job.slurm_job for job in cancelled))
    assert "[rank 1] up" in launchlib("logs", stopped[1].id).stdout
    assert f"Slurm job {pending.slurm_job} is pending (BeginTime)" in launchlib("logs", pending.id).stderr
    assert launchlib("stop", *(job.id for job in stopped)).stdout.count(" stopped\n") == 2
    for job in (*stopped, *cancelled):
        result = outcome(job)
        why = (
            "the job was stopped on request" if job in stopped else f"Slurm job {job.slurm_job} was cancelled"
        )
        assert result.state == "stopped" and str(result.error()).startswith(why), result.error()
        assert str(result.error()).endswith(f"Logs: {job.log_dir}")
    assert [JobInfo.find(job.id).hosts for job in stopped] == ["-", "n[1-2]"]
    wait_until(lambda: not lab.jobs() and not any(node.disk.litter() for node in lab.nodes), 60)
    assert not any(home.glob(".local/state/launchlib/jobs/*/batch"))


@pytest.mark.allow_leaks("folders")  # For lack of memory, Slurm kills all that could clean up.
def test_a_lack_of_memory_is_named_and_so_is_scancel_of_an_attached_job(lab, home):
    greedy = ["python", "-c", "import time; held = b'x' * 250_000_000; time.sleep(600)"]
    small = {"memory": 200, "srun_options": "--acctg-freq=task=1"}
    detached = submit(lab, greedy, **small)
    with lab.launcher(1, echo=False, policy=Policy(restarts=3)).start(SLEEP) as job:
        lab.run("scancel", slurm_job(job))
        with pytest.raises(JobFailed, match=r"^Slurm job \d+ was cancelled, as by scancel\nLogs"):
            job.wait(150)
    for result in (lab.launcher(1, echo=False, **small).run(greedy, check=False), outcome(detached)):
        assert re.match(r"Slurm job \d+ ran out of memory .* Slurm\(memory=", str(result.error()))


def test_from_the_login_host_a_job_writes_the_callers_own_folder(lab, home):
    lab.login.install_launchlib()
    job = lab.run(
        "sh", "-c", f"launchlib run -d --slurm-nodes 2 {' '.join(DIRECT)} hostname 2>/dev/null"
    ).stdout.strip()
    assert "[rank 1] n2" in lab.run("launchlib", "logs", "-f", job).stdout
    assert re.search(r"succeeded .* n\[1-2\] +\d+ ", lab.run("launchlib", "ls").stdout)


def test_a_follower_hears_the_output_and_outlasts_the_network(lab, home, capfd):
    waits = ["sh", "-c", "echo up; until [ -e finish ]; do sleep 0.1; done; echo done"]
    with lab.launcher(1, policy=Policy(lease=20)).start(waits, detach=True) as job:
        next(event for event in job.events() if isinstance(event, Output))
        lab.login.cut(management_only=True)
        (home / "finish").touch()
        wait_until(lambda: not lab.jobs(), 150)
        lab.login.heal()
        assert job.wait(150).stdout() == "up\ndone\n"
    output = capfd.readouterr()
    assert output.out == "[rank 0] up\n[rank 0] done\n" and re.search(r"Slurm job \d+ runs on n1", output.err)


def test_uv_builds_on_the_login_host_for_nodes_that_reach_no_index(lab, home, tmp_path):
    def versions():
        import study
        import tool

        return study.WORD, tool.VERSION

    install_uv(lab.login)
    with Index(tmp_path / "index", lab.network.controller_address) as index:
        env = EnvSpec(sync=index.project(tmp_path / "project"), uv=True)
        job = submit(lab, versions, 2, env=env, options=[LATER])
    assert "/launchlib/envs/" in (on_cluster(home, job) / "batch/start").read_text()
    admin(lab, "update", f"jobid={job.slurm_job}", "StartTime=now")
    assert outcome(job).values == [("first", "1.0")] * 2


@pytest.mark.allow_leaks("folders")
def test_a_new_run_waits_for_the_ranks_on_a_node_that_slurm_has_lost(lab, home):
    """Its slurmd hangs, so Slurm can kill nothing there."""
    alone = ["flock", "-n", "checkpoint", "sh", "-c", "echo up; [ $LAUNCHLIB_ATTEMPT = 1 ] || sleep 600"]
    job = submit(lab, alone, policy=Policy(lease=8, grace=4))
    wait_for_ranks(on_cluster(home, job))
    node = first_node(lab, job)
    [slurmd] = (pid for pid in node.pids() if faults.name_of(pid) == "slurmd")
    os.kill(slurmd, signal.SIGSTOP)
    try:
        admin(lab, "update", f"nodename={node.name}", "state=down", "reason=test")
        hurry(lab, job)
        result = outcome(job)
    finally:
        os.kill(slurmd, signal.SIGCONT)
        admin(lab, "update", f"nodename={node.name}", "state=resume")
    assert (result.state, result.attempts) == ("succeeded", 2), result.error()
    assert any(re.search("lost a node that failed.*; it was requeued", notice) for notice in result.notices)


@pytest.mark.allow_leaks("folders")
def test_a_failed_node_is_named_and_a_detached_job_is_requeued(lab, home):
    """Near the end, since Slurm takes a while to trust the node again."""
    job = submit(lab, SLEEP, 2)
    with lab.launcher(echo=False).start(SLEEP) as attached:
        wait_for_ranks(on_cluster(home, job), 2)
        admin(lab, "update", "nodename=n2", "state=down", "reason=test")
        try:
            with pytest.raises(JobFailed, match=r"^Slurm job \d+ lost a node that failed"):
                attached.wait(150)
            journal = on_cluster(home, job) / "events.jsonl"
            wait_until(
                lambda: re.search("lost a node that failed.*; it was requeued", journal.read_text()), 150
            )
        finally:
            admin(lab, "update", "nodename=n2", "state=resume")
    with Job.attach(job.id) as attached:
        wait_until(lambda: attached.state == "waiting", 60)


@pytest.mark.allow_leaks("folders")
def test_a_job_goes_on_elsewhere_when_its_controller_dies_with_its_node(lab, home):
    """The last, since the node stays dead."""
    job = submit(lab, TRAIN, options=["--exclusive"])
    wait_for_ranks(on_cluster(home, job))
    node = first_node(lab, job)
    node.cut()
    node.kill()
    admin(lab, "update", f"nodename={node.name}", "state=down", "reason=test")
    hurry(lab, job)
    result = outcome(job)
    assert result.ok and result.attempts == 2 and node.name not in result.plan.hosts
    assert f"Slurm job {job.slurm_job} lost its first node; it was requeued" in result.notices
