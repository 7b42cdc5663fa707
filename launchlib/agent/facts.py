"""What the planner needs to know about this host."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys

from . import environment, network
from .environment import HostProblem, which

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .wire import Message

_gpu_counts: dict[str, int] = {}


def gather(question: Message) -> Message:
    cwd = _working_folder(question)
    env = environment.compose(question["environment"], cwd)
    python = _interpreter(question, env, cwd)
    env["PATH"] = os.path.dirname(python) + ":" + env["PATH"]
    if question["interpreter"]:
        python = _interpreter({"python": question["interpreter"]}, env, cwd)
    facts = {
        "cwd": cwd,
        "python": python,
        "python_version": ".".join(map(str, sys.version_info[:3])),
        "has_plain_python": os.path.exists(os.path.join(os.path.dirname(python), "python")),
        "gpus": _count_gpus(env),
        "has_rdma": bool(_listing("/sys/class/infiniband")),
        "interfaces": network.interfaces(),
        "ssh_address": "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3]) or None,
        "variables": sorted(env),
        "programs": [name for name in question["programs"] if which(name, env, cwd)],
        "files": [name for name in question["files"] if os.path.exists(os.path.join(cwd, name))],
        "shared_memory": _free_bytes("/dev/shm"),
        "mpi": _mpi(question["mpirun"], env, cwd) if question["mpirun"] else None,
    }
    if question["modules"] or question["libraries"] or python != sys.executable:
        wanted = json.dumps({"modules": question["modules"], "libraries": question["libraries"]})
        facts.update(environment.ask_python([python, environment.probe_script(), wanted], env, cwd, python))
    return facts


def _working_folder(question: Message) -> str:
    home = os.path.expanduser("~")
    folder: str = question["default_cwd"] if os.path.isdir(question["default_cwd"]) else home
    for step in question["cwd"]:
        folder = os.path.normpath(os.path.join(folder, os.path.expanduser(step)))
    if not os.path.isdir(folder) or not os.access(folder, os.X_OK):
        raise HostProblem(
            f"there is no folder {folder} to work in. Create it, or ship one with EnvSpec(sync=...)"
        )
    return folder


def _interpreter(question: Message, env: dict[str, str], cwd: str) -> str:
    named = question["python"]
    choices = [named] if named else [*filter(None, [question["default_python"]]), "python3", "python"]
    for choice in choices:
        path = which(choice, env, cwd)
        if path:
            return path
    if named and os.path.isdir(os.path.join(cwd, os.path.expanduser(named))):
        raise HostProblem(f"{named} is a folder. Name the interpreter in it, such as {named}/bin/python")
    raise HostProblem(f"found no interpreter {named or 'python3'}. Set EnvSpec(python=...) or activate=...")


def _count_gpus(env: dict[str, str]) -> int:
    tool = which("nvidia-smi", env)
    if tool is None:
        return 0
    if tool not in _gpu_counts:
        code, listing = environment.ask([tool, "-L"], env)
        _gpu_counts[tool] = 0 if code else len(re.findall(r"^GPU \d", listing, re.M))
    if "CUDA_VISIBLE_DEVICES" not in env:
        return _gpu_counts[tool]
    visible = 0
    for device in map(str.strip, env["CUDA_VISIBLE_DEVICES"].split(",")):
        # CUDA ignores the list from its first invalid entry on.
        if not (
            device.startswith(("GPU-", "MIG-")) or (device.isdigit() and int(device) < _gpu_counts[tool])
        ):
            break
        visible += 1
    return visible


def _mpi(program: str, env: dict[str, str], cwd: str) -> Message | None:
    path = which(program, env, cwd)
    if path is None:
        return None
    banner = environment.ask([path, "--version"], env)[1]
    found = re.search(r"\((?:Open MPI|OpenRTE)\) (\d[\w.]*)|HYDRA.*?Version:\s+(\d[\w.]*)", banner, re.S)
    if not found:
        raise HostProblem(f"{path} is neither Open MPI nor MPICH; its --version says: {banner.strip()[:200]}")
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(path)))
    names = ["libmpi.so.40"] if found[1] else ["libmpi.so.12", "libmpich.so.12"]
    folders = [os.path.join(prefix, name) for name in ("lib", "lib64", f"lib/{os.uname().machine}-linux-gnu")]
    libraries = [os.path.join(folder, name) for folder in folders for name in names]
    return {
        "path": path,
        "flavor": "openmpi" if found[1] else "mpich",
        "version": found[1] or found[2],
        "library": next(filter(os.path.exists, libraries), None),
    }


def _listing(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def _free_bytes(folder: str) -> int:
    with contextlib.suppress(OSError):
        usage = os.statvfs(folder)
        return usage.f_bavail * usage.f_frsize
    return 0
