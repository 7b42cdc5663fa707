"""The handle that torch gets for an operation in flight."""

from __future__ import annotations

import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .engine import Engine, Task
from .library import UccError, timed_out


class UccWork(dist.Work):
    def __init__(self, engine: Engine, task: Task) -> None:
        super().__init__()
        self._engine, self._task = engine, task
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If `timeout` passes first, this raises and the operation goes on."""
        seconds = timeout.total_seconds() if timeout else 0
        self._engine.wait(self._task, time.monotonic() + seconds if seconds > 0 else float("inf"))
        if not self._task.done:
            raise UccError(f"ucc: waiting for {timed_out(self._task, seconds)}.")
        _outputs(self._task)
        return True

    def is_completed(self) -> bool:
        return self._task.done

    def is_success(self) -> bool:
        return self._task.error is None

    def exception(self) -> Exception | None:
        return self._task.error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return _outputs(self._task)

    def get_future(self) -> torch.futures.Future[Any]:
        engine, task = self._engine, self._task
        with engine.lock:
            if self._future is not None:
                return self._future
            # C++ takes what set_exception stores for a value, and DDP crashes on it.
            # An exception that a callback raises is a real error.
            ended: torch.futures.Future[Any] = torch.futures.Future()
            self._future = ended.then(lambda _: _outputs(task))
            if task.done:
                ended.set_result(None)
            else:
                task.start_clock()
                task.on_done = lambda: _complete(ended, in_thread=not engine.exiting)
            return self._future


def _outputs(task: Task) -> list[torch.Tensor]:
    if task.error is not None:
        raise task.error
    return task.operation.outputs


def _complete(future: torch.futures.Future[Any], in_thread: bool) -> None:
    """Callbacks get a thread of their own, as some (PowerSGD's) block on another future."""
    if in_thread:
        # Not a daemon: Python aborts if it ends while a thread is inside torch.
        thread = threading.Thread(target=future.set_result, args=(None,), name="launchlib-ucc-future")
        thread.daemon = False
        try:
            return thread.start()
        except RuntimeError:  # the interpreter is shutting down
            pass
    future.set_result(None)
