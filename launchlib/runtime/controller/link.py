"""The controller's connection to one host's agent."""

from __future__ import annotations

import asyncio
import collections
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

from launchlib.agent.spool import Spool
from launchlib.agent.wire import Channel, WireError
from launchlib.errors import HostError
from launchlib.runtime.controller.bootstrap import rank_files
from launchlib.runtime.controller.contact import Contact, Decision, Dial, Lose, Miss
from launchlib.runtime.controller.line import Line, LinkSettings, Message
from launchlib.runtime.controller.waiting import within
from launchlib.spec.hosts import Host

Listener = Callable[["Link", Message, bytes], None]

_REDIAL_SECONDS = 4.0
_ANSWER_SECONDS = 300.0
# Answers to an earlier controller's questions are replayed to one that adopts its job.
_questions = (f"{os.getpid()}.{time.time_ns()}.{number}" for number in itertools.count())


class Link:
    """``listeners`` get what the agent says about an attempt, by its id, and a "lost" message at the end."""

    def __init__(self, host: Host, settings: LinkSettings, folder: str = "") -> None:
        self.host, self.folder = host, folder
        self.is_local = settings.reach.is_local(host)
        self.contact = Contact(settings.policy, settings.reach.is_ssh(host), time.monotonic())
        self.keeps_journal = settings.journal
        self.listeners: dict[str, Listener] = {}
        self.cache: dict[str, Any] = {}
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._channel = Channel(Spool())
        self._line: Line | None = None
        self._dialling: Line | None = None
        # Closed only once the agent speaks on a newer line: until then it would take that for our death.
        self._retired: list[Line] = []
        self._redial: asyncio.Task[None] | None = None
        self._answers: dict[str, asyncio.Future[tuple[Message, bytes]]] = {}
        self._offsets: collections.deque[float] = collections.deque(maxlen=64)
        self._gone = asyncio.Event()
        self._was_reached = self._has_begun = self._has_rank_files = False

    @property
    def lost(self) -> str | None:
        return self.contact.lost

    @property
    def is_silent(self) -> bool:
        return self.contact.is_silent(time.monotonic())

    async def connect(self) -> None:
        """Start an agent, or with a ``folder`` adopt the one that an earlier controller started."""
        await self._dial(None)

    def begin(self) -> None:
        """Start to listen."""
        self._has_begun = True
        if self._line:
            self.contact.heard(time.monotonic())
            self._line.begin_reading()
        self._watch()

    def send(self, op: str, blob: bytes = b"", **fields: Any) -> None:
        if not self.lost:
            self._channel.send({"op": op, **fields}, blob)
            self._flush()

    async def ask(
        self, op: str, blob: bytes = b"", seconds: float = _ANSWER_SECONDS, **fields: Any
    ) -> Message:
        return (await self.ask_for_blob(op, blob, seconds, **fields))[0]

    async def ask_for_blob(
        self, op: str, blob: bytes = b"", seconds: float = _ANSWER_SECONDS, **fields: Any
    ) -> tuple[Message, bytes]:
        if self.lost:
            raise self._error(self.lost)
        question = next(_questions)
        future = self._answers[question] = self._loop.create_future()
        self.send(op, blob, ask=question, **fields)
        try:
            await asyncio.wait([future], timeout=seconds)
        finally:
            del self._answers[question]
        if not future.done():
            raise self._error(f"the agent gave no answer within {seconds:g} s")
        answer, blob = future.result()
        if "error" in answer:
            raise self._error(answer["error"])
        return answer, blob

    async def ask_about_files(self, op: str, fields: Message, blob: bytes) -> tuple[Message, bytes]:
        return await self.ask_for_blob(op, blob, fields=fields)

    def install_rank_files(self) -> None:
        if not self._has_rank_files:
            self._has_rank_files = True
            self.send("install", rank_files())

    def to_our_clock(self, moment: float) -> float:
        """The packet that took the least time says best how far apart the two clocks are."""
        return moment + min(self._offsets, default=0.0)

    async def close(self) -> None:
        """Have the agent clean up and exit."""
        if self._has_begun and self._line and not self.lost and not self.is_silent:
            self.contact.is_leaving = True
            self.send("leave")
            await within(self._gone.wait(), self._settings.policy.grace + 15)
        lines = self._lines()
        self.lose("the connection was closed")
        await asyncio.gather(*(line.finished for line in lines))

    def lose(self, why: str) -> None:
        self._carry_out(Lose(why))

    def _carry_out(self, decision: Decision) -> None:
        if self.lost:
            return
        if isinstance(decision, Dial):
            self._redial = asyncio.ensure_future(self._resume())
        elif isinstance(decision, Miss):
            self._dispatch({"op": "silent"}, b"")
        elif isinstance(decision, Lose):
            self.contact.lose(decision, time.monotonic())
            self._wind_up(decision.why)

    def _wind_up(self, why: str) -> None:
        for line in self._lines():
            line.close()
        self._channel.outbox.close()
        self._gone.set()
        for future in self._answers.values():
            if not future.done():
                future.set_result(({"error": why}, b""))
        for listener in list(self.listeners.values()):
            listener(self, {"op": "lost", "why": why, "since": self.contact.last_heard}, b"")

    def _lines(self) -> list[Line]:
        return list(filter(None, [self._line, self._dialling, *self._retired]))

    def _error(self, why: str) -> HostError:
        return HostError({self.host.name: why})

    async def _dial(self, timeout: float | None) -> None:
        purpose = "resume" if self._was_reached else "adopt"
        settings, policy, contact = self._settings, self._settings.policy, self.contact
        options = {"folder": self.folder, "purpose": purpose, "journal": settings.journal}
        options.update(lease=policy.lease, allowance=contact.allowance, grace=policy.grace, beat=contact.beat)
        options["delivered"] = self._channel.outbox.end - self._channel.backlog
        line = self._dialling = Line(self.host, settings, options, timeout, self._receive)
        try:
            folder = await line.opened
        except BaseException:
            line.close()
            raise
        finally:
            self._dialling = None
        if not folder or self.lost:
            line.close()
            self._carry_out(contact.found_no_agent())
            return
        if self._line:
            self._retired.append(self._line)
        self._line, self.folder = line, folder
        contact.connected(time.monotonic())
        self._channel.reconnected()
        self._was_reached = True
        if self._has_begun:
            line.begin_reading()
        self._flush(even_if_empty=True)

    def _watch(self) -> None:
        if not self.lost:
            self._carry_out(self.contact.tick(time.monotonic()))
            self._loop.call_later(self.contact.beat / 2, self._watch)

    async def _resume(self) -> None:
        try:
            await self._dial(_REDIAL_SECONDS)
        except HostError as error:
            self._carry_out(self.contact.dial_failed(error.hosts[self.host.name]))

    def _receive(self, line: Line, data: bytes, arrived: float) -> None:
        if line is not self._line or self.lost:
            return
        if not data:
            last_words = "\n".join(line.errors().strip().splitlines()[-6:])
            line.close()
            self._line = None
            self._carry_out(self.contact.hung_up(last_words))
            return
        last_clock = self._channel.peer_clock
        try:
            messages = self._channel.feed(data)
        except WireError as error:
            self._retired.append(line)
            self._line = None
            self._carry_out(self.contact.damaged(str(error)))
            return
        self.contact.heard(arrived, whole_message=bool(messages))
        while self._retired and self._channel.peer_clock != last_clock:
            self._retired.pop().close()
        if self._channel.peer_clock is not None:
            self._offsets.append(arrived - self._channel.peer_clock)
        for message, blob in messages:
            self._dispatch(message, blob)
        self._flush(even_if_empty=self.contact.owes_heartbeat(arrived))

    def _dispatch(self, message: Message, blob: bytes) -> None:
        if message["op"] == "answer":
            future = self._answers.get(message["ask"])
            if future and not future.done():
                future.set_result((message["answer"], blob))
            return
        for run, listener in list(self.listeners.items()):
            if message.get("run", run) == run:
                listener(self, message, blob)

    def _flush(self, even_if_empty: bool = False) -> None:
        while self._line and (packet := self._channel.packet(time.monotonic(), even_if_empty)):
            self._line.write(packet)
            self.contact.spoke(time.monotonic())
            even_if_empty = False
