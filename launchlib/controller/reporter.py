"""Tells the world about one job: its logs, its record, and the handles that follow it."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Protocol

import attrs

from launchlib.controller.scribe import Scribe
from launchlib.display.markup import inert
from launchlib.failure import Failure
from launchlib.failure.diagnosis import Diagnosis
from launchlib.jobstore import records
from launchlib.jobstore.events import Event, Notice, Output, State, StateChanged
from launchlib.jobstore.logs import LogWriter
from launchlib.jobstore.records import Record
from launchlib.jobstore.values import ValueWriter
from launchlib.planning.plan import Plan
from launchlib.protocol import control
from launchlib.protocol.parcel import Parcel
from launchlib.spec import machine
from launchlib.spec.access import Access
from launchlib.spec.hosts import HostSet
from launchlib.stacks import Stacks

_RESERVE_BYTES = 1 << 18
_STALL_SECONDS = 10.0


class Follower(Protocol):
    @property
    def is_behind(self) -> bool: ...
    def send(self, message: control.News) -> None: ...
    def send_reply(self, piece: control.RankReply, parcel: Parcel | None) -> None: ...


class Reporter:
    """Alone changes a running job's record. ``followers`` says of each whether it wants the output too."""

    def __init__(
        self, record: Record, folder: Path, scribe: Scribe, mask: Callable[[str], str] = str
    ) -> None:
        self.record, self.folder = attrs.evolve(record, controller_host=machine.lasting_name()), folder
        self.followers: dict[Follower, bool] = {}
        self.mask = mask
        self._scribe, self._warned = scribe, set[str]()
        self._watch: asyncio.TimerHandle | None = None
        # These are the scribe's.
        self._logs, self._values = LogWriter(folder), ValueWriter(folder)
        self._reserve: IO[bytes] | None = None
        self._record_error: OSError | None = None

    async def open(self) -> None:
        """Call it once the folder is ours."""
        self._scribe.syncs.add(self._logs.sync)
        self._warn_of_a_stall()
        try:
            await self._scribe.do(self._reserve_space)
        except OSError as error:
            if self.record.detach and self.record.state == "starting":
                raise records.cannot_be_found_again(self.folder, error) from None

    async def saved(self) -> OSError | None:
        """Wait until all that was said is on the disk. Gives what kept the last record from getting there."""
        return await self._scribe.do(lambda: self._record_error)

    async def aclose(self) -> None:
        await self.saved()  # A warning that this brings is written too.
        await self._scribe.do(self._close_files)
        self._scribe.syncs.discard(self._logs.sync)
        if self._watch:
            self._watch.cancel()

    def notice(self, text: str) -> None:
        self.publish(Notice(self.mask(text)))

    def publish(self, event: Event) -> None:
        if isinstance(event, Notice):
            event = attrs.evolve(event, text=inert(event.text))
            self.record = attrs.evolve(self.record, notices=[*self.record.notices[-99:], event.text])
        self._to_disk(lambda: self._logs.write(event))
        is_output = isinstance(event, Output)
        if isinstance(event, Output) and event.stream == "engine":
            return
        for follower, wants_output in list(self.followers.items()):
            if is_output and wants_output and follower.is_behind:
                self._warn_once(control.TOO_FAR_BEHIND)
            elif wants_output or not is_output:
                follower.send(control.JobEvent(job=self.record.id, event=event))

    def tell(self, news: control.News) -> None:
        self._scribe.settle()
        for follower in self.followers:
            follower.send(news)

    def pass_on(self, piece: control.RankReply, parcel: Parcel | None) -> None:
        """A function's value goes to the job's folder, or else to the caller who waits for it."""

        def store() -> None:
            for data in parcel.pieces() if parcel else ():
                self._values.write(piece.attempt, piece.rank, data, False)
            self._values.write(piece.attempt, piece.rank, piece.data, piece.reply is not None)

        if not self.record.has_values:
            if piece.reply:
                self._scribe.settle()
            for follower in self.followers:
                follower.send_reply(piece, parcel)
        elif piece.lost:
            self.publish(Notice(f"the value of rank {piece.rank} was lost: {piece.lost}", warning=True))
        else:
            self._to_disk(store)

    def set_state(self, state: State) -> None:
        """Also saves and tells all else that has changed."""
        record = self.record = attrs.evolve(self.record, state=state)
        self._to_disk(lambda: self._write_record(record))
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
        diagnosis: Diagnosis | None = None,
    ) -> None:
        self.record = attrs.evolve(
            self.record,
            ended=ended or time.time(),
            message=inert(self.mask(message)),
            timed_out=timed_out,
            failures=[failure.to_dict() for failure in failures],
            stacks=[attrs.asdict(stack) for stack in stacks],
            diagnosis=diagnosis._to_dict() if diagnosis else None,
        )
        self._scribe.put(self._give_up_reserve)
        self.set_state(state)

    def rewind_logs(self) -> None:
        """The hosts are about to tell the present attempt again."""
        attempt = self.record.attempt
        self._to_disk(lambda: self._logs.rewind(attempt))

    def pass_over(self, role: str, rank: int | None, host: str, stream: str, size: int) -> None:
        place = (self.record.attempt, role, rank, host, stream)

        def look() -> None:
            if not self._logs.pass_over(place, size):
                self._warn_soon(f"the logs lack some of the earlier output of {host}")

        self._scribe.put(look)

    def skip_nothing(self, places: Sequence[tuple[int, str, int | None, str]]) -> None:
        self._scribe.put(lambda: self._logs.skip_nothing(places))

    def _to_disk(self, write: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                write()
            except OSError as error:
                self._warn_soon(
                    f"cannot write to {self.folder}: {error.strerror}. The job goes on; its logs have gaps"
                )

        self._scribe.put(attempt)

    def _write_record(self, record: Record) -> None:
        self._record_error = None
        try:
            record.write(self.folder)
        except OSError as error:
            if not self._reserve:
                self._record_error = error
                raise
            self._give_up_reserve()
            self._write_record(record)
            with contextlib.suppress(OSError):
                self._reserve_space()

    def _reserve_space(self) -> None:
        """A nameless file that makes room for the record, should the disk fill up meanwhile."""
        self._reserve = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115 - closed later
        try:
            while lacking := _RESERVE_BYTES - self._reserve.tell():
                self._reserve.write(os.urandom(lacking))  # Zeros take no room on a disk that compresses.
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise

    def _give_up_reserve(self) -> None:
        reserve, self._reserve = self._reserve, None
        if reserve:
            reserve.close()

    def _close_files(self) -> None:
        with contextlib.suppress(OSError):
            self._give_up_reserve()
            self._logs.close()

    def _warn_of_a_stall(self) -> None:
        if self._scribe.stalled_for > _STALL_SECONDS:
            self._warn_once(f"writing to {self.folder} hangs. The job goes on; its result waits for the logs")
        self._watch = asyncio.get_running_loop().call_later(_STALL_SECONDS / 2, self._warn_of_a_stall)

    def _warn_soon(self, text: str) -> None:
        self._scribe.post(lambda: self._warn_once(text))

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.publish(Notice(text, warning=True))
