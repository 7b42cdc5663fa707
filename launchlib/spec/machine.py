"""What differs when the caller's machine is a Mac."""

from __future__ import annotations

import os
import sys
import unicodedata


def lasting_name() -> str:
    """For a job's record. A Mac takes a new host name from each network that it joins."""
    return "a Mac" if sys.platform == "darwin" else os.uname().nodename


def as_typed(name: str) -> str:
    """The Finder stores an accent apart from its letter. A Mac finds the file either way, and Linux not."""
    return unicodedata.normalize("NFC", name) if sys.platform == "darwin" else name


def file_identity(name: str) -> str:
    """Equal for names that this machine takes for one file."""
    return as_typed(name).casefold() if sys.platform == "darwin" else name
