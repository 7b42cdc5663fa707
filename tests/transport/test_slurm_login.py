"""Slurm(...) on a real cluster, from a caller that has no Slurm and can reach only the login host."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import attrs
import pytest
from support import faults, images, outages, require_mpirun, wait_until
from support.commandline import DIRECT, LAUNCHLIB, launchlib
from support.hosts import make_key
from support.slurm import VARIABLES
from support.uv_projects import Index

from launchlib import (
    Elastic,
    EnvSpec,
    Exec,
    HostError,
    JobInfo,
    Launcher,
    Mpirun,
    Output,
    Policy,
    Slurm,
    SpecError,
)

LATER = "--begin=now+2hours"
WHERE = ["sh", "-c", "echo $RANK of $WORLD_SIZE on $SLURMD_NODENAME with $CUDA_VISIBLE_DEVICES"]
SLEEP = ["sh", "-c", "echo up; exec sleep 600"]


def logins(lab):
    return lab.login.sshd_log.read_text().count("Accepted ")


def steps(lab):
    return lab.run("squeue", "--noheader", "--steps", "--format=%j", on=lab.controller).stdout.split()


def hold(lab, *options):
    return re.search(r"allocation (\d+)", lab.run("salloc", "--no-shell", "-N2", *options).stdout)[1]


def assert_given_back(lab, timeout=60):
    """Well before a job would end by itself, unless the test's lease is short."""
    wait_until(lambda: not lab.jobs(), timeout, "the job to leave the queue")
    wait_until(lambda: not any(host.disk.litter() for host in (lab.login, *lab.nodes)), 60, "clean hosts")


def flags(lab):
    return ["--slurm-login", "login", "--ssh-config", lab.ssh.config_file, *DIRECT, "--grace", "2"]


@contextlib.contextmanager
def caller(lab, state, *more):
    """`launchlib run`, once its job is "pending" or its ranks are "running"."""
    later = [f"--slurm-options={LATER}"] if state == "pending" else []
    argv = [*LAUNCHLIB, "run", "--slurm-nodes", "2", *flags(lab), *later, *more, *SLEEP]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            process.said = ""
            while "pending (" not in process.said if later else process.said.count("] up") < 2:
                line = process.stdout.readline()
                assert line, process.said
                process.said += line
            yield process
        finally:
            process.kill()


def test_the_lab_gives_a_caller_only_the_login_host(lab):
    argv = ["ssh", "-F", lab.ssh.config_file, "n1", "true"]
    assert "Connection refused" in subprocess.run(argv, capture_output=True, text=True).stderr
    assert shutil.which("sbatch") is None


def test_a_cluster_queues_once_for_all_that_it_runs(lab, capfd):
    def visit(data):
        return socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"], os.getcwd(), data

    data, before = os.urandom(6 << 20), logins(lab)
    launcher = lab.launcher(gpus_per_node=2, cpus_per_node=2, memory="100M", time=5, partition="all")
    with launcher.connect() as cluster:
        [job] = lab.jobs()
        assert (cluster.hosts.names, cluster.hosts.slurm_job) == (("n1", "n2"), job)
        assert f"Slurm job {job} runs on n[1-2]" in capfd.readouterr().err
        assert lab.run("squeue", "-h", "-o", "%C %m %l").stdout.split() == ["4", "100M", "5:00"]
        seen = [(*facts, back == data) for *facts, back in cluster.call(visit, data)]
        assert seen == [(name, "0,1", "/home/guest", True) for name in ("n1", "n1", "n2", "n2")]
        with cluster.session() as session:
            assert session.execute("import os; os.environ['SLURM_JOB_ID']") == [job] * 4
        assert cluster.pool(2).map(abs, [-1, -2]) == [[1, 1], [2, 2]]
        for part in (launcher.hosts[1:].with_slots(1), "n2:1"):
            assert cluster.replace(hosts=part).run(WHERE).stdout() == "0 of 1 on n2 with 0,1\n"
        assert cluster.replace(elastic=Elastic("1:2")).run("true").plan.hosts == ("n1", "n2")
        with pytest.raises(SpecError, match="connect anew"):
            cluster.replace(hosts=Slurm(2))
        assert (lab.jobs(), sorted(steps(lab))) == ([job], ["batch", "launchlib", "launchlib"])
    assert logins(lab) == before + 1
    assert {info.slurm_job for info in JobInfo.all()} == {job}
    assert_given_back(lab)


