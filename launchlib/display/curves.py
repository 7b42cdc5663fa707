"""What a job's metrics have come to, in bounded memory, as text and as small plots."""

from __future__ import annotations

import math

import attrs

from launchlib.display import markup
from launchlib.display.transcript import clip
from launchlib.jobstore.events import Metrics

_MOST_PLOTS, _MOST_NAMES = 6, 16
_MOST_BINS = 160
_LARGEST = 1e300  # Beyond it, sums and differences would overflow.
_AXIS = "step"


def figure(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"


def spell(values: dict[str, float]) -> str:
    return "  ".join(f"{_label(name)}={figure(value)}" for name, value in [*values.items()][:_MOST_NAMES])


def _label(name: str) -> str:
    return clip("".join(letter if letter.isprintable() else " " for letter in name), 40)


class Latest:
    """Each name's last value, from the lowest rank that logs it."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        self.has_more = False
        self._sources: dict[str, tuple[int, int]] = {}

    def take(self, event: Metrics) -> None:
        source = -event.attempt, event.rank
        for name, value in event.values.items():
            if name not in self._sources and len(self._sources) >= _MOST_NAMES:
                self.has_more = True
            elif source <= self._sources.get(name, source):
                self._sources[name], self.values[name] = source, value


@attrs.define
class _Bin:
    x: float
    mean: float
    low: float
    high: float
    count: int = 1

    def absorb(self, other: _Bin) -> None:
        self.count += other.count
        share = other.count / self.count
        self.x += (other.x - self.x) * share
        self.mean += (other.mean - self.mean) * share
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)


class Curve:
    """One name's points from all ranks. Bins double in width as needed, and keep their extremes."""

    def __init__(self) -> None:
        self.bins: dict[float, _Bin] = {}
        self.not_finite = 0
        self.first_not_finite = self.first = self.last = 0.0
        self.by_step = False
        self._width = 2.0**-10
        self._attempt = 0
        self._calls: dict[tuple[str, int], int] = {}

    def add(self, event: Metrics, value: float) -> None:
        source, step = (event.role, event.rank), event.values.get(_AXIS, math.nan)
        calls = self._calls[source] = self._calls.get(source, 0) + 1
        self.by_step = abs(step) < _LARGEST
        x = step if self.by_step else calls
        if event.attempt > self._attempt:  # It goes on from a checkpoint, and what came after that is void.
            self._attempt, self.not_finite, self.last = event.attempt, 0, x
            self.bins = {key: kept for key, kept in self.bins.items() if kept.x < x}
        if not abs(value) < _LARGEST:
            self.first_not_finite = self.first_not_finite if self.not_finite else x
            self.not_finite += 1
            return
        self.first, self.last = (min(self.first, x), max(self.last, x)) if self.bins else (x, x)
        self._place(_Bin(x, value, value, value))
        while len(self.bins) > _MOST_BINS:
            narrow, self.bins, self._width = self.bins, {}, 2 * self._width
            for one in narrow.values():
                self._place(one)

    def _place(self, one: _Bin) -> None:
        there = self.bins.setdefault(one.x // self._width, one)
        if there is not one:
            there.absorb(one)


class Curves:
    def __init__(self) -> None:
        self._latest = Latest()
        self._curves: dict[str, Curve] = {}

    def take(self, event: Metrics) -> None:
        self._latest.take(event)
        for name, value in event.values.items():
            if name not in self._curves and name != _AXIS and len(self._curves) < _MOST_PLOTS:
                self._curves[name] = Curve()
            if name in self._curves:
                self._curves[name].add(event, value)

    def plain(self) -> str:
        return spell(self._latest.values)

    def html(self) -> str:
        latest = self._latest.values
        plots = [_plot(name, latest.get(name), curve) for name, curve in self._curves.items()]
        rest = spell({name: value for name, value in latest.items() if name not in self._curves})
        more = "  (job.metrics() has more names)" if self._latest.has_more else ""
        return (markup.side_by_side(plots) if plots else "") + (markup.note(rest + more) if rest else "")


def _plot(name: str, latest: float | None, curve: Curve) -> str:
    bins = sorted(curve.bins.values(), key=lambda one: one.x)
    axis = _AXIS if curve.by_step else "call"
    alarm = f"{curve.not_finite:,} NaN or infinite, from {axis} {figure(curve.first_not_finite)}"
    low, high = min((one.low for one in bins), default=0), max((one.high for one in bins), default=0)

    def point(x: float, y: float) -> tuple[float, float]:
        across = (x - curve.first) / (curve.last - curve.first) if curve.last > curve.first else 0.5
        return across, (y - low) / (high - low) if high > low else 0.5

    return markup.plot(
        _label(name),
        "" if latest is None else figure(latest),
        line=[point(one.x, one.mean) for one in bins],
        band=[point(one.x, one.high) for one in bins] + [point(one.x, one.low) for one in reversed(bins)],
        x_ends=(f"{axis} {figure(curve.first)}", figure(curve.last)) if bins else ("", ""),
        y_ends=(f"{low:.3g}", f"{high:.3g}") if bins else ("", ""),
        alarm=alarm if curve.not_finite else "",
    )
