"""A rank program: `ucc_checks.py CHECK...` runs the named functions in one "ucc" group.

It knows nothing of launchlib. Values differ by rank and position, so misrouted data cannot pass.
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RANKS = range(SIZE)
NEXT, PREVIOUS, LAST = (RANK + 1) % SIZE, (RANK - 1) % SIZE, SIZE - 1
PATIENCE = timedelta(seconds=60)
SHORT = timedelta(seconds=0.3)

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
UNREDUCIBLE = [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn]
FOLDS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def data(rank, dtype=torch.float32, shape=(3, 4), part=0):
    """Small whole numbers, so that every order of reduction gives the same floats."""
    values = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(100 * rank + part))
    if dtype == torch.bool:
        return values > 0
    return (values + 1j * values.flip(0) if dtype.is_complex else values).to(dtype)


def blank(dtype=torch.float32, shape=(3, 4)):
    return data(99, dtype, shape)


def reduced(tensors, op="SUM"):
    result, *others = tensors
    for tensor in others:
        result = FOLDS[op](result, tensor)
    if op == "AVG" and result.is_complex():
        return torch.complex(result.real / len(tensors), result.imag / len(tensors))
    return result / len(tensors) if op == "AVG" else result


def same(actual, expected, what=""):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            same(*pair, what)
    else:
        assert actual.dtype == expected.dtype, what
        assert torch.equal(actual, expected), f"{what}: {actual} != {expected}"


@contextlib.contextmanager
def raises(kind, *words):
    try:
        yield
    except kind as error:
        assert all(word in str(error) for word in words), f"{words} not in {error}"
    else:
        raise AssertionError(f"no {kind.__name__} with {words}")


def until(condition):
    deadline = time.monotonic() + PATIENCE.total_seconds()
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def plain(tensor):
    return tensor


def transposed(tensor):
    return tensor.t().contiguous().t()


def gapped(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def conjugated(tensor):
    return tensor.conj().resolve_conj().conj()


def _move(dtype, lay, shape, roots):
    what = f"{dtype} {lay.__name__} {shape}"
    wide = (shape[0] * SIZE, *shape[1:])

    def of(rank, part=0):
        return data(rank, dtype, shape, part)

    def empty(shape=shape):
        return lay(blank(dtype, shape))

    for root in roots:
        tensor = lay(of(RANK))
        dist.broadcast(tensor, root)
        same(tensor, of(root), f"broadcast {what}")
        outputs = [empty() for _ in RANKS] if root == RANK else None
        dist.gather(lay(of(RANK)), outputs, root)
        if root == RANK:
            same(outputs, [of(r) for r in RANKS], f"gather {what}")
        tensor = empty()
        dist.scatter(tensor, [lay(of(root, r)) for r in RANKS] if root == RANK else None, root)
        same(tensor, of(root, RANK), f"scatter {what}")

    outputs, whole = [empty() for _ in RANKS], empty(wide)
    dist.all_gather(outputs, lay(of(RANK)))
    same(outputs, [of(r) for r in RANKS], f"all_gather {what}")
    dist.all_gather_into_tensor(whole, lay(of(RANK)))
    same(whole, torch.cat([of(r) for r in RANKS]), f"all_gather_into_tensor {what}")
    dist.all_to_all(outputs, [lay(of(RANK, r + 1)) for r in RANKS])
    same(outputs, [of(r, RANK + 1) for r in RANKS], f"all_to_all {what}")
    dist.all_to_all_single(whole, lay(torch.cat([of(RANK, r + 1) for r in RANKS])))
    same(whole, torch.cat([of(r, RANK + 1) for r in RANKS]), f"all_to_all_single {what}")
    if SIZE > 1:
        tensor, sending = empty(), dist.isend(lay(of(RANK)), NEXT)
        dist.recv(tensor, PREVIOUS)
        sending.wait()
        same(tensor, of(PREVIOUS), f"recv {what}")


def _reduce(dtype, name, lay, shape, roots):
    what, op = f"{name} {dtype} {lay.__name__} {shape}", getattr(ReduceOp, name)
    expected = reduced([data(r, dtype, shape) for r in RANKS], name)
    tensor = lay(data(RANK, dtype, shape))
    dist.all_reduce(tensor, op)
    same(tensor, expected, f"all_reduce {what}")
    for root in roots:
        tensor = lay(data(RANK, dtype, shape))
        dist.reduce(tensor, root, op)
        same(tensor, expected if root == RANK else data(RANK, dtype, shape), f"reduce {what}")

    expected = reduced([data(r, dtype, shape, RANK) for r in RANKS], name)
    parts = [data(RANK, dtype, shape, r) for r in RANKS]
    tensor = lay(blank(dtype, shape))
    dist.reduce_scatter(tensor, [lay(part) for part in parts], op)
    same(tensor, expected, f"reduce_scatter {what}")
    tensor, whole = lay(blank(dtype, shape)), lay(torch.cat(parts))
    dist.reduce_scatter_tensor(tensor, whole, op)
    same([tensor, whole], [expected, torch.cat(parts)], f"reduce_scatter_tensor {what}")


def _supports(dtype, name):
    if dtype in COMPLEX:
        return name in ("SUM", "AVG")
    return name != "AVG" if dtype in INTEGERS else dtype in FLOATS and not name.startswith("B")


def every_collective():
    """From nothing to sizes at which UCC and UCX change algorithm, with every root."""
    dist.barrier()
    for shape in (0,), (1,), (7,), (1500,), (100_003,):
        _move(torch.float32, plain, shape, RANKS)
        _reduce(torch.float32, "SUM", plain, shape, RANKS)


def every_dtype_and_operation():
    for dtype in INTEGERS + FLOATS + COMPLEX + UNREDUCIBLE:
        _move(dtype, plain, (3, 4), [LAST])
        for name in FOLDS:
            if _supports(dtype, name):
                _reduce(dtype, name, plain, (67,), [LAST])
            else:
                with raises(NotImplementedError, "ucc", "reduce", f"ReduceOp.{name}", str(dtype)):
                    dist.reduce(torch.zeros(2, dtype=dtype), 0, getattr(ReduceOp, name))


def reductions_match_gloo():
    gloo, compared = dist.new_group(backend="gloo"), 0
    # gloo has no int16.
    for dtype in [dtype for dtype in INTEGERS + FLOATS + COMPLEX if dtype != torch.int16]:
        for name in [name for name in FOLDS if _supports(dtype, name)]:
            ours, theirs = data(RANK, dtype, (67,)), data(RANK, dtype, (67,))
            dist.all_reduce(ours, getattr(ReduceOp, name))
            dist.all_reduce(theirs, getattr(ReduceOp, name), gloo)
            if dtype == torch.bool:  # gloo can leave a byte other than 0 and 1 in a bool
                theirs = theirs.view(torch.uint8) != 0
            same(ours, theirs, f"{name} {dtype}")
            compared += 1
    assert compared == 59
    dist.destroy_process_group(gloo)


def every_layout():
    for dtype, lay in (torch.int32, transposed), (torch.float16, gapped), (torch.float32, gapped):
        _move(dtype, lay, (3, 4), [LAST])
        _reduce(dtype, "SUM", lay, (3, 4), [LAST])

    tensor = conjugated(data(RANK, torch.complex64)) if RANK == 0 else blank(torch.complex64)
    dist.group.WORLD.broadcast([tensor]).wait()
    same(tensor, data(0, torch.complex64))

    matrix = data(RANK)
    dist.all_reduce(matrix[:, 1])
    expected = data(RANK)
    expected[:, 1] = reduced([data(r) for r in RANKS])[:, 1]
    same(matrix, expected, "the rest of a view's base is left alone")

    scalar, scalars = torch.tensor(RANK + 1.0), [torch.tensor(0.0) for _ in RANKS]
    dist.all_gather(scalars, scalar)
    same(torch.stack(scalars), torch.arange(SIZE) + 1.0)

    parameter = torch.nn.Parameter(transposed(data(RANK)))
    with torch.inference_mode():
        inferred = transposed(data(RANK))
    for tensor in parameter, inferred:
        dist.all_reduce(tensor, ReduceOp.AVG, async_op=True).get_future().wait()
        same(tensor, reduced([data(r) for r in RANKS], "AVG"))


def input_inside_output():
    parts = [data(RANK, shape=(5000,), part=r) for r in RANKS]
    whole = torch.cat(parts)
    dist.all_to_all_single(whole, whole)
    same(whole, torch.cat([data(r, shape=(5000,), part=RANK) for r in RANKS]))
    whole = torch.cat(parts)
    dist.all_gather_into_tensor(whole, whole.chunk(SIZE)[RANK])
    same(whole, torch.cat([data(r, shape=(5000,), part=r) for r in RANKS]))
    whole = torch.cat(parts)
    dist.reduce_scatter_tensor(whole.chunk(SIZE)[RANK], whole)
    same(whole.chunk(SIZE)[RANK], reduced([data(r, shape=(5000,), part=RANK) for r in RANKS]))


def uneven_all_to_all():
    # In the second pattern rank 0 neither sends nor receives.
    for rows in (lambda src, dst: (src + 2 * dst) % 3), (lambda src, dst: src * dst * 3000):
        inputs = [data(RANK, shape=(rows(RANK, r), 2), part=r) for r in RANKS]
        expected = [data(r, shape=(rows(r, RANK), 2), part=RANK) for r in RANKS]
        outputs = [blank(shape=tensor.shape) for tensor in expected]
        whole = torch.cat(outputs)
        dist.all_to_all(outputs, inputs)
        same(outputs, expected)
        dist.all_to_all_single(whole, torch.cat(inputs), list(map(len, expected)), list(map(len, inputs)))
        same(whole, torch.cat(expected))


def float_sums_are_identical_on_all_ranks():
    for count in 100, 50_000:
        tensor = torch.randn(count, generator=torch.Generator().manual_seed(RANK))
        dist.all_reduce(tensor)
        copies = [torch.empty(count) for _ in RANKS]
        dist.all_gather(copies, tensor)
        same(copies, [tensor] * SIZE)


def objects():
    gathered = [None] * SIZE
    dist.all_gather_object(gathered, {"text": "é" * RANK})
    assert gathered == [{"text": "é" * r} for r in RANKS]
    dist.gather_object([RANK] * RANK, gathered if RANK == LAST else None, LAST)
    assert RANK != LAST or gathered == [[r] * r for r in RANKS]
    box = [f"from {RANK}"]
    dist.broadcast_object_list(box, LAST)
    assert box == [f"from {LAST}"]
    dist.scatter_object_list(box, [(RANK, r) for r in RANKS], LAST)
    assert box == [(LAST, RANK)]
    if SIZE > 1 and RANK == 0:
        dist.send_object_list(["hello"], 1)
    elif RANK == 1:
        dist.recv_object_list(box, 0)
        assert box == ["hello"]


def async_work_and_futures():
    tensors = [transposed(data(RANK, part=i)) for i in range(20)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    until(works[-1].is_completed)  # with nobody waiting
    assert all(work.wait() for work in reversed(works))
    same(tensors, [reduced([data(r, part=i) for r in RANKS]) for i in range(20)])
    same(works[0].result(), tensors[:1])

    def reduce_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    chained = dist.all_reduce(data(RANK), async_op=True).get_future().then(reduce_again)
    same(chained.wait(), reduced([data(r) for r in RANKS]) * SIZE)

    first, second = data(RANK), data(RANK, part=1)
    dist.all_reduce_coalesced([first, second])
    same([first, second], [reduced([data(r, part=i) for r in RANKS]) for i in (0, 1)])


def functional_collectives():
    """These reach the group from C++, by its name."""
    ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    same(ops.wait_tensor(ops.all_reduce(data(RANK), "sum", name)), reduced([data(r) for r in RANKS]))
    gathered = ops.wait_tensor(ops.all_gather_into_tensor(data(RANK), SIZE, name))
    same(gathered, torch.cat([data(r) for r in RANKS]))
    same(ops.wait_tensor(ops.reduce_scatter_tensor(gathered, "sum", SIZE, name)), data(RANK) * SIZE)


def tags_and_order():
    group = dist.new_group()  # its first collectives use small tags of their own
    tags = [*range(12), 32759, 32760, 32761, 32767]
    works = [dist.isend(data(RANK, part=tag), NEXT, group, tag) for tag in tags]
    for _ in range(12):
        tensor = data(RANK, part=50)
        dist.all_reduce(tensor, group=group)
        same(tensor, reduced([data(r, part=50) for r in RANKS]))
    for tag in reversed(tags):
        dist.recv(tensor, PREVIOUS, group, tag)
        same(tensor, data(PREVIOUS, part=tag))
    for work in works:
        work.wait()

    shapes = [(100_000,), (1,), (0,), (100_000,), (1,)]
    received = [blank(shape=shape) for shape in shapes]
    ops = [dist.P2POp(dist.isend, data(RANK, shape=s, part=i), NEXT) for i, s in enumerate(shapes)]
    for work in dist.batch_isend_irecv(ops + [dist.P2POp(dist.irecv, t, PREVIOUS) for t in received]):
        work.wait()
    same(received, [data(PREVIOUS, shape=s, part=i) for i, s in enumerate(shapes)])


def subgroups():
    memberships = [[0], list(RANKS)[1:] or [0], list(RANKS)[::2], list(RANKS)]
    groups = [(ranks, dist.new_group(ranks)) for ranks in memberships]
    mine = [(ranks, group, data(RANK, part=i), i) for i, (ranks, group) in enumerate(groups) if RANK in ranks]
    # Neighbours start them in opposite orders, so only separate teams can keep them apart.
    order = mine if RANK % 2 else mine[::-1]
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for _, group, tensor, _ in order]:
        work.wait()
    for ranks, group, tensor, i in mine:
        same(tensor, reduced([data(r, part=i) for r in ranks]))
        tensor = data(RANK)
        dist.broadcast(tensor, ranks[-1], group)
        same(tensor, data(ranks[-1]))
        assert dist.get_backend(group) == group.name() == "ucc"
        dist.destroy_process_group(group)
        with raises(RuntimeError, "destroyed"):
            group.barrier()


def unread_messages_die_with_their_group():
    for part in 0, 1:
        group, tensor = dist.new_group(), blank()
        dist.send(data(RANK, part=part), NEXT, group)
        if part:
            dist.recv(tensor, PREVIOUS, group)
            same(tensor, data(PREVIOUS, part=part))
        dist.barrier()
        dist.destroy_process_group(group)


def refusals():
    with raises(NotImplementedError, "all_reduce", "sparse"):
        dist.all_reduce(torch.eye(2).to_sparse())
    with raises(NotImplementedError, "broadcast", "meta tensors"):
        dist.broadcast(torch.empty(2, device="meta"), 0)
    with raises(NotImplementedError, "PREMUL_SUM"):
        dist.all_reduce(data(RANK), dist._make_nccl_premul_sum(2.0))
    with raises(NotImplementedError, "any source"):
        dist.recv(blank())
    for tag in -1, 32768:
        with raises(NotImplementedError, f"tag {tag}"):
            dist.send(blank(), NEXT, tag=tag)
    with raises(ValueError, "its own peer"):
        dist.isend(blank(), RANK)
    with raises(ValueError, f"no rank {SIZE}"):
        dist.broadcast(blank(), SIZE)
    with raises(ValueError, "one tensor for each"):
        dist.all_gather([blank()] * (SIZE + 1), blank())
    with raises(ValueError, "12 elements"):
        dist.all_gather([blank(shape=(2,))] * SIZE, blank())
    with raises(ValueError, f"{SIZE} x 12"):
        dist.all_gather_into_tensor(blank(), blank())
    with raises(ValueError, "mix"):
        dist.all_gather_into_tensor(blank(torch.int32, (SIZE,)), blank(shape=(1,)))
    with raises(ValueError, "cannot split"):
        dist.all_to_all_single(blank(shape=(SIZE + 1,)), blank(shape=(SIZE + 1,)))
    dist.barrier()  # a refusal leaves the group usable


def _model():
    torch.manual_seed(RANK)
    return torch.nn.Sequential(torch.nn.Linear(4, 300), torch.nn.Tanh(), torch.nn.Linear(300, 1))


def ddp():
    gloo = dist.new_group(backend="gloo")
    for options in {}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}:
        trained = []
        for group in None, gloo:
            model = torch.nn.parallel.DistributedDataParallel(
                _model(), process_group=group, bucket_cap_mb=0.001, **options
            )
            for step in range(3):
                model.zero_grad()
                model(data(RANK, part=step)).square().mean().backward()
                for parameter in model.parameters():
                    parameter.data -= 0.001 * parameter.grad
            trained.append(torch.cat([parameter.detach().flatten() for parameter in model.parameters()]))
        assert torch.allclose(*trained, atol=1e-6)
    dist.destroy_process_group(gloo)

    group = dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(_model(), process_group=group)
    loss = model(data(RANK)).sum()
    group.set_timeout(SHORT)
    if RANK == 0:
        with raises(RuntimeError, "all_reduce on rank 0", "timed out"):
            loss.backward()
    dist.barrier()


def timeouts():
    """Rank 1 stays away. The reduction matters most: libucc's own timeout calls it a success."""
    waits = [lambda work: work.wait(), lambda work: work.get_future().wait()]
    for wait in waits:
        group = dist.new_group()
        group.set_timeout(SHORT)
        if RANK == 0:
            with raises(RuntimeError, "all_reduce on rank 0", "timed out after 0.3 s"):
                wait(dist.all_reduce(data(RANK), group=group, async_op=True))
            with raises(RuntimeError, "barrier", "earlier all_reduce"):
                dist.barrier(group)
        dist.barrier()
        dist.destroy_process_group(group)

    group, tensor = dist.new_group(), blank()
    if RANK == 0:
        work = dist.irecv(tensor, 1, group)
        with raises(RuntimeError, "timed out"):
            work.wait(SHORT)
        assert not work.is_completed()
        dist.barrier()
        work.wait()
        same(tensor, data(1))
        group.set_timeout(SHORT)
        with raises(RuntimeError, "recv on rank 0", "timed out"):
            dist.recv(tensor, 1, group)
    else:
        dist.barrier()
        dist.send(data(1), 0, group)
    dist.barrier()


