"""The last lines of some output, as a terminal would show them, in bounded memory."""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import Sequence

Line = tuple[str, str]  # A label and a text.

MOST_LINES = 300
MOST_CHARACTERS = 30_000
_WIDEST = 10_000
_DEEPEST = 8
_CURSOR_UP = "\x1b[A"  # How tqdm gets back to an outer bar.


class _Writer:
    """One stream's line under the cursor, and its open lines above and below that, nearest last."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.line = ""
        self.above: list[str] = []
        self.below: deque[str] = deque(maxlen=_DEEPEST)

    def decode(self, data: bytes, final: bool = False) -> str:
        """Half a character, or half a cursor movement, waits for its other half."""
        text = self._held + self._decoder.decode(data, final)
        self._held = next((half for half in (_CURSOR_UP[:1], _CURSOR_UP[:2]) if text.endswith(half)), "")
        return text.removesuffix(self._held)

    def unfinished(self) -> list[Line]:
        texts = map(_visible, [*self.above, self.line, *reversed(self.below)])
        return [(self.label, text) for text in texts if text.strip()]


class Transcript:
    """Takes pieces cut anywhere. A line that is redrawn, as a progress bar is, stays one line."""

    def __init__(self) -> None:
        self._writers: dict[tuple[str, str], _Writer] = {}
        self._finished: deque[tuple[_Writer, str]] = deque(maxlen=MOST_LINES)
        self._latest: dict[str, str] = {}
        self._count = 0

    def write(self, label: str, stream: str, data: bytes) -> None:
        writer = self._writers.get((label, stream)) or self._writers.setdefault(
            (label, stream), _Writer(label)
        )
        first, *others = (writer.line + writer.decode(data)).split(_CURSOR_UP)
        self._draw(writer, first)
        for text in others:
            self._move_up(writer)
            self._draw(writer, writer.line + text)

    def finish(self) -> None:
        """End every line that is still open."""
        for writer in self._writers.values():
            writer.line += writer.decode(b"", final=True)
            for _, text in writer.unfinished():
                self._add(writer, text)
        self._writers.clear()

    def finished(self) -> list[Line]:
        return [(writer.label, text) for writer, text in self._finished]

    def unfinished(self) -> list[Line]:
        return [line for writer in self._writers.values() for line in writer.unfinished()]

    def latest(self) -> dict[str, str]:
        """By label: its first open line, else the last that it finished."""
        return {**self._latest, **dict(reversed(self.unfinished()))}

    @property
    def forgotten(self) -> int:
        """How many lines came before the first of ``finished()``."""
        return self._count - len(self._finished)

    def _draw(self, writer: _Writer, text: str) -> None:
        """``text`` replaces the line under the cursor."""
        while writer.below and "\n" in text:
            line, _, text = text.partition("\n")
            writer.above.append(_visible(line))
            text = writer.below.pop() + text
        *lines, rest = text.rsplit("\n", MOST_LINES + 1)
        while lines and writer.above:  # The cursor has left the nested bars behind.
            self._add(writer, writer.above.pop(0))
        if len(lines) > MOST_LINES:  # A flood is only counted.
            self._count += lines.pop(0).count("\n") + 1
        for line in lines:
            self._add(writer, line)
        writer.line = _visible(rest) + ("\r" if rest.endswith("\r") else "")

    def _add(self, writer: _Writer, line: str) -> None:
        text = _visible(line)
        self._finished.append((writer, text))
        self._count += 1
        if text.strip():
            self._latest[writer.label] = text

    def _move_up(self, writer: _Writer) -> None:
        if writer.above:
            writer.below.append(writer.line)
            writer.line = writer.above.pop()
            return
        for index in reversed(range(len(self._finished))):
            if self._finished[index][0] is writer:
                writer.below.append(writer.line)
                writer.line = self._finished[index][1]
                del self._finished[index]
                self._count -= 1
                return


def tail(lines: Sequence[Line], most: int = MOST_LINES, characters: int = MOST_CHARACTERS) -> list[Line]:
    """The last lines that fit. The very last always does, cut if need be."""
    kept: list[Line] = []
    for label, text in reversed(lines[-most:]):
        if kept and len(text) > characters:
            break
        kept.append((label, clip(text, characters)))
        characters = max(characters - len(text), 0)
    return kept[::-1]


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[:width]}\N{HORIZONTAL ELLIPSIS}"


def _visible(line: str) -> str:
    return clip(line.rstrip("\r").rpartition("\r")[2], _WIDEST)
