"""Hosts that each run a share of a job tell each other how it went, and so name the same cause."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from launchlib.controller.modes.share_peers import SharePeer
from launchlib.failure import Failure, causes
from launchlib.protocol.shares import Alarm, BetweenShares, ShareEnd, ShareEnds
from launchlib.stacks import Stack

_UNEXPLAINED = Failure(reason="the job failed on another host, whose output says why")
_MOST_FAILURES = 16  # Of one host.


class ShareVerdict:
    """The first node has every other as a peer, and passes on what it hears. The others have only it.

    ``pass_on`` gets each message that is no alarm, and says whether more will follow.
    """

    def __init__(
        self,
        names: Sequence[str],
        own: int,
        peers: Mapping[int, SharePeer],
        pass_on: Callable[[int, BetweenShares | None], bool],
    ) -> None:
        self.alarm = asyncio.Event()
        self._names, self._own, self._peers, self._pass_on = names, own, peers, pass_on
        self._reports: dict[int, ShareEnd] = {}
        self._failed: dict[int, None] = {}  # In the order in which the first node heard of them.
        self._absent_by_first_node: Sequence[dict[str, Any]] = []
        self._listening = asyncio.gather(*map(self._listen, peers))

    def raise_alarm(self, node: int | None = None) -> None:
        self._failed.setdefault(self._own if node is None else node)
        if not self.alarm.is_set():
            self.alarm.set()
            self._tell(Alarm())

    def report(
        self, failures: Sequence[Failure], timed_out: bool = False, stacks: Iterable[Stack] = ()
    ) -> None:
        """How this node's share ended. The first word counts."""
        if self._own not in self._reports:
            own = [found.to_dict() for found in failures[:_MOST_FAILURES]]
            failed = {(found.role, found.rank) for found in failures}
            idle = causes.not_waiting(s for s in stacks if (s.role, s.rank) not in failed)[:_MOST_FAILURES]
            shown = [attrs.asdict(stack) for stack in idle]
            self._note({"node": self._own, "failures": own, "timed_out": timed_out, "stacks": shown})
            if self._own:
                self._tell(ShareEnds(reports=[self._reports[self._own]]))

    async def wait(self) -> None:
        """Until every peer has had its last word, or is lost."""
        await asyncio.shield(self._listening)

    async def close(self) -> None:
        if self._own == 0:
            reports: list[ShareEnd] = [{**report, "stacks": []} for report in self._failure_reports()]
            self._tell(ShareEnds(reports=reports, absent=self._absent()))
        self._listening.cancel()
        await asyncio.gather(self._listening, return_exceptions=True)

    def result(self) -> tuple[list[Failure], bool]:
        """The job's failures with the cause first, and whether that is a timeout."""
        found = self._failures()
        if not found:
            return [_UNEXPLAINED] if self.alarm.is_set() else [], False
        cause, *others = causes.choose(list(found), (Stack(**stack) for stack in self._absent()))
        return [cause, *others], found.get(cause, False)

    def _failures(self) -> dict[Failure, bool]:
        """Each once, and whether its host had run out of time."""
        found: dict[Failure, bool] = {}
        for report in self._failure_reports():
            for fields in report["failures"]:
                found.setdefault(causes.reopened(Failure._from_dict(fields)), report["timed_out"])
        return found

    def _absent(self) -> Sequence[dict[str, Any]]:
        """Stacks of ranks that others may have waited for in vain. The first node's choice holds for all."""
        if self._own or not causes.only_timed_out(list(self._failures())):
            return self._absent_by_first_node
        stacks = [stack for report in self._reports.values() for stack in report.get("stacks", ())]
        return stacks[:_MOST_FAILURES]

    def _failure_reports(self) -> list[ShareEnd]:
        return [self._reports[node] for node in self._failed if node in self._reports]

    def _note(self, report: ShareEnd) -> None:
        self._reports[report["node"]] = report
        if report["failures"]:
            self.raise_alarm(report["node"])

    def _tell(self, message: BetweenShares) -> None:
        for peer in self._peers.values():
            peer.send(message)

    async def _listen(self, node: int) -> None:
        while True:
            if isinstance(message := await self._peers[node].receive(), Alarm):
                self.raise_alarm(node)
            elif not self._pass_on(node, message):
                break
        if isinstance(message, ShareEnds):
            if self._own:  # The first node's order holds for all.
                self._failed = dict.fromkeys([*(r["node"] for r in message.reports), *self._failed])
                self._absent_by_first_node = message.absent
            for report in message.reports:
                self._note(report)
        else:
            name = self._names[node]
            lost = Failure(reason=f"the host {name} was lost: its launchlib ended or is cut off", host=name)
            self._note({"node": node, "failures": [lost.to_dict()], "timed_out": False, "stacks": []})
