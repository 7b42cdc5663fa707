"""The handle of a job."""

from __future__ import annotations

import contextlib
import os
import signal as signals
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, TypeVar

from launchlib.client import console
from launchlib.client.debugger import Debugger
from launchlib.client.feed import Feed
from launchlib.client.result import Result
from launchlib.client.showing import show_again
from launchlib.client.tracker import Tracker, track
from launchlib.display import jupyter
from launchlib.errors import LaunchError, SpecError
from launchlib.failure.diagnosis import Diagnosis
from launchlib.jobstore import presence, records
from launchlib.jobstore.events import ENDED, Event, Metrics, Notice, State
from launchlib.planning.plan import Plan
from launchlib.protocol import control
from launchlib.spec.hosts import HostSet, HostsLike
from launchlib.stacks import Stacks

T = TypeVar("T")

ASKED_TO_STOP = Notice("waiting for the ranks to leave by themselves; interrupt again to force it", True)


class Job:
    """A running or finished job. Leaving its ``with`` block stops it, unless it is detached."""

    def __init__(self, tracker: Tracker, owns_job: bool) -> None:
        self._tracker, self._owns_job = tracker, owns_job
        self._was_stopped_here = False

    @classmethod
    def attach(cls, job: str | os.PathLike[str]) -> Job:
        """A handle for a job of this user, by its id, name or folder, running or not."""
        folder = records.find_folder(job)
        with contextlib.suppress(presence.Taken):
            return cls(track(folder), owns_job=False)
        return cls(track(folder), owns_job=False)

    @property
    def id(self) -> str:
        return self._tracker.record.id

    @property
    def name(self) -> str | None:
        return self._tracker.record.name

    @property
    def state(self) -> State:
        return self._tracker.record.state

    @property
    def log_dir(self) -> Path:
        return self._tracker.folder

    @property
    def plan(self) -> Plan:
        """What the hosts are running, with all that they told. Empty while an elastic job waits for them."""
        return self._tracker.result.plan

    def wait(self, timeout: float | None = None, check: bool = True) -> Result:
        """Raises TimeoutError after ``timeout`` seconds, which leaves the job running.

        With ``check``, raises JobFailed unless the job succeeded or this handle stopped it.
        With no ``timeout``, in a terminal or a notebook, a rank's ``breakpoint()`` opens ``debug()``.
        """
        tracker = self._tracker
        while timeout is None and not (tracker.is_done or self._was_stopped_here):
            with jupyter.brief_interrupts(), tracker.changed:
                tracker.changed.wait_for(lambda: tracker.is_done or console.is_wanted(tracker))
            console.serve_waiting_ranks(tracker)
        with jupyter.brief_interrupts(), tracker.changed:
            if not tracker.changed.wait_for(lambda: tracker.is_done, timeout):
                raise TimeoutError(f"job {self.id} is still {self.state} after {timeout:g} s")
        self._require_connected()
        if tracker.connection and (tracker.is_sole or not self._owns_job):
            tracker.connection.join()
        result = self._tracker.result
        if check and not result.ok and not (self._was_stopped_here and result.state == "stopped"):
            error = result._error(_load_exceptions(tracker.exceptions))
            assert error
            raise error
        return result

    def __await__(self) -> Generator[Any, None, Result]:
        import asyncio

        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(done.set)

        self._tracker.when_done(wake)
        yield from done.wait().__await__()
        return self.wait()

    def stop(self) -> Result:
        """Send SIGTERM to the ranks, and SIGKILL after ``Policy.grace``. Returns when all is gone."""
        self._send_stop()
        return self.wait(check=False)

    def _send_stop(self) -> None:
        self._was_stopped_here = True
        if self._tracker.connection and not self._tracker.is_done:
            self._tracker.connection.send(control.StopJob(job=self.id))

    def request_stop(self) -> bool:
        """Have ``should_stop()`` turn true on every rank, and return without waiting for the job.

        Gives whether a rank has called that yet. If none has, the first call is true.
        """
        return bool(self._ask(control.RequestStop(job=self.id)))

    def signal(
        self, sig: int | str, ranks: Iterable[int] | None = None, *, role: str | None = None
    ) -> list[int]:
        """Send a signal to each rank once: of ``role``, or else of every role.

        SIGUSR1 and SIGUSR2 are withheld from a rank that has no handler yet, since they would kill it.
        Returns the ranks that did not get the signal.
        """
        try:
            number = signals.Signals[sig.upper()] if isinstance(sig, str) else signals.Signals(sig)
        except (KeyError, ValueError):
            raise SpecError(f"{sig!r} is not a signal; pass one such as signal.SIGUSR1") from None
        chosen = None if ranks is None else [*ranks]
        roles = dict.fromkeys(process.role for process in self.plan.processes) if role is not None else {}
        if roles and role not in roles:
            raise SpecError(f"job {self.id} has no role {role!r}, only {', '.join(roles)}")
        return self._ask(control.SignalRanks(job=self.id, number=int(number), ranks=chosen, role=role)) or []

    def stacks(self) -> Stacks:
        """Where each rank is now; for a job that has ended, where they were when it was stopped."""
        stacks = self._ask(control.GetStacks(job=self.id))
        return self._tracker.result.stacks if stacks is None else stacks

    def diagnose(self) -> Diagnosis:
        """What the ranks are waiting for now; for a job that timed out, what they were waiting for."""
        found = self._ask(control.Diagnose(job=self.id)) or self._tracker.result._diagnosis()
        why = f"no rank is running; the job's state is {self.state}"
        return found or Diagnosis("unknown", (), self._tracker.result.stacks, why)

    def debug(self, rank: int | None = None, *, role: str | None = None) -> None:
        """pdb on that rank, in the terminal or the notebook; one that runs is stopped where it is.

        By default, on each rank that waits at a breakpoint, or else on the first.
        """
        self._require_connected()
        console.debug(self._tracker, rank, role)

    def debugger(self, rank: int, *, role: str | None = None, timeout: float | None = 60) -> Debugger:
        """The same for programs. Raises TimeoutError if the rank has not stopped in time."""
        self._require_connected()
        return Debugger._open(self._tracker, rank, role, timeout)

    def events(self, follow: bool = True, *, after: int | None = None) -> Feed[Event]:
        """For ``for`` or ``async for``: the job's events, and with ``follow`` on to its end.

        They begin at its start, or ``after`` the ``position`` of one.
        """
        return Feed(self._tracker, None, follow, after)

    def metrics(self, follow: bool = True, *, after: int | None = None) -> Feed[Metrics]:
        """As ``events``, but only what the ranks gave to ``log_metrics``."""
        return Feed(self._tracker, Metrics, follow, after)

    def download(self, pattern: str, to: str | os.PathLike[str]) -> list[Path]:
        """Bring back the files that match ``pattern`` in the job's folder on each host."""
        return self._tracker.result.download(pattern, to)

    def add_hosts(self, hosts: HostsLike) -> None:
        """Let an elastic job use these hosts too."""
        self._ask(control.ChangeHosts(job=self.id, change="add", hosts=tuple(HostSet.parse(hosts))))

    def remove_hosts(self, hosts: HostsLike) -> None:
        """Have an elastic job leave these hosts."""
        self._ask(control.ChangeHosts(job=self.id, change="remove", hosts=tuple(HostSet.parse(hosts))))

    def close(self) -> None:
        """Stop the job; or, if it is detached or was attached, let go of it."""
        tracker = self._tracker
        if self._owns_job and not tracker.record.detach:
            self.stop()
        elif tracker.connection and tracker.is_done:
            tracker.connection.join()
        elif tracker.connection:
            tracker.is_abandoned = True
            tracker.connection.abandon()

    def __enter__(self) -> Job:
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        try:
            is_ours_to_stop = self._owns_job and not self._tracker.record.detach
            if kind is KeyboardInterrupt and is_ours_to_stop and self._heeds_interrupt():
                self._tracker.watcher.show(ASKED_TO_STOP)
                self.wait(check=False)
        finally:
            self.close()

    def __repr__(self) -> str:
        return f"<Job {self.id}{f' ({self.name})' if self.name else ''}: {self.state}>"

    def _ipython_display_(self) -> None:
        if not show_again(self._tracker):
            jupyter.publish({"text/plain": repr(self)})

    def _heeds_interrupt(self, ranks: Iterable[int] | None = None) -> bool:
        """Ask the ranks to stop. False if they do not listen, or cannot be asked."""
        try:
            return bool(
                self._ask(control.RequestStop(job=self.id, ranks=None if ranks is None else [*ranks]))
            )
        except LaunchError:
            return False

    def _require_connected(self) -> None:
        if self._tracker.is_abandoned and self.state not in ENDED:
            raise LaunchError(f"this handle is closed; Job.attach({self.id!r}) gives a new one")

    def _ask(self, question: control.Question[T]) -> T | None:
        """None if the job has ended."""
        tracker = self._tracker
        self._require_connected()
        if tracker.connection is None or self.state in ENDED:
            return None
        try:
            return tracker.connection.ask(question)
        except LaunchError:
            if self.state in ENDED:
                return None
            raise


def _load_exceptions(pickles: dict[tuple[str, int], bytes]) -> dict[tuple[str, int], BaseException]:
    if not any(pickles.values()):
        return {}
    from launchlib.client.calls import load_exception

    return {key: error for key, blob in pickles.items() if (error := load_exception(blob))}
