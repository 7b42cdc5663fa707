"""A conversation with the pdb of one rank."""

from __future__ import annotations

import contextlib
import math
import os
import time
from typing import Literal

from launchlib.client.tracker import Tracker
from launchlib.errors import LaunchError, SpecError
from launchlib.jobstore.events import ENDED
from launchlib.protocol import control
from launchlib.stacks import name_ranks

_Action = Literal["take", "break in", "type", "listen", "leave"]


class Debugger:
    """A program's way to pdb on one rank, from ``Job.debugger`` or ``Session.debugger``.

    Closing it, or leaving its ``with`` block, lets the rank go on.

    Attributes:
        rank: The rank that it holds.
        greeting: What pdb said as it opened.
        is_open: False once the rank has gone on.
    """

    def __init__(self, tracker: Tracker, rank: int, role: str | None) -> None:
        processes = tracker.result.plan.processes
        if tracker.record.state != "running":
            raise LaunchError(
                f"job {tracker.record.id} has no ranks to debug; its state is {tracker.record.state}"
            )
        role = role or next(process.role for process in processes if not process.service)
        hosts = {number: p.host for p in processes if p.role == role for number in p.ranks}
        if not hosts:
            roles = ", ".join(dict.fromkeys(process.role for process in processes))
            raise SpecError(f"job {tracker.record.id} has no role {role!r}, only {roles}")
        if type(rank) is not int or rank not in hosts:
            raise SpecError(f"job {tracker.record.id} has no rank {rank!r}, only {name_ranks(role, hosts)}")
        self.rank, self.greeting, self.is_open = rank, "", True
        self._tracker, self._role, self._visit = tracker, role, os.urandom(8).hex()
        self._name = name_ranks(role, [rank])
        self._host = hosts[rank]
        self._prompt: str | None = None
        self._unread = ""

    @classmethod
    def _open(cls, tracker: Tracker, rank: int, role: str | None, timeout: float | None) -> Debugger:
        debugger = cls(tracker, rank, role)
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(debugger)
            debugger._ask("break in")
            debugger.greeting = debugger._read(timeout)
            if not debugger.is_open:
                raise LaunchError(f"{debugger._name} has ended, or is not on a host that this process runs")
            on_failure.pop_all()
        return debugger

    def send(self, command: str, timeout: float | None = None) -> str:
        """Type the line ``command``, and return what pdb says until its next prompt, or the rank goes on.

        Raises TimeoutError after ``timeout`` seconds; None waits without limit.
        """
        if not isinstance(command, str) or "\n" in command.rstrip("\n"):
            raise SpecError(f"send() takes one line of text, not {command!r}; pdb joins commands with ;;")
        earlier = self._read(timeout)  # After a command that timed out.
        if not self.is_open:
            raise LaunchError(f"{self._name} has gone on; open another debugger to stop it again")
        self._ask("type", command.rstrip("\n"))
        return earlier + self._read(timeout)

    def close(self) -> None:
        """Leave pdb, and let the rank go on."""
        with contextlib.suppress(LaunchError):
            if self.is_open:
                self._ask("leave")

    def __enter__(self) -> Debugger:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Debugger of {self._name}{'' if self.is_open else ', closed'}>"

    def _read(self, timeout: float | None) -> str:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self.is_open and self._prompt is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self._name} has not come to pdb's prompt within {timeout:g} s")
            self._ask("listen")
        return self._take_text()

    def _take_text(self) -> str:
        text, self._unread = self._unread, ""
        return text

    def _ask(self, action: _Action, line: str = "") -> None:
        tracker, self._prompt = self._tracker, None
        question = control.Debug(
            job=tracker.record.id,
            role=self._role,
            rank=self.rank,
            visit=self._visit,
            action=action,
            line=line,
        )
        try:
            assert tracker.connection
            text, self._prompt, is_over = tracker.connection.ask(question)
        except LaunchError:
            self.is_open = False
            if tracker.record.state not in ENDED:
                raise
        else:
            self._unread, self.is_open = self._unread + text, not is_over