def test_a_session_keeps_its_nodes_when_it_restarts(lab):
    with lab.launcher(1).session() as session:
        [job] = lab.jobs()
        session.restart()
        assert session.execute("import os; os.environ['SLURM_JOB_ID']") == [job]
    assert_given_back(lab)


def test_torchrun_forms_a_group_on_the_nodes(lab):
    report = lab.launcher(via="torchrun", backend="gloo").check()
    assert report.ok and "torchrun, 2 ranks on n[1-2]" in str(report), report
    assert_given_back(lab)


def test_mpirun_starts_its_daemons_without_sshd(lab):
    code = "from mpi4py.MPI import COMM_WORLD as world; print(world.allreduce(1))"
    launcher = lab.launcher(via=Mpirun(program=require_mpirun("openmpi4")))
    assert launcher.run(["python", "-c", code]).stdout(1) == "2\n"
    assert_given_back(lab)


def test_one_session_of_the_users_own_connection_is_enough(lab, tmp_path):
    """The login wants a second key, which only the master had. Slurm is on a login shell's PATH alone."""
    lab.login.write(".ssh/authorized_keys", make_key(tmp_path / "second"))
    lab.login.write(".profile", f"PATH={VARIABLES['PATH']}; echo welcome\n")
    usual = f"/srv/envs/train/bin:{lab.callers_path.split(':')[1]}"
    lab.login.mount(usual.split(":")[1])
    variables = f"SetEnv PATH={usual} SLURM_CONF={VARIABLES['SLURM_CONF']}"
    lab.login.configure_sshd("AuthenticationMethods publickey,publickey", "MaxSessions 1", variables)
    config = tmp_path / "config"
    config.write_text(
        f"ControlMaster auto\nControlPath {tmp_path}/m\n{Path(lab.ssh.config_file).read_text()}"
    )
    launcher = lab.launcher(ssh=attrs.evolve(lab.ssh, config_file=config))
    with pytest.raises(HostError, match=r"^login: "):
        launcher.run("true")
    argv = ["ssh", "-F", config, "-i", tmp_path / "second", "-N", "login"]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL) as master:
        try:
            wait_until((tmp_path / "m").exists)
            assert launcher.call(socket.gethostname) == ["n1", "n2"]
        finally:
            master.terminate()
    assert_given_back(lab)


def test_on_the_login_node_an_outer_job_does_no_harm(lab):
    lab.login.install_launchlib()
    for node in lab.nodes:
        prolog = node.write("prolog", "#!/bin/sh\necho export SEEN=yes\n", 0o755)
    harmful = {
        "SBATCH_ARRAY_INX": "1-3",
        "SBATCH_PARTITION": "none",
        "SBATCH_GRES": "gpu:9",
        "SBATCH_WAIT": "1",
    }
    harmful |= {
        "SLURM_LABELIO": "1",
        "SCANCEL_PARTITION": "none",
        "CUDA_VISIBLE_DEVICES": "7",
        "SLURM_MEM_PER_CPU": "99999",
        "OWN": "mine",
    }
    text = "echo $SLURM_JOB_ID $SLURM_JOB_NODELIST $WORLD_SIZE gpus=$CUDA_VISIBLE_DEVICES $OWN $SEEN"
    argv = ["launchlib", "run", "--slurm-nodes", "2", *DIRECT, f"--srun-options=--task-prolog={prolog}"]
    argv = ["env", *(f"{name}={value}" for name, value in harmful.items()), *argv, "sh", "-c", text]
    before = logins(lab)
    output = lab.run("salloc", "-N1", "-n1", "--mem=1", *argv).stdout
    outer, inner = re.search(r"allocation (\d+)", output)[1], re.search(r"Slurm job (\d+) runs", output)[1]
    assert output.count(f"] {inner} n[1-2] 2 gpus= mine yes\n") == 2 and inner != outer, output
    listed = [line.split() for line in lab.run("launchlib", "ls").stdout.splitlines()]
    assert listed[1][listed[0].index("SLURM")] == inner and logins(lab) == before
    assert_given_back(lab)


