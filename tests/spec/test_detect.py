import json
import pickle
import random

import pytest

from launchlib import SSH, Elastic, Launcher, Policy
from launchlib.errors import SpecError
from launchlib.spec.access import Access
from launchlib.spec.detect import read_sagemaker
from launchlib.spec.hosts import HostSet, Share

BATCH = {"SLURM_JOB_ID": "41", "SLURM_JOB_NODELIST": "n[08-10]", "SLURM_TASKS_PER_NODE": "4(x2),1"}
STEP = {
    **BATCH,
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "n[09-10]",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_NODEID": "1",
}
POD = {"PET_NNODES": "3", "PET_NODE_RANK": "2", "PET_MASTER_ADDR": "job-node-0-0.job"}
HET = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NODELIST": "b1",
    "SLURM_HET_SIZE": "2",
    "SLURM_JOB_ID_HET_GROUP_0": "7",
    "SLURM_JOB_NODELIST_HET_GROUP_0": "b1",
    "SLURM_JOB_ID_HET_GROUP_1": "8",
    "SLURM_JOB_NODELIST_HET_GROUP_1": "a[1-2]",
    "SLURM_NTASKS_HET_GROUP_1": "5",
    "SLURM_TASKS_PER_NODE_HET_GROUP_1": "3,2",
}
OLD_POD = {"MASTER_ADDR": "job-master-0", "MASTER_PORT": "23456", "WORLD_SIZE": "3", "RANK": "1"}
WORKER = {
    "PET_NNODES": "2:2",
    "PET_RDZV_BACKEND": "c10d",
    "PET_RDZV_ENDPOINT": "job-worker-0:23456",
    "HOSTNAME": "job-worker-1",
}
PADDLE_POD = {"PADDLE_NNODES": "2", "PADDLE_MASTER": "job-worker-0:36543", "HOSTNAME": "job-worker-1"}


@pytest.fixture
def detect(tmp_path):
    return lambda *environs, **more: HostSet.detect(
        {"SAGEMAKER_BASE_DIR": str(tmp_path), **{k: v for e in environs for k, v in e.items()}, **more}
    )


@pytest.fixture
def resource_config(tmp_path):
    path = tmp_path / "input/config/resourceconfig.json"
    path.parent.mkdir(parents=True)
    return path


def test_no_scheduler_means_this_machine(detect):
    assert detect() == HostSet.local()


def test_slurm_slots_come_from_tasks_only_when_asked_for(detect):
    assert detect(BATCH) == HostSet("n[08-10]", srun=True)
    assert detect(BATCH, SLURM_NTASKS="9") == HostSet("n[08-09]:4,n10:1", srun=True)
    assert detect(BATCH, SLURM_NTASKS="3", SLURM_TASKS_PER_NODE="1(x3)") == detect(BATCH)


def test_an_interactive_slurm_shell_drives_the_allocation(detect):
    assert detect(STEP, SLURM_STEP_ID="4294967290") == detect(BATCH)
    assert detect(STEP, SLURM_PTY_PORT="4000", SLURM_PROCID="0") == detect(BATCH)


def test_the_tasks_of_a_slurm_step_agree_on_a_port(detect):
    port = detect(STEP, SLURM_NODEID="0").share.master_port
    assert detect(STEP) == HostSet("n[09-10]", share=Share(1, port))
    assert detect(STEP, SLURM_STEP_ID="1").share.master_port != port


def test_a_one_task_step_stays_on_its_node(detect):
    assert detect(STEP, SLURM_STEP_NODELIST="n09", SLURM_STEP_TASKS_PER_NODE="1") == HostSet.local()


