"""Which slots a job of a pool gets."""

import itertools
import random

import pytest

from launchlib import Host
from launchlib.spec.facts import Driver, HostFacts
from launchlib.spec.slots import PoolSpec, Stock, visible_gpus


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("", ("CUDA_VISIBLE_DEVICES", ("0", "1"))),
        ("CUDA_VISIBLE_DEVICES='5, 3,-1,2'", ("CUDA_VISIBLE_DEVICES", ("5", "3"))),
        ("CUDA_VISIBLE_DEVICES='MIG-ab,MIG-cd'", ("CUDA_VISIBLE_DEVICES", ("MIG-ab", "MIG-cd"))),
        ("HIP_VISIBLE_DEVICES='2,3' CUDA_VISIBLE_DEVICES='0'", ("HIP_VISIBLE_DEVICES", ("2", "3"))),
        ("ROCR_VISIBLE_DEVICES='6,7'", ("CUDA_VISIBLE_DEVICES", ("0", "1"))),
    ],
)
def test_gpus_are_chosen_among_those_that_the_job_was_given(selection, expected):
    facts = HostFacts(python="python", cwd="/", gpus=2, driver=Driver(selection=selection))
    assert visible_gpus(facts) == expected


def test_a_small_job_leaves_an_empty_host_to_a_large_one():
    pool = PoolSpec(2, (Stock(Host("a", 4)), Stock(Host("b", 4))))
    assert list(pool.choose(pool.stocks[1].slots[:2])) == ["b"]


def test_a_job_gets_free_slots_on_as_few_hosts_as_can_be():
    chance = random.Random(16)
    for _ in range(300):
        sizes = {name: (chance.choice([None, 1, 3, 8]), chance.choice([0, 2, 8])) for name in "abcd"}
        stocks = [Stock(Host(n, slots), gpus=tuple("01234567"[:gpus])) for n, (slots, gpus) in sizes.items()]
        pool = PoolSpec(chance.randint(1, 9), tuple(stocks))
        without = chance.sample("abcd", chance.randint(0, 2))
        taken = {slot for stock in stocks for slot in stock.slots if chance.random() < 0.4}
        free = [set(stock.slots) - taken for stock in stocks if stock.host.name not in without]
        chosen = pool.choose(taken, without)
        fewest = [
            count
            for count in range(len(free) + 1)
            if any(sum(map(len, some)) >= pool.ranks for some in itertools.combinations(free, count))
        ]
        assert len(chosen) == min(fewest, default=0)
        slots = {slot for own in chosen.values() for slot in own}
        assert slots <= set().union(*free) and len(slots) == (pool.ranks if chosen else 0)
        for host in pool.hosts_for(chosen):
            assert host.slots == len(chosen[host.name])
            seen = host.env.get("CUDA_VISIBLE_DEVICES", "").split(",")
            assert sorted(seen) == sorted({gpu for _, gpu, _ in chosen[host.name]})
