"""When to look into a collective that waits, to warn of it, and to give it up. No clock and no I/O."""

from __future__ import annotations

import math

from launchlib.failure.diagnosis import Diagnosis
from launchlib.spec.policy import Policy

WARNING_SECONDS = 60.0
_LEAST_PAUSE = 0.25


class Vigil:
    """Its shell asks the ranks how long they have waited, each time after ``pause``.

    If `heard` wants it, the shell has them diagnosed and calls `saw`. That is kept as ``seen`` for as long as
    the wait lasts: ranks that their backend's timeout ends can tell nothing afterwards.
    """

    def __init__(self, policy: Policy) -> None:
        self._limit = policy.hang_timeout or math.inf
        self._marks = [WARNING_SECONDS, self._limit, max(2.0, (policy.group_timeout or math.inf) / 2)]
        self._looked_at = self._warned_at = self._since = -math.inf
        self._waited, self._passed = 0.0, 0
        self.seen: Diagnosis | None = None

    @property
    def pause(self) -> float:
        """A rank may take two questions to notice a wait."""
        ahead = [mark - self._waited for mark in self._marks if mark > self._waited]
        return max(_LEAST_PAUSE, min([min(self._marks) / 2, *ahead]))

    @property
    def is_overdue(self) -> bool:
        return self._waited >= self._limit

    def heard(self, waited: float, now: float) -> bool:
        """Whether the longest wait has passed a mark since the last look."""
        if self._since > self._looked_at:  # Only now: the timeout may have ended it just as we asked.
            self.seen = None
        self._waited, self._since = waited, now - waited
        passed = 0 if self._since > self._looked_at else self._passed
        self._passed = sum(mark <= waited for mark in self._marks)
        return self._passed > passed or self.is_overdue

    def saw(self, diagnosis: Diagnosis, now: float) -> bool:
        """Whether to warn of it."""
        self.seen, self._looked_at = diagnosis, now
        if diagnosis.kind == "running":  # It has just ended.
            self._waited = 0.0
        is_due = self._waited >= WARNING_SECONDS and self._warned_at < self._since and not self.is_overdue
        if is_due:
            self._warned_at = now
        return is_due
