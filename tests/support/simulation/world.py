"""The clock, and a network that behaves as TCP does."""

import collections
import heapq
import itertools
import math
import random

HORIZON = 5000.0
_FIRST_RETRY = 0.2


class Violation(Exception):
    """The invariant's name, and what happened."""


class World:
    def __init__(self, schedule, trace):
        self.schedule, self.policy, self.trace = schedule, schedule.policy, trace
        self.dice = random.Random(f"world {schedule.seed}")
        self.time = 0.0
        self.machines = {}
        self.completed = {}  # The hosts whose rank did all its work, by attempt.
        self._events, self._order = [], itertools.count()
        self._spans = collections.defaultdict(list)
        for fault in schedule.faults:
            for host in fault.hosts:
                self._add_spans(host, fault)

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def run(self, is_over):
        """Says whether it came to an end."""
        for look in range(5, int(HORIZON), 5):
            while self._events and self._events[0][0] < look:
                self.time, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
            if is_over():
                return True
        return False

    def note(self, *words):
        if self.trace:
            self.trace(f"{self.time:8.3f}", *words)

    def until(self, kind, host, time):
        """When the fault that holds at ``time`` ends; or 0."""
        for start, end in self._spans.get((kind, host), ()):
            if start <= time < end:
                return end
        return 0.0

    def arrival(self, host, direction, time, retry=_FIRST_RETRY):
        """Each retry of a lost packet comes twice as late."""
        while self.until("cut", host, time):
            time, retry = time + retry, 2 * retry
        return max(time, self.until(direction, host, time)) + 0.02

    def _add_spans(self, host, fault):
        spans = [(fault.start, fault.end)]
        if fault.kind == "flap":  # It is back for a moment now and then.
            gaps = sorted(self.dice.uniform(fault.start, fault.end) for _ in range(4))
            spans = zip([fault.start, *(gap + 0.5 for gap in gaps)], [*gaps, fault.end], strict=True)
        is_cut = fault.kind in ("partition", "flap", "power cut")
        self._spans["cut" if is_cut else fault.kind, host] += spans


class Actor:
    """A machine with a clock of its own. Nothing happens on it while it stalls."""

    def __init__(self, world, epoch):
        self.world, self.epoch, self.stalls_until = world, epoch, 0.0
        self._backlog = collections.deque()

    @property
    def now(self):
        return self.world.time + self.epoch

    def later(self, seconds, action, *arguments):
        self.world.at(self.world.time + seconds, self.do, action, *arguments)

    def do(self, action, *arguments):
        self._backlog.append((action, arguments))
        self._catch_up()

    def _catch_up(self):
        """In order, also if one stall ran into the next."""
        while self._backlog and self.world.time >= self.stalls_until:
            action, arguments = self._backlog.popleft()
            action(*arguments)
        if self._backlog:
            self.world.at(self.stalls_until, self._catch_up)


class Wire:
    """One direction of a connection. What is sent arrives in order, even after its sender has closed it."""

    def __init__(self, world, host, direction):
        self.world, self.host, self.direction = world, host, direction
        self.actor = self.receive = None
        self._last = 0.0

    def send(self, packet):
        """None is the end."""
        if self._last < math.inf:
            arrival = self.world.arrival(self.host, self.direction, max(self.world.time, self._last - 0.02))
            self._last = max(self._last, arrival)  # Rounding must not let it overtake.
            self.world.at(self._last, self._deliver, packet)

    def swallow(self):
        self._last, self.receive = math.inf, None

    def reset(self):
        """Its receiver is told at once."""
        if self.receive:
            self.actor.do(self.receive, None)
        self.swallow()

    def _deliver(self, packet):
        if self.receive:
            self.actor.do(self.receive, packet)


class Connection:
    def __init__(self, world, host):
        self.down, self.up = Wire(world, host, "delay down"), Wire(world, host, "delay up")


class Channel:
    """Numbered messages, as in protocol/wire.py."""

    def __init__(self):
        self.outbox = []
        self.sent = self.acknowledged = self.received = 0

    def packet(self, clock):
        start, self.sent = self.sent, len(self.outbox)
        return clock, self.received, start, self.outbox[start:]

    def feed(self, packet):
        _, acknowledged, start, messages = packet
        self.acknowledged = max(self.acknowledged, acknowledged)
        fresh = messages[self.received - start :]
        self.received += len(fresh)
        return fresh
