"""The folders and files of a synced copy that outlive a job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import PurePosixPath

from launchlib.errors import SpecError
from launchlib.spec.text import require_passable


def to_kept(given: object) -> tuple[str, ...]:
    """A folder ends in a slash, and none lies inside another."""
    items = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(items, Iterable):
        raise SpecError(f"keep takes paths such as ['checkpoints'], not {type(given).__name__}")
    paths = sorted({_path(item) for item in items})
    tops = [path for path in paths if path.endswith("/")]
    return tuple(one for one in paths if not any(one != top and f"{one}/".startswith(top) for top in tops))


def _path(given: object) -> str:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or any(character in text for character in "\0*?"):
        raise SpecError(f"keep takes the names of folders or files, with no pattern, not {given!r}")
    require_passable("keep", text)
    path = PurePosixPath(text)
    if not path.parts or path.is_absolute() or ".." in path.parts or text.startswith("~"):
        raise SpecError(f"keep takes paths inside the synced folder, such as 'checkpoints', not {text!r}")
    # It need not exist yet, so only its name can tell.
    return str(path) if path.suffix and not text.endswith("/") else f"{path}/"
