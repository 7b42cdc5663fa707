"""A thread beside a rank's process group, for what the main thread cannot say while it waits in C code.

It answers with the rank's stacks and collectives. And it tells of an exception that is
held up in a ``finally`` block, where no exception hook would ever see it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import contextlib
import marshal
import os
import select
import sys
import threading
import time

from ..protocol.message import local_frame
from ..protocol.rank import (
    AbortGroups,
    HasCollectives,
    HasWaited,
    HoldsException,
    ListCollectives,
    LookFromTheSide,
    TimeTheWait,
    ToAgent,
    ToRank,
    Watches,
)
from ..protocol.wire import Decoder
from .handlers import reaches_the_top
from .recorder import Recorder

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from types import FrameType
    from typing import Any, Protocol

    class Reporter(Protocol):
        """The hook."""

        @property
        def is_in_rank(self) -> bool: ...
        def connect(self, introduction: ToAgent) -> _socket.socket: ...
        def debug_from_the_side(self) -> None: ...
        def dump_stacks(self) -> None: ...
        def account_of(self, error: BaseException) -> tuple[str, bytes]: ...


_TICK_SECONDS = 0.5
_HELD_TICKS, _STUCK_TICKS = 2, 7


def attend(hook: Reporter, c10d: Any) -> None:
    """Start with the first process group. That has threads of its own, so one more changes nothing."""
    update = getattr(c10d, "_update_default_pg", None)
    if update is None:
        return
    watcher = _Watcher(hook, c10d)

    def update_default_pg(group: object) -> None:
        update(group)
        if group is not None and hook.is_in_rank:
            watcher.begin()

    c10d._update_default_pg = update_default_pg


class _Watcher:
    def __init__(self, hook: Reporter, c10d: Any) -> None:
        self._hook, self._c10d = hook, c10d
        self._main = threading.main_thread().ident or 0
        self._recorder = Recorder(c10d)
        self._error_id = self._error_ticks = self._place_ticks = 0
        self._place: object = None
        self._told: object = None

    def begin(self) -> None:
        if not self._recorder.since:
            atexit.register(lambda: self._recorder.close() if self._hook.is_in_rank else None)
            # It inherits the mask, and so takes none of the rank's signals. `threading` does not list it.
            mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._watch, ())
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        self._recorder.since = time.time_ns()

    def _watch(self) -> None:
        with contextlib.suppress(OSError), contextlib.closing(
            self._hook.connect(Watches(pid=os.getpid()))
        ) as agent:
            agent.settimeout(None)
            poller = select.poll()
            poller.register(agent, select.POLLIN)
            decoder = Decoder(marshal.loads)
            while True:
                if not poller.poll(_TICK_SECONDS * 1000):
                    if news := self._news():
                        agent.sendall(local_frame(news))
                elif data := agent.recv(1 << 12):
                    # What has piled up while another thread held the GIL is answered once.
                    messages = (ToRank.from_parts(*parts) for parts in decoder.feed(data))
                    for message in {type(message): message for message in messages}.values():
                        if answer := self._answer(message):
                            agent.sendall(local_frame(answer))
                else:
                    return

    def _answer(self, message: ToRank) -> ToAgent | None:
        if isinstance(message, AbortGroups):
            from .abort import abort_groups

            _thread.start_new_thread(abort_groups, (self._c10d, message.recovery))
        elif isinstance(message, LookFromTheSide):
            _thread.start_new_thread(self._hook.debug_from_the_side, ())
        elif isinstance(message, TimeTheWait):
            return HasWaited(seconds=self._recorder.longest_wait())
        elif isinstance(message, ListCollectives):
            self._hook.dump_stacks()
            return HasCollectives(asked_at=message.asked_at, collectives=self._recorder.collectives())
        return None

    def _news(self) -> HoldsException | None:
        """How the main thread's clean-up stands, if that has changed."""
        error = _exception_in_hand(self._main)
        self._error_ticks = self._error_ticks + 1 if id(error) == self._error_id else 1
        self._error_id = id(error)
        state = None
        if error is not None and error.__traceback__ and self._error_ticks >= _HELD_TICKS:
            state = self._state(error.__traceback__.tb_frame)
        if state == self._told:
            return None
        self._told = state
        if error is None or state is None:
            return HoldsException()
        (is_fatal, is_slow, stuck_in), (traceback, blob) = state, self._hook.account_of(error)
        return HoldsException(
            traceback=traceback, is_fatal=is_fatal, is_slow=is_slow, stuck_in=stuck_in, blob=blob
        )

    def _state(self, handler: FrameType) -> tuple[bool, bool, str | None] | None:
        inner = sys._current_frames().get(self._main)
        place = (self._error_id, id(inner), inner and inner.f_lasti)
        self._place_ticks = self._place_ticks + 1 if place == self._place else 1
        self._place, call = place, None
        while inner and inner is not handler:
            code = inner.f_code
            if code.co_filename == self._c10d.__file__ or code.co_name == "destroy_process_group":
                call = code.co_name
            inner = inner.f_back
        stuck_in = call if self._place_ticks >= _STUCK_TICKS else None
        is_fatal = reaches_the_top(handler)
        if not is_fatal and stuck_in != "destroy_process_group":
            return None
        is_slow = is_fatal and call != "destroy_process_group" and self._error_ticks >= _STUCK_TICKS
        return is_fatal, is_slow, stuck_in


def _exception_in_hand(thread: int) -> BaseException | None:
    by_thread: dict[int, Any] = getattr(sys, "_current_exceptions", dict)()  # From Python 3.10.
    found = by_thread.get(thread)  # A triple until 3.12.
    error: BaseException | None = found[1] if isinstance(found, tuple) else found
    is_harmless = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
    return None if is_harmless else error