def test_a_one_task_terminal_step_says_nothing_of_the_jobs_tasks(detect):
    shell = {"SLURM_PTY_PORT": "4000", "SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "1"}
    assert detect(STEP, shell, SLURM_TASKS_PER_NODE="1") == detect(BATCH)
    assert detect(STEP, shell, SLURM_TASKS_PER_NODE="1", SLURM_NTASKS_PER_NODE="2")[2].slots == 2


def test_a_step_finds_its_node_by_name(detect):
    assert detect(STEP, SLURMD_NODENAME="n09", SLURM_NODEID="1").share.node_rank == 0


def test_a_heterogeneous_job_has_all_its_components(detect):
    assert detect(HET) == HostSet("b1,a1:3,a2:2", srun=True)
    assert detect(HET, BATCH) == detect(BATCH), "a job that it submitted is not heterogeneous"


def test_the_job_and_srun_options_stay_with_the_hosts(detect):
    hosts = detect(BATCH).with_srun_options("--network=job_vni --comment 'a b'")
    record = json.dumps(Access(hosts, SSH(), Policy()).to_dict())
    stored = [pickle.loads(pickle.dumps(hosts)), Access.from_dict(json.loads(record)).hosts]
    for made in (hosts[1:], hosts - "n08", hosts + "m", hosts.spread(2), *stored):
        assert (made.slurm_job, made.srun_options) == ("41", ("--network=job_vni", "--comment", "a b"))


@pytest.mark.parametrize("option", ["-N2", "--ntasks=4", "--out x", "-l", "--jobid=3", "-v --"])
def test_srun_options_cannot_take_the_agents_step_apart(detect, option):
    with pytest.raises(SpecError, match="launchlib decides srun's -"):
        detect(BATCH).with_srun_options(option)


def test_grid_engine(detect, tmp_path):
    path = tmp_path / "pe_hostfile"
    path.write_text("b.lab 8 gpu.q@b.lab UNDEFINED\na 4 gpu.q@a 0,0:0,1\na 4 all.q@a <NULL>\n")
    assert detect(PE_HOSTFILE=str(path), NHOSTS="2") == HostSet("b.lab,a")
    path.write_bytes(b"\xef\xbb\xbfb\t8\tq@b\tUNDEFINED\r\n\r\n")
    assert detect(PE_HOSTFILE=str(path), NHOSTS="1") == HostSet.local()
    for text, message in [("\n", "lists no hosts"), ("a gpu.q\n", "further column")]:
        path.write_text(text)
        with pytest.raises(SpecError, match=f"Grid Engine: .*{message}"):
            detect(PE_HOSTFILE=str(path))


@pytest.mark.parametrize(
    "name", ["OMPI_MCA_orte_default_hostfile", "I_MPI_HYDRA_HOST_FILE", "HYDRA_HOST_FILE"]
)
def test_an_mpi_job(detect, tmp_path, name):
    path = tmp_path / "hostfile"
    launcher_pod, count = {name: str(path)}, " slots=2" if name.startswith("OMPI") else ":2"
    path.write_text(f"pi-worker-0.pi.default.svc{count}\npi-worker-1.pi.default.svc{count}\n")
    assert detect(launcher_pod) == HostSet("pi-worker-[0-1].pi.default.svc:2")
    assert detect(launcher_pod, PMI_RANK="1") == HostSet.local()
    with pytest.raises(SpecError, match=r"run no sshd.*v2beta1"):
        detect(launcher_pod, OMPI_MCA_plm_rsh_agent="/etc/mpi/kubexec.sh")
    path.write_text("")
    with pytest.raises(SpecError, match="lists no hosts"):
        detect(launcher_pod)
    path.write_text("# As Open MPI ships it.\n")
    assert detect(launcher_pod) == HostSet.local()


def test_an_mpi_job_may_give_its_slots_apart(detect, tmp_path):
    (path := tmp_path / "hostfile").write_text("a\nb\n")
    assert detect(I_MPI_HYDRA_HOST_FILE=str(path), I_MPI_PERHOST="4") == HostSet("a:4,b:4")
    open_mpi = {"OMPI_MCA_orte_default_hostfile": str(path), "OMPI_MCA_orte_set_default_slots": "2"}
    assert detect(open_mpi) == HostSet("a:2,b:2")
    assert detect(open_mpi, OMPI_MCA_orte_default_hostfile="none") == HostSet.local()


def test_a_pytorch_job_without_torchruns_variables(detect):
    assert detect(OLD_POD) == HostSet("job-master-0,pod-[1-2].invalid", share=Share(1, 23456))
    first = {"MASTER_ADDR": "localhost", "RANK": "0", "HOSTNAME": "job-master-0"}
    assert detect(OLD_POD, first, KUBERNETES_SERVICE_HOST="api") == detect(OLD_POD, RANK="0")


def test_a_rank_and_a_hand_made_group_are_no_pods(detect):
    for environ in ({"LOCAL_RANK": "1"}, {"MASTER_ADDR": "127.0.0.1"}, {"WORLD_SIZE": "1", "RANK": "0"}):
        assert detect(OLD_POD, environ) == HostSet.local()
    assert detect(PADDLE_POD, PADDLE_TRAINERS="a,b", PADDLE_RANK_IN_NODE="0") == HostSet.local()
    for environ in ({"NODE_RANK": "0", "WORLD_SIZE": "8"}, {"LOCAL_RANK": "0"}, {"LAUNCHLIB_JOB_ID": "x"}):
        assert detect({"MASTER_ADDR": "a", "NODE_RANK": "1"}, environ) == HostSet.local()


def test_an_elastic_policy_of_fixed_size(detect):
    expected = HostSet("job-worker-0,pod-1.invalid", share=Share(1, 23456))
    assert detect(WORKER) == detect(WORKER, HOSTNAME="on-host-network", PET_NODE_RANK="1") == expected
    assert detect(WORKER, PET_RDZV_BACKEND="etcd-v2", PET_RDZV_ENDPOINT="etcd:2379") == expected
    assert detect(WORKER, OLD_POD, PET_NNODES="3:3") == detect(OLD_POD), "with a Master, on operator 1.6"


def test_paddle(detect):
    assert detect(PADDLE_POD) == HostSet("job-worker-0,node-1.invalid", share=Share(1, 36543))
    assert detect(PADDLE_POD, PADDLE_RANK="0").share.node_rank == 0
    listed = {"PADDLE_IPS": "a,127.0.0.1,c", "PADDLE_START_PORT": "7000"}
    assert detect(listed) == HostSet("a,127.0.0.1,c", share=Share(1, 7000))
    assert detect(listed, POD_IP="c").share.node_rank == 2


def test_on_etcd_a_node_needs_no_list_of_the_others(monkeypatch):
    monkeypatch.setenv("PET_NNODES", "1:4")
    assert Launcher(elastic=Elastic("1:4", etcd="etcd:2379", job_id="j")).hosts == HostSet.local()


def test_ranks_are_told_the_job_that_ssh_would_lose(monkeypatch):
    job = {"PE_HOSTFILE": "/spool/pe_hostfile", "JOB_ID": "12", "SGE_TASK_ID": "3", "JOB_NAME": "mine"}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    env = Launcher("a,b", env={"JOB_NAME": "other"}).plan("t.py").processes[1].env
    assert [env.get(name) for name in job] == [None, "12", "3", "other"]


def test_a_part_of_an_allocation_has_its_own_size_as_under_srun(detect):
    assert Launcher(detect(BATCH)[:2]).plan("t.py").processes[0].env["SLURM_NNODES"] == "2"


def test_a_job_with_a_damaged_variable_is_read_or_refused(detect):
    chance, damage = random.Random(0), ["", " ", "-1", "0", "x", "9" * 30, "[", "a:b:c", "\u0663", "2(x"]
    for _ in range(1000):
        job = chance.choice([BATCH, STEP, HET, POD, OLD_POD, WORKER, PADDLE_POD])
        try:
            hosts = detect(job, {chance.choice([*job]): chance.choice(damage)})
        except SpecError:
            continue
        assert hosts == HostSet.local() or hosts.srun or hosts.share


def test_pbs_and_lsf_cores_are_not_ranks(detect, tmp_path):
    (tmp_path / "nodes").write_text("b\nb\na\na\n")
    assert detect(PBS_NODEFILE=str(tmp_path / "nodes")) == HostSet("b,a")
    assert detect(LSB_MCPU_HOSTS="b 32 a 32 ") == detect(LSB_HOSTS="b b a") == HostSet("b,a")
    assert detect(LSB_MCPU_HOSTS="b 32") == HostSet.local()


def test_sagemaker_variables(detect):
    hosts = detect(SM_HOSTS='["algo-1","algo-2"]', SM_CURRENT_HOST="algo-2")
    assert hosts == HostSet("algo-[1-2] interface=eth0", share=Share(1, 7777))


def test_sagemaker_instance_groups(detect, resource_config, tmp_path):
    groups = {"data": ["algo-3"], "train": ["algo-2", "algo-1"]}
    config = {
        "current_host": "algo-1",
        "hosts": ["algo-1", "algo-2", "algo-3"],
        "network_interface_name": "ens5",
        "current_instance_type": "ml.p4d.24xlarge",
        "instance_groups": [{"instance_group_name": name, "hosts": hosts} for name, hosts in groups.items()],
    }
    resource_config.write_text(json.dumps(config))
    assert detect() == HostSet("algo-[3,2,1] interface=ens5", share=Share(2, 7777))
    assert detect(SM_DISTRIBUTION_INSTANCE_GROUPS='["train"]').names == ("algo-2", "algo-1")
    resources = read_sagemaker(
        {"SAGEMAKER_BASE_DIR": str(tmp_path), "SM_DISTRIBUTION_INSTANCE_GROUPS": '["data"]'}
    )
    assert (resources.hosts, resources.current_instance_type) == (("algo-2", "algo-1"), "ml.p4d.24xlarge")


@pytest.mark.parametrize("text", ["{", "[]", "{}", '{"hosts": ["a"], "current_host": "b"}'])
def test_a_broken_resource_config_is_named(detect, resource_config, text):
    resource_config.write_text(text)
    with pytest.raises(SpecError, match=r"SageMaker: .*resourceconfig\.json"):
        detect()


def test_kubeflow(detect):
    hosts = detect(POD, PET_NPROC_PER_NODE="2", PET_MASTER_PORT="23456")
    assert hosts == HostSet("job-node-0-0.job:2,pod-[1-2].invalid:2", share=Share(2, 23456))
    assert detect(POD, PET_NPROC_PER_NODE="auto")[0].slots is None
    assert detect(PET_NNODES="1", PET_NPROC_PER_NODE="4") == HostSet.local(4)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({**STEP, "SLURM_STEP_TASKS_PER_NODE": "2(x2)"}, "4 times on 2 node.*--ntasks-per-node=1"),
        ({**STEP, "SLURM_PTY_PORT": "4000", "SLURM_PROCID": "1"}, "--pty"),
        ({**BATCH, "SLURM_NTASKS": "4", "SLURM_TASKS_PER_NODE": "4"}, "does not fit 3"),
        ({"PBS_NODEFILE": "/no/such/file"}, "PBS: cannot read"),
        ({"LSB_MCPU_HOSTS": "a 4 b"}, "LSB_MCPU_HOSTS"),
        ({**POD, "PET_NNODES": "1:4"}, "fixed number"),
        ({**POD, "PET_NODE_RANK": "3"}, "PET_NODE_RANK is 3"),
        ({"PET_NNODES": "2"}, "PET_MASTER_ADDR is not set"),
        ({"SLURM_JOB_ID": "2"}, r"export SLURM_JOB_NODELIST=\$\(squeue -h -j 2 "),
        ({**HET, "SLURM_HET_SIZE": "3"}, "SLURM_JOB_NODELIST_HET_GROUP_2 is not set"),
        ({**HET, "SLURM_JOB_NODELIST_HET_GROUP_0": "a1"}, "share a node"),
        ({"PE_HOSTFILE": "/no/such/file"}, "Grid Engine: cannot read"),
        ({"MASTER_ADDR": "a", "NODE_RANK": "0", "NNODES": "2"}, "NNODES is 2.*Set PET_NNODES"),
        ({"MASTER_ADDR": "a", "NODE_RANK": "1", "WORLD_SIZE": "16"}, "NODE_RANK is 1"),
        ({"NHOSTS": "2"}, "Grid Engine: NHOSTS is 2"),
        ({"FLUX_JOB_NNODES": "4"}, "Flux: FLUX_JOB_NNODES is 4.*Pass the hosts yourself"),
        ({"HYDRA_HOST_FILE": "/no/such/file"}, "cannot read the file in HYDRA_HOST_FILE"),
        ({**OLD_POD, "RANK": "3"}, "RANK is 3"),
        ({**WORKER, "HOSTNAME": "gpu7"}, "gpu7 is no pod.*set PET_NODE_RANK"),
        ({**WORKER, "HOSTNAME": "job-worker-2"}, "only 2 pods"),
        ({**PADDLE_POD, "PADDLE_TRAINER_NUM": "1"}, "parameter servers"),
        ({"PADDLE_NNODES": "2"}, "PADDLE_IPS"),
        ({"PADDLE_IPS": "a,b"}, "cannot tell which of PADDLE_IPS"),
    ],
)
def test_a_broken_allocation_never_falls_back(detect, environ, message):
    with pytest.raises(SpecError, match=message):
        detect(environ)
