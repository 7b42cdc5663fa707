"""Evidence that a SIGKILL came from the kernel, for lack of memory."""

from __future__ import annotations

import collections
import os

from .processes import read_text

_WHOLE_HOST = "/proc/vmstat"


class MemoryWatch:
    """Counts the kernel's kills in the agent's cgroup, which the ranks inherit, and on the whole host."""

    def __init__(self) -> None:
        self._ours = _cgroup_counter() or _WHOLE_HOST
        self._samples: collections.deque[tuple[int, int]] = collections.deque(maxlen=3)

    def sample(self) -> None:
        """To be called once a second."""
        self._samples.append((_kills(self._ours), _kills(_WHOLE_HOST)))

    def recent_kill(self) -> str | None:
        """Where a process was killed in the last few seconds: "here", "nearby" or nowhere."""
        ours, anywhere = self._samples[0]
        return "here" if _kills(self._ours) > ours else "nearby" if _kills(_WHOLE_HOST) > anywhere else None


def _kills(path: str) -> int:
    return int(read_text(path).partition("\noom_kill ")[2].partition("\n")[0] or 0)


def _cgroup_counter() -> str | None:
    paths = []
    for line in read_text("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            # A container has its own group mounted as the root.
            paths += [f"/sys/fs/cgroup/memory{own}/memory.oom_control" for own in (group, "")]
        elif not controllers:
            paths.append(f"/sys/fs/cgroup{group}/memory.events")
    return next(filter(os.path.exists, paths), None)
