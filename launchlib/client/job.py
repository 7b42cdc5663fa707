"""The handle of a job."""

from __future__ import annotations

import contextlib
import os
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
from launchlib.spec import signals
from launchlib.spec.hosts import HostSet, HostsLike
from launchlib.stacks import Stacks

T = TypeVar("T")

ASKED_TO_STOP = Notice("waiting for the ranks to leave by themselves; interrupt again to force it", True)


class Job:
    """A running or finished job, from ``start()`` or ``Job.attach()``.

    ``wait()`` or ``await job`` gives its ``Result``. Leaving its ``with`` block stops it, unless it is
    detached or was attached. In a notebook it shows as a live view.
    """

    def __init__(self, tracker: Tracker, owns_job: bool) -> None:
        self._tracker, self._owns_job = tracker, owns_job
        self._was_stopped_here = False

    @classmethod
    def attach(cls, job: str | os.PathLike[str]) -> Job:
        """Return a handle for one of your jobs that was started on this machine, running or ended.

        Args:
            job: Its id, the start or end of its id, its folder, or a name, which means the newest such job.

        Raises:
            SpecError: There is no such job.
            HostError: Nothing on this machine follows the job any more, and none of its hosts answers.
        """
        folder = records.find_folder(job)
        with contextlib.suppress(presence.Taken):
            return cls(track(folder), owns_job=False)
        return cls(track(folder), owns_job=False)

    @property
    def id(self) -> str:
        """The job's unique id, which begins with the local time of the launch."""
        return self._tracker.record.id

    @property
    def name(self) -> str | None:
        """The name that ``start`` or ``run`` gave it, or None."""
        return self._tracker.record.name

    @property
    def state(self) -> State:
        """Where the job stands now.

        It is ``"starting"``, ``"waiting"`` (for hosts or slots), ``"running"`` or ``"stopping"``, and in the
        end ``"succeeded"``, ``"failed"``, ``"stopped"`` or ``"inconclusive"`` (a host's outcome was lost).
        """
        return self._tracker.record.state

    @property
    def log_dir(self) -> Path:
        """The folder on this machine that holds the job's record and logs."""
        return self._tracker.folder

    @property
    def plan(self) -> Plan:
        """The ``Plan`` that the hosts run, with nothing assumed. It is empty while the job waits for them."""
        return self._tracker.result.plan

    def wait(self, timeout: float | None = None, check: bool = True) -> Result:
        """Wait for the job's end, and return its ``Result``. Interrupting the wait leaves the job running.

        Args:
            timeout: The most seconds to wait. With None there is no limit, and a rank's ``breakpoint()``
                opens pdb in your terminal or notebook.
            check: Whether a job that does not succeed raises.

        Raises:
            TimeoutError: The time is up. The job goes on.
            JobFailed: With ``check``, unless the job succeeded or this handle stopped it.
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
        """Send the ranks SIGTERM, and SIGKILL after ``Policy.grace``. Return the ``Result`` after that."""
        if records.is_submitted(self.log_dir):  # Raises if the cluster cannot be reached.
            self._ask(control.StopJob(job=self.id))
            self._was_stopped_here = True
        else:
            self._send_stop()
        return self.wait(check=False)

    def _send_stop(self) -> None:
        self._was_stopped_here = True
        if self._tracker.connection and not self._tracker.is_done:
            self._tracker.connection.send(control.StopJob(job=self.id))

    def request_stop(self) -> bool:
        """Have ``should_stop()`` turn true on every rank, and return without waiting for the job.

        Returns whether a rank has called ``should_stop()`` yet. If none has, its first call is true.
        """
        return bool(self._ask(control.RequestStop(job=self.id)))

    def signal(
        self, sig: int | str, ranks: Iterable[int] | None = None, *, role: str | None = None
    ) -> list[int]:
        """Send a signal to each rank once, but not to its children. Return the ranks that did not get it.

        SIGUSR1 and SIGUSR2 are withheld from a rank that has no handler yet, since they would kill it.

        Args:
            sig: A number, or a name such as ``"SIGUSR1"``.
            ranks: Those to signal. None means all.
            role: The role whose ranks are meant. None means every role.
        """
        try:
            number = signals.to_linux(sig.upper() if isinstance(sig, str) else sig)
        except (KeyError, ValueError):
            raise SpecError(f"{sig!r} is not a signal of Linux; pass one such as signal.SIGUSR1") from None
        chosen = None if ranks is None else [*ranks]
        roles = dict.fromkeys(process.role for process in self.plan.processes) if role is not None else {}
        if roles and role not in roles:
            raise SpecError(f"job {self.id} has no role {role!r}, only {', '.join(roles)}")
        return self._ask(control.SignalRanks(job=self.id, number=number, ranks=chosen, role=role)) or []

    def stacks(self) -> Stacks:
        """Return the ``Stacks`` of where each rank is now; for an ended job, where it was when stopped."""
        stacks = self._ask(control.GetStacks(job=self.id))
        return self._tracker.result.stacks if stacks is None else stacks

    def diagnose(self) -> Diagnosis:
        """Return a ``Diagnosis`` that names the rank that the others wait for, if there is one.

        For a job that timed out, it is the one from that moment.
        """
        found = self._ask(control.Diagnose(job=self.id)) or self._tracker.result._diagnosis()
        why = f"no rank is running; the job's state is {self.state}"
        return found or Diagnosis("unknown", (), self._tracker.result.stacks, why)

    def debug(self, rank: int | None = None, *, role: str | None = None) -> None:
        """Open pdb on a rank, in the terminal or the notebook. A rank that runs is stopped where it is.

        Args:
            rank: None means each rank that waits at a breakpoint, or else the first.
            role: The rank's role, in a job that has several.
        """
        self._require_connected()
        console.debug(self._tracker, rank, role)

    def debugger(self, rank: int, *, role: str | None = None, timeout: float | None = 60) -> Debugger:
        """Stop ``rank`` in pdb, and return a ``Debugger`` through which a program can type to it.

        ``role`` is for a job that has several. Raises TimeoutError if the rank has not stopped within
        ``timeout`` seconds; None waits without limit.
        """
        self._require_connected()
        return Debugger._open(self._tracker, rank, role, timeout)

    def events(self, follow: bool = True, *, after: int | None = None) -> Feed[Event]:
        """Iterate over its events, such as ``Output`` and ``RankExited``, with ``for`` or ``async for``.

        Args:
            follow: Whether to wait for further events until the job ends.
            after: The ``position`` of the last event that you have seen. None begins at the job's start.
        """
        return Feed(self._tracker, None, follow, after)

    def metrics(self, follow: bool = True, *, after: int | None = None) -> Feed[Metrics]:
        """Iterate over a ``Metrics`` event for each call of ``log_metrics``, with ``for`` or ``async for``.

        Args:
            follow: Whether to wait for further calls until the job ends.
            after: The ``position`` of the last event that you have seen. None begins at the job's start.
        """
        return Feed(self._tracker, Metrics, follow, after)

    def download(self, pattern: str, to: str | os.PathLike[str]) -> list[Path]:
        """Copy files from the job's working folder on each host, and return their local paths.

        Args:
            pattern: A relative path or a glob, such as ``"checkpoints"`` or ``"**/*.pt"``.
            to: The local folder. Files of the same name in it are replaced.

        Raises:
            SpecError: Nothing matches.
            HostError: A host could not be reached. The others' files have arrived.
        """
        return self._tracker.result.download(pattern, to)

    def add_hosts(self, hosts: HostsLike) -> None:
        """Let an elastic job use ``hosts`` too, such as ``"gpu06:8"``. It grows once they are ready."""
        self._ask(control.ChangeHosts(job=self.id, change="add", hosts=tuple(HostSet.parse(hosts))))

    def remove_hosts(self, hosts: HostsLike) -> None:
        """Have an elastic job stop its ranks on ``hosts`` and go on without them. This does not wait."""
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
