"""Says how far a long transfer has come. No clock and no I/O."""

from __future__ import annotations

from launchlib.report import describe_bytes

_LEAST_SECONDS, _MOST_SECONDS = 2.0, 30.0


class Meter:
    """Adds up the parts that are under way together. The longer they take, the less often it speaks."""

    def __init__(self, doing: str) -> None:
        self._doing = doing
        self._parts: dict[object, tuple[int, int]] = {}
        self._began = self._due = 0.0

    def note(self, part: object, done: int, total: int, now: float) -> str | None:
        if not self._parts:
            self._began, self._due = now, now + _LEAST_SECONDS
        self._parts[part] = done, total
        if done == total and all(each == whole for each, whole in self._parts.values()):
            self._parts.clear()
        if not self._parts or now < self._due:
            return None
        seconds = now - self._began
        self._due = now + min(max(_LEAST_SECONDS, seconds / 2), _MOST_SECONDS)
        done, total = map(sum, zip(*self._parts.values(), strict=True))
        rate = describe_bytes(int(done / seconds))
        return f"{self._doing}: {describe_bytes(done)} of {describe_bytes(total)}, at {rate}/s"
