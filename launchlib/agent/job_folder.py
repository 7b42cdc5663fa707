"""Writes the folder of a job that is left to Slurm's queue. ``files_out.py`` reads it."""

from __future__ import annotations

import os
from pathlib import Path

from ..protocol import files
from .folders import jobs_folder, make_private
from .processes import remove_tree


@files.MakeJobFolder.answered_by
def make(order: files.MakeJobFolder) -> str:
    folder = jobs_folder() / order.job
    make_private(folder)
    return str(folder)


@files.WriteJobFile.answered_by
def write(order: files.WriteJobFile) -> None:
    path = Path(order.path)
    path.parent.mkdir(0o700, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(order.offset)
        file.write(order.blob)
        file.truncate()
    if order.is_last:
        draft.replace(path)


@files.RemoveJobFiles.answered_by
def remove(order: files.RemoveJobFiles) -> bool:
    remove_tree(path := os.path.join(order.folder, order.part))
    return not os.path.exists(path)
