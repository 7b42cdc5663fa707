"""Run by a job's interpreter, to say what it has without importing any of it.

Usage: python probe.py [JSON]. Without an argument it reports its environment.
"""

from __future__ import annotations

import sys

if __name__ == "__main__" and sys.path[0].endswith("agent"):
    del sys.path[0]  # Our neighbours must not shadow the user's packages.

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import re
import resource


def _find(name: str) -> str | None:
    """Where a module lies. Unlike ``find_spec`` on a dotted name, this imports no parent."""
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in rest:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
    if name == "torch" and spec and not spec.origin:
        return None  # A bare folder, such as an uninstall leaves behind.
    return (spec.origin or "") if spec else None


def _torch(origin: str | None) -> dict[str, str]:
    """The build's version, and that of its CUDA, ROCm or Intel toolkit if it has one."""
    with contextlib.suppress(OSError), open(
        os.path.join(os.path.dirname(origin or "/"), "version.py")
    ) as file:
        return dict(re.findall(r"""^(__version__|cuda|hip|xpu)\b[^=\n]*= *['"](.+)['"]""", file.read(), re.M))
    return {}


def _hip_library(torch_origin: str) -> str:
    """A wheel brings its own, inside torch or beside it."""
    import glob

    packages = glob.escape(os.path.dirname(os.path.dirname(torch_origin)))
    roots = [f"{packages}/torch", f"{packages}/_rocm_sdk_core", os.environ.get("ROCM_PATH", "/opt/rocm")]
    found = [path for root in roots for path in sorted(glob.glob(f"{root}/lib/libamdhip64.so*"))]
    return found[0] if found else "libamdhip64.so"


def _load_error(library: str) -> str | None:
    import ctypes

    try:
        ctypes.CDLL(library)
    except OSError as error:
        return str(error)
    return None


def _report() -> dict[str, object]:
    if len(sys.argv) == 1:
        with open("/proc/self/environ", "rb") as file:
            entries = file.read().decode("utf-8", "surrogateescape").split("\0")
        kinds = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
        return {
            "env": dict(entry.partition("=")[::2] for entry in entries if entry),
            "settings": {
                "umask": os.umask(0),
                "limits": [(kind, resource.getrlimit(kind)) for kind in kinds],
            },
        }
    wanted = json.loads(sys.argv[1])
    sys.path.insert(0, os.getcwd())
    origin = _find("torch")
    torch = _torch(origin)
    return {
        "python_version": ".".join(map(str, sys.version_info[:3])),
        "modules": [name for name in wanted["modules"] if _find(name) is not None],
        "libraries": [name for name in wanted["libraries"] if _load_error(name) is None],
        "torch_version": torch.get("__version__"),
        "torch_has_gpu": "cuda" in torch or "hip" in torch,
        "torch_has_xpu": "xpu" in torch,
        "torch_cuda": [int(part) for part in re.findall(r"\d+", torch.get("cuda", ""))[:2]],
        "hip": _hip_library(origin) if origin and "hip" in torch else None,
    }


if __name__ == "__main__":
    sys.stdout.write(f"\0launchlib\0{json.dumps(_report())}\0launchlib\0")
