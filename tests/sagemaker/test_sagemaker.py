"""Two test hosts laid out like training containers. SMDDP is absent, or a stand-in that wraps gloo."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from support import require_mpirun, wait_until
from support.launching import REPORT
from support.namespaces import SYSTEM_PATH
from support.platforms import fake_gpus, starter

NAMES = ["algo-1", "algo-2"]
SWITCHES = {
    "torch_distributed": "sagemaker_torch_distributed_enabled",
    "pytorchddp": "sagemaker_pytorch_ddp_enabled",
    "smdistributed": "sagemaker_distributed_dataparallel_enabled",
}
SMDDP = """
import torch.distributed as dist
dist.Backend.register_backend("smddp", dist.ProcessGroupGloo, devices=["cpu"])
"""
SCRIPT = """
import json, os, sys, torch, torch.distributed as dist
dist.init_process_group(os.environ["LAUNCHLIB_BACKEND"])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
model(torch.tensor([[2.0 * dist.get_rank() + 1]])).backward()
engine = "mpirun" * ("OMPI_COMM_WORLD_RANK" in os.environ) + "torchrun" * ("ROLE_RANK" in os.environ)
with open(os.environ["SM_MODEL_DIR"] + "/seen", "w") as file:
    print(dist.get_rank(), model.module.weight.grad.item(), dist.get_backend(), engine, file=file)
    print(os.environ.get("THROUGH_SMDDPRUN", "no"), *sys.argv[1:], file=file)
assert os.listdir(os.environ["SM_CHANNEL_TRAIN-SET"]) == [] and os.environ["SM_HP_TAG"] == "a b"
assert json.loads(os.environ["SM_TRAINING_ENV"])["is_master"] == (dist.get_rank() == 0)
dist.barrier()
del model
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def containers(make_network):
    require_mpirun("openmpi4")
    with make_network(2, names=NAMES, resolvable=True) as network:
        yield network


class TrainingJob:
    """The containers come from one image, and share nothing."""

    base, bin, site = Path("/opt/ml"), Path("/opt/tools"), Path("/opt/site")

    def __init__(self, network, start):
        self.hosts, self._start = network.hosts, start
        network.install_launchlib()
        network.trust()
        self.use_mpi("openmpi4")
        for host in self.hosts:
            config = {"current_host": host.name, "hosts": NAMES, "network_interface_name": "fab"}
            config["current_instance_type"] = "ml.p4d.24xlarge"
            self.write(host, "input/config/resourceconfig.json", json.dumps(config))
            for name in ("model", "input/data/train-set"):
                self.path(host, name).mkdir(parents=True)

    def install(self, path, text):
        for host in self.hosts:
            host.write(path, text, 0o755)

    def use_mpi(self, name):
        self.install(self.bin / "mpirun", f'#!/bin/sh\nexec {require_mpirun(name)} "$@"\n')

    def path(self, host, name):
        return host.disk(self.base / name)

    def write(self, host, name, text):
        host.write(self.base / name, text)

    def read(self, name):
        return [self.path(host, name).read_text() for host in self.hosts]

    def install_smddp(self):
        self.install(self.site / "smdistributed/dataparallel/torch/torch_smddp.py", SMDDP)
        self.install(self.site / "smdistributed/dataparallel/__init__.py", "")
        self.install(
            self.bin / "smddprun", '#!/bin/bash\nTHROUGH_SMDDPRUN=$SMDATAPARALLEL_SERVER_ADDR exec "$@"'
        )
        for host in self.hosts:
            fake_gpus(host.disk(self.bin), 1)

    def start_on(self, host, *arguments):
        env = {"PATH": f"{self.bin}:{SYSTEM_PATH}", "PYTHONPATH": self.site, "LD_LIBRARY_PATH": self.bin}
        env["AWS_SESSION_TOKEN"] = f"it's the token of\n{host.name}"
        return self._start(host, [host.python, "-m", "launchlib.sagemaker", *arguments], env)

    def start(self, *arguments):
        return [self.start_on(host, *arguments) for host in self.hosts]

    def start_mpirun(self, *arguments):
        return self.start("--distribution", "pytorchddp", "--backend", "none", *arguments)


