"""Whether a session's ranks are still in step, so that their next collectives would match."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping

# By group: the collectives begun, or None if they are not counted, and the messages sent less those received.
GroupProgress = Mapping[str, tuple[int | None, int]]


class SessionStep:
    """Once ``why_lost`` is set it stays, because a collective that was begun cannot be taken back.

    ``needs_new_ranks``: a new process group would not help.
    """

    def __init__(self) -> None:
        self.why_lost: str | None = None
        self.needs_new_ranks = False
        self._progress: dict[int, GroupProgress] = {}
        self._endings: set[str | None] = set()

    def record(self, rank: int, progress: GroupProgress, traceback: str | None) -> None:
        """A rank has come to the end of a call."""
        self._progress[rank] = progress
        self._endings.add(traceback)

    def progress_of(self, ranks: Iterable[int]) -> list[GroupProgress | None]:
        return [self._progress.get(rank) for rank in ranks]

    def collective_failed(self, rank: int) -> None:
        self._lose(f"A collective failed on rank {rank}, so the process group cannot be trusted.")

    def device_failed(self, rank: int, error: str) -> None:
        if not self.needs_new_ranks:
            self.why_lost, self.needs_new_ranks = f"The CUDA context of rank {rank} is gone ({error}).", True

    def compare(self) -> None:
        """Call when no rank is busy."""
        endings, self._endings = self._endings, set()
        counts: dict[str, int | None] = {}
        balances: collections.Counter[str] = collections.Counter()
        for progress in self._progress.values() if endings else ():
            for group, (count, balance) in progress.items():
                balances[group] += balance
                if counts.setdefault(group, count) != count:
                    self._lose("The ranks have begun different numbers of collectives.")
        # After a call that went well, an open message is meant for a later one.
        if any(endings) and any(balances.values()):
            self._lose("A send or a receive was left open, and a later one would be taken for its partner.")
        # Ranks that raised the same error at the same line are taken to have come equally far.
        was_interrupted = any(ending and ending.endswith("KeyboardInterrupt\n") for ending in endings)
        if None in counts.values() and len(self._progress) > 1 and (len(endings) > 1 or was_interrupted):
            self._lose("The ranks stopped at different places, and this backend does not count collectives.")

    def _lose(self, why: str) -> None:
        self.why_lost = self.why_lost or why
