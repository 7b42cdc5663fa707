"""Gives the user's terminal or notebook to the ranks' debuggers, one at a time."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable

from launchlib.client.debugger import Debugger
from launchlib.client.tracker import Tracker
from launchlib.display import jupyter, markup
from launchlib.errors import LaunchError
from launchlib.stacks import name_ranks

_TURN_SECONDS = 2.0  # A rank that takes longer over a step may be waiting for one that is paused.
_QUITS = ("q", "quit", "exit", "EOF")


def is_wanted(tracker: Tracker) -> bool:
    """Whether a rank waits, and there is somebody to answer it."""
    if not tracker.pauses.waiting or tracker.record.state != "running" or tracker.is_done:
        return False
    if threading.current_thread() is not threading.main_thread():
        return False
    try:  # Not a process in the background, which reading would stop.
        return jupyter.takes_input() or (
            sys.stdout.isatty() and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
        )
    except (AttributeError, OSError, ValueError):
        return False


def serve_waiting_ranks(tracker: Tracker, show_output: Callable[[], object] = lambda: None) -> None:
    if is_wanted(tracker):
        with contextlib.suppress(LaunchError):  # A host is lost, and the job's own verdict says so.
            _Console(tracker, show_output).run(None)


def debug(tracker: Tracker, rank: int | None, role: str | None) -> None:
    is_chosen = rank is not None or role is not None or not tracker.pauses.waiting
    _Console(tracker, lambda: None).run(Debugger(tracker, rank or 0, role) if is_chosen else None)


class _Console:
    def __init__(self, tracker: Tracker, show_output: Callable[[], object]) -> None:
        self._tracker, self._show_output = tracker, show_output
        self._open: list[Debugger] = []  # The first has the turn.
        self._announced: Debugger | None = None

    def run(self, chosen: Debugger | None) -> None:
        """A ``chosen`` rank is the only one that is served. Otherwise all are, until none waits."""
        try:
            with jupyter.brief_interrupts():
                if chosen:
                    self._break_in(chosen)
                while current := self._next(takes_more=not chosen):
                    if not self._converse(current):
                        break
                if current and not chosen:  # The user has quit.
                    for _ in self._tracker.pauses.waiting:
                        self._take_a_waiting_rank()
        finally:
            for debugger in self._open:
                debugger.close()

    def _break_in(self, debugger: Debugger) -> None:
        self._open.append(debugger)
        debugger._ask("break in")
        try:
            debugger._unread = debugger._read(2 * _TURN_SECONDS)
        except TimeoutError:
            _say(f"{debugger._name} is in a call to C, or is no Python; waiting until you interrupt")
            debugger._unread = debugger._read(None)
        if not debugger.is_open:
            raise LaunchError(f"{debugger._name} has ended, or is not on a host that this process runs")

    def _next(self, takes_more: bool) -> Debugger | None:
        """The next to show a prompt. None once no rank is in a debugger."""
        turn_ends = time.monotonic() + _TURN_SECONDS
        while True:
            self._open = [debugger for debugger in self._open if debugger.is_open]
            is_turn_over = not self._open or time.monotonic() > turn_ends
            for debugger in list(self._open if is_turn_over else self._open[:1]):
                if debugger._prompt is None:
                    debugger._ask("listen")
                if debugger._prompt is not None:
                    self._open.sort(key=lambda other: other is not debugger)
                    return debugger
                _show(debugger._take_text())
            self._show_output()
            if not (is_turn_over and takes_more and self._take_a_waiting_rank()) and not self._open:
                return None

    def _take_a_waiting_rank(self) -> bool:
        waiting = self._tracker.pauses.waiting
        if not waiting or self._tracker.record.state != "running":
            return False
        debugger = Debugger(self._tracker, waiting[0].rank, waiting[0].role)
        self._open.insert(0, debugger)
        debugger._ask("take")
        return True

    def _converse(self, debugger: Debugger) -> bool:
        """One line. False if the user leaves."""
        self._show_output()
        if debugger is not self._announced:
            self._announced = debugger
            others = [event.rank for event in self._tracker.pauses.waiting if event.role == debugger._role]
            also = f"; also waiting: {name_ranks(debugger._role, others)}" if others else ""
            _say(f"pdb on {debugger._name} on {debugger._host}{also}. c lets it go on, q leaves the debugger")
        _show(debugger._take_text())
        try:
            line = input(f"[{debugger._name}] {markup.inert(debugger._prompt)}")
        except EOFError:
            print()
            return False
        except NotImplementedError:
            raise LaunchError("this notebook takes no input; debugger(rank) works without") from None
        if line.strip() in _QUITS and debugger._prompt == "(Pdb) ":
            return False
        debugger._ask("type", line)
        _show(debugger._take_text() if debugger._prompt is None else "")
        return True


def _say(text: str) -> None:
    _show(f"[launchlib] {text}\n")


def _show(text: str) -> None:
    print(markup.readable(markup.inert(text)), end="", flush=True)
