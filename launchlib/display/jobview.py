"""Shows a job in the notebook cell that started it: a table of ranks and the end of their output."""

from __future__ import annotations

import time
from collections import deque

import attrs

from launchlib.display import jupyter, markup
from launchlib.display.transcript import Line, Transcript, clip, tail
from launchlib.jobstore.events import ENDED, Event, Metrics, Notice, Output, RankExited, RankStarted, State
from launchlib.spec.ranges import counted, fold_names
from launchlib.stacks import name_ranks

_TAIL_LINES, _TAIL_CHARACTERS = 10, 2000
_LAST_LINES = 20  # At the end; those before are folded away.
_MOST_ROWS, _MOST_BARS, _MOST_NOTICES = 8, 3, 4
_LATEST_WIDTH = 110
_HEAD = ("rank", "host", "state", "latest output")
_TONES = {"succeeded": "good", "failed": "bad", "stopped": "plain"}


def speaker(event: Output) -> str:
    return event.host if event.rank is None else name_ranks(event.role, [event.rank])


@attrs.frozen
class _Rank:
    role: str
    number: int
    host: str
    state: str


class OutputView:
    """Output alone, for a session's call. It takes no room in the cell until there is some."""

    def __init__(self) -> None:
        self._transcript = Transcript()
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
        elif isinstance(event, Notice):
            self._notices.append(clip(event.text, _TAIL_CHARACTERS))

    def _render(self, is_last: bool) -> jupyter.Bundle:
        lines = self._lines(is_last, self._transcript.unfinished())
        if not lines and not self._notices:
            return {}
        return {"text/html": self._notes() + _output(lines), "text/plain": self._plain(lines)}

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
        return "\n".join([*map(markup.readable, self._notices), markup.plain(lines)]).strip("\n")


class JobView(OutputView):
    """Made in the cell's thread; it goes on updating that cell while later ones run."""

    def __init__(self, job_id: str) -> None:
        super().__init__()
        self._job_id, self._began = job_id, time.monotonic()
        self._state: State = "starting"
        self._attempt = 0
        self._ranks: dict[tuple[str, int], _Rank] = {}
        self._display.open()

    def _take(self, event: Event) -> None:
        if isinstance(event, Output | Notice | Metrics):
            super()._take(event)
            return
        if event.attempt < self._attempt:
            return
        if event.attempt > self._attempt:
            self._attempt, self._ranks = event.attempt, {}
            self._transcript.finish()
        if isinstance(event, RankStarted | RankExited):
            self._ranks[event.role, event.rank] = _Rank(event.role, event.rank, event.host, _state_of(event))
        else:
            self._state = event.state

    def _render(self, is_last: bool) -> jupyter.Bundle:
        if is_last and self._state == "starting":
            return super()._render(is_last)  # The launch raised, and its error says the rest.
        rows, in_table = self._rows()
        # A rank's progress bar has its place in the table; a bar nested in it has none.
        bars = [line for line in self._transcript.unfinished() if line not in in_table]
        title, lines = self._title(is_last), self._lines(is_last, bars[:_MOST_BARS])
        table = markup.table(_HEAD, rows, verbatim=_HEAD[-1]) if rows else ""
        if not is_last:
            parts = [table, _output(lines)]
        elif self._state == "failed":  # The cause is in JobFailed, and every rank's traceback would bury it.
            parts = [table, markup.fold("Output", markup.output(lines)) if lines else ""]
        else:
            parts = [_output(lines)]
        tone = _TONES.get(self._state, "plain" if is_last else "busy")
        return {
            "text/html": markup.panel(title, self._notes(), *parts, tone=tone, aside=f"job {self._job_id}"),
            "text/plain": f"{title}\n{self._plain(lines)}".rstrip(),
        }

    def _title(self, is_last: bool) -> str:
        seconds = time.monotonic() - self._began
        if is_last and self._state not in ENDED:
            title = "No longer followed here"
        elif is_last:
            title = f"{self._state.capitalize()} after {_duration(seconds, 1)}"
        else:
            title = f"{self._state.capitalize()}, {_duration(seconds, 0)}"
        if count := len(self._ranks):
            hosts = fold_names(list(dict.fromkeys(rank.host for rank in self._in_order())))
            title += f": {counted(count, 'rank')} on {clip(hosts, 60)}"
        return title + (f", attempt {self._attempt}" if self._attempt else "")

    def _in_order(self) -> list[_Rank]:
        return [rank for _, rank in sorted(self._ranks.items())]

    def _rows(self) -> tuple[list[list[str]], set[Line]]:
        """A row for each rank; if those are too many, for each host and state; else for each state.

        With them, the lines of output that they quote.
        """
        ranks = self._in_order()
        groups: dict[object, list[_Rank]] = {}
        for detail in (4, 3, 2):
            groups = {}
            for rank in ranks:
                groups.setdefault((rank.role, rank.state, rank.host, rank.number)[:detail], []).append(rank)
            if len(groups) <= _MOST_ROWS:
                break
        latest = self._transcript.latest()
        rows, quoted = [], set()
        for group in groups.values():
            labels = (name_ranks(rank.role, [rank.number]) for rank in group)
            label = next(filter(latest.__contains__, labels), "")
            quoted.add((label, said := latest.get(label, "")))
            names = name_ranks(group[0].role, (rank.number for rank in group))
            rows.append(
                [
                    clip(names.removeprefix("ranks ").removeprefix("rank "), 40),
                    clip(fold_names(list(dict.fromkeys(rank.host for rank in group))), 40),
                    group[0].state,
                    clip(markup.readable(said), _LATEST_WIDTH),
                ]
            )
        return rows, quoted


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


def _duration(seconds: float, decimals: int) -> str:
    """Coarse after the first minute, since each change redraws the view and drops a selection in it."""
    hours, minutes = divmod(int(seconds // 60), 60)
    return (
        f"{hours} h {minutes} min" if hours else f"{minutes} min" if minutes else f"{seconds:.{decimals}f} s"
    )
