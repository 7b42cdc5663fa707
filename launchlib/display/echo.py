"""Shows a job's output as it comes, each line labelled with its rank."""

from __future__ import annotations

import codecs
import contextlib
import os
import sys
import time
import warnings
from typing import Protocol, TextIO

from launchlib.display import jupyter
from launchlib.display.curves import Latest, spell
from launchlib.display.jobview import JobView, OutputView, speaker
from launchlib.jobstore.events import Event, Metrics, Notice, Output
from launchlib.jobstore.records import Record

# An unfinished line waits this long for its end, so that ranks do not cut into each other.
_HOLD_SECONDS = 0.25
_HOLD_CHARACTERS = 1 << 16
_SLICE_BYTES = 1 << 16  # Copies of larger ones would each get fresh pages from the kernel.
_TERMINAL_SECONDS, _FILE_SECONDS = 2.0, 30.0  # Between two lines of metrics.


class Watcher(Protocol):
    """Follows one job's events, in the connection's thread."""

    def show(self, event: Event) -> None: ...
    def tick(self) -> None: ...
    def close(self) -> None: ...


class Silence:
    """For ``echo=False``."""

    def show(self, event: Event) -> None:
        if isinstance(event, Notice) and event.warning:
            _warn(event.text)

    def tick(self) -> None:
        pass

    def close(self) -> None:
        pass


def watcher_for(echo: bool, record: Record) -> Watcher:
    """Call it in the thread that starts the job, which tells a notebook's cell."""
    return Silence() if not echo else JobView(record) if jupyter.is_live() else Echo()


def watcher_for_call(echo: bool) -> Watcher:
    """For one call of a session, whose events are shown by the calling thread."""
    return Silence() if not echo else OutputView() if jupyter.is_live() else Echo()


class _Source:
    def __init__(self, event: Output) -> None:
        self.label = f"[{speaker(event)}] "
        self.stream = "stdout" if event.stream == "stdout" else "stderr"
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.held, self.since = "", 0.0
        self.is_mid_line = self.is_bar = False


class Echo:
    """Writes to whatever ``sys.stdout`` and ``sys.stderr`` are at the time.

    It works on whole pieces: a loop over lines would make it the slowest part of a job that floods.
    """

    def __init__(self) -> None:
        self._sources: dict[object, _Source] = {}
        self._open_lines: dict[object, _Source] = {}
        self._broken: set[str] = set()
        self._latest, self._shown_metrics, self._metrics_due = Latest(), "", 0.0

    def show(self, event: Event) -> None:
        if isinstance(event, Notice):
            self._say(f"[launchlib] {event.text}")
        elif isinstance(event, Metrics):
            self._latest.take(event)
        if not isinstance(event, Output):
            return
        key = (event.attempt, event.host, event.role, event.rank, event.stream)
        source = self._sources.get(key) or self._sources.setdefault(key, _Source(event))
        for start in range(0, len(event.data), _SLICE_BYTES):
            self._take(source, event.data[start : start + _SLICE_BYTES])

    def _take(self, source: _Source, data: bytes) -> None:
        text = source.held + source.decoder.decode(data)
        if end := text.rfind("\n") + 1:
            self._put(source, text[:end])
        if end or not source.held:
            source.since = time.monotonic()
        source.held = text[end:]
        if len(source.held) > _HOLD_CHARACTERS:
            self._release(source)

    def tick(self) -> None:
        for source in self._sources.values():
            if source.held and time.monotonic() - source.since > _HOLD_SECONDS:
                self._release(source)
        if self._latest.values and time.monotonic() >= self._metrics_due:
            self._say_metrics()

    def close(self) -> None:
        """Finish every line. The echo can be used again afterwards."""
        for source in self._sources.values():
            source.held += source.decoder.decode(b"", final=True)
            if source.held:
                self._release(source)
        for place in list(self._open_lines):
            self._end_line(place)
        self._say_metrics()

    def _say(self, line: str) -> None:
        self._end_line(_place("stderr"))
        self._write("stderr", f"{line}\n")

    def _say_metrics(self) -> None:
        if (text := spell(self._latest.values)) != self._shown_metrics:
            self._shown_metrics = text
            self._metrics_due = time.monotonic() + (_TERMINAL_SECONDS if os.isatty(2) else _FILE_SECONDS)
            self._say(f"[metrics] {text}")

    def _release(self, source: _Source) -> None:
        text, source.held = source.held, ""
        self._put(source, text)

    def _put(self, source: _Source, text: str) -> None:
        place = _place(source.stream)
        is_continued = self._open_lines.get(place) is source
        if source.is_mid_line and not is_continued and text.startswith(("\n", "\r\n")):
            text = text.partition("\n")[2]  # Whoever cut in has ended that line already.
            source.is_mid_line = False
            if not text:
                return
        owner = self._open_lines.pop(place, None)
        if text.startswith("\r") and not text.startswith("\r\n"):
            start = "" if is_continued or owner is None or owner.is_bar else "\n"  # Bars share one line.
        else:
            start = "" if is_continued else source.label if owner is None else f"\n{source.label}"
        source.is_mid_line = not text.endswith("\n")
        if source.is_mid_line:
            _, newline, last = text.rpartition("\n")
            # A return at the very end may be half of a CRLF.
            source.is_bar = "\r" in last[:-1] or (source.is_bar and is_continued and not newline)
            self._open_lines[place] = source
        if "\r" in text:
            text = text.replace("\r", f"\r{source.label}").replace(f"\r{source.label}\n", "\r\n")
        body, end = (text, "") if source.is_mid_line else (text[:-1], "\n")
        # As bytes, where Python finds the line ends several times faster.
        labelled = body.encode().replace(b"\n", f"\n{source.label}".encode(errors="replace")).decode()
        self._write(source.stream, start + labelled + end)

    def _end_line(self, place: object) -> None:
        if owner := self._open_lines.pop(place, None):
            self._write(owner.stream, "\n")

    def _write(self, stream: str, text: str) -> None:
        file: TextIO | None = getattr(sys, stream)
        if file is None or stream in self._broken:
            return
        try:
            try:
                file.write(text)
            except UnicodeEncodeError as error:
                file.write(text.encode(error.encoding, "replace").decode(error.encoding))
            file.flush()
        except (OSError, ValueError) as error:
            self._broken.add(stream)
            _warn(f"cannot write to {stream} ({error}). The job goes on, and its output is in the logs")


def _place(stream: str) -> object:
    """On a terminal, or after ``2>&1``, both streams write on the same line."""
    try:
        status = os.fstat(getattr(sys, stream).fileno())
        return status.st_dev, status.st_ino
    except (AttributeError, OSError, ValueError):
        return stream


def _warn(text: str) -> None:
    # This is the connection's thread: neither a closed stderr nor a filter that raises may end it.
    with contextlib.suppress(Exception):
        warnings.warn(f"launchlib: {text}", RuntimeWarning, stacklevel=1)
