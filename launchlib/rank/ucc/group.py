"""torch's ProcessGroup interface, over libucc."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any, Sequence, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .engine import Task, get_engine
from .library import UccError
from .operations import Operation
from .record import UccRecord
from .rendezvous import Rendezvous
from .work import UccWork

T = TypeVar("T")

_OLDEST_TORCH = "2.8"  # 2.6 never tells a group that is written in Python to shut down or abort.

# torch's stubs give each method several overloads; its Python functions and C++ call only the one below.
_ProcessGroup: Any = dist.ProcessGroup


def _switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"ucc: {name} must be 0 or 1, not {value!r}.")
    return value == "1" if value else default


def _only(items: Sequence[T]) -> T:
    if isinstance(items, Tensor):
        raise TypeError("ucc: the group's methods take a list of tensors. Use torch.distributed's functions.")
    if len(items) != 1:
        raise NotImplementedError(f"ucc: does not support {len(items)} tensors per rank. Pass one.")
    return items[0]


def _reduce_op(opts: Any) -> Any:
    """Callers of the group's own methods may pass options, a bare operation, or nothing."""
    if isinstance(opts, dist.ReduceOp.RedOpType):
        return dist.ReduceOp(opts)
    return dist.ReduceOp(dist.ReduceOp.SUM) if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Any) -> int:
    return 0 if opts is None else int(opts.rootRank)


class UccGroup(_ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        if torch.__version__ < _OLDEST_TORCH:  # It compares as a version, not as text.
            raise UccError(
                f"ucc: needs torch {_OLDEST_TORCH} or newer, not {torch.__version__}. Or use gloo."
            )
        super().__init__(rank, size)
        shared = _switch("TORCH_UCC_SHARED_COMM", default=True)
        health_check = _switch("TORCH_UCC_ENABLE_HEALTH_CHECK", default=False)
        self._rank, self._size, self._timeout = rank, size, timeout.total_seconds()
        self._store, self._name, self._description = store, "", ""
        self._record = UccRecord()
        self._engine = get_engine()
        self._team = self._engine.create_team(Rendezvous(store, rank, size, self._timeout), shared)
        try:
            self._connect_pairs()
            if health_check:
                self._check_health()
        except BaseException:
            self.abort()
            raise

    def _connect_pairs(self) -> None:
        """UCX connects on first use, which fails if the peer has sent its part and exited by then.

        This is also the barrier after which no rank needs the store.
        """
        sent, received = torch.zeros(2, self._size, dtype=torch.uint8, device="cpu")
        self._start(self._new("connecting the group").all_to_all_single(received, sent, [], [])).wait()

    def _check_health(self) -> None:
        count = 1 << 16  # enough to take UCX's path for large messages, which can be broken on its own
        values = torch.arange(count, device="cpu") + self._rank
        expected = torch.arange(count, device="cpu") * self._size + sum(range(self._size))
        self._start(self._new("the health check").all_reduce(values, _reduce_op(None))).wait()
        if not torch.equal(values, expected):
            raise UccError(f"ucc: the health check got a wrong sum on rank {self._rank}. Try UCX_TLS=tcp.")

    def _new(self, name: str) -> Operation:
        return Operation(name, self._rank, self._size)

    def _start(self, operation: Operation, opts: Any = None) -> UccWork:
        own_timeout = opts.timeout.total_seconds() if hasattr(opts, "timeout") else 0
        task = Task(self._team, operation, own_timeout if own_timeout > 0 else self._timeout)
        # As in gloo, a receive may be posted any time ahead: its clock starts when someone waits for it.
        if not operation.is_point_to_point:
            task.start_clock()
            self._record.add(task)
        self._engine.post(task, in_background=getattr(opts, "asyncOp", True))
        return UccWork(self._engine, task)

    # Collectives

    def barrier(self, opts: Any = None) -> UccWork:
        return self._start(self._new("barrier").barrier(), opts)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> UccWork:
        return self._start(self._new("broadcast").broadcast(_only(tensors), _root(opts)), opts)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> UccWork:
        return self._start(self._new("all_reduce").all_reduce(_only(tensors), _reduce_op(opts)), opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> UccWork:
        operation = self._new("all_reduce_coalesced")
        for tensor in tensors:
            operation.all_reduce(tensor, _reduce_op(opts))
        return self._start(operation, opts)

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> UccWork:
        return self._start(self._new("reduce").reduce(_only(tensors), _reduce_op(opts), _root(opts)), opts)

    def allgather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> UccWork:
        return self._start(self._new("all_gather").all_gather(_only(outputs), _only(tensors)), opts)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> UccWork:
        operation = self._new("all_gather_coalesced")
        for index, tensor in enumerate(tensors):
            operation.all_gather([of_rank[index] for of_rank in outputs], tensor)
        return self._start(operation, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> UccWork:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> UccWork:
        operation = self._new("all_gather_into_tensor")
        for output, tensor in zip(outputs, tensors):
            operation.all_gather_single(output, tensor)
        return self._start(operation, opts)

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> UccWork:
        parts = _only(outputs) if outputs else []
        return self._start(self._new("gather").gather(parts, _only(tensors), _root(opts)), opts)

    def scatter(self, tensors: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> UccWork:
        parts = _only(inputs) if inputs else []
        return self._start(self._new("scatter").scatter(_only(tensors), parts, _root(opts)), opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> UccWork:
        operation = self._new("reduce_scatter")
        return self._start(operation.reduce_scatter(_only(outputs), _only(inputs), _reduce_op(opts)), opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> UccWork:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> UccWork:
        operation = self._new("reduce_scatter_tensor")
        for output, tensor in zip(outputs, tensors):
            operation.reduce_scatter_single(output, tensor, _reduce_op(opts))
        return self._start(operation, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> UccWork:
        return self._start(self._new("all_to_all").all_to_all(outputs, inputs), opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> UccWork:
        operation = self._new("all_to_all_single")
        return self._start(operation.all_to_all_single(output, tensor, output_rows, input_rows), opts)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> UccWork:
        return self._start(self._new("send").send(_only(tensors), peer, tag))

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> UccWork:
        return self._start(self._new("recv").recv(_only(tensors), peer, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> UccWork:
        raise NotImplementedError("ucc: recv does not support receiving from any source. Pass src.")

    # What earlier releases of torch call them.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Life and name. The base class would ask a C++ backend, and this group has none.

    def shutdown(self) -> None:
        self._engine.destroy_team(self._team, drain=True)

    def abort(self) -> None:
        self._engine.destroy_team(self._team, drain=False)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def _get_sequence_number_for_group(self) -> int:
        """A session compares it between ranks, to learn whether they are still in step."""
        return self._record.count

    def _launchlib_entries(self) -> list[dict[str, Any]]:
        """``recorder.py`` looks for this name."""
        return self._record.entries(self._name)

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return "ucc"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
