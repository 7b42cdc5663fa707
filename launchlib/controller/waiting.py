"""Ways to wait for work on the controller's event loop."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar

from launchlib.errors import HostError

T = TypeVar("T")


async def on_all(work: Iterable[Awaitable[T]]) -> list[T]:
    """Await everything at once. All the hosts that fail are reported together."""
    outcomes = await asyncio.gather(*work, return_exceptions=True)
    reasons: dict[str, str] = {}
    for outcome in outcomes:
        if isinstance(outcome, HostError):
            reasons.update(outcome.hosts)
        elif isinstance(outcome, BaseException):
            raise outcome
    if reasons:
        raise HostError(reasons)
    return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]


@contextlib.contextmanager
def in_background(work: Coroutine[Any, Any, T]) -> Iterator[asyncio.Task[T]]:
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        task.cancel()


async def within(work: Awaitable[T], seconds: float, *unless: asyncio.Event) -> T | None:
    """The work's result; or None, with the work cancelled, after so long or once an event is set.

    Unlike ``asyncio.wait_for`` before Python 3.12, it never loses a cancellation that comes as the work ends,
    which would keep a loop around it going for ever.
    """
    task = asyncio.ensure_future(work)
    rivals: list[asyncio.Future[Any]] = [task, *(asyncio.ensure_future(event.wait()) for event in unless)]
    timeout = None if seconds == math.inf else max(0.0, seconds)
    try:
        await asyncio.wait(rivals, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for rival in rivals:
            rival.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()
