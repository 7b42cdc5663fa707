"""What the planner needs to know about this host."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys

from ..protocol.orders import GatherFacts
from . import boot, environment, hardware, network
from .environment import HostProblem, which

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.shapes import Facts

_MPI_BANNER = (
    r"\((?:Open MPI|OpenRTE)\) (\d[\w.]*)|(?:HYDRA.*?Version:|Intel\(R\) MPI Library.*?Version)\s+(\d[\w.]*)"
)


@GatherFacts.answered_by
def gather(order: GatherFacts) -> Facts:
    cwd = _working_folder(order)
    env = environment.compose(order.environment, cwd)
    python = _interpreter(order.python, order.default_python, env, cwd)
    env["PATH"] = os.path.dirname(python) + ":" + env["PATH"]
    if order.interpreter:
        python = _interpreter(order.interpreter, None, env, cwd)
    facts: Facts = {
        "cwd": cwd,
        "python": python,
        "python_version": ".".join(map(str, sys.version_info[:3])),
        "has_plain_python": os.path.exists(os.path.join(os.path.dirname(python), "python")),
        "has_rdma": hardware.has_rdma(),
        "interfaces": network.interfaces(),
        "ssh_address": "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3]) or None,
        "variables": sorted({*env, *hardware.nccl_settings(env, cwd)}),
        "programs": [name for name in order.programs if which(name, env, cwd)],
        "files": [name for name in order.files if os.path.exists(os.path.join(cwd, name))],
        "is_fleeting": not boot.outlasts_container(cwd),
        "shared_memory": _free_bytes("/dev/shm"),
        "mpi": _mpi(order.mpirun, env, cwd) if order.mpirun else None,
    }
    if order.modules or order.libraries or python != sys.executable:
        wanted = json.dumps({"modules": order.modules, "libraries": order.libraries})
        facts.update(environment.ask_python([python, environment.probe_script(), wanted], env, cwd, python))
    facts["driver"] = hardware.driver(python, env, cwd, facts.pop("hip", None), order.thorough)
    facts["gpus"] = len(facts["driver"].get("cards", ()))
    if order.thorough:
        settings = environment.settings(order.environment, cwd)
        facts.update(rdma_ports=hardware.rdma_ports(), memlock=hardware.memlock(settings))
    return facts


def _working_folder(order: GatherFacts) -> str:
    home = os.path.expanduser("~")
    folder: str = order.default_cwd if os.path.isdir(order.default_cwd) else home
    for step in order.cwd:
        folder = os.path.normpath(os.path.join(folder, os.path.expanduser(step)))
    if not os.path.isdir(folder) or not os.access(folder, os.X_OK):
        raise HostProblem(
            f"there is no folder {folder} to work in. Create it, or ship one with EnvSpec(sync=...)"
        )
    return folder


def _interpreter(named: str | None, default: str | None, env: dict[str, str], cwd: str) -> str:
    choices = [named] if named else [*filter(None, [default]), "python3", "python"]
    for choice in choices:
        path = which(choice, env, cwd)
        if path:
            return path
    if named and os.path.isdir(os.path.join(cwd, os.path.expanduser(named))):
        raise HostProblem(f"{named} is a folder. Name the interpreter in it, such as {named}/bin/python")
    raise HostProblem(f"found no interpreter {named or 'python3'}. Set EnvSpec(python=...) or activate=...")


def _mpi(program: str, env: dict[str, str], cwd: str) -> Facts | None:
    path = which(program, env, cwd)
    if path is None:
        return None
    banner = environment.ask([path, "--version"], env)[1]
    found = re.search(_MPI_BANNER, banner, re.S)
    if not found:
        said = banner.strip()[:200]
        raise HostProblem(f"{path} is neither Open MPI nor MPICH nor Intel MPI; its --version says: {said}")
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(path)))
    names = ["libmpi.so.40"] if found[1] else ["libmpi.so.12", "libmpich.so.12"]
    places = ("lib", "lib64", "lib/release", f"lib/{os.uname().machine}-linux-gnu")
    folders = [os.path.join(prefix, place) for place in places]
    libraries = [os.path.join(folder, name) for folder in folders for name in names]
    return {
        "path": path,
        "flavor": "openmpi" if found[1] else "mpich",
        "version": found[1] or found[2],
        "library": next(filter(os.path.exists, libraries), None),
    }


def _free_bytes(folder: str) -> int:
    with contextlib.suppress(OSError):
        usage = os.statvfs(folder)
        return usage.f_bavail * usage.f_frsize
    return 0
