"""Shows a job's output as it comes, each line labelled with its rank."""

from __future__ import annotations

import codecs
import contextlib
import re
import sys
import time
import warnings
from typing import Protocol, TextIO

from launchlib.runtime.events import Event, Notice, Output
from launchlib.stacks import name_ranks

_HOLD_SECONDS = (
    0.25  # An unfinished line waits this long for its end, so that ranks do not cut into each other.
)
_HOLD_CHARACTERS = 1 << 16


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


def watcher_for(echo: bool, job_id: str) -> Watcher:
    return Echo() if echo else Silence()


def label(event: Output) -> str:
    return f"[{event.host if event.rank is None else name_ranks(event.role, [event.rank])}] "


class _Source:
    def __init__(self, event: Output) -> None:
        self.label, self.stream = label(event), event.stream
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.held, self.since = "", 0.0
        self.is_bar = False


class Echo:
    """Writes to whatever ``sys.stdout`` and ``sys.stderr`` are at the time."""

    def __init__(self) -> None:
        self._sources: dict[object, _Source] = {}
        self._open_lines: dict[str, _Source] = {}
        self._broken: set[str] = set()

    def show(self, event: Event) -> None:
        if isinstance(event, Notice):
            self._end_line("stderr")
            self._write("stderr", f"[launchlib] {event.text}\n")
        if not isinstance(event, Output):
            return
        key = (event.attempt, event.host, event.role, event.rank, event.stream)
        source = self._sources.get(key) or self._sources.setdefault(key, _Source(event))
        lines, newline, rest = (source.held + source.decoder.decode(event.data)).rpartition("\n")
        if newline:
            self._put(source, lines + newline)
        if newline or not source.held:
            source.since = time.monotonic()
        source.held = rest
        if len(rest) > _HOLD_CHARACTERS:
            self._release(source)

    def tick(self) -> None:
        for source in self._sources.values():
            if source.held and time.monotonic() - source.since > _HOLD_SECONDS:
                self._release(source)

    def close(self) -> None:
        """Finish every line. The echo can be used again afterwards."""
        for source in self._sources.values():
            source.held += source.decoder.decode(b"", final=True)
            if source.held:
                self._release(source)
        for stream in list(self._open_lines):
            self._end_line(stream)

    def _release(self, source: _Source) -> None:
        text, source.held = source.held, ""
        self._put(source, text)

    def _put(self, source: _Source, text: str) -> None:
        owner = self._open_lines.pop(source.stream, None)
        if text.startswith("\r") and not text.startswith("\r\n"):
            start = "" if owner is source or owner is None or owner.is_bar else "\n"  # Bars share one line.
        else:
            start = "" if owner is source else source.label if owner is None else f"\n{source.label}"
        body, end = (text[:-1], "\n") if text.endswith("\n") else (text, "")
        body = body.replace("\n", f"\n{source.label}")
        if "\r" in text:
            body = re.sub(r"\r(?!\n)", lambda _: f"\r{source.label}", body + end)[: -1 if end else None]
        source.is_bar = "\r" in text
        if not end:
            self._open_lines[source.stream] = source
        self._write(source.stream, start + body + end)

    def _end_line(self, stream: str) -> None:
        if self._open_lines.pop(stream, None):
            self._write(stream, "\n")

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


def _warn(text: str) -> None:
    # This is the connection's thread: neither a closed stderr nor a filter that raises may end it.
    with contextlib.suppress(Exception):
        warnings.warn(f"launchlib: {text}", RuntimeWarning, stacklevel=1)
