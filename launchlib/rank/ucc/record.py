"""A group's latest collectives, in the form of torch's flight recorder, which Python cannot write to."""

from __future__ import annotations

import collections
import sys
import time
import weakref
from types import FrameType
from typing import Any

from .engine import Task

_KEPT, _KEPT_WITH_FRAMES = 1000, 64


class UccRecord:
    """It keeps no tensor alive. The engine holds each task until it is done."""

    def __init__(self) -> None:
        self.count = 0
        self._begun: collections.deque[tuple[Any, ...]] = collections.deque(maxlen=_KEPT)
        self._frames: dict[int, list[tuple[Any, int]]] = {}

    def add(self, task: Task) -> None:
        self.count += 1
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame:
            frames.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        self._frames[self.count] = frames
        self._frames.pop(self.count - _KEPT_WITH_FRAMES, None)
        operation = task.operation
        self._begun.append((self.count, time.time_ns(), weakref.ref(task), operation.name, *operation.piece))

    def entries(self, group: str) -> list[dict[str, Any]]:
        """For another thread."""
        return [
            {
                "process_group": (group, ""),
                "collective_seq_id": number,
                "profiling_name": f"ucc:{name}",
                "time_created_ns": began,
                "retired": getattr(task(), "done", True),
                "state": "",
                "input_sizes": [list(shape)],
                "input_dtypes": [str(dtype).rpartition(".")[2]],
                "frames": [
                    {"filename": code.co_filename, "line": line or 0, "name": code.co_name}
                    for code, line in self._frames.get(number, ())
                ],
            }
            for number, began, task, name, shape, dtype in self._begun.copy()
        ]
