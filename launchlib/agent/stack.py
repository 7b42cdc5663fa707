"""Gets the stacks of one process from its hook, without harming it."""

from __future__ import annotations

import contextlib
import os
import re
import time

from ..protocol.rank import HasCollectives, ListCollectives
from . import processes
from .lean import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.shapes import CollectiveRow
    from .loop import Peer

_ASLEEP_SECONDS, _BUSY_SECONDS = 0.02, 0.7
_OURS = (
    r"(?m)^.*/rank/hook\.py.* in (?:dump_stacks|_heed_agent)\n"
    r"|^(?:Current t|T)hread .*\n(?:  .*\n)*?  .*/rank/watcher\.py.* in _watch\n\n?"
)


def without_our_frames(dump: str) -> str:
    return re.sub(_OURS, "", dump)


class StackRequest:
    """Both signals are ignored by default. With ``pid`` 0 there is no hook to ask.

    A rank's watcher writes the dump with the GIL in hand, and needs no signal. Without one, SIGWINCH has the
    interpreter write it between two instructions. SIGURG has it written at once, which can crash an
    interpreter that is halfway into a call; so it is kept for one that is held up in C code.
    """

    def __init__(self, pid: int, path: str, watcher: Peer | None) -> None:
        self.text = ""
        self.collectives: list[CollectiveRow] | None = None  # The watcher's answer.
        self._watcher = watcher if pid and watcher and not watcher.closed else None
        self._pid, self._path, self._began = pid, path, time.monotonic()
        self._is_urgent = self._is_whole = False
        self._is_answered = not pid
        if pid:
            with contextlib.suppress(OSError):
                if "Fatal Python error" not in processes.read_text(path):
                    os.truncate(path, 0)
            if self._watcher:
                self._watcher.send(ListCollectives(asked_at=self._began))
            else:
                processes.send([pid], signal.SIGWINCH)

    def hear(self, answer: HasCollectives) -> None:
        if answer.asked_at == self._began:
            self.collectives = answer.collectives

    def poll(self) -> bool:
        """Whether all has come that can be expected. A watcher that wrote no dump cannot get the GIL."""
        if not self._poll_dump():
            return False
        return not (self._watcher and self._is_whole) or self._watcher.closed or self.collectives is not None

    def _poll_dump(self) -> bool:
        if self._is_answered:
            return True
        state = processes.status(self._pid).get("State", "Z")[0]
        is_writing = processes.is_handling(self._pid, signal.SIGURG)
        dump, end, _ = processes.read_text(self._path).partition("\0")
        self.text, self._is_whole = without_our_frames(dump), bool(end)
        if end or state in "TZX":
            self._is_answered = True
        elif self._is_urgent:
            is_writing = is_writing or processes.is_handling(self._pid, signal.SIGURG)
            self._is_answered = dump.endswith("\n") and not is_writing
        elif not dump and time.monotonic() - self._began > (
            _BUSY_SECONDS if state == "R" or self._watcher else _ASLEEP_SECONDS
        ):
            self._is_urgent = True
            processes.send([self._pid], signal.SIGURG)
        return self._is_answered
