"""backend="ucc" through the launcher, on the real libucc. The ranks' own checks are in checks/."""

import re
from pathlib import Path

import pytest
from support import require_mpirun, require_ucc
from support.software import PACKAGES_ON_HOSTS

from launchlib import (
    EnvSpec,
    JobFailed,
    JobTimeout,
    Launcher,
    Mpirun,
    Policy,
    Role,
    SessionBroken,
    SpecError,
    Unavailable,
)
from launchlib.backends import Ucc
from launchlib.collectives import verify

CHECKS = ["python", str(Path(__file__).parent / "checks/main.py")]
TRACE = {"UCC_COLL_TRACE": "info"}
KINDS = {
    "barrier",
    "bcast",
    "allreduce",
    "reduce",
    "reduce_scatter",
    "allgather",
    "alltoallv",
    "gatherv",
    "scatterv",
}
AT_ANY_SIZE = [
    "every_collective",
    "every_layout",
    "input_inside_output",
    "uneven_all_to_all",
    "float_sums_are_identical_on_all_ranks",
    "objects",
    "async_work_and_futures",
    "a_barrier_waits_for_earlier_work",
    "subgroups",
    "destroy_and_start_again",
]


@pytest.fixture(scope="module")
def launcher():
    """Plain "ucc", found through the loader's path. The variables are equal at every size, to share torch."""
    env = {"LD_LIBRARY_PATH": str(require_ucc()), "UCX_NET_DEVICES": "lo", "OMP_NUM_THREADS": "1"}
    return Launcher("localhost:2", backend="ucc", via="direct", env=env, warm=True, echo=False)


@pytest.fixture(scope="module")
def cluster(launcher):
    with launcher.connect() as cluster:
        yield cluster


def outputs_of(result, checks):
    outputs = [result.stdout(rank) + result.stderr(rank) for rank in range(result.plan.world_size)]
    for output in outputs:
        assert re.findall(r"passed (\w+)", output) == checks
    return outputs


@pytest.fixture
def run_checks(cluster):
    def run(checks, size, env=None):
        # As each rank's own, since other variables would call for another warm interpreter.
        role = Role("checks", [*CHECKS, *checks], rank_env=lambda place: env or {})
        return outputs_of(cluster.replace(hosts=f"localhost:{size}").run([role]), checks)

    return run


def traced(output):
    """The kinds of collective that UCC's own trace says it ran."""
    return [kind.lower() for kind in re.findall(r"coll_init: (\w+)", output)]


def assert_quiet(outputs):
    for output in outputs:
        assert not re.search(r"UC[CX] +(WARN|ERROR)|Exception|Traceback", output), output


def test_one_rank(run_checks):
    assert_quiet(run_checks([*AT_ANY_SIZE, "destroy"], 1))


def test_two_ranks_with_every_dtype_and_ddp(run_checks):
    checks = ["the_process_is_left_as_it_was", "sharing_switch", *AT_ANY_SIZE, "every_dtype_and_operation"]
    checks += ["reductions_match_gloo", "refusals", "unread_messages_die_with_their_group"]
    checks += ["an_interrupt_does_not_average_twice", "split_sizes_of_every_kind"]
    assert_quiet(run_checks([*checks, "functional_collectives", "ddp", "destroy"], 2))


def test_three_ranks_exit_without_destroy(run_checks):
    checks = [*AT_ANY_SIZE, "every_dtype_and_operation", "tags_and_order", "exit_with_work_in_flight"]
    assert_quiet(run_checks(checks, 3, {"TORCH_UCC_SHARED_COMM": "0"}))


def test_four_ranks_and_the_trace_shows_ucc(run_checks):
    checks = ["barrier_only", *AT_ANY_SIZE, "tags_and_order", "a_broken_transfer_fails_bystanders_too"]
    outputs = run_checks(checks, 4, {**TRACE, "UCC_TL_UCP_ALLREDUCE_KN_RADIX": "2"})
    assert set(traced(outputs[0])) == KINDS
    assert "allreduce" not in traced(outputs[0].partition("passed barrier_only")[0])
    assert_quiet(output.partition("passed tags_and_order")[0] for output in outputs)


def test_timeouts_and_failures_raise(run_checks):
    checks = ["a_rank_never_joins", "timeouts", "the_timeout_given_at_creation_holds"]
    run_checks([*checks, "sizes_that_disagree", "a_peer_dies"], 2, {"UCX_TLS": "sm,self"})


def test_failures_raise_over_tcp_with_the_log_turned_off(run_checks):
    run_checks(["sizes_that_disagree", "a_peer_dies"], 2, {"UCX_TLS": "tcp,self", "UCC_LOG_LEVEL": "fatal"})


def test_an_unchanged_script_under_torchrun_on_two_hosts_that_lack_launchlib(network):
    # Test hosts share a kernel, so only this choice of transports keeps UCX to the network.
    backend = Ucc(library=require_ucc(), tls="tcp,self", health_check=True, shared_comm=False)
    env = EnvSpec(TRACE, sync=Path(CHECKS[1]).parent)
    launcher = Launcher(network.hostset(2, 2), ssh=network.ssh, backend=backend, env=env, warm=True)
    checks = ["barrier_only", *AT_ANY_SIZE, "tags_and_order", "destroy"]
    result = launcher.run(["python", "main.py", *checks])
    outputs = outputs_of(result, checks)
    assert set(traced(outputs[0])) == KINDS
    assert "allreduce" in traced(outputs[0].partition("passed barrier_only")[0]), "the health check"
    assert [process.env["UCX_NET_DEVICES"] for process in result.plan.processes] == ["fab0", "fab1"]
    assert_quiet(outputs)


