"""What a caller's controller does about jobs in Slurm's queue. It follows one at most."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from launchlib.controller.agents.login_host import LoginHost
from launchlib.controller.batch.liaison import Liaison
from launchlib.controller.batch.mirror import Mirror
from launchlib.controller.batch.submission import Submission
from launchlib.controller.caller import CallerEnd
from launchlib.controller.waiting import within
from launchlib.errors import HostError, LaunchError
from launchlib.jobstore.events import Event, Notice, Output
from launchlib.jobstore.receipts import Receipt
from launchlib.protocol import control

_FOR_ITS_CONTROLLER = (
    *(control.RequestStop, control.GetStacks, control.Diagnose, control.GetLongestWait),
    *(control.SignalRanks, control.Debug, control.ChangeHosts),
)


class QueueDesk:
    """``on_end`` is called once the job that it follows has ended."""

    def __init__(self, login: LoginHost, caller: CallerEnd, on_end: Callable[[], object]) -> None:
        self._login, self._caller, self._on_end = login, caller, on_end
        self._liaison: Liaison | None = None
        self._following: asyncio.Task[None] | None = None
        self._called_off = asyncio.Event()
        self._busy = asyncio.Lock()  # With what must not be left half done.

    async def submit(self, ask: control.StartJob) -> None:
        def notice(text: str, warning: bool = False) -> None:
            event = Notice(ask.request.mask(text), warning)
            self._caller.send(control.JobEvent(job=ask.record.id, event=event))

        def is_wanted(event: Event) -> bool:
            return not isinstance(event, Output) or (ask.wants_output and not self._caller.is_behind)

        submission = Submission(self._login, ask, self._caller.call_in(ask), notice)
        async with self._busy:
            try:
                await within(submission.furnish(), math.inf, self._called_off)
                if self._called_off.is_set():
                    raise LaunchError("the job was called off before it was queued")
                receipt = await submission.submit()
            except Exception:
                await submission.take_back()
                raise
            self._liaison = Liaison(self._login, ask.folder, receipt, self._caller.send)
        if self._login.remarks:
            notice(self._login.remarks, warning=True)
        self._follow(self._liaison, is_wanted)

    async def attach(self, folder: Path) -> None:
        liaison = self._liaison = self._liaison_of(folder)
        try:
            await liaison.look()
        except HostError as error:
            sequel = f"\nThe job was left as it is. What has been copied of its logs so far is in {folder}"
            raise type(error)({name: why + sequel for name, why in error.hosts.items()}) from None
        self._follow(liaison, None)

    async def refresh(self, folders: Sequence[Path]) -> None:
        """Slurm is asked once about all that are in its queue."""
        code, listed, _ = await self._login.run(["squeue", "--noheader", "--me", "--format=%i %T %r"])
        rows = (line.split(" ", 2) for line in listed.splitlines() if not code)
        queue = {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}
        for folder in folders:
            await self._liaison_of(folder).look(fetches=False, queue=queue)

    async def remove(self, folder: Path) -> None:
        receipt = Receipt.read(folder)
        if receipt and receipt.origin:
            await Mirror(self._login, receipt.origin, folder).remove()

    async def pass_on(self, ask: control.ControlMessage) -> tuple[Any] | None:
        """The answer, or None if the question is to be answered as for a job with no ranks."""
        if isinstance(ask, control.StopJob):
            self._called_off.set()
            async with self._busy:
                if self._liaison:
                    await self._liaison.stop()
            return (None,)
        if self._liaison and isinstance(ask, _FOR_ITS_CONTROLLER):
            return await self._liaison.ask(ask)
        return None

    async def close(self) -> None:
        self._called_off.set()
        async with self._busy:
            if self._liaison:
                self._liaison.close()
            if self._following:
                self._following.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await self._following

    def _liaison_of(self, folder: Path) -> Liaison:
        receipt = Receipt.read(folder)
        assert receipt
        return Liaison(self._login, folder, receipt, self._caller.send)

    def _follow(self, liaison: Liaison, is_wanted: Callable[[Event], bool] | None) -> None:
        self._caller.send(control.JobRecord(job=liaison.record.id, record=liaison.record))
        self._following = asyncio.ensure_future(liaison.follow(is_wanted))
        self._following.add_done_callback(lambda _: self._on_end())
