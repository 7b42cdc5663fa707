"""The step that nodes take on etcd's contents, under orders of events too many to stage on a server."""

import attrs
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from launchlib.elastic.client import Entry, Snapshot
from launchlib.elastic.protocol import MemberReport, Node, SharedRecord, advance, decode, encode
from launchlib.elastic.rules import Rules

GRACE = 10
names = st.sampled_from("abcd")


def node(name):
    return Node(name, name, name, 1, 0, 1, GRACE)


def test_a_long_history_stays_small():
    record, nodes = SharedRecord(Rules(1, 1, restarts=999)), {"a": node("a")}
    for attempt in range(250):
        record, _ = advance(record, nodes, {}, attempt * 99)
        report = MemberReport(attempt, "failed", "x" * 2000, gone=True)
        record, _ = advance(record, nodes, {"a": report}, attempt * 99)
    assert record.state.failures == 250 and len(encode(record)) < 80_000
    assert all(record.state.history[index].cause.endswith("x" * 2000) for index in (0, -1))


def test_a_crash_caused_by_stopping_to_grow_uses_no_restart():
    nodes = {name: node(name) for name in "ab"}
    record, _ = advance(SharedRecord(Rules(1, 2)), {"a": nodes["a"]}, {}, 0)
    record, _ = advance(record, nodes, {}, 1)
    record, _ = advance(record, nodes, {"a": MemberReport(0, "failed", "peer closed", gone=True)}, 2)
    assert [(e.cause, e.failed) for e in record.state.history] == [("growing from 1 to 2 nodes", False)]


class Folder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.record, self.now = SharedRecord(Rules(2, 3, restarts=999, settle=1, gather=True)), 0
        self.nodes, self.reports = {name: node(name) for name in "abc"}, {}
        self.ranks = {}  # Where ranks really run, and by when a cut-off node has killed them.
        self.crashed = self.departed = False
        self.step(0)

    @rule(name=names)
    def join(self, name):
        if name not in self.ranks:
            self.nodes[name] = node(name)

    @rule(name=names)
    def lose_lease(self, name):
        if self.nodes.pop(name, None) and name in self.ranks:
            self.ranks[name], self.departed = self.now + GRACE, True

    @precondition(lambda self: self.ranks)
    @rule(name=names, outcome=st.sampled_from(["failed", "left"]))
    def report(self, name, outcome):
        if name in self.ranks and name in self.nodes and name not in self.reports:
            self.reports[name] = MemberReport(self.record.state.attempt, outcome)
            self.crashed |= outcome == "failed" and not self.record.healthy
            self.departed |= outcome == "left"

    @rule(who=st.sampled_from(["abcd", "ab", "cd"]))
    def acknowledge(self, who):
        for name in who:
            if self.record.over and name in self.ranks and name in self.nodes:
                report = self.reports.get(name, MemberReport(self.record.state.attempt, "stopped"))
                self.reports[name] = attrs.evolve(report, gone=True)
                del self.ranks[name]
        self.step(0)

    @rule(seconds=st.sampled_from([0, 3, 9]))
    def step(self, seconds):
        self.now += seconds
        self.ranks = {name: end for name, end in self.ranks.items() if end is None or end > self.now}
        before = self.record
        self.record, _ = advance(before, self.nodes, self.reports, self.now)
        assert decode("x", Snapshot(1, {"job": Entry(encode(self.record), 1, 1)})).record == self.record
        if self.record.round and not before.round:
            assert not self.ranks
            self.ranks = dict.fromkeys(self.record.state.members)
            self.reports, self.crashed, self.departed = {}, False, False
        elif before.round and not self.record.round:
            assert self.record.state.failures - before.state.failures == (self.crashed and not self.departed)
        for name in self.ranks:  # A loss is seen before the node can come back.
            assert name in self.nodes or not self.record.round or name in self.record.lost


TestFolder = Folder.TestCase
TestFolder.settings = settings(derandomize=True, deadline=None, max_examples=100, stateful_step_count=40)