@pytest.fixture(scope="module", autouse=True)
def _one_interface_name(containers):
    for host in containers.hosts:
        host.run(f"ip link set {host.interface} down name fab && ip link set fab up")


@pytest.fixture
def job(containers):
    with starter() as start:
        job = TrainingJob(containers, start)
        yield job
    for host in containers.hosts:
        host.reset()
        for folder in job.base, job.bin, job.site:
            shutil.rmtree(host.disk(folder), ignore_errors=True)


@pytest.mark.parametrize("has_smddp", [False, True], ids=["absent", "present"])
@pytest.mark.parametrize("distribution", SWITCHES)
def test_a_distribution_trains(job, distribution, has_smddp):
    values = {SWITCHES[distribution]: "true", "sagemaker_program": '"train.py"', "lr": "1e-4", "tag": '"a b"'}
    for host in job.hosts:
        job.write(host, "input/config/hyperparameters.json", json.dumps(values))
        job.write(host, "code/train.py", SCRIPT)
    if has_smddp:
        job.install_smddp()
    is_mpi = distribution != "torch_distributed"
    asked = ["--backend", "smddp"] if has_smddp and not is_mpi else []
    for started in job.start(*asked, "train"):
        said = "SMDDP is not installed, so the job runs without smddprun, on gloo" in started.ends_with(0)
        assert said == (is_mpi and not has_smddp)
    how = f"{'smddp' if has_smddp else 'gloo'} {'mpirun' if is_mpi else 'torchrun'}"
    wrapped = "algo-1" if is_mpi and has_smddp else "no"
    assert job.read("model/seen") == [f"{n} 2.0 {how}\n{wrapped} --lr 1e-4 --tag a b\n" for n in range(2)]
    assert job.read("output/success") == ["", ""]


@pytest.mark.parametrize("mpi", ["openmpi4", "openmpi5"])
def test_under_mpirun_each_rank_has_its_own_containers_variables(job, mpi):
    job.use_mpi(mpi)
    options = "--NCCL_DEBUG TRACE -x NCCL_PROTO=ll -x 'WORDS=a b' --mca pml ob1"
    distribution = {"smdistributed": {"dataparallel": {"enabled": True, "custom_mpi_options": options}}}
    path = "'{SM_MODEL_DIR}/{LOCAL_RANK}'.format(**os.environ)"
    code = f"import os, sys; sys.stdout = open({path}, 'w'); {REPORT}"
    flags = ["--distribution", json.dumps(distribution), "--backend", "none", "--slots", "2"]
    for started in job.start(*flags, "python", "-c", code):
        started.ends_with(0)
    for node, text in enumerate(job.read("model/1")):
        wanted = {
            "RANK": str(2 * node + 1),
            "SM_CURRENT_HOST": NAMES[node],
            "AWS_SESSION_TOKEN": f"it's the token of\n{NAMES[node]}",
            "SM_CHANNEL_TRAIN_SET": f"{job.base}/input/data/train-set",
            "NCCL_SOCKET_IFNAME": "fab",
            "FI_PROVIDER": "efa",
            "NCCL_DEBUG": "TRACE",
            "NCCL_PROTO": "ll",
            "WORDS": "a b",
        }
        assert {name: json.loads(text)["env"].get(name) for name in wanted} == wanted
    assert not list(job.hosts[1].disk(job.hosts[1].home).glob(".launchlib*"))


@pytest.mark.parametrize("distribution", ["torch_distributed", "pytorchddp"])
def test_every_host_ends_with_the_root_cause(job, distribution):
    code = "import os, time; assert os.environ['RANK'] == '0', 'a bad batch'; time.sleep(600)"
    for started in job.start("--distribution", distribution, "--backend", "none", "python", "-c", code):
        started.ends_with(1)
    for text in job.read("output/failure"):
        assert text.startswith("rank 1 on algo-2 raised AssertionError: a bad batch\n  Traceback")
    assert not any(job.path(host, "output/success").exists() for host in job.hosts)


