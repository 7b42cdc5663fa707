"""A job's events, read from its journal by ``for`` or by ``async for``."""

from __future__ import annotations

import itertools
from collections.abc import Generator
from typing import Any, Generic, TypeVar

from launchlib.client.tracker import Tracker
from launchlib.display import jupyter
from launchlib.errors import SpecError
from launchlib.jobstore.events import ENDED, Event, StateChanged
from launchlib.jobstore.logs import JournalReader

E = TypeVar("E", bound=Event)

_POLL_SECONDS = 0.05
_EVENTS_PER_TURN = 256  # Then the event loop's other tasks get theirs.


class Feed(Generic[E]):
    """It holds no thread and no file. A wait that is cancelled or interrupted loses no event."""

    def __init__(self, tracker: Tracker, kind: type[E] | None, follow: bool, after: int | None) -> None:
        if after is not None and (type(after) is not int or after < 0):
            raise SpecError(f"after takes an event's position, not {after!r}")
        self._tracker, self._turns = tracker, itertools.cycle(range(_EVENTS_PER_TURN))
        self._events: Generator[E | None] = _read(tracker, kind, follow, after or 0)

    def __iter__(self) -> Feed[E]:
        return self

    def __next__(self) -> E:
        tracker = self._tracker
        while (event := next(self._events)) is None:
            with jupyter.brief_interrupts(), tracker.changed:
                tracker.changed.wait_for(lambda: tracker.is_done, _POLL_SECONDS)
        return event

    def __aiter__(self) -> Feed[E]:
        return self

    async def __anext__(self) -> E:
        import asyncio

        if not next(self._turns):
            await asyncio.sleep(0)
        for event in self._events:
            if event is not None:
                return event
            await asyncio.sleep(_POLL_SECONDS)
        raise StopAsyncIteration

    def close(self) -> None:
        self._events.close()


def _read(tracker: Tracker, kind: Any, follow: bool, after: int) -> Generator[Any]:
    """Gives None whenever there is nothing yet."""
    journal = JournalReader(tracker.folder, after, kind)
    while True:
        is_last_round = tracker.is_done or not follow
        yield from journal.read()
        if is_last_round:
            break
        yield None
    record = tracker.record
    is_untold = tracker.is_done and record.state in ENDED and journal.last_state != record.state
    if is_untold and kind is None and after < journal.end:  # The journal's disk was full.
        yield StateChanged(record.attempt, record.state, time=record.ended, position=journal.end)
