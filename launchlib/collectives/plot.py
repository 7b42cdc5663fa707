"""Draws a benchmark. It leaves pyplot alone, and so needs no display and keeps no figure alive."""

from __future__ import annotations

import io
from collections.abc import Sequence

from launchlib import LaunchError
from launchlib.collectives.tables import byte_size
from launchlib.collectives.timing import Timing

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise LaunchError("a plot needs matplotlib: pip install 'launchlib[plot]'") from error


class _ShownFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been used."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def draw(all_series: Sequence[Sequence[Timing]]) -> Figure:
    """A row for each collective. The band reaches from p50 to p95."""
    measured = [kept for series in all_series if (kept := [t for t in series if t.p50_us is not None])]
    if not measured:
        raise LaunchError("nothing was measured, so there is nothing to plot; the table says why")
    collectives = list(dict.fromkeys(series[0].collective for series in measured))
    firsts = [series[0] for series in measured]
    runs = list(dict.fromkeys(_run_name(first, firsts) for first in firsts))
    figure = _ShownFigure(figsize=(11, 3.8 * len(collectives)), layout="constrained")
    rows = dict(zip(collectives, figure.subplots(len(collectives), 2, squeeze=False), strict=True))
    for series in measured:
        first, sizes = series[0], [timing.bytes for timing in series]
        latency, bandwidth = rows[first.collective]
        name, p50 = _run_name(first, firsts), [timing.p50_us for timing in series]
        colour = f"C{runs.index(name)}"
        style = {"color": colour, "marker": ".", "linestyle": "-" if first.mode == "blocking" else "--"}
        latency.plot(sizes, p50, **style)
        latency.fill_between(sizes, p50, [t.p95_us for t in series], color=colour, alpha=0.12, linewidth=0)
        bandwidth.plot(sizes, [t.busbw_gb_s for t in series], label=f"{name}, {first.mode}", **style)
    for collective, (latency, bandwidth) in rows.items():
        latency.set(title=f"{collective}: latency, p50 to p95", ylabel="microseconds", yscale="log")
        bandwidth.set(title=f"{collective}: bus bandwidth", ylabel="GB/s")
        lines = bandwidth.get_lines()  # Named in full, or a label that starts with "_" would be left out.
        for text in bandwidth.legend(
            lines, [line.get_label() for line in lines], fontsize="small"
        ).get_texts():
            text.set_parse_math(False)
        for axes in (latency, bandwidth):
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(lambda size, _: byte_size(size))
            axes.grid(alpha=0.3)
    return figure


def _run_name(timing: Timing, among: Sequence[Timing]) -> str:
    """The label, and whatever else differs between the lines."""
    words = [timing.label]
    words += [timing.dtype] if len({other.dtype for other in among}) > 1 else []
    words += [f"world of {timing.world_size}"] if len({other.world_size for other in among}) > 1 else []
    return ", ".join(words)
