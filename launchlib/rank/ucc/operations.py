"""Turns torch's tensors into arguments for libucc, or refuses them. Nothing here communicates.

Only reductions are typed. Everything else moves bytes, and so works for any dtype.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor

from . import abi

_DATATYPES = {
    torch.int8: abi.Datatype.INT8,
    torch.int16: abi.Datatype.INT16,
    torch.int32: abi.Datatype.INT32,
    torch.int64: abi.Datatype.INT64,
    torch.uint8: abi.Datatype.UINT8,
    torch.float32: abi.Datatype.FLOAT32,
    torch.float64: abi.Datatype.FLOAT64,
}
_ARITHMETIC = {"SUM": abi.Op.SUM, "PRODUCT": abi.Op.PROD, "MIN": abi.Op.MIN, "MAX": abi.Op.MAX}
_INTEGER_OPS = {**_ARITHMETIC, "BAND": abi.Op.BAND, "BOR": abi.Op.BOR, "BXOR": abi.Op.BXOR}
_FLOAT_OPS = {**_ARITHMETIC, "AVG": abi.Op.SUM}
_COMPLEX_OPS = {"SUM": abi.Op.SUM, "AVG": abi.Op.SUM}

# For each dtype: the dtype that libucc reduces in its place, and the operations.
_REDUCTIONS = {
    **{dtype: (dtype, _FLOAT_OPS if dtype.is_floating_point else _INTEGER_OPS) for dtype in _DATATYPES},
    # libucc returns float16 unreduced, as a success.
    torch.float16: (torch.float32, _FLOAT_OPS),
    torch.bfloat16: (torch.float32, _FLOAT_OPS),
    # A sum of bools is their "or"; counting them in a byte would wrap at 256 ranks.
    torch.bool: (torch.uint8, {**_INTEGER_OPS, "SUM": abi.Op.MAX}),
    torch.complex64: (torch.complex64, _COMPLEX_OPS),
    torch.complex128: (torch.complex128, _COMPLEX_OPS),
}


def _nbytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _bytes(tensor: Tensor) -> abi.Buffer:
    return abi.Buffer(abi.BufferInfo(tensor.data_ptr(), _nbytes(tensor), abi.Datatype.UINT8))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _numbers(tensor: Tensor) -> abi.Buffer:
    tensor = _real(tensor)
    return abi.Buffer(abi.BufferInfo(tensor.data_ptr(), tensor.numel(), _DATATYPES[tensor.dtype]))


def _is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds just its values, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


class Operation:
    """One call on a group: its requests to libucc, the memory they use, and what remains to do after them."""

    def __init__(self, name: str, rank: int, size: int) -> None:
        self.name, self._rank, self._size = name, rank, size
        self.requests: list[abi.CollArgs] = []
        self.outputs: list[Tensor] = []
        self.is_point_to_point = self.is_barrier = False
        self.piece: tuple[Sequence[int], object] = (), ""  # The shape and dtype of one rank's part.
        self._memory: list[Any] = []
        self._last_steps: list[Callable[[], object]] = []

    @property
    def needs_confirmation(self) -> bool:
        """Whether a barrier must follow, which only ranks whose transfers all succeeded will enter.

        After a failed receive libucc passes the garbage on, and a third rank would see nothing amiss.
        """
        return self.is_barrier or (self._size > 2 and not self.is_point_to_point)

    def finish(self) -> None:
        """Bring the results into the caller's tensors."""
        if self._last_steps:
            # This mode may write to parameters and to inference tensors alike, from any thread.
            with torch.inference_mode():
                for step in self._last_steps:
                    step()

    # The collectives

    def barrier(self) -> Operation:
        """Only a confirmation, of all the group's earlier collectives."""
        self.is_barrier = True
        return self

    def broadcast(self, tensor: Tensor, root: int) -> Operation:
        self._accept([tensor])
        buffer = self._input(tensor) if self._rank == root else self._output(tensor)
        self.outputs = [tensor]
        return self._request(abi.Coll.BCAST, src=_bytes(buffer), root=self._member(root))

    def all_reduce(self, tensor: Tensor, reduce_op: Any) -> Operation:
        self._accept([tensor])
        dtype, op = self._reduction(tensor, reduce_op)
        buffer = self._input(tensor, dtype)
        self._deliver_reduced(buffer, tensor, reduce_op)
        numbers = _numbers(buffer)
        return self._request(abi.Coll.ALLREDUCE, src=numbers, dst=numbers, op=op, flags=abi.FLAG_IN_PLACE)

    def reduce(self, tensor: Tensor, reduce_op: Any, root: int) -> Operation:
        self._accept([tensor])
        dtype, op = self._reduction(tensor, reduce_op)
        source, result = self._input(tensor, dtype), self._scratch(tensor.shape, dtype)
        if self._rank == root:
            self._deliver_reduced(result, tensor, reduce_op)
        self.outputs = [tensor]
        return self._request(
            abi.Coll.REDUCE, src=_numbers(source), dst=_numbers(result), op=op, root=self._member(root)
        )

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], reduce_op: Any) -> Operation:
        self._accept([output, *inputs])
        self._one_each(inputs, like=output)
        return self.reduce_scatter_single(output, self._join(inputs), reduce_op)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, reduce_op: Any) -> Operation:
        self._accept([output, whole])
        self._holds_one_each(whole, like=output)
        dtype, op = self._reduction(output, reduce_op)
        source, result = self._input(whole, dtype), self._scratch(output.shape, dtype)
        self._deliver_reduced(result, output, reduce_op)
        return self._request(abi.Coll.REDUCE_SCATTER, src=_numbers(source), dst=_numbers(result), op=op)

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> Operation:
        self._accept([tensor, *outputs])
        self._one_each(outputs, like=tensor)
        source, result = self._input(tensor), self._joined_output(outputs)
        return self._request(abi.Coll.ALLGATHER, src=_bytes(source), dst=_bytes(result))

    def all_gather_single(self, whole: Tensor, tensor: Tensor) -> Operation:
        self._accept([tensor, whole])
        self._holds_one_each(whole, like=tensor)
        source, result = self._input(tensor), self._output(whole, reading=tensor)
        return self._request(abi.Coll.ALLGATHER, src=_bytes(source), dst=_bytes(result))

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Operation:
        self._accept([tensor, *outputs])
        result = abi.Buffer()
        if self._rank == root:
            self._one_each(outputs, like=tensor)
            result = self._parts(self._joined_output(outputs), map(_nbytes, outputs))
        source = _bytes(self._input(tensor))
        return self._request(abi.Coll.GATHERV, src=source, dst=result, root=self._member(root))

    def scatter(self, tensor: Tensor, inputs: Sequence[Tensor], root: int) -> Operation:
        self._accept([tensor, *inputs])
        source = abi.Buffer()
        if self._rank == root:
            self._one_each(inputs, like=tensor)
            source = self._parts(self._join(inputs), map(_nbytes, inputs))
        result = _bytes(self._output(tensor))
        return self._request(abi.Coll.SCATTERV, src=source, dst=result, root=self._member(root))

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Operation:
        self._accept([*outputs, *inputs])
        self._one_each(outputs)
        self._one_each(inputs)
        sent, received = [_nbytes(t) for t in inputs], [_nbytes(t) for t in outputs]
        return self._exchange(self._joined_output(outputs), received, self._join(inputs), sent)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
    ) -> Operation:
        self._accept([output, tensor])
        sent, received = self._split(tensor, input_rows), self._split(output, output_rows)
        return self._exchange(self._output(output, reading=tensor), received, self._input(tensor), sent)

    def _exchange(self, result: Tensor, received: list[int], source: Tensor, sent: list[int]) -> Operation:
        if sent[self._rank] != received[self._rank]:
            raise self._invalid(
                f"rank {self._rank} sends itself {sent[self._rank]} bytes but expects {received[self._rank]}"
            )
        # Always the uneven form: a rank whose own parts are even cannot know that its peers' are.
        return self._request(
            abi.Coll.ALLTOALLV, src=self._parts(source, sent), dst=self._parts(result, received)
        )

    def send(self, tensor: Tensor, peer: int, tag: int) -> Operation:
        self._accept([tensor])
        self.outputs = [tensor]
        length = ctypes.c_uint64(_nbytes(tensor))
        return self._transfer(length, self._input(tensor), self._rank, self._member(peer), tag)

    def recv(self, tensor: Tensor, peer: int, tag: int) -> Operation:
        self._accept([tensor])
        length = ctypes.c_uint64()

        def check_length() -> None:
            if length.value != _nbytes(tensor):
                raise self._invalid(f"rank {peer} sent {length.value} bytes to a tensor of {_nbytes(tensor)}")

        self._last_steps.append(check_length)
        return self._transfer(length, self._output(tensor), self._member(peer), self._rank, tag)

    def _transfer(self, length: ctypes.c_uint64, data: Tensor, src: int, dst: int, tag: int) -> Operation:
        """A broadcast within a pair. libucc never says how much arrived, so the length goes first."""
        if src == dst:
            raise self._invalid(f"rank {src} cannot be its own peer")
        if not 0 <= tag <= abi.MAX_TAG:
            raise self._unsupported(f"tag {tag}", f"Use a tag from 0 to {abi.MAX_TAG}.")
        self.is_point_to_point = True
        header = abi.Buffer(abi.BufferInfo(ctypes.addressof(length), 8, abi.Datatype.UINT8))
        # libucc skips an empty message, which would put a pair that disagrees on the length out of step.
        body = data if data.numel() else self._scratch((1,), torch.uint8).zero_()
        self._memory.append(length)
        pair = abi.ActiveSet(src, dst - src, 2)
        for buffer in header, _bytes(body):
            self._request(abi.Coll.BCAST, src=buffer, root=src, tag=tag, active_set=pair)
            self.requests[-1].mask |= abi.ARGS_FIELD_TAG | abi.ARGS_FIELD_ACTIVE_SET
        return self

    def _request(self, kind: abi.Coll, flags: int = 0, **fields: Any) -> Operation:
        flags |= abi.FLAG_COUNT_64BIT | abi.FLAG_DISPLACEMENTS_64BIT
        self.requests.append(abi.CollArgs(abi.ARGS_FIELD_FLAGS, kind, flags=flags, **fields))
        return self

    # Memory that libucc can use

    def _scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        buffer = torch.empty(shape, dtype=dtype, device="cpu")
        self._memory.append(buffer)
        return buffer

    def _input(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or tensor.dtype
        if tensor.dtype == dtype and _is_plain(tensor):
            self._memory.append(tensor)
            return tensor
        return self._scratch(tensor.shape, dtype).copy_(tensor.detach())

    def _output(self, tensor: Tensor, reading: Tensor | None = None) -> Tensor:
        overlaps = reading is not None and (
            reading.data_ptr() < tensor.data_ptr() + _nbytes(tensor)
            and tensor.data_ptr() < reading.data_ptr() + _nbytes(reading)
        )
        buffer = tensor if _is_plain(tensor) and not overlaps else self._scratch(tensor.shape, tensor.dtype)
        self._deliver(buffer, tensor)
        return buffer

    def _cut(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """One new buffer for all the tensors, and each one's place in it."""
        sizes = [tensor.numel() for tensor in tensors]
        whole = self._scratch((sum(sizes),), tensors[0].dtype)
        return whole, [(t, part.view(t.shape)) for t, part in zip(tensors, whole.split_with_sizes(sizes))]

    def _join(self, tensors: Sequence[Tensor]) -> Tensor:
        whole, places = self._cut(tensors)
        for tensor, place in places:
            place.copy_(tensor.detach())
        return whole

    def _joined_output(self, tensors: Sequence[Tensor]) -> Tensor:
        whole, places = self._cut(tensors)
        for tensor, place in places:
            self._deliver(place, tensor)
        return whole

    def _parts(self, tensor: Tensor, sizes: Iterable[int]) -> abi.Buffer:
        array = ctypes.c_uint64 * self._size
        counts = array(*sizes)
        offsets = array(0, *itertools.accumulate(counts[:-1]))
        self._memory += [counts, offsets]
        return abi.Buffer(info_v=abi.BufferInfoV(tensor.data_ptr(), counts, offsets, abi.Datatype.UINT8))

    def _deliver(self, buffer: Tensor, tensor: Tensor) -> None:
        self.outputs.append(tensor)
        self._memory.append(tensor)
        if buffer is not tensor:
            self._last_steps.append(lambda: tensor.detach().copy_(buffer))

    def _deliver_reduced(self, buffer: Tensor, tensor: Tensor, reduce_op: Any) -> None:
        if reduce_op.op.name == "AVG":
            total, size = _real(buffer.detach()), self._size
            self._last_steps.append(lambda: total.div_(size))
        self._deliver(buffer, tensor)

    # Refusals

    def _unsupported(self, what: str, advice: str = "Use a gloo or nccl group for this call.") -> Exception:
        return NotImplementedError(f"ucc: {self.name} does not support {what}. {advice}")

    def _invalid(self, problem: str) -> Exception:
        return ValueError(f"ucc: {self.name}: {problem}.")

    def _accept(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if not tensor.is_cpu:
                raise self._unsupported(
                    f"{tensor.device.type} tensors", "Use nccl, or a torch built with USE_UCC=1."
                )
            if tensor.layout != torch.strided:
                raise self._unsupported(f"{tensor.layout} tensors")
            if tensor.is_quantized or tensor.is_nested:
                raise self._unsupported("quantized or nested tensors")
            if tensor.numel() and not tensor.data_ptr():
                raise self._unsupported(f"a {type(tensor).__name__} with no memory of its own")
            if tensor.dtype != tensors[0].dtype:
                raise self._invalid(f"the tensors mix {tensors[0].dtype} and {tensor.dtype}")
        if tensors:
            self.piece = tensors[0].shape, tensors[0].dtype

    def _reduction(self, tensor: Tensor, reduce_op: Any) -> tuple[torch.dtype, abi.Op]:
        dtype, ops = _REDUCTIONS.get(tensor.dtype, (tensor.dtype, {}))
        name = reduce_op.op.name
        if name not in ops:
            advice = f"That dtype has {', '.join(ops)}." if ops else "Convert the tensor first."
            raise self._unsupported(f"ReduceOp.{name} on {tensor.dtype}", advice)
        return dtype, ops[name]

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise self._invalid(f"a group of {self._size} has no rank {rank}")
        return rank

    def _one_each(self, tensors: Sequence[Tensor], like: Tensor | None = None) -> None:
        if len(tensors) != self._size:
            raise self._invalid(f"expected one tensor for each of {self._size} ranks, got {len(tensors)}")
        if like is not None and any(tensor.numel() != like.numel() for tensor in tensors):
            sizes = [tensor.numel() for tensor in tensors]
            raise self._invalid(f"every tensor in the list must have {like.numel()} elements, got {sizes}")

    def _holds_one_each(self, whole: Tensor, like: Tensor) -> None:
        if whole.numel() != like.numel() * self._size:
            raise self._invalid(f"expected {self._size} x {like.numel()} elements, got {whole.numel()}")

    def _split(self, tensor: Tensor, rows: Sequence[int] | None) -> list[int]:
        """The size in bytes of each rank's part."""
        length = tensor.shape[0] if tensor.dim() else 1
        # Often a NumPy array, which has no truth value, and whose small integers overflow.
        given = [] if rows is None else [operator.index(count) for count in rows]
        parts = given or [length // self._size] * self._size
        if len(parts) != self._size or sum(parts) != length or min(parts) < 0:
            raise self._invalid(f"cannot split {length} rows among {self._size} ranks as {given or 'equals'}")
        return [part * _nbytes(tensor) // max(length, 1) for part in parts]
