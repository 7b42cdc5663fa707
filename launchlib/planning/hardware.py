"""What ``check()`` warns of in the hosts' GPUs and RDMA network, and in NCCL's own log."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from launchlib.planning import choices, devices, needs
from launchlib.planning.request import Request
from launchlib.report import Finding, HostReport, describe_bytes
from launchlib.spec.facts import HostFacts
from launchlib.spec.ranges import counted, fold_numbers

_MOST_USED = 0.25  # Of a card's memory. A desktop takes less.
_LEAST_MEMLOCK = 10**9


def findings(
    request: Request, ranks: int, facts: HostFacts, everyone: Iterable[HostFacts]
) -> Iterator[Finding]:
    """For one host, which would run so many ranks."""
    if why := choices.idle_gpus(request, facts) or devices.breakdown(facts) or devices.mismatch(facts, ranks):
        yield Finding("gpus", why)
    yield from _filled(facts, ranks)
    if needs.spans_hosts(request):
        yield from _ports(facts, max(len(active_ports(other)) for other in everyone))
        yield from _memlock(facts)


def active_ports(facts: HostFacts) -> tuple[str, ...]:
    return tuple(port.name for port in facts.rdma_ports if port.is_active)


def _filled(facts: HostFacts, ranks: int) -> Iterator[Finding]:
    cards = facts.driver.cards[:ranks]
    if filled := {index: card for index, card in enumerate(cards) if card.used > _MOST_USED * card.memory}:
        worst = max(filled.values(), key=lambda card: card.used)
        amount = (
            f"{'up to ' * (len(filled) > 1)}{describe_bytes(worst.used)} of {describe_bytes(worst.memory)}"
        )
        yield Finding(
            "gpus",
            f"other processes hold {amount} on cuda:{fold_numbers(filled)}. nvidia-smi lists them; "
            "end them, or choose free GPUs with CUDA_VISIBLE_DEVICES",
        )


def _ports(facts: HostFacts, most_active: int) -> Iterator[Finding]:
    """Many cards have a second port with no cable, so one that is down is a fault only if it is missed."""
    active, down = active_ports(facts), [port for port in facts.rdma_ports if not port.is_active]
    infiniband = [port for port in facts.rdma_ports if port.link_layer == "InfiniBand"]
    if infiniband and not any(port.is_active for port in infiniband):
        fault, down = "InfiniBand is down", infiniband
    elif len(active) < most_active:
        fault = f"it has {counted(len(active), 'active RDMA port')}, and another host has {most_active}"
    else:
        return
    remedy = "Check the cable and the switch, with ibstat" if down else "Check the card and its driver"
    if any(port.state == "INIT" for port in down):
        remedy = "A port in INIT has a link and no subnet manager: start opensm, or the switch's own"
    states = f" ({', '.join(f'{port.name} is {port.state}' for port in down)})" if down else ""
    yield Finding("network", f"{fault}{states}. {remedy}")


def _memlock(facts: HostFacts) -> Iterator[Finding]:
    if active_ports(facts) and facts.memlock is not None and facts.memlock < _LEAST_MEMLOCK:
        yield Finding(
            "network",
            f"ranks may lock only {describe_bytes(facts.memlock)} of memory, too little for RDMA. Set "
            "memlock to unlimited in /etc/security/limits.conf, LimitMEMLOCK=infinity for slurmd, or "
            "docker run --ulimit memlock=-1",
        )


def transport(log: str) -> str | None:
    """The network that NCCL took, such as ``IB`` or ``Socket``, from a log with NCCL_DEBUG=INFO."""
    found = re.search(r"NCCL INFO Using network (.*\S)", log)
    return found[1] if found else None


def on_sockets(host: HostReport, log: str) -> Finding | None:
    """For a job of several hosts."""
    if transport(log) != "Socket" or not host.rdma_ports:
        return None
    if setting := re.search(r"NCCL_IB_DISABLE(?= set by environment to [1-9])|NCCL_NET(?= set by env)", log):
        remedy = f"Unset {setting[0]}, which may also stand in /etc/nccl.conf or ~/.nccl.conf"
    elif re.search(r"Failed to (open|load) libibverbs", log):
        remedy = "NCCL cannot load libibverbs: install rdma-core where the ranks run"
    else:
        remedy = "Check NCCL_IB_HCA, that the ranks can open /dev/infiniband, and on AWS install aws-ofi-nccl"
    ports = ", ".join(host.rdma_ports)
    return Finding(
        "network", f"NCCL uses TCP sockets, which are far slower than the RDMA of {ports}. {remedy}"
    )
