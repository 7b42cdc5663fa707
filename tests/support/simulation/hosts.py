"""A host, its agent and its ranks."""

import math

from launchlib.agent.lease import Lease, Roll
from launchlib.protocol import orders, reports

from ..attempts import exited
from .world import Actor, Channel, Violation


class Machine(Actor):
    def __init__(self, world, name):
        super().__init__(world, world.dice.uniform(0, 1000))
        self.name, self.agents, self.ranks, self.connections = name, [], [], []

    def suffer(self, fault):
        self.world.note(self.name, fault.kind, "until", fault.end)
        agents = [agent for agent in self.agents if agent.is_alive]
        if fault.kind == "stall":
            self.stalls_until = max(self.stalls_until, fault.end)
            self.world.at(self.stalls_until + 0.001, self.check_for_overlap)
        elif fault.kind == "crash rank":
            for rank in list(self.ranks):
                self.do(rank.exit, 1, "ValueError: bad batch")
        elif fault.kind == "terminate agent":
            for agent in agents:
                self.do(agent.terminate)
        elif fault.kind == "kill agent":
            for agent in agents:
                self.do(agent.die)
        elif fault.kind.startswith(("reset", "black hole", "power cut")):
            self._break_connections(fault.kind)
        if fault.kind == "power cut":
            for agent in self.agents:
                agent.die(at_once=True)
            for rank in list(self.ranks):
                rank.exit(-9)
            self.epoch = -self.world.time

    def check_for_overlap(self):
        """A whole machine that is paused has a moment to notice."""
        if self.world.time >= self.stalls_until:
            for rank in self.ranks:
                if int(rank.run) < max(map(int, self.world.completed)):
                    raise Violation("overlap", f"attempt {rank.run} still runs on {self.name}")

    def _break_connections(self, kind):
        while self.connections:
            connection = self.connections.pop()
            (connection.up.reset if kind in ("reset controller", "reset both") else connection.up.swallow)()
            (connection.down.reset if kind in ("reset host", "reset both") else connection.down.swallow)()


class Rank:
    def __init__(self, agent, order):
        self.agent, self.machine, self.run = agent, agent.machine, order.run
        self.number, self.may_move, self.is_stopped = order.number, order.may_move, False
        world = self.world = self.machine.world
        self.machine.ranks.append(self)
        world.completed.setdefault(self.run, set())
        for machine in world.machines.values():
            machine.check_for_overlap()
        work = world.schedule.work if self.run == "0" else world.policy.lease / 2
        self.machine.later(work + world.dice.choice([0, 0, 0, 2 * world.policy.lease]), self.exit, 0)

    def stop(self, grace):
        """Some resist SIGTERM, and some answer it with code 0."""
        if not self.is_stopped and self.world.dice.random() < 0.5:
            self.machine.later(0.1, self.exit, self.world.dice.choice([0, -15]))
        self.is_stopped = True
        self.machine.later(grace, self.exit, -9)

    def exit(self, code, traceback=None):
        if self not in self.machine.ranks:
            return
        self.world.note(self.machine.name, "rank of attempt", self.run, "exits", code)
        self.machine.ranks.remove(self)
        if not (code or self.is_stopped):
            self.world.completed[self.run].add(self.machine.name)
        elif self.world.schedule.seed % 2:  # In the other jobs, the ranks do not talk.
            for peer in (r for m in self.world.machines.values() for r in m.ranks if r.run == self.run):
                peer.machine.later(0.05, peer.exit, 1, "ConnectionResetError: Connection closed by peer")
        self.agent.rank_exited(self, code, traceback)


