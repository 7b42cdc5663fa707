"""A project folder as it was at one moment."""

from __future__ import annotations

import hashlib
import heapq
import os
import re
import stat
import tempfile
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from launchlib.agent.folders import cache_folder
from launchlib.controller.files.gitignore import IgnoreRules
from launchlib.errors import SpecError
from launchlib.protocol.shapes import Step
from launchlib.spec.machine import as_typed

CHUNK_BYTES = 1_000_000
MAX_MB = 500
MAX_FILES = 20_000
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
    root = Path(os.path.realpath(os.path.expanduser(folder)))
    try:
        if not root.is_dir():
            raise SpecError(f"sync={folder!r}: {root} is not a folder. Name the project's folder.")
        left_out = {cache_folder().resolve(), *(root / name for name in keep)}
        entries = _within_limits(root, _walk(root, IgnoreRules.above(root), left_out))
        if for_uv:
            entries += [(path, path.lstat()) for path in _uv_files(root) - {path for path, _ in entries}]
        snapshot = ProjectSnapshot()
        for path, info in entries:
            snapshot.steps += _steps(snapshot, root, path, info)
        for name in keep:
            snapshot.steps += _kept_steps(snapshot, root, name)
    except OSError as error:
        remedy = (
            "Make it readable, or list it in .gitignore."
            if error.filename
            else f"Check that {tempfile.gettempdir()} has room for a copy of the folder, or set TMPDIR."
        )
        raise SpecError(f"Cannot ship {root}: {error}. {remedy}") from error
    return snapshot


def _uv_files(root: Path) -> set[Path]:
    """They travel even if git ignores them, as it often does."""
    if not (root / "uv.lock").is_file():
        if not (root / "pyproject.toml").is_file():
            remedy = "It has no pyproject.toml either: sync the project's own folder, or run `uv init`"
        elif above := next((folder for folder in root.parents if (folder / "uv.lock").is_file()), None):
            remedy = (
                f"Run `uv lock` there; or if it is part of the workspace {above}, sync that, "
                "and set cwd and uv='--package NAME'"
            )
        else:
            remedy = "Run `uv lock` there"
        raise SpecError(f"uv needs a uv.lock in {root}. {remedy}.")
    return {path for name in ("uv.lock", "uv.toml", ".python-version") if (path := root / name).is_file()}


def _walk(
    folder: Path, rules: IgnoreRules, left_out: Collection[Path]
) -> Iterator[tuple[Path, os.stat_result]]:
    rules = rules.entering(folder)
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name in (".git", "__pycache__", ".DS_Store") or path in left_out:
            continue
        try:
            info = path.lstat()
        except FileNotFoundError:
            continue  # such as an editor's swap file
        is_folder = stat.S_ISDIR(info.st_mode)
        if rules.ignore(path, is_folder=is_folder):
            continue
        if stat.S_ISREG(info.st_mode):
            yield path, info
        elif (is_folder or stat.S_ISLNK(info.st_mode)) and not _is_environment(path):
            yield path, info
            if is_folder:
                yield from _walk(path, rules, left_out)


def _is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def _within_limits(
    root: Path, walk: Iterator[tuple[Path, os.stat_result]]
) -> list[tuple[Path, os.stat_result]]:
    """The whole walk, judged by sizes alone before any content is read."""
    max_mb = _limit("LAUNCHLIB_SYNC_MAX_MB", MAX_MB)
    max_files = _limit("LAUNCHLIB_SYNC_MAX_FILES", MAX_FILES)
    entries = []
    for entry in walk:
        entries.append(entry)
        if len(entries) > max_files:
            break
    files = [(info.st_size, path) for path, info in entries if stat.S_ISREG(info.st_mode)]
    total = sum(size for size, _ in files)
    if len(entries) > max_files:
        name, count = Counter(path.relative_to(root).parts[0] for path, _ in entries).most_common(1)[0]
        variable = "LAUNCHLIB_SYNC_MAX_FILES"
        problem = (
            f"more than the limit of {max_files:,} files; {name} alone has at least {count:,}. "
            "The largest so far:"
        )
    elif total > max_mb * 1e6:
        variable = "LAUNCHLIB_SYNC_MAX_MB"
        problem = f"{total / 1e6:,.1f} MB, more than the limit of {max_mb:,} MB. The largest files:"
    else:
        return entries
    largest = "".join(
        f"{size / 1e6:12,.1f} MB  {path.relative_to(root)}\n" for size, path in heapq.nlargest(5, files)
    )
    raise SpecError(
        f"Will not ship {root}: it holds {problem}\n{largest}"
        f"List what the hosts do not need in .gitignore, or set {variable} to a higher limit."
    )


def _limit(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal() or int(text) < 1:
        raise SpecError(f"{variable}={text!r} is not a limit. Give a whole number, such as {2 * default}.")
    return int(text)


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
