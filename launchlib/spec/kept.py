"""The folders of a synced copy that outlive a job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import PurePosixPath

from launchlib.errors import SpecError
from launchlib.spec.text import require_passable


def to_kept(given: object) -> tuple[str, ...]:
    """Each ends in a slash, and none lies inside another."""
    items = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(items, Iterable):
        raise SpecError(f"keep takes folders such as ['checkpoints'], not {type(given).__name__}")
    folders = sorted({_folder(item) for item in items})
    return tuple(one for one in folders if not any(one != top and one.startswith(top) for top in folders))


def _folder(given: object) -> str:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or any(character in text for character in "\0*?"):
        raise SpecError(f"keep takes the names of folders, with no pattern, not {given!r}")
    require_passable("keep", text)
    path = PurePosixPath(text)
    if not path.parts or path.is_absolute() or ".." in path.parts or text.startswith("~"):
        raise SpecError(f"keep takes folders inside the synced one, such as 'checkpoints', not {text!r}")
    # A folder would be made under that name, and the job would find out only when it came to save.
    if path.suffix and not text.endswith("/"):
        raise SpecError(
            f"keep takes folders, and {text!r} looks like a file. Save it in a folder and keep that, "
            f"or write {text + '/'!r} if it is one"
        )
    return f"{path}/"
