"""Which paths git would ignore, for a walk that does not enter ignored folders."""

from __future__ import annotations

import os
import re
from pathlib import Path

import attrs
from pathspec import GitIgnoreSpec

from launchlib.spec.machine import as_typed
from launchlib.spec.textfile import without_mark

# pathspec lets a pattern match all that lies below a matching folder, so "!src" would bring back
# src/a.log. git judges each entry alone. A mark that no name can hold, at the end of both pattern and
# path, gives git's meaning.
_FILE, _FOLDER, _EITHER = "\0f", "\0d", "\0?"


@attrs.frozen
class IgnoreRules:
    """The ignore files in force, strongest first, each with the folder that it speaks for."""

    files: tuple[tuple[str, GitIgnoreSpec], ...] = ()

    @classmethod
    def above(cls, folder: Path) -> IgnoreRules:
        """What the repository around ``folder`` says, from its top down to the folder's parent."""
        top = next((path for path in (folder, *folder.parents) if os.path.exists(path / ".git")), folder)
        rules, here = cls(), top
        for name in folder.relative_to(top).parts:
            rules = rules.entering(here)
            here /= name
            if rules.ignore(here, is_folder=True):
                return cls()  # asked for although it is ignored, so those rules are not about it
        return rules

    def entering(self, folder: Path) -> IgnoreRules:
        """The rules for the entries of ``folder``."""
        rules = self
        if os.path.exists(folder / ".git"):
            rules = IgnoreRules()._adding(_git_folder(folder) / "info" / "exclude", folder)
        return rules._adding(folder / ".gitignore", folder)

    def ignore(self, path: Path, *, is_folder: bool) -> bool:
        # pathspec's expressions stop at a line break.
        marked = str(path).replace("\n", "\1") + (_FOLDER if is_folder else _FILE)
        for prefix, spec in self.files:
            verdict = spec.check_file(as_typed(marked[len(prefix) :])).include
            if verdict is not None:
                return verdict
        return False

    def _adding(self, file: Path, folder: Path) -> IgnoreRules:
        if not file.is_file():
            return self
        text = as_typed(os.fsdecode(without_mark(file.read_bytes(), "replace")))
        patterns = filter(None, map(_marked, re.split(r"[\r\n]+", text)))
        return IgnoreRules(((os.path.join(folder, ""), GitIgnoreSpec.from_lines(patterns)), *self.files))


def _marked(line: str) -> str | None:
    """The line's pattern with its mark, or None if it matches nothing."""
    pattern = line.rstrip(" \t")
    if _ends_in_escape(pattern):
        pattern = line[: len(pattern) + 1]
    mark = _FOLDER if pattern.endswith("/") else _EITHER
    pattern = pattern.removesuffix("/")
    if not pattern or pattern.startswith("#") or _ends_in_escape(pattern):
        return None
    if pattern.endswith("/**"):
        pattern += "/*"
    try:
        GitIgnoreSpec.from_lines([pattern + mark])
    except (ValueError, re.error):
        return None  # git passes over a malformed line too
    return pattern + mark


def _ends_in_escape(text: str) -> bool:
    return (len(text) - len(text.rstrip("\\"))) % 2 == 1


def _git_folder(top: Path) -> Path:
    git = top / ".git"
    if git.is_file():  # a submodule or a linked working tree
        git = top / os.fsdecode(git.read_bytes()).removeprefix("gitdir:").strip()
        if (git / "commondir").is_file():
            git /= os.fsdecode((git / "commondir").read_bytes()).strip()
    return git
