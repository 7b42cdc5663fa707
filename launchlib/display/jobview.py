"""Shows a job in a notebook cell: its metrics, a table of ranks and the end of their output."""

from __future__ import annotations

import time
import weakref
from collections import deque

import attrs

from launchlib import failure
from launchlib.display import jupyter, markup
from launchlib.display.curves import Curves, spell
from launchlib.display.rankrows import RankView, into_rows
from launchlib.display.transcript import Line, Transcript, clip, tail
from launchlib.jobstore.events import (
    ENDED,
    Event,
    Metrics,
    Notice,
    Output,
    RankExited,
    RankPaused,
    RankStarted,
    State,
)
from launchlib.jobstore.records import Record
from launchlib.spec.ranges import counted, fold_names
from launchlib.stacks import name_ranks

_TAIL_LINES, _TAIL_CHARACTERS = 10, 2000
_LAST_LINES = 20  # At the end; those before are folded away.
_MOST_BARS, _MOST_NOTICES, _CAUSE_LINES = 3, 4, 8
_SILENT_SECONDS = 5.0
_LATEST_WIDTH = 110
_HEAD = ("rank", "host", "state", "latest output")
_TONES = {"succeeded": "good", "failed": "bad", "stopped": "plain", "inconclusive": "plain"}
_by_starter: weakref.WeakValueDictionary[str, JobView] = weakref.WeakValueDictionary()


def speaker(event: Output) -> str:
    return event.host if event.rank is None else name_ranks(event.role, [event.rank])


def is_in_this_cell(job_id: str) -> bool:
    view = _by_starter.get(job_id)
    return view is not None and view.cell.run == jupyter.this_cell().run


class OutputView:
    """Output and metrics alone, for a session's call. It takes no room in the cell until there is some."""

    def __init__(self) -> None:
        self._transcript, self._curves = Transcript(), Curves()
        self._notices: deque[str] = deque(maxlen=_MOST_NOTICES)  # Apart, so that no flood hides them.
        self._display = jupyter.Display(self._render)

    def show(self, event: Event) -> None:
        with self._display.lock:
            self._take(event)
        self._display.open()

    def tick(self) -> None:
        pass

    def close(self) -> None:
        with self._display.lock:
            self._transcript.finish()
        self._display.close()

    def _take(self, event: Event) -> None:
        if isinstance(event, Output):
            self._transcript.write(speaker(event), event.stream, event.data)
        elif isinstance(event, Metrics):
            self._curves.take(event)
        elif isinstance(event, Notice):
            self._notices.append(clip(event.text, _TAIL_CHARACTERS))

    def _render(self, is_last: bool) -> jupyter.Bundle:
        lines = self._lines(is_last, self._transcript.unfinished())
        html = self._notes() + self._curves.html() + _output(lines)
        return {"text/html": html, "text/plain": self._plain(lines)} if html else {}

    def _lines(self, is_last: bool, unfinished: list[Line]) -> list[Line]:
        lines = self._transcript.finished() + unfinished
        if not is_last:
            return tail(lines, _TAIL_LINES, _TAIL_CHARACTERS)
        kept = tail(lines)
        hidden = self._transcript.forgotten + len(lines) - len(kept)
        return [("", f"({hidden:,} earlier lines are in the job's logs)"), *kept] if hidden else kept

    def _notes(self) -> str:
        return "".join(map(markup.note, self._notices))

    def _plain(self, lines: list[Line]) -> str:
        parts = [*map(markup.readable, self._notices), self._curves.plain(), markup.plain(lines)]
        return "\n".join(filter(None, parts))


