"""Text that has to reach the operating system: a word, a variable or a path."""

from __future__ import annotations

from launchlib.errors import SpecError


def require_passable(what: str, text: str) -> None:
    if "\0" in text:
        raise SpecError(f"{what} holds a NUL character, which no process can receive")
    try:
        text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError as error:
        raise SpecError(f"{what} holds {text[error.start]!a}, which is only half of a character") from None
