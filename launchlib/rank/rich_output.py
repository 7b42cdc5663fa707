"""Turns a rank's values and figures into what a notebook shows. The host needs no IPython."""

from __future__ import annotations

import base64
import contextlib
import io
import os
import sys
from typing import Any, Dict, Tuple

from .digest import digest

Shown = Tuple[int, Dict[str, str]]  # This rank, and one content by MIME type.

DIGEST = "launchlib/digest"  # Beside a value's forms, and taken out before they are shown.
_MOST_CHARACTERS = 5_000_000
_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}


def value(shown: Any) -> Shown:
    matplotlib = sys.modules.get("matplotlib.figure")
    if matplotlib and isinstance(shown, matplotlib.Figure):
        return _figure(shown)
    bundle = {"text/plain": repr(shown)[:_MOST_CHARACTERS], DIGEST: digest(shown)}
    for kind, method in _METHODS.items():
        # Looked up on the type, since a class or a catch-all __getattr__ only seems to have the method.
        with contextlib.suppress(Exception):
            form = getattr(type(shown), method)(shown)
            form = form[0] if isinstance(form, tuple) else form
            form = base64.b64encode(form).decode() if isinstance(form, bytes) else form
            if isinstance(form, str) and len(form) <= _MOST_CHARACTERS:
                bundle[kind] = form
    return int(os.environ["RANK"]), bundle


def figures() -> list[Shown]:
    """Those that pyplot has open, which it then forgets."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    return [_figure(pyplot.figure(number)) for number in pyplot.get_fignums()] if pyplot else []


def _figure(figure: Any) -> Shown:
    image = io.BytesIO()
    try:
        figure.savefig(image, format="png", bbox_inches="tight")
    finally:  # One that cannot be drawn would fail every later cell.
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(figure)
    bundle = {"text/plain": repr(figure), "image/png": base64.b64encode(image.getvalue()).decode()}
    return int(os.environ["RANK"]), bundle
