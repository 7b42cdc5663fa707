"""What a job's function returned: one pickle for each rank, beside its logs."""

from __future__ import annotations

import os
from pathlib import Path

from launchlib.jobstore.logs import output_path
from launchlib.spec.role import DEFAULT_ROLE


def value_path(folder: Path, attempt: int, rank: int) -> Path:
    return output_path(folder, attempt, DEFAULT_ROLE, rank, "", "value")


class ValueWriter:
    """A value comes in pieces, and gets its name only once it is whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._begun: set[Path] = set()
        self._spoiled: set[Path] = set()

    def write(self, attempt: int, rank: int, piece: bytes | memoryview, is_last: bool) -> None:
        path = value_path(self._folder, attempt, rank)
        draft = path.with_suffix(".part")
        if path in self._spoiled:
            return
        # An earlier controller may have left a draft, and the hosts tell a new one everything again.
        flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if path in self._begun else os.O_TRUNC)
        self._begun.add(path)
        try:
            path.parent.mkdir(0o700, exist_ok=True)
            with open(os.open(draft, flags, 0o600), "wb") as file:
                file.write(piece)
            if is_last:
                draft.replace(path)
        except OSError:
            self._spoiled.add(path)
            draft.unlink(missing_ok=True)
            raise
