"""pairwise() points at a slow host or link."""

import contextlib
import itertools

import pytest
from support import require
from support.launching import engine
from support.namespaces import find

from launchlib import Launcher, SpecError
from launchlib.collectives import Link, Links, pairwise
from launchlib.collectives.links import rounds_among


@contextlib.contextmanager
def slowed(host):
    """What it sends on the job network crawls at 2 MB/s, hundreds of times slower than the others."""
    tc = [require(find("tc"), "needs tc, from iproute2"), "qdisc"]
    host.run(
        [
            *tc,
            "add",
            "dev",
            host.interface,
            "root",
            *["tbf", "rate", "16mbit", "burst", "16k", "limit", "4m"],
        ],
        as_root=True,
    )
    try:
        yield
    finally:
        host.run([*tc, "del", "dev", host.interface, "root"], as_root=True)


def test_a_slowed_host_is_named(network):
    launcher = Launcher(network.hostset(2, 3), ssh=network.ssh, backend="gloo", via="direct")
    with slowed(network.hosts[1]):
        result = pairwise(launcher, size=512 << 10, iterations=3, slowdown=20)
    assert result.slow_hosts == ("node1",) and not result.ok, str(result)
    slowest = result.slow_links[:2]
    assert {(link.source, link.target) for link in slowest} == {("node1", "node0"), ("node1", "node2")}
    assert all(link.bandwidth_gb_s < 0.0025 for link in slowest)
    assert "node1 is slow with every other host" in str(result)


def test_on_one_host_the_ranks_are_the_ends():
    result = pairwise(Launcher("localhost:3", backend=None, via=engine("openmpi4")), slowdown=1e9)
    ends = [(link.source, link.target) for link in result.links]
    assert ends == list(itertools.permutations(["rank 0", "rank 1", "rank 2"], 2))
    assert result.ok and "no link stands out" in str(result)


def test_one_rank_and_bad_arguments_are_refused():
    launcher = Launcher("localhost:1", backend=None, via=engine("openmpi4"))
    for options, words in ({}, "two ranks"), ({"slowdown": 1}, "above 1"), ({"size": "1M"}, "whole number"):
        with pytest.raises(SpecError, match=words):
            pairwise(launcher, **options)


@pytest.mark.parametrize("count", range(2, 10))
def test_rounds_cover_every_direction_once_and_use_no_rank_twice(count):
    rounds = list(rounds_among(count))
    assert sorted(itertools.chain(*rounds)) == list(itertools.permutations(range(count), 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) == count // 2 * 2 for pairs in rounds)


@pytest.mark.parametrize(
    ("hosts", "slow", "summary"),
    [
        ("abc", {"ab"}, "the link a -> b is slow"),
        ("ab", {"ab"}, "the link a -> b is slow"),
        ("abcd", {"ab", "cb", "bd", "cd"}, "b is slow with every other host; the link c -> d is slow"),
        ("abcdefghijklmn", {"mn"}, "the link m -> n is slow"),
    ],
)
def test_a_host_is_blamed_only_if_it_is_slow_with_all(hosts, slow, summary):
    ends = itertools.permutations(hosts, 2)
    links = Links("x", 4, tuple(Link(a, b, 1, 1, 9 if a + b in slow else 1, a + b in slow) for a, b in ends))
    assert str(links).splitlines()[0] == f"x: {summary}"
    assert max(map(len, str(links).splitlines())) < 80