def the_timeout_given_at_creation_holds():
    group = dist.new_group(timeout=timedelta(seconds=2))
    if RANK == 0:
        with raises(RuntimeError, "timed out after 2 s"):
            dist.barrier(group)
    dist.barrier()


def a_rank_never_joins():
    if RANK == 0:
        with raises(RuntimeError, "Ranks [1] of the group never joined"):
            dist.new_group(timeout=SHORT)
    else:
        dist.new_group([0])  # joins nothing, but keeps torch's numbering of groups in step
    dist.barrier()


@contextlib.contextmanager
def _variable(name, value):
    before = dict(os.environ)
    os.environ[name] = value
    yield
    os.environ.clear()
    os.environ.update(before)


def sizes_that_disagree():
    """libucc calls a message that did not fit a success."""
    with _variable("TORCH_UCC_SHARED_COMM", "0"):
        for call in "short send", "long send", "broadcast":
            group = dist.new_group()
            if RANK == 0:
                dist.barrier()  # the receive is posted by now
                tensor = data(0, shape=(2 if call == "short send" else 8,))
                dist.broadcast(tensor, 0, group) if call == "broadcast" else dist.send(tensor, 1, group)
            else:
                tensor = blank(shape=(4,))
                if call == "broadcast":
                    work = dist.broadcast(tensor, 0, group, async_op=True)
                else:
                    work = dist.irecv(tensor, 0, group)
                dist.barrier()
                with raises(Exception, "sent 8 bytes" if call == "short send" else "different sizes"):
                    work.wait()
            dist.barrier()

        # The same, for a message that is there before its receive.
        group = dist.new_group()
        if RANK == 0:
            dist.broadcast(data(0, shape=(8,)), 0, group)
        dist.barrier()
        if RANK == 1:
            with raises(RuntimeError, "broadcast"):
                dist.broadcast(blank(shape=(4,)), 0, group)
        dist.barrier()