def test_the_scripts_own_failure_file_and_exit_code_stay(job):
    text = '[ $RANK = 1 ] || { echo mine > "$SM_OUTPUT_DIR/failure"; exit 9; }'
    job.path(job.hosts[0], "output").mkdir()
    for started in job.start_mpirun("sh", "-c", text):
        started.ends_with(9)
    mine, other = job.read("output/failure")
    assert (mine, other.splitlines()[0]) == ("mine\n", "rank 0 on algo-1 exited with code 9")


def test_asking_for_a_missing_smddp_is_an_error(job):
    for started in job.start("--distribution", "pytorchddp", "--backend", "smddp", "hostname"):
        assert started.process.wait(150)
    for text in job.read("output/failure"):
        assert "the backend smddp cannot run here" in text and "no module smdistributed.dataparallel" in text


def test_the_others_do_not_wait_for_an_absent_leader_for_good(job):
    job.start_on(job.hosts[1], "--distribution", "pytorchddp", "--join-timeout", "1", "true").ends_with(125)
    assert "algo-1: it started no job" in job.path(job.hosts[1], "output/failure").read_text()


@pytest.mark.allow_leaks("folders")
def test_the_others_fail_when_the_leader_is_killed(job):
    leader, other = job.start_mpirun("sh", "-c", "echo up; exec sleep 600")
    wait_until(lambda: leader.output.count("up\n") == 2, 90)
    job.hosts[0].kill()
    assert "the host algo-1 was lost" in other.ends_with(1)
    job.hosts[1].kill()  # A container ends with its first process. Its agent would wait for the lease.


def test_a_container_that_is_stopped_outlasts_its_ranks(job):
    text = """trap 'sleep 1; touch "$SM_MODEL_DIR/saved"; exit' TERM; echo up; while :; do sleep 0.1; done"""
    leader, other = job.start_mpirun("sh", "-c", text)
    wait_until(lambda: leader.output.count("up\n") == 2, 90)
    other.process.terminate()
    other.ends_with(-signal.SIGTERM)
    assert job.read("model/saved") == ["", ""]
    assert "the job was stopped on algo-2" in leader.ends_with(1)


def test_one_instance_needs_only_the_variables(job):
    env = {"SM_HOSTS": '["algo-1"]', "SM_CURRENT_HOST": "algo-1", "SAGEMAKER_BASE_DIR": job.base / "nowhere"}
    source = "from launchlib.sagemaker import Training; Training('pytorchddp', slots=2).run('printenv RANK')"
    env["PATH"] = f"{job.bin}:{SYSTEM_PATH}"
    assert "[rank 1] 1" in job.hosts[0].run([job.hosts[0].python, "-c", source], env=env).stdout


def test_a_container_without_a_running_sshd_starts_one(job, containers):
    host = job.hosts[1]
    host.configure_sshd("Port 2200")
    host.hide("/etc/ssh")
    config = "HostKey /var/sshd/host_key\nPidFile none\nStrictModes no\n"
    host.run(["sh", "-c", 'printf %s "$0" > /etc/ssh/sshd_config', config + "NoSuchOption\n"])
    failed = job.start_on(host, "--distribution", "pytorchddp", "true").ends_with(125)
    assert "algo-2: mpirun needs an SSH login here: sshd does not listen" in failed
    host.run(["sh", "-c", 'printf %s "$0" > /etc/ssh/sshd_config', config])
    host.write(".ssh/authorized_keys", Path(f"{containers.key}.pub").read_text())
    job.hosts[0].write(".ssh/known_hosts", "")
    leader, other = job.start_mpirun("hostname")
    assert "] algo-2\n" in leader.ends_with(0)
    other.ends_with(0)
