"""Shows how a job stands in Slurm's queue: a line for each change, or one line of a notebook's cell."""

from __future__ import annotations

import time

from launchlib.display import jupyter, markup
from launchlib.display.echo import Echo, Silence
from launchlib.jobstore.events import Notice
from launchlib.spec.ranges import fold_names
from launchlib.spec.slurm import Standing

_SAME_ESTIMATE_SECONDS = 60


class QueueView:
    def __init__(self, is_wanted: bool) -> None:
        self._display = jupyter.Display(self._render) if is_wanted and jupyter.is_live() else None
        self._echo = Echo() if is_wanted and not self._display else None
        self._warnings = self._echo or Silence()
        self._shown: Standing | None = None

    def show(self, standing: Standing) -> None:
        if standing.remarks:
            self._warnings.show(Notice(markup.inert(standing.remarks), warning=True))
        if self._shown and not _is_news(standing, self._shown):
            return
        self._shown = standing
        if self._display:
            self._display.open()
        if self._echo:
            self._echo.show(Notice(in_words(standing, time.time())))

    def __enter__(self) -> QueueView:
        return self

    def __exit__(self, *_: object) -> None:
        if self._display:
            self._display.close()

    def _render(self, is_last: bool) -> jupyter.Bundle:
        if self._shown is None or (is_last and not self._shown.nodes):
            return {}
        return {"text/plain": in_words(self._shown, time.time())}


def _is_news(standing: Standing, shown: Standing) -> bool:
    has_moved = abs((standing.start or 0) - (shown.start or 0)) >= _SAME_ESTIMATE_SECONDS
    return has_moved or (standing.reason, standing.nodes) != (shown.reason, shown.nodes)


def in_words(standing: Standing, now: float) -> str:
    if standing.nodes:
        return f"Slurm job {standing.job} runs on {fold_names(standing.nodes)}"
    text = f"Slurm job {standing.job} is " + (f"pending ({standing.reason})" if standing.reason else "queued")
    if standing.start and standing.start > now:
        hours, minutes = divmod(max(1, round((standing.start - now) / 60)), 60)
        clock = time.strftime("%a %H:%M" if hours >= 12 else "%H:%M", time.localtime(standing.start))
        text += f", expected to start at {clock}, in {f'{hours} h ' if hours else ''}{minutes} min"
    return markup.inert(text)
