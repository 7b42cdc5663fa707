"""Reads a small text file however an editor saved it."""

from __future__ import annotations

import codecs
import os
from pathlib import Path

from launchlib.errors import SpecError


def without_mark(data: bytes, errors: str = "strict") -> bytes:
    """With no byte order mark. UTF-16, which PowerShell's ``>`` writes, becomes UTF-8."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16", errors).encode() if is_wide else data.removeprefix(codecs.BOM_UTF8)


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """Return the text of the file at ``path``, with no byte order mark and with plain line ends.

    Raises a SpecError that calls the file ``what``, such as ``"host file"``, if it cannot be read.
    """
    if not isinstance(path, str | os.PathLike):
        raise SpecError(f"the {what} must be given as a path, not {type(path).__name__}")
    try:
        data = Path(os.path.expanduser(path)).read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SpecError(f"cannot read the {what} {os.fspath(path)!r}: {reason}") from None
    try:
        # Stray bytes survive as they do in os.environ: harmless in a comment, exact in a value.
        text = without_mark(data).decode("utf-8", "surrogateescape")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SpecError(f"the {what} {os.fspath(path)!r} is not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
