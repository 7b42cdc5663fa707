"""A thread for all that the controller does in jobs' folders.

They often lie on NFS, where any call may hang for minutes. The event loop must not: its heartbeats keep the
ranks alive.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_SETTLE_SECONDS = 0.25


class Scribe:
    """Works in order. ``syncs`` are called in the thread to make what was written outlast a power cut."""

    def __init__(self) -> None:
        self.syncs: set[Callable[[], object]] = set()
        self._loop = asyncio.get_running_loop()
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._given = self._done = self._awaited = 0
        self._busy_since: float | None = None
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def stalled_for(self) -> float:
        """How many seconds the present piece of work has taken."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def put(self, work: Callable[[], object]) -> None:
        self._given += 1
        self._work.put(work)

    def post(self, callback: Callable[[], object]) -> None:
        """From the thread, back to the loop."""
        self._loop.call_soon_threadsafe(callback)

    def then(self, callback: Callable[[], object], durably: bool = False) -> None:
        """Call back in the loop, once all that was put so far is done."""
        for sync in self.syncs if durably else ():
            self.put(sync)
        self.put(lambda: self.post(callback))

    async def do(self, work: Callable[[], T]) -> T:
        outcome = Future[T]()

        def attempt() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work())
                except Exception as error:
                    outcome.set_exception(error)

        self.put(attempt)
        return await asyncio.wrap_future(outcome)

    def settle(self) -> None:
        """Give the work a moment, so that a caller who is told of it finds it on a healthy disk."""
        if self._awaited <= self._done < self._given:  # Not again, while the last wait's work is undone.
            self._awaited, is_done = self._given, threading.Event()
            self.put(is_done.set)
            is_done.wait(_SETTLE_SECONDS)

    def _run(self) -> None:
        while True:
            work = self._work.get()
            self._busy_since = time.monotonic()
            try:
                work()
            except Exception:
                with contextlib.suppress(OSError):
                    traceback.print_exc()
            self._busy_since = None
            self._done += 1
            del work
