"""Receives a shipped project.

    chunks/ab/abcd...       pieces of files, named by their SHA-256 and shared by all jobs
    jobs/ID/build-X/work    a working folder in the making
    jobs/ID/shipped/work    the working folder
    kept/PROJECT/...        what outlives jobs; each working folder of the project has links to it
    kept/PROJECT/.jobs/ID   an empty twin of each kept file of that job

Chunks and working folders appear by a rename, so jobs and hosts that share a home need no lock.
"""

from __future__ import annotations

import hashlib
import math
import os
import re
import stat
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..protocol import files
from .folders import cache_folder, make_private

if TYPE_CHECKING:
    from ..protocol.shapes import BuildProgress, Step

REQUEST_SECONDS = 1.0
UNUSED_SECONDS = 14 * 24 * 3600
_TWINS = ".jobs"


@files.FindCopy.answered_by
def find(order: files.FindCopy) -> str | None:
    folder = _job(order.job) / "shipped" / "work"
    return str(folder) if folder.is_dir() else None


@files.ListLacking.answered_by
def missing(order: files.ListLacking) -> list[str]:
    lacking = []
    for digest in order.digests:
        try:
            os.utime(_chunk(digest))
        except OSError:  # if the store is unusable, the attempt to fill it says why
            lacking.append(digest)
    return lacking


@files.StoreChunks.answered_by
def store(order: files.StoreChunks) -> None:
    make_cache("chunks")
    start = 0
    for size in order.sizes:
        data = order.blob[start : start + size]
        start += size
        path = _chunk(hashlib.sha256(data).hexdigest())
        path.parent.mkdir(exist_ok=True)
        partial = path.with_name("partial-" + uuid.uuid4().hex)
        try:
            partial.write_bytes(data)
            partial.replace(path)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise _cannot_write(error) from error


@files.BuildCopy.answered_by
def build(order: files.BuildCopy) -> BuildProgress:
    deadline = time.monotonic() + REQUEST_SECONDS
    make_cache("jobs")
    root = _build(order.job, order.build) / "work"
    # Only the first request makes the folder: one that was removed halfway must not be finished.
    if order.first:
        root.mkdir(parents=True, exist_ok=True)
    root = root.resolve()
    done = 0
    for step in order.steps:
        path = _inside(root, step["path"])
        try:
            if not _carry_out(step, path, order.job):
                return {"done": done, "lacking": True}
        except OSError as error:
            raise _cannot_write(error) from error
        done += 1
        if time.monotonic() > deadline:
            break
    return {"done": done, "lacking": False}


@files.PublishCopy.answered_by
def publish(order: files.PublishCopy) -> str:
    shipped = _job(order.job) / "shipped"
    try:
        # A rename can replace only an empty folder, and this one always holds "work".
        _build(order.job, order.build).rename(shipped)
    except OSError:
        if not (shipped / "work").is_dir():
            raise
    return str(shipped / "work")


@files.MergeCopy.answered_by
def merge(order: files.MergeCopy) -> None:
    """A host with the same home may be doing the same."""
    root = (_job(order.job) / "shipped" / "work").resolve()
    for name in order.removed:
        with suppress(OSError):  # It is gone already, or is a folder that holds the job's outputs.
            path = _inside(root, name)
            path.rmdir() if _is_folder(path) else path.unlink()
    for name in order.moved:
        new, path = _build(order.job, order.build) / "work" / name, _inside(root, name)
        path.mkdir(exist_ok=True) if _is_folder(new) else new.replace(path)


@files.DiscardCopy.answered_by
def discard(order: files.DiscardCopy) -> bool:
    if order.build:
        target = _build(order.job, order.build)
    else:
        target = _job(order.job)
        for twins in cache_folder().glob(f"kept/*/{_TWINS}/{target.name}"):
            _collect(twins)
            remove(twins, math.inf)
        # A half-removed folder must never pass for a working one.
        with suppress(FileNotFoundError):
            (target / "shipped").rename(target / ("discarded-" + uuid.uuid4().hex))
    return remove(target, time.monotonic() + REQUEST_SECONDS)


