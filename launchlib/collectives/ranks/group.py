"""One face for torch.distributed and mpi4py, so that each check is written once."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

Buffer = Any  # A flat tensor or array.
Handle = Any
Blocks = Sequence[tuple[Sequence[int], int]]  # Each is a pattern, repeated up to a count of elements.


class _Member:
    """Without ``is_blocking``, a collective returns a handle for ``wait``."""

    rank: int
    size: int
    is_blocking = True

    @contextlib.contextmanager
    def without_blocking(self) -> Iterator[None]:
        self.is_blocking = False
        try:
            yield
        finally:
            self.is_blocking = True


class TorchGroup(_Member):
    def __init__(self, group: Any = None) -> None:
        import torch
        import torch.distributed

        self.torch: Any = torch
        self.dist: Any = torch.distributed
        self.native = group
        self.rank, self.size = self.dist.get_rank(group), self.dist.get_world_size(group)
        # Of "cpu:gloo,cuda:nccl", nccl is the one that was asked for.
        self.backend = str(self.dist.get_backend(group)).rpartition(":")[2]
        devices = getattr(self.dist.Backend, "backend_capability", {}).get(self.backend, ["cpu"])
        self.device = "cuda" if "cpu" not in devices or self.backend == "smddp" else "cpu"
        # torch 2.13 has new names for some calls; the old ones work on every release.
        warnings.filterwarnings("ignore", category=FutureWarning)

    def buffer(self, blocks: Blocks, dtype: str) -> Buffer:
        options = {"dtype": getattr(self.torch, dtype), "device": self.device}
        parts = [self.torch.tensor(row, **options).repeat(n // len(row) + 1)[:n] for row, n in blocks]
        return self.torch.cat(parts)

    def are_equal(self, one: Buffer, other: Buffer) -> bool:
        return bool(self.torch.equal(one, other))

    def _run(self, name: str, *arguments: Any) -> Handle:
        return getattr(self.dist, name)(*arguments, group=self.native, async_op=not self.is_blocking)

    def _world_rank(self, rank: int) -> int:
        return rank if self.native is None else int(self.dist.get_global_rank(self.native, rank))

    def _parts(self, whole: Buffer, owner: int | None = None) -> list[Buffer] | None:
        return list(whole.chunk(self.size)) if owner in (None, self.rank) else None

    def barrier(self) -> Handle:
        return self._run("barrier")

    def broadcast(self, data: Buffer, root: int) -> Handle:
        return self._run("broadcast", data, self._world_rank(root))

    def reduce(self, data: Buffer, op: str, root: int) -> Handle:
        return self._run("reduce", data, self._world_rank(root), getattr(self.dist.ReduceOp, op))

    def all_reduce(self, data: Buffer, op: str) -> Handle:
        return self._run("all_reduce", data, getattr(self.dist.ReduceOp, op))

    def all_gather(self, output: Buffer, data: Buffer) -> Handle:
        return self._run("all_gather", self._parts(output), data)

    def all_gather_into_tensor(self, output: Buffer, data: Buffer) -> Handle:
        return self._run("all_gather_into_tensor", output, data)

    def gather(self, output: Buffer, data: Buffer, root: int) -> Handle:
        return self._run("gather", data, self._parts(output, root), self._world_rank(root))

    def scatter(self, output: Buffer, data: Buffer, root: int) -> Handle:
        return self._run("scatter", output, self._parts(data, root), self._world_rank(root))

    def reduce_scatter(self, output: Buffer, data: Buffer) -> Handle:
        return self._run("reduce_scatter", output, self._parts(data))

    def reduce_scatter_tensor(self, output: Buffer, data: Buffer) -> Handle:
        return self._run("reduce_scatter_tensor", output, data)

    def all_to_all(self, output: Buffer, data: Buffer) -> Handle:
        return self._run("all_to_all", self._parts(output), self._parts(data))

    def all_to_all_single(self, output: Buffer, data: Buffer) -> Handle:
        return self._run("all_to_all_single", output, data)

    def all_to_all_uneven(self, output: Buffer, data: Buffer, taken: list[int], given: list[int]) -> Handle:
        return self._run("all_to_all_single", output, data, taken, given)

    def send(self, data: Buffer, peer: int) -> Handle:
        send = self.dist.send if self.is_blocking else self.dist.isend
        return send(data, self._world_rank(peer), self.native)

    def recv(self, output: Buffer, peer: int) -> Handle:
        recv = self.dist.recv if self.is_blocking else self.dist.irecv
        return recv(output, self._world_rank(peer), self.native)

    def exchange(self, data: Buffer, target: int, output: Buffer, source: int) -> list[Handle]:
        """As one batch, because NCCL runs separate calls in turn, and a ring of those would never end."""
        calls = (self.dist.isend, data, target), (self.dist.irecv, output, source)
        batch = [self.dist.P2POp(*call, self._world_rank(peer), self.native) for *call, peer in calls]
        return list(self.dist.batch_isend_irecv(batch))

    def wait(self, handle: Handle) -> None:
        handle.wait()

    def is_complete(self, handle: Handle) -> bool:
        return bool(handle.is_completed())

    def synchronize(self) -> None:
        """On a GPU, a call returns as soon as its work is queued."""
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def subgroup(self, ranks: list[int], timeout: float | None = None) -> TorchGroup | None:
        """All ranks call it. Those outside of the new group get None."""
        options = {} if timeout is None else {"timeout": timedelta(seconds=timeout)}
        group = self.dist.new_group(ranks, **options)
        return TorchGroup(group) if self.rank in ranks else None

    def close(self) -> None:
        self.dist.destroy_process_group(self.native)


class Mpi4pyGroup(_Member):
    """What torch does with a list of tensors is done with MPI's calls that take a count for each rank."""

    def __init__(self, comm: Any = None) -> None:
        import numpy
        from mpi4py import MPI

        self._numpy: Any = numpy
        self._mpi: Any = MPI
        self._comm: Any = MPI.COMM_WORLD if comm is None else comm
        self.rank, self.size = self._comm.Get_rank(), self._comm.Get_size()
        if comm is None and self.size != int(os.environ["WORLD_SIZE"]):
            raise RuntimeError(
                f"mpi4py sees {self.size} of the {os.environ['WORLD_SIZE']} ranks, as it does when it has "
                "loaded another MPI than mpirun's. Set MPI4PY_LIBMPI, or choose another Mpirun(program=...)"
            )

    def buffer(self, blocks: Blocks, dtype: str) -> Buffer:
        if dtype in ("float16", "bfloat16"):
            raise NotImplementedError("standard MPI has no 16-bit floats")
        numpy = self._numpy
        return numpy.concatenate([numpy.tile(numpy.array(r, dtype), n // len(r) + 1)[:n] for r, n in blocks])

    def are_equal(self, one: Buffer, other: Buffer) -> bool:
        return bool(self._numpy.array_equal(one, other))

    def _run(self, name: str, *arguments: Any) -> Handle:
        return getattr(self._comm, name if self.is_blocking else f"I{name.lower()}")(*arguments)

    def _op(self, name: str) -> Any:
        return getattr(self._mpi, "PROD" if name == "PRODUCT" else name)

    def _counts(self, whole: Buffer) -> list[int]:
        return [len(whole) // self.size] * self.size

    def barrier(self) -> Handle:
        return self._run("Barrier")

    def broadcast(self, data: Buffer, root: int) -> Handle:
        return self._run("Bcast", data, root)

    def reduce(self, data: Buffer, op: str, root: int) -> Handle:
        buffers = (self._mpi.IN_PLACE, data) if root == self.rank else (data, None)
        return self._run("Reduce", *buffers, self._op(op), root)

    def all_reduce(self, data: Buffer, op: str) -> Handle:
        return self._run("Allreduce", self._mpi.IN_PLACE, data, self._op(op))

    def all_gather(self, output: Buffer, data: Buffer) -> Handle:
        return self._run("Allgatherv", data, [output, self._counts(output)])

    def all_gather_into_tensor(self, output: Buffer, data: Buffer) -> Handle:
        return self._run("Allgather", data, output)

    def gather(self, output: Buffer, data: Buffer, root: int) -> Handle:
        return self._run("Gather", data, output, root)

    def scatter(self, output: Buffer, data: Buffer, root: int) -> Handle:
        return self._run("Scatter", data, output, root)

    def reduce_scatter(self, output: Buffer, data: Buffer) -> Handle:
        return self._run("Reduce_scatter", data, output, self._counts(data))

    def reduce_scatter_tensor(self, output: Buffer, data: Buffer) -> Handle:
        return self._run("Reduce_scatter_block", data, output)

    def all_to_all(self, output: Buffer, data: Buffer) -> Handle:
        return self.all_to_all_uneven(output, data, self._counts(output), self._counts(data))

    def all_to_all_single(self, output: Buffer, data: Buffer) -> Handle:
        return self._run("Alltoall", data, output)

    def all_to_all_uneven(self, output: Buffer, data: Buffer, taken: list[int], given: list[int]) -> Handle:
        return self._run("Alltoallv", [data, given], [output, taken])

    def send(self, data: Buffer, peer: int) -> Handle:
        return self._run("Send", data, peer)

    def recv(self, output: Buffer, peer: int) -> Handle:
        return self._run("Recv", output, peer)

    def exchange(self, data: Buffer, target: int, output: Buffer, source: int) -> list[Handle]:
        return [self._comm.Isend(data, target), self._comm.Irecv(output, source)]

    def wait(self, handle: Handle) -> None:
        handle.Wait()

    def is_complete(self, handle: Handle) -> bool:
        return bool(handle.Test())

    def synchronize(self) -> None:
        pass

    def subgroup(self, ranks: list[int]) -> Mpi4pyGroup | None:
        comm = self._comm.Split(0 if self.rank in ranks else self._mpi.UNDEFINED, self.rank)
        return Mpi4pyGroup(comm) if self.rank in ranks else None

    def close(self) -> None:
        self._comm.Free()


Group = TorchGroup | Mpi4pyGroup


def world(api: str) -> Group:
    return Mpi4pyGroup() if api == "mpi4py" else TorchGroup()


def mpi_has_ucc() -> bool:
    Mpi4pyGroup()  # Starts MPI, which loads its components.
    with open("/proc/self/maps", "rb") as maps:
        return b"/libucc." in maps.read()


def refusal(error: Exception) -> str | None:
    """The reason, if the error says that the backend lacks a feature."""
    text = str(error).strip().partition("\n")[0]
    is_refusal = isinstance(error, NotImplementedError) or any(
        words in text.lower() for words in ("not support", "unsupported", "not implemented")
    )
    return (text or "not implemented") if is_refusal else None
