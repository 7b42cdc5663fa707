"""Which ranks of an attempt sit in pdb, and whose debugger has each."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence

from launchlib.controller.agents.link import Link
from launchlib.controller.reporter import Reporter
from launchlib.display.markup import inert
from launchlib.errors import LaunchError
from launchlib.jobstore.events import Notice, RankPaused
from launchlib.planning.process import Process
from launchlib.protocol import control, orders, reports
from launchlib.stacks import name_ranks

_UNATTENDED_SECONDS = 1.0
_GONE: tuple[str, str | None, bool] = ("", None, True)


class Pauses:
    def __init__(
        self,
        attempt: int,
        run: str,
        processes: Sequence[Process],
        links: Mapping[str, Link],
        reporter: Reporter,
    ) -> None:
        self._attempt, self._run, self._reporter = attempt, run, reporter
        self._processes, self._links = processes, links
        self._paused: dict[tuple[str, int], RankPaused] = {}
        self._visits: dict[tuple[str, int], tuple[object, str]] = {}
        self._reminder: asyncio.TimerHandle | None = None

    def news(self) -> control.JobPauses:
        paused = [event for _, event in sorted(self._paused.items())]
        waiting = [event for event in paused if (event.role, event.rank) not in self._visits]
        return control.JobPauses(job=self._reporter.record.id, paused=paused, waiting=waiting)

    def hear(self, host: str, news: reports.Paused) -> None:
        key = news.role, news.rank
        self._paused.pop(key, None)
        if news.where:
            self._paused[key] = RankPaused(self._attempt, host, *key, inert(news.where))
        self._tell()
        if news.where:
            self._reporter.publish(self._paused[key])

    async def carry_out(self, caller: object, ask: control.Debug) -> tuple[str, str | None, bool]:
        key, visit = (ask.role, ask.rank), (caller, ask.visit)
        if ask.action in ("take", "break in") and self._link_of(*key):
            if self._visits.setdefault(key, visit) != visit and ask.action == "break in":
                raise LaunchError(
                    f"another debugger has {name_ranks(ask.role, [ask.rank])}; leave that first"
                )
            self._tell()
        link = self._link_of(*key)
        if link is None or self._visits.get(key) != visit:
            return _GONE
        order = orders.DebugRank(
            run=self._run, role=ask.role, rank=ask.rank, action=ask.action, line=ask.line
        )
        text, prompt, is_over = _GONE
        try:
            if answer := await link.ask(order):
                text, prompt, is_over = answer
        finally:
            if is_over and self._visits.get(key) == visit:
                self._end_visit(key)
        return text, prompt, is_over

    def see_off(self, caller: object) -> None:
        for key in [key for key, (owner, _) in self._visits.items() if owner is caller]:
            self._end_visit(key)

    def close(self) -> None:
        if self._paused or self._visits:
            self._paused, self._visits = {}, {}
            self._tell()

    def _end_visit(self, key: tuple[str, int]) -> None:
        del self._visits[key]
        leave = orders.DebugRank(run=self._run, role=key[0], rank=key[1], action="leave")
        if (link := self._link_of(*key)) and link.knows(leave):
            link.send(leave)
        self._tell()

    def _link_of(self, role: str, rank: int) -> Link | None:
        return next(
            (self._links[p.host] for p in self._processes if p.role == role and rank in p.ranks), None
        )

    def _tell(self) -> None:
        self._reporter.tell(self.news())
        if self._reminder:
            self._reminder.cancel()
        if self._paused and not self._visits:
            self._reminder = asyncio.get_running_loop().call_later(_UNATTENDED_SECONDS, self._remind)

    def _remind(self) -> None:
        first, *others = self.news().waiting
        also = [event.rank for event in others if event.role == first.role]
        text = (
            f"{name_ranks(first.role, [first.rank])} on {first.host} waits at a breakpoint in {first.where}"
            + (f"; also waiting: {name_ranks(first.role, also)}" if also else "")
            + f". For the prompt, call debug() or run `launchlib debug {self._reporter.record.id}`"
        )
        self._reporter.publish(Notice(text, warning=True))
