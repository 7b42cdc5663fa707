"""Brings a job's outputs back. ``agent/files_out.py`` is the other end.

Hosts are not trusted with local paths: names are checked, no link is made, and none is followed.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import uuid
from collections import Counter
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar

import attrs

from launchlib.controller.files.sync import BATCH_BYTES, Ask, batches
from launchlib.errors import HostError, LaunchError, SpecError
from launchlib.protocol.files import DigestFiles, ListFiles, ReadFiles
from launchlib.protocol.shapes import FileRange
from launchlib.spec.machine import file_identity

_READ_ATTEMPTS = 3
_DIGEST_BYTES = 16 * BATCH_BYTES  # hashed on the host for one request; they do not travel

T = TypeVar("T")
_Stamp = list[int]  # the size, then whatever else tells one version of a file from the next


async def download(asks: Mapping[str, Ask], folders: Mapping[str, str], pattern: str, to: str) -> list[Path]:
    """Copy what matches ``pattern`` in each host's folder to ``to``, and return the files written."""
    segments = _segments(pattern)
    root = Path(os.path.expanduser(to))
    sources = [_Source(host, ask, folders[host]) for host, ask in asks.items()]
    await _together(source.list_matches(segments) for source in sources)
    if not any(source.files or source.folders for source in sources):
        where = ", ".join(f"{source.host}:{source.folder}" for source in sources[:3])
        more = f" and {len(sources) - 3} more hosts" if len(sources) > 3 else ""
        raise SpecError(
            f"Nothing matches {pattern!r} in {where}{more}. "
            "Patterns start at the job's folder; a leading '**/' looks in every folder below it."
        )
    alike = Counter((file.path, file.size) for source in sources for file in source.files)
    await _together(
        source.identify([file for file in source.files if alike[file.path, file.size] > 1])
        for source in sources
    )
    _choose_names(sources)
    written = await _together(source.fetch(root) for source in sources)
    return sorted(root / name for names in written for name in names)


@attrs.define
class _File:
    path: str
    mode: int
    stamp: _Stamp
    digests: list[str] = attrs.Factory(list)  # known only if another host may have the same file
    name: str = ""  # below ``to``; empty if another host delivers the same file

    @property
    def size(self) -> int:
        return self.stamp[0]

    def ranges(self) -> Iterator[FileRange]:
        for offset in range(0, max(self.size, 1), BATCH_BYTES):
            yield self.path, offset, min(BATCH_BYTES, self.size - offset)


@attrs.define
class _Source:
    """One host's share of a download."""

    host: str
    ask: Ask
    folder: str
    files: list[_File] = attrs.Factory(list)
    folders: list[str] = attrs.Factory(list)

    async def list_matches(self, pattern: list[str]) -> None:
        after: list[str] | None = []
        while after is not None:
            reply = await self.ask(ListFiles(folder=self.folder, pattern=pattern, after=after))
            for path, mode, stamp in reply["entries"]:
                if "\0" in path or {"", ".", ".."} & set(path.split("/")):
                    raise HostError({self.host: f"offered {path!r}, which is not inside the job's folder"})
                if stamp is None:
                    self.folders.append(path)
                else:
                    self.files.append(_File(path, mode & 0o777, stamp))
            after = reply["after"]

    async def identify(self, files: Sequence[_File]) -> None:
        digests = iter(await self._digests(piece for file in files for piece in file.ranges()))
        for file in files:
            file.digests = [next(digests) for _ in file.ranges()]

    async def fetch(self, root: Path) -> list[str]:
        for folder in self.folders:
            await asyncio.to_thread(_make_folder, root, folder)
        wanted = [file for file in self.files if file.name]
        one_by_one = [file for file in wanted if file.size > BATCH_BYTES]
        written = []
        for batch in batches((file for file in wanted if file.size <= BATCH_BYTES), lambda file: file.size):
            pieces = await self._read([(file.path, 0, file.size) for file in batch])
            whole = []
            for file, (data, stamp) in zip(batch, pieces, strict=True):
                if stamp == file.stamp:
                    whole.append((file, data))
                elif stamp is not None:
                    one_by_one.append(attrs.evolve(file, stamp=stamp))
            await asyncio.to_thread(_write_all, root, whole)
            written += [file.name for file, _ in whole]
        for file in one_by_one:
            with suppress(_Vanished):  # such as an old checkpoint that the job has just rotated out
                await self._stream(root, file)
                written.append(file.name)
        return written

    async def _stream(self, root: Path, file: _File) -> None:
        with _replacing(root, file) as out:
            for _ in range(_READ_ATTEMPTS):
                out.seek(0)
                out.truncate()
                received, latest = [], file.stamp
                for piece in file.ranges():
                    [(data, stamp)] = await self._read([piece])
                    if stamp is None:
                        raise _Vanished
                    latest = stamp
                    received.append(await asyncio.to_thread(_append, out, data))
                # A log that only grew still starts with what arrived. A rewritten checkpoint does not.
                if latest == file.stamp or received == await self._digests(file.ranges()):
                    return
                file.stamp = latest
            raise LaunchError(
                f"{self.host}:{self.folder}/{file.path} keeps changing while it is downloaded. "
                "Try again when the job has finished writing it."
            )

    async def _read(self, ranges: list[FileRange]) -> list[tuple[bytes, _Stamp | None]]:
        reply = await self.ask(ReadFiles(folder=self.folder, ranges=ranges))
        pieces, start = [], 0
        for length, stamp in reply["pieces"]:
            pieces.append((reply["blob"][start : start + length], stamp))
            start += length
        return pieces

    async def _digests(self, ranges: Iterable[FileRange]) -> list[str]:
        digests = []
        for batch in batches(ranges, lambda piece: piece[2], _DIGEST_BYTES):
            digests += await self.ask(DigestFiles(folder=self.folder, ranges=batch))
        return digests


