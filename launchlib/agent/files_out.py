"""Lists and reads a job's outputs. Nothing here writes."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Iterator

from ..protocol import files
from .folders import cache_folder

if TYPE_CHECKING:
    from ..protocol.shapes import FileList, Pieces

REQUEST_SECONDS = 1.0
LIST_CHARACTERS = 500_000  # JSON may spend six bytes on each


@files.ListFiles.answered_by
def list_matches(order: files.ListFiles) -> FileList:
    deadline = time.monotonic() + REQUEST_SECONDS
    root = os.path.expanduser(order.folder)
    if not os.path.isdir(root):
        raise FileNotFoundError(f"the job's folder {root} is no longer there")
    pattern = order.pattern
    entries = []
    room = LIST_CHARACTERS
    for parts, info in _walk(root, [], pattern, _skip_stars(pattern, {0}), order.after):
        if info is not None:
            path = "/".join(parts)
            stamp = None if stat.S_ISDIR(info.st_mode) else _stamp(info)
            entries.append((path, info.st_mode & 0o777, stamp))
            room -= len(path) + 20
        if room < 0 or time.monotonic() > deadline:
            return {"entries": entries, "after": parts}
    return {"entries": entries, "after": None}


@files.ReadFiles.answered_by
def read(order: files.ReadFiles) -> Pieces:
    pieces = list(_pieces(order))
    blob = b"".join(data for data, _ in pieces)
    return {"pieces": [(len(data), stamp) for data, stamp in pieces], "blob": blob}


@files.DigestFiles.answered_by
def digest(order: files.DigestFiles) -> list[str]:
    return [hashlib.sha256(data).hexdigest() for data, _ in _pieces(order)]


def _pieces(order: files.ReadFiles | files.DigestFiles) -> Iterator[tuple[bytes, list[int] | None]]:
    root = os.path.expanduser(order.folder)
    for path, offset, length in order.ranges:
        try:
            # Without O_NONBLOCK, a pipe that took the file's place would hold this thread for ever.
            descriptor = os.open(os.path.join(root, path), os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            yield b"", None
            continue
        with open(descriptor, "rb") as file:
            file.seek(offset)
            yield file.read(length), _stamp(os.fstat(descriptor))


def _stamp(info: os.stat_result) -> list[int]:
    return [info.st_size, info.st_ino, info.st_mtime_ns, info.st_ctime_ns]


def _walk(
    folder: str, parts: list[str], pattern: list[str], places: set[int], after: list[str]
) -> Iterator[tuple[list[str], os.stat_result | None]]:
    """Visit what sorts behind ``after``. Only matches come with their status.

    ``places`` says how many segments of the pattern ``parts`` may have used up. The glob module would
    follow links in circles, and cannot go on from where it stopped.
    """
    try:
        names = sorted(os.listdir(folder))
    except FileNotFoundError:
        return
    for name in names:
        here = [*parts, name]
        if here < after[: len(here)]:
            continue
        reached = _advance(pattern, places, name)
        if not reached:
            continue
        path = os.path.join(folder, name)
        try:
            info = os.stat(path)
        except OSError:
            if os.path.islink(path) or not os.path.lexists(path):
                continue  # a broken link, or just removed
            raise
        is_folder = stat.S_ISDIR(info.st_mode)
        if is_folder and os.path.islink(path) and not _is_kept(path):
            # It may lead to a data set or back up the tree, so it must be asked for by name.
            reached = _advance(pattern, {at for at in places if pattern[at : at + 1] == [name]}, name)
            if not reached:
                continue
        elif not is_folder and not stat.S_ISREG(info.st_mode):
            continue
        if here > after:
            yield here, info if len(pattern) in reached else None
        if is_folder:
            yield from _walk(path, here, pattern, reached, after)


def _is_kept(link: str) -> bool:
    """Whether it is launchlib's own link to a kept folder. One inside such a folder could make a circle."""
    kept = os.path.realpath(cache_folder() / "kept") + "/"
    here, there = (os.path.realpath(path) + "/" for path in (os.path.dirname(link), link))
    return there.startswith(kept) and not here.startswith(kept)


def _advance(pattern: list[str], places: set[int], name: str) -> set[int]:
    reached = set()
    for place in places:
        if place == len(pattern):
            reached.add(place)  # a folder that matched comes whole
        elif name.startswith(".") and not pattern[place].startswith("."):
            continue
        elif pattern[place] == "**":
            reached.add(place)
        elif name == pattern[place] or fnmatchcase(name, pattern[place]):
            reached.add(place + 1)
    return _skip_stars(pattern, reached)


def _skip_stars(pattern: list[str], places: set[int]) -> set[int]:
    """``**`` also stands for no folder at all."""
    for place, segment in enumerate(pattern):
        if segment == "**" and place in places:
            places.add(place + 1)
    return places
