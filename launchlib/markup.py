"""Pieces of HTML for notebooks. Every text argument is escaped, and colours follow the page's theme."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

_MOST_ROWS = 40
_MOST_CHARACTERS = 20_000
_MUTED = "opacity:.7"
_RULE = "1px solid rgba(128,128,128,.35)"
_TONES = {"plain": "rgba(128,128,128,.6)", "good": "#2e9e5b", "bad": "#e5534b", "busy": "#3b8eea"}
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&#39;"})
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")


def escape(text: object) -> str:
    readable = _TERMINAL_CODES.sub("", str(text)).encode(errors="replace").decode()
    return readable.translate(_ESCAPES)


def panel(title: str, *parts: str, tone: str = "plain") -> str:
    """``parts`` are HTML made by this module."""
    style = f"border-left:3px solid {_TONES[tone]};padding:2px 0 2px 10px;margin:4px 0"
    # The classes keep MathJax away from dollar signs in the user's text.
    head = f'<div class="launchlib tex2jax_ignore mathjax_ignore" style="{style}">'
    return f'{head}<div style="font-weight:600">{escape(title)}</div>{"".join(parts)}</div>'


def table(head: Sequence[str], rows: Sequence[Iterable[object]]) -> str:
    def line(cells: Iterable[object], tag: str) -> str:
        style = f"text-align:left;padding:2px 14px 2px 0;border-bottom:{_RULE}"
        inner = "".join(f'<{tag} style="{style}">{escape(cell)}</{tag}>' for cell in cells)
        return f'<tr style="background:none">{inner}</tr>'

    body = line(head, "th") + "".join(line(row, "td") for row in rows[:_MOST_ROWS])
    more = note(f"and {len(rows) - _MOST_ROWS} more") if len(rows) > _MOST_ROWS else ""
    return f'<table style="border-collapse:collapse;margin:4px 0">{body}</table>{more}'


def pre(text: str) -> str:
    shown = text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "\n..."
    style = "margin:4px 0;padding:6px 8px;background:rgba(128,128,128,.1);white-space:pre-wrap"
    return f'<pre style="{style}">{escape(shown)}</pre>'


def details(summary: str, text: str) -> str:
    return f'<details><summary style="cursor:pointer">{escape(summary)}</summary>{pre(text)}</details>'


def note(text: str) -> str:
    return f'<div style="{_MUTED}">{escape(text)}</div>'
