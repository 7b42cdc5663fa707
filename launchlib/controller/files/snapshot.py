"""A project folder as it was at one moment."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from launchlib.errors import SpecError
from launchlib.protocol.shapes import Step
from launchlib.spec.machine import as_typed
from launchlib.spec.project import list_project, unreadable

CHUNK_BYTES = 1_000_000
_READ_ATTEMPTS = 3


class ProjectSnapshot:
    """The steps that rebuild a folder, and the chunks that they name.

    The chunks are copies in a nameless temporary file. So a host that is slow, or joins hours later, gets
    the same code as the others, whatever has been edited since.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._places: dict[str, tuple[int, int]] = {}
        self._spool = tempfile.TemporaryFile(prefix="launchlib-")  # noqa: SIM115
        self._closer = weakref.finalize(self, self._spool.close)

    def close(self) -> None:
        """Free the copies now, once no further host can need them."""
        self._closer()

    def size(self, digest: str) -> int:
        return self._places[digest][0]

    def read(self, digest: str) -> bytes:
        return os.pread(self._spool.fileno(), *self._places[digest])

    def keep(self, chunk: bytes) -> str:
        digest = hashlib.sha256(chunk).hexdigest()
        if digest not in self._places:
            self._places[digest] = len(chunk), self._spool.tell()
            self._spool.write(chunk)
            self._spool.flush()
        return digest


def scan(folder: str, keep: Sequence[str] = (), for_uv: bool = False) -> ProjectSnapshot:
    """Read all that is to be shipped. Contents decide what is new, never sizes or times."""
    root, entries = list_project(folder, keep, for_uv)
    try:
        snapshot = ProjectSnapshot()
        for path, info in entries:
            snapshot.steps += _steps(snapshot, root, path, info)
        for name in keep:
            snapshot.steps += _kept_steps(snapshot, root, name)
    except OSError as error:
        if error.filename:
            raise unreadable(root, error) from error
        remedy = f"Check that {tempfile.gettempdir()} has room for a copy of the folder, or set TMPDIR."
        raise SpecError(f"Cannot ship {root}: {error}. {remedy}") from error
    return snapshot


def _steps(snapshot: ProjectSnapshot, root: Path, path: Path, info: os.stat_result) -> list[Step]:
    name = as_typed(str(path.relative_to(root)))
    mode = info.st_mode & 0o777
    if stat.S_ISDIR(info.st_mode):
        return [{"kind": "folder", "path": name, "mode": mode}]
    try:
        if stat.S_ISLNK(info.st_mode):
            return [{"kind": "link", "path": name, "target": as_typed(_link_target(root, path))}]
        digests = _copy(snapshot, path) or [""]
    except FileNotFoundError:
        return []
    # The mode comes with the last chunk, since it may forbid writing.
    return [
        {
            "kind": "chunk",
            "path": name,
            "digest": digest,
            "append": number > 1,
            "mode": mode if number == len(digests) else None,
        }
        for number, digest in enumerate(digests, 1)
    ]


def _kept_steps(snapshot: ProjectSnapshot, root: Path, name: str) -> list[Step]:
    """Hosts know a project by its path here."""
    kept, is_folder = Path(name), name.endswith("/")
    kinds = {step["path"]: step["kind"] for step in snapshot.steps}
    above = [str(parent) for parent in reversed(kept.parents[:-1])]
    if (is_folder and (root / kept).is_file()) or any(kinds.get(n, "folder") != "folder" for n in above):
        raise SpecError(
            f"Cannot keep {kept}: a file or a link is in its way in {root}. Only a name like a.pt is a file."
        )
    if not is_folder and (root / kept).is_dir():
        raise SpecError(f"Cannot keep {kept} as a file: it is a folder in {root}. Write {name + '/'!r}.")
    title = re.sub(r"[^A-Za-z0-9]+", "_", root.name)[:40]
    project = f"{title}_{hashlib.sha256(bytes(root)).hexdigest()[:12]}"
    folders: list[Step] = [{"kind": "folder", "path": n, "mode": 0o755} for n in above if n not in kinds]
    return [*folders, {"kind": "kept" if is_folder else "kept_file", "path": str(kept), "target": project}]


def _copy(snapshot: ProjectSnapshot, path: Path) -> list[str]:
    for _ in range(_READ_ATTEMPTS):
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            digests = [snapshot.keep(file.read(CHUNK_BYTES)) for _ in range(0, before.st_size, CHUNK_BYTES)]
            after = os.fstat(file.fileno())
        if (before.st_size, before.st_ctime_ns) == (after.st_size, after.st_ctime_ns):
            return digests
    raise SpecError(f"Cannot ship {path}: it keeps changing. Wait for its writer, or list it in .gitignore.")


def _link_target(root: Path, link: Path) -> str:
    """A link into the project leads into the copy. Any other leads to the same path as it does here."""
    text = os.readlink(link)
    spelled = Path(os.path.normpath(link.parent / text))
    leaves = ".." in os.path.normpath(link.parent.relative_to(root) / text).split("/")
    if not os.path.isabs(text) and not leaves:
        return text
    for target in (spelled, Path(os.path.realpath(link))):
        if target.is_relative_to(root):
            return os.path.relpath(target, link.parent)
    return text if os.path.isabs(text) else str(spelled)
