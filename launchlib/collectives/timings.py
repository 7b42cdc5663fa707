"""Latency and bandwidth, by the formulas of nccl-tests."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

from launchlib import Launcher, Session, SpecError
from launchlib.collectives.ranks.cases import COLLECTIVES, WIDTHS
from launchlib.collectives.ranks.timing import time_collective, time_transfers
from launchlib.collectives.tables import Section, Table, byte_size, figure
from launchlib.collectives.target import Api, Target, some_of, verdict, whole_number, whole_numbers
from launchlib.collectives.timing import Timing
from launchlib.display.progress import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MODES = ("blocking", "non-blocking")
_SIZES = tuple(4**power for power in range(1, 12))
_WHOLE_BUFFER = ("broadcast", "reduce", "all_reduce", "send_recv")  # The others have a share for each rank.
_WIDEST_WINDOW = 8
_WINDOW_BYTES = 16 << 20
_HEAD = ("size", "p50 us", "p75 us", "p95 us", "algbw GB/s", "busbw GB/s")


@attrs.frozen(repr=False)
class Benchmark(Table):
    """What ``benchmark`` measured, with a ``Timing`` for each row in ``timings``. It prints as a table.

    Add several with ``+``, to compare them in one table or plot.
    """

    timings: tuple[Timing, ...]

    @property
    def ok(self) -> bool:
        """Whether no result was wrong, and something was measured."""
        statuses = {timing.status for timing in self.timings}
        return "passed" in statuses and "failed" not in statuses

    def __add__(self, other: Benchmark) -> Benchmark:
        return Benchmark(self.timings + other.timings) if isinstance(other, Benchmark) else NotImplemented

    def plot(self) -> Figure:
        """Return a matplotlib figure of latency and bus bandwidth by size, a line for each label and mode."""
        from launchlib.collectives.plot import draw

        return draw(self._series())

    def _series(self) -> list[list[Timing]]:
        series: dict[str, list[Timing]] = {}
        for timing in self.timings:
            series.setdefault(_title(timing), []).append(timing)
        return list(series.values())

    def _records(self) -> Sequence[Timing]:
        return self.timings

    def _summary(self) -> str:
        labels = ", ".join(dict.fromkeys(timing.label for timing in self.timings))
        if wrong := sum(timing.status == "failed" for timing in self.timings):
            return f"{labels}: WRONG RESULTS in {wrong} of {len(self.timings)} measurements"
        return f"{labels}: {'all results were right' if self.ok else 'nothing was measured'}"

    def _sections(self) -> list[Section]:
        return [Section(_HEAD, list(map(_cells, series)), _title(series[0])) for series in self._series()]

    def _remarks(self) -> list[str]:
        faulty = (next((timing for timing in series if timing.reason), None) for series in self._series())
        return [f"{_title(timing)}: {timing.reason}" for timing in faulty if timing]


def _title(timing: Timing) -> str:
    return f"{timing.label} {timing.collective}, {timing.mode}, {timing.dtype}, world of {timing.world_size}"


def _cells(timing: Timing) -> list[str]:
    values = (timing.p50_us, timing.p75_us, timing.p95_us, timing.algbw_gb_s, timing.busbw_gb_s)
    cells = [byte_size(timing.bytes), *map(figure, values)]
    if timing.status != "passed":
        cells[1] = "FAILED" if timing.status == "failed" else timing.status
    return cells


def benchmark(
    launcher: Launcher,
    collectives: str | Iterable[str] | None = None,
    *,
    sizes: int | Iterable[int] = _SIZES,
    modes: str | Iterable[str] = _MODES,
    dtype: str = "float32",
    pairs: Iterable[tuple[int, int]] | None = None,
    iterations: int = 20,
    api: Api | None = None,
    label: str | None = None,
    progress: bool | None = None,
) -> Benchmark:
    """Time collectives on all of the ranks of ``launcher``, and return a ``Benchmark`` to print or plot.

    Args:
        collectives: Names such as ``"all_gather"``. None is ``"all_reduce"``, or ``"send_recv"`` with pairs.
        sizes: In bytes; by default 4 B to 4 MiB.
        modes: ``"blocking"`` times one call at a time, and ``"non-blocking"`` several in flight.
        dtype: The elements' type, by torch's name.
        pairs: The source and target ranks of ``"send_recv"``, which all send at once. None is ``[(0, 1)]``.
        iterations: How often each is timed.
        api: ``"torch"`` or ``"mpi4py"``. None is torch, unless the launcher has no backend.
        label: The run's name in tables and plots. None is the backend's.
        progress: Whether to show a bar. None shows one in a terminal or a notebook.
    """
    target = Target.of(launcher, api)
    if collectives is None:
        collectives = "all_reduce" if pairs is None else "send_recv"
    names = some_of("collectives", collectives, (*COLLECTIVES, "send_recv"))
    wanted, ways = whole_numbers("sizes", sizes), some_of("modes", modes, _MODES)
    some_of("dtype", [dtype], WIDTHS)
    whole_number("iterations", iterations)
    if pairs is not None and "send_recv" not in names:
        raise SpecError("pairs are for 'send_recv'; add it to the collectives, or leave them out")
    links = _to_pairs([(0, 1)] if pairs is None else pairs)
    timings = []
    with (
        Progress(len(names) * len(ways) * len(wanted), progress) as bar,
        target.launcher.session() as session,
    ):
        target.confirm(session)
        world_size, last = session.world_size, max(map(max, links))
        if "send_recv" in names and last >= world_size:
            raise SpecError(f"send_recv needs rank {last}, and the launcher's last is {world_size - 1}")
        steps = [
            Timing(label or target.label(session), name, mode, dtype, world_size, size, "passed")
            for name, mode in itertools.product(names, ways)
            for size in _rounded(wanted, WIDTHS[dtype] * _shares(name, world_size))
        ]
        bar.total = len(steps)
        for bar.done, step in enumerate(steps):
            bar.show(f"{step.collective} of {byte_size(step.bytes)}, {step.mode}")
            timings.append(_measure(session, target.api, step, links, iterations))
    return Benchmark(tuple(timings))


def _to_pairs(given: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    try:
        pairs = [(source, target) for source, target in given]
    except (TypeError, ValueError):
        pairs = []
    ranks = [whole_number("a rank in pairs", rank, least=0) for pair in pairs for rank in pair]
    if not ranks or len(set(ranks)) < len(ranks):
        raise SpecError(f"pairs must be such as [(0, 1), (2, 3)], with no rank in it twice; got {given!r}")
    return pairs


def _shares(collective: str, world_size: int) -> int:
    return 1 if collective in _WHOLE_BUFFER else world_size


def _rounded(sizes: list[int], unit: int) -> list[int]:
    return sorted({max(1, size // unit) * unit for size in sizes})


def _measure(session: Session, api: Api, step: Timing, pairs: list[tuple[int, int]], times: int) -> Timing:
    count = step.bytes // WIDTHS[step.dtype] // _shares(step.collective, step.world_size)
    window = 1 if step.mode == "blocking" else max(2, min(_WIDEST_WINDOW, _WINDOW_BYTES // step.bytes))
    if step.collective == "send_recv":
        answers = session.call(time_transfers, api, pairs, count, step.dtype, window, times)
    else:
        answers = session.call(time_collective, api, step.collective, count, step.dtype, window, times)
    status, reason = verdict(answer[:2] for answer in answers)
    # A collective has taken as long as its slowest rank; a root may be done before its data has arrived.
    seconds = [max(by_rank) for by_rank in zip(*filter(None, (answer[2] for answer in answers)), strict=True)]
    if status != "passed" or not seconds:
        return attrs.evolve(step, status=status, reason=reason)
    return with_figures(step, seconds)


def with_figures(timing: Timing, seconds: list[float]) -> Timing:
    cuts = statistics.quantiles(seconds, n=20, method="inclusive") if len(seconds) > 1 else seconds * 19
    p50, p75, p95 = cuts[9], cuts[14], cuts[18]
    others = (timing.world_size - 1) / timing.world_size
    factor = 2 * others if timing.collective == "all_reduce" else others
    if timing.collective in ("broadcast", "reduce", "send_recv"):
        factor = 1
    algbw = timing.bytes / p50 / 1e9
    return attrs.evolve(
        timing,
        p50_us=p50 * 1e6,
        p75_us=p75 * 1e6,
        p95_us=p95 * 1e6,
        algbw_gb_s=algbw,
        busbw_gb_s=algbw * factor,
    )
