"""Stands between a rank's pdb and the user's debugger, either of which may come first."""

from __future__ import annotations

import contextlib
import os
import time

from ..protocol.rank import LookFromTheSide, Prompts, ToRank, TypeLine
from . import processes
from .lean import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    from .loop import Peer

    class Visited(Protocol):
        """The rank."""

        code: int | None

        def find_hook(self) -> tuple[int, str]: ...
        def tell_watcher(self, message: ToRank) -> None: ...
        def paused(self, where: str | None) -> None: ...


_PATIENCE_SECONDS = 2.0  # With a main thread that is in C code, before another thread opens pdb.


class Visit:
    def __init__(self, rank: Visited) -> None:
        self.is_attended = False
        self._rank = rank
        self._pdb: Peer | None = None
        self._text = ""
        self._prompt: str | None = None
        self._where: str | None = None
        self._last_words: str | None = None  # Of a pdb that has ended, for the debugger that attended it.
        self._mark: str | None = None
        self._knocked_at = float("inf")

    def begin(self, pdb: Peer, message: Prompts) -> None:
        self._end()
        self._pdb, pdb.on_message, pdb.on_close = pdb, self._hear, self._end
        self._take_mark_away()
        self._hear(message)

    def carry_out(self, action: str, line: str) -> None:
        if action in ("take", "break in"):
            self.is_attended, self._last_words = True, None if self._pdb or action == "break in" else ""
        elif action == "leave":
            if (
                self.is_attended and self._last_words is None
            ):  # Or the rank may wait at its next breakpoint by now.
                self.leave()
            self.is_attended, self._last_words = False, None
        elif action == "type" and self._pdb and self._last_words is None:
            self._prompt = None
            self._pdb.send(TypeLine(line=line))
        if self.is_attended and not self._pdb and self._last_words is None:
            self._knock()

    def has_news(self) -> bool:
        return self._prompt is not None or self._is_over

    def take_news(self) -> tuple[str, str | None, bool]:
        if self._is_over:
            self.is_attended = False
            return self._last_words or "", None, True
        text, self._text = self._text, ""
        return text, self._prompt, False

    def leave(self) -> None:
        self._take_mark_away()
        if self._pdb and not self._where and (pid := self._rank.find_hook()[0]):
            self._pdb.close()
            processes.send([pid], signal.SIGWINCH)  # Or it would go on tracing.
        self._end()
        self.is_attended = False

    def close(self) -> None:
        self.is_attended = False
        if self._pdb:
            self._pdb.close()

    @property
    def _is_over(self) -> bool:
        return self._last_words is not None or self._rank.code is not None or not self.is_attended

    def _knock(self) -> None:
        if self._mark is None:
            pid, path = self._rank.find_hook()
            if pid:
                self._mark, self._knocked_at = path, time.monotonic()
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
                processes.send([pid], signal.SIGWINCH)
        elif time.monotonic() - self._knocked_at > _PATIENCE_SECONDS:
            self._knocked_at = time.monotonic()
            self._rank.tell_watcher(LookFromTheSide())

    def _take_mark_away(self) -> None:
        mark, self._mark = self._mark, None
        if mark:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(mark)

    def _hear(self, message: Prompts) -> None:
        self._text, self._prompt = self._text + message.text, message.prompt
        if message.where != self._where:
            self._where = message.where
            self._rank.paused(message.where)

    def _end(self) -> None:
        pdb, self._pdb = self._pdb, None
        if pdb:
            pdb.close()
            self._hear(Prompts(text="", prompt=None, where=None))
            if self.is_attended and self._last_words is None:
                self._last_words = self._text
            self._text = ""