def a_broken_transfer_fails_bystanders_too():
    """The last rank sends too much. Of four ranks at radix 2, one hears from it only through another."""
    with _variable("TORCH_UCC_SHARED_COMM", "0"):
        group = dist.new_group()
    group.set_timeout(SHORT)
    if RANK == LAST:
        dist.barrier()
    work = dist.all_reduce(torch.ones(8 if RANK == LAST else 4), group=group, async_op=True)
    if RANK != LAST:
        dist.barrier()
    with raises(RuntimeError, "all_reduce"):
        work.wait()
    dist.barrier()


def _epoll_count():
    """Only epoll instances: sockets come and go as UCX connects."""
    return sum("eventpoll" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())


def sharing_switch():
    """A context of its own shows as more epoll instances."""
    before = _epoll_count()
    dist.new_group()
    assert _epoll_count() == before
    dist.barrier()
    with _variable("TORCH_UCC_SHARED_COMM", "0"):
        dist.destroy_process_group(dist.new_group())
        with_own_context = _epoll_count()
        assert with_own_context > before
        for _ in range(3):
            dist.destroy_process_group(dist.new_group())
        assert _epoll_count() <= with_own_context
    with _variable("TORCH_UCC_SHARED_COMM", "true"), raises(ValueError, "TORCH_UCC_SHARED_COMM", "0 or 1"):
        dist.new_group()


