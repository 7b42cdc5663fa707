"""Whether ranks are forked from a warm interpreter, and what it imports ahead."""

from __future__ import annotations

import attrs

from launchlib.planning.plan import Process
from launchlib.planning.request import Request
from launchlib.spec.command import python_call

# DDP and every optimizer import torch._dynamo, which takes as long as torch itself.
_TORCH = ("torch", "torch.distributed", "torch.nn.parallel", "torch.optim", "torch._dynamo")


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
    modules = [*_TORCH] if uses_torch else []
    modules += ["torch.distributed.run"] if process.via == "torchrun" else []
    modules += ["_launchlib.rank.worker"] if is_function else []
    modules += request.warm if isinstance(request.warm, tuple) else []
    return Warmth((process.program[0], *call.options), tuple(modules))
