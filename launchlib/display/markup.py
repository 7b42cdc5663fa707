"""Pieces of HTML for notebooks. Every text argument is escaped, and colours follow the page's theme."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable, Sequence

from launchlib.display import jupyter

Point = tuple[float, float]

_MOST_ROWS = 40
_MOST_CHARACTERS = 20_000
_WIDEST_LABEL = 24
_CLASSES = "launchlib tex2jax_ignore mathjax_ignore"  # These keep MathJax away from dollar signs.
_CODE = "font-family:var(--jp-code-font-family,monospace)"
_WRAP = "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere"
_BOX = f"{_CODE};{_WRAP};font-size:90%;margin:4px 0;padding:6px 8px"
_SHADE = "background:rgba(128,128,128,.1)"
_ODD = "background:rgba(229,150,40,.18);font-weight:600"
_MUTED = "opacity:.7"
_RULE = "1px solid rgba(128,128,128,.35)"
_TONES = {"plain": "rgba(128,128,128,.6)", "good": "#2e9e5b", "bad": "#e5534b", "busy": "#3b8eea"}
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&#39;"})
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: object) -> str:
    """For our own messages, which quote ranks and hosts: no colours, and nothing that a terminal obeys."""
    plain = _TERMINAL_CODES.sub("", str(text)).replace("\r\n", "\n")
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], plain)


def readable(text: object) -> str:
    """Without terminal codes or broken characters, and with cells under the names that the user sees."""
    return jupyter.name_cells(_TERMINAL_CODES.sub("", str(text)).encode(errors="replace").decode())


def escape(text: object) -> str:
    return readable(text).translate(_ESCAPES)


def panel(title: str, *parts: str, tone: str = "plain", aside: str = "") -> str:
    """``parts`` are HTML made by this module."""
    style = f"border-left:3px solid {_TONES[tone]};padding:2px 0 2px 10px;margin:4px 0"
    head = f'<span style="font-weight:600">{escape(title)}</span>'
    if aside:
        head += f' <span style="{_MUTED};font-size:90%;margin-left:8px">{escape(aside)}</span>'
    return f'<div class="{_CLASSES}" style="{style}"><div>{head}</div>{"".join(parts)}</div>'


def table(
    head: Sequence[str], rows: Sequence[Iterable[object]], verbatim: str = "", odd: Container[int] = ()
) -> str:
    """The column headed ``verbatim`` holds a program's output. The rows at the indices ``odd`` stand out."""

    def cell(value: object, tag: str, is_verbatim: bool) -> str:
        style = f"text-align:left;padding:2px 14px 2px 0;border-bottom:{_RULE}"
        style += f";{_CODE};{_WRAP};min-width:28ch" if is_verbatim else ";white-space:nowrap"
        return f'<{tag} style="{style}">{escape(value)}</{tag}>'

    def line(cells: Iterable[object], tag: str, is_odd: bool = False) -> str:
        inner = "".join(
            cell(value, tag, tag == "td" and index == column) for index, value in enumerate(cells)
        )
        return f'<tr style="{_ODD if is_odd else "background:none"}">{inner}</tr>'

    column = head.index(verbatim) if verbatim and verbatim in head else None
    body = line(head, "th") + "".join(line(row, "td", i in odd) for i, row in enumerate(rows[:_MOST_ROWS]))
    more = note(f"and {len(rows) - _MOST_ROWS} more") if len(rows) > _MOST_ROWS else ""
    style = "border-collapse:collapse;table-layout:auto;margin:4px 0"
    return f'<div style="overflow-x:auto"><table style="{style}">{body}</table></div>{more}'


