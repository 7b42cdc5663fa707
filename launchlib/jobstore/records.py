"""A job's folder and its record, ``job.json``: private to the user, written atomically, free of secrets.

A controller's ``Reporter`` changes the record. Once there is none, only the functions here do.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import attrs

from launchlib.agent.folders import jobs_folder, make_private
from launchlib.errors import LaunchError, SpecError
from launchlib.failure import Failure
from launchlib.failure.diagnosis import Diagnosis
from launchlib.jobstore import presence
from launchlib.jobstore.events import State
from launchlib.planning.plan import Plan
from launchlib.spec.access import Access
from launchlib.spec.state import restorable
from launchlib.stacks import Stack

VERSION = 2  # It added fields that have defaults, so version 1 is read as it is.
FILE, RECEIPT = "job.json", "slurm.json"
_LONGEST_NAME = 100


@restorable
@attrs.frozen(kw_only=True)
class Record:
    """Plain data only. ``access``, ``run`` and ``agents`` let a later process find the hosts again.

    ``has_values`` says that the job is a function whose values are stored. ``gpus`` holds, by host, those
    that the ranks take.
    """

    id: str
    command: str
    created: float
    access: dict[str, Any]
    detach: bool = False
    may_restart: bool = False
    has_roll: bool = False  # Its hosts can go on without a controller, though it may restart.
    synced: bool = False
    controller_host: str = ""
    state: State = "starting"
    ended: float | None = None
    attempt: int = 0
    plan: dict[str, Any] | None = None
    run: str = ""
    agents: dict[str, str] = attrs.Factory(dict)
    notices: list[str] = attrs.Factory(list)
    message: str = ""
    timed_out: bool = False
    failures: list[dict[str, Any]] = attrs.Factory(list)
    stacks: list[dict[str, Any]] = attrs.Factory(list)
    name: str | None = None
    has_values: bool = False
    gpus: dict[str, list[str]] = attrs.Factory(dict)
    diagnosis: dict[str, Any] | None = None

    @property
    def outlives_controller(self) -> bool:
        is_free = self.has_roll or not self.may_restart
        return self.detach and is_free and self.state in ("running", "stopping")

    def to_bytes(self) -> bytes:
        return json.dumps({"version": VERSION, **attrs.asdict(self, recurse=False)}).encode()

    def write(self, folder: Path) -> None:
        replace(folder / FILE, self.to_bytes())

    @classmethod
    def read(cls, folder: Path) -> Record:
        path = folder / FILE
        try:
            return cls.parse(path.read_bytes(), str(path))
        except OSError as error:
            raise LaunchError(f"cannot read the job record {path}: {error.strerror}") from None

    @classmethod
    def parse(cls, data: bytes, path: str) -> Record:
        try:
            fields = json.loads(data)
            version = fields.pop("version")
            if version > VERSION:
                raise LaunchError(f"{path} has format {version}, which needs a newer launchlib; upgrade it")
            record = cls(**fields)
            record._check()
            return record
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            why = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise LaunchError(f"the job record {path} is damaged ({why}); the logs lie beside it") from None

    def _check(self) -> None:
        """Unpack all that readers will, so that damage shows here and not in the middle of their work."""
        if self.state not in get_args(State):
            raise ValueError(f"{self.state!r} is not a state")
        if not (isinstance(self.created, int | float) and isinstance(self.attempt, int)):
            raise ValueError("its time or its attempt is not a number")
        if not (isinstance(self.name, str | None) and isinstance(self.gpus, dict)):
            raise ValueError("its name is not text, or its GPUs are not by host")
        Access.from_dict(self.access)
        if self.plan:
            Plan._from_dict(self.plan)
        for failure in self.failures:
            Failure._from_dict(failure)
        for stack in self.stacks:
            Stack(**stack)
        if self.diagnosis:
            Diagnosis._from_dict(self.diagnosis)


def replace(path: Path, data: bytes) -> None:
    """Atomically, and privately. Several processes may be keeping one copy of a job up to date."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
    draft.replace(path)


def as_ended(record: Record, folder: str, state: State, why: str, ended: float, timed_out: bool) -> Record:
    """With the verdict that no controller was there to give."""
    record = attrs.evolve(record, state=state, ended=ended, timed_out=timed_out)
    return attrs.evolve(record, message=f"{why}\nLogs: {folder}", failures=[Failure(reason=why).to_dict()])


def mark_as_orphaned(record: Record, folder: Path, why: str, ended: float) -> Record:
    """Give a job whose controller died its verdict. A detached one may run on, so that is not saved."""
    can_adopt = record.outlives_controller or is_submitted(folder)
    sequel = f"Job.attach({record.id!r}) takes the job up again" if can_adopt else "the hosts stop the ranks"
    message, failures = f"{why}\nWithout it, {sequel}.\nLogs: {folder}", [Failure(reason=why).to_dict()]
    record = attrs.evolve(record, state="failed", ended=ended, message=message, failures=failures)
    if not can_adopt and not presence.has_controller(folder):
        with contextlib.suppress(OSError):
            record.write(folder)
    return record


def mark_copies_as_removed(record: Record, folder: Path) -> None:
    with contextlib.suppress(OSError):  # At worst the hosts are asked once more.
        attrs.evolve(record, synced=False).write(folder)


def new_job_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def check_name(name: object) -> None:
    is_text = isinstance(name, str) and name.isprintable() and name == name.strip() and "/" not in name
    if not (name is None or (is_text and 0 < len(str(name)) <= _LONGEST_NAME)):
        raise SpecError(
            f"a job's name is text of 1 to {_LONGEST_NAME} characters, on one line, with no / in it and no "
            f"space around it, not {name!r:.120}"
        )


def create_folder(job_id: str, log_dir: str | None, detach: bool) -> Path:
    """A full disk is reported later and stops nothing, unless the job is one that must be found again."""
    folder = Path(log_dir or jobs_folder(), job_id)
    try:
        if log_dir:
            folder.parent.mkdir(parents=True, exist_ok=True)
        make_private(folder.parent)
        folder.mkdir(0o700)
    except OSError as error:
        if detach or error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise SpecError(f"cannot make the log folder {folder}: {error.strerror}; set log_dir") from None
    if folder.parent != jobs_folder():
        try:
            make_private(jobs_folder())
            (jobs_folder() / job_id).symlink_to(folder)
        except OSError as error:  # Without the link, the job can still be attached by its path.
            if detach and error.errno in (errno.ENOSPC, errno.EDQUOT):
                remove_folder(folder)
                raise cannot_be_found_again(jobs_folder(), error) from None
    return folder


def cannot_be_found_again(folder: Path, error: OSError) -> LaunchError:
    return LaunchError(
        f"cannot write to {folder}: {error.strerror}. Nothing was started, since a detached job could not be "
        "found again; make room there"
    )


def remove_folder(folder: Path) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        (jobs_folder() / folder.name).unlink()


def last_written(folder: Path) -> float:
    """When the job's record or its journal last changed."""
    with contextlib.suppress(OSError, ValueError):
        return max(path.stat().st_mtime for path in folder.iterdir())
    return time.time()


def is_submitted(folder: Path) -> bool:
    """Whether the job was left to Slurm's queue."""
    return os.path.exists(folder / RECEIPT)


def is_left_running(folder: Path) -> bool:
    with contextlib.suppress(LaunchError):
        return Record.read(folder).outlives_controller
    return False


def all_folders() -> list[Path]:
    """Oldest first."""
    return [path.parent.resolve() for path in sorted(jobs_folder().glob(f"*/{FILE}"))]


def find_folder(job: str | os.PathLike[str]) -> Path:
    """From a job's folder, its id, its name, or the start or end of its id. A name means its newest job."""
    name = os.fspath(job)
    is_id = re.fullmatch(r"[\w-]+", name)
    if is_id and os.path.exists(jobs_folder() / name / FILE):
        return (jobs_folder() / name).resolve()
    if isinstance(job, str) and "/" not in job and (named := _newest_called(job)):
        return named
    folders = all_folders() if is_id else []
    found = [path for path in folders if path.name.startswith(name) or path.name.endswith(name)]
    if len(found) == 1:
        return found[0]
    if found:
        raise SpecError(f"{name!r} fits {len(found)} jobs; give more of the id")
    if os.path.exists(Path(name, FILE)):
        return Path(name).resolve()
    name = name if len(name) <= 200 else f"{name[:197]}..."
    if not is_id:
        raise SpecError(f"{name!r} is neither a job id nor a job's folder or name")
    raise SpecError(f"there is no job {name!r} in {jobs_folder()}; `launchlib ls` lists them")


def _newest_called(name: str) -> Path | None:
    found = []
    for folder in all_folders():
        with contextlib.suppress(OSError, LaunchError):
            if json.dumps(name).encode() in (folder / FILE).read_bytes():  # Unpacking all would be slow.
                record = Record.read(folder)
                found += [(record.created, folder)] if record.name == name else []
    return max(found)[1] if found else None


def running() -> Iterator[Record]:
    """Those whose ranks run now, as far as this machine can tell without asking a host."""
    for path in jobs_folder().glob("*/control"):
        with contextlib.suppress(LaunchError):
            record = Record.read(path.parent)
            if record.state == "running" and (
                record.outlives_controller or presence.has_controller(path.parent)
            ):
                yield record
