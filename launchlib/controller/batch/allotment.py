"""A submitted job's controller, from when Slurm starts the batch script until it takes the nodes back."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import shutil
import signal
import time
from pathlib import Path

import attrs

from launchlib.controller import inquest
from launchlib.controller.agents.link_set import LinkSet
from launchlib.controller.attempt import Attempt
from launchlib.controller.batch import layout
from launchlib.controller.course import AttemptEnd
from launchlib.controller.files.snapshot import ProjectSnapshot
from launchlib.controller.files.sync import Ask, Shipper
from launchlib.controller.main import Controller
from launchlib.controller.modes import one_caller
from launchlib.controller.preparing.preparer import Preparer
from launchlib.controller.reporter import Reporter
from launchlib.controller.supervisor import JobOver, Supervisor
from launchlib.controller.waiting import in_background
from launchlib.errors import LaunchError
from launchlib.failure import slurm_ends
from launchlib.failure.slurm_ends import SlurmEnd
from launchlib.jobstore import presence, records
from launchlib.jobstore.events import ENDED
from launchlib.jobstore.records import Record
from launchlib.protocol import control
from launchlib.protocol.parcel import LARGE_BYTES, Parcel
from launchlib.protocol.wire import Decoder
from launchlib.spec.access import Access
from launchlib.spec.hostfiles import parse_hosts
from launchlib.spec.slurm import MOST_RUNS, Slurm

_ROUND_SECONDS = 1.0
_LOCK_SECONDS = 600.0  # NFS takes minutes to give up the lock of a node that has failed.


def check(folder: str) -> int:
    try:
        _read_order(Path(folder))
    except LaunchError as error:
        raise SystemExit(str(error)) from None
    return 0


def run(folder: str) -> int:
    deadline = time.monotonic() + _LOCK_SECONDS
    while presence.has_controller(Path(folder)):  # That of the last run, on a node that Slurm has lost.
        if time.monotonic() > deadline:
            raise SystemExit("the controller of the job's last run still holds its folder")
        time.sleep(_ROUND_SECONDS)
    if Record.read(Path(folder)).state in ENDED:
        return 0
    return asyncio.new_event_loop().run_until_complete(_BatchController().run(Path(folder)))


def _read_order(folder: Path) -> control.RunInAllocation:
    [parts] = Decoder(bytes).feed((folder / layout.ORDER).read_bytes())
    order = control.decode(*parts)[1]
    if isinstance(order, LaunchError):
        raise order
    assert isinstance(order, control.RunInAllocation)
    return order


class _Placed(Shipper):
    """The project was shipped to the login host, whose copy the nodes see."""

    async def snapshot(self) -> ProjectSnapshot:
        if not os.path.isdir(self._folder):
            raise LaunchError(
                f"the nodes do not see the project in {self._folder}. A detached job needs a folder that "
                "they share with the login host; set XDG_CACHE_HOME there to one"
            )
        return ProjectSnapshot()

    async def ship_to(self, host: str, ask: Ask) -> str:
        return self._folder


class _BatchController(Controller):
    """It has no caller but those who attach."""

    async def run(self, folder: Path) -> int:
        order, record = _read_order(folder), Record.read(folder)
        asked, job = order.request.hosts, os.environ["SLURM_JOB_ID"]
        assert asked.slurm
        nodes = [host.name for host in parse_hosts([os.environ["SLURM_JOB_NODELIST"]])]
        allotted = asked._allotted(job, nodes)
        request = attrs.evolve(order.request, hosts=attrs.evolve(allotted, slurm=None))
        stored = Access.from_dict(record.access)
        self._set_up(attrs.evolve(stored, hosts=request.hosts), journal=False, serves_one_job=True)
        reporter = Reporter(record, folder, self._link_set.settings.scribe, request.mask)
        reporter.set_hosts(attrs.evolve(allotted, slurm=attrs.evolve(asked.slurm, login=None)))
        supervisor = _Requeuing(self._link_set, reporter, job, asked.slurm, is_elastic=bool(request.elastic))
        preparer = Preparer(request, self._link_set, reporter.notice)
        preparer.shipper = _Placed(order.shipped, record.id, reporter.notice) if order.shipped else None
        strategy = supervisor.strategy = one_caller.choose(supervisor, request, preparer)

        async def see_through() -> AttemptEnd:
            await supervisor.take_over()
            return await strategy.run()

        loop = asyncio.get_running_loop()
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            loop.add_signal_handler(number, supervisor.warned, number.name)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, supervisor.signalled, number.name)
        with in_background(supervisor.make_rounds()):
            await self._supervise(supervisor, see_through, preparer)
            await self._serve_until_released()
        if reporter.record.state in ENDED:
            shutil.rmtree(folder / layout.KIT, ignore_errors=True)
        return int(reporter.record.state not in ("succeeded", "waiting"))


class _Requeuing(Supervisor):
    """Gives the job back to the queue, in place of a verdict, if Slurm has cut it short."""

    hears_late_warnings = True

    def __init__(
        self, link_set: LinkSet, reporter: Reporter, job: str, slurm: Slurm, is_elastic: bool
    ) -> None:
        folder, record = reporter.folder, reporter.record
        policy = Access.from_dict(record.access).policy
        call = Parcel(os.open(folder / layout.PAYLOAD, os.O_RDONLY))
        super().__init__(
            link_set, reporter, policy, call if call.size >= LARGE_BYTES else call.read(0, call.size)
        )
        self.last_attempt = record.attempt if record.plan else -1
        self._job, self._slurm, self._is_elastic = job, slurm, is_elastic
        self._restarts = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
        self._time_limits, self._spent = 0, 0.0  # In earlier runs. Time in the queue does not count.
        self._fenced_at = 0.0  # When the last run's ranks have given their controller up, as a Unix time.
        with contextlib.suppress(FileNotFoundError):
            progress = json.loads((folder / layout.PROGRESS).read_bytes())
            self._time_limits, self._spent, self._fenced_at = progress
        self._fence_seconds = policy.lease + policy.grace + _ROUND_SECONDS
        self._began = time.monotonic()
        self._deadline = self._began + (policy.timeout or float("inf")) - self._spent
        self._marks: set[str] = set()
        self._is_warned = False
        self._last_call: tuple[Attempt, asyncio.Task[None]] | None = None
        self._deciding: asyncio.Task[tuple[SlurmEnd | None, str | None]] | None = None

    async def take_over(self) -> None:
        reporter, was_cut_off = self.reporter, self.reporter.record.state != "waiting"
        self.has_begun.set()  # Nobody is there to be told of an error, so it is the job's failure.
        reporter.set_state("starting")
        if was_cut_off:
            found = slurm_ends.ending(self._job, (await self._output_of_runs())[-2], None)
            reporter.notice(f"{found or f'Slurm job {self._job} lost its first node'}; it was requeued")
        if self._restarts >= MOST_RUNS:
            raise LaunchError(f"Slurm has started job {self._job} {MOST_RUNS} times, so it is given up")
        reporter.notice(f"Slurm job {self._job} runs on {os.environ['SLURM_JOB_NODELIST']}")
        await self._read_marks()
        if (left := min(self._fenced_at - time.time(), self._fence_seconds)) > 0:
            reporter.notice(f"waiting {left:.0f} s, until the last run's ranks are gone (Policy.lease)")
            await self.unless_ended(asyncio.sleep(left))
        if self.is_stopping.is_set():
            raise JobOver

    async def make_rounds(self) -> None:
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            await self._flush()
            await self._read_marks()

    def warned(self, signal: str) -> None:
        """SIGTERM is the only warning of a preemption. But it also stops the peers of a rank that failed."""
        attempt = self.current
        if signal != "SIGTERM":
            self._is_warned = True
            super().warned(signal)
            return
        is_last_call = attempt and (attempt.course.evidence.lost_hosts or self.is_stopping.is_set())
        if attempt and is_last_call and not (self._last_call and self._last_call[0] is attempt):
            self._last_call = attempt, asyncio.ensure_future(self.stop_requests.make_once(signal))

    def signalled(self, name: str) -> None:
        """SIGKILL may come before the ranks have had their grace, so the job is requeued first."""
        self._is_warned = True
        self.stop(f"by {name} to its controller")
        self._deciding = self._deciding or asyncio.ensure_future(self._decide(None))

    async def _why_lost(self, attempt: Attempt) -> SlurmEnd | None:
        found = await super()._why_lost(attempt)
        needs_others = found and found.why == "node failure" and not self._is_elastic
        return attrs.evolve(found, is_final=True) if found and needs_others else found

    async def _settle(self, outcome: AttemptEnd) -> None:
        await self._read_marks()
        was_cut_short = (
            self._is_warned and outcome.was_told_to_stop and layout.REQUEST_STOP not in self._marks
        )
        is_done = outcome.has_succeeded and not was_cut_short
        if not (self._deciding or is_done or layout.STOP in self._marks):
            near = (
                SlurmEnd(self._job, "time limit", "the ranks were warned, and left")
                if outcome.has_succeeded
                else None
            )
            self._deciding = asyncio.ensure_future(self._decide(self.slurm_end or near))
        found, why_not = await self._deciding if self._deciding else (None, "")
        await self._flush()  # Whoever reads the record may rely on whole logs.
        if found and why_not is None and not (is_done or self._marks):
            self.reporter.notice(str(found) if found.why == "requeued" else f"{found}; it was requeued")
            self.reporter.set_state("waiting")
            return
        if layout.STOP in self._marks:
            self._stop_reason, self.slurm_end = "on request", None
            outcome = outcome if is_done or outcome.began_in_a_rank else AttemptEnd(stacks=outcome.stacks)
        elif found and not is_done:
            self.slurm_end, outcome = found, inquest.explained(outcome, found)
            outcome = attrs.evolve(outcome, remarks=[why_not] if why_not else [])
        self._conclude(outcome)
        if found and why_not is None:
            await self.reporter.saved()
            await inquest.run_here(["scancel", "--quiet", self._job])

    async def _decide(self, otherwise: SlurmEnd | None) -> tuple[SlurmEnd | None, str | None]:
        """Why Slurm ends this run, if it does; and why the job is not requeued, or None if it is."""
        standing = await inquest.standing_soon(self._job, inquest.run_here)
        found = slurm_ends.ending(self._job, (await self._output_of_runs())[-1], standing)
        if not (found and found.is_final):
            found = otherwise
        elif found.why == "requeued" and otherwise and otherwise.why == "node failure":
            found = attrs.evolve(otherwise, is_final=True)  # With slurmd gone, only srun has said why.
        if not found or found.why in ("cancelled", "memory", "unexplained") or not found.is_final:
            return found, ""
        self._time_limits += found.why == "time limit"
        # On a node that Slurm cannot reach, it kills nothing.
        fenced_at = time.time() + self._fence_seconds if found.why in ("node failure", "requeued") else 0
        spent = self._spent + time.monotonic() - self._began
        progress = json.dumps([self._time_limits, spent, fenced_at]).encode()
        with contextlib.suppress(OSError):
            await asyncio.to_thread(records.replace, self.reporter.folder / layout.PROGRESS, progress)
        if found.why == "requeued" or (standing and standing.restarts > self._restarts):
            return found, None
        if self._marks:
            return found, ""
        if self._time_limits > self._slurm.requeues or not self._slurm.requeues:
            return found, f"It was not requeued, since Slurm(requeues={self._slurm.requeues}) allows no more."
        code, _, complaint = await inquest.run_here(["scontrol", "requeue", self._job])
        return found, f"Slurm would not requeue it: {complaint.strip()}" if code else None

    async def _output_of_runs(self) -> list[str]:
        output = b""
        with contextlib.suppress(OSError):
            output = await asyncio.to_thread((self.reporter.folder / layout.OUTPUT).read_bytes)
        return ["", *output.decode(errors="replace").split(layout.RUN_BEGINS)]

    async def _read_marks(self) -> None:
        """By listing the folder: NFS may remember for a minute that one name was missing."""
        with contextlib.suppress(OSError):
            names = await self.link_set.settings.scribe.do(lambda: os.listdir(self.reporter.folder))
            new = {layout.STOP, layout.REQUEST_STOP}.intersection(names) - self._marks
            self._marks |= new
            if layout.STOP in new:
                self.stop("on request")
            if layout.REQUEST_STOP in new:
                self.stop_requests.insist()

    async def _flush(self) -> None:
        """Other machines see a file on NFS grow only then."""
        self.link_set.settings.scribe.then(lambda: None, durably=True)
        await self.reporter.saved()
