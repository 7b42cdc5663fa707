"""Work in flight, tags, groups, DDP, and what the group does to its process."""

import os
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from common import (
    LAST,
    NEXT,
    PATIENCE,
    PREVIOUS,
    RANK,
    RANKS,
    SHORT,
    SIZE,
    blank,
    data,
    raises,
    reduced,
    same,
    transposed,
    until,
    variable,
)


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


def a_barrier_waits_for_earlier_work():
    """As gloo's does, so scripts use it in place of wait()."""
    tensor = torch.ones(2_000_000)
    work = dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    assert work.is_completed()
    same(tensor, torch.full_like(tensor, SIZE))


def an_interrupt_does_not_average_twice():
    interrupts = [KeyboardInterrupt()]

    class Interrupting(torch.Tensor):
        def copy_(self, other):
            if interrupts:
                raise interrupts.pop()
            return super().copy_(other)

    with dist.group.WORLD._engine.lock:  # or the progress thread could be the one to finish it
        tensor = transposed(data(RANK)).as_subclass(Interrupting)
        work = dist.all_reduce(tensor, dist.ReduceOp.AVG, async_op=True)
        with raises(KeyboardInterrupt):
            work.wait()
    with raises(RuntimeError, "all_reduce", "interrupted"):
        work.wait()
    dist.barrier()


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


def _epoll_count():
    """Only epoll instances: sockets come and go as UCX connects."""
    return sum("eventpoll" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())


def sharing_switch():
    """A context of its own shows as more epoll instances."""
    before = _epoll_count()
    dist.new_group()
    assert _epoll_count() == before
    dist.barrier()
    with variable("TORCH_UCC_SHARED_COMM", "0"):
        dist.destroy_process_group(dist.new_group())
        with_own_context = _epoll_count()
        assert with_own_context > before
        for _ in range(3):
            dist.destroy_process_group(dist.new_group())
        assert _epoll_count() <= with_own_context
    with variable("TORCH_UCC_SHARED_COMM", "true"), raises(ValueError, "TORCH_UCC_SHARED_COMM", "0 or 1"):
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
