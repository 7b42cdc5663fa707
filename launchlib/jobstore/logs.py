"""A job's log files, and the journal of its events.

Output goes to one file per rank and stream. The journal is one JSON object per line; for output it
says where in those files the bytes lie. Metrics travel and are kept as one more stream, and only their
readers parse them. The job record's version covers all this.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from launchlib.jobstore.events import (
    Event,
    Metrics,
    Notice,
    Output,
    RankExited,
    RankPaused,
    RankStarted,
    StateChanged,
)
from launchlib.spec import signals

Place = tuple[int, str, int | None, str, str]  # Attempt, role, rank, host, stream.

JOURNAL = "events.jsonl"
_MOST_OPEN_FILES = 128
_READ_BYTES = 1 << 16
# An event's position is its entry's offset in the journal times this, plus its number within the entry.
_PER_ENTRY = 1 << 16
_KINDS: dict[str, type[Any]] = {
    "state": StateChanged,
    "output": Output,
    "started": RankStarted,
    "exited": RankExited,
    "paused": RankPaused,
    "notice": Notice,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_decode = json.JSONDecoder().raw_decode


def output_path(folder: Path, attempt: int, role: str, rank: int | None, host: str, stream: str) -> Path:
    """``worker-0.stdout`` is a rank's, ``worker@host.stdout`` shell text's, ``.engine`` an engine's."""
    return (
        folder
        / f"attempt-{attempt}"
        / (f"{role}@{host}.{stream}" if rank is None else f"{role}-{rank}.{stream}")
    )


class LogWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[object, int] = {}
        self._unsynced: set[Place | None] = set()
        self._known_bytes: dict[Path, int] = {}
        self._known_ranks: collections.Counter[object] = collections.Counter()

    def write(self, event: Event) -> None:
        """Raises OSError if the disk refuses."""
        entry = {"kind": _NAMES[type(event)], **attrs.asdict(event, recurse=False)}
        del entry["position"]
        if isinstance(event, Output):
            place = (event.attempt, event.role, event.rank, event.host, event.stream)
            data = entry.pop("data")
            if self._known_bytes:
                path = output_path(self._folder, *place)
                known = self._known_bytes.pop(path, 0)
                if known > len(data):
                    self._known_bytes[path] = known - len(data)
                if not (data := data[known:]):
                    return
            end = self._append(place, data)
            if event.stream == "engine":
                return
            entry.update(start=end - len(data), end=end)
        elif isinstance(event, RankStarted | RankExited | RankPaused):
            if self._known_ranks[key := (type(event), event.attempt, event.role, event.rank)]:
                self._known_ranks[key] -= isinstance(event, RankPaused)  # Which a rank may do again.
                return
            if isinstance(event, RankExited):
                entry["signal"] = event.signal and event.signal.name
        self._append(None, json.dumps(entry).encode() + b"\n")

    def rewind(self, attempt: int) -> None:
        """An attempt's hosts are about to tell all of it again: skip what is here already."""
        for event in _entries_of(self._folder, attempt):
            if event["kind"] == "output":
                place = (attempt, event["role"], event["rank"], event["host"], event["stream"])
                self._known_bytes[output_path(self._folder, *place)] = event["end"]
            else:
                self._known_ranks[_KINDS[event["kind"]], attempt, event.get("role"), event.get("rank")] += 1
        for path in (self._folder / f"attempt-{attempt}").glob("*"):
            if path.suffix == ".engine":
                self._known_bytes[path] = path.stat().st_size
            elif path.suffix in (".stdout", ".stderr", ".metrics"):
                # The last controller may have died between a piece of output and its entry.
                os.truncate(path, self._known_bytes.get(path, 0))

    def pass_over(self, place: Place, size: int) -> bool:
        """A host will not tell the first bytes of this stream again. Says whether they are here."""
        path = output_path(self._folder, *place)
        known = self._known_bytes.pop(path, 0)
        if known > size:
            self._known_bytes[path] = known - size
        return known >= size

    def sync(self) -> None:
        """By name, since the files of a large job are not all kept open."""
        while self._unsynced:
            with contextlib.suppress(OSError), open(self._path(self._unsynced.pop()), "rb", 0) as file:
                os.fsync(file)

    def skip_nothing(self, places: Iterable[tuple[int, str, int | None, str]]) -> None:
        """Undo ``rewind`` for the ranks of a host that cannot tell their output again."""
        for place, stream in itertools.product(places, ("stdout", "stderr", "engine", "metrics")):
            self._known_bytes.pop(output_path(self._folder, *place, stream), None)

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def _path(self, place: Place | None) -> Path:
        return output_path(self._folder, *place) if place else self._folder / JOURNAL

    def _append(self, place: Place | None, data: bytes) -> int:
        self._unsynced.add(place)
        if place not in self._files:
            if len(self._files) >= _MOST_OPEN_FILES:
                os.close(self._files.pop(next(iter(self._files))))
            path = self._path(place)
            path.parent.mkdir(0o700, exist_ok=True)
            self._files[place] = _private(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        descriptor, rest = self._files[place], memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        return os.lseek(descriptor, 0, os.SEEK_CUR)


class JournalReader:
    """Each call of ``read`` gives the events written since the last: those of one ``kind``, or all."""

    def __init__(self, folder: Path, after: int = 0, kind: type[Event] | None = None) -> None:
        self._folder, self._after, self._kind = folder, after, kind
        self._offset = after // _PER_ENTRY
        self.last_state: str | None = None

    @property
    def end(self) -> int:
        """A position after those of all that was read."""
        return self._offset * _PER_ENTRY + 1

    def read(self) -> Iterator[Event]:
        for start, self._offset, entry in _entries(self._folder, self._offset):  # noqa: B020
            for event in self._events_of(entry, start * _PER_ENTRY + 1):
                if isinstance(event, StateChanged):
                    self.last_state = event.state
                if event.position > self._after:
                    yield event

    def _events_of(self, entry: dict[str, Any], position: int) -> Sequence[Event]:
        kind, time = _KINDS[entry.pop("kind")], entry.pop("time", None)
        if self._kind not in (None, Metrics if entry.get("stream") == "metrics" else kind):
            return ()
        if kind is Output:
            start, end = entry.pop("start"), entry.pop("end")
            try:
                with open(output_path(self._folder, **entry), "rb") as file:
                    entry["data"] = os.pread(file.fileno(), end - start, start)
            except FileNotFoundError:
                return ()  # The user has deleted that log.
        elif kind is RankExited:
            entry["signal"] = signals.named(entry["signal"])
        return unpack(kind(**entry, time=time, position=position))


def unpack(event: Event) -> Sequence[Event]:
    """As users see it: a piece of the metrics stream is an event for each whole line."""
    if not isinstance(event, Output) or event.stream != "metrics" or event.rank is None:
        return (event,)
    found, place = [], (event.attempt, event.host, event.role, event.rank)
    for position, line in enumerate(event.text.split("\n")[:-1], event.position):
        try:
            (time, values), _ = _decode(line)
        except (ValueError, TypeError):
            continue  # Torn, as by a full disk.
        if type(values) is dict:
            found.append(Metrics(*place, values, time=time, position=position))
    return found


def ranks_that_succeeded(folder: Path, attempt: int) -> list[tuple[str, int]]:
    exits = (entry for entry in _entries_of(folder, attempt) if entry["kind"] == "exited")
    return [(entry["role"], entry["rank"]) for entry in exits if entry["exit_code"] == 0]


def _entries_of(folder: Path, attempt: int) -> Iterator[dict[str, Any]]:
    return (entry for _, _, entry in _entries(folder, 0) if entry.get("attempt") == attempt)


def _entries(folder: Path, offset: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each with its start and its end. The file is never left open, since a reader may stop anywhere."""
    while (folder / JOURNAL).exists():
        with open(folder / JOURNAL, "rb") as journal:
            journal.seek(offset)
            lines = journal.readlines(_READ_BYTES)
        for line in lines:
            if not line.endswith(b"\n"):
                return  # Still being written.
            offset += len(line)
            try:  # A full disk or a crash can leave half an entry, also in front of a whole one.
                entry = json.loads(line[max(0, line.rfind(b'{"kind": ')) :])
            except ValueError:
                continue
            yield offset - len(line), offset, entry
        if sum(map(len, lines)) < _READ_BYTES:
            return


def _private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)
