import json

import attrs
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from launchlib.elastic.rules import MAX_HISTORY, Done, GiveUp, Rules, Start, State, Stop, Wait
from launchlib.spec.elastic import Elastic


def elastic(nodes, restarts=0, **options):
    return Rules.elastic(Elastic(nodes, **options), restarts)


def running(rules, nodes):
    state, start = rules.decide(State(), nodes, 0)
    assert isinstance(start, Start)
    return state


@pytest.mark.parametrize(
    ("before", "now", "after"),
    [
        ("abcd", "bcd", "dbc"),
        ("abc", "xac", "axc"),
        ("ab", "xb", "bx"),
        ("ab", "yxba", "abyx"),
        ("ab", "xy", "xy"),
    ],
)
def test_seats(before, now, after):
    rules = elastic("2:4")
    state = rules.ended(running(rules, before), 1, "change", failed=False)
    assert rules.decide(state, now, 1)[1] == Start(1, tuple(after))


def test_growth_waits_until_arrivals_settle_but_not_for_ever():
    rules = elastic("2:9", settle=10)
    state, decision = rules.decide(running(rules, "ab"), "abc", 100)
    assert decision == Wait("growing from 2 to 3 nodes once they settle", 110)
    assert rules.decide(state, "ab", 110)[1] == Wait()
    assert rules.decide(state, "abc", 110)[1] == Stop("growing from 2 to 3 nodes")
    for now, nodes, until in [(109, "abcd", 119), (118, "abce", 128), (127, "abcf", 130)]:
        state, decision = rules.decide(state, nodes, now)
        assert decision.until == until


def test_nodes_that_come_one_by_one_gather_first_but_shrinking_is_immediate():
    rules = elastic("2:4", settle=10, etcd="h", job_id="x")
    state, decision = rules.decide(State(), "abc", 0)
    assert decision.until == 10
    assert isinstance(rules.decide(state, "abcd", 1)[1], Start)
    state = rules.ended(rules.decide(state, "abc", 10)[0], 11, "b left", failed=False, lost=True)
    assert rules.decide(state, "ac", 11)[1] == Start(1, ("a", "c"))


def test_the_wait_limit_counts_from_the_latest_shortage():
    rules = elastic(2, wait=10)
    state, decision = rules.decide(State(), "a", 0)
    assert decision == Wait("not ready: 1 of 2 nodes, with hosts ['a']", 10, short=True)
    state = rules.ended(rules.decide(state, "ab", 9)[0], 50, "b left", failed=False, lost=True)
    state, decision = rules.decide(state, "a", 50)
    assert decision.until == 60
    state, verdict = rules.decide(state, "a", 60)
    assert "needs 2 nodes and has 1" in str(verdict)
    assert rules.decide(state, "ab", 61)[1] == verdict


def test_back_off_starts_at_zero_grows_to_a_cap_and_resets():
    rules = Rules.fixed(1, 99)
    state, now, delays = running(rules, "a"), 0, []
    for lasted in [1] * 9 + [60]:
        state = rules.ended(state, now := now + lasted, "boom", failed=True, blame="a")
        state, decision = rules.decide(state, "a", now)
        delays.append(decision.until - now if isinstance(decision, Wait) else 0)
        state, _ = rules.decide(state, "a", now := now + delays[-1])
    assert delays == [0, 0.5, 1, 2, 4, 8, 16, 30, 30, 0]


def test_on_fixed_hosts_a_loss_uses_a_restart_and_the_verdict_has_each_cause():
    rules = Rules.fixed(2, 1)
    state = rules.ended(running(rules, "ab"), 1, "b was lost", failed=False, lost=True)
    assert isinstance(rules.decide(state, "a", 1)[1], GiveUp)
    state, start = rules.decide(state, "ba", 1)
    assert start == Start(1, ("a", "b"))
    _, verdict = rules.decide(rules.ended(state, 2, "boom", failed=True), "ab", 2)
    assert str(verdict).splitlines()[1:] == ["  attempt 0: b was lost", "  attempt 1: boom"]