def test_a_cold_script_gets_ucc_too(cluster):
    result = cluster.replace(hosts="localhost:1", warm=False).run([*CHECKS, "objects"])
    assert_quiet(outputs_of(result, ["objects"]))


def test_verify_passes_everything(launcher):
    verification = verify(launcher, sizes=[1, 3])
    others = {(o.check, o.world_size, o.reason) for o in verification.outcomes if o.status != "passed"}
    assert others == {(check, 1, "needs two ranks") for check in ("send_recv", "isend_irecv", "timeout")}


def test_a_session_survives_an_error_and_notices_a_collective_that_one_rank_began(cluster):
    with cluster.session() as session:
        session.execute("import torch, torch.distributed as dist; x = torch.ones(1) + dist.get_rank()")
        session.execute("dist.send(x, 1) if dist.get_rank() == 0 else dist.recv(torch.ones(1), 0); None")
        with pytest.raises(JobFailed, match="still usable"):
            session.execute("dist.barrier(); 1 / dist.get_rank()")
        assert session.execute("dist.all_reduce(x); x.item()") == [3, 3]
        with pytest.raises(SessionBroken, match="collectives"):
            session.execute("dist.all_reduce(x, async_op=True); None", ranks=[0])


def test_other_jobs_on_the_same_hosts_are_left_alone(cluster):
    def traces():
        import os

        import torch.distributed as dist

        with open("/proc/self/maps") as maps:
            found = {"library": "libucc" in maps.read(), "plugin": "UCC" in dist.Backend._plugins}
        return {
            **found,
            "variables": any("UCC" in name for name in os.environ if name != "PYTEST_CURRENT_TEST"),
        }

    assert all(cluster.call(traces)[0].values())
    assert not any(cluster.replace(backend="gloo").call(traces)[0].values())


MPI_PROGRAM = """
import array, sys
from mpi4py import MPI
value = array.array("i", [MPI.COMM_WORLD.rank + 1])
MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, value)
print("sum", value[0], "torch" in sys.modules)
"""


@pytest.mark.parametrize("hosts", [1, 2])
def test_open_mpi_uses_ucc_only_when_asked(hosts, request):
    via = Mpirun(program=require_mpirun("openmpi5"))
    launcher = Launcher("localhost:2", via=via, env={**TRACE, "UCX_TLS": "tcp,self"}, echo=False)
    if hosts == 2:
        network = request.getfixturevalue("network")
        launcher = launcher.replace(hosts=network.hostset(1, 2), ssh=network.ssh)
        for host in network.hosts[:2]:
            host.hide(PACKAGES_ON_HOSTS / "torch")
    with launcher.connect() as cluster:
        for backend in "ucc", None:
            result = cluster.replace(backend=backend).run(["python", "-c", MPI_PROGRAM])
            assert all("sum 3 False" in result.stdout(rank) for rank in (0, 1))
            assert ("allreduce" in traced(result.stdout(0))) == (backend == "ucc")


def test_a_missing_library_is_named_before_anything_runs():
    launcher = Launcher("localhost", backend=Ucc(library="/nowhere"), via="direct")
    with pytest.raises(Unavailable, match=r"/nowhere/libucc\.so\.1 cannot be loaded.*conda-forge"):
        launcher.run("python -c pass")


def test_the_settings_reach_the_plan():
    backend = Ucc(library=Path("/x/libucc.so.1.0"), tls="sm", device="mlx5_0:1", shared_comm=False)
    [process] = Launcher("localhost", backend=backend).plan("python train.py").processes
    assert {name: value for name, value in process.env.items() if "UC" in name} == {
        "LAUNCHLIB_UCC_LIBRARY": "/x/libucc.so.1.0",
        "UCX_TLS": "sm",
        "UCX_NET_DEVICES": "mlx5_0:1",
        "TORCH_UCC_ENABLE_HEALTH_CHECK": "0",
        "TORCH_UCC_SHARED_COMM": "0",
    }


@pytest.mark.parametrize("setting", [{"tls": ["tcp"]}, {"library": 1}, {"shared_comm": "0"}])
def test_a_setting_of_the_wrong_type_is_refused(setting):
    with pytest.raises(SpecError, match=f"Ucc.{next(iter(setting))} must be"):
        Ucc(**setting)


def test_a_hang_is_diagnosed(cluster):
    def train():
        import time

        import torch
        import torch.distributed as dist

        for step in range(3):
            if (step, dist.get_rank()) == (2, 1):
                time.sleep(600)
            dist.all_reduce(torch.ones(2, 3))

    with pytest.raises(JobTimeout, match="rank 1 on localhost has not entered all_reduce") as caught:
        cluster.replace(policy=Policy(hang_timeout=2, grace=0)).call(train)
    waiting = caught.value.diagnosis.stacks[0]
    assert re.fullmatch(r"in all_reduce \(test_ucc.py:\d+\)", waiting.where)
    assert (waiting.collectives[0].shape, waiting.collectives[0].dtype) == ((2, 3), "float32")
