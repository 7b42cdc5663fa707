"""What ``verify`` runs. A check yields its faults and goes on, so that no rank leaves its peers waiting."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from launchlib.collectives.ranks.cases import COLLECTIVES, ROOTED, Cases
from launchlib.collectives.ranks.group import Group, TorchGroup, refusal, world

Faults = Iterator[str | None]

_COUNTS = (1, 7, 70_001)  # Libraries change their algorithm and protocol with the size.
_LATE_SECONDS = 0.1
_TIMEOUT_SECONDS = 0.25
_TIMEOUT_WITH_CONNECTING_SECONDS = 5.0


def run_check(api: str, name: str) -> tuple[str, str]:
    """This rank's status, and the reason."""
    group = world(api)
    faults = []
    try:
        for fault in CHECKS[name](group):
            faults += [fault] if fault else []
    except Exception as error:
        if not (reason := refusal(error)):
            raise
        if not faults:  # Refusing one dtype does not excuse a wrong result for another.
            return "unsupported", reason
    return ("failed", f"on rank {group.rank}, {faults[0]}") if faults else ("passed", "")


def _collective(name: str, dtypes: tuple[str, ...], ops: tuple[str, ...], group: Group) -> Faults:
    roots = sorted({*range(min(group.size, 3)), group.size - 1}) if name in ROOTED else [0]
    trials = [(n, dtype, root, op) for n in _COUNTS for dtype in dtypes for root in roots for op in ops]
    for seed, (count, dtype, root, op) in enumerate(trials):
        case = Cases(group, count, dtype, seed).collective(name, root, op)
        case.start()
        yield case.fault()


def _barrier(group: Group) -> Faults:
    """The late rank starts its delay after all have started their clocks, so load cannot fail this."""
    for late in sorted({0, group.size - 1}):
        began = time.monotonic()
        group.barrier()
        if group.rank == late:
            time.sleep(_LATE_SECONDS)
        group.barrier()
        if time.monotonic() - began < 0.9 * _LATE_SECONDS:
            yield f"the barrier ended before rank {late} had reached it"


def _neighbours(group: Group) -> tuple[int, int]:
    if group.size < 2:
        raise NotImplementedError("needs two ranks")
    return (group.rank + 1) % group.size, (group.rank - 1) % group.size


def _send_recv(group: Group) -> Faults:
    """Round a ring. Rank 0 sends first and the others receive first, so nothing relies on buffering."""
    after, before = _neighbours(group)
    for count in _COUNTS:
        cases = Cases(group, count, seed=count)
        steps = [cases.sending(after), cases.receiving(before)]
        for case in steps if group.rank == 0 else reversed(steps):
            case.start()
            yield case.fault()


def _isend_irecv(group: Group) -> Faults:
    """Several are in flight, and must arrive in the order in which they were sent."""
    after, before = _neighbours(group)
    makers = [Cases(group, count, seed=seed) for seed, count in enumerate(_COUNTS * 2)]
    pairs = [(cases.sending(after), cases.receiving(before)) for cases in makers]
    handles = [h for sent, got in pairs for h in group.exchange(sent.output, after, got.output, before)]
    for handle in handles:
        group.wait(handle)
    yield from (got.fault() for _, got in pairs)


def _work_handles(group: Group) -> Faults:
    names = ("all_reduce", "broadcast", "all_gather", "all_reduce")
    trials = enumerate((name, count) for name in names for count in _COUNTS)
    cases = [Cases(group, count, seed=seed).collective(name) for seed, (name, count) in trials]
    with group.without_blocking():
        handles = [case.start() for case in cases]
    for case, handle in reversed(list(zip(cases, handles, strict=True))):
        group.wait(handle)
        yield case.fault()
        group.synchronize()
        if not group.is_complete(handle):
            yield "a handle does not call itself complete after its wait has ended"


def _torch_only(group: Group, feature: str) -> TorchGroup:
    if not isinstance(group, TorchGroup):
        raise NotImplementedError(f"MPI has no {feature}")
    return group


