"""Right results for every dtype, operation, layout and size, or a refusal by name."""

import torch
import torch.distributed as dist
from common import (
    COMPLEX,
    FLOATS,
    FOLDS,
    INTEGERS,
    LAST,
    NEXT,
    PREVIOUS,
    RANK,
    RANKS,
    SIZE,
    UNREDUCIBLE,
    blank,
    data,
    raises,
    reduced,
    same,
    transposed,
)
from torch.distributed import ReduceOp


def plain(tensor):
    return tensor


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


def split_sizes_of_every_kind():
    """As gloo takes them. The bytes of a part overflow an int8."""
    import numpy

    rows = [100 + RANK + r for r in RANKS]
    sent = torch.cat([data(RANK, shape=(rows[r], 2), part=r) for r in RANKS])
    expected = torch.cat([data(r, shape=(rows[r], 2), part=RANK) for r in RANKS])
    gloo = dist.new_group(backend="gloo")
    for sizes in tuple(rows), numpy.array(rows), list(numpy.array(rows, "int8")):
        for group in gloo, None:
            received = blank(shape=expected.shape)
            dist.all_to_all_single(received, sent, sizes, sizes, group)
            same(received, expected)
    dist.destroy_process_group(gloo)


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


def functional_collectives():
    """These reach the group from C++, by its name."""
    ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    same(ops.wait_tensor(ops.all_reduce(data(RANK), "sum", name)), reduced([data(r) for r in RANKS]))
    gathered = ops.wait_tensor(ops.all_gather_into_tensor(data(RANK), SIZE, name))
    same(gathered, torch.cat([data(r) for r in RANKS]))
    same(ops.wait_tensor(ops.reduce_scatter_tensor(gathered, "sum", SIZE, name)), data(RANK) * SIZE)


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
