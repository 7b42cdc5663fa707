"""What ``Training`` makes of a distribution and a container. Nothing is launched."""

import json
from types import SimpleNamespace

import pytest
from support.platforms import fake_gpus, write_program

from launchlib import Mpirun, Share, SpecError, Torchrun
from launchlib.sagemaker import Training

ON = {"enabled": True}


@pytest.fixture
def training(tmp_path):
    def make(distribution=None, hyperparameters=None, environ=None, resources=None, **options):
        config = tmp_path / "input/config"
        config.mkdir(parents=True, exist_ok=True)
        described = {"hosts": ["algo-1", "algo-2"], "current_host": "algo-2", **(resources or {})}
        (config / "resourceconfig.json").write_text(json.dumps(described))
        if hyperparameters is not None:
            (config / "hyperparameters.json").write_text(json.dumps(hyperparameters))
        own = {"SAGEMAKER_BASE_DIR": str(tmp_path), "PATH": str(tmp_path), **(environ or {})}
        return Training(distribution, environ=own, **options)

    return make


def test_every_spelling_of_the_mpirun_path_gives_one_launch(training):
    def launch(made):
        """SM_* tell how it was spelled."""
        variables = {name: value for name, value in made.env.vars.items() if not name.startswith("SM_")}
        return made.via, made.backend, made.env.activate, variables

    section = {**ON, "custom_mpi_options": "-verbose --NCCL_DEBUG=WARN"}
    launcher = training({"pytorchddp": section}).launcher
    assert (launcher.via, launcher.hosts.share) == (Mpirun("-verbose"), Share(1, 7777))
    assert launcher.env.vars["NCCL_DEBUG"] == "WARN"
    assert training({"smdistributed": {"dataparallel": section}}).launcher == launcher
    options = {"sagemaker_distributed_dataparallel_custom_mpi_options": "-verbose --NCCL_DEBUG WARN"}
    variables = {"SM_FRAMEWORK_PARAMS": json.dumps({"sagemaker_pytorch_ddp_enabled": True, **options})}
    assert launch(training(environ=variables).launcher) == launch(launcher)
    quoted = {name: json.dumps(value) for name, value in options.items()}
    switched = training(None, {"sagemaker_distributed_dataparallel_enabled": "True", **quoted})
    assert launch(switched.launcher) == launch(launcher)


@pytest.mark.parametrize(
    "distribution",
    [
        None,
        "torch_distributed",
        {"pytorchddp": {"enabled": False}},
        {"torch_distributed": ON, "pytorchddp": ON},
    ],
)
def test_everything_else_is_torchrun(training, distribution):
    assert training(distribution).launcher.via == Torchrun()


def test_the_containers_and_the_users_variables_win(training):
    made = training(
        resources={"current_instance_type": "ml.p5.48xlarge"},
        environ={"NCCL_PROTO": "ll", "SM_TRAINING_ENV": "{}"},
        env={"FI_PROVIDER": "tcp", "SM_RESOURCE_CONFIG": "mine"},
    )
    env = made.plan("train.py").processes[1].env
    assert not env.keys() & {"NCCL_PROTO", "SM_TRAINING_ENV"}
    assert (env["FI_PROVIDER"], env["SM_RESOURCE_CONFIG"]) == ("tcp", "mine")


def test_what_no_variable_can_hold_is_still_a_flag(training):
    values = {"a b": "1", "long": "x" * 70_000, "longer": "y" * 70_000, "max-len": "2"}
    plan = training(None, {"sagemaker_program": "t.py", **values}).plan()
    assert plan.processes[0].program[2:4] == ("--a b", "1")
    given = {name for name in plan.processes[0].env if name.startswith("SM_HP")}
    assert given == {"SM_HP_LONG", "SM_HP_LONGER", "SM_HP_MAX-LEN"}
    assert "which a shell cannot: SM_HP_MAX-LEN\n" in str(plan) and "MAX-LEN=" not in str(plan)


def test_the_neuron_compiler_is_not_left_out_in_silence(training):
    plan = training(environ={"RUN_NEURON_PARALLEL_COMPILE": "1"}).plan("train.py")
    assert "put neuron_parallel_compile in front" in plan.notes[-1]