class Agent:
    """After agent/main.py. With a journal, it comes to life again when it is dialled."""

    def __init__(self, machine):
        self.machine, self.world, self.channel = machine, machine.world, Channel()
        self.is_alive = self.keeps_journal = False
        self._connection = self._lease = None
        self._runs, self._closing, self._roles = {}, {}, []
        machine.agents.append(self)

    def connect(self, connection, contact, is_adopted):
        if not self.is_alive:
            self.is_alive, policy = True, self.world.policy
            self._lease = Lease(policy.lease, contact.allowance, contact.beat, True, self.machine.now)
            self._tick(self._lease)
        self._disconnect()
        if is_adopted:
            self.channel.acknowledged = self.channel.received = 0
        self._connection, self.channel.sent = connection, self.channel.acknowledged
        connection.down.actor = self.machine
        connection.down.receive = lambda packet: self._read(connection, packet)
        self._lease.connected(self.machine.now)
        self._flush()

    def die(self, at_once=False):
        """Its keepers stop the ranks, and its guard removes the folder."""
        self.is_alive = self.keeps_journal = False
        for agent in [] if at_once else [a for m in self.world.machines.values() for a in m.agents]:
            for run in self._runs.keys() & agent._runs.keys() if agent.is_alive else ():
                agent.machine.later(0.001, agent._send, reports.SawEnd(run=run, host=self.machine.name))
        for rank in filter(None, self._runs.values()):
            rank.stop(0 if rank.may_move or at_once else self.world.policy.grace)
        self._runs = {}
        self._disconnect()

    def terminate(self):
        if self.is_alive:
            self._send(reports.Terminated())
            self._leave()

    def rank_exited(self, rank, code, traceback):
        if self._runs.get(rank.run):
            self._runs[rank.run], now = None, self.machine.now
            self._send(exited(rank.number, code, traceback, run=rank.run, at=now, stopped=rank.is_stopped))
            if not (code or rank.is_stopped):
                self._send(reports.Finished(run=rank.run, role="worker", at=now))
            self._settle(rank.run)

    def _send(self, news):
        self.channel.outbox.append(news)
        self._flush()

    def _flush(self):
        if self._connection:
            self._connection.up.send(self.channel.packet(self.machine.now))

    def _disconnect(self):
        if self._connection:
            self._connection.up.send(None)
        self._connection = None

    def _read(self, connection, packet):
        if connection is not self._connection:
            return
        if packet is None:
            self._disconnect()
            self._heed(self._lease.hung_up())
            return
        self._lease.heard(packet[0], self.machine.now)
        for order in self.channel.feed(packet):
            if self.is_alive:
                self._obey(order)

    def _answer(self, order, value=None, error=None):
        self._send(reports.Answered(ask=order, answer=value, error=error))

    def _obey(self, order):
        lease, now = self._lease, self.machine.now
        if isinstance(order, orders.Launch):
            self._heed(lease.tick(now, is_idle=not self._runs))
        match order:
            case orders.OpenRun() if lease.is_leaving:
                self._answer(order, error="its agent is shutting down")
            case orders.OpenRun():
                self._runs[order.run] = None
                self._answer(order)
            case orders.Launch() if order.run not in self._runs:
                self._send(
                    reports.Broke(run=order.run, role=None, what="keeper", code=1, detail=None, at=now)
                )
            case orders.Launch() if order.run not in self._closing:
                self._runs[order.run], self._roles = Rank(self, order), ["worker"]
                self._send(reports.Started(run=order.run, role="worker", rank=order.number, pid=1))
            case orders.StopRanks() | orders.CloseRun() if order.run in self._runs:
                self._stop(order.run, self.world.policy.grace, order)
            case orders.StopRanks() | orders.CloseRun():
                self._answer(order)
            case orders.CloseWhenDone() if order.run in self._runs and not self._runs[order.run]:
                self._stop(order.run, 0)
            case orders.Detach():
                lease.is_detached = self.keeps_journal = True
                self._answer(order, self._roles if self._runs else None)
            case orders.HoldRoll():
                lease.roll, self.keeps_journal = Roll(0, order.size, now), True
                self._answer(order, (self, lease.roll))
            case orders.JoinRoll():
                lease.roll, self.keeps_journal = Roll(order.place, order.size, now), True
                self._report(lease.roll, *order.port)
                self._answer(order)
            case orders.LeaveRoll():
                self.keeps_journal = False
                self._answer(order, lease.leave_roll(now))
            case orders.Leave():
                self.keeps_journal = False
                self._leave()

    def _stop(self, run, grace, order=None):
        self._closing.setdefault(run, []).append(order)
        if rank := self._runs[run]:
            rank.stop(grace)
        else:
            self._settle(run)

    def _settle(self, run):
        waiting = self._closing.get(run, [])
        if not all(isinstance(order, orders.StopRanks) for order in waiting):
            del self._runs[run]
            self._send(reports.RunClosed(run=run))
            if self._exit_if_done():
                return  # As the real one does, without its answers.
        for order in filter(None, waiting):
            self._answer(order)
        waiting.clear()

    def _tick(self, lease):
        if self.is_alive and lease is self._lease:
            now = self.machine.now
            if lease.is_alone(now):
                for run in [run for run, rank in self._runs.items() if not rank]:
                    self._stop(run, 0)
            self._heed(lease.tick(now, is_idle=not self._runs))
            if news := lease.hearing(now):
                self._send(news)
            self._flush()
            self._exit_if_done()
            self.machine.later(lease.next_tick(now) + 1e-6, self._tick, lease)

    def _heed(self, verdict):
        if verdict and self.is_alive:
            self.world.note(self.machine.name, "gives up:", verdict.why)
            if self._runs or not self.keeps_journal:
                self._send(reports.Terminated(why=verdict.why))
            self._leave(verdict)

    def _leave(self, orphaned=None):
        self._lease.is_leaving, grace = True, self.world.policy.grace
        for run, rank in list(self._runs.items()):
            late = 0 if not orphaned else math.inf if rank and rank.may_move else orphaned.late
            self._stop(run, max(0, grace - late))
        self._exit_if_done()

    def _exit_if_done(self):
        if self.is_alive and self._lease.is_leaving and not self._runs:
            if not self.keeps_journal:
                self._send(reports.Farewell())
            self.is_alive = False
            self._disconnect()
        return not self.is_alive

    def _is_on(self, roll):
        return self.is_alive and self._lease.roll is roll

    def _report(self, roll, first, its_roll):
        """The hosts' own network is cut with the controller's, unless that is cut off from them all."""
        world = self.world

        def is_cut(host):
            is_alone = not all(world.until("cut", name, world.time) for name in world.machines)
            return is_alone and world.schedule.seed % 3 and world.until("cut", host.name, world.time)

        def take(report, asked_at):
            if first._is_on(its_roll) and not (is_cut(self.machine) or is_cut(first.machine)):
                self.machine.later(0.001, hear, its_roll.takes(*report, first.machine.now), asked_at)

        def hear(reply, asked_at):
            if self._is_on(roll):
                roll.hears(*reply, asked_at, self.machine.now)

        if self._is_on(roll):
            first.machine.later(0.001, take, roll.reports(), self.machine.now)
            self.machine.later(self._lease.beat, self._report, roll, first, its_roll)
