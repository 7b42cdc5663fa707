"""Real process groups whose ranks wait for one that does not come. tests/gpu has the plainest cases."""

import os
import sys
from datetime import timedelta

import pytest
from support import wait_until

from launchlib import JobFailed, Launcher, Notice, Policy, SessionBroken

PRELUDE = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(1)
"""


@pytest.fixture(scope="module")
def cluster():
    launcher = Launcher("localhost:2", via="direct", backend="gloo", warm=True, echo=False)
    with launcher.replace(policy=Policy(grace=1)).connect() as cluster:
        yield cluster


def python(code):
    return ["python", "-c", PRELUDE + code]


@pytest.mark.filterwarnings("ignore:.*still cleaning up")
def test_clean_ups_that_never_end_and_one_that_does(cluster, tmp_path):
    """Together, since each takes some seconds of waiting."""
    caught = """
dist.ProcessGroup.shutdown = lambda group: time.sleep(600)
try:
    dist.all_reduce(x) if rank == 0 else {}["label"]
except KeyError:
    dist.destroy_process_group()
"""
    crossed = """
other = dist.new_group()
try:
    dist.all_reduce(x) if rank == 0 else {}["label"]
finally:
    dist.barrier(other)
"""
    saving = f"""
try:
    dist.all_reduce(x) if rank == 0 else {{}}["label"]
finally:
    while not os.path.exists("{tmp_path}/go"):
        time.sleep(0.01)
    print("saved")
"""
    one, two, three = (cluster.start(python(code)) for code in (caught, crossed, saving))
    with one, two, three:
        warning = next(e for e in three.events() if isinstance(e, Notice) and "KeyError" in e.text)
        assert warning.text == "rank 1 on localhost raised KeyError: 'label'; it is still cleaning up"
        for job, call in [(one, "destroy_process_group"), (two, "barrier")]:
            error = job.wait(60, check=False).error()
            assert str(error.cause) == f"rank 1 on localhost raised KeyError: 'label'; then {call} blocked"
            assert error.stacks[0].where.startswith("in all_reduce")
        (tmp_path / "go").touch()
        result = three.wait(60, check=False)
    assert (result.error().cause.reason, result.stdout(1)) == ("raised KeyError: 'label'", "saved\n")


def test_the_flight_recorder_shows_a_collective_that_python_has_run_past(cluster):
    code = """
def report_loss(): time.sleep(600)
dist.barrier()
if rank == 0:
    work = dist.all_reduce(x, async_op=True)
report_loss()
"""
    with cluster.start(python(code)) as job:
        wait_until(lambda: str(job.stacks()).count("report_loss") == 2, 90)
        waiting, absent = job.stacks()
        job.stop()
    assert waiting.where == "in all_reduce (<string>:9), with Python ahead in report_loss (<string>:6)"
    seen = [(one.name, one.number, one.is_open) for stack in (waiting, absent) for one in stack.collectives]
    assert seen == [("all_reduce", 2, True), ("barrier", 1, False)]
    assert "watcher" not in waiting.text


def test_nccl2_has_a_flight_recorder_of_its_own(cluster):
    """As in torch 2.16. Here its entries are gloo's, which the other recorders then lack."""
    code = """
import pickle
private = torch._C._distributed_c10d
recorder = private._dump_fr_trace
private._dump_fr_trace = lambda backend="gloo", **_: recorder() if backend == "nccl2" else pickle.dumps({})
def rest(): time.sleep(600)
dist.barrier()
rest()
"""
    with cluster.start(python(code)) as job:
        wait_until(lambda: "ranks 0-1 in rest" in str(job.stacks()), 90)
        assert [one.name for stack in job.stacks() for one in stack.collectives] == ["barrier", "barrier"]
        job.stop()


def test_group_timeout_reaches_a_session_and_blames_the_rank_that_stayed_away(cluster):
    with cluster.replace(policy=Policy(grace=1, group_timeout=3)).session() as session:
        with pytest.raises(
            JobFailed, match=r"(?s)^rank 1 on localhost did not come: it had returned.*3000ms"
        ):
            session.execute("import torch.distributed as dist\nif not dist.get_rank(): dist.barrier()")
        assert not session.is_usable


def test_under_nccl_a_function_gets_a_group_for_both_devices(cluster):
    """With no card, the call to torch is only recorded."""

    def join():
        from unittest import mock

        import torch

        os.environ["LAUNCHLIB_BACKEND"] = "nccl"
        own = int(os.environ["LOCAL_RANK"])
        gpus = {"is_available": lambda: True, "device_count": lambda: 2, "current_device": lambda: own}
        recorder = mock.patch("torch.distributed.init_process_group", autospec=True)
        names = mock.patch("torch.distributed.get_backend", lambda group=None: group or "cpu:gloo,cuda:nccl")
        with mock.patch.multiple(torch.cuda, set_device=int, **gpus), recorder as init, names:
            sys.modules["_launchlib.rank.joining"].join_process_group()
            assert [torch.distributed.get_backend(group) for group in (None, "gloo")] == ["nccl", "gloo"]
        return init.call_args.args, init.call_args.kwargs["timeout"], str(init.call_args.kwargs["device_id"])

    seen = cluster.replace(policy=Policy(group_timeout=90)).call(join)
    assert seen == [(("cpu:gloo,cuda:nccl",), timedelta(seconds=90), f"cuda:{rank}") for rank in range(2)]


def test_a_session_counts_the_collectives_of_a_mixed_group(cluster):
    with cluster.session() as session:
        session.execute("import torch, torch.distributed as dist; x = torch.ones(1)")
        session.execute(
            "mixed = dist.new_group(backend='cpu:gloo,cuda:gloo'); dist.all_reduce(x, group=mixed)"
        )
        with pytest.raises(SessionBroken, match="different numbers of collectives"):
            session.execute("work = dist.all_reduce(x, group=mixed, async_op=True)", [0])
