"""Hands a cluster's slots to the jobs of all its pools, in the order in which they asked."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Collection, Iterator

import attrs

from launchlib.controller.agents.link_set import LinkSet
from launchlib.errors import HostError
from launchlib.spec.hosts import Host
from launchlib.spec.slots import PoolSpec, Slot

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 60.0


@attrs.define(eq=False)
class Ticket:
    """``changed`` is set when the job gets its ``slots``, and when a host is lost or comes back."""

    pool: PoolSpec
    avoided: Collection[str]
    slots: dict[str, list[Slot]] = attrs.Factory(dict)
    changed: asyncio.Event = attrs.Factory(asyncio.Event)


class SlotQueue:
    """``down`` holds the hosts that are out of use until they answer again."""

    def __init__(self, link_set: LinkSet) -> None:
        self.down: dict[str, asyncio.Task[None]] = {}
        self._link_set = link_set
        self._tickets: list[Ticket] = []

    @contextlib.contextmanager
    def ticket(self, pool: PoolSpec, avoided: Collection[str], goes_first: bool) -> Iterator[Ticket]:
        ticket = Ticket(pool, avoided)
        self._tickets.insert(0 if goes_first else len(self._tickets), ticket)
        try:
            self._hand_out()
            yield ticket
        finally:
            self._tickets.remove(ticket)
            self._hand_out()

    def lose(self, host: Host, empty_from: float = 0) -> None:
        """Until ``empty_from``, on the monotonic clock, old ranks may still hold its GPUs."""
        if earlier := self.down.get(host.name):
            if not empty_from:
                return
            earlier.cancel()
        self.down[host.name] = asyncio.ensure_future(self._win_back(host, empty_from))
        self._hosts_changed()

    def close(self) -> None:
        for task in self.down.values():
            task.cancel()

    async def _win_back(self, host: Host, empty_from: float) -> None:
        pause = _FIRST_RETRY_SECONDS
        await asyncio.sleep(empty_from - time.monotonic())
        while not self._link_set.is_connected(host):
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)
            with contextlib.suppress(HostError):
                await self._link_set.link(host)
        del self.down[host.name]
        self._hosts_changed()

    def _hosts_changed(self) -> None:
        self._hand_out()
        for ticket in self._tickets:
            ticket.changed.set()

    def _hand_out(self) -> None:
        taken = {slot for ticket in self._tickets for own in ticket.slots.values() for slot in own}
        promised: set[str] = set()  # To a job that waits, which smaller ones would starve.
        for ticket in self._tickets:
            pool, barred = ticket.pool, {*self.down, *ticket.avoided}
            usable = {stock.host.name for stock in pool.stocks} - barred
            if ticket.slots or usable <= promised:
                continue
            if chosen := pool.choose(taken, barred | promised):
                ticket.slots = chosen
                ticket.changed.set()
                taken.update(*chosen.values())
            elif pool.count(barred) >= pool.ranks:
                promised |= usable