def _futures(group: Group) -> Faults:
    _torch_only(group, "futures")
    case = Cases(group, _COUNTS[-1]).collective("all_reduce")
    with group.without_blocking():
        future = case.start().get_future()
    [value] = future.then(lambda ended: ended.value()).wait()
    yield case.fault()
    if not group.are_equal(value, case.output):
        yield "the future's value is not the reduced tensor"


def _several_groups(group: Group) -> Faults:
    """They overlap, and all have work in flight at once."""
    everyone = list(range(group.size))
    made = [group.subgroup(ranks) for ranks in (everyone, everyone[::2], everyone[1:] or [0], everyone[-1:])]
    mine = [(seed, subgroup) for seed, subgroup in enumerate(made) if subgroup]
    started = []
    for seed, subgroup in mine:
        for name in ("all_reduce", "broadcast"):
            case = Cases(subgroup, _COUNTS[-1], seed=seed).collective(name, root=subgroup.size - 1)
            with subgroup.without_blocking():
                started.append((case, case.start()))
    for case, handle in started:
        group.wait(handle)
        yield case.fault()
    group.barrier()
    for _, subgroup in mine:
        subgroup.close()


def _timeout(group: Group) -> Faults:
    """Rank 0 stays away from an all_reduce, which must then raise on the others."""
    _neighbours(group)
    group = _torch_only(group, "timeouts")
    if group.device == "cuda":
        raise NotImplementedError("on GPUs, a timeout ends the process")
    impatient = _impatient_copy(group)
    if group.rank:
        case = Cases(impatient, _COUNTS[1]).collective("all_reduce")
        try:
            case.start()
            yield "an all_reduce that rank 0 never joined returned as if it had"
        except RuntimeError:
            pass
    group.barrier()
    impatient.close()


def _impatient_copy(group: TorchGroup) -> TorchGroup:
    everyone = list(range(group.size))
    copy = group.subgroup(everyone)
    assert copy
    try:
        copy.native.set_timeout(timedelta(seconds=_TIMEOUT_SECONDS))
    except (AttributeError, RuntimeError):  # Then it can be given only at creation, which it also bounds.
        copy.close()
        group.barrier()
        copy = group.subgroup(everyone, _TIMEOUT_WITH_CONNECTING_SECONDS)
        assert copy
    return copy


def _ddp(group: Group) -> Faults:
    """The model is one weighted sum, so each rank's gradient is its input."""
    group = _torch_only(group, "DistributedDataParallel")
    torch, width = group.torch, _COUNTS[1]

    def inputs(rank: int) -> Any:
        return torch.arange(1.0, width + 1, device=group.device) * (rank + 1) + rank**2

    layer = torch.nn.Linear(width, 1, bias=False, device=group.device)
    layer.weight.data[0] = inputs(group.rank)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    if not torch.equal(layer.weight[0], inputs(0)):
        yield "the model did not start from rank 0's weights"
    model(inputs(group.rank)).sum().backward()
    mean = sum(inputs(rank) for rank in range(group.size)) / group.size
    if not torch.allclose(layer.weight.grad[0], mean, rtol=1e-4):
        yield "the gradient is not the mean of the ranks' gradients"


def _of(name: str, dtypes: tuple[str, ...], ops: tuple[str, ...] = ("SUM",)) -> Callable[[Group], Faults]:
    return functools.partial(_collective, name, dtypes, ops)


CHECKS: dict[str, Callable[[Group], Faults]] = {
    "barrier": _barrier,
    **{name: _of(name, ("float32", "int64")) for name in COLLECTIVES},
    "min_max_product": _of("all_reduce", ("float64", "int32"), ("MIN", "MAX", "PRODUCT")),
    "float16": _of("all_reduce", ("float16",)),
    "bfloat16": _of("all_reduce", ("bfloat16",)),
    "send_recv": _send_recv,
    "isend_irecv": _isend_irecv,
    "work_handles": _work_handles,
    "futures": _futures,
    "several_groups": _several_groups,
    "ddp": _ddp,
    "timeout": _timeout,
}
