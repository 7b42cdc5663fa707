"""Timeouts, lost peers and broken transfers must raise."""

import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from common import LAST, RANK, SHORT, SIZE, blank, data, raises, same, until, variable


def timeouts():
    """Rank 1 stays away. The reduction matters most: libucc's own timeout calls it a success."""
    waits = [lambda work: work.wait(), lambda work: work.get_future().wait()]
    for wait in waits:
        group = dist.new_group()
        group.set_timeout(SHORT)
        if RANK == 0:
            with raises(RuntimeError, "all_reduce on rank 0", "timed out after 0.3 s", "Timeout expired"):
                wait(dist.all_reduce(data(RANK), group=group, async_op=True))
            with raises(RuntimeError, "barrier", "earlier all_reduce"):
                dist.barrier(group)
        dist.barrier()
        dist.destroy_process_group(group)

    group, tensor = dist.new_group(), blank()
    if RANK == 0:
        work = dist.irecv(tensor, 1, group)
        with raises(RuntimeError, "timed out", "Timeout expired"):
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


def sizes_that_disagree():
    """libucc calls a message that did not fit a success."""
    with variable("TORCH_UCC_SHARED_COMM", "0"):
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
    with variable("TORCH_UCC_SHARED_COMM", "0"):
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


def a_peer_dies():
    """Over TCP, libucc calls the large reduction a success."""
    with variable("TORCH_UCC_SHARED_COMM", "0"):  # or the first failure could close the second group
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