def plot(
    title: str,
    value: str,
    *,
    line: Sequence[Point],
    band: Sequence[Point],
    x_ends: tuple[str, str],
    y_ends: tuple[str, str],
    alarm: str = "",
) -> str:
    """A line over a shaded outline. Their points lie between 0 and 1, and the ends label those two."""

    def points(shape: Sequence[Point]) -> str:
        return " ".join(f"{round(1000 * x)},{round(300 * (1 - y))}" for x, y in shape)

    def ends(first: str, last: str, style: str) -> str:
        style += f";display:flex;justify-content:space-between;font-size:80%;{_MUTED}"
        return f'<div style="{style}"><span>{escape(first)}</span><span>{escape(last)}</span></div>'

    colour, width = _TONES["busy"], 1.5 if len(line) > 1 else 5  # One point is a dot.
    pen = (
        f'stroke="{colour}" stroke-linecap="round" stroke-linejoin="round" vector-effect="non-scaling-stroke"'
    )
    drawing = (
        '<svg viewBox="0 0 1000 300" preserveAspectRatio="none" role="img" style="width:100%;height:100px;'
        f'box-sizing:border-box;overflow:visible;border-left:{_RULE};border-bottom:{_RULE}">'
        f'<polygon points="{points(band)}" fill="{colour}" opacity=".25" {pen}/>'
        f'<polyline points="{points([*line, *line[-1:]])}" fill="none" stroke-width="{width}" {pen}/>'
        "</svg>"
    )
    head = f'<span style="font-weight:600">{escape(title)}</span> {escape(value)}'
    grid = "display:grid;grid-template-columns:auto minmax(0,1fr);column-gap:5px;margin-top:2px"
    body = ends(*y_ends, "flex-direction:column-reverse;text-align:right") + drawing
    body += "<div></div>" + ends(*x_ends, "flex-direction:row")
    warning = f'<div style="color:{_TONES["bad"]};font-size:90%">{escape(alarm)}</div>' if alarm else ""
    return f'<div style="{_WRAP}">{head}<div style="{grid}">{body}</div>{warning}</div>'


def side_by_side(parts: Sequence[str]) -> str:
    """As many abreast as there is room for. ``parts`` are HTML made by this module."""
    style = "display:grid;grid-template-columns:repeat(auto-fill,minmax(min(260px,100%),1fr));gap:8px 20px"
    return f'<div class="{_CLASSES}" style="{style};margin:6px 0">{"".join(parts)}</div>'


def columns(rows: Sequence[Sequence[str]], justify: Callable[[str, int], str] = str.ljust) -> str:
    """A table for where HTML cannot be shown. ``justify`` pads all columns but the first."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(justify, row[1:], others)]).rstrip() for row in rows
    )


def pre(text: str) -> str:
    shown = text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "\n..."
    return f'<pre style="{_BOX};{_SHADE}">{escape(shown)}</pre>'


def output(lines: Sequence[tuple[str, str]], is_shaded: bool = True) -> str:
    """Lines of text, each behind its label."""
    aligned = _aligned(lines)
    body = "\n".join(
        f'<span style="{_MUTED}">{escape(label)}</span>{escape(text)}' for label, text in aligned
    )
    indent = min((len(label) for label, _ in aligned), default=0)  # A wrapped line stays clear of the labels.
    style = f"{_BOX};text-indent:{indent}ch hanging each-line;max-height:40em;overflow:auto"
    style += f";{_SHADE}" if is_shaded else ""
    return f'<pre class="{_CLASSES}" style="{style}">{body}</pre>'


def plain(lines: Sequence[tuple[str, str]]) -> str:
    """The same as ``output``, for where HTML cannot be shown."""
    return readable("\n".join(label + text for label, text in _aligned(lines)))


def _aligned(lines: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    width = min(max((len(label) for label, _ in lines), default=0), _WIDEST_LABEL)
    return [(f"{label:{width}}  ", text) for label, text in lines]


def details(summary: str, text: str) -> str:
    return fold(summary, pre(text))


def fold(summary: str, part: str) -> str:
    """``part`` is HTML made by this module."""
    return f'<details><summary style="cursor:pointer">{escape(summary)}</summary>{part}</details>'


def note(text: str) -> str:
    return f'<div class="{_CLASSES}" style="{_MUTED};{_WRAP}">{escape(text)}</div>'