class JobView(OutputView):
    """Made in the cell's thread; it goes on updating that cell while later ones run.

    Whoever feeds it renews ``record`` before closing it, for the job's times and the cause of its end.
    """

    def __init__(self, record: Record, has_started_it: bool = True) -> None:
        super().__init__()
        self.record = record
        self.cell, self.is_open = jupyter.this_cell(), True
        self._state: State = "starting"
        self._attempt = 0
        self._ranks: dict[tuple[str, int], RankView] = {}
        self._heard: dict[tuple[str, int | None], tuple[float, Event]] = {}
        self._content: object = None
        self._changed_at = time.time()
        self._replays_until = 0.0 if has_started_it else self._changed_at
        views = _by_starter.items() if has_started_it else ()
        self._left_behind = [name for name, view in views if self.cell.repeats(view.cell)]
        if has_started_it:
            _by_starter[record.id] = self
        self._display.open()

    def close(self) -> None:
        self.is_open = False
        super().close()

    def _take(self, event: Event) -> None:
        if isinstance(event, Output | Metrics):
            self._heard[event.role, event.rank] = self._heard_at(event), event
        if isinstance(event, Output | Notice | Metrics):
            super()._take(event)
            return
        if isinstance(event, RankPaused) or event.attempt < self._attempt:
            return
        if event.attempt > self._attempt:
            self._attempt, self._ranks, self._heard = event.attempt, {}, {}
            self._transcript.finish()
        if isinstance(event, RankStarted | RankExited):
            self._ranks[event.role, event.rank] = RankView(
                event.role, event.rank, event.host, _state_of(event)
            )
            self._heard.setdefault((event.role, event.rank), (self._heard_at(event), event))
        else:
            self._state = event.state

    def _heard_at(self, event: Event) -> float:
        """By our clock, since hosts' clocks differ; but a new view of a job gets all its past at once."""
        return event.time if event.time and event.time < self._replays_until else time.time()

    def _render(self, is_last: bool) -> jupyter.Bundle:
        if is_last and self.record.state in ENDED:
            self._state = self.record.state  # No event tells of a controller that was killed.
        if is_last and self._state == "starting":
            return super()._render(is_last)  # The launch raised, and its error says the rest.
        table, in_table = self._table()
        # A rank's progress bar has its place in the table; a bar nested in it has none.
        bars = [line for line in self._transcript.unfinished() if line not in in_table]
        lines, words = self._lines(is_last, bars[:_MOST_BARS]), self._reminders()
        if not is_last:
            parts = [table, _output(lines)]
        elif self._state in ("failed", "inconclusive"):  # Every rank's traceback would bury the cause.
            words += [_cause(self.record)] if self.record.failures else []
            whole = markup.details("Details", self.record.message)
            parts = [table, whole, markup.fold("Output", markup.output(lines)) if lines else ""]
        else:
            parts = [_output(lines)]
        parts = [*map(markup.pre, words), self._notes(), self._curves.html(), *parts]
        # No clock runs in the view, since each redraw drops a selection in it.
        if self._content != (content := (self._state, self._attempt, is_last, parts)):
            self._content, self._changed_at = content, time.time()
        title, tone = self._title(is_last), _TONES.get(self._state, "plain" if is_last else "busy")
        aside = ", ".join(filter(None, [self.record.name, f"job {self.record.id}"]))
        return {
            "text/html": markup.panel(title, *parts, tone=tone, aside=aside),
            "text/plain": "\n".join([title, *map(markup.readable, words), self._plain(lines)]).rstrip(),
        }

    def _reminders(self) -> list[str]:
        return [
            f"A job from an earlier run of this cell still runs. To stop it: Job.attach({name!r}).stop()"
            for name in self._left_behind
            if (view := _by_starter.get(name)) and view.is_open
        ]

    def _title(self, is_last: bool) -> str:
        record, moment = self.record, time.strftime("%b %d, %H:%M:%S", time.localtime(self._changed_at))
        if is_last and self._state not in ENDED:
            title = f"Not followed here since {moment}"
        elif is_last and record.ended:
            title = f"{self._state.capitalize()} after {_duration(record.ended - record.created)}"
        else:
            title = f"{self._state.capitalize()} as of {moment}"
        if count := len(self._ranks):
            hosts = fold_names(list(dict.fromkeys(rank.host for _, rank in sorted(self._ranks.items()))))
            title += f": {counted(count, 'rank')} on {clip(hosts, 60)}"
        return title + (f", attempt {self._attempt}" if self._attempt else "")

    def _ranks_now(self) -> list[RankView]:
        latest, ranks = self._transcript.latest(), []
        newest = {
            role: moment for moment, role in sorted((at, key[0]) for key, (at, _) in self._heard.items())
        }
        for key, rank in sorted(self._ranks.items()):
            moment, event = self._heard[key]
            said = latest.get(name_ranks(rank.role, [rank.number]), "")
            said = said or (spell(event.values) if isinstance(event, Metrics) else "")
            is_silent = rank.state == "running" and newest[rank.role] - moment > _SILENT_SECONDS
            ranks.append(attrs.evolve(rank, said=said, is_silent=is_silent))
        return ranks

    def _table(self) -> tuple[str, set[Line]]:
        """With the lines of output that it quotes."""
        ranks = self._ranks_now()
        silent_are_few = 2 * sum(rank.is_silent for rank in ranks) < len(ranks)
        rows, odd, quoted = [], set(), set[Line]()
        for index, group in enumerate(into_rows(ranks)):
            first, names = group[0], name_ranks(group[0].role, (rank.number for rank in group))
            label = name_ranks(first.role, [first.number])
            quoted.update((name_ranks(rank.role, [rank.number]), rank.said) for rank in group)
            if first.is_silent and silent_are_few:
                odd.add(index)
            said = first.said if all(rank.said == first.said for rank in group) else f"{label}: {first.said}"
            rows.append(
                [
                    clip(names.removeprefix("ranks ").removeprefix("rank "), 40),
                    clip(fold_names(list(dict.fromkeys(rank.host for rank in group))), 40),
                    f"{first.state}, silent" if index in odd else first.state,
                    clip(markup.readable(said), _LATEST_WIDTH),
                ]
            )
        return markup.table(_HEAD, rows, _HEAD[-1], odd) if rows else "", quoted


def _cause(record: Record) -> str:
    """The first line of the job's error, and the rest of an exception's message."""
    headline, traceback = record.message.partition("\n")[0], record.failures[0]["traceback"]
    is_exception = traceback and not failure.is_crash(traceback)
    rest = failure.exception_text(traceback).splitlines()[1:_CAUSE_LINES] if is_exception else []
    return clip("\n".join([headline, *(line for line in rest if line not in headline)]), _TAIL_CHARACTERS)


def _output(lines: list[Line]) -> str:
    if len(lines) <= _LAST_LINES + _TAIL_LINES:
        return markup.output(lines) if lines else ""
    earlier = markup.fold("Earlier output", markup.output(lines[:-_LAST_LINES]))
    return earlier + markup.output(lines[-_LAST_LINES:])


def _state_of(event: RankStarted | RankExited) -> str:
    if isinstance(event, RankStarted):
        return "running"
    if event.signal:
        return f"killed by {event.signal.name}"
    return f"exit code {event.exit_code}" if event.exit_code else "done"


def _duration(seconds: float) -> str:
    hours, minutes = divmod(int(seconds // 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min" if minutes else f"{seconds:.1f} s"
