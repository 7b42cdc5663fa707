"""A job of a pool: each of its attempts waits for slots of its own."""

from __future__ import annotations

import math
import time

import attrs

from launchlib.controller.course import AttemptEnd
from launchlib.controller.modes.one_caller import FixedHosts
from launchlib.controller.modes.slot_queue import SlotQueue, Ticket
from launchlib.controller.preparing.preparer import Preparer
from launchlib.controller.waiting import on_all
from launchlib.errors import HostError
from launchlib.jobstore.events import Notice
from launchlib.planning.request import Request
from launchlib.spec.hosts import Host
from launchlib.spec.ranges import counted, fold_names
from launchlib.spec.slots import Stock, visible_gpus


async def take_stock(request: Request, preparer: Preparer) -> tuple[tuple[Stock, ...], dict[str, str]]:
    """What the hosts have, and why some could not say."""
    found, missed = {}, {}

    async def ask(host: Host) -> None:
        facts = (await preparer.examine(host)).facts[request.lead_role.name]
        found[host.name] = Stock(host, *visible_gpus(facts))

    try:
        await on_all(map(ask, request.hosts))
    except HostError as error:
        missed = {name: request.mask(why) for name, why in error.hosts.items()}
    return tuple(found[name] for name in request.hosts.names if name in found), missed


@attrs.frozen
class InPool(FixedHosts):
    """``unfit`` holds the hosts that answer but cannot start this job, with the reasons."""

    queue: SlotQueue
    unfit: dict[str, str] = attrs.Factory(dict)

    async def attempt(self, number: int, has_restart: bool) -> AttemptEnd:
        """Where it cannot start it moves on, or one sick host would fail every job in the queue."""
        supervisor, pool, goes_first = self.supervisor, self.request.pool, number > 0
        assert pool
        while True:
            with self.queue.ticket(pool, self.unfit, goes_first) as ticket:
                with supervisor.off_the_clock():
                    await self._wait(ticket)
                hosts = pool.hosts_for(ticket.slots)
                self.preparer.narrow_to(hosts)
                try:
                    outcome = await supervisor.attempt(
                        self.request, self.preparer, number, hosts, has_restart=has_restart
                    )
                except HostError as error:
                    self._move_on(ticket, error)
                    goes_first = True
                    continue
                for name, empty_from in outcome.lost.items():
                    self.queue.lose(pool.stock_of(name).host, empty_from)
                return outcome

    def _move_on(self, ticket: Ticket, error: HostError) -> None:
        pool, supervisor = ticket.pool, self.supervisor
        hosts = [pool.stock_of(name).host for name in ticket.slots]
        gone = [host for host in hosts if not supervisor.link_set.is_connected(host)]
        for host in gone:  # That explains the others' complaints.
            self.queue.lose(host)
        if not gone:
            self.unfit.update(dict.fromkeys(ticket.slots.keys() & error.hosts or ticket.slots, ""))
            self.unfit.update(error.hosts)
            if pool.count([*self.unfit, *self.queue.down]) < pool.ranks:
                raise type(error)({name: why for name, why in self.unfit.items() if why})
        text = supervisor.reporter.mask(f"{error}\nThe job takes other slots")
        supervisor.publish(Notice(text, warning=True))

    async def _wait(self, ticket: Ticket) -> None:
        supervisor, pool, give_up = self.supervisor, ticket.pool, math.inf
        patience = supervisor.policy.join_timeout or math.inf
        while not ticket.slots:
            ticket.changed.clear()
            down = [name for name in self.request.hosts.names if name in self.queue.down]
            if pool.count([*down, *self.unfit]) >= pool.ranks:
                give_up = math.inf
                supervisor.waiting(f"waiting for {counted(pool.ranks, 'free slot')}")
            elif time.monotonic() >= give_up:
                why = f"it did not come back within {patience:g} s (Policy.join_timeout)"
                raise HostError(dict.fromkeys(down, why))
            elif give_up == math.inf:
                give_up = time.monotonic() + patience
                text = f"too few slots are left, so the job waits for {fold_names(down)} to come back"
                supervisor.publish(Notice(text, warning=True))
                supervisor.waiting("")
            supervisor.has_begun.set()
            await supervisor.unless_ended(ticket.changed.wait(), give_up - time.monotonic())