def test_a_host_that_keeps_failing_is_used_only_when_needed():
    rules = elastic("2:3", restarts=9)
    state, start = rules.decide(rules.ended(running(rules, "abc"), 1, "x", failed=True, blame="b"), "abc", 1)
    assert start.members == tuple("abc")
    state = rules.ended(state, 2, "x", failed=True, blame="b")
    assert rules.decide(state, "abc", 9)[1].members == tuple("ac")
    assert rules.decide(state.forgive("b"), "abc", 9)[1].members == tuple("abc")
    state, start = rules.decide(state, "ab", 9)
    assert start.members == tuple("ab")
    assert rules.ended(state, 9999, "change", failed=False).set_aside == ()


def test_history_is_bounded_and_keeps_the_first_cause():
    rules, state = elastic(1), State()
    for now in range(MAX_HISTORY + 5):
        state = rules.ended(rules.decide(state, "a", now)[0], now, "change", failed=False)
    assert [ended.attempt for ended in state.history] == [0, *range(6, MAX_HISTORY + 5)]


class Job(RuleBasedStateMachine):
    """Any order of events, beside a tally that is kept without the rules."""

    @initialize(
        low=st.integers(1, 3), more=st.integers(0, 2), restarts=st.integers(0, 6), gather=st.booleans()
    )
    def begin(self, low, more, restarts, gather):
        self.rules = Rules(low, low + more, restarts, settle=5, gather=gather)
        self.state, self.now, self.nodes = State(), 0, list("abc")
        self.members, self.attempts, self.blamed, self.fenced = (), 0, [], 0
        self.running = self.done = False
        self.decide()

    @rule(node=st.sampled_from("abcdef"), fence=st.sampled_from([0, 7]))
    def come_or_go(self, node, fence):
        self.nodes = [n for n in self.nodes if n != node] if node in self.nodes else [node, *self.nodes]
        if self.running and node in self.members:
            assert isinstance(self.rules.decide(self.state, self.nodes, self.now)[1], Stop)
            self.fenced = self.now + fence
            self.state = self.state.fence(node, self.fenced)
            self.end(failed=True, blame=self.members[0], lost=True)
        self.decide()

    @rule(seconds=st.sampled_from([1, 4, 9]))
    def tick(self, seconds):
        self.now += seconds
        self.decide()

    @precondition(lambda self: self.running)
    @rule(rank=st.integers(0, 9))
    def crash_or_finish(self, rank):
        if rank == 9:
            self.state, self.running, self.done = self.rules.succeeded(self.state), False, True
        else:
            self.blamed.append(self.members[rank % len(self.members)])
            self.end(failed=True, blame=self.blamed[-1])
        self.decide()

    def end(self, **how):
        self.state, self.running = self.rules.ended(self.state, self.now, "why", **how), False

    def decide(self):
        rules = self.rules
        self.state, decision = rules.decide(self.state, self.nodes, self.now)
        assert State.from_dict(json.loads(json.dumps(attrs.asdict(self.state)))) == self.state
        assert isinstance(decision, Done) == self.done
        assert isinstance(decision, GiveUp) == (len(self.blamed) > rules.restarts)
        sound = [node for node in self.nodes if self.blamed.count(node) < 2]
        size = min(rules.max_nodes, max(rules.min_nodes, len(sound)))
        match decision:
            case Start():
                self.check_start(decision, sound, size)
            case Stop():
                assert self.running and size > len(self.members)
                self.end(failed=False)
                self.decide()
                assert not self.running or len(self.members) == size
            case Wait(until=None):  # Nothing is due, so nothing may be left to do.
                assert size <= len(self.members) if self.running else len(self.nodes) < rules.min_nodes
            case Wait(until=until):
                assert until > self.now
                assert isinstance(rules.decide(self.state, self.nodes, until)[1], Start | Stop)

    def check_start(self, start, sound, size):
        members, before = start.members, self.members
        assert not self.running and self.now >= self.fenced and start.attempt == self.attempts
        assert len(set(members)) == len(members) == size and set(members) <= set(self.nodes)
        assert set(members) <= set(sound) or set(sound) < set(members)
        assert set(before) & set(sound) <= set(members)
        survivors = [node for node in members if node in before]
        assert not survivors or members[0] in before
        for node in set(survivors) - {members[0]}:
            assert before.index(node) >= size or before.index(node) == members.index(node)
        assert not before or before[0] not in members or members[0] == before[0]
        self.members, self.running, self.attempts = members, True, self.attempts + 1


TestJob = Job.TestCase
TestJob.settings = settings(derandomize=True, deadline=None, max_examples=100, stateful_step_count=30)
