"""Starts jobs through a controller: its own for a single job, or one that is kept for many."""

from __future__ import annotations

import contextlib
import os
import shlex
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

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
from launchlib.protocol.parcel import Parcel
from launchlib.spec.access import Access
from launchlib.spec.command import Argv
from launchlib.spec.hosts import HostSet
from launchlib.spec.role import Role, Work

if TYPE_CHECKING:
    from launchlib.client.calls import Call

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from launchlib.client.changes import Changes

P = ParamSpec("P")
T = TypeVar("T")

Runnable = Work | Callable[[], object]


class Describer(Protocol):
    """The launcher, as far as jobs, clusters and sessions know it."""

    @property
    def hosts(self) -> HostSet: ...
    @property
    def log_dir(self) -> str | None: ...
    @property
    def echo(self) -> bool: ...
    def replace(self, **changes: Unpack[Changes]) -> Describer: ...
    def _request(self, work: Work, **changes: Any) -> Request: ...


def access_for(request: Request) -> Access:
    env = request.env
    return Access(
        request.hosts,
        request.ssh,
        request.policy,
        env.python,
        env.activate,
        request.transport,
        container=env.container,
    )


def function_request(launcher: Describer, mode: str, **changes: Any) -> Request:
    return launcher._request(
        ["python", "-c", "import _launchlib.rank.worker as w; w.main()", mode], mode=mode, **changes
    )


def with_nodes(launcher: Describer, request: Request, connection: Connection) -> Describer:
    """The launcher, once Slurm has granted the nodes that it asks for, if it does."""
    if not launcher.hosts._awaits_slurm:
        return launcher
    from launchlib.client.queueing import wait_for_nodes

    granted = wait_for_nodes(request, connection, launcher.echo)
    return launcher.replace(hosts=launcher.hosts._allotted(granted.job, granted.nodes))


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
        self._serves_one_job = connection is None

    def run(self, work: Runnable, *, check: bool = True, name: str | None = None) -> Result:
        with self.start(work, name=name) as job:
            return job.wait(check=check)

    def start(self, work: Runnable, *, detach: bool = False, name: str | None = None) -> Job:
        records.check_name(name)
        if callable(work):
            from launchlib.client import calls  # Commands do without cloudpickle, which is slow to import.

            calls.require_no_arguments(work)
            return self._start_call(calls.Call(work, (), {}), detach=detach, name=name)
        request = self._launcher._request(work, detach=detach)
        with self._with_nodes(request) as starter:
            if starter is not self:
                request = starter._launcher._request(work)
            command = "; ".join(map(_describe, request.roles))
            return Job(starter.launch(request, command, name=name), owns_job=True)

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """The values come straight here, and not into the job's folder, where nobody would look again."""
        from launchlib.client.calls import Call

        call = Call(fn, args, kwargs)
        with self._start_call(call, on_reply=call.take) as job:
            result = job.wait()
        return call.values(result.log_dir, result.attempts - 1, result._own_ranks())

    def _start_call(
        self, call: Call, *, detach: bool = False, name: str | None = None, on_reply: Replied | None = None
    ) -> Job:
        request = function_request(self._launcher, "call", detach=detach)
        payload = call.payload(call.read_modules())
        try:
            with self._with_nodes(request) as starter:
                if starter is not self:
                    request = function_request(starter._launcher, "call")
                return Job(starter.launch(request, call.name, payload, on_reply, name=name), owns_job=True)
        finally:
            if isinstance(payload, Parcel):  # A traceback would keep it.
                payload.close()

    @contextlib.contextmanager
    def _with_nodes(self, request: Request) -> Iterator[Starter]:
        """Another starter, if the nodes have to be queued for. Its controller holds them for one job."""
        if request.detach or not request.hosts._awaits_slurm:
            yield self
            return
        connection = Connection.to_new_controller(access_for(request), serves_one_job=True)
        try:
            starter = Starter(with_nodes(self._launcher, request, connection))
            starter._connection = connection
            yield starter
        except BaseException:
            connection.close()
            raise

    def launch(
        self,
        request: Request,
        command: str,
        payload: bytes | Parcel = b"",
        on_reply: Replied | None = None,
        watcher: Watcher | None = None,
        name: str | None = None,
    ) -> Tracker:
        """With no ``on_reply``, what a function returns is stored with the job."""
        if self._hold:
            self._hold.require_open()
        if is_submitted := bool(request.detach and request.hosts.slurm):
            from launchlib.client.queueing import require_that_it_can_be_left

            require_that_it_can_be_left(request)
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
            has_roll=not (request.hosts.share or (request.elastic and request.elastic.etcd)),
            synced=bool(request.env.sync),
            name=name and request.mask(name),
            has_values=bool(payload) and on_reply is None,
        )
        folder = records.create_folder(record.id, launcher.log_dir, request.detach)
        is_sole = self._serves_one_job or request.detach
        connection = self._connection
        if connection is None or request.detach:
            connection = Connection.to_new_controller(
                access, serves_one_job=True, journal=request.detach and not is_submitted
            )
        watcher = watcher or watcher_for(launcher.echo, record)
        tracker = Tracker(record, folder, connection, is_sole, watcher)
        tracker.replied = on_reply or tracker.replied
        wants_output = not isinstance(watcher, Silence)
        try:
            payload, ticket = connection.hand_over(payload)
            connection.ask(
                control.StartJob(
                    request=request,
                    record=record,
                    folder=folder,
                    wants_output=wants_output,
                    payload=payload,
                    ticket=ticket,
                )
            )
        except LaunchError as error:
            tracker.is_abandoned = True
            connection.close() if is_sole else tracker.finish()
            if records.is_left_running(folder) or records.is_submitted(folder):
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
