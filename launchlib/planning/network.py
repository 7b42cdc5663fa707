"""Which of a host's addresses to try for the job, and how to tell the libraries."""

from __future__ import annotations

import ipaddress
from collections import Counter
from collections.abc import Mapping, Sequence

import attrs

from launchlib.spec.facts import HostFacts, Interface
from launchlib.spec.hosts import Host

_USER_CHOICES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@attrs.frozen
class Route:
    """How the other hosts reach one host. Without an ``interface`` the libraries choose for themselves."""

    address: str
    interface: Interface | None = None


LOOPBACK = Route("127.0.0.1", Interface("lo", "127.0.0.1", 8))


def candidates(
    host: Host, facts: HostFacts, everyone: Sequence[HostFacts], named: Sequence[str]
) -> list[str]:
    """The first host's addresses, best first. ``named`` are interfaces that the user's variables name."""
    if host.address:
        return [host.address]
    taken = {i.address for other in everyone if other is not facts for i in other.interfaces}
    own = [i for i in facts.interfaces if host.interface in (None, i.name)]

    def rank(interface: Interface) -> tuple[object, ...]:
        # An address that several hosts have, as docker0's is, leads each of them to itself.
        # Of two equal networks, the one that does not carry SSH was most likely put there for jobs.
        return (
            interface.name not in named,
            interface.address in taken,
            ":" in interface.address,
            -interface.speed,
            interface.address == facts.ssh_address,
        )

    return [interface.address for interface in sorted(own, key=rank)]


def named_interfaces(variables: dict[str, str]) -> list[str]:
    return [word.lstrip("=") for name in _USER_CHOICES for word in variables.get(name, "").split(",") if word]


def route_for(host: Host, facts: HostFacts, address: str) -> Route:
    """``address`` is the one that this host was seen to use; the host's own settings win over it."""
    by_name = [i for i in facts.interfaces if i.name == host.interface]
    by_address = [i for wanted in (host.address, address) for i in facts.interfaces if i.address == wanted]
    interface = next(iter([i for i in by_address if i in by_name] or by_name or by_address), None)
    return Route(host.address or (interface.address if interface else address), interface)


def unfit_for_mpirun(addresses: Mapping[str, str]) -> dict[str, str]:
    """Given each host's address, why mpirun cannot use some of the hosts."""
    counts, reasons = Counter(addresses.values()), {}
    for name, address in addresses.items():
        if counts[address] > 1:
            reasons[name] = "these are one machine to mpirun; list it once, with all its slots"
        elif ":" in address:
            reasons[name] = "the job's network is IPv6, and mpirun needs IPv4; use via='torchrun'"
    return reasons


def subnet(interface: Interface) -> str:
    return str(ipaddress.ip_network(f"{interface.address}/{interface.prefix}", strict=False))


def variables(name: str, facts: HostFacts) -> dict[str, str]:
    """Point gloo, NCCL and UCX at one interface."""
    # NCCL reads a name as a prefix, unless it starts with "=".
    is_prefix = any(other.name != name and other.name.startswith(name) for other in facts.interfaces)
    chosen = {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}" if is_prefix else name}
    if name != "lo" and not facts.has_rdma:  # Naming an Ethernet device would turn RDMA off.
        chosen["UCX_NET_DEVICES"] = name
        if any(other.name == name and other.is_bridge for other in facts.interfaces):
            chosen["UCX_TCP_BRIDGE_ENABLE"] = "y"  # Or UCX passes over it, and is left with no device.
    return chosen