def test_a_refusal_is_in_slurms_words(lab):
    with pytest.raises(
        HostError, match=r"(?s)^login: Slurm refused the job.*invalid partition specified: none"
    ):
        lab.launcher(partition="none").connect()
    said = launchlib(
        "run", "--slurm-nodes", 1, "--slurm-gpus-per-node", 3, *flags(lab), "true", code=125
    ).stderr
    assert "Requested node configuration is not available" in said
    with pytest.raises(HostError, match="unrecognized option '--no-such'"):
        lab.launcher(options=LATER, srun_options="--mpi none --no-such").run("true")
    with pytest.warns(RuntimeWarning, match="can't run 1 processes on 2 nodes"), pytest.raises(HostError):
        lab.launcher(options="--ntasks=1", echo=False).connect()
    with pytest.raises(HostError, match=r"no sbatch on PATH.*Slurm\(login="):
        Launcher(Slurm()).run("true")
    with pytest.raises(SpecError, match="no folder"):
        lab.launcher(options=LATER, env=EnvSpec(sync="absent")).run("true")
    assert JobInfo.all() == []
    assert_given_back(lab)


def test_a_pending_job_says_why_and_until_when_and_ctrl_c_withdraws_it(lab):
    lab.login.write(".tcshrc", "setenv TZ Asia/Tokyo\n")
    with caller(lab, "pending") as process:
        [job] = lab.jobs()
        assert re.search(
            rf"job {job} is pending \(BeginTime\), expected .*, in (2 h 0|1 h 5\d) min", process.said
        )
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
        assert lab.jobs() == [] and "outstanding" not in process.stdout.read()
    assert_given_back(lab)


def test_ctrl_c_says_so_if_slurm_does_not_answer_and_the_job_is_cancelled_later(lab):
    [slurmctld] = (p for p in lab.controller.pids() if faults.name_of(p) == "slurmctld")
    with caller(lab, "pending", "--lease", "8") as process:
        [job] = lab.jobs()
        os.kill(slurmctld, signal.SIGSTOP)
        try:
            process.send_signal(signal.SIGINT)
            assert f"the cancel of Slurm job {job} is still outstanding" in process.communicate(timeout=60)[0]
        finally:
            os.kill(slurmctld, signal.SIGCONT)
    assert_given_back(lab)


def test_a_job_waits_its_turn_and_one_that_is_cancelled_meanwhile_says_so(lab):
    other = hold(lab, "--exclusive")
    with caller(lab, "pending") as process:
        [job] = set(lab.jobs()) - {other}
        lab.run("scancel", job)
        assert f"Slurm job {job} is cancelled" in process.stdout.read()
    argv = [*LAUNCHLIB, "run", "--slurm-nodes", "2", *flags(lab), *WHERE]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert any("pending (Resources)" in line for line in process.stderr)
        lab.run("scancel", other)
        assert "1 of 2 on n2" in process.communicate()[0]
    assert_given_back(lab)


@pytest.mark.parametrize(
    ("state", "victims"),
    [
        ("pending", "caller"),
        ("running", "caller"),
        ("pending", "controller too"),
        ("running", "controller too"),
    ],
)
def test_a_caller_that_is_killed_gives_the_nodes_back(lab, state, victims):
    with caller(lab, state, "--lease", "600") as process:
        faults.kill(*([faults.controller_pid()] if victims != "caller" else []), process.pid)
        assert_given_back(lab)


