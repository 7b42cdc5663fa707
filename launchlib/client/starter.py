"""Starts jobs through a controller: its own for a single job, or one that is kept for many."""

from __future__ import annotations

import os
import shlex
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

from launchlib.client.connection import Connection
from launchlib.client.discovery import Discovery
from launchlib.client.job import Job
from launchlib.client.result import Result
from launchlib.client.tracker import Replied, Tracker
from launchlib.display.echo import Silence, Watcher, watcher_for
from launchlib.elastic.fit import fitted
from launchlib.errors import LaunchError, SpecError
from launchlib.jobstore import records
from launchlib.jobstore.records import Record
from launchlib.planning.request import Request
from launchlib.protocol import control
from launchlib.spec.access import Access
from launchlib.spec.command import Argv
from launchlib.spec.role import Role, Work

P = ParamSpec("P")
T = TypeVar("T")


class Describer(Protocol):
    """The launcher, as far as the runtime knows it."""

    @property
    def log_dir(self) -> str | None: ...
    @property
    def echo(self) -> bool: ...
    def replace(self, **changes: Any) -> Describer: ...
    def _request(self, work: Work, **changes: Any) -> Request: ...


def access_for(request: Request) -> Access:
    return Access(request.hosts, request.ssh, request.policy, request.env.python, request.env.activate)


def function_request(launcher: Describer, mode: str) -> Request:
    return launcher._request(
        ["python", "-c", "import _launchlib.rank.worker as w; w.main()", mode], mode=mode
    )


def send_when_dropped(
    owner: object, connection: Connection, farewell: control.Question[None]
) -> weakref.finalize[[], object]:
    """For a handle that is dropped unclosed, as when its notebook cell is run again."""
    pid = os.getpid()

    def send() -> None:
        if os.getpid() == pid:  # In a thread, since the collector may strike in the middle of another send.
            threading.Thread(
                target=connection.send, args=[farewell], name="launchlib-send", daemon=True
            ).start()

    finalizer = weakref.finalize(owner, send)
    finalizer.atexit = False
    return finalizer


class Hold:
    """A cluster stays connected while it, a copy of it, a running job or a session refers to this."""

    is_closed = False

    def require_open(self) -> None:
        if self.is_closed:
            raise SpecError("the cluster is closed; call connect() again")


class Starter:
    """With no ``connection``, each job gets a controller of its own."""

    def __init__(
        self, launcher: Describer, connection: Connection | None = None, hold: Hold | None = None
    ) -> None:
        self._launcher, self._connection, self._hold = launcher, connection, hold

    def run(self, command: Work, *, check: bool = True) -> Result:
        """Run a command on every rank and wait for it. Ctrl-C stops it."""
        with self.start(command) as job:
            return job.wait(check=check)

    def start(self, command: Work, *, detach: bool = False) -> Job:
        """Start a command, and return once every host has launched it."""
        request = self._launcher._request(command, detach=detach)
        return Job(self.launch(request, "; ".join(map(_describe, request.roles))), owns_job=True)

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Run a function on every rank, with the process group ready, and return its values by rank."""
        from launchlib.client.calls import (
            Call,
        )  # Commands do without cloudpickle, which is slow to import.

        call = Call(fn, args, kwargs)
        payload = call.payload(call.read_modules())
        tracker = self.launch(function_request(self._launcher, "call"), call.name, payload, call.take)
        with Job(tracker, owns_job=True) as job:
            result = job.wait()
        return call.values(result, result._own_ranks())

    def launch(
        self,
        request: Request,
        command: str,
        payload: bytes = b"",
        on_reply: Replied = lambda reply: None,
        watcher: Watcher | None = None,
    ) -> Tracker:
        if self._hold:
            self._hold.require_open()
        request = fitted(request, os.uname().nodename)
        launcher, access = self._launcher, access_for(request)
        discover = request.elastic and request.elastic.discover
        discovery = Discovery(discover) if discover else None
        request = discovery.stand_in(request) if discovery else request
        record = Record(
            id=request.job_id,
            command=request.mask(command),
            created=time.time(),
            access=access.to_dict(),
            detach=request.detach,
            may_restart=bool(request.elastic or request.policy.restarts),
            synced=bool(request.env.sync),
        )
        folder = records.create_folder(record.id, launcher.log_dir)
        is_sole = self._connection is None or request.detach
        connection = self._connection
        if connection is None or is_sole:
            connection = Connection.to_new_controller(access, serves_one_job=True, journal=request.detach)
        watcher = watcher or watcher_for(launcher.echo, record.id)
        tracker = Tracker(record, folder, connection, is_sole, watcher)
        tracker.replied = on_reply
        wants_output = not isinstance(watcher, Silence)
        try:
            connection.ask(
                control.StartJob(
                    request=request, record=record, folder=folder, wants_output=wants_output, payload=payload
                )
            )
        except LaunchError as error:
            tracker.is_abandoned = True
            connection.close() if is_sole else tracker.finish()
            if records.is_left_running(folder):
                sequel = f"The ranks may run on; Job.attach({record.id!r}) takes the job up again"
                raise LaunchError(f"{error}\n{sequel}") from None
            records.remove_folder(folder)  # No user code ran, so there is nothing in it to keep.
            raise
        except BaseException:
            connection.send(control.StopJob(job=record.id))
            connection.close() if is_sole else Job(tracker, owns_job=True).stop()
            raise
        if not is_sole:
            tracker.when_done(lambda: self._hold)
        if discovery:
            discovery.follow(tracker)
        return tracker


def _describe(role: Role) -> str:
    return shlex.join(role.command.words) if isinstance(role.command, Argv) else role.command.text
