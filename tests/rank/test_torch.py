"""Calls and sessions with a process group. Most share one warm interpreter."""

import os
import signal
import subprocess
import sys
import threading

import pytest
from support import require_mpirun, require_ucc, wait_until

from launchlib import JobFailed, Launcher, Mpirun, Policy, RankPaused, SessionBroken
from launchlib.backends import Ucc

LOCAL = Launcher("localhost:2", backend="gloo", echo=False, policy=Policy(grace=1))
PRELUDE = "import time, torch, torch.distributed as dist; rank = dist.get_rank(); x = torch.ones(2)"
SUM = "y = torch.tensor([rank + 1]); dist.all_reduce(y); y.item()"
TRAINING = """
import torch, torch.distributed as dist

class Net(torch.nn.Linear):
    pass

def train(steps):
    model = torch.nn.parallel.DistributedDataParallel(Net(2, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        loss = model(torch.rand(4, 2) + dist.get_rank()).square().mean()
        loss.backward()
        optimizer.step()
    return dist.get_rank(), model.module, loss
"""


@pytest.fixture(scope="module")
def cluster():
    # Each of these would cost every rank that trains, compiles or shards as much as torch itself.
    warm = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"]
    with LOCAL.replace(warm=warm).connect() as cluster:
        yield cluster


@pytest.fixture
def session(cluster):
    with cluster.session() as session:
        session.execute(PRELUDE)
        yield session


def assert_trained(values, training, world_size):
    assert [rank for rank, _, _ in values] == list(range(world_size))
    assert all(type(net) is training.Net and net.weight.equal(values[0][1].weight) for _, net, _ in values)
    assert len({float(loss.numpy()) for _, _, loss in values}) == world_size


@pytest.mark.parametrize("via", ["torchrun", "direct"])
def test_a_function_trains_with_the_group_ready(cluster, project, via):
    training = project.load("training", TRAINING)
    on_engine = cluster.replace(via=via)
    assert_trained(on_engine.call(training.train, 2), training, 2)
    assert on_engine.call(lambda: "TORCHELASTIC_ERROR_FILE" in os.environ) == [via == "torchrun"] * 2


@pytest.mark.parametrize("via", ["torchrun", "mpirun"])
def test_hosts_need_only_torch(network, project, via, capfd):
    training = project.load("training", TRAINING)
    launcher = LOCAL.replace(
        hosts=network.hostset(1, 2),
        ssh=network.ssh,
        via=Mpirun(program=require_mpirun("openmpi4")) if via == "mpirun" else via,
        echo=True,
    )
    with launcher.session() as session:
        assert ("starting cold: MPI does not survive a fork" in capfd.readouterr().err) == (via == "mpirun")
        assert session.execute("import importlib.util as u; u.find_spec('cloudpickle')") == [None, None]
        assert_trained(session.call(training.train, 2), training, 2)
        session.execute(PRELUDE)
        with pytest.raises(JobFailed, match=r"(?s)rank 1 on node1 raised KeyError.*restart\(\)"):
            session.execute("if rank: raise KeyError\ndist.all_reduce(x)")


def test_torchrun_starts_warm_too(cluster):
    logs = list(cluster.replace(via="torchrun").run(int).log_dir.rglob("*.engine"))
    assert [log for log in logs if "starting cold" in log.read_text()] == []


def test_large_tensors_travel_and_slices_travel_alone(cluster):
    import torch

    def work(given):
        large = torch.arange(50_000_000 if os.environ["RANK"] == "1" else 9, dtype=torch.int32)
        return large, large[:2], given.to_sparse(), given.bfloat16(), torch.empty(3, device="meta")

    large, piece, sparse, half, meta = cluster.call(work, torch.eye(2))[1]
    assert large.equal(torch.arange(50_000_000, dtype=torch.int32))
    assert (piece.tolist(), piece.untyped_storage().nbytes()) == ([0, 1], 8)
    assert sparse.to_dense().equal(half.float())
    assert meta.is_meta


def test_large_tensors_are_each_ranks_own_and_keep_their_kind(cluster):
    import torch

    def work(layer, whole, part, narrow):
        whole += int(os.environ["RANK"]) + 1
        layer(torch.ones(600)).sum().backward()
        torch.optim.SGD(layer.parameters(), lr=1).step()
        return layer, part, narrow, whole.share_memory_().t()

    layer, whole = torch.nn.Linear(600, 600), torch.zeros(1024, 1024, dtype=torch.bfloat16)
    narrow = torch.arange(1 << 20).to(torch.uint16)  # torch pickles its newer types in another way.
    for rank, (trained, part, same, turned) in enumerate(
        cluster.call(work, layer, whole, whole[1, :2], narrow)
    ):
        assert trained.weight.requires_grad and trained.weight.equal(layer.weight - 1)
        assert part.tolist() == [rank + 1] * 2 and turned.equal(whole + rank + 1)
        assert same.dtype == torch.uint16 and same.equal(narrow)


