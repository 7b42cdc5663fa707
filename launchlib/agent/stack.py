"""Gets the stacks of one process from its hook, without harming it."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from . import processes

_ASLEEP_SECONDS, _BUSY_SECONDS = 0.02, 0.7


class StackRequest:
    """Both signals are ignored by default. With ``pid`` 0 there is no hook to ask.

    SIGWINCH has the interpreter write the dump between two instructions. SIGURG has it written at once, which
    can crash an interpreter that is halfway into a call; so it is kept for one that is held up in C code.
    """

    def __init__(self, pid: int, path: str) -> None:
        self.text = ""
        self._pid, self._path, self._began = pid, path, time.monotonic()
        self._is_urgent = False
        self._is_answered = not pid
        if pid:
            with contextlib.suppress(OSError):
                if "Fatal Python error" not in processes.read_text(path):
                    os.truncate(path, 0)
            processes.send([pid], signal.SIGWINCH)

    def poll(self) -> bool:
        """Whether ``text`` is complete, or no more can be expected."""
        if self._is_answered:
            return True
        state = processes.status(self._pid).get("State", "Z")[0]
        is_writing = processes.is_handling(self._pid, signal.SIGURG)
        dump, end, _ = processes.read_text(self._path).partition("\0")
        self.text = "".join(line for line in dump.splitlines(True) if not line.endswith(" in _dump_stacks\n"))
        if end or state in "TZX":
            self._is_answered = True
        elif self._is_urgent:
            is_writing = is_writing or processes.is_handling(self._pid, signal.SIGURG)
            self._is_answered = dump.endswith("\n") and not is_writing
        elif not dump and time.monotonic() - self._began > (
            _BUSY_SECONDS if state == "R" else _ASLEEP_SECONDS
        ):
            self._is_urgent = True
            processes.send([self._pid], signal.SIGURG)
        return self._is_answered
