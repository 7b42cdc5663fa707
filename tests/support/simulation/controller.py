"""A controller: its links, and the loop of its attempts."""

import functools
import math

from launchlib import Elastic, Failure
from launchlib.controller.agents.contact import Dial, Lose
from launchlib.controller.course import Abandon, AttemptEnd, Look, Tell
from launchlib.elastic.rules import GiveUp, Rules, Start, State, Stop
from launchlib.protocol import orders, reports
from launchlib.stacks import Stacks

from ..attempts import process
from .hosts import Agent
from .world import Actor, Channel, Connection

_process = functools.cache(process)


class Link:
    """After controller/agents/link.py. With an ``agent``, it adopts that."""

    def __init__(self, controller, host, agent=None):
        self.controller, self.world, self.host, self.agent = controller, controller.world, host, agent
        self.machine, self.channel = self.world.machines[host], Channel()
        self.contact = controller.contact_class(self.world.policy, True, controller.now)
        self.answers, self.is_up, self.has_given_up = {}, False, False
        self._connection = self._dialling = None
        self._is_adopting = agent is not None
        if agent:
            self.contact.outlasts_silence = True
            self._begin()
        else:
            self._dial(Dial(30))

    def send(self, order):
        if not self.contact.lost:
            self.channel.outbox.append(order)
            self._flush()

    def carry_out(self, move):
        if self.contact.lost or not move:
            return
        self.world.note("link to", self.host, move)
        if isinstance(move, Dial):
            self._dial(move)
        elif isinstance(move, Lose):
            self.contact.lose(move, self.controller.now)
            self.hang_up()
            self.controller.hear(self, reports.LinkLost(why=move.why, since=self.contact.last_heard))

    def hang_up(self):
        for connection in filter(None, [self._connection, self._dialling]):
            connection.down.send(None)
        self._connection = self._dialling = None

    def _begin(self):
        self.is_up = True
        self.contact.begin(self.controller.now)
        self._watch()
        self.controller.wake()

    def _watch(self):
        if not self.contact.lost and self.controller.links.get(self.host, self) is self:
            self.carry_out(self.contact.tick(self.controller.now))
            self.controller.later(self.contact.beat / 2, self._watch)

    def _dial(self, dial):
        world, connection = self.world, Connection(self.world, self.host)
        self._dialling = connection
        connection.up.actor, connection.down.actor = self.controller, self.machine
        connection.up.receive = lambda packet: self._read(connection, packet)
        connection.down.receive = lambda packet: packet == "log in" and self._boot(connection)
        self.controller.later(dial.seconds, self._fail, connection, "timed out")

        def greet():
            if world.until("refuse", self.host, world.time):
                self.controller.do(self._fail, connection, "Connection refused")
            elif connection is self._dialling:
                self.machine.connections.append(connection)
                self.controller.later(world.dice.uniform(0.1, 0.5), connection.down.send, "log in")

        world.at(world.arrival(self.host, "delay down", world.time, retry=1.0), greet)

    def _boot(self, connection):
        """On the host."""
        agent = self.agent or Agent(self.machine)
        is_there = agent.is_alive or agent.keeps_journal or agent is not self.agent
        connection.up.send([agent if is_there else None])
        if is_there:
            agent.connect(connection, self.contact, self._is_adopting)

    def _fail(self, connection, why):
        if connection is self._dialling:
            connection.down.send(None)
            self._dialling = None
            self.carry_out(self.contact.dial_failed(why, self.controller.now) if self.is_up else Lose(why))

    def _booted(self, connection, agent):
        self._dialling = None
        if not agent:
            self.carry_out(self.contact.found_no_agent())
            return
        self.hang_up()
        self._connection, self.agent, self._is_adopting = connection, agent, False
        self.channel.sent = self.channel.acknowledged
        self.contact.connected(self.controller.now)
        self._flush()
        if not self.is_up:
            self._begin()

    def _read(self, connection, packet):
        now = self.controller.now
        if connection is self._dialling:
            self._booted(connection, *packet) if packet else self._fail(connection, "it hung up")
        elif connection is self._connection and packet is None:
            self._connection = None
            self.carry_out(self.contact.hung_up("", now))
        elif connection is self._connection:
            self.contact.heard(now, packet[0])
            for news in self.channel.feed(packet):
                if isinstance(news, reports.Farewell):
                    self.carry_out(self.contact.ended())
                elif isinstance(news, reports.Hearing):
                    self.contact.told_of(news)
                self.has_given_up |= isinstance(news, reports.Terminated)
                self.controller.hear(self, news)
            if self.contact.owes_heartbeat(now):
                self._flush()

    def _flush(self):
        if self._connection:
            now = self.controller.now
            self._connection.down.send(self.channel.packet(self.contact.stamp(now)))
            self.contact.spoke(now)