def test_a_large_tensor_can_be_resized_as_an_argument_and_as_a_value(cluster):
    import torch

    for grown in cluster.call(lambda ones: ones.resize_(2 << 20), torch.ones(1 << 20)):
        assert grown.resize_(3 << 20)[: 1 << 20].sum() == 1 << 20


def test_storage_that_is_marked_as_cuda_loads_with_no_gpu(cluster):
    def work():
        import torch

        class Subclass(torch.Tensor):
            pass

        torch.serialization.register_package(0, lambda storage: "cuda:3", lambda storage, place: None)
        return torch.ones(2), torch.nn.Parameter(torch.ones(2)), torch.ones(2).as_subclass(Subclass)

    for tensor in cluster.call(work)[0]:
        assert (tensor.device.type, tensor.tolist()) == ("cpu", [1, 1])


def test_a_call_blames_the_rank_that_raised_not_those_that_waited(cluster):
    def work():
        import torch.distributed as dist

        if dist.get_rank():
            raise KeyError("mine")
        dist.barrier()

    with pytest.raises(JobFailed) as caught:
        cluster.call(work)
    assert (caught.value.cause.rank, caught.value.cause.exception.args) == (1, ("mine",))


def test_ucc_counts_its_collectives_too(cluster):
    with cluster.replace(backend=Ucc(library=require_ucc())).session() as session:
        session.execute(PRELUDE)
        with pytest.raises(JobFailed, match="NameError"):
            session.execute("dist.barrier()\nif rank: typo")
        wait_until(lambda: session.is_usable)
        assert session.execute(SUM) == [3, 3]
        with pytest.raises(JobFailed, match=r"restart\(\)"):
            session.execute("if rank: typo\ndist.all_reduce(x)")
        assert not session.is_usable


def test_an_exception_beside_a_collective_calls_for_a_restart(session):
    with pytest.raises(JobFailed, match=r"(?s)KeyError.*cannot go on.*recover\(\).*restart\(\)") as caught:
        session.execute("if rank: raise KeyError\ndist.all_reduce(x)")
    assert caught.value.cause.rank == 1
    with pytest.raises(SessionBroken):
        session.execute(SUM)
    session.restart()
    session.execute(PRELUDE)
    assert session.execute(SUM) == [3, 3]


@pytest.mark.parametrize(("via", "backend"), [("torchrun", "gloo"), ("direct", "ucc")])
def test_stuck_ranks_are_recovered_with_their_weights(cluster, via, backend):
    backend = Ucc(library=require_ucc()) if backend == "ucc" else backend
    wrap = "model = torch.nn.parallel.DistributedDataParallel(net); net.zero_grad()"
    with cluster.replace(hosts="localhost:3", via=via, backend=backend).session() as session:
        session.execute(f"{PRELUDE}; net = torch.nn.Linear(2, 1); {wrap}; pair = dist.new_group([0, 1])")
        weights = session.execute("net.weight.tolist()")
        with pytest.raises(JobFailed, match=r"(?s)KeyError.*recover\(\)"):
            session.execute("loss = model(x).sum()\nif rank == 2: raise KeyError\nloss.backward()")
        assert session.execute("net.weight.tolist()", [2]) == weights[2:]
        session.recover()
        assert session.execute("net.weight.tolist()") == weights
        step = f"{wrap}; model(x * rank).sum().backward(); net.weight.grad.tolist()"
        assert session.execute(step) == [[[1, 1]]] * 3
        session.execute("pair = dist.new_group([0, 1])")
        with pytest.raises(JobFailed, match="timeout"):  # All wait, so each has to free itself.
            session.execute("dist.barrier(pair) if rank == 0 else dist.recv(x, 0)", timeout=0.5)
        session.recover()
        assert session.execute(SUM) == [6, 6, 6]


def test_an_idle_rank_gets_no_value_from_a_stuck_ranks_collective(session):
    with pytest.raises(JobFailed, match="KeyError"):
        session.execute("if rank: raise KeyError\ndist.all_reduce(x)")
    with session.debugger(0) as pdb:
        assert "inside a call to C" in pdb.greeting
        assert pdb.send("p tensor") == "tensor([1., 1.])\n"
    with pytest.raises(SessionBroken, match="cannot be trusted"):
        session.execute("y = torch.zeros(2); dist.all_reduce(y); y", [1])
    assert not session.is_usable


def test_torchs_own_breakpoint_opens_on_its_rank(cluster):
    def work():
        import torch.distributed as dist

        seen = []
        dist.breakpoint(rank=1)
        return seen

    with cluster.replace(policy=Policy(hang_timeout=2)).start(work) as job:
        paused = next(event for event in job.events() if isinstance(event, RankPaused))
        assert (paused.rank, paused.where.split()[0]) == (1, "work")
        with job.debugger(1) as pdb:
            pdb.send("up")
            pdb.send("import time; time.sleep(3)")  # Rank 0 waits in a barrier, for longer than it may.
            assert (job.diagnose().ranks, "paused by pdb" in str(job.diagnose())) == ((1,), True)
            pdb.send("seen.append(dist.get_rank())")
        assert job.wait(60).values == [[], [1]]