def test_smddp_is_offered_only_where_it_can_run(training, tmp_path, monkeypatch):
    fake_gpus(tmp_path, 2)
    write_program(tmp_path / "smddprun", "")
    (tmp_path / "smdistributed/modelparallel").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    assert "SMDDP is not installed, so the job runs without smddprun, on nccl" in str(
        training("pytorchddp").plan("train.py")
    )
    (tmp_path / "smdistributed/dataparallel.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)  # Again, to drop what the import system has cached.
    plan = training("pytorchddp").plan("train.py")
    assert (plan.backend, plan.processes[1].program[0]) == ("smddp", "smddprun")
    assert training("pytorchddp", backend="nccl").plan("train.py").backend == "nccl"
    assert training("torch_distributed").launcher.backend == "auto"
    assert training({"torch_distributed": ON, "pytorchddp": ON}).plan("train.py").backend == "smddp"
    on_p5 = training("pytorchddp", resources={"current_instance_type": "ml.p5.48xlarge"})
    assert on_p5.launcher.backend == "auto" and "does not support ml.p5.48xlarge" in on_p5.remark
    (tmp_path / "nvidia-smi").unlink()
    assert training("pytorchddp").remark == "SMDDP needs GPUs, so the job runs without smddprun, on gloo."


def test_hyperparameters_give_the_command_and_the_slots(training, tmp_path):
    values = {"sagemaker_program": '"a b.py"', "sagemaker_mpi_num_of_processes_per_host": "3"}
    values.update({"n": "1.10", "sizes": "[1,2]", "amp": "true", "name": "$(x); y"})
    process = training(None, values).plan().processes[0]
    flags = ("-n", "1.10", "--name", "$(x); y", "--sizes", "[1, 2]")
    assert process.program[1:] == ("a b.py", "--amp", "True", *flags)
    assert (process.cwd, len(process.ranks)) == (str(tmp_path / "code"), 3)


def test_only_the_named_instance_groups_train(training):
    groups = {"data": ["algo-1"], "gpu": ["algo-3", "algo-2"]}
    resources = {"instance_groups": [{"instance_group_name": k, "hosts": v} for k, v in groups.items()]}
    distribution = {"pytorchddp": ON, "instance_groups": [SimpleNamespace(instance_group_name="gpu")]}
    assert training(distribution, resources=resources).launcher.hosts.names == ("algo-3", "algo-2")
    with pytest.raises(SpecError, match="no instance group 'gpus', only data, gpu"):
        training({"pytorchddp": ON, "instance_groups": ["gpus"]}, resources=resources)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([{"pytorchddp": ON, "smdistributed": {"dataparallel": ON}}], "two names for one launch"),
        (
            [None, {"sagemaker_pytorch_ddp_enabled": "true", "sagemaker_mpi_enabled": "true"}],
            "no distribution mpi",
        ),
        ([{"smdistributed": {"modelparallel": ON}}], "no distribution smdistributed.modelparallel"),
        ([{"pytorchddp": True}], "must look like"),
        ([{"pytorchddp": {**ON, "custom_mpi_option": ""}}], "no setting custom_mpi_option"),
        ([{"pytorchddp": {**ON, "custom_mpi_options": "-np 3"}}], "launchlib decides"),
        ([{"pytorchddp": {**ON, "custom_mpi_options": "--NCCL_DEBUG"}}], "needs a level"),
        ([None, {"sagemaker_torch_distributed_enabled": "yes"}], "true or false"),
        ([None, {"sagemaker_mpi_num_of_processes_per_host": "many"}], "whole number"),
        ([None, []], r"hyperparameters\.json must hold a JSON object"),
    ],
)
def test_a_bad_distribution_is_explained(training, arguments, message):
    with pytest.raises(SpecError, match=message):
        training(*arguments)


def test_outside_sagemaker_is_explained(tmp_path):
    with pytest.raises(SpecError, match="no SageMaker container"):
        Training(environ={"SAGEMAKER_BASE_DIR": str(tmp_path)})


def test_a_rank_of_the_toolkits_own_launch_starts_nothing(training, tmp_path):
    with pytest.raises(SpecError, match="once per rank"):
        training(environ={"TORCHELASTIC_RUN_ID": "none"}).run("hostname")
    assert "once per rank" in (tmp_path / "output/failure").read_text()


def test_functions_need_torchrun(training):
    with pytest.raises(SpecError, match="cannot call functions"):
        training("pytorchddp").launcher.call(print)