class _Vanished(Exception):
    """A listed file is no longer on its host."""


def _segments(given: object) -> list[str]:
    pattern = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(pattern, str):
        raise SpecError(f"A download takes one pattern, such as 'out/*.pt', not {type(given).__name__}.")
    path = PurePosixPath(pattern)
    if not pattern or path.is_absolute() or ".." in path.parts or pattern.startswith("~/"):
        raise SpecError(
            f"Cannot download {pattern!r}. Give a pattern inside the job's folder, such as 'out/**/*.pt'."
        )
    return list(path.parts)


def _choose_names(sources: Sequence[_Source]) -> None:
    """The first host's file keeps its path. One that differs gets its host's name: log@gpu02.txt."""
    paths = {file.path for source in sources for file in source.files}
    taken = {folder for source in sources for folder in source.folders}
    taken |= {str(parent) for path in paths | taken for parent in PurePosixPath(path).parents}
    paths, taken = set(map(file_identity, paths)), set(map(file_identity, taken))
    seen = set()
    for source in sources:
        label = re.sub(r"[^\w.-]", "_", source.host)
        for file in source.files:
            version = (file.path, file.size, *file.digests)
            if version in seen:
                continue
            seen.add(version)
            file.name = file.path
            if file_identity(file.name) in taken:
                stem, suffix = os.path.splitext(file.path)
                names = (f"{stem}{'@' * number}{label}{suffix}" for number in count(1))
                file.name = next(
                    n for n in names if file_identity(n) not in taken and file_identity(n) not in paths
                )
            taken.add(file_identity(file.name))


async def _together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like gather, but nothing goes on after the first failure."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@contextmanager
def _entered(root: Path, folder: str) -> Iterator[int]:
    """A descriptor of a folder below ``root``, made as needed and reached through no link."""
    root.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in PurePosixPath(folder).parts:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=descriptor)
            outer = descriptor
            descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=outer)
            os.close(outer)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _explained(root: Path, name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        way = (root / part for part in (Path(name), *Path(name).parents) if part.name)
        link = next((path for path in way if os.path.islink(path)), None)
        why = f"{link} is a symbolic link, which a download never follows" if link else error.strerror
        raise LaunchError(
            f"Cannot write {root / name}: {why or error}. Download to another folder."
        ) from error


@contextmanager
def _replacing(root: Path, file: _File) -> Iterator[BinaryIO]:
    """A new file that takes its name only once it is complete."""
    folder, name = os.path.split(file.name)
    partial = f".launchlib-{uuid.uuid4().hex}"
    with _explained(root, file.name), _entered(root, folder) as parent:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        try:
            with open(descriptor, "wb") as out:
                yield out
                os.fchmod(descriptor, file.mode)
            os.replace(partial, name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            os.unlink(partial, dir_fd=parent)
            raise


def _make_folder(root: Path, folder: str) -> None:
    with _explained(root, folder), _entered(root, folder):
        pass


def _write_all(root: Path, files: Iterable[tuple[_File, bytes]]) -> None:
    for file, data in files:
        with _replacing(root, file) as out:
            out.write(data)


def _append(out: BinaryIO, data: bytes) -> str:
    out.write(data)
    return hashlib.sha256(data).hexdigest()