class Controller(Actor):
    """After supervisor.py and modes/one_caller.py. Its generators yield the time until which they wait."""

    def __init__(self, world, contact_class, course_class):
        super().__init__(world, 0.0)
        self.contact_class, self._course_class = contact_class, course_class
        self.verdict = self.run = self.course = None
        self.links, self.members = {}, {}
        self._is_stopped = self._may_be_adopted = self._is_stopping = False
        self._done, self._alarm, self._job = set(), math.inf, self._make_attempts()
        self.wake()

    def suffer(self, fault):
        self.world.note("controller:", fault.kind, "until", fault.end)
        if fault.kind in ("stall", "sleep") and fault.end > self.stalls_until:
            asleep = fault.end - max(self.world.time, self.stalls_until)
            self.stalls_until = fault.end
            if fault.kind == "sleep":
                self.epoch -= asleep
                for link in self.links.values():
                    link.contact.slept()
        elif fault.kind == "stop":
            self._is_stopped = True
            if self.course:
                self.course.is_job_stopped = True
            self.wake()
        elif fault.kind == "kill controller" and self._job:
            self._job = self.course = None
            for link in self.links.values():
                link.carry_out(Lose("killed"))
            if self._may_be_adopted:
                self.world.at(fault.end, self.do, self._adopt)
            else:
                self.verdict = "killed"

    def hear(self, link, news):
        course = self.course if self.members.get(link.host) is link else None
        if isinstance(news, reports.Answered):
            link.answers[news.ask] = news
            if course and any(order is news.ask for order in link.channel.outbox):
                course.answered(link.host, news.ask, news.answer)
        elif course and getattr(news, "run", self.run) == self.run:
            if isinstance(news, reports.Exited) and not news.code:
                self._done.add((news.role, news.rank))
            if isinstance(news, reports.SawEnd):
                self.members[news.host].carry_out(self.members[news.host].contact.ended())
            for step in course.hear(link.host, news, self.now):
                self.members[step.host].send(step.order)
        self.wake()

    def wake(self):
        self._set_alarm(self.world.time)

    def _set_alarm(self, time):
        if time < self._alarm:
            self._alarm = time
            self.world.at(time, self.do, self._step, time)

    def _step(self, alarm):
        if alarm == self._alarm:
            self._alarm = math.inf
            try:
                until = next(self._job) if self._job else math.inf
            except StopIteration as end:
                self.world.note("verdict:", end.value)
                self.verdict, self._job = end.value, None
                for link in self.links.values():
                    link.send(orders.Leave())
            else:
                self._set_alarm(until - self.epoch + 1e-6)

    def _usable(self):
        for host in self.world.schedule.hosts:
            old = self.links.get(host)
            if old is None or (old.contact.lost and self.now > old.contact.last_heard + 1):
                self.links[host] = Link(self, host)
        return [
            h
            for h, link in self.links.items()
            if link.is_up and not link.contact.lost and not link.has_given_up
        ]

    def _make_attempts(self):
        schedule, state, outcome = self.world.schedule, State(), AttemptEnd()
        hosts, restarts = schedule.hosts, schedule.policy.restarts
        rules = Rules.fixed(len(hosts), restarts)
        if schedule.is_elastic:
            rules = Rules.elastic(Elastic(f"1:{min(2, len(hosts))}", settle=1), restarts)
        while len(self._usable()) < len(hosts) and self.now < 1:
            yield 1

        def decide():
            nonlocal state
            usable = self._usable()
            state, decision = rules.decide(state, usable if schedule.is_elastic else hosts, self.now)
            return decision

        while not (outcome.has_succeeded or outcome.is_inconclusive or self._is_stopped):
            decision = decide()
            if isinstance(decision, GiveUp):
                return "failed"
            if not isinstance(decision, Start):
                self._may_be_adopted = False
                yield min(decision.until or math.inf, self.now + 1)
                continue
            has_restart = state.failures < restarts
            watch = (lambda: isinstance(decide(), Stop)) if schedule.is_elastic else None
            outcome = yield from self._attempt(decision, has_restart, watch)
            self.world.note("attempt", decision.attempt, [*map(str, outcome.failures)], outcome.lost)
            if not outcome.has_succeeded:
                state = outcome.accounted(rules, state, self.now)
        return _verdict(outcome, self._is_stopped)

    def _attempt(self, start, has_restart, watch):
        run, links = str(start.attempt), {host: self.links[host] for host in start.members}
        self._may_be_adopted = False
        opening = orders.OpenRun(run=run)
        for link in links.values():
            link.send(opening)
        ready_at = self.now + self.world.dice.uniform(0, 3)
        while self.now < ready_at or not all(opening in k.answers or k.contact.lost for k in links.values()):
            yield max(ready_at, self.now + 1)
        if unfit := [h for h, k in links.items() if k.contact.lost or k.answers[opening].error]:
            for link in links.values():
                link.send(orders.CloseRun(run=run))
            return AttemptEnd(failures=[Failure(reason="it cannot start")], lost=dict.fromkeys(unfit, 0.0))
        course = self._begin(run, links)
        self._done, self._is_stopping, may_move = set(), False, bool(watch or self.world.policy.restarts)
        launches = [
            orders.Launch(run=run, number=rank, may_move=may_move, process={"host": host, "service": False})
            for rank, host in enumerate(links)
        ]
        yield from self._go_through(course.launch(launches, self.world.schedule.is_detached), watch)
        if self.world.schedule.is_detached:
            self._may_be_adopted = True
            yield from self._go_through(
                course.enrol() if watch or has_restart else course.detach(links), watch
            )
        return (yield from self._follow(has_restart, watch))

    def _adopt(self):
        def follow():
            course = self._begin(self.run, self.links)
            course.recall(self._done, self._is_stopping)
            yield from self._go_through(course.detach(self.links))
            return _verdict((yield from self._follow(False)), self._is_stopped)

        agents = {host: link.agent for host, link in self.members.items()}
        self.links = {}
        self.links.update({host: Link(self, host, agent) for host, agent in agents.items()})
        self._job = follow()
        self._step(self._alarm)

    def _begin(self, run, links):
        self.run, self.members = run, dict(links)
        processes = [_process(host, rank) for rank, host in enumerate(links)]
        contacts = {host: link.contact for host, link in links.items()}
        self.course = self._course_class(run, processes, contacts, self.world.policy, math.inf, self.now)
        self.course.is_job_stopped = self._is_stopped
        return self.course

    def _follow(self, has_restart, watch=None):
        course = self.course
        yield from self._go_through(course.follow(), watch)
        self._is_stopping = not course.has_succeeded
        yield from self._go_through(course.end(has_restart))
        self.course = None
        outcome = course.outcome(str)
        for host in course.evidence.lost_hosts:
            self.members[host].send(orders.Leave())
            self.members[host].carry_out(Lose("the connection was closed"))
        return outcome

    def _go_through(self, stage, watch=None):
        course = self.course
        course.now = self.now
        for step in stage:
            if isinstance(step, Tell):
                self.members[step.host].send(step.order)
            elif isinstance(step, Look):
                course.saw_stacks(Stacks(), self.now)
            elif isinstance(step, Abandon):
                self.members[step.host].carry_out(Lose(step.why))
            elif watch and not course.is_called_off and self._has_news() and watch():
                course.is_called_off = True
            else:
                yield min(step.until, self.now + 2) if watch else step.until
            course.now = self.now

    def _has_news(self):
        """While all is well, the rules would only say so."""
        links = self.links.values()
        is_full = len(self.members) == min(2, len(links))
        return not is_full or any(link.contact.lost or link.has_given_up for link in links)


def _verdict(outcome, is_stopped):
    if outcome.has_succeeded or outcome.is_inconclusive:
        return "succeeded" if outcome.has_succeeded else "inconclusive"
    return "stopped" if is_stopped else "failed"
