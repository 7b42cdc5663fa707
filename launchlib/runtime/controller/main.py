"""The controller's entry point: serves its caller, and whoever attaches to one of its jobs."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from launchlib.errors import HostError, LaunchError
from launchlib.protocol import control
from launchlib.report import HostReport
from launchlib.runtime import records
from launchlib.runtime.access import Access
from launchlib.runtime.controller import strategies
from launchlib.runtime.controller.attempt import Attempt
from launchlib.runtime.controller.bootstrap import Interpreters
from launchlib.runtime.controller.client import Client
from launchlib.runtime.controller.fleet import Fleet
from launchlib.runtime.controller.line import LinkSettings
from launchlib.runtime.controller.prepare import Preparer
from launchlib.runtime.controller.reporter import Reporter
from launchlib.runtime.controller.supervisor import Outcome, Supervisor
from launchlib.runtime.controller.waiting import on_all
from launchlib.runtime.records import Record
from launchlib.spec.hosts import Host
from launchlib.stacks import Stacks
from launchlib.transport.reach import Reach

_PARENT_CHECK_SECONDS = 0.5


def main() -> None:
    incoming, outgoing = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    asyncio.run(Controller().serve(incoming, outgoing))


class Controller:
    def __init__(self) -> None:
        self._fleet: Fleet
        self._access: Access
        self._owner: Client
        self._clients: set[Client] = set()
        self._jobs: dict[str, Supervisor] = {}
        self._surveyors: list[Preparer] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._serves_one_job = False
        self._is_released = False
        self._changed = asyncio.Event()

    async def serve(self, incoming: int, outgoing: int) -> None:
        loop, parent = asyncio.get_running_loop(), os.getppid()
        self._owner = self._welcome(incoming, outgoing)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self._release, f"by {number.name} to its controller", True)

        def check_parent() -> None:
            # A child that the caller forked may hold its end of our pipe open.
            if os.getppid() != parent:
                self._owner.close()
            else:
                loop.call_later(_PARENT_CHECK_SECONDS, check_parent)

        check_parent()
        while self._jobs or not self._is_released:
            await self._changed.wait()
            self._changed.clear()
        for preparer in self._surveyors:
            await _take_back(preparer)
        if hasattr(self, "_fleet"):
            await self._fleet.close()
        await asyncio.gather(*(client.drain() for client in self._clients))
        os._exit(0)  # At once: the caller is waiting, and a thread stuck in a name look-up would never end.

    @control.Configure.handler
    async def _configure(self, client: Client, ask: control.Configure) -> None:
        access = ask.access
        if len(access.hosts) > 100:
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        reach = Reach(access.hosts, access.ssh)
        interpreters = Interpreters(sys.executable, access.python, access.activate)
        self._fleet = Fleet(
            LinkSettings(reach, interpreters, access.policy, access.ssh.connect_timeout, ask.journal)
        )
        self._access, self._serves_one_job = access, ask.serves_one_job

    @control.ConnectHosts.handler
    async def _connect(self, client: Client, ask: control.ConnectHosts) -> None:
        hosts = self._access.hosts
        await on_all(map(self._fleet.link, [hosts[hosts.share.node_rank]] if hosts.share else hosts))

    @control.StartJob.handler
    async def _start(self, client: Client, ask: control.StartJob) -> None:
        request = ask.request
        reporter = Reporter(ask.record, ask.folder, request.mask)
        reporter.followers[client] = ask.wants_output
        supervisor = Supervisor(self._fleet, reporter, request.policy, ask.payload)
        preparer = Preparer(request, self._fleet, reporter.notice)
        reporter.set_state("starting")
        strategy = supervisor.strategy = strategies.choose(supervisor, request, preparer)

        async def run() -> Outcome:
            if preparer.shipper:  # A folder that cannot be shipped is no host's fault.
                await supervisor.unless_ended(preparer.shipper.snapshot())
            return await strategy.run()

        try:
            await self._supervise(supervisor, run, preparer)
        except HostError as error:
            raise type(error)({name: request.mask(why) for name, why in error.hosts.items()}) from None

    @control.AdoptJob.handler
    async def _adopt(self, client: Client, ask: control.AdoptJob) -> None:
        folder = ask.folder
        reporter = Reporter(Record.read(folder), folder)
        reporter.followers[client] = False
        supervisor = Supervisor(self._fleet, reporter, self._access.policy)

        async def run() -> Outcome:
            if not records.is_left_running(folder):  # Only now is the lock held.
                raise records.Taken(f"another process has just seen {folder.name} to its end; try again")
            return await supervisor.adopt(self._access.hosts)

        await self._supervise(supervisor, run)

    @control.FollowJob.handler
    async def _follow(self, client: Client, ask: control.FollowJob) -> None:
        job = ask.job
        if job in self._jobs and self._jobs[job].reporter.record.outlives_controller:
            await self._jobs[job].has_begun.wait()  # Until it is adopted, it would seem to have no ranks.
        if job in self._jobs:
            self._jobs[job].reporter.followers[client] = False
            client.send(control.JobRecord(job=job, record=self._jobs[job].reporter.record))
        else:
            client.close()

    @control.StopJob.handler
    async def _stop(self, client: Client, ask: control.StopJob) -> None:
        if ask.job in self._jobs:
            self._jobs[ask.job].stop("on request" if client is self._owner else "from another process")

    @control.GetStacks.handler
    async def _stacks(self, client: Client, ask: control.GetStacks) -> Stacks:
        attempt = self._attempt_of(ask.job)
        return await attempt.stacks() if attempt else Stacks()

    @control.SignalRanks.handler
    async def _signal(self, client: Client, ask: control.SignalRanks) -> list[int]:
        attempt = self._attempt_of(ask.job)
        return await attempt.signal(ask.number, ask.ranks) if attempt else []

    @control.CallRanks.handler
    async def _call(self, client: Client, ask: control.CallRanks) -> None:
        if attempt := self._attempt_of(ask.job):
            attempt.call(ask.payload, ask.ranks)

    @control.ChangeHosts.handler
    async def _change_hosts(self, client: Client, ask: control.ChangeHosts) -> None:
        if ask.job in self._jobs:
            strategies.change_hosts(self._jobs[ask.job].strategy, ask.change, ask.hosts)

    @control.SurveyHosts.handler
    async def _survey(self, client: Client, ask: control.SurveyHosts) -> list[HostReport]:
        from launchlib.runtime.controller.survey import Survey

        preparer = Preparer(ask.request, self._fleet, lambda notice: None)
        self._surveyors.append(preparer)
        return await Survey(ask.request, self._fleet, preparer, ask.timeout).run()

    @control.DownloadFiles.handler
    async def _download(self, client: Client, ask: control.DownloadFiles) -> list[Path]:
        from launchlib.runtime.controller import errands

        hosts = self._named(ask.folders)
        return await errands.download_from(self._fleet, hosts, ask.folders, ask.pattern, ask.to)

    @control.DiscardCopies.handler
    async def _discard(self, client: Client, ask: control.DiscardCopies) -> None:
        from launchlib.runtime.controller import errands

        await errands.discard_on(self._fleet, self._named(ask.names), ask.job)

    @control.Close.handler
    async def _close(self, client: Client, ask: control.Close) -> None:
        self._release("because its connection was closed", False)

    def _attempt_of(self, job: str) -> Attempt | None:
        return self._jobs[job].current if job in self._jobs else None

    def _named(self, names: Iterable[str]) -> list[Host]:
        """An elastic job may have run on hosts that its launcher never had."""
        known = {host.name: host for host in self._access.hosts}
        return [known.get(name) or Host(name) for name in names]

    async def _supervise(
        self, supervisor: Supervisor, run: Callable[[], Awaitable[Outcome]], preparer: Preparer | None = None
    ) -> None:
        """Returns once the job has begun, and leaves it running."""
        reporter, job = supervisor.reporter, supervisor.reporter.record.id

        async def see_through() -> None:
            try:
                with self._listening(reporter.folder):
                    await supervisor.see_through(run)
                if self._serves_one_job:
                    await self._fleet.close()  # Whoever hears of the end may rely on clean hosts.
                reporter.tell(control.JobEnd(job=job, exceptions=supervisor.exceptions))
                self._is_released |= self._serves_one_job
            except Exception:
                if preparer and not supervisor.has_begun.is_set():
                    await _take_back(preparer)
                raise
            finally:
                if preparer:
                    preparer.close()
                reporter.logs.close()
                del self._jobs[job]
                self._changed.set()

        self._jobs[job] = supervisor
        task, begun = self._spawn(see_through()), asyncio.ensure_future(supervisor.has_begun.wait())
        await asyncio.wait([task, begun], return_when=asyncio.FIRST_COMPLETED)
        begun.cancel()
        if task.done():
            task.result()

    @contextlib.contextmanager
    def _listening(self, folder: Path) -> Iterator[None]:
        """Let other processes attach. The lock keeps two of them from adopting one job."""
        loop = asyncio.get_running_loop()

        def accept() -> None:
            descriptor = server.accept()[0].detach()
            self._welcome(descriptor, os.dup(descriptor))

        with contextlib.ExitStack() as undo:
            server = undo.enter_context(socket.socket(socket.AF_UNIX))
            try:
                lock = os.open(folder / "lock", os.O_WRONLY | os.O_CREAT, 0o600)
                undo.callback(os.close, lock)
                _lock(lock, folder)
                for name in ("control", "lock"):
                    undo.callback((folder / name).unlink, missing_ok=True)
                (folder / "control").unlink(missing_ok=True)
                with records.socket_path(folder) as path:
                    server.bind(path)
                server.listen()
                loop.add_reader(server, accept)
                undo.callback(loop.remove_reader, server)
            except OSError:
                pass  # A full disk, or one without sockets, costs only the attaching.
            yield

    def _welcome(self, incoming: int, outgoing: int) -> Client:
        client = Client(
            incoming, outgoing, lambda *heard: self._spawn(self._answer(*heard)), self._let_go, self._farewell
        )
        self._clients.add(client)
        return client

    async def _answer(self, client: Client, number: int | None, ask: control.Message | LaunchError) -> None:
        try:
            if isinstance(ask, LaunchError):
                raise ask
            answer = control.Answer(value=await control.HANDLERS[type(ask)](self, client, ask))
        except LaunchError as error:
            answer = control.Answer(error=error)
        except Exception:
            answer = control.Answer(
                error=LaunchError(f"launchlib's controller failed:\n{traceback.format_exc()}")
            )
        if number is not None:
            client.send(answer, number)

    def _spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        task: asyncio.Task[Any] = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _farewell(self, client: Client) -> None:
        self._clients.discard(client)
        for supervisor in self._jobs.values():
            supervisor.reporter.followers.pop(client, None)
        self._let_go(client)

    def _let_go(self, client: Client) -> None:
        if client is self._owner:
            self._release("because the process that started it ended", False)

    def _release(self, reason: str, detached_too: bool) -> None:
        if detached_too and any(each.reporter.record.outlives_controller for each in self._jobs.values()):
            os._exit(0)  # This machine is shutting down. The job runs on, and Job.attach takes it up again.
        for supervisor in self._jobs.values():
            record = supervisor.reporter.record
            if detached_too or not record.detach or record.state == "starting":
                supervisor.stop(reason)
        self._is_released = True
        self._changed.set()


async def _take_back(preparer: Preparer) -> None:
    if preparer.shipper:
        await preparer.shipper.take_back()


def _lock(descriptor: int, folder: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise records.Taken(f"another process is attaching to {folder.name}; try again") from None
    except OSError:
        pass  # Some network file systems have no locks.
