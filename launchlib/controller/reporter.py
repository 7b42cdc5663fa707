"""Tells the world about one job: its logs, its record, and the handles that follow it."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Protocol

import attrs

from launchlib.failure import Failure
from launchlib.jobstore.events import Event, Notice, Output, State, StateChanged
from launchlib.jobstore.logs import LogWriter
from launchlib.jobstore.records import Record
from launchlib.jobstore.values import ValueWriter
from launchlib.planning.plan import Plan
from launchlib.protocol import control
from launchlib.spec.access import Access
from launchlib.spec.hosts import HostSet
from launchlib.stacks import Stacks

_RESERVE_BYTES = 1 << 18


class Follower(Protocol):
    @property
    def is_behind(self) -> bool: ...
    def send(self, message: control.News) -> None: ...


class Reporter:
    """Alone changes a running job's record. ``followers`` says of each whether it wants the output too."""

    def __init__(self, record: Record, folder: Path, mask: Callable[[str], str] = str) -> None:
        self.record, self.folder = attrs.evolve(record, controller_host=os.uname().nodename), folder
        self.followers: dict[Follower, bool] = {}
        self.logs = LogWriter(folder)
        self._values = ValueWriter(folder)
        self.mask = mask
        self._warned: set[str] = set()
        self._reserve = _reserve_space(folder)

    def notice(self, text: str) -> None:
        self.publish(Notice(self.mask(text)))

    def publish(self, event: Event) -> None:
        if isinstance(event, Notice):
            self.record = attrs.evolve(self.record, notices=[*self.record.notices[-99:], event.text])
        self._to_disk(lambda: self.logs.write(event))
        is_output = isinstance(event, Output)
        if isinstance(event, Output) and event.stream == "engine":
            return
        for follower, wants_output in list(self.followers.items()):
            if is_output and wants_output and follower.is_behind:
                self._warn_once("the caller is too far behind, so some output is only in the logs")
            elif wants_output or not is_output:
                follower.send(control.JobEvent(job=self.record.id, event=event))

    def tell(self, news: control.News) -> None:
        for follower in self.followers:
            follower.send(news)

    def pass_on(self, piece: control.RankReply) -> None:
        """A function's value goes to the job's folder, or else to the caller who waits for it."""
        if self.record.has_values:
            is_last = piece.reply is not None
            self._to_disk(lambda: self._values.write(piece.attempt, piece.rank, piece.data, is_last))
        else:
            self.tell(piece)

    def set_state(self, state: State) -> None:
        """Also saves and tells all else that has changed."""
        self.record = attrs.evolve(self.record, state=state)
        self._to_disk(lambda: self.record.write(self.folder))
        self.tell(control.JobRecord(job=self.record.id, record=self.record))
        self.publish(StateChanged(self.record.attempt, state))

    def set_attempt(self, number: int, run: str, plan: Plan) -> None:
        self.record = attrs.evolve(self.record, attempt=number, run=run, plan=plan.to_dict())

    def set_agents(self, folders: Mapping[str, str]) -> None:
        self.record = attrs.evolve(self.record, agents=dict(folders))

    def set_gpus(self, gpus: Mapping[str, list[str]]) -> None:
        self.record = attrs.evolve(self.record, gpus=dict(gpus))

    def set_hosts(self, hosts: HostSet) -> None:
        """All that an elastic job has known, so that its files can be fetched from them later."""
        access = attrs.evolve(Access.from_dict(self.record.access), hosts=hosts)
        self.record = attrs.evolve(self.record, access=access.to_dict())

    def conclude(
        self,
        state: State,
        message: str,
        failures: Sequence[Failure],
        stacks: Stacks,
        timed_out: bool,
        ended: float | None,
    ) -> None:
        self.record = attrs.evolve(
            self.record,
            ended=ended or time.time(),
            message=self.mask(message),
            timed_out=timed_out,
            failures=[failure.to_dict() for failure in failures],
            stacks=[attrs.asdict(stack) for stack in stacks],
        )
        if self._reserve:
            self._reserve.close()
        self.set_state(state)
        self.logs.close()

    def _to_disk(self, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:
            self._warn_once(
                f"cannot write to {self.folder}: {error.strerror}. The job goes on; its logs have gaps"
            )

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.publish(Notice(text, warning=True))


def _reserve_space(folder: Path) -> IO[bytes] | None:
    """A nameless file that makes room for the verdict, should the disk fill up meanwhile."""
    try:
        file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 - closed by conclude()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)
    return file
