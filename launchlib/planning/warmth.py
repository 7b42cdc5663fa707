"""Whether ranks are forked from a warm interpreter, and what it imports ahead."""

from __future__ import annotations

import attrs

from launchlib.planning.process import Process
from launchlib.planning.request import Request
from launchlib.spec.command import python_call

_TORCH = (
    *("torch", "torch.distributed", "torch.distributed.run", "torch.nn.parallel", "torch.optim"),
    "torch._dynamo",  # DDP and every optimizer import it, and it takes as long as torch itself.
    "tabulate",  # torch._dynamo imports it at exit, where it is installed.
    "torch.profiler._cupti_monitor",  # An optimizer's first step imports it.
    "torch.distributed.elastic.rendezvous.static_tcp_rendezvous",  # And torchrun this.
)


@attrs.frozen
class Warmth:
    """``interpreter`` is the Python and its options. Without ``modules`` the start is cold."""

    interpreter: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    why_cold: str | None = None


def decide(request: Request, process: Process, has_torch: bool) -> Warmth:
    is_function = request.mode != "command"
    uses_torch = has_torch and (request.backend is not None or process.via == "torchrun")
    if not (request.warm or (request.warm is None and is_function and uses_torch)):
        return Warmth()
    call = python_call(process.program)
    if process.via == "mpirun":
        return Warmth(why_cold="MPI does not survive a fork")
    if len(request.roles) > 1:
        return Warmth(why_cold="the job has several roles")
    if call is None:
        return Warmth(why_cold="the command is not a plain Python call")
    # The same for commands and functions, with torchrun or without, so that one interpreter serves them all.
    modules = [*(_TORCH if uses_torch else ()), "_launchlib.rank.worker"]
    modules += request.warm if isinstance(request.warm, tuple) else []
    return Warmth((process.program[0], *call.options), tuple(modules))
