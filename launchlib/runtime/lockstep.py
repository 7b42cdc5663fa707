"""Whether a session's ranks are still in step, so that their next collectives would match."""

from __future__ import annotations

from collections.abc import Mapping


class Lockstep:
    """Once ``why_lost`` is set it stays, because a collective that was begun cannot be taken back."""

    def __init__(self) -> None:
        self.why_lost: str | None = None
        self._counts: dict[int, Mapping[str, int | None]] = {}
        self._endings: dict[int, str | None] = {}
        self._has_news = False

    def record(self, rank: int, counts: Mapping[str, int | None], traceback: str | None) -> None:
        """A rank has ended a call, having begun so many collectives in each group; None if uncounted."""
        self._has_news |= counts != self._counts.get(rank) or traceback is not None
        self._counts[rank], self._endings[rank] = counts, traceback

    def collective_failed(self, rank: int) -> None:
        self._lose(f"A collective failed on rank {rank}, so the process group cannot be trusted.")

    def compare(self) -> None:
        """Call when no rank is busy."""
        endings, self._endings = set(self._endings.values()), {}
        if not self._has_news:
            return
        self._has_news = False
        seen: dict[str, int | None] = {}
        for counts in self._counts.values():
            if any(seen.setdefault(group, count) != count for group, count in counts.items()):
                self._lose(
                    "The ranks have begun different numbers of collectives, so the next would not match."
                )
        # Ranks that raised the same error at the same line are taken to have come equally far.
        was_interrupted = any(ending and ending.endswith("KeyboardInterrupt\n") for ending in endings)
        if None in seen.values() and len(self._counts) > 1 and (len(endings) > 1 or was_interrupted):
            self._lose("The ranks stopped at different places, and this backend does not count collectives.")

    def _lose(self, why: str) -> None:
        self.why_lost = self.why_lost or why