def test_an_interrupt_in_a_collective_calls_for_a_restart(session, capfd):
    def on_output(event):
        if b"!" in event.data:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        source = "work = dist.all_reduce(x, async_op=True); print('!'); work.wait()"
        session.execute(source, [0], on_output=on_output)
    assert "restart()" in capfd.readouterr().err
    assert not session.is_usable


def test_failures_that_leave_the_ranks_in_step_cost_nothing(session):
    session.execute("alone = dist.new_group([0])\nif not rank: dist.all_reduce(x, group=alone)")
    for source in ("typo", "dist.barrier()\nif rank: typo\ntime.sleep(1000)"):
        with pytest.raises(JobFailed, match="NameError"):
            session.execute(source)
        wait_until(lambda: session.is_usable)
        assert session.execute(SUM) == [3, 3]


def test_messages_are_not_collectives_but_a_failure_must_leave_none_open(cluster):
    with cluster.replace(hosts="localhost:3").session() as session:
        session.execute(PRELUDE)
        session.execute("work = dist.isend(x * 5, 2)", [0])
        assert session.execute("dist.recv(x); x[0].item()", [2]) == [5]
        with pytest.raises(JobFailed, match="NameError"):
            session.execute("dist.monitored_barrier(); dist.barrier(); typo")
        wait_until(lambda: session.is_usable)
        assert session.execute(SUM) == [6, 6, 6]
        with pytest.raises(JobFailed, match="NameError"):
            session.execute("work = dist.isend(x, 1); typo", [0])
        with pytest.raises(SessionBroken, match="left open"):
            session.execute("dist.recv(x, 0)", [1])


@pytest.mark.parametrize(
    "begun",
    [
        "dist.all_reduce(x, async_op=True)",
        "dist.broadcast(x, 0, async_op=True)",
        "dist.all_gather([x.clone(), x.clone()], x, async_op=True)",
        "dist.barrier(group, async_op=True)",
        "dist.new_group([1])",
    ],
)
def test_a_collective_that_one_rank_left_open_is_never_completed_by_the_next_call(session, begun):
    session.execute("group = dist.new_group([0, 1])")
    with pytest.raises(SessionBroken, match="different numbers of collectives"):
        session.execute(f"if not rank: work = {begun}")
    with pytest.raises(SessionBroken, match=r"restart\(\)"):
        session.execute(SUM)


@pytest.mark.gpu
def test_cuda_tensors_come_back_to_a_caller_with_no_gpu():
    script = """if True:
        import os, torch, launchlib
        def work():
            assert torch.cuda.current_device() == int(os.environ["LOCAL_RANK"])
            total = torch.ones(1, device="cuda")
            torch.distributed.all_reduce(total)
            return total, torch.nn.Linear(2, 2).cuda()
        env = launchlib.EnvSpec(unset=["CUDA_VISIBLE_DEVICES"])
        values = launchlib.Launcher("localhost", env=env, backend="nccl").call(work)
        assert not torch.cuda.is_available()
        assert all(total.item() == len(values) and net(torch.ones(2)).is_cpu for total, net in values)
    """
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, check=True)


@pytest.mark.gpu
def test_a_caller_that_has_touched_cuda_still_starts_warm(capfd):
    import torch

    given = torch.ones(2, device="cuda")
    places = Launcher("localhost", backend="nccl").call(lambda: (given + 1).device.index)
    assert places == list(range(len(places)))
    assert "starting cold" not in capfd.readouterr().err


def test_a_compiled_function_is_compiled_again_in_the_same_way(cluster):
    import torch

    @torch.compile(backend="eager", fullgraph=True)
    def double(x, breaks=False):
        if breaks:
            torch._dynamo.graph_break()
        return 2 * x, torch.compiler.is_compiling()

    assert [(x.item(), traced) for x, traced in cluster.call(double, torch.ones(1))] == [(2, True)] * 2
    with pytest.raises(JobFailed, match="graph_break"):
        cluster.call(double, torch.ones(1), breaks=True)


def test_returned_shards_come_with_a_warning_and_its_advice_works(cluster):
    def state(is_whole):
        import torch
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(torch.nn.Linear(4, 4))
        options = StateDictOptions(full_state_dict=True)
        return get_model_state_dict(model, options=options) if is_whole else model.state_dict()

    with pytest.warns(RuntimeWarning, match="only one rank's shard"):
        cluster.call(state, False)
    assert cluster.call(state, True)[0]["weight"].numpy().shape == (4, 4)
