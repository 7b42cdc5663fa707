"""Ranks that stay alive between calls."""

from __future__ import annotations

import contextlib
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

import attrs

from launchlib import failure
from launchlib.errors import JobFailed, JobTimeout, SessionBroken, SpecError
from launchlib.failure import Failure
from launchlib.planning.plan import Plan
from launchlib.rank import cells
from launchlib.runtime import pickling
from launchlib.runtime.cluster import Describer, Starter, access_for, function_request
from launchlib.runtime.connection import TICK_SECONDS, Connection
from launchlib.runtime.echo import Echo, Silence, Watcher
from launchlib.runtime.events import Event, Notice, Output
from launchlib.runtime.job import Job
from launchlib.runtime.result import Result
from launchlib.spec.role import DEFAULT_ROLE
from launchlib.stacks import Stacks, name_ranks

P = ParamSpec("P")
T = TypeVar("T")

_FINISH_SECONDS = 1.0  # After one rank raised, the others may finish by themselves for this long,
_INTERRUPT_SECONDS = 1.5  # and then have this long to heed an interrupt.
_RESTART = "Call restart() on the session; the ranks' state is lost."


class _Inbox:
    """Hands what arrives to the thread that is in a call, so that output lands in that call's cell."""

    def __init__(self, idle: Watcher) -> None:
        self.items: queue.SimpleQueue[Event | tuple[dict[str, Any], bytes] | None] = queue.SimpleQueue()
        self.is_in_call = False
        self._idle = idle

    def show(self, event: Event) -> None:
        if not self.is_in_call:
            self._idle.show(event)
        elif isinstance(event, Output | Notice):
            while self.items.qsize() > 256 and self.is_in_call:
                time.sleep(0.005)  # The controller spools meanwhile.
            self.items.put(event)

    def tick(self) -> None:
        self._idle.tick()

    def close(self) -> None:
        self._idle.close()
        self.items.put(None)


