"""The controller's connection to one host's agent."""

from __future__ import annotations

import asyncio
import itertools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from launchlib.controller.agents.bootstrap import rank_files
from launchlib.controller.agents.contact import Contact, Dial, Lose, Miss, Move
from launchlib.controller.agents.courier import Courier
from launchlib.controller.agents.line import Line, LinkSettings
from launchlib.controller.agents.pace import Pace
from launchlib.controller.agents.throttle import Throttle
from launchlib.controller.waiting import within
from launchlib.errors import HostError
from launchlib.protocol import orders
from launchlib.protocol.parcel import Parcel
from launchlib.protocol.reports import Answered, Farewell, Hearing, HostNews, LinkLost, LinkSilent, RunNews
from launchlib.protocol.spool import Spool
from launchlib.protocol.wire import Channel, WireError
from launchlib.spec.hosts import Host

if TYPE_CHECKING:
    from launchlib.protocol.shapes import BootOptions

T = TypeVar("T")
Listener = Callable[["Link", HostNews], None]

_SLEEP_SECONDS = 3.0
_ANSWER_SECONDS = 300.0
# Answers to an earlier controller's questions are replayed to one that adopts its job.
_questions = (f"{os.getpid()}.{time.time_ns()}.{number}" for number in itertools.count())


class Link:
    """``listeners`` get what the agent says about an attempt, by its id, and ``LinkLost`` at the end."""

    def __init__(self, host: Host, settings: LinkSettings, folder: str = "", discard: str = "") -> None:
        self.host, self.folder, self.discard = host, folder, discard
        self.machine = ""  # Its own name, for a host whose address may lead to any of several.
        self.is_local = settings.reach.is_local(host)
        self.contact = Contact(
            settings.policy, settings.reach.is_redialled(host), time.monotonic(), bool(settings.reach.relay)
        )
        self.keeps_journal = settings.journal
        self.listeners: dict[str, Listener] = {}
        self.cache: dict[str, Any] = {}
        self.last_words = ""  # Of the stream that has ended.
        self._settings, self._version = settings, orders.VERSION
        self._loop = asyncio.get_running_loop()
        self.courier = Courier()
        self._opening_hatch: asyncio.Task[None] | None = None
        self._channel, self._throttle = Channel(Spool()), Throttle(self.contact.beat)
        self._pace = Pace(settings.scribe, settings.journal, self._logged)
        self._line: Line | None = None
        self._dialling: Line | None = None
        # Closed only once the agent speaks on a newer line: until then it may take that for our death.
        self._retired: list[Line] = []
        self._redial: asyncio.Task[None] | None = None
        self._answers: dict[str, asyncio.Future[Answered]] = {}
        self._gone = asyncio.Event()
        self._epoch = time.time() - time.monotonic()
        self._was_reached = self._has_begun = self._has_rank_files = False

    @property
    def lost(self) -> str | None:
        return self.contact.lost.why if self.contact.lost else None

    @property
    def is_silent(self) -> bool:
        return self.contact.is_silent(time.monotonic())

    async def connect(self) -> None:
        """Start an agent, or with a ``folder`` adopt the one that an earlier controller started."""
        await self._dial(None)

    def begin(self) -> None:
        """Start to listen."""
        self._has_begun = True
        self.contact.begin(time.monotonic())
        if self._line:
            self._line.begin_reading()
        self._watch()

    def send(self, order: orders.Order[Any]) -> None:
        if not self.lost and self.knows(order):
            self._channel.send(*order.taken_apart())
            self._flush()

    def call(
        self, order: orders.PassCall, payload: bytes | Parcel, on_progress: Callable[[int, int], object]
    ) -> None:
        if not self.lost:
            ready = self.courier.take(order, payload, on_progress)
            self.send(ready) if ready else self._flush()

    def knows(self, order: orders.Order[Any]) -> bool:
        """An agent of version 1 would die of an order that it does not know. Later ones refuse it."""
        return self._version > 1 or order.is_in_version_1

    async def ask(self, order: orders.Order[T], seconds: float = _ANSWER_SECONDS) -> T:
        if self.lost or not self.knows(order):
            raise self._error(self.lost or f"its agent is from launchlib 0.1.0, which lacks {order.op}")
        number = next(_questions)
        future = self._answers[number] = self._loop.create_future()
        self.send(order.asked(number))
        try:
            await asyncio.wait([future], timeout=seconds)
        finally:
            del self._answers[number]
        if not future.done():
            raise self._error(f"the agent gave no answer within {seconds:g} s")
        answered = future.result()
        if answered.error is not None:
            raise self._error(answered.error)
        answer: T = answered.value
        return answer

    def install_rank_files(self) -> None:
        if not self._has_rank_files:
            self._has_rank_files = True
            self.send(orders.InstallRankFiles(blob=rank_files()))

    async def open_hatch(self) -> None:
        if self.is_local and not self.keeps_journal:  # A journal has to hold the values themselves.
            self._opening_hatch = self._opening_hatch or asyncio.ensure_future(
                self.courier.open_hatch(self.ask)
            )
            await asyncio.shield(self._opening_hatch)

    async def close(self) -> None:
        """Have the agent clean up and exit."""
        if self._has_begun and not self.lost and not self.is_silent:
            self.contact.is_leaving = True
            self.send(orders.Leave())
            await within(self._gone.wait(), self._settings.policy.grace + 15)
        lines = self._lines()
        self.lose("the connection was closed")
        await asyncio.gather(*(line.finished for line in lines))

    def lose(self, why: str) -> None:
        self._carry_out(Lose(why))

    def ended(self) -> None:
        self._carry_out(self.contact.ended())

    def _carry_out(self, decision: Move) -> None:
        if self.lost:
            return
        if isinstance(decision, Dial):
            self._redial = asyncio.ensure_future(self._resume(decision))
        elif isinstance(decision, Miss):
            self._dispatch(LinkSilent())
        elif isinstance(decision, Lose):
            self.contact.lose(decision, time.monotonic())
            self._wind_up(decision.why)

    def _wind_up(self, why: str) -> None:
        for line in self._lines():
            line.close()
        self._channel.outbox.close()
        self.courier.close()
        self._gone.set()
        for number in self._answers:
            self._dispatch(Answered(ask=number, error=why))
        self._dispatch(LinkLost(why=why, since=self.contact.last_heard))

    def _lines(self) -> list[Line]:
        return list(filter(None, [self._line, self._dialling, *self._retired]))

    def _error(self, why: str) -> HostError:
        return HostError({self.host.name: why})

    async def _dial(self, dial: Dial | None) -> None:
        settings, policy, contact = self._settings, self._settings.policy, self.contact
        options: BootOptions = {
            "version": orders.VERSION,
            "folder": self.folder,
            "discard": "" if self.folder else self.discard,
            "machine": self.machine,
            "purpose": "resume" if self._was_reached else "adopt",
            "journal": settings.journal,
            "delivered": self._channel.outbox.end - self._channel.backlog,
            "lease": policy.lease,
            "allowance": contact.allowance,
            "grace": policy.grace,
            "beat": contact.beat,
            "is_redialled": contact.is_redialled,
        }
        line = self._dialling = Line(self.host, settings, options, dial, self._receive)
        try:
            booted = await line.opened
        except BaseException:
            line.close()
            raise
        finally:
            self._dialling = None
        if not booted.folder or self.lost:
            line.close()
            self._carry_out(contact.found_no_agent())
            return
        if self._line:
            self._retire(self._line)
        self._line, self.folder, self._version = line, booted.folder, booted.version
        contact.connected(time.monotonic())
        self._channel.reconnected()
        self._throttle = Throttle(contact.beat)
        self._was_reached = True
        if self._has_begun:
            line.begin_reading()
        self._flush(even_if_empty=True)

    def _retire(self, line: Line) -> None:
        while (
            self._retired and self.contact.is_redialled
        ):  # Logins to an agent that is stuck must not pile up.
            self._retired.pop().close()
        self._retired.append(line)

    def _watch(self) -> None:
        if self.lost:
            return
        last, self._epoch = self._epoch, time.time() - time.monotonic()
        if self._epoch - last > _SLEEP_SECONDS:
            self.contact.slept()
        if since := self._throttle.jammed_since(time.monotonic()):
            self.contact.jammed(since)
        self._carry_out(self.contact.tick(time.monotonic()))
        self._loop.call_later(self.contact.beat / 2, self._watch)

    async def _resume(self, dial: Dial) -> None:
        line, why = self._line, f"no agent answered within {dial.seconds:.0f} s"
        try:
            await within(self._dial(dial), dial.seconds)
        except HostError as error:
            why = error.hosts[self.host.name]
        if self._line is None or self._line is line:
            self._carry_out(self.contact.dial_failed(why, time.monotonic()))

    def _receive(self, line: Line, data: bytes, arrived: float) -> None:
        if line is not self._line or self.lost:
            return
        if not data:
            self.last_words = line.errors()
            last_words = "\n".join(self.last_words.strip().splitlines()[-6:])
            line.close()
            self._line = None
            self._carry_out(self.contact.hung_up(last_words, arrived))
            return
        last_clock = self._channel.peer_clock
        try:
            messages = self._channel.feed(data)
        except WireError as error:
            self._retire(line)
            self._line = None
            self._carry_out(self.contact.damaged(str(error), arrived))
            return
        self.contact.heard(arrived, self._channel.peer_clock, whole_message=bool(messages))
        self._throttle.heard(self._channel.acknowledged, arrived)
        while self._retired and self._channel.peer_clock != last_clock:
            self._retired.pop().close()
        for parts in messages:
            self._dispatch(HostNews.from_parts(*parts))
        self._pace.taken(self._channel.received)
        self.contact.is_held_back = self._pace.is_holding_back
        self._flush(even_if_empty=self.contact.owes_heartbeat(arrived))

    def _logged(self, offset: int) -> None:
        if self.keeps_journal:
            self.send(orders.Forget(offset=offset))
        if not self.lost:
            self._flush()

    def _dispatch(self, news: HostNews) -> None:
        if isinstance(news, Answered):
            future = self._answers.get(news.ask)
            if future and not future.done():
                future.set_result(news)
            return
        if isinstance(news, Farewell):
            self.ended()
        elif isinstance(news, Hearing):
            self.contact.told_of(news)
        for run, listener in list(self.listeners.items()):
            if not isinstance(news, RunNews) or news.run == run:
                listener(self, news)

    def _stamp(self) -> float:
        return self.contact.stamp(time.monotonic())

    def _flush(self, even_if_empty: bool = False) -> None:
        channel, throttle = self._channel, self._throttle
        channel.accepts_until = self._pace.limit(awaits_answer=bool(self._answers))
        channel.window, channel.packet_bytes = throttle.window, throttle.packet_bytes
        while self._line:
            while channel.outbox.end - channel.sent < channel.packet_bytes and (
                order := self.courier.next_order(channel.packet_bytes)
            ):
                channel.send(*order.taken_apart())
            if not (packet := channel.packet(self._stamp(), even_if_empty)):
                return
            self._line.write(packet)
            self.contact.spoke(now := time.monotonic())
            throttle.sent(channel.sent, channel.acknowledged, now)
            even_if_empty = False
