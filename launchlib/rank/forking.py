"""Whether this process can be forked safely after its imports."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from typing import Any, Iterator

from ..agent.processes import read_text

_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd")  # Open once CUDA or ROCm is initialised, by whatever library.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)
_OF_A_RANK = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
)


@contextlib.contextmanager
def noting_rank_variables() -> Iterator[list[str]]:
    """Those that get looked up meanwhile. A module that keeps the answer would have it wrong in the forks."""
    kind: Any = type(os.environ)
    look_up, asked = kind.__getitem__, []

    def noting(environ: object, name: str) -> Any:
        if name in _OF_A_RANK:
            asked.append(name)
        return look_up(environ, name)

    kind.__getitem__ = noting
    try:
        yield asked
    finally:
        kind.__getitem__ = look_up


def lasting_threads() -> set[str]:
    """The ids of the threads that a fork leaves behind. OpenBLAS, for one, stops its own beforehand."""
    if len(os.listdir("/proc/self/task")) > 1:
        _ask_a_fork()
    return {
        thread
        for thread in os.listdir("/proc/self/task")
        if read_text(f"/proc/self/task/{thread}/comm").strip() not in ("", *_HARMLESS_THREADS)
    }


def why_unsafe(known_threads: set[str], rank_variables: list[str]) -> str | None:
    if rank_variables:
        return f"an import read {rank_variables[0]}, which is not known until a rank starts"
    cuda = sys.modules.get("torch.cuda")
    open_files = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    if any(path in _DRIVER_FILES for path in open_files) or (
        cuda and (cuda.is_initialized() or ("libcuda" in read_text("/proc/self/maps") and _ask_a_fork()))
    ):
        return "an import initialised CUDA, which does not survive a fork"
    if "mpi4py.MPI" in sys.modules:
        return "an import initialised MPI, which does not survive a fork"
    if threading.active_count() > 1:
        return f"an import started the thread {threading.enumerate()[1].name!r}, which a fork would lose"
    if set(os.listdir("/proc/self/task")) - known_threads and lasting_threads() - known_threads:
        return "an import started native threads, as a large tensor operation does, and a fork would hang"
    return None


def _ask_a_fork() -> bool:
    """Whether torch, in a throwaway child, finds CUDA spoilt."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About forking with threads, which is what this finds out.
        pid = os.fork()
    if not pid:
        try:
            os._exit(int(sys.modules["torch.cuda"]._is_in_bad_fork()))
        finally:
            os._exit(0)
    return os.waitpid(pid, 0)[1] != 0