def test_a_caller_that_vanishes_gives_the_nodes_back_after_its_lease(lab):
    with caller(lab, "pending", "--lease", "8") as pending, caller(lab, "running", "--lease", "8") as running:
        assert len(jobs := lab.jobs()) == 2
        with outages.unplugged(lab.login):
            assert_given_back(lab)
            assert "JobState=CANCELLED" in lab.run("scontrol", "show", "job", max(jobs, key=int)).stdout
            for process in (pending, running):
                assert "nothing was heard from it for 8 s" in process.stdout.read()
    outages.dismiss_sshd(lab.login)


def test_a_network_fault_costs_no_step_and_no_output(lab):
    count = "i=0; until [ -e done ]; do i=$((i + 1)); echo $i; echo $i > count; sleep 0.01; done"

    def counted():
        return int(lab.nodes[1].disk(lab.login.home / "count").read_text() or 0)

    with lab.launcher(echo=False).start(["sh", "-c", count]) as job:
        wait_until(lab.nodes[1].disk(lab.login.home / "count").exists)
        before = lab.run("squeue", "-h", "--steps", "--format=%i").stdout
        outages.reset(lab.login, "host")
        with outages.unplugged(lab.login):
            until = time.monotonic() + 4  # Past three heartbeats, after which a host counts as silent.
            wait_until(lambda: time.monotonic() > until and counted())
        job.stacks()
        assert lab.run("squeue", "-h", "--steps", "--format=%i").stdout == before
        for node in lab.nodes:
            node.write("done", "")
        lines = job.wait().stdout(1).split()
    assert lines == [str(number + 1) for number in range(counted())]
    assert_given_back(lab)
    outages.dismiss_sshd(lab.login)


def test_a_new_login_that_leads_to_another_login_node_tries_again(lab, tmp_path):
    """Many sites put several behind one name. Here the other is the machine that runs slurmctld."""
    other, target = lab.controller, tmp_path / "target"
    target.write_text("login")
    way = Exec(["sh", "-c", f'exec ssh -F {lab.ssh.config_file} $(cat {target}) "$@"', "{host}"])
    with other.sshd_back(), lab.launcher(1).replace(transport=way).connect() as cluster:
        target.write_text(other.name)
        outages.reset(lab.login, "controller")
        wait_until(lambda: other.sshd_log.read_text().count("Accepted ") >= 2)
        target.write_text("login")
        assert cluster.call(socket.gethostname) == ["n1"]
    assert_given_back(lab)
    outages.dismiss_sshd(lab.login)


def test_a_joined_job_is_used_whole_and_left_alone(lab):
    job = hold(lab, "--gres=gpu:1")
    result = lab.launcher(1, job_id=int(job)).run(["mpirun", "-np", "4", *WHERE])
    assert result.stdout(3) == "3 of 4 on n2 with 0\n"
    assert launchlib("run", "--slurm-job-id", job, *flags(lab), *WHERE).stdout.count(" of 2 on n") == 2
    wait_until(lambda: not steps(lab), what="the steps to end")
    assert lab.run("squeue", "-h", "-o", "%i %T").stdout.split() == [job, "RUNNING"]
    with pytest.raises(HostError, match=r"Invalid job id specified \(Slurm job 9999\)"):
        lab.launcher(job_id=9999).run("true")


def test_the_nodes_are_given_back_if_launchlib_is_killed_on_the_login_host(lab):
    with lab.launcher(policy=Policy(lease=600, grace=2)).connect() as cluster:
        faults.kill(faults.helpers(lab.login)["agent"])
        wait_until(lambda: not lab.jobs(), 60, "the job to leave the queue")
        with pytest.raises(HostError, match=f"Slurm job {cluster.hosts.slurm_job} is given up"):
            cluster.run("true")
    assert_given_back(lab)


