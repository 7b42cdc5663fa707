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


@restorable
@attrs.frozen(kw_only=True)
class Policy:
    """All times are in seconds.

    ``timeout`` bounds the whole job, and ``stall_timeout`` the time without output from any rank.
    ``grace`` lies between SIGTERM and SIGKILL. ``lease`` is how long a host and the caller may be out
    of touch before each gives the other up. ``restarts`` is how often a failed job starts again.
    ``join_timeout`` bounds the wait for the other hosts, where each one runs the program.
    ``group_timeout`` is that of torch's process groups: how long a rank waits in a collective.
    ``hang_timeout`` has launchlib fail the job once a collective has waited so long, and say why it did.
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
            if value is None and name in _OPTIONAL:
                continue
            if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < math.inf:
                raise SpecError(f"Policy.{name} must be a number of seconds, at least {least}; got {value!r}")
        if (self.group_timeout or 0) > 1e9:  # torch counts it in nanoseconds, in 64 bits.
            raise SpecError(f"Policy.group_timeout can be at most 1e9 seconds; got {self.group_timeout!r}")
        if isinstance(self.restarts, bool) or not isinstance(self.restarts, int) or self.restarts < 0:
            raise SpecError(f"Policy.restarts must be a whole number, 0 or more; got {self.restarts!r}")