class Session:
    """One call at a time. The policy's timeouts apply to each call, and nothing restarts by itself."""

    def __init__(self, launcher: Describer) -> None:
        self._launcher = launcher
        request = function_request(launcher, "session")
        self._policy, self._mask = request.policy, request.mask
        self._connection = Connection.to_new_controller(access_for(request))
        self._lock = threading.RLock()
        self._job: Job | None = None
        try:
            self.restart()
        except BaseException:
            self.close()
            raise

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def world_size(self) -> int:
        return self._plan.world_size

    @property
    def is_usable(self) -> bool:
        """False if ``restart()`` is needed, or while a rank is still busy with an interrupted call."""
        with self._lock:
            return self._why_unusable() is None

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Run a function on every rank, and return its values by rank."""
        return self._call(pickling.dump_call(fn, args, kwargs))

    def execute(
        self,
        source: str,
        ranks: Iterable[int] | None = None,
        *,
        on_output: Callable[[Output], object] | None = None,
        render: Callable[[Any], Any] | None = None,
    ) -> list[Any]:
        """Run source text on the ranks, all by default, and return its last expression's value on each.

        ``on_output`` takes the output in place of the echo. ``render`` runs on each rank, and turns the value
        into what comes back.
        """
        return self._call(pickling.dump_call(cells.execute, (source, render), {}), ranks, on_output)

    def push(self, **variables: Any) -> None:
        """Set variables on every rank."""
        self.call(cells.assign, variables)

    def pull(self, name: str, ranks: Iterable[int] | None = None) -> list[Any]:
        """A variable's value on each rank."""
        return self._call(pickling.dump_call(cells.look_up, (name,), {}), ranks)

    def stacks(self) -> Stacks:
        """Where each rank is. Another thread may ask during a call."""
        return self._job.stacks() if self._job else Stacks()

    def restart(self) -> None:
        """Replace the ranks with fresh ones."""
        with self._lock:
            self._stop_ranks()
            request = function_request(self._launcher, "session")
            policy = attrs.evolve(request.policy, timeout=None, stall_timeout=None, restarts=0)
            inbox = self._inbox = _Inbox(self._new_watcher())
            self._tracker = Starter(self._launcher, self._connection).launch(
                attrs.evolve(request, policy=policy, elastic=None),
                "session",
                replied=lambda message, blob: inbox.items.put((message, blob)),
                watcher=inbox,
            )
            self._job = Job(self._tracker, owns_job=True)
            self._plan = self._job.plan
            ours = [
                process for process in self._plan.processes if process.host in self._tracker.record.agents
            ]
            self._hosts = {rank: process.host for process in ours for rank in process.ranks}
            self._busy: set[int] = set()
            self._counts: dict[int, dict[str, int]] = {}
            self._damage: str | None = None
            self.call(int)  # Returns once the process group is ready.

    def close(self) -> None:
        self._stop_ranks()
        self._connection.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Session of {self.world_size} ranks>" if self._job else "<Session, closed>"

    def _new_watcher(self) -> Watcher:
        return Echo() if self._launcher.echo else Silence()

    def _stop_ranks(self) -> None:
        job, self._job = self._job, None
        if job:
            if not self._busy:
                self._connection.send("call", job=job.id, ranks=None)  # Lets them run their exit hooks.
                with contextlib.suppress(TimeoutError):
                    job.wait(self._policy.grace, check=False)
            job.stop()

    def _call(
        self,
        payload: bytes,
        ranks: Iterable[int] | None = None,
        on_output: Callable[[Output], object] | None = None,
    ) -> list[Any]:
        with self._lock:
            if why := self._why_unusable():
                raise SessionBroken(why)
            assert self._job
            chosen = list(self._hosts if ranks is None else dict.fromkeys(ranks))
            if not chosen or not self._hosts.keys() >= set(chosen):
                raise SpecError(f"ranks must be some of 0 to {self.world_size - 1}, not {chosen}")
            call = _Call(self._new_watcher(), on_output)
            self._inbox.is_in_call = True
            try:
                self._busy = set(chosen)
                self._connection.send("call", payload, job=self._job.id, ranks=chosen)
                self._await_replies(call)
            except KeyboardInterrupt:
                self._interrupt(call)
                if why := self._why_unusable():
                    Echo().show(Notice(why))
                raise
            finally:
                self._inbox.is_in_call = False
                call.watcher.close()
            if why := self._why_unusable():
                raise SessionBroken(why)
            return [pickling.load_value(call.values[rank], rank) for rank in chosen]

    def _await_replies(self, call: _Call) -> None:
        assert self._job
        began, timeout, stall = time.monotonic(), self._policy.timeout, self._policy.stall_timeout
        kind = JobFailed
        while self._busy and not call.failures and not self._tracker.is_done:
            self._receive(call, TICK_SECONDS)
            if timeout and time.monotonic() - began > timeout:
                call.failures.append(
                    Failure(reason=f"the call did not end within {timeout:g} s (Policy.timeout)")
                )
                kind = JobTimeout
            elif stall and time.monotonic() - call.last_output > stall:
                call.failures.append(
                    Failure(reason=f"no rank printed anything for {stall:g} s (Policy.stall_timeout)")
                )
                kind = JobTimeout
        if not self._busy and not call.failures:
            return
        self._receive_for(call, _FINISH_SECONDS)
        if self._tracker.record.state != "running":  # A rank died, and the job's own verdict is the true one.
            result = self._job.wait(check=False)
            self._receive_for(call, 0)
            if error := result.error():
                raise JobFailed(f"{error}\n{_RESTART}", error.cause, error.others, error.stacks, result)
        failures = failure.in_order(list(enumerate(call.failures)))
        stacks = Stacks(tuple(s for s in self._job.stacks() if s.rank in self._busy) if self._busy else ())
        self._interrupt(call)
        if not failures:
            raise SessionBroken(f"the ranks exited during the call. {_RESTART}")
        message = (
            f"{failure.explain(failures, stacks)}\n{self._why_unusable() or 'The session is still usable.'}"
        )
        raise kind(
            message, failures[0], failures[1:], stacks, Result(self._tracker.record, self._tracker.folder)
        )

    def _interrupt(self, call: _Call) -> None:
        if self._busy and self._job:
            self._job.signal(signal.SIGINT, self._busy)
            self._receive_for(call, _INTERRUPT_SECONDS)

    def _receive_for(self, call: _Call, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._receive(call, 0) and self._busy and time.monotonic() < deadline + 1:
            pass
        while self._busy and not self._tracker.is_done and (left := deadline - time.monotonic()) > 0:
            self._receive(call, min(left, TICK_SECONDS))

    def _receive(self, call: _Call, seconds: float) -> bool:
        try:
            item = self._inbox.items.get(timeout=seconds)
        except queue.Empty:
            call.watcher.tick()
            return False
        if isinstance(item, tuple):
            self._take_reply(call, item[0]["rank"], item[0]["reply"], item[1])
        elif item is not None:
            call.show(item)
        return True

    def _take_reply(self, call: _Call, rank: int, reply: dict[str, Any], blob: bytes) -> None:
        self._busy.discard(rank)
        self._counts[rank] = reply["collectives"]
        if reply["traceback"] is None:
            call.values[rank] = blob
            return
        found = failure.raised(self._hosts[rank], DEFAULT_ROLE, rank, self._mask(reply["traceback"]))
        call.failures.append(attrs.evolve(found, exit_code=None, exception=pickling.load_exception(blob)))
        if found.is_consequence or reply["is_backend_error"]:
            self._damage = f"A collective failed on rank {rank}, so the process group cannot be trusted."

    def _why_unusable(self) -> str | None:
        if self._job is None:
            return "The session is closed."
        if self._busy:
            self._receive_for(
                _Call(self._new_watcher(), None), 0
            )  # An interrupted call may have ended since.
        if self._tracker.is_done or self._tracker.record.state != "running":
            headline = self._tracker.record.message.partition("\n")[0]
            return f"The session's ranks have ended: {headline}\n{_RESTART}"
        if self._busy:
            stuck = name_ranks(DEFAULT_ROLE, self._busy)
            return f"The session must be restarted: {stuck} did not come back. {_RESTART}"
        seen: dict[str, int] = {}
        for counts in self._counts.values():
            if any(seen.setdefault(group, count) != count for group, count in counts.items()):
                self._damage = (
                    "The ranks have begun different numbers of collectives, so the next would not match."
                )
        return self._damage and f"The session must be restarted. {self._damage} {_RESTART}"


@attrs.define
class _Call:
    watcher: Watcher
    on_output: Callable[[Output], object] | None
    values: dict[int, bytes] = attrs.Factory(dict)
    failures: list[Failure] = attrs.Factory(list)
    last_output: float = attrs.Factory(time.monotonic)

    def show(self, event: Event) -> None:
        self.last_output = time.monotonic()
        if self.on_output and isinstance(event, Output):
            self.on_output(event)
        else:
            self.watcher.show(event)
            self.watcher.tick()
