"""Which files of a ``sync`` folder are shipped, and when the folder is refused. No content is read."""

from __future__ import annotations

import heapq
import os
import stat
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from launchlib.agent.folders import cache_folder
from launchlib.errors import SpecError
from launchlib.spec.gitignore import IgnoreRules

MAX_MB = 500
MAX_FILES = 20_000


def list_project(
    folder: str, keep: Sequence[str], for_uv: bool
) -> tuple[Path, list[tuple[Path, os.stat_result]]]:
    """The folder's real path, and what is to be shipped from it."""
    root = Path(os.path.realpath(os.path.expanduser(folder)))
    try:
        if not root.is_dir():
            raise SpecError(f"sync={folder!r}: there is no folder {root}. Name the project's folder.")
        left_out = {cache_folder().resolve(), *(root / name for name in keep)}
        entries = _within_limits(root, _walk(root, IgnoreRules.above(root), left_out))
        if for_uv:
            entries += [(path, path.lstat()) for path in _uv_files(root) - {path for path, _ in entries}]
    except OSError as error:
        raise unreadable(root, error) from error
    return root, entries


def unreadable(root: Path, error: OSError) -> SpecError:
    return SpecError(f"Cannot ship {root}: {error}. Make it readable, or list it in .gitignore.")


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
