"""What the caller knows of one job, and how it finds that out for a job that it did not start."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from launchlib.client.connection import Connection
from launchlib.client.result import Result
from launchlib.display.echo import Silence, Watcher
from launchlib.display.jobview import JobView
from launchlib.errors import LaunchError
from launchlib.jobstore import records
from launchlib.jobstore.events import ENDED, Event, Notice, Output, StateChanged
from launchlib.jobstore.logs import unpack
from launchlib.jobstore.records import Record
from launchlib.planning.engines import unechoed_ranks
from launchlib.protocol import control
from launchlib.spec import machine
from launchlib.spec.access import Access

Replied = Callable[[control.RankReply], object]


class Tracker:
    """Keeps what the controller says about one job. ``is_sole``: the connection serves no other.

    ``replied`` gets each reply of a rank once it is whole, and ``unechoed`` the output that the watcher
    is spared.
    """

    def __init__(
        self, record: Record, folder: Path, connection: Connection | None, is_sole: bool, watcher: Watcher
    ) -> None:
        self.record, self.folder, self.connection = record, folder, connection
        self.is_sole, self.watcher = is_sole, watcher
        self.replied: Replied = lambda reply: None
        self.unechoed: Callable[[Event], object] = lambda event: None
        self.exceptions: dict[tuple[str, int], bytes] = {}
        self.pauses = control.JobPauses(job=record.id, paused=[], waiting=[])
        self.is_done = connection is None
        self.is_abandoned = False
        self.changed = threading.Condition()
        self._pieces: dict[int, tuple[control.RankReply, int]] = {}  # With how much has come, by rank.
        self._filter: tuple[Record | None, set[tuple[str, int | None]]] = None, set()
        self._callbacks: list[Callable[[], object]] = []
        if connection:
            connection.listeners[record.id] = self

    @property
    def result(self) -> Result:
        """As things stand."""
        return Result(self.record, self.folder)

    def is_echoed(self, event: Event) -> bool:
        if not isinstance(event, Output):
            return True
        if self._filter[0] is not self.record:
            self._filter = self.record, unechoed_ranks(self.result.plan.processes)
        return (event.role, event.rank) not in self._filter[1]

    def when_done(self, callback: Callable[[], object]) -> None:
        with self.changed:
            if not self.is_done:
                self._callbacks.append(callback)
                return
        callback()

    def hear(self, news: control.News) -> None:
        if isinstance(news, control.RankReply):
            self._take_piece(news)
            return
        if isinstance(news, control.JobEvent):
            _log(news.job, news.event)
            for event in unpack(news.event):
                (self.watcher.show if self.is_echoed(event) else self.unechoed)(event)
        elif isinstance(news, control.JobRecord):
            self.record = news.record
        elif isinstance(news, control.JobPauses):
            self.pauses = news
        else:
            self.exceptions = news.exceptions
            if not self.is_sole:
                self.finish()
        with self.changed:
            self.changed.notify_all()

    def tick(self) -> None:
        self.watcher.tick()

    def disconnected(self, why: str) -> None:
        if self.record.state not in ENDED and not self.is_abandoned:
            with contextlib.suppress(LaunchError):
                self.record = Record.read(self.folder)
            if self.record.state not in ENDED:
                self.record = records.mark_as_orphaned(self.record, self.folder, why, time.time())
        self.finish()

    def finish(self) -> None:
        if isinstance(self.watcher, JobView):
            self.watcher.record = self.record
        self.watcher.close()
        self._pieces.clear()
        if self.connection:
            self.connection.listeners.pop(self.record.id, None)
        with self.changed:
            self.is_done = True
            self.changed.notify_all()
        while self._callbacks:
            self._callbacks.pop()()

    def _take_piece(self, piece: control.RankReply) -> None:
        """A large reply comes in pieces, so that nothing on the way holds it whole."""
        if piece.size:
            self._pieces[piece.rank] = _room_for(piece), 0
        whole, start = self._pieces.pop(piece.rank, (piece, 0))
        end = start + len(piece.data)
        # A value that was cut short is followed by its rank's exception, or by the next attempt's value.
        if whole.attempt != piece.attempt or (piece.reply and end != whole.size):
            whole = piece
        if whole is not piece and isinstance(whole.data, memoryview):
            whole.data[start:end] = piece.data
        if piece.reply is None:
            self._pieces[piece.rank] = whole, end
        else:
            whole.reply = piece.reply
            self.replied(whole)


def _room_for(first: control.RankReply) -> control.RankReply:
    from launchlib.rank.packing import new_memory

    whole = control.RankReply(**{**vars(first), "data": b""})
    try:
        whole.data = new_memory(first.size)
    except OSError as error:
        whole.lost = f"there is no memory here for its {first.size:,} bytes ({error.strerror})"
    return whole


def _log(job: str, event: Event) -> None:
    """Only to handlers that the user has set up: logging's last resort would repeat each warning."""
    if isinstance(event, Output) or "logging" not in sys.modules:
        return
    import logging  # Waits, if another thread is in the middle of importing it.

    if (logger := logging.getLogger("launchlib")).hasHandlers():
        extra = {"job": job, "event": event}
        if isinstance(event, Notice):
            (logger.warning if event.warning else logger.info)("job %s: %s", job, event.text, extra=extra)
        elif isinstance(event, StateChanged):
            logger.info("job %s, attempt %d: %s", job, event.attempt, event.state, extra=extra)
        else:
            logger.debug("job %s: %s", job, event, extra=extra)


def track(folder: Path) -> Tracker:
    record = Record.read(folder)
    if records.is_submitted(folder):
        return _follow_submitted(record, folder)
    connection = None if record.state in ENDED else Connection.to_running_job(folder)
    if connection:
        tracker = Tracker(record, folder, connection, False, Silence())
        tracker.when_done(connection.abandon)
        with contextlib.suppress(LaunchError):  # The controller was on its way out.
            connection.ask(control.FollowJob(job=record.id))
            return tracker
        connection.abandon()
    record = Record.read(folder)  # It may have ended just now.
    if record.state not in ENDED and record.controller_host != machine.lasting_name():
        raise LaunchError(f"job {record.id} is run from {record.controller_host}; attach to it there")
    if record.outlives_controller:
        return _take_up(record, folder, Access.from_dict(record.access), control.AdoptJob(folder=folder))
    if record.state not in ENDED:
        last_seen = max(record.created, records.last_written(folder))
        record = records.mark_as_orphaned(
            record, folder, "launchlib's controller process was killed", last_seen
        )
    return Tracker(record, folder, None, False, Silence())


def _follow_submitted(record: Record, folder: Path) -> Tracker:
    from launchlib.jobstore.receipts import Receipt

    receipt = Receipt.read(folder)
    assert receipt
    if record.state in ENDED and (receipt.is_whole or not receipt.origin):
        return Tracker(receipt.completed(record), folder, None, False, Silence())
    return _take_up(record, folder, Access.from_dict(receipt.access), control.FollowSubmitted(folder=folder))


def _take_up(record: Record, folder: Path, access: Access, question: control.Question[None]) -> Tracker:
    """Through a new controller."""
    is_adopted = isinstance(question, control.AdoptJob)
    connection = Connection.to_new_controller(access, serves_one_job=True, journal=is_adopted)
    tracker = Tracker(record, folder, connection, True, Silence())
    try:
        connection.ask(question)
    except BaseException:
        tracker.is_abandoned = True
        connection.abandon()
        raise
    return tracker
