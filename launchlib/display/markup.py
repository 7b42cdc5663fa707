"""Pieces of HTML for notebooks. Every text argument is escaped, and colours follow the page's theme."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

from launchlib.display import jupyter

_MOST_ROWS = 40
_MOST_CHARACTERS = 20_000
_WIDEST_LABEL = 24
_CLASSES = "launchlib tex2jax_ignore mathjax_ignore"  # These keep MathJax away from dollar signs.
_CODE = "font-family:var(--jp-code-font-family,monospace)"
_WRAP = "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere"
_BOX = f"{_CODE};{_WRAP};font-size:90%;margin:4px 0;padding:6px 8px"
_SHADE = "background:rgba(128,128,128,.1)"
_MUTED = "opacity:.7"
_RULE = "1px solid rgba(128,128,128,.35)"
_TONES = {"plain": "rgba(128,128,128,.6)", "good": "#2e9e5b", "bad": "#e5534b", "busy": "#3b8eea"}
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&#39;"})
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")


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


def table(head: Sequence[str], rows: Sequence[Iterable[object]], verbatim: str = "") -> str:
    """The column headed ``verbatim`` holds a program's output."""

    def cell(value: object, tag: str, is_verbatim: bool) -> str:
        style = f"text-align:left;padding:2px 14px 2px 0;border-bottom:{_RULE}"
        style += f";{_CODE};{_WRAP}" if is_verbatim else ";white-space:nowrap"
        return f'<{tag} style="{style}">{escape(value)}</{tag}>'

    def line(cells: Iterable[object], tag: str) -> str:
        inner = "".join(
            cell(value, tag, tag == "td" and index == column) for index, value in enumerate(cells)
        )
        return f'<tr style="background:none">{inner}</tr>'

    column = head.index(verbatim) if verbatim and verbatim in head else None
    body = line(head, "th") + "".join(line(row, "td") for row in rows[:_MOST_ROWS])
    more = note(f"and {len(rows) - _MOST_ROWS} more") if len(rows) > _MOST_ROWS else ""
    return f'<table style="border-collapse:collapse;margin:4px 0">{body}</table>{more}'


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
