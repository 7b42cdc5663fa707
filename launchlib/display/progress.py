"""A progress bar, for a terminal or a notebook cell."""

from __future__ import annotations

import contextlib
import shutil
import sys

from launchlib.display import jupyter

_WIDTH = 24


class Progress:
    """``is_wanted=None`` shows it only where someone can watch. It leaves nothing behind."""

    def __init__(self, total: int, is_wanted: bool | None) -> None:
        self.total = total
        self.done, self._line = 0, ""
        self._display = (
            jupyter.Display(self._render) if is_wanted is not False and jupyter.is_live() else None
        )
        if is_wanted is None:
            is_wanted = sys.stderr is not None and sys.stderr.isatty()
        self._is_text = is_wanted and not self._display

    def show(self, doing: str) -> None:
        filled = _WIDTH * self.done // max(self.total, 1)
        self._line = f"[{'#' * filled:.<{_WIDTH}}] {self.done}/{self.total} {doing}"
        self._write(self._line)

    def __enter__(self) -> Progress:
        self.show("starting the ranks")
        if self._display:
            self._display.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._write("")
        if self._display:
            self._display.close()

    def _render(self, is_last: bool) -> jupyter.Bundle:
        return {} if is_last else {"text/plain": self._line}

    def _write(self, line: str) -> None:
        if self._is_text:
            room = shutil.get_terminal_size().columns - 1
            with contextlib.suppress(OSError):  # A closed terminal is no reason to lose the results.
                print(f"\r{line[:room]:{room}}\r", end="", file=sys.stderr, flush=True)
