"""Collects what the agents report of an attempt, and turns it into failures. No I/O and no clock."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Callable

import attrs

from launchlib import failure
from launchlib.failure import Failure
from launchlib.runtime.controller.line import Message
from launchlib.spec.env import star_out

_TAIL_BYTES = 4096
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM)  # An engine may well crash because a rank did.
_MPICH_ABORT = re.compile(r"application called MPI_Abort\(.*?, (-?\d+)\)")
_Key = tuple[str | None, str | None, int | None]  # Host, role, rank.


class Evidence:
    def __init__(self) -> None:
        self.lost_hosts: set[str] = set()
        self.exceptions: dict[tuple[str, int], bytes] = {}
        self._found: dict[_Key, tuple[float, Failure]] = {}
        self._tails: dict[_Key, bytes] = {}
        self._exposed: set[str] = set()
        self._done: list[tuple[float, str, int]] = []

    @property
    def has_failure(self) -> bool:
        return bool(self._found)

    @property
    def has_cause(self) -> bool:
        """Whether anything failed that is more than a reaction."""
        return any(
            _is_killed_engine(found) or not (found.is_consequence or _is_engine(found))
            for _, found in self._found.values()
        )

    @property
    def has_consequence(self) -> bool:
        return any(found.is_consequence for _, found in self._found.values())

    def has_raised(self, role: str, rank: int) -> bool:
        return (role, rank) in self.exceptions

    def saw_output(self, host: str, role: str, rank: int | None, data: bytes) -> None:
        key = (host, role, rank)
        self._tails[key] = (self._tails.get(key, b"") + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]

    def add(self, moment: float, found: Failure) -> None:
        self._found.setdefault((found.host, found.role, found.rank), (moment, found))

    def closed_unasked(self, host: str, moment: float) -> None:
        """If nothing on that host failed, an earlier controller ordered it."""
        if not any(key[0] == host for key in self._found):
            reason = "the job was being stopped when its controller ended"
            self._found.setdefault((None, None, None), (moment, Failure(reason=reason, is_consequence=True)))

    def weigh(self, host: str, message: Message, blob: bytes, moment: float, is_stopping: bool) -> None:
        op, role = message["op"], message.get("role")
        self._exposed.update(message.get("exposed", ()))
        if op in ("lost", "terminated"):
            self.lost_hosts.add(host)
            why = message.get(
                "why", "its agent got SIGTERM, as when a scheduler ends a job or a host shuts down"
            )
            self.add(moment, Failure(reason=f"the host {host} was lost: {why}", host=host))
        elif op == "broke" and (not is_stopping or role is None or _was_killed(message["code"])):
            code = message["code"]
            exit_code, signal = failure.exit_status(code) if code else (None, None)
            reason = f"{message['what']} on {host} {message['detail'] or failure.describe_exit(code)}"
            self.add(moment, Failure(reason=reason, host=host, role=role, exit_code=exit_code, signal=signal))
        elif op == "raised" and not message["stopped"]:
            self.exceptions[message["role"], message["rank"]] = blob
            self.add(moment, failure.raised(host, message["role"], message["rank"], message["traceback"]))
        elif op == "stuck" and not message["stopped"]:
            code, rank = message["code"], message["rank"]
            reason = f"exited with code {code}, but an exit hook or a thread held it up"
            self.add(moment, Failure(reason=reason, host=host, role=role, rank=rank, exit_code=code))
        elif op == "exited" and not message["stopped"]:
            self._exited(host, message, moment)

    def failures(self, mask: Callable[[str], str]) -> list[Failure]:
        """The cause first."""

        def hide(text: str) -> str:
            return star_out(self._exposed, mask(text))

        # An engine that gives up after something else has failed adds nothing. One that is killed does.
        self._find_aborts()
        has_cause, timed = self.has_cause, []
        for key, (moment, found) in self._found.items():
            if _is_engine(found) and has_cause and not _is_killed_engine(found):
                continue
            if found.is_consequence and found.host is None and len(self._found) > 1:
                continue
            tail, traceback = hide(self._tail(key)), found.traceback and hide(found.traceback)
            timed.append(
                (moment, attrs.evolve(found, reason=hide(found.reason), tail=tail, traceback=traceback))
            )
        return failure.in_order(timed)

    def left_early(self) -> list[tuple[str, int]]:
        """The ranks that ended well while peers still needed them, if nothing else explains a failure."""
        if self.has_cause or not self._found:
            return []
        first = min(moment for moment, _ in self._found.values())
        return [(role, rank) for moment, role, rank in self._done if moment <= first]

    def _find_aborts(self) -> None:
        """MPICH's MPI_Abort ends mpirun and not the caller, which is known only by its last words."""
        for key in self._tails if self._found else ():
            host, role, rank = key
            if rank is not None and (said := _MPICH_ABORT.search(self._tail(key))):
                moment, found = self._found.get(key, (math.inf, None))
                if not (found and found.traceback):
                    reason, code = f"called MPI_Abort with code {said[1]}", int(said[1]) & 0xFF
                    self._found[key] = (
                        moment,
                        Failure(reason=reason, host=host, role=role, rank=rank, exit_code=code),
                    )

    def _tail(self, key: _Key) -> str:
        data = self._tails.get(key, b"")
        # A line that was cut could hold the end of a secret, which masking would not know.
        whole = data.partition(b"\n")[2] or data[256:] if len(data) == _TAIL_BYTES else data
        return whole.decode(errors="replace")

    def _exited(self, host: str, message: Message, moment: float) -> None:
        key, code = (host, message["role"], message["rank"]), message["code"]
        if not code:
            self._done.append((moment, message["role"], message["rank"]))
            return
        exit_code, signal = failure.exit_status(code)
        traceback = message["traceback"]
        if key in self._found:
            moment, found = self._found[key]
        elif traceback and not traceback.startswith("Fatal"):
            found = failure.raised(*key, traceback)
        else:
            reason = failure.describe_exit(code, message["out_of_memory"])
            is_consequence = failure.blames_a_peer(traceback, self._tail(key))
            found = Failure(reason=reason, host=host, role=key[1], rank=key[2], traceback=traceback)
            found = attrs.evolve(found, is_consequence=is_consequence)
        self._found[key] = moment, attrs.evolve(found, exit_code=exit_code, signal=signal)


def _is_engine(found: Failure) -> bool:
    return found.rank is None and found.role is not None


def _is_killed_engine(found: Failure) -> bool:
    return _is_engine(found) and found.signal in _FROM_OUTSIDE


def _was_killed(code: int | None) -> bool:
    return -(code or 0) in _FROM_OUTSIDE
