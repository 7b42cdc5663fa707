"""This host's GPUs and RDMA ports, and what decides whether a job can use them."""

from __future__ import annotations

import json
import os
import pwd

from . import environment
from .processes import read_text, status

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.shapes import Facts, ProcessSettings

_DRIVER_SECONDS = 45  # A driver that is not kept loaded takes some seconds for each card.
_PCI, _RDMA = "/sys/bus/pci/devices", "/sys/class/infiniband"
# The kernel's part of NVIDIA's driver: on Linux, under WSL, and on Jetson.
_KERNEL_DRIVER = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg", "/dev/nvmap")
# By vendor and class. AMD's and Intel's plain graphics are in most laptops, and are no GPUs to train on.
_ACCELERATORS = {
    "0x10de": ("NVIDIA", ("0x0300", "0x0302")),
    "0x1002": ("AMD", ("0x0380", "0x1200")),
}
_HIP_SELECTORS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_CAP_IPC_LOCK = 1 << 14
_working: dict[str, Facts] = {}  # Only good answers are kept, since the user is about to mend a bad one.


def driver(python: str, env: dict[str, str], cwd: str, hip: str | None, with_memory: bool) -> Facts:
    """``hip`` is the library to ask in place of CUDA's."""
    selectors = _HIP_SELECTORS if hip else ("CUDA_VISIBLE_DEVICES",)
    selection = {name: env[name] for name in selectors if name in env}
    known: Facts = {"selection": " ".join(f"{name}={value!r}" for name, value in selection.items())}
    if next(iter(selection.values()), None) in ("", "-1"):
        return {**known, "is_unwanted": True}
    has_kernel_part = any(map(os.path.exists, _KERNEL_DRIVER))
    if hip or has_kernel_part or _has_libcuda(env, cwd):
        known.update(_ask(python, env, cwd, hip, with_memory))
    if "cards" not in known:
        on_bus = known["on_bus"] = _vendors_on_bus()
        is_stub = known.pop("is_stub", False)
        # Without cards, a library that finds none is as it should be: login nodes have one, to link with.
        if "refusal" in known and not hip and "NVIDIA" in on_bus and (is_stub or not has_kernel_part):
            cause = "a stub is first on LD_LIBRARY_PATH" if is_stub else "its kernel module is not loaded"
            known["failure"] = f"{cause}, and {known.pop('refusal')}"
    return known


def _has_libcuda(env: dict[str, str], cwd: str) -> bool:
    """A look where the loader would look, which spares a host without a driver the start of a process."""
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(":"))
    is_on_path = any(os.path.exists(os.path.join(cwd, folder, "libcuda.so.1")) for folder in folders)
    return is_on_path or "libcuda.so.1" in read_text("/etc/ld.so.cache")


def _ask(python: str, env: dict[str, str], cwd: str, hip: str | None, with_memory: bool) -> Facts:
    wanted = json.dumps({"hip": hip, "memory": with_memory, "seconds": _DRIVER_SECONDS})
    argv = [python, "-I", "-S", os.path.join(os.path.dirname(__file__), "driver.py"), wanted]
    key = repr((argv, sorted(env.items())))
    answer = _working.get(key) or environment.ask_python(argv, env, cwd, "asking the GPU driver")
    if "cards" in answer and not with_memory:
        _working[key] = answer
    return answer


def _vendors_on_bus() -> list[str]:
    found = set()
    for device in _listing(_PCI):
        name, classes = _ACCELERATORS.get(read_text(f"{_PCI}/{device}/vendor").strip(), ("", ()))
        if name and read_text(f"{_PCI}/{device}/class").startswith(classes):
            found.add(name)
    return sorted(found)


def has_rdma() -> bool:
    return bool(_listing(_RDMA))


def rdma_ports() -> list[Facts]:
    """sysfs gives a state as ``4: ACTIVE``."""
    return [
        {
            "name": f"{device}:{port}",
            "state": read_text(f"{_RDMA}/{device}/ports/{port}/state").rpartition(":")[2].strip(),
            "link_layer": read_text(f"{_RDMA}/{device}/ports/{port}/link_layer").strip(),
        }
        for device in _listing(_RDMA)
        for port in _listing(f"{_RDMA}/{device}/ports")
    ]


def memlock(settings: ProcessSettings) -> int | None:
    """How many bytes a rank may pin, given what ``activate`` has set. None is no limit."""
    import resource

    kind = resource.RLIMIT_MEMLOCK
    limit: int = dict(settings.get("limits", ())).get(kind, resource.getrlimit(kind))[0]
    is_exempt = int(status(os.getpid()).get("CapEff", "0"), 16) & _CAP_IPC_LOCK
    return None if is_exempt or limit == resource.RLIM_INFINITY else limit


def nccl_settings(env: dict[str, str], cwd: str) -> list[str]:
    """The variables that NCCL takes from its files, unless they are set.

    It reads them to the letter: a line with a space or anything else before the ``=`` sets nothing.
    """
    try:
        home = pwd.getpwuid(os.getuid()).pw_dir  # NCCL does not look at $HOME.
    except KeyError:
        home = os.devnull
    own = os.path.join(cwd, env.get("NCCL_CONF_FILE") or os.path.join(home, ".nccl.conf"))
    lines = [line for path in (own, "/etc/nccl.conf") for line in read_text(path).split("\n")]
    names = [line.partition("=")[0] for line in lines if "=" in line]
    return [name for name in names if name.startswith("NCCL_") and name.isidentifier()]


def _listing(folder: str) -> list[str]:
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []
