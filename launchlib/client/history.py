"""This user's jobs: listing them, and removing what they left."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Literal

import attrs

from launchlib.client.connection import Connection
from launchlib.client.result import Result
from launchlib.errors import LaunchError, SpecError
from launchlib.jobstore import presence, records
from launchlib.jobstore.events import ENDED, State
from launchlib.jobstore.receipts import Receipt
from launchlib.jobstore.records import Record
from launchlib.protocol import control
from launchlib.spec import machine
from launchlib.spec.access import Access
from launchlib.spec.ranges import fold_names
from launchlib.spec.state import restorable


@restorable
@attrs.frozen(kw_only=True)
class JobInfo:
    """A job as ``launchlib ls`` lists it. ``JobInfo.all()`` and ``JobInfo.find()`` read them from the disk.

    Attributes:
        id, name: What ``Job.attach`` takes. The name may be None.
        state: As ``Job.state``, or ``"unknown"`` if the process that followed the job died before its end.
            ``Job.attach`` then finds out.
        command, hosts: Text, for people to read.
        created, ended: Seconds since the epoch. ``ended`` and ``returncode`` are None until the job ends.
        detached: Whether it was started with ``detach=True``.
        has_copies: Whether hosts still hold the folder that ``EnvSpec(sync=...)`` shipped.
        log_dir: The folder of its record and logs.
        slurm_job: The id of the Slurm job whose nodes it ran on, or None.
    """

    id: str
    state: State | Literal["unknown"]
    command: str
    hosts: str
    created: float
    ended: float | None
    returncode: int | None
    detached: bool
    has_copies: bool
    log_dir: Path
    name: str | None = None
    slurm_job: str | None = None

    @property
    def has_ended(self) -> bool:
        """Whether the state is a final one."""
        return self.state in ENDED

    @classmethod
    def find(cls, job: str | os.PathLike[str]) -> JobInfo:
        """Return the ``job`` of that id, start or end of an id, name or folder. No host is touched.

        Raises SpecError if there is none.
        """
        return _describe(records.find_folder(job))

    @classmethod
    def all(cls) -> list[JobInfo]:
        """Return all your jobs, oldest first. A record that cannot be read is left out; ``find`` says why."""
        found = []
        for folder in records.all_folders():
            with contextlib.suppress(LaunchError):
                found.append(_describe(folder))
        return sorted(found, key=lambda job: job.created)

    @classmethod
    def refresh(cls) -> None:
        """Ask how the detached jobs stand that were last seen in Slurm's queue or running there.

        It takes one login for each cluster. If some cannot be reached, LaunchError is raised in the end.
        """
        clusters: dict[object, tuple[Access, list[Path]]] = {}
        troubles = []
        for folder in filter(records.is_submitted, records.all_folders()):
            with contextlib.suppress(LaunchError):
                if Record.read(folder).state not in ENDED and (receipt := Receipt.read(folder)):
                    access = Access.from_dict(receipt.access)
                    way = repr((receipt.access["slurm"]["login"], access.ssh, access.transport))
                    clusters.setdefault(way, (access, []))[1].append(folder)
        for access, folders in clusters.values():
            try:
                _ask_once(access, control.RefreshSubmitted(folders=folders))
            except LaunchError as error:
                troubles.append(str(error))
        if troubles:
            raise LaunchError("\n".join(["Some of Slurm's jobs are only known as last seen.", *troubles]))

    def remove_copies(self) -> None:
        """Remove an ended job's shipped folder from the hosts, with all that the job wrote in it."""
        record = self._ended_record()
        if not record.synced:
            return
        access = Access.from_dict(record.access)
        share = access.hosts.share
        names = [access.hosts.names[share.node_rank]] if share else [*access.hosts.names, *record.agents]
        _ask_once(access, control.DiscardCopies(job=record.id, names=list(dict.fromkeys(names))))
        records.mark_copies_as_removed(record, self.log_dir)

    def remove_logs(self) -> None:
        """Remove an ended job's logs and record. Only the record knows where the job's copies are."""
        if self._ended_record().id != self.log_dir.name:
            raise SpecError(f"{self.log_dir} is not the folder that launchlib made; remove it yourself")
        if (receipt := Receipt.read(self.log_dir)) and receipt.origin:
            _ask_once(Access.from_dict(receipt.access), control.RemoveSubmitted(folder=self.log_dir))
        records.remove_folder(self.log_dir)
        if self.log_dir.exists():
            raise LaunchError(f"could not remove all of {self.log_dir}; check its permissions")

    def _ended_record(self) -> Record:
        record = Record.read(self.log_dir)
        if record.state not in ENDED:
            raise SpecError(f"job {record.id} has not ended; stop it first, with `launchlib stop`")
        receipt = Receipt.read(self.log_dir)
        return receipt.completed(record) if receipt else record


def _ask_once(access: Access, question: control.Question[None]) -> None:
    with contextlib.closing(Connection.to_new_controller(access)) as connection:
        connection.ask(question)


def _describe(folder: Path) -> JobInfo:
    record, is_orphan = Record.read(folder), False
    is_run_here = record.state not in ENDED and record.controller_host == machine.lasting_name()
    if receipt := Receipt.read(folder):
        record = receipt.completed(record)
    elif is_run_here and not presence.has_controller(folder):
        record = Record.read(folder)  # It may have ended just now.
        is_orphan = record.state not in ENDED
    result = Result(record, folder)
    hosts = fold_names(result.plan.hosts or [host["name"] for host in record.access["hosts"]])
    if receipt and record.state == "waiting":
        hosts = f"({receipt.reason or 'queued'})"  # As squeue has it.
    elif receipt and record.state in ENDED and not result.plan.hosts:
        hosts = "-"  # It never ran, and the record's names may be made up.
    return JobInfo(
        id=record.id,
        state="unknown" if is_orphan else record.state,
        command=record.command,
        hosts=hosts,
        created=record.created,
        ended=record.ended,
        returncode=result.returncode if record.state in ENDED else None,
        detached=record.detach,
        has_copies=record.synced,
        log_dir=folder,
        name=record.name,
        slurm_job=record.access.get("slurm_job"),
    )
