"""Carries a request to stop between hosts that each run a share of a job."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from launchlib.controller.modes.share_peers import SharePeer
from launchlib.controller.stopping import ANSWER_SECONDS, Held, Limits, StopRequests, from_all
from launchlib.controller.waiting import within
from launchlib.protocol.shares import BetweenShares, ChecksHeld, HoldChecks, ReleaseChecks, StopWanted


class ShareStops:
    """The first node has every other as a peer. The others have only it."""

    def __init__(self, own: int, peers: Mapping[int, SharePeer], requests: StopRequests) -> None:
        self.are_led_by_us = own == 0
        self._peers, self._requests = dict(peers), requests
        self._round = 0
        self._awaited: dict[int, asyncio.Future[Held]] = {}
        self._decision: asyncio.Future[Limits] | None = None
        self._holding: asyncio.Task[None] | None = None

    async def hold(self) -> Held:
        self._round += 1
        self._awaited = {node: asyncio.Future() for node in self._peers}
        self._tell(HoldChecks(round=self._round))
        return await within(from_all(self._awaited.values()), ANSWER_SECONDS + 1)

    def release(self, limits: Limits) -> None:
        self._tell(ReleaseChecks(limits=limits))

    async def ask_the_first(self) -> Limits | None:
        self._decision = asyncio.Future()
        self._tell(StopWanted())
        return await within(self._decision, ANSWER_SECONDS + 2)

    def hear(self, node: int, message: BetweenShares | None) -> bool:
        """Whether the message was about stopping. Any other is that node's last."""
        match message:
            case StopWanted():
                self._requests.insist()
            case HoldChecks():
                self._holding = asyncio.ensure_future(self._hold_own(message.round))
            case ChecksHeld():
                if message.round == self._round and not self._awaited[node].done():
                    self._awaited[node].set_result(message.held)
            case ReleaseChecks():
                if self._holding:
                    self._holding.cancel()  # It must not hold the ranks after their release.
                self._requests.release_own(message.limits)
                if message.limits and self._decision and not self._decision.done():
                    self._decision.set_result(message.limits)
            case _:
                del self._peers[node]
                return False
        return True

    async def _hold_own(self, number: int) -> None:
        self._tell(ChecksHeld(round=number, held=await self._requests.hold_own()))

    def _tell(self, message: BetweenShares) -> None:
        for peer in self._peers.values():
            peer.send(message)
