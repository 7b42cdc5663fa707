"""What a host's GPUs mean for a job: whether they can be used, and why not."""

from __future__ import annotations

from collections.abc import Sequence

from launchlib.spec.facts import HostFacts
from launchlib.spec.ranges import counted

BROKEN = "the GPU driver does not work"
_ON_CPUS = "To run on CPUs, set CUDA_VISIBLE_DEVICES=''"
# By the error's number in cuda.h.
_REMEDIES = {
    "error 101:": "List each GPU once in CUDA_VISIBLE_DEVICES",
    "error 802:": "Start nvidia-fabricmanager, of the driver's own version",
    "error 803:": "Its library and its kernel module differ, as after an upgrade: reboot the host",
    "error 804:": "Take CUDA's compat folder off LD_LIBRARY_PATH, or reboot the host after an upgrade",
}
_OLDEST_CAPABILITY = {12: (5, 0), 13: (7, 5)}  # By CUDA's major version.


def dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def is_cpu_build(facts: HostFacts) -> bool:
    """A host on which no torch was seen may yet get one, from shell text."""
    return "torch" in facts.modules and not facts.torch_has_gpu


def breakdown(facts: HostFacts) -> str | None:
    """In the driver's own words, with the remedy."""
    failure = facts.driver.failure
    if not failure:
        return None
    remedies = [remedy for code, remedy in _REMEDIES.items() if code in failure]
    remedy = remedies[0] if remedies else "See the host's dmesg, and whether nvidia-smi or rocm-smi works"
    return f"{BROKEN}: {failure}. {remedy}. {_ON_CPUS}"


def mismatch(facts: HostFacts, ranks: int) -> str | None:
    """Why this build of torch cannot use the ranks' GPUs. A driver runs every CUDA of its major version."""
    built_for, newest = facts.torch_cuda, facts.driver.cuda
    if not (built_for and newest):
        return None
    torch = f"torch {facts.torch_version} is built for CUDA {dotted(built_for)}"
    if newest[0] < built_for[0]:
        return (
            f"the GPU driver is too old: it runs CUDA up to {dotted(newest)}, and {torch}. "
            f"Install a torch for CUDA {newest[0]}, or a newer driver"
        )
    oldest = max((floor for major, floor in _OLDEST_CAPABILITY.items() if major <= built_for[0]), default=())
    for card in facts.driver.cards[:ranks]:
        if card.capability < oldest:
            return (
                f"the {card.name} is too old: it has compute capability {dotted(card.capability)}, and "
                f"{torch}, which needs {dotted(oldest)}. Install a torch for an earlier CUDA, "
                "or leave the card out of CUDA_VISIBLE_DEVICES"
            )
    return None


def absence(facts: HostFacts) -> str | None:
    """Why a host that shows signs of GPUs has none for the job. None if there is no sign, or no wish."""
    driver = facts.driver
    if facts.gpus or driver.is_unwanted:
        return None
    if facts.torch_has_xpu:
        return "launchlib does not support Intel's GPUs. To use xccl, write a Backend and give the slots"
    if driver.failure:
        return breakdown(facts)
    if driver.on_bus == ("AMD",) and (facts.torch_cuda or not facts.torch_has_gpu):
        return "it has AMD GPUs, which only a ROCm build of torch can use. Install one"
    if driver.refusal and driver.selection:
        return f"{driver.selection} names no GPU of this host. Correct it, or unset it"
    if driver.refusal and driver.on_bus:
        return f"it has GPUs, but {driver.refusal}. Ask the scheduler for some, and check access to /dev"
    if "NVIDIA" in driver.on_bus:
        return "it has NVIDIA GPUs, but no libcuda.so.1. Install the driver, or give the container its GPUs"
    return None


def describe(hosts: Sequence[HostFacts]) -> str:
    """Such as ``16 GPUs (NVIDIA H100)``."""
    if count := sum(facts.gpus for facts in hosts):
        names = dict.fromkeys(card.name for facts in hosts for card in facts.driver.cards)
        return f"{counted(count, 'GPU')} ({', '.join(names)})"
    hidden = [facts.driver.selection for facts in hosts if facts.driver.is_unwanted]
    return f"no GPU ({hidden[0]})" if hidden else "no GPU"
