"""Stands in for a submitted job's controller, for as long as a caller follows the job.

It tells what the job's folder on the cluster says. Slurm is asked too, since a job that is cancelled in the
queue, or whose first node fails, has nobody to write that down.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from launchlib.controller import inquest
from launchlib.controller.agents.login_host import LoginHost
from launchlib.controller.batch import layout
from launchlib.controller.batch.mirror import Mirror
from launchlib.controller.batch.tunnel import Tunnel
from launchlib.controller.waiting import within
from launchlib.display.queueview import in_words
from launchlib.errors import HostError, LaunchError
from launchlib.failure import slurm_ends
from launchlib.failure.slurm_ends import SlurmState
from launchlib.jobstore import records
from launchlib.jobstore.events import ENDED, Event, Metrics, Notice, State
from launchlib.jobstore.logs import JournalReader
from launchlib.jobstore.receipts import Receipt
from launchlib.jobstore.records import Record
from launchlib.protocol import control
from launchlib.spec.access import Access
from launchlib.spec.slurm import Standing

_FOLDER_SECONDS = 0.25, 2.0  # Between two looks: at first, and at most.
_SLURM_SECONDS = 1.0, 60.0
_STOP_SECONDS = 60.0  # What a controller gets besides the grace, before its job is cancelled.
_EVENTS_AT_ONCE = 1000


class Liaison:
    def __init__(
        self, login: LoginHost, folder: Path, receipt: Receipt, tell: Callable[[control.News], object]
    ) -> None:
        self.record = Record.read(folder)
        self._login, self._folder, self._receipt, self._tell = login, folder, receipt, tell
        self._mirror = Mirror(login, receipt.origin or str(folder), folder)
        self._standing: SlurmState | None = None
        self._tunnel: Tunnel | None = None
        self._queue = Standing(receipt.slurm_job)
        self._outdated: Record | None = None
        self._cancel_at, self._is_over = math.inf, False
        self._looking, self._woken = asyncio.Lock(), asyncio.Event()

    async def look(
        self,
        asks_slurm: bool = True,
        fetches: bool = True,
        queue: Mapping[str, tuple[str, str]] | None = None,
    ) -> None:
        """Slurm is asked before the record is read, so a job that ends in between is not taken for lost.

        ``queue`` holds the states and reasons of the jobs that squeue has just listed.
        """
        async with self._looking:
            mirror, standing = self._mirror, None
            if asks_slurm and self.record.state not in ENDED:
                listed = None if self._receipt.cluster else (queue or {}).get(self._receipt.slurm_job)
                standing = self._standing = SlurmState(*listed) if listed else await self._ask_slurm()
            record = await mirror.record()
            is_there, record = record is not None, record or self.record
            if standing and record.state not in ENDED:
                if standing.is_gone:
                    record = await self._conclude(record, standing, is_there)
                elif not queue and (layout.STOP in mirror.names or self._cancel_at < math.inf):
                    await self._cancel_if_due(standing)
            has_ended = record.state in ENDED
            if fetches and is_there and self._receipt.origin:
                await mirror.fetch(has_ended)
            self._keep(record, standing, has_ended and fetches)

    async def follow(self, wanted: Callable[[Event], bool] | None) -> None:
        """Until the job has ended. The caller is told the events that are ``wanted``."""
        journal, trouble, told = JournalReader(self._folder), None, None
        began = changed = asked = time.monotonic()
        while True:
            while wanted and (events := await asyncio.to_thread(_next_events, journal)):
                changed = time.monotonic()
                for event in filter(wanted, events):
                    self._tell(control.JobEvent(job=self.record.id, event=event))
            if self._is_over:
                return
            if wanted and self.record.state == "waiting" and (self._queue.reason or told is None):
                if self._queue.reason != told:
                    self._notice(in_words(self._queue, time.time()))
                told = self._queue.reason
            await within(self._woken.wait(), _pause(_FOLDER_SECONDS, time.monotonic() - changed))
            now, state = time.monotonic(), self.record.state
            if self._woken.is_set():
                self._woken.clear()
                began = changed = now
            is_due = now - asked >= _pause(_SLURM_SECONDS, now - began)
            try:
                await self.look(is_due)
            except LaunchError as error:
                if not trouble:
                    self._notice(f"{error}\nThe job goes on in Slurm, and its news will follow", warning=True)
                trouble = trouble or now
                await asyncio.sleep(_pause(_SLURM_SECONDS, now - trouble))  # Sites ban those who keep trying.
                continue
            trouble, asked = None, now if is_due else asked
            if self.record.state != state:
                began = changed = now

    async def stop(self) -> None:
        """A controller finds the mark, now or when it starts. A job that has none is cancelled."""
        grace = Access.from_dict(self._receipt.access).policy.grace
        self._cancel_at = min(self._cancel_at, time.monotonic() + grace + _STOP_SECONDS)
        await self._leave_mark(layout.STOP)
        await self.look(fetches=False)
        self._woken.set()

    async def ask(self, question: control.Question[Any]) -> tuple[Any] | None:
        """The controller's answer, or None while the job has no ranks."""
        if isinstance(question, control.RequestStop):
            await self._leave_mark(layout.REQUEST_STOP)
            self._woken.set()
        if not self._tunnel or self._tunnel.ended.is_set():
            await self.look(fetches=False)
            node = self._standing and self._standing.has_nodes and self._standing.fields.get("BatchHost")
            if not node or self.record.state not in ("running", "stopping"):
                return None
            if not self._tunnel or self._tunnel.ended.is_set():
                job = self._receipt.slurm_job
                self._tunnel = Tunnel(self._login, job, node, self._mirror.origin, self._hear)
                await self._tunnel.ask(control.FollowJob(job=self.record.id))
        try:
            return (await self._tunnel.ask(question),)
        except LaunchError:
            await self.look(fetches=False)
            if self.record.state != "running":
                return None
            raise

    def close(self) -> None:
        if self._tunnel:
            self._tunnel.close()

    async def _run(self, argv: Sequence[str]) -> tuple[int, str, str]:
        await self._login.link()
        if self._receipt.cluster:
            self._login.environ["SLURM_CLUSTERS"] = self._receipt.cluster
        return await self._login.run(argv)

    async def _ask_slurm(self) -> SlurmState | None:
        standing = await inquest.standing_of(self._receipt.slurm_job, self._run)
        output = standing and standing.fields.get("StdOut")
        is_another = output is not None and self.record.id not in str(output)  # Ids are used again.
        return SlurmState() if is_another else standing

    async def _leave_mark(self, name: str) -> None:
        if await self._mirror.record():
            await self._mirror.put(name, b"")

    async def _cancel_if_due(self, standing: SlurmState) -> None:
        if standing.state != "COMPLETING" and (
            standing.state != "RUNNING" or time.monotonic() > self._cancel_at
        ):
            code, _, complaint = await self._run(["scancel", "--quiet", self._receipt.slurm_job])
            if code:
                raise HostError({self._login.host.name: complaint.strip()})

    async def _conclude(self, record: Record, standing: SlurmState, is_there: bool) -> Record:
        """Slurm is done with the job, and its controller did not live to say so, or never ran."""
        mirror, job = self._mirror, self._receipt.slurm_job
        output = await mirror.output() if is_there else ""
        last_run = output.rpartition(layout.RUN_BEGINS)[2].strip()
        if record.state == "waiting" and " CANCELLED AT " in last_run:
            last_run = ""  # That end is in the record already: the job was requeued after it.
        found = slurm_ends.ending(job, last_run, standing)
        assert found
        why, is_stopped = str(found), found.why == "cancelled"
        if layout.STOP in mirror.names:
            why, is_stopped = "the job was stopped on request", True
        elif not is_there:
            why += f", and its folder {mirror.origin} on the cluster has been removed"
        elif found.why == "unexplained":
            why = slurm_ends.unexplained(job, standing, mirror.origin, last_run if output else None)
        end = standing.fields.get("EndTime", "")
        ended = max(record.created, float(end)) if end.isdecimal() else time.time()
        state: State = "stopped" if is_stopped else "failed"
        record = records.as_ended(
            record, mirror.origin, state, why, ended, found.why == "time limit" and not is_stopped
        )
        if is_there:
            with contextlib.suppress(HostError):  # A full home must not hide the verdict.
                await mirror.remove(layout.KIT)
                await mirror.put(records.FILE, record.to_bytes())
        return record

    def _keep(self, record: Record, standing: SlurmState | None, is_whole: bool) -> None:
        """A copy gets its record last, so that no reader finds an end without its logs."""
        receipt = self._receipt
        if standing:
            is_pending = standing.state == "PENDING" and record.state not in ENDED
            self._outdated = record if is_pending else None  # As after the failure of its first node.
            reason = standing.reason.replace("_", " ") if is_pending and standing.reason != "None" else ""
            receipt = attrs.evolve(receipt, reason=reason)
            start = standing.fields.get("StartTime", "")
            self._queue = Standing(receipt.slurm_job, reason, float(start) if start.isdecimal() else None)
        record = attrs.evolve(
            receipt.completed(record),
            state="waiting" if record is self._outdated else record.state,
            message=record.message.replace(f"Logs: {self._mirror.origin}", f"Logs: {self._folder}"),
        )
        receipt = attrs.evolve(receipt, is_whole=is_whole and bool(receipt.origin))
        with contextlib.suppress(OSError):  # Then the next look does it again.
            if receipt.origin and record != self.record:
                record.write(self._folder)
            if receipt != self._receipt:
                receipt.write(self._folder)
        if record != self.record:
            self._tell(control.JobRecord(job=record.id, record=record))
        self.record, self._receipt, self._is_over = record, receipt, is_whole

    def _hear(self, news: control.News) -> None:
        if isinstance(news, control.JobPauses):
            self._tell(news)

    def _notice(self, text: str, warning: bool = False) -> None:
        self._tell(control.JobEvent(job=self.record.id, event=Notice(text, warning)))


def _pause(limits: tuple[float, float], quiet: float) -> float:
    """The longer nothing has happened, the less often it is looked for."""
    return min(max(limits[0], quiet / 4), limits[1])


def _next_events(journal: JournalReader) -> list[Event]:
    events: list[Event] = []
    for event in journal.read():
        events.append(event)
        if len(events) >= _EVENTS_AT_ONCE and not isinstance(event, Metrics):  # They share entries.
            break
    return events
