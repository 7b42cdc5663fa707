"""Has every rank's ``should_stop()`` turn true at the same call; ``protocol/stopmark.py`` says how."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Protocol

from launchlib.controller.agents.link import Link
from launchlib.controller.attempt import Attempt
from launchlib.errors import HostError, LaunchError
from launchlib.jobstore.events import Notice
from launchlib.protocol import orders

# For each held rank: its role, its count of calls, and whether it had a limit. None if a host did not say.
Held = list[tuple[str, int, bool]] | None
Limits = dict[str, int]  # By role, the first call that is true.

ANSWER_SECONDS = orders.HOLD_SECONDS / 4
_RETRY_SECONDS = 1.0
_UNREACHABLE = (
    "ranks cannot be stopped together on etcd, in a session that every host starts,"
    " or beside a host that runs launchlib 0.1.0"
)


class Fellows(Protocol):
    """The other controllers, where each host starts its own share. The first decides for all."""

    @property
    def are_led_by_us(self) -> bool: ...
    async def hold(self) -> Held: ...
    def release(self, limits: Limits) -> None: ...
    async def ask_the_first(self) -> Limits | None: ...


class StopRequests:
    """A request for all ranks stands: it waits for a silent host, and holds for later attempts."""

    def __init__(self, publish: Callable[[Notice], object]) -> None:
        self._publish = publish
        self._attempt: Attempt | None = None
        self._fellows: Fellows | None = None
        self._is_standing = self._has_refused = self._has_no_ranks = False
        self._turn = asyncio.Lock()
        self._insisting: asyncio.Task[None] | None = None
        self._why = ""

    def join(self, fellows: Fellows | None, has_ranks: bool = True) -> None:
        """For one attempt."""
        self._fellows, self._has_no_ranks = fellows, not has_ranks
        if self._is_standing:
            self.insist()

    def apply_to(self, attempt: Attempt | None) -> None:
        """One whose ranks are launched, or None once it is over."""
        self._attempt, self._has_no_ranks = attempt, attempt is None
        if self._is_standing:
            self.insist()

    async def make(self, ranks: Sequence[int] | None) -> bool:
        """Gives whether a rank is known to call ``should_stop``."""
        if self._is_out_of_reach:
            raise LaunchError(_UNREACHABLE)
        limits = await self._settle(ranks)
        self._is_standing |= ranks is None
        if limits is None and ranks is None:
            self.insist()
        return _has_listeners(limits)

    async def make_once(self, signal: str) -> None:
        """For this attempt alone."""
        attempt, self._why = self._attempt, f" because of {signal}"
        while attempt and attempt is self._attempt and await self._settle(None) is None:
            await asyncio.sleep(_RETRY_SECONDS)

    async def after_step(self, ranks: Sequence[int]) -> int | None:
        """For a session. Gives the most optimizer steps that a rank has made, or None if a host is silent."""
        limits = Limits() if self._is_out_of_reach else await self._settle(ranks, of_steps=True)
        return None if limits is None else max(limits.values(), default=1) - 1

    def heed(self, signal: str) -> None:
        """Every rank may report the same signal."""
        if not self._is_out_of_reach:
            self._why = f" because of {signal}"
            self.insist()
        elif not self._has_refused:
            self._has_refused = True
            self._publish(Notice(f"{signal} is passed over: {_UNREACHABLE}", warning=True))

    def insist(self) -> None:
        async def keep_trying() -> None:
            while (self._attempt or self._fellows) and not self._is_out_of_reach:
                if await self._settle(None) is not None:
                    return
                await asyncio.sleep(_RETRY_SECONDS)

        self._is_standing = True
        if self._insisting is None or self._insisting.done():
            self._insisting = asyncio.ensure_future(keep_trying())

    async def hold_own(self, ranks: Sequence[int] | None = None, of_steps: bool = False) -> Held:
        attempt = self._attempt

        async def hold(link: Link, run: str) -> Held:
            with contextlib.suppress(HostError):
                order = orders.HoldStopChecks(run=run, ranks=ranks, of_steps=of_steps)
                return await link.ask(order, ANSWER_SECONDS) or []
            return None

        if attempt is None:
            return [] if self._has_no_ranks else None
        if any(link.is_silent for link in attempt.links.values()):
            return None
        return await from_all(hold(link, attempt.run) for link in attempt.links.values())

    def release_own(self, limits: Limits) -> None:
        if attempt := self._attempt:
            for link in attempt.links.values():
                link.send(orders.ReleaseStopChecks(run=attempt.run, limits=limits))

    @property
    def _is_out_of_reach(self) -> bool:
        attempt = self._attempt
        return attempt is not None and not self._fellows and not set(attempt.plan.hosts) <= set(attempt.links)

    async def _settle(self, ranks: Sequence[int] | None, of_steps: bool = False) -> Limits | None:
        """None if a host did not answer. Then nothing has changed, since its ranks may be ahead."""
        async with self._turn:
            attempt, fellows, limits = self._attempt, self._fellows, Limits()
            if fellows and not fellows.are_led_by_us:
                return await fellows.ask_the_first()
            held = await from_all([self.hold_own(ranks, of_steps), *([fellows.hold()] if fellows else [])])
            held = held if attempt is self._attempt else None
            for role, count, _ in held or ():
                limits[role] = max(count + 1, limits.get(role, 0))
            self.release_own(limits)
            if fellows:
                fellows.release(limits)
        is_new = not all(had_limit for _, _, had_limit in held or ())
        if is_new and _has_listeners(limits) and not of_steps:
            self._publish(Notice(f"the ranks were asked to stop{self._why}"))
        return None if held is None else limits


async def from_all(holds: Iterable[Awaitable[Held]]) -> Held:
    answers = await asyncio.gather(*holds)
    return None if None in answers else [row for rows in answers for row in rows or ()]


def _has_listeners(limits: Limits | None) -> bool:
    return any(limit > 1 for limit in (limits or {}).values())
