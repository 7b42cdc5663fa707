"""Finds, by trying, the addresses by which the hosts of a job reach each other."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Sequence

from launchlib.controller.agents.link import Link
from launchlib.controller.waiting import on_all
from launchlib.errors import HostError
from launchlib.planning import network
from launchlib.planning.network import Route
from launchlib.protocol.orders import FindSource, LetGo, OpenBeacon, ReachBeacon
from launchlib.spec.facts import HostFacts
from launchlib.spec.hosts import Host

_SECONDS = 5.0
_PATIENCE = 0.2
# A cluster's name service may learn of the first host minutes after this one started.
_RESOLVE_SECONDS = 900.0
_REMEDY = "Check the firewall, or name the job's network with Host(address=...) or Host(interface=...)"


async def find_routes(
    hosts: Sequence[Host], links: Sequence[Link], facts: Sequence[HostFacts], named: Sequence[str]
) -> list[Route]:
    """``named`` are interfaces that the user's own variables point at."""
    if len(hosts) == 1:
        is_chosen = hosts[0].address or hosts[0].interface
        return [network.route_for(hosts[0], facts[0], "127.0.0.1") if is_chosen else network.LOOPBACK]
    async with beacons_on(links) as beacons:
        candidates = network.candidates(hosts[0], facts[0], facts, named)
        # The best address mostly works, and then nobody need wait for those that drop packets.
        with contextlib.suppress(HostError):
            return await _Search(hosts, links, facts, beacons, _PATIENCE).run(candidates[:1])
        return await _Search(hosts, links, facts, beacons, _SECONDS).run(candidates)


@contextlib.asynccontextmanager
async def beacons_on(links: Sequence[Link]) -> AsyncIterator[list[tuple[int, str]]]:
    """A port on each host that answers with a token, by which others know that they reached that host."""
    tokens = [os.urandom(8).hex() for _ in links]
    try:
        ports = await on_all(link.ask(OpenBeacon(token=t)) for link, t in zip(links, tokens, strict=True))
        yield list(zip(ports, tokens, strict=True))
    finally:
        for link, token in zip(links, tokens, strict=True):
            link.send(LetGo(token=token))


async def own_route(hosts: Sequence[Host], own: int, link: Link, facts: HostFacts) -> list[Route]:
    """For a host that starts only its own share, and knows the others by name."""
    routes = [Route(host.address or host.name) for host in hosts]
    names = [route.address for route in routes if not route.address.endswith(".invalid")][:3]
    source = await link.ask(FindSource(names=names, timeout=_RESOLVE_SECONDS), _RESOLVE_SECONDS + 60)
    interface = network.route_for(hosts[own], facts, source or "").interface
    routes[own] = Route(routes[own].address, interface)
    return routes


class _Search:
    def __init__(
        self,
        hosts: Sequence[Host],
        links: Sequence[Link],
        facts: Sequence[HostFacts],
        beacons: Sequence[tuple[int, str]],
        seconds: float,
    ) -> None:
        self._seconds = seconds
        self._hosts, self._links, self._facts, self._beacons = hosts, links, facts, beacons

    async def run(self, candidates: list[str]) -> list[Route]:
        hosts = self._hosts
        if not candidates:
            raise HostError(
                {hosts[0].name: "it has no network address but loopback, so no host can reach it"}
            )
        sources = await on_all(self._reach(index, 0, candidates) for index in range(1, len(hosts)))
        cut_off = [host.name for host, found in zip(hosts[1:], sources, strict=True) if not found]
        why = f"cannot reach {hosts[0].name} at any of its addresses ({', '.join(candidates)}). {_REMEDY}"
        reasons = dict.fromkeys(cut_off, why) or {
            hosts[0].name: f"no address of it reaches all hosts. {_REMEDY}"
        }
        for address in (address for address in candidates if all(address in found for found in sources)):
            used = [address, *(found[address] for found in sources)]
            routes = [network.route_for(*site) for site in zip(hosts, self._facts, used, strict=True)]
            # Ranks talk to each other, not only to the first host: so does each host reach the next?
            reasons = {}
            for failure in await on_all(self._check_next(index, routes) for index in range(len(hosts) - 1)):
                reasons.update(failure)
            if not reasons:
                return routes
        raise HostError(reasons)

    async def _check_next(self, index: int, routes: Sequence[Route]) -> dict[str, str]:
        address = routes[index + 1].address
        if await self._reach(index, index + 1, [address]):
            return {}
        return {
            self._hosts[index + 1].name: f"{self._hosts[index].name} cannot reach it at {address}. {_REMEDY}"
        }

    async def _reach(self, origin: int, target: int, addresses: list[str]) -> dict[str, str]:
        port, token = self._beacons[target]
        order = ReachBeacon(
            addresses=addresses, port=port, token=token, timeout=self._seconds, patience=_PATIENCE
        )
        return await self._links[origin].ask(order, 60)
