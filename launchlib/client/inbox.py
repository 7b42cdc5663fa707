"""Hands what a session's ranks say to the thread that is in a call, so that it lands in that call's cell."""

from __future__ import annotations

import queue
import threading
import weakref

import attrs

from launchlib.display.echo import Watcher
from launchlib.jobstore.events import Event, Metrics, Notice, Output, RankExited
from launchlib.protocol import control
from launchlib.protocol.spool import UNSHOWN_BYTES, Spool

_MOST_METRICS = 100_000  # They wait in memory, at some 500 bytes each.


@attrs.frozen
class _Parked:
    """Output whose bytes lie in the spool."""

    event: Output
    start: int
    size: int


class Inbox:
    """Never holds the connection's thread back: ``on_output`` may itself wait for the controller."""

    def __init__(self, idle: Watcher) -> None:
        self.exited: set[int] = set()
        self.is_in_call = False
        self._idle = idle
        self._items: queue.SimpleQueue[Event | _Parked | control.RankReply | None] = queue.SimpleQueue()
        self._spool, self._lock = Spool(limit=UNSHOWN_BYTES), threading.Lock()
        self._has_dropped = False
        self.held: list[Event | _Parked | control.RankReply | None] = []
        weakref.finalize(self, self._spool.close)

    @property
    def waiting(self) -> int:
        return self._items.qsize() + len(self.held)

    def show(self, event: Event) -> None:
        if isinstance(event, RankExited):
            if event.exit_code == 0:  # Any other end fails the job, which then gives its own verdict.
                self.exited.add(event.rank)
        elif not self.is_in_call:
            self._idle.show(event)
        else:
            self.hand_over(event)

    def hand_over(self, event: Event) -> None:
        if self.is_in_call and isinstance(event, Metrics) and self.waiting >= _MOST_METRICS:
            self._drop()
        elif self.is_in_call and isinstance(event, Notice | Metrics):
            self._items.put(event)
        elif self.is_in_call and isinstance(event, Output):
            self._park(event)

    def put(self, reply: control.RankReply) -> None:
        self._has_dropped = False
        self._items.put(reply)

    def take(self, seconds: float) -> Event | control.RankReply | None:
        """A reply stays ``held`` until its taker clears that, so that no interrupt loses it."""
        try:
            if not self.held:  # In one call into C, which leaves no gap for an interrupt.
                self.held.extend(map(self._items.get, [True], [seconds]))
        except queue.Empty:
            return None
        if isinstance(item := self.held[0], control.RankReply):
            return item
        self.held.clear()
        if not isinstance(item, _Parked):
            return item
        with self._lock:
            data = self._spool.read(item.start, item.size)
            self._spool.release(item.start + item.size)
        return attrs.evolve(item.event, data=data)

    def tick(self) -> None:
        self._idle.tick()

    def close(self) -> None:
        self._idle.close()
        self._items.put(None)

    def _park(self, event: Output) -> None:
        with self._lock:
            if not self._spool.full:
                parked = _Parked(attrs.evolve(event, data=b""), self._spool.end, len(event.data))
                self._spool.append(event.data)
                self._items.put(parked)
            else:
                self._drop()

    def _drop(self) -> None:
        if not self._has_dropped:
            self._has_dropped = True
            self._items.put(Notice(control.TOO_FAR_BEHIND, warning=True))