@files.PruneChunks.answered_by
def prune(order: files.PruneChunks) -> str | None:
    deadline = time.monotonic() + REQUEST_SECONDS
    for shelf in sorted((cache_folder() / "chunks").glob("??")):
        if shelf.name <= order.after or shelf.is_symlink():
            continue
        for path in shelf.iterdir():
            with suppress(FileNotFoundError):
                if path.lstat().st_mtime < time.time() - UNUSED_SECONDS:
                    path.unlink()
        if time.monotonic() > deadline:
            return shelf.name
    return None


def _inside(root: Path, name: str) -> Path:
    path = root / name
    if root not in path.parents or path.parent.resolve() != path.parent or path.name == "..":
        raise ValueError(f"{name!r} is outside the working folder")
    return path


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _carry_out(step: Step, path: Path, job: str) -> bool:
    if step["kind"] == "folder":
        path.mkdir()
        path.chmod((step["mode"] or 0) | stat.S_IRWXU)
    elif step["kind"] in ("kept", "kept_file"):
        make_cache("kept")
        project = cache_folder() / "kept" / _name(step["target"])
        kept, twin = project / step["path"], project / _TWINS / job / step["path"]
        if step["kind"] == "kept":
            kept.mkdir(parents=True, exist_ok=True)
        else:
            for folder in (kept.parent, twin.parent):
                folder.mkdir(parents=True, exist_ok=True)
            twin.touch()
            for twins in (project / _TWINS).iterdir():
                _collect(twins)
        os.symlink(kept, path)
    elif step["kind"] == "link":
        os.symlink(step["target"], path)
    else:
        data = _load(step["digest"]) if step["digest"] else b""
        if data is None:
            return False
        # A copy, never a hard link: the job may write to its files.
        flags = os.O_APPEND if step["append"] else os.O_CREAT | os.O_EXCL
        with open(os.open(path, flags | os.O_WRONLY | os.O_NOFOLLOW, 0o600), "wb") as file:
            file.write(data)
        if step["mode"] is not None:
            path.chmod(step["mode"])
    return True


def _collect(twins: Path) -> None:
    """A job that saves by a rename puts its file in the place of our link. The newest such file is kept.

    It gets a second name and is not moved, since the job may still run, and other hosts may be at it too.
    """
    project, work = twins.parent.parent, (cache_folder() / "jobs" / twins.name / "shipped" / "work").resolve()
    for name in (Path(top, file).relative_to(twins) for top, _, found in os.walk(twins) for file in found):
        saved, kept = Path(os.path.realpath(work / name)), project / name
        if work in saved.parents and saved.is_file() and _modified(saved) > _modified(kept):
            partial = twins.with_name("partial-" + uuid.uuid4().hex)
            with suppress(FileNotFoundError):
                os.link(saved, partial)
                partial.replace(kept)
            partial.unlink(missing_ok=True)


def _modified(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return -1


def _load(digest: str) -> bytes | None:
    """A chunk, or None if it is gone or damaged, as after a power cut."""
    path = _chunk(digest)
    with suppress(FileNotFoundError):
        data = path.read_bytes()
        if hashlib.sha256(data).hexdigest() == digest:
            return data
        path.unlink()
    return None


def remove(path: Path, deadline: float) -> bool:
    """Remove a tree without following links. False if the time ran out first."""
    with suppress(FileNotFoundError):  # another host with the same home may be removing it too
        mode = path.lstat().st_mode
        if not stat.S_ISDIR(mode):
            path.unlink()
            return True
        if mode & stat.S_IRWXU != stat.S_IRWXU:
            path.chmod(stat.S_IRWXU)
        for child in path.iterdir():
            if not remove(child, deadline) or time.monotonic() > deadline:
                return False
        path.rmdir()
    return True


def make_cache(name: str) -> None:
    try:
        make_private(cache_folder() / name)
    except OSError as error:
        raise _cannot_write(error) from error


def _cannot_write(error: OSError) -> OSError:
    return OSError(
        f"cannot write the shipped files under {cache_folder()}: {error}. "
        "Free space with `launchlib clean`, or set XDG_CACHE_HOME on this host to another folder."
    )


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@+:-]*", text):
        raise ValueError(f"{text!r} cannot name a file in launchlib's cache folder")
    return text


def _chunk(digest: str) -> Path:
    return cache_folder() / "chunks" / _name(digest)[:2] / digest


def _job(job: str) -> Path:
    return cache_folder() / "jobs" / _name(job)


def _build(job: str, build: str) -> Path:
    return _job(job) / ("build-" + _name(build))
