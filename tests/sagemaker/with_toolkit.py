"""What a rank gets, against the real sagemaker-training. `tox -e sagemaker` runs this file.

The toolkit runs on a test host, which has no way out, and only builds its commands.
"""

import json
from pathlib import Path

import pytest
from support.namespaces import SYSTEM_PATH
from support.platforms import fake_gpus, write_program

BOTH_SIDES = """
import json, os, sys
from launchlib.sagemaker import Training

before, host = dict(os.environ), sys.argv[2]
if sys.argv[1] == "launchlib":
    process = next(one for one in Training().plan().processes if one.host == host)
    words = process.program
    found = dict(env=dict(process.env), slots=len(process.ranks), args=words[words.index("train.py") + 1 :])
    print(json.dumps(found))
    sys.exit()

from sagemaker_training import environment, runner
described = environment.Environment()
found = dict(env=described.to_env_vars(), args=described.to_cmd_args())
found["env"].update(os.environ.items() - before.items())
found["slots"] = runner.get(runner.ProcessRunnerType)._processes_per_host
print(json.dumps(found))
"""
NETWORK = """
import json, os, sys
import sagemaker_training as toolkit
from sagemaker_training import environment, runner
from launchlib.sagemaker import Training

before, rows = dict(os.environ), []
for kind in [*toolkit.SM_EFA_NCCL_INSTANCES, *toolkit.SM_EFA_RDMA_INSTANCES, "ml.g5.xlarge"]:
    config = {**environment.read_resource_config(), "current_instance_type": kind}
    with open(environment.resource_config_file_dir, "w") as file:
        json.dump(config, file)
    plan = Training(sys.argv[1], environ=before, backend=sys.argv[2]).plan()
    if sys.argv[1] == "pytorchddp":
        words = runner.get(runner.SMDataParallelRunnerType)._create_command()
        theirs = dict(w.split("=", 1) for flag, w in zip(words, words[1:]) if flag == "-x" and "=" in w)
        del theirs["LD_PRELOAD"]  # It replaces gethostname(), which launchlib's mpirun does not go by.
    else:
        words = runner.get(runner.TorchDistributedRunnerType)._create_command()
        theirs = dict(os.environ.items() - before.items())
        theirs.update(MASTER_ADDR=words[6], MASTER_PORT=words[8])
    os.environ.clear()
    os.environ.update(before)
    rows.append([kind, theirs, dict(plan.processes[0].env)])
print(json.dumps(rows))
"""
HOSTS = ["algo-1", "algo-2", "algo-3"]
# As an estimator writes them, and then as text that is no JSON.
HYPERPARAMETERS = {
    name: json.dumps(value)
    for name, value in {
        "sagemaker_program": "train.py",
        "sagemaker_job_name": "job-7",
        "sagemaker_region": "eu-west-1",
        "sagemaker_container_log_level": 10,
        "sagemaker_submit_directory": "/opt/ml/code",
        "sagemaker_torch_distributed_enabled": True,
        "_tuning_objective_metric": "loss",
        "_tuning_own": 1,
        "batch-size": 32,
        "optim.lr": 1e-5,
        "n": "1.10",
        "amp": False,
        "resume": None,
        "layers": [1, "two", None],
        "options": {"b": "c", "a": 1, "deep": {"x": True}},
        "prompt": 'naïve "$(x)"; it\'s',
    }.items()
} | {"plain": "two words", "empty": ""}
CHANNELS = {"train-set": {"TrainingInputMode": "File"}, "stream": {"TrainingInputMode": "Pipe"}}


def group(name, kind, *hosts):
    return {"instance_group_name": name, "instance_type": kind, "hosts": list(hosts)}


LAYOUTS = {
    "bare": ([], {}, {}),
    "one group": ([group("homogeneousCluster", "ml.trn1.32xlarge", *HOSTS)], {}, {"topology": [{"a": "b"}]}),
    "trn2": ([group("homogeneousCluster", "ml.trn2.48xlarge", *HOSTS)], {}, {}),
    "no distribution": (
        [group("homogeneousCluster", "ml.m5.large", *HOSTS)],
        {"sagemaker_torch_distributed_enabled": "false", "sagemaker_mpi_num_of_processes_per_host": "3"},
        {},
    ),
    "two groups": (
        [group("small", "ml.g5.xlarge", "algo-3"), group("big", "ml.p4d.24xlarge", "algo-2", "algo-1")],
        {"sagemaker_distribution_instance_groups": '["small", "big"]'},
        {},
    ),
}


@pytest.fixture(scope="module")
def machine(make_network):
    with make_network(1) as network:
        network.install_launchlib()
        yield network.hosts[0]


@pytest.fixture
def container(machine, tmp_path):
    """``container(program, *arguments)`` gives what the program prints last. ``tmp_path`` is on PATH."""
    machine.mount(tmp_path, at="/opt/tools")
    machine.write("/opt/ml/code/train.py", "")
    machine.write("/opt/ml/input/config/inputdataconfig.json", json.dumps(CHANNELS))
    env = {
        "PATH": f"/opt/tools:{SYSTEM_PATH}",
        "TRAINING_JOB_NAME": "job-7",
        "AWS_EC2_METADATA_DISABLED": "true",
    }

    def run(program, *arguments):
        printed = machine.run([machine.python, "-c", program, *arguments], env=env, timeout=150).stdout
        return json.loads(printed.splitlines()[-1])

    return run


def lay_out(machine, layout, host):
    groups, more, extra = LAYOUTS[layout]
    config = {"current_host": host, "hosts": HOSTS, "network_interface_name": "fab0", **extra}
    for own in (one for one in groups if host in one["hosts"]):
        config.update(instance_groups=groups, current_group_name=own["instance_group_name"])
        config.update(current_instance_type=own["instance_type"])
    for name, values in ("resourceconfig", config), ("hyperparameters", HYPERPARAMETERS | more):
        machine.write(Path("/opt/ml/input/config", f"{name}.json"), json.dumps(values))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_variables_flags_and_slots_are_the_toolkits(machine, container, tmp_path, layout):
    if layout == "no distribution":
        fake_gpus(tmp_path, 2)
    if layout == "one group":
        write_program(tmp_path / "neuron-ls", """echo '[{"nc_count": 2}, {"nc_count": 2}]'""")
    lay_out(machine, layout, "algo-2")
    theirs = container(BOTH_SIDES, "toolkit", "algo-2")
    assert len(theirs["env"]) > 45
    for planner in "algo-2", "algo-3":  # Under mpirun, one host describes another.
        lay_out(machine, layout, planner)
        ours = container(BOTH_SIDES, "launchlib", "algo-2")
        assert (ours["args"], ours["slots"]) == (theirs["args"], theirs["slots"])
        assert {name: ours["env"].get(name) for name in theirs["env"]} == theirs["env"]
        only_ours = {name for name in ours["env"].keys() - theirs["env"].keys() if name.startswith("SM_")}
        assert only_ours == {"SM_CHANNEL_TRAIN_SET"}


@pytest.mark.parametrize(
    ("distribution", "backend"), [("torch_distributed", "nccl"), ("pytorchddp", "smddp")]
)
def test_the_launchers_settings_are_the_toolkits(machine, container, distribution, backend):
    lay_out(machine, "bare", "algo-1")
    for kind, theirs, ours in container(NETWORK, distribution, backend):
        names = {*theirs, "FI_PROVIDER", "FI_EFA_USE_DEVICE_RDMA", "NCCL_PROTO", "RDMAV_FORK_SAFE"}
        assert {name: ours.get(name) for name in names} == {name: theirs.get(name) for name in names}, kind
