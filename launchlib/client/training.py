"""What a session knows of its ranks' training: how long a safe stop may take, and what an unsafe one cost."""

from __future__ import annotations

from launchlib.protocol.stopmark import SAFE_POINT
from launchlib.spec.role import DEFAULT_ROLE
from launchlib.stacks import name_ranks

_STEPS_OF_PATIENCE = 3
_FIRST_STEP_SECONDS, _LEAST_SECONDS, MOST_SECONDS = 2.0, 5.0, 60.0


class TrainingWatch:
    def __init__(self) -> None:
        self._began = 0.0
        self._ends: dict[int, tuple[str | None, int]] = {}
        self._step_seconds = 0.0  # Of the last call that made steps.

    def begin_call(self, now: float) -> None:
        self._began, self._ends = now, {}

    def record(self, rank: int, steps: int, stopped_in: str | None, now: float) -> None:
        """A rank has come to the end of a call."""
        self._ends[rank] = stopped_in, steps
        if steps:
            self._step_seconds = (now - self._began) / steps

    def patience(self, steps: int, now: float) -> float:
        """Seconds to wait for the next step, when this call has made so many. It may never come."""
        if steps:
            least, seconds = _LEAST_SECONDS, (now - self._began) / steps
        else:
            least, seconds = _FIRST_STEP_SECONDS, self._step_seconds
        return min(max(least, _STEPS_OF_PATIENCE * seconds), MOST_SECONDS) if seconds else 0.0

    def take_doubt(self) -> str | None:
        """What an interrupt may have broken, once. Call when no rank is busy."""
        ends, self._ends = self._ends, {}
        places: dict[tuple[str | None, int], list[int]] = {}
        for rank, place in sorted(ends.items()):
            places.setdefault(place, []).append(rank)
        parts = {part for part, _ in places}
        is_level = len({steps for _, steps in places}) == 1
        if parts <= {None} or (parts <= {None, SAFE_POINT} and is_level):
            return None
        where = "; ".join(
            f"{name_ranks(DEFAULT_ROLE, ranks)} {f'in {part} ' if part not in (None, SAFE_POINT) else ''}"
            + (f"after step {steps}" if steps else "before the first step")
            for (part, steps), ranks in places.items()
        )
        return (
            f"The model may be spoiled, as the ranks were not stopped between the same two steps: {where}. "
            "Weights and gradients may be half updated or differ between ranks, and DDP or FSDP may go on to "
            "train wrongly with no error. Build the model and the optimizer anew, from a checkpoint."
        )
