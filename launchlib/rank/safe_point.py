"""Interrupts a session's training where every rank has made the same optimizer step.

A second ``StopMark`` counts the steps, and so settles the one to stop after. The rank then runs on to its
next forward pass, so that what a loop does after a step is done too: the scaler, the schedule, ``zero_grad``.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
from types import FrameType
from typing import Any

from ..protocol.stopmark import SAFE_POINT, StopMark
from . import progress

_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"}


class SafePoint:
    """``steps`` counts those of the current call. ``stopped_in`` says where an interrupt met its training."""

    def __init__(self, path: str) -> None:
        self.steps = 0
        self.stopped_in: str | None = None
        self._path = path
        self._mark: StopMark | None = None
        self._owner = os.getpid(), threading.get_ident()
        self._progress: object = None
        self._step_hook: Any = None
        self._forward_hook: Any = None
        self._have_stepped: set[int] = set()  # The optimizers, since the step that was agreed on.
        self._is_stopping = self._has_stopped = False

    def begin_call(self) -> None:
        self.steps, self.stopped_in, self._progress = 0, None, progress.read()
        self._has_stopped = False
        optimizers = sys.modules.get("torch.optim.optimizer")
        if optimizers and not self._step_hook:
            self._step_hook = optimizers.register_optimizer_step_post_hook(self._after_step)

    def disarm(self) -> None:
        self._have_stepped.clear()
        if self._forward_hook:
            self._forward_hook.remove()
            self._forward_hook = None

    def note_interrupt(self, frame: FrameType | None) -> None:
        """Before it is raised, since the user's code may catch it."""
        frames = []
        while frame:
            frames.append(frame)
            frame = frame.f_back
        part = next(filter(None, map(_part_of_a_step, reversed(frames))), None)
        if self._is_stopping and part != "a backward pass":  # Which may compute a forward pass again.
            self.stopped_in = SAFE_POINT
        elif part or self.steps or (progress.read() != self._progress and _holds_a_model()):
            self.stopped_in = part or "the loop"

    def _after_step(self, optimizer: object, *_: object) -> None:
        if not self._is_ours():
            return
        self.steps += 1
        is_due = self._is_due() and not self._has_stopped
        if id(optimizer) in self._have_stepped:  # A whole round has gone by with no module in it.
            self._stop()
        elif is_due:
            self._have_stepped.add(id(optimizer))
            # Only now: a hook on all modules would slow them, and torch.compile warns of it.
            register = sys.modules["torch.nn.modules.module"].register_module_forward_pre_hook
            self._forward_hook = self._forward_hook or register(self._before_forward)

    def _before_forward(self, module: Any, *_: object) -> None:
        # An evaluation or a transform may run on one rank alone, while the others go on to a collective.
        is_training = self._is_ours() and sys.modules["torch"].is_grad_enabled()
        if is_training and any(parameter.requires_grad for parameter in module.parameters()):
            self._stop()

    def _is_due(self) -> bool:
        try:
            self._mark = self._mark or StopMark(self._path)
            return self._mark.count_call()
        except OSError:  # The disk is full.
            return False

    def _stop(self) -> None:
        self.disarm()
        self._is_stopping = self._has_stopped = True
        try:
            signal.raise_signal(signal.SIGINT)  # The user's code may have a handler of its own.
        finally:
            self._is_stopping = False

    def _is_ours(self) -> bool:
        """Not in a DataLoader's worker, and not while torch.compile traces, which would keep the count."""
        if getattr(sys.modules.get("torch.compiler"), "is_compiling", bool)():
            return False
        return (os.getpid(), threading.get_ident()) == self._owner


def _part_of_a_step(frame: FrameType) -> str | None:
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    if (module, function) == ("torch.optim.optimizer", "wrapper"):
        return "the optimizer"
    if (module, function) == ("torch.autograd", "backward"):
        return "a backward pass"
    if function in ("_call_impl", "forward") and _is_wrapper(type(frame.f_locals.get("self"))):
        return "a forward pass"
    return None


def _holds_a_model() -> bool:
    return any(map(_is_wrapper, set(map(type, gc.get_objects()))))


def _is_wrapper(kind: type) -> bool:
    return any(base.__name__ in _WRAPPERS for base in kind.__mro__)
