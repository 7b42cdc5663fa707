"""Reads a small text file however an editor saved it."""

from __future__ import annotations

import codecs
import os
from pathlib import Path

from launchlib.errors import SpecError


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """The file's text, with no byte order mark and with ``\\n`` line ends. ``what`` names it in errors."""
    if not isinstance(path, str | os.PathLike):
        raise SpecError(f"the {what} must be given as a path, not {type(path).__name__}")
    try:
        data = Path(os.path.expanduser(path)).read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SpecError(f"cannot read the {what} {os.fspath(path)!r}: {reason}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        # Stray bytes survive as they do in os.environ: harmless in a comment, exact in a value.
        text = data.decode("utf-16") if wide else data.decode("utf-8-sig", "surrogateescape")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SpecError(f"the {what} {os.fspath(path)!r} is not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
