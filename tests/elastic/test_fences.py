"""Two attempts never overlap on etcd: nodes, leases and the shared record on a simulated clock."""

import math
import random

import pytest

from launchlib.elastic.protocol import FENCE_MARGIN, MemberReport, Node, SharedRecord, Upkeep, advance
from launchlib.elastic.rules import Rules

TICK = 0.1
REACTION = FENCE_MARGIN - TICK  # The slowest that a node may be to stop its ranks, beyond its grace.


def recovery(seed, fault, lease, grace, is_seen, reaction=REACTION):
    """The fault strikes ``b``. Gives the seconds until the next attempt starts, and until b's ranks are gone.

    A ``kill`` ends its controller; a ``cut`` leaves it running, out of etcd's reach. ``is_seen``: the others
    take it for ended, and remove its key.
    """
    chance, upkeep = random.Random(seed), Upkeep.of(lease)
    nodes = {name: Node(name, name, name, 1, 0, 1, grace) for name in "abc"}
    record, _ = advance(SharedRecord(Rules(1, 3)), nodes, {}, 0)
    struck = chance.uniform(1, 2)
    refreshed = struck - chance.uniform(0, upkeep.refresh_every)  # When it asked; etcd counts from later.
    vanishes = refreshed + upkeep.ttl + chance.choice([0, chance.uniform(0, 0.5)])
    if is_seen:
        vanishes = struck + chance.choice([0, chance.uniform(0, TICK)])
    stops = struck if fault == "kill" else refreshed + upkeep.ttl
    gone = stops + grace + reaction
    # The others' ranks may crash at once, or run until they are told to stop.
    crashes = {name: chance.choice([struck, math.inf]) for name in "ac"}
    reports = {}
    for tick in range(1, 1000):
        now = tick * TICK
        if now >= vanishes:
            nodes.pop("b", None)
        for name, crash in crashes.items():
            if now >= crash or record.over:
                reports.setdefault(name, MemberReport(0, "failed" if now >= crash else "stopped", gone=True))
        record, _ = advance(record, nodes, reports, now)
        if record.round and record.round.attempt:
            assert record.state.members == ("a", "c") and record.state.failures == 0
            return now - struck, gone - struck
    raise AssertionError("the job never went on")


@pytest.mark.parametrize(("fault", "is_seen"), [("kill", True), ("kill", False), ("cut", False)])
def test_the_next_attempt_starts_after_the_lost_nodes_ranks_are_gone(fault, is_seen):
    for seed in range(60):
        lease, grace = random.Random(seed).choice([(1, 0), (5, 1), (5, 10), (30, 10)])
        starts, gone = recovery(seed, fault, lease, grace, is_seen)
        assert gone < starts <= (grace + 2.5 if is_seen else lease + grace + 8), seed


def test_a_killed_node_with_a_lease_of_five_seconds_is_replaced_within_it():
    assert max(recovery(seed, "kill", 5, 1, True)[0] for seed in range(30)) < 5


@pytest.mark.parametrize(("fault", "reaction"), [("cut", 0), ("kill", FENCE_MARGIN + 1)])
def test_the_simulation_finds_the_overlap_if_silence_is_taken_for_an_end_or_a_node_is_slow(fault, reaction):
    starts, gone = recovery(0, fault, 5, 1, True, reaction)
    assert starts < gone


@pytest.mark.parametrize("lease", [1, 2.5, 5, 30, 600])
def test_an_outage_shorter_than_the_lease_ends_before_the_nodes_deadline(lease):
    upkeep = Upkeep.of(lease)
    assert upkeep.refresh_every + lease + upkeep.request_timeout < upkeep.ttl
