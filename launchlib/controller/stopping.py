"""Has every rank's ``should_stop()`` turn true at the same call; ``protocol/stopmark.py`` says how."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence

import attrs

from launchlib.controller.agents.link import Link
from launchlib.controller.attempt import Attempt
from launchlib.errors import HostError, LaunchError
from launchlib.jobstore.events import Notice
from launchlib.protocol import orders

_ANSWER_SECONDS = orders.HOLD_SECONDS / 3
_RETRY_SECONDS = 1.0
_NOT_ALL_OURS = (
    "each host starts its own share of this job, so its ranks cannot be asked to stop at the same call"
)


class StopRequests:
    """A request for all ranks stands: it waits for a silent host, and holds for later attempts."""

    def __init__(self, publish: Callable[[Notice], object]) -> None:
        self._publish = publish
        self._attempt: Attempt | None = None
        self._is_standing = self._has_refused = False
        self._turn = asyncio.Lock()
        self._insisting: asyncio.Task[None] | None = None
        self._why = ""

    def apply_to(self, attempt: Attempt | None) -> None:
        """One whose ranks are launched, or None once it is over."""
        self._attempt = attempt
        if self._is_standing:
            self._insist()

    async def make(self, ranks: Sequence[int] | None) -> bool:
        """Gives whether a rank is known to call ``should_stop``."""
        if self._attempt and not _is_all_ours(self._attempt):
            raise LaunchError(_NOT_ALL_OURS)
        agreement = await self._try(ranks)
        self._is_standing |= ranks is None
        if agreement is None and ranks is None:
            self._insist()
        return agreement is not None and agreement.has_listeners

    def heed(self, attempt: Attempt, signal: str) -> None:
        """Every rank may report the same signal."""
        if _is_all_ours(attempt):
            self._is_standing, self._why = True, f" because of {signal}"
            self._insist()
        elif not self._has_refused:
            self._has_refused = True
            self._publish(Notice(f"{signal} is passed over: {_NOT_ALL_OURS}", warning=True))

    def _insist(self) -> None:
        async def insist() -> None:
            while self._attempt and _is_all_ours(self._attempt) and not await self._try(None):
                await asyncio.sleep(_RETRY_SECONDS)

        if self._insisting is None or self._insisting.done():
            self._insisting = asyncio.ensure_future(insist())

    async def _try(self, ranks: Sequence[int] | None) -> Agreement | None:
        async with self._turn:
            attempt = self._attempt
            agreement = await _agree(attempt.run, attempt.links, ranks) if attempt else None
        if attempt is not self._attempt:
            return None
        if agreement and agreement.is_new and agreement.has_listeners:
            self._publish(Notice(f"the ranks were asked to stop{self._why}"))
        return agreement


def _is_all_ours(attempt: Attempt) -> bool:
    return all(host in attempt.links for host in attempt.plan.hosts)


@attrs.frozen
class Agreement:
    is_new: bool
    has_listeners: bool


async def _agree(run: str, links: Mapping[str, Link], ranks: Sequence[int] | None) -> Agreement | None:
    """None if a host does not answer. Then nothing has changed, since its ranks may be ahead of the rest."""
    if any(link.is_silent for link in links.values()):
        return None
    calls: dict[str, int] = {}
    answered, undecided = set(), set()

    async def hold(name: str, link: Link) -> None:
        with contextlib.suppress(HostError):
            rows = await link.ask(orders.HoldStopChecks(run=run, ranks=ranks), _ANSWER_SECONDS)
            answered.add(name)
            for role, count, is_decided in rows or ():
                calls[role] = max(count, calls.get(role, 0))
                if not is_decided:
                    undecided.add(name)

    limits: dict[str, int] = {}
    try:
        await asyncio.gather(*(hold(name, link) for name, link in links.items()))
        if answered != links.keys():
            return None
        limits = {role: count + 1 for role, count in calls.items()}
        return Agreement(bool(undecided), any(calls.values()))
    finally:
        for link in links.values():
            link.send(orders.ReleaseStopChecks(run=run, limits=limits))
