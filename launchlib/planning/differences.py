"""What would let a job start, and hurt it later: hosts that differ, small /dev/shm, wrong clocks."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable, Iterator, Sequence

from launchlib.planning import devices
from launchlib.planning.request import Request
from launchlib.report import Finding, HostReport, describe_bytes, describe_mpi
from launchlib.spec.ranges import counted, fold_names

_LEAST_SHARED_MEMORY = 500_000_000
_MOST_SKEW_SECONDS = 2.0

Warnings = Iterator[tuple[str, Finding]]


def with_warnings(request: Request, hosts: Sequence[HostReport]) -> list[HostReport]:
    by_name = {host.name: host for host in hosts}
    examined = [host for host in hosts if host.python]
    for rule in (_software, _gpus, _folders, _shared_memory, _clocks) if examined else ():
        for name, finding in rule(request, examined):
            by_name[name] = by_name[name]._with_finding(finding)
    return list(by_name.values())


def _odd_ones(
    hosts: Sequence[HostReport], topic: str, describe: Callable[[HostReport], str], remedy: str
) -> Warnings:
    """Those that differ from most; in a tie, from the earliest."""
    usual = collections.Counter(map(describe, hosts)).most_common(1)[0][0]
    others = fold_names(host.name for host in hosts if describe(host) == usual)
    for host in hosts:
        if describe(host) != usual:
            yield host.name, Finding(topic, f"{describe(host)} here, but {usual} on {others}. {remedy}")


def _minor(version: str | None) -> str:
    return ".".join((version or "").split(".")[:2])


def _software(request: Request, hosts: Sequence[HostReport]) -> Warnings:
    choose = "with EnvSpec(python=...) or activate=..."
    yield from _odd_ones(
        hosts, "python", lambda h: f"Python {_minor(h.python_version)}", f"Choose one version, {choose}"
    )
    ours, theirs = _minor(request.caller.python_version), {_minor(host.python_version) for host in hosts}
    if len(theirs) == 1 and ours not in theirs:
        text = (
            f"Python {theirs.pop()} here, but {ours} in the caller. Scripts run; for functions, choose {ours}"
        )
        yield from ((host.name, Finding("python", f"{text} {choose}")) for host in hosts)
    yield from _odd_ones(
        hosts,
        "torch",
        lambda host: f"torch {host.torch_version}" if host.torch_version else "no torch",
        "Install one build everywhere; collectives between different ones can hang",
    )
    if request.uses_mpirun:
        remedy = "Install one version everywhere, or name it with Mpirun(program=...)"
        yield from _odd_ones(hosts, "mpi", lambda host: describe_mpi(host.mpi) or "no MPI", remedy)


def _gpus(request: Request, hosts: Sequence[HostReport]) -> Warnings:
    remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and dmesg for a card that has dropped out"
    having = [host for host in hosts if host.gpus]
    if not having:
        return
    most_first = sorted(having, key=lambda host: -(host.gpus or 0))  # Of two, the one with fewer is odd.
    yield from _odd_ones(most_first, "gpus", lambda host: counted(host.gpus or 0, "GPU"), remedy)
    sequel = ", so backend='auto' puts the whole job on gloo" if request.backend == "auto" else ""
    text = f"no GPU is visible here, unlike on {fold_names(host.name for host in having)}{sequel}. {remedy}"
    for host in hosts:
        if not (host.gpus or any(devices.BROKEN in finding.text for finding in host.findings)):
            yield host.name, Finding("gpus", text)


def _folders(request: Request, hosts: Sequence[HostReport]) -> Warnings:
    """A host that lacks the caller's folder works in its home, and says nothing."""
    wanted = request.caller.cwd
    if request.env.cwd or request.env.sync or all(host.cwd != wanted for host in hosts):
        return
    text = f"there is no {wanted} here, so the job would run in the home. Set EnvSpec(cwd=...) or sync=..."
    yield from ((host.name, Finding("folder", text)) for host in hosts if host.cwd != wanted)


def _shared_memory(request: Request, hosts: Sequence[HostReport]) -> Warnings:
    for host in hosts:
        if host.shared_memory is not None and host.shared_memory < _LEAST_SHARED_MEMORY:
            text = (
                f"/dev/shm has {describe_bytes(host.shared_memory)} free, and NCCL and DataLoader workers "
                "crash when it is full. Enlarge it, as with docker run --shm-size=8g"
            )
            yield host.name, Finding("/dev/shm", text)


def _clocks(request: Request, hosts: Sequence[HostReport]) -> Warnings:
    """Only the hosts need to agree; the caller's clock breaks a tie."""
    skews = {host.name: host.clock_skew or 0.0 for host in hosts}
    usual = min(statistics.median_low(skews.values()), statistics.median_high(skews.values()), key=abs)
    for name, skew in skews.items():
        if abs(skew - usual) > _MOST_SKEW_SECONDS:
            text = (
                f"its clock is {abs(skew - usual):.0f} s {'ahead of' if skew > usual else 'behind'} the "
                "others', which misleads whatever compares times of files or logs. Turn on NTP"
            )
            yield name, Finding("clock", text)
