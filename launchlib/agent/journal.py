"""What a detached job's agent has said, kept for a controller to come."""

from __future__ import annotations

import json
import os

from ..protocol.message import frame
from ..protocol.reports import Answered, HostNews, Skipped, Wrote
from ..protocol.spool import Spool
from ..protocol.wire import Decoder, to_json
from .processes import read_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Tuple

    from ..protocol.shapes import StreamName

    Stream = Tuple[str, str, "int | None", StreamName]  # Run, role, rank.

_TAIL_BYTES = 1 << 15  # As much as a failure's message may quote.
_PIECE_BYTES = 1 << 20


class Journal:
    """A channel's outbox. Output that is in the logs is forgotten, and a new controller is told a digest of
    that part: how long each stream was, how it ended, and all that was no output.

    Offsets are those of the present controller, for which the digest comes first. ``keep`` leaves the
    journal at ``path``, as a new controller would hear it, and a journal made later takes it from there.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._rest = Spool(file=os.open(path, os.O_RDWR) if os.path.exists(path) else None)
        self._shift = int(read_text(f"{path}-offset") or 0)  # From an offset in the rest to the controller's.
        self._streams: dict[Stream, tuple[int, bytes]] = {}
        self._landmarks = Spool()
        self._decoder, self._decoded = Decoder(bytes), 0
        self._told_streams, self._digest_size = b"", 0

    @property
    def end(self) -> int:
        return self._rest.end + self._shift

    @property
    def full(self) -> bool:
        return self._rest.full

    def append(self, data: bytes) -> None:
        self._rest.append(data)

    def read(self, offset: int, size: int) -> bytes:
        if offset >= self._digest_size:
            return self._rest.read(offset - self._shift, size)
        if offset < len(self._told_streams):
            return self._told_streams[offset : offset + size]
        return self._landmarks.read(offset - len(self._told_streams), min(size, self._digest_size - offset))

    def release(self, offset: int) -> None:
        """The controller has these bytes, but may die with them. Only a full disk makes that good enough."""
        if self._rest.disk_failed:
            self.forget(offset)

    def forget(self, offset: int) -> None:
        """The output before ``offset`` is in the logs."""
        while (left := min(offset, self.end) - self._shift - self._decoded) > 0:
            data = self._rest.read(self._decoded, min(left, _PIECE_BYTES))
            self._decoded += len(data)
            for head, blob in self._decoder.feed(data):
                self._digest(head, blob)
            self._rest.release(self._decoded - self._decoder.held)

    def start_over(self) -> None:
        """Count from 0, for a new controller."""
        told: list[HostNews] = []
        for (run, role, rank, stream), (size, tail) in self._streams.items():
            told.append(Skipped(run=run, role=role, rank=rank, stream=stream, size=size - len(tail)))
            told.append(Wrote(run=run, role=role, rank=rank, stream=stream, blob=tail))
        parts = (news.taken_apart() for news in told)
        self._told_streams = b"".join(frame(to_json(fields), blob) for fields, blob in parts)
        self._digest_size = len(self._told_streams) + self._landmarks.end
        self._shift = self._digest_size - self._rest.start

    def keep(self) -> bool:
        """The last call. Says whether the disk had room."""
        end, offset = self.end, 0
        self.start_over()
        try:
            with open(f"{self._path}.part", "wb") as file:
                while data := self.read(offset, _PIECE_BYTES):
                    offset += file.write(data)
                    self._rest.release(offset - self._shift)
            with open(f"{self._path}-offset", "wb") as file:  # For the present controller, should it return.
                file.write(b"%d" % (end - offset))
            os.rename(f"{self._path}.part", self._path)
        except OSError:
            return False
        return True

    def close(self) -> None:
        self._rest.close()
        self._landmarks.close()

    def _digest(self, head: bytes, blob: bytes) -> None:
        news = HostNews.from_parts(json.loads(head), blob)
        if isinstance(news, (Wrote, Skipped)):
            stream = news.run, news.role, news.rank, news.stream
            size, tail = self._streams.get(stream, (0, b""))
            size += news.size if isinstance(news, Skipped) else len(blob)
            self._streams[stream] = size, (tail + blob[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        elif not isinstance(news, Answered):
            self._landmarks.append(frame(head, blob))
