"""The controller's entry point: serves its caller, and whoever attaches to one of its jobs."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from launchlib.controller.agents.link_set import LinkSet
from launchlib.controller.attempt import Attempt
from launchlib.controller.caller import CallerEnd
from launchlib.controller.course import AttemptEnd
from launchlib.controller.door import open_door
from launchlib.controller.modes import in_pool, one_caller
from launchlib.controller.modes.slot_queue import SlotQueue
from launchlib.controller.preparing.preparer import Preparer
from launchlib.controller.reporter import Reporter
from launchlib.controller.supervisor import Supervisor
from launchlib.controller.waiting import on_all
from launchlib.errors import HostError, LaunchError
from launchlib.failure.diagnosis import Diagnosis
from launchlib.jobstore import presence, records
from launchlib.jobstore.events import Notice
from launchlib.jobstore.records import Record
from launchlib.protocol import control, orders
from launchlib.protocol.parcel import Hatch
from launchlib.report import HostReport
from launchlib.spec.access import Access
from launchlib.spec.hosts import Host
from launchlib.spec.slots import Stock
from launchlib.spec.slurm import Standing
from launchlib.stacks import Stacks

if TYPE_CHECKING:
    from launchlib.controller.agents.slurm_nodes import SlurmNodes
    from launchlib.controller.batch.desk import QueueDesk

_PARENT_CHECK_SECONDS = 0.5
_OPEN_MAX_OF_A_MAC = 10240  # It refuses its own hard limit, which is infinite.


def main() -> None:
    incoming, outgoing = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    bytes(1 << 22)  # Once glibc has freed so large a block, it reuses its heap for smaller ones.
    asyncio.run(Controller().serve(incoming, outgoing))


class Controller:
    def __init__(self) -> None:
        self._link_set: LinkSet
        self._nodes: SlurmNodes
        self._desk: QueueDesk | None = None
        self._slots: SlotQueue
        self._access: Access
        self._owner: CallerEnd
        self._clients: set[CallerEnd] = set()
        self._jobs: dict[str, Supervisor] = {}
        self._surveyors: list[Preparer] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._unanswered_starts = 0  # A job may be over before its caller has heard that it began.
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
        await self._serve_until_released()
        if hasattr(self, "_nodes") and (job := self._nodes.login.uncancelled):
            text = (
                f"the cancel of Slurm job {job} is still outstanding, since Slurm or the login host does not "
                f"answer. The login host keeps trying; make sure later with `squeue -j {job}`"
            )
            self._owner.send(control.JobEvent(job="", event=Notice(text, warning=True)))
        await asyncio.gather(*(caller.drain() for caller in self._clients))
        os._exit(0)  # At once: the caller is waiting, and a thread stuck in a name look-up would never end.

    async def _serve_until_released(self) -> None:
        while self._jobs or self._unanswered_starts or not self._is_released:
            await self._changed.wait()
            self._changed.clear()
        if self._desk:
            await self._desk.close()
        for preparer in self._surveyors:
            await _take_back(preparer)
        if hasattr(self, "_link_set"):
            self._slots.close()
            await self._link_set.close()

    @control.Configure.handler
    async def _configure(self, caller: CallerEnd, ask: control.Configure) -> None:
        if ask.hatch is not None:
            caller.hatch = Hatch(socket.socket(fileno=ask.hatch))
        self._set_up(ask.access, ask.journal, ask.serves_one_job)

    def _set_up(self, access: Access, journal: bool, serves_one_job: bool) -> None:
        if len(access.hosts) > 100 or sys.platform == "darwin":  # A Mac begins with 256.
            _allow_many_files()
        if access.hosts.slurm:
            from launchlib.controller.agents.slurm_nodes import SlurmNodes

            self._link_set = self._nodes = SlurmNodes(access, journal)
        else:
            self._link_set = LinkSet(access, journal)
        self._slots = SlotQueue(self._link_set)
        self._access, self._serves_one_job = access, serves_one_job

    @control.LookAtQueue.handler
    async def _look_at_queue(self, caller: CallerEnd, ask: control.LookAtQueue) -> Standing:
        standing = await self._nodes.look()
        if standing.nodes and not self._is_released:
            hosts = self._access.hosts._allotted(standing.job, standing.nodes)
            self._access = attrs.evolve(self._access, hosts=hosts)
            self._nodes.occupy(hosts)
        return standing

    @control.ConnectHosts.handler
    async def _connect(self, caller: CallerEnd, ask: control.ConnectHosts) -> None:
        hosts = self._access.hosts
        await on_all(map(self._link_set.link, [hosts[hosts.share.node_rank]] if hosts.share else hosts))

    @control.StartJob.handler
    async def _start(self, caller: CallerEnd, ask: control.StartJob) -> None:
        request = ask.request
        if request.detach and request.hosts.slurm:
            await self._open_desk().submit(ask)
            return
        reporter = Reporter(ask.record, ask.folder, self._link_set.settings.scribe, request.mask)
        reporter.followers[caller] = ask.wants_output
        supervisor = Supervisor(self._link_set, reporter, request.policy, caller.call_in(ask))
        preparer = Preparer(request, self._link_set, reporter.notice)
        strategy = supervisor.strategy = (
            in_pool.InPool(supervisor, request, preparer, self._slots)
            if request.pool
            else one_caller.choose(supervisor, request, preparer)
        )

        async def run() -> AttemptEnd:
            reporter.set_state("starting")  # Only now, or a reader would find a job with no controller.
            if request.detach and (error := await reporter.saved()):
                raise records.cannot_be_found_again(ask.folder, error)
            if preparer.shipper:  # A folder that cannot be shipped is no host's fault.
                await supervisor.unless_ended(preparer.shipper.snapshot())
            return await strategy.run()

        try:
            await self._supervise(supervisor, run, preparer)
        except HostError as error:
            raise type(error)({name: request.mask(why) for name, why in error.hosts.items()}) from None

    @control.AdoptJob.handler
    async def _adopt(self, caller: CallerEnd, ask: control.AdoptJob) -> None:
        folder = ask.folder
        reporter = Reporter(Record.read(folder), folder, self._link_set.settings.scribe)
        reporter.followers[caller] = False
        supervisor = Supervisor(self._link_set, reporter, self._access.policy)

        async def run() -> AttemptEnd:
            if not records.is_left_running(folder):  # Only now is the lock held.
                raise presence.Taken(f"another process has just seen {folder.name} to its end; try again")
            return await supervisor.adopt(self._access.hosts)

        await self._supervise(supervisor, run)

    @control.FollowSubmitted.handler
    async def _follow_submitted(self, caller: CallerEnd, ask: control.FollowSubmitted) -> None:
        await self._open_desk().attach(ask.folder)

    @control.RefreshSubmitted.handler
    async def _refresh_submitted(self, caller: CallerEnd, ask: control.RefreshSubmitted) -> None:
        await self._open_desk().refresh(ask.folders)

    @control.RemoveSubmitted.handler
    async def _remove_submitted(self, caller: CallerEnd, ask: control.RemoveSubmitted) -> None:
        await self._open_desk().remove(ask.folder)

    @control.FollowJob.handler
    async def _follow(self, caller: CallerEnd, ask: control.FollowJob) -> None:
        job = ask.job
        if job in self._jobs and self._jobs[job].reporter.record.outlives_controller:
            await self._jobs[job].has_begun.wait()  # Until it is adopted, it would seem to have no ranks.
        if job in self._jobs:
            self._jobs[job].reporter.followers[caller] = False
            caller.send(control.JobRecord(job=job, record=self._jobs[job].reporter.record))
            if attempt := self._attempt_of(job):
                caller.send(attempt.pauses.news())
        else:
            caller.close()

    @control.StopJob.handler
    async def _stop(self, caller: CallerEnd, ask: control.StopJob) -> None:
        if ask.job in self._jobs:
            self._jobs[ask.job].stop("on request" if caller is self._owner else "from another process")

    @control.RequestStop.handler
    async def _request_stop(self, caller: CallerEnd, ask: control.RequestStop) -> bool:
        return ask.job in self._jobs and await self._jobs[ask.job].stop_requests.make(ask.ranks)

    @control.StopAfterStep.handler
    async def _stop_after_step(self, caller: CallerEnd, ask: control.StopAfterStep) -> int | None:
        return await self._jobs[ask.job].stop_requests.after_step(ask.ranks) if ask.job in self._jobs else 0

    @control.GetStacks.handler
    async def _stacks(self, caller: CallerEnd, ask: control.GetStacks) -> Stacks:
        attempt = self._attempt_of(ask.job)
        return await attempt.stacks() if attempt else Stacks()

    @control.Diagnose.handler
    async def _diagnose(self, caller: CallerEnd, ask: control.Diagnose) -> Diagnosis | None:
        attempt = self._attempt_of(ask.job)
        return await attempt.diagnose(ask.gave_up) if attempt else None

    @control.GetLongestWait.handler
    async def _longest_wait(self, caller: CallerEnd, ask: control.GetLongestWait) -> float:
        attempt = self._attempt_of(ask.job)
        return await attempt.longest_wait() if attempt else 0.0

    @control.SignalRanks.handler
    async def _signal(self, caller: CallerEnd, ask: control.SignalRanks) -> list[int]:
        attempt = self._attempt_of(ask.job)
        return await attempt.signal(ask.number, ask.ranks, ask.role) if attempt else []

    @control.CallRanks.handler
    async def _call(self, caller: CallerEnd, ask: control.CallRanks) -> None:
        try:
            payload = caller.call_in(ask)
        except OSError as error:  # Nobody waits for an answer to this question.
            self._jobs[ask.job].stop(f"because its controller could not take a call: {error}")
            return
        if attempt := self._attempt_of(ask.job):
            attempt.call(payload, ask.ranks)

    @control.WithdrawCall.handler
    async def _withdraw(self, caller: CallerEnd, ask: control.WithdrawCall) -> None:
        if attempt := self._attempt_of(ask.job):
            attempt.withdraw_call()

    @control.Debug.handler
    async def _debug(self, caller: CallerEnd, ask: control.Debug) -> tuple[str, str | None, bool]:
        attempt = self._attempt_of(ask.job)
        return await attempt.pauses.carry_out(caller, ask) if attempt else ("", None, True)

    @control.AbortSessionGroups.handler
    async def _abort_groups(self, caller: CallerEnd, ask: control.AbortSessionGroups) -> None:
        if attempt := self._attempt_of(ask.job):
            for link in attempt.links.values():
                link.send(orders.AbortRankGroups(run=attempt.run, recovery=ask.recovery))

    @control.ChangeHosts.handler
    async def _change_hosts(self, caller: CallerEnd, ask: control.ChangeHosts) -> None:
        if ask.job in self._jobs:
            one_caller.change_hosts(self._jobs[ask.job].strategy, ask.change, ask.hosts)

    @control.SurveyHosts.handler
    async def _survey(self, caller: CallerEnd, ask: control.SurveyHosts) -> list[HostReport]:
        from launchlib.controller.preparing.survey import Survey

        preparer = Preparer(ask.request, self._link_set, lambda notice: None)
        self._surveyors.append(preparer)
        return await Survey(ask.request, self._link_set, preparer, ask.timeout).run()

    @control.TakeStock.handler
    async def _take_stock(
        self, caller: CallerEnd, ask: control.TakeStock
    ) -> tuple[tuple[Stock, ...], dict[str, str]]:
        _allow_many_files()  # Each job that waits holds a few.
        preparer = Preparer(ask.request, self._link_set, lambda notice: None)
        try:
            return await in_pool.take_stock(ask.request, preparer)
        finally:
            await _take_back(preparer)
            preparer.close()

    @control.UpdateCopies.handler
    async def _update_copies(self, caller: CallerEnd, ask: control.UpdateCopies) -> list[str]:
        strategy = self._jobs[ask.job].strategy if ask.job in self._jobs else None
        if not (isinstance(strategy, one_caller.FixedHosts) and strategy.preparer.shipper):
            raise LaunchError(f"job {ask.job} has ended, or has shipped no folder")
        return await strategy.preparer.shipper.update()

    @control.DownloadFiles.handler
    async def _download(self, caller: CallerEnd, ask: control.DownloadFiles) -> list[Path]:
        from launchlib.controller.files import on_hosts

        hosts = self._named(ask.folders)
        return await on_hosts.download_from(self._link_set, hosts, ask.folders, ask.pattern, ask.to)

    @control.DiscardCopies.handler
    async def _discard(self, caller: CallerEnd, ask: control.DiscardCopies) -> None:
        from launchlib.controller.files import on_hosts

        await on_hosts.discard_on(self._link_set, self._named(ask.names), ask.job)

    @control.Close.handler
    async def _close(self, caller: CallerEnd, ask: control.Close) -> None:
        self._release("because its connection was closed", False)

    def _open_desk(self) -> QueueDesk:
        from launchlib.controller.batch.desk import QueueDesk

        self._desk = QueueDesk(self._nodes.login, self._owner, lambda: self._release("", False))
        return self._desk

    def _attempt_of(self, job: str) -> Attempt | None:
        return self._jobs[job].current if job in self._jobs else None

    def _named(self, names: Iterable[str]) -> list[Host]:
        """An elastic job may have run on hosts that its launcher never had."""
        known = {host.name: host for host in self._access.hosts}
        return [known.get(name) or Host(name) for name in names]

    async def _supervise(
        self,
        supervisor: Supervisor,
        run: Callable[[], Awaitable[AttemptEnd]],
        preparer: Preparer | None = None,
    ) -> None:
        """Returns once the job has begun, and leaves it running."""
        reporter, job = supervisor.reporter, supervisor.reporter.record.id

        scribe = self._link_set.settings.scribe

        def visit(descriptor: int) -> None:
            self._welcome(descriptor, os.dup(descriptor))

        async def see_through() -> None:
            try:
                async with open_door(reporter.folder, scribe, visit), contextlib.aclosing(reporter):
                    await reporter.open()
                    await supervisor.see_through(run)
                if self._serves_one_job:
                    await self._link_set.close()  # Whoever hears of the end may rely on clean hosts.
                reporter.tell(control.JobEnd(job=job, exceptions=supervisor.exceptions))
                self._is_released |= self._serves_one_job
            except Exception:
                if preparer and not supervisor.has_begun.is_set():
                    await _take_back(preparer)
                raise
            finally:
                if preparer:
                    preparer.close()
                del self._jobs[job]
                self._changed.set()

        self._jobs[job] = supervisor
        task, begun = self._spawn(see_through()), asyncio.ensure_future(supervisor.has_begun.wait())
        self._unanswered_starts += 1
        try:
            await asyncio.wait([task, begun], return_when=asyncio.FIRST_COMPLETED)
            begun.cancel()
            if task.done():
                task.result()
            await reporter.saved()  # The caller may hand the job's id to another process at once.
        finally:
            self._unanswered_starts -= 1
            self._changed.set()

    def _welcome(self, incoming: int, outgoing: int) -> CallerEnd:
        caller = CallerEnd(
            incoming, outgoing, lambda *heard: self._spawn(self._answer(*heard)), self._let_go, self._farewell
        )
        self._clients.add(caller)
        return caller

    async def _answer(
        self, caller: CallerEnd, number: int | None, ask: control.ControlMessage | LaunchError
    ) -> None:
        try:
            if isinstance(ask, LaunchError):
                raise ask
            passed = await self._desk.pass_on(ask) if self._desk else None
            value = passed[0] if passed else await control.HANDLERS[type(ask)](self, caller, ask)
            answer = control.Answer(value=value)
        except LaunchError as error:
            answer = control.Answer(error=error)
        except Exception:
            answer = control.Answer(
                error=LaunchError(f"launchlib's controller failed:\n{traceback.format_exc()}")
            )
        if number is not None:
            caller.send(answer, number)

    def _spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        task: asyncio.Task[Any] = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _farewell(self, caller: CallerEnd) -> None:
        self._clients.discard(caller)
        for supervisor in self._jobs.values():
            supervisor.reporter.followers.pop(caller, None)
            if supervisor.current:
                supervisor.current.pauses.see_off(caller)
        self._let_go(caller)

    def _let_go(self, caller: CallerEnd) -> None:
        if caller is self._owner:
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


def _allow_many_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = max(soft, min(hard, _OPEN_MAX_OF_A_MAC)) if sys.platform == "darwin" else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
