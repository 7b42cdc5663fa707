"""The environments that uv has built on this host, and each job's share in one.

    envs/KEY                 a link to a whole environment; ``KEY`` stands for all that went into it
    envs/KEY.X               an environment, whole or not
    envs/KEY.X/project       what installing the project gave: ``hooks`` that lead to it, and ``made`` files
    envs/KEY.X/jobs/ID       those hooks, leading to that job's copy
    jobs/ID/shipped/inputs   the digest of what the copy gives to a build

Jobs share the packages, so that one warm interpreter serves them all. A variable names the job's own hooks.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Iterator

from ..protocol.files import PruneEnvironments
from .files_in import REQUEST_SECONDS, UNUSED_SECONDS, remove
from .folders import cache_folder
from .place import PROJECT_HOOKS
from .processes import read_text

_BUILD_INPUT = re.compile(
    r"(.*/)?(uv\.lock|uv\.toml|pyproject\.toml|setup\.py|setup\.cfg|CMakeLists\.txt|Cargo\.(toml|lock)"
    r"|.*\.(c|cc|cpp|cxx|cu|h|hh|hpp|cuh|pyx|pxd|rs))",
    re.S,
)
_BY_PRODUCT = re.compile(r"(.*/)?(__pycache__|build|target|[^/]*\.egg-info)/")
_ANY_JOB = "@job@"
_READ_HOOKS = (
    f"import os, site; {PROJECT_HOOKS!r} in os.environ and site.addsitedir(os.environ[{PROJECT_HOOKS!r}])\n"
)


def shelf() -> Path:
    return cache_folder() / "envs"


def key_of(copy: Path, choices: object) -> str:
    """Hosts that share a home may differ in what they can run."""
    platform = [os.uname().machine]
    with suppress(OSError, ValueError):
        platform.append(os.confstr("CS_GNU_LIBC_VERSION") or "")
    return hashlib.sha256(json.dumps([_inputs(copy), platform, choices]).encode()).hexdigest()[:16]


def find(key: str) -> Path | None:
    """One whose Python has been uninstalled does not count."""
    with suppress(OSError):
        os.listdir(shelf())  # Or NFS would go on saying that a name is missing, once it has been.
        environment = shelf() / os.readlink(shelf() / key)
        if (environment / "bin/python").exists():
            os.utime(environment)
            return environment
    return None


def publish(key: str, environment: Path) -> None:
    """Where locks do not work, another host may have been faster. Each is whole, so either will do."""
    link = environment / "link"
    link.symlink_to(environment.name)
    link.replace(shelf() / key)


def stamps(copy: Path) -> dict[str, int]:
    return {name: (copy / name).lstat().st_mtime_ns for name in _files(copy) if not _BY_PRODUCT.match(name)}


def set_project_aside(environment: Path, copy: Path, before: dict[str, int]) -> None:
    """Take out of a new environment all that ties it to the copy from which it was built."""
    hooks, packages = environment / "project/hooks", next(environment.glob("lib/*/site-packages"))
    hooks.mkdir(parents=True)
    for origin in packages.glob("*.dist-info/direct_url.json"):
        if json.loads(origin.read_bytes()).get("dir_info", {}).get("editable"):
            for name in re.findall(r"^([^/,\n]+\.(?:pth|py)),", read_text(f"{origin.parent}/RECORD"), re.M):
                text = (packages / name).read_bytes()
                (hooks / name).write_bytes(text.replace(_path_of(_job_of(copy)), _path_of(_ANY_JOB)))
                (packages / name).unlink()
    (packages / "launchlib-project.pth").write_text(_READ_HOOKS)
    for name, _ in stamps(copy).items() - before.items():
        _copy_file(copy / name, environment / "project/made" / name)


def lend(environment: Path, copy: Path) -> Path:
    """Give a job's copy what a build would have given it. Returns the folder of its hooks."""
    own, made = environment / "jobs" / _job_of(copy), environment / "project/made"
    if not own.exists():
        for name in _files(made):
            if name.endswith(".so") or not os.path.lexists(copy / name):
                _copy_file(made / name, copy / name)
        partial = own.with_name("partial-" + uuid.uuid4().hex)
        partial.mkdir(parents=True)
        for hook in (environment / "project/hooks").iterdir():
            (partial / hook.name).write_bytes(
                hook.read_bytes().replace(_path_of(_ANY_JOB), _path_of(own.name))
            )
        (partial / "whole").touch()  # A rename would replace an empty folder.
        try:
            partial.rename(own)
        except OSError:
            remove(partial, math.inf)
            if not own.exists():
                raise
    return own


@PruneEnvironments.answered_by
def prune(order: PruneEnvironments) -> bool:
    """A job may run for longer than an unused one stays, so each job's copy holds on to its own."""
    deadline = time.monotonic() + REQUEST_SECONDS
    for environment in shelf().glob("*.*"):
        with suppress(FileNotFoundError):  # A host with the same home is doing the same.
            is_old = environment.lstat().st_mtime < time.time() - UNUSED_SECONDS
            jobs = [cache_folder() / "jobs" / own.name for own in environment.glob("jobs/*")]
            if environment.suffix == ".unused" or (is_old and not any(job.exists() for job in jobs)):
                link = environment.with_suffix("")
                if link.is_symlink() and os.readlink(link) == environment.name:
                    link.unlink()
                unused = shelf() / f"{uuid.uuid4().hex}.unused"  # For the next request to go on with.
                environment.rename(unused)
                if not remove(unused, deadline):
                    return False
    return True


def _inputs(copy: Path) -> str:
    """The first answer stays, since a build or the job adds to the copy."""
    memo = copy.with_name("inputs")
    if not memo.exists():
        # uv installs a copy of such a folder, where it only points to an editable one.
        copied = re.findall(r'\bdirectory = "([^"]+)"', read_text(f"{copy}/uv.lock"))
        starts = tuple("" if name == "." else f"{name}/" for name in copied)
        digest = hashlib.sha256()
        for name in sorted(_files(copy)):
            if (_BUILD_INPUT.fullmatch(name) or name.startswith(starts)) and (copy / name).is_file():
                digest.update(os.fsencode(name) + hashlib.sha256((copy / name).read_bytes()).digest())
        partial = memo.with_name("partial-" + uuid.uuid4().hex)
        partial.write_text(digest.hexdigest())
        partial.replace(memo) if not memo.exists() else partial.unlink()
    return memo.read_text()


def _files(root: Path) -> Iterator[str]:
    for folder, _, names in os.walk(root):
        yield from (os.path.join(folder, name)[len(str(root)) + 1 :] for name in names)


def _copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name("partial-" + uuid.uuid4().hex)
    shutil.copy(source, partial, follow_symlinks=False)
    partial.replace(target)


def _job_of(copy: Path) -> str:
    return copy.parents[1].name


def _path_of(job: str) -> bytes:
    """Only the end, since a build may have followed links in the rest."""
    return os.fsencode(f"/{job}/shipped/work")