def test_a_job_ends_by_itself_once_it_has_no_step(lab):
    """As it must when the login host has died. One with a step goes on."""
    script = lab.launcher(1, policy=Policy(lease=1)).plan("true").sbatch.replace("sleep 4", "sleep 1")
    used = lab.run("sh", "-c", script.replace("idle=0\n", "until [ -e go ]; do sleep 0.1; done; idle=0\n", 1))
    used = used.stdout.strip()
    wait_until(lambda: steps(lab))
    with lab.launcher(1, job_id=used).connect() as cluster:
        for node in lab.nodes:
            node.write("go", "")
        unused = lab.run("sh", "-c", script.replace("sleep 1", "sleep 1.5")).stdout.strip()
        wait_until(lambda: unused not in lab.jobs(), 60)
        assert cluster.call(abs, -1) == [1]
    assert_given_back(lab)


def test_a_login_host_that_dies_leaves_no_step(lab):
    with caller(lab, "running", "--lease", "8") as process, outages.sshd_away(lab.login):
        doomed = [pid for pid in lab.login.pids() if faults.name_of(pid) != "munged"]
        faults.kill(*doomed, number=signal.SIGSTOP)  # So that none sees another's end.
        faults.kill(*doomed)
        wait_until(lambda: "launchlib" not in steps(lab), 90, "the steps to end")
        assert "Policy.lease" in process.stdout.read()
    lab.login.disk.empty_temporary_folders()
    assert not any(node.disk.litter() for node in lab.nodes)


def test_files_come_from_the_nodes_and_later_from_a_shared_home(lab, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.sh").write_text("echo $RANK > rank$RANK\n")
    launcher = lab.launcher(env=EnvSpec(sync=tmp_path / "project"))
    with launcher.connect() as cluster:
        result = cluster.run("sh train.sh")
        assert [path.name for path in result.download("rank*", tmp_path / "early")] == ["rank0", "rank1"]
    with pytest.raises(SpecError, match="has ended, so this is what login has"):
        result.download("rank*", tmp_path / "late")
    home = lab.share_home()
    result = launcher.run("sh train.sh")
    assert [path.read_text() for path in result.download("rank*", tmp_path / "late")] == ["0\n", "1\n"]
    JobInfo.find(result.log_dir).remove_copies()
    assert list(home.rglob("rank0")) == []
    assert_given_back(lab)


def test_a_session_in_a_uv_project_with_nothing_installed_on_the_cluster(lab, tmp_path):
    def total():
        import study
        import tool
        import torch

        value = torch.ones(1)
        torch.distributed.all_reduce(value)
        return value.item(), study.WORD, tool.VERSION

    home = lab.share_home()
    with Index(tmp_path / "index", lab.network.controller_address) as index:
        index.add_uv()
        project = index.project(tmp_path / "project", ["tool==1.0", "installed-torch"])
        env = EnvSpec({"PIP_INDEX_URL": f"{index.url}/simple"}, sync=project, uv=True)
        with lab.launcher(env=env, via="torchrun", backend="gloo").session() as session:
            assert session.call(total) == [(2, "first", "1.0")] * 2
    assert len([*home.glob(".cache/launchlib/envs/*.*")]) == 1
    assert_given_back(lab)


def test_ranks_in_a_container_get_slurm_s_gpus_and_its_signal(lab, tmp_path):
    code = (
        "import os, signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
        "os.write(1, b'%(FROM_THE_IMAGE)s %(CUDA_VISIBLE_DEVICES)s\\n' % os.environb)\n"
        "signal.sigwait([signal.SIGUSR1])"
    )
    image = images.build_image(tmp_path / "image")
    for node in lab.nodes:
        images.provide(node, image)
    launcher = lab.launcher(gpus_per_node=1, env=EnvSpec(container=images.apptainer()), echo=False)
    with launcher.start(["python", "-c", code]) as job:
        lines = (event for event in job.events(follow=True) if isinstance(event, Output))
        assert [next(lines).text for _ in range(2)] == ["yes 0\n"] * 2
        lab.run("scancel", "--signal=USR1", *lab.jobs())
        assert job.wait(60).ok
    assert_given_back(lab)