def destroy_and_start_again():
    # One store for every round, as under torchrun.
    store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
    for part in range(3):
        tensor = data(RANK, part=part)
        work = dist.all_reduce(tensor, async_op=True)
        dist.destroy_process_group()
        assert work.is_completed()
        same(tensor, reduced([data(r, part=part) for r in RANKS]))
        assert "launchlib-ucc" not in [thread.name for thread in threading.enumerate()]
        dist.init_process_group("ucc", store=store, rank=RANK, world_size=SIZE, timeout=PATIENCE)


def the_process_is_left_as_it_was():
    caught = int(Path("/proc/self/status").read_text().split("SigCgt:")[1].split()[0], 16)
    assert not caught >> (signal.SIGHUP - 1) & 1
    assert "UCX_DEBUG_SIGNO" not in os.environ
    pid = os.fork()
    if pid == 0:
        with raises(RuntimeError, "forked"):
            dist.barrier()
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


def barrier_only():
    dist.barrier()


def destroy():
    dist.destroy_process_group()


def exit_with_work_in_flight():
    dist.irecv(blank(), PREVIOUS, tag=5)
    tensor = data(RANK, shape=(100_000,))
    work = dist.all_reduce(tensor, async_op=True)
    work.get_future().then(lambda future: future.value())
    if RANK == LAST:
        work.wait()
        same(tensor, reduced([data(r, shape=(100_000,)) for r in RANKS]))


def a_peer_dies():
    """Over TCP, libucc calls the large reduction a success."""
    with _variable("TORCH_UCC_SHARED_COMM", "0"):  # or the first failure could close the second group
        groups = [dist.new_group() for _ in range(2)]
    pids = [None] * SIZE
    dist.all_gather_object(pids, os.getpid())
    if RANK == LAST:
        print("passed a_peer_dies", flush=True)
        os._exit(0)  # with a status of 0, so that nothing stops the survivor
    until(lambda: not Path(f"/proc/{pids[LAST]}/fd/1").exists())
    for group, count in zip(groups, (4, 1_000_000), strict=True):
        group.set_timeout(SHORT)
        with raises(RuntimeError, "ucc: all_reduce on rank 0"):
            dist.all_reduce(torch.ones(count), group=group)


if __name__ == "__main__":
    faulthandler.enable()
    warnings.simplefilter("ignore", FutureWarning)  # the older names of calls work on more releases
    torch.set_num_threads(1)
    dist.init_process_group("ucc", timeout=PATIENCE)
    for check in sys.argv[1:]:
        globals()[check]()
        ctypes.CDLL(None).fflush(None)  # UCC's trace goes through C's buffer
        print(f"passed {check}", flush=True)
