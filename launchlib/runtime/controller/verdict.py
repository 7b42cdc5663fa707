"""Hosts that each run a share of a job tell each other how it went, and so name the same cause."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence

import attrs

from launchlib import failure
from launchlib.failure import Failure
from launchlib.runtime.controller.line import Message
from launchlib.runtime.controller.meeting import Peer

_UNEXPLAINED = Failure(reason="the job failed on another host, whose output says why")
_MOST_FAILURES = 16  # Of one host.


class Verdict:
    """The first node has every other as a peer, and passes on what it hears. The others have only it."""

    def __init__(self, names: Sequence[str], own: int, peers: Mapping[int, Peer]) -> None:
        self.alarm = asyncio.Event()
        self._names, self._own, self._peers = names, own, peers
        self._reports: dict[int, Message] = {}
        self._failed: dict[int, None] = {}  # In the order in which the first node heard of them.
        self._listening = asyncio.gather(*map(self._listen, peers))

    def raise_alarm(self, node: int | None = None) -> None:
        """Ahead of the report, so that all the ranks have their grace at the same time."""
        self._failed.setdefault(self._own if node is None else node)
        if not self.alarm.is_set():
            self.alarm.set()
            self._tell({"op": "alarm"})

    def report(self, failures: Sequence[Failure], timed_out: bool = False) -> None:
        """How this node's share ended. The first word counts."""
        if self._own not in self._reports:
            own = [found.to_dict() for found in failures[:_MOST_FAILURES]]
            self._note({"node": self._own, "failures": own, "timed_out": timed_out})
            if self._own:
                self._tell({"op": "reports", "reports": [self._reports[self._own]]})

    async def wait(self) -> None:
        """Until every peer has had its last word, or is lost."""
        await asyncio.shield(self._listening)

    async def close(self) -> None:
        if self._own == 0:
            self._tell({"op": "reports", "reports": self._failure_reports()})
        self._listening.cancel()
        await asyncio.gather(self._listening, return_exceptions=True)

    def result(self) -> tuple[list[Failure], bool]:
        """The job's failures with the cause first, and whether that is a timeout."""
        found = [
            (_judged(Failure._from_dict(fields)), report["timed_out"])
            for report in self._failure_reports()
            for fields in report["failures"]
        ]
        if not found:
            return [_UNEXPLAINED] if self.alarm.is_set() else [], False
        found.sort(key=lambda item: item[0].is_consequence)
        (cause, timed_out), *rest = found
        others = [other for other, _ in rest if other != cause and not _is_engine_giving_up(other)]
        return [attrs.evolve(cause, is_consequence=False), *others], timed_out

    def _failure_reports(self) -> list[Message]:
        return [self._reports[node] for node in self._failed if node in self._reports]

    def _note(self, report: Message) -> None:
        self._reports[report["node"]] = report
        if report["failures"]:
            self.raise_alarm(report["node"])

    def _tell(self, message: Message) -> None:
        for peer in self._peers.values():
            peer.send(message)

    async def _listen(self, node: int) -> None:
        while (message := await self._peers[node].receive()).get("op") == "alarm":
            self.raise_alarm(node)
        if message:
            if self._own:  # The first node's order holds for all.
                self._failed = dict.fromkeys([*(r["node"] for r in message["reports"]), *self._failed])
            for report in message["reports"]:
                self._note(report)
        else:
            name = self._names[node]
            lost = Failure(reason=f"the host {name} was lost: its launchlib ended or is cut off", host=name)
            self._note({"node": node, "failures": [lost.to_dict()], "timed_out": False})


def _judged(found: Failure) -> Failure:
    """A host calls its first failure the cause, though it may only have noticed another host's."""
    is_reaction = _is_engine_giving_up(found) or failure.blames_a_peer(found.traceback, found.tail)
    return attrs.evolve(found, is_consequence=found.is_consequence or is_reaction)


def _is_engine_giving_up(found: Failure) -> bool:
    return found.rank is None and found.role is not None and found.signal is None
