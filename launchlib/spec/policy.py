"""When a job is given up on, and how it is stopped."""

from __future__ import annotations

import math

import attrs

from launchlib.errors import SpecError
from launchlib.spec.state import restorable

_OPTIONAL = ("timeout", "stall_timeout", "group_timeout", "hang_timeout")
_LEAST_SECONDS = {
    **dict.fromkeys((*_OPTIONAL, "join_timeout"), 0.001),
    "hang_timeout": 1,
    "grace": 0,
    "lease": 1,
}


def require_seconds(what: str, value: object, least: float = 0.001) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < math.inf:
        raise SpecError(f"{what} must be a number of seconds, at least {least}; got {value!r}")
    return float(value)


@restorable
@attrs.frozen(kw_only=True)
class Policy:
    """When a job is given up on, how it is stopped, and how often it starts again. Times are in seconds.

    Args:
        timeout: The limit for the whole job, restarts included. None means no limit.
        stall_timeout: The limit for a time in which no rank prints or logs a metric. None means no limit.
        grace: How long a rank has between SIGTERM and SIGKILL.
        lease: How long a host and your machine may be out of touch before each gives the other up.
        restarts: How often a failed job starts again.
        join_timeout: How long to wait for the other hosts where each runs the program, and for a pool's lost
            hosts.
        group_timeout: How long torch lets a rank wait in a collective. None is torch's own default: 10
            minutes for nccl, and 30 for gloo.
        hang_timeout: Fail the job once a collective has waited so long, and name the rank at fault. With
            None, launchlib only warns, after a minute.
    """

    timeout: float | None = None
    stall_timeout: float | None = None
    grace: float = 10
    lease: float = 30
    restarts: int = 0
    join_timeout: float = 900
    group_timeout: float | None = None
    hang_timeout: float | None = None

    def __attrs_post_init__(self) -> None:
        for name, least in _LEAST_SECONDS.items():
            value = getattr(self, name)
            if value is not None or name not in _OPTIONAL:
                require_seconds(f"Policy.{name}", value, least)
        if (self.group_timeout or 0) > 1e9:  # torch counts it in nanoseconds, in 64 bits.
            raise SpecError(f"Policy.group_timeout can be at most 1e9 seconds; got {self.group_timeout!r}")
        if isinstance(self.restarts, bool) or not isinstance(self.restarts, int) or self.restarts < 0:
            raise SpecError(f"Policy.restarts must be a whole number, 0 or more; got {self.restarts!r}")
