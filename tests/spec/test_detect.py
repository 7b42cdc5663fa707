import json

import pytest

from launchlib.errors import SpecError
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
    ],
)
def test_a_broken_allocation_never_falls_back(detect, environ, message):
    with pytest.raises(SpecError, match=message):
        detect(environ)
