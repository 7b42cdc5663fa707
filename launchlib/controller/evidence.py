"""Collects what the agents report of an attempt, and turns it into failures. No I/O and no clock."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable

import attrs

from launchlib import failure
from launchlib.failure import Failure, causes, wordings
from launchlib.failure.causes import Cleanup
from launchlib.failure.wordings import Meaning
from launchlib.protocol import reports
from launchlib.spec.env import star_out
from launchlib.stacks import Stack, Stacks

_TAIL_BYTES = 4096
_KEPT_BYTES = 1 << 15  # The reason for an abort comes before pages of C++ frames; Open MPI's, of advice.
_MPICH_ABORT = re.compile(r"application called MPI_Abort\(.*?, (-?\d+)\)")
_Key = tuple[str | None, str | None, int | None]  # Host, role, rank.


class Evidence:
    def __init__(self) -> None:
        self.lost_hosts: set[str] = set()
        self.exceptions: dict[tuple[str, int], bytes] = {}
        self._found: dict[_Key, tuple[float, Failure]] = {}
        self._tails: dict[_Key, bytearray] = {}
        self._cleanups: dict[_Key, tuple[float, Cleanup, bytes]] = {}
        self._survivors: list[Stack] = []
        self._exposed: set[str] = set()
        self._done: list[tuple[float, str, str, int]] = []

    @property
    def has_failure(self) -> bool:
        return bool(self._found)

    @property
    def has_cause(self) -> bool:
        """Whether anything failed that is more than a reaction."""
        return any(causes.is_cause(found) for _, found in self._timed())

    @property
    def only_timed_out(self) -> bool:
        """Then it takes the other ranks' stacks to tell the cause."""
        return causes.only_timed_out([found for _, found in self._timed()])

    @property
    def may_be_deadlocked(self) -> bool:
        """Whether a rank waits for others with an exception in hand. Stacks tell if they wait for it."""
        return not self._found and any(cleanup.stuck_in for _, cleanup, _ in self._cleanups.values())

    @property
    def has_consequence(self) -> bool:
        return any(found.is_consequence for _, found in self._found.values())

    def had_cause_at(self, moment: float) -> bool:
        return any(at <= moment and causes.is_cause(found) for at, found in self._found.values())

    def has_raised(self, role: str, rank: int) -> bool:
        return (role, rank) in self.exceptions

    def saw_output(self, host: str, role: str, rank: int | None, data: bytes) -> None:
        tail = self._tails.setdefault((host, role, rank), bytearray())
        tail += data[-_KEPT_BYTES:]
        del tail[:-_KEPT_BYTES]

    def saw_stacks(self, stacks: Stacks) -> None:
        self._survivors = [s for s in stacks if (s.host, s.role, s.rank) not in self._found]
        self._give_up_on_cleanups(stacks)

    def add(self, moment: float, found: Failure) -> None:
        self._found.setdefault((found.host, found.role, found.rank), (moment, found))

    def closed_unasked(self, host: str, moment: float) -> None:
        """If nothing on that host failed, an earlier controller ordered it."""
        if not any(key[0] == host for key in self._found):
            reason = "the job was being stopped when its controller ended"
            self._found.setdefault((None, None, None), (moment, Failure(reason=reason, is_consequence=True)))

    def weigh(self, host: str, news: reports.HostNews, moment: float, is_stopping: bool) -> None:
        if isinstance(news, reports.Incident):
            self._exposed.update(news.exposed)
        match news:
            case reports.LinkLost() | reports.Terminated():
                self.lost_hosts.add(host)
                self.add(moment, Failure(reason=f"the host {host} was lost: {news.why}", host=host))
            case reports.Broke(role=role, code=code) if not is_stopping or role is None or _was_killed(code):
                exit_code, signal = failure.exit_status(code) if code else (None, None)
                reason = f"{news.what} on {host} {news.detail or failure.describe_exit(code or 0)}"
                self.add(
                    moment, Failure(reason=reason, host=host, role=role, exit_code=exit_code, signal=signal)
                )
            case reports.Raised(stopped=False):
                self.exceptions[news.role, news.rank] = news.blob
                self.add(moment, failure.raised(host, news.role, news.rank, news.traceback))
            case reports.CleaningUp() if not is_stopping:
                self._cleaning_up(host, news, moment)
            case reports.Stuck(stopped=False, role=role, rank=rank, code=code):
                reason = f"exited with code {code}, but an exit hook or a thread held it up"
                self.add(moment, Failure(reason=reason, host=host, role=role, rank=rank, exit_code=code))
            case reports.Exited(stopped=False):
                self._exited(host, news, moment)

    def hide(self, text: str, mask: Callable[[str], str]) -> str:
        return star_out(self._exposed, mask(text))

    def failures(self, mask: Callable[[str], str]) -> list[Failure]:
        """The cause first."""
        hide = functools.partial(self.hide, mask=mask)
        self._find_aborts()
        failures = []
        for _, found in sorted(self._timed(), key=lambda item: item[0]):
            key, reason = (found.host, found.role, found.rank), found.reason
            if found.is_consequence and found.host is None and len(self._found) > 1:
                continue
            if "device-side assert" in reason and (which := wordings.kernel_assertion(self._output(key))):
                reason += f": {which}"
            tail = hide(self._output(key, _KEPT_BYTES if found.rank is None else _TAIL_BYTES))
            traceback = found.traceback and hide(found.traceback)
            failures.append(attrs.evolve(found, reason=hide(reason), tail=tail, traceback=traceback))
        # One that failed after its stack was taken may have come late, and found the others gone.
        waited = {(f.host, f.role, f.rank) for f in failures if failure.meaning_of(f) is Meaning.TIMED_OUT}
        survivors = [s for s in self._survivors if (s.host, s.role, s.rank) not in waited]
        finished = [
            Failure(reason="had exited with code 0", host=host, role=role, rank=rank)
            for host, role, rank in self._done_early()
        ]
        return causes.choose(failures, survivors, finished)

    def left_early(self) -> list[tuple[str, int]]:
        """The ranks that ended well while peers still needed them, if nothing else explains a failure."""
        is_explained = self.has_cause or self.only_timed_out
        return [] if is_explained else [(role, rank) for _, role, rank in self._done_early()]

    def _done_early(self) -> list[tuple[str, str, int]]:
        first = min((moment for moment, _ in self._found.values()), default=-math.inf)
        return [(host, role, rank) for moment, host, role, rank in self._done if moment <= first]

    def _timed(self) -> list[tuple[float, Failure]]:
        """Once the job has failed, an exception that was on its way to the top counts as well."""
        found = dict(self._found)
        for key, (moment, cleanup, _) in self._cleanups.items() if found else ():
            if cleanup.is_fatal and (key not in found or found[key][1].is_consequence):
                found[key] = moment, cleanup.failure
        return list(found.values())

    def _cleaning_up(self, host: str, news: reports.CleaningUp, moment: float) -> None:
        key = (host, news.role, news.rank)
        began = self._cleanups.pop(key, (moment,))[0]
        if news.traceback:
            found = failure.raised(*key, news.traceback)
            self._cleanups[key] = began, Cleanup(found, news.is_fatal, news.stuck_in), news.blob
        if news.stuck_in or not news.traceback:
            self._give_up_on_cleanups(Stacks())

    def _give_up_on_cleanups(self, stacks: Stacks) -> None:
        for stuck in causes.stuck_for_good([cleanup for _, cleanup, _ in self._cleanups.values()], stacks):
            found = stuck.failure
            assert found.role is not None and found.rank is not None
            moment, _, blob = self._cleanups[found.host, found.role, found.rank]
            self.exceptions.setdefault((found.role, found.rank), blob)
            self.add(moment, attrs.evolve(found, reason=f"{found.reason}; then {stuck.stuck_in} blocked"))

    def _find_aborts(self) -> None:
        """MPICH's MPI_Abort ends mpirun and not the caller, which is known only by its last words."""
        for key in self._tails if self._found else ():
            host, role, rank = key
            if rank is not None and (said := _MPICH_ABORT.search(self._output(key, _TAIL_BYTES))):
                moment, found = self._found.get(key, (math.inf, None))
                if not (found and found.traceback):
                    reason, code = f"called MPI_Abort with code {said[1]}", int(said[1]) & 0xFF
                    self._found[key] = (
                        moment,
                        Failure(reason=reason, host=host, role=role, rank=rank, exit_code=code),
                    )

    def _output(self, key: _Key, size: int = _KEPT_BYTES) -> str:
        data = bytes(self._tails.get(key, b"")[-size:])
        # A line that was cut could hold the end of a secret, which masking would not know.
        whole = data.partition(b"\n")[2] or data[256:] if len(data) == size else data
        return whole.decode(errors="replace")

    def _exited(self, host: str, news: reports.Exited, moment: float) -> None:
        key, code = (host, news.role, news.rank), news.code
        if not code:
            self._done.append((moment, *key))
            self._cleanups.pop(key, None)
            return
        exit_code, signal = failure.exit_status(code)
        traceback = news.traceback
        if key in self._found:
            moment, found = self._found[key]
        elif traceback and not traceback.startswith("Fatal"):
            found = failure.raised(*key, traceback)
        else:
            found = failure.ended(*key, code, traceback, self._output(key), news.out_of_memory)
        self._found[key] = moment, attrs.evolve(found, exit_code=exit_code, signal=signal)


def _was_killed(code: int | None) -> bool:
    return -(code or 0) in causes.FROM_OUTSIDE
