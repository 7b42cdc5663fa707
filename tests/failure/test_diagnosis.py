"""Verdicts from made-up records and stacks."""

import json
import pickle
import random

import attrs
import pytest

from launchlib import Diagnosis, Failure, Stack, Stacks
from launchlib.failure.diagnosis import EXITED, diagnose, of_a_timeout
from launchlib.stacks import Collective, Frame

C10D = "/site-packages/torch/distributed/distributed_c10d.py"


def one(number, waited=None, name="all_reduce", line=9, group="0", **fields):
    frames = [Frame("/p/train.py", line, "main"), Frame(C10D, 1, name)]
    fields = {"shape": (4,), "dtype": "Float", **fields}
    return Collective(group, name, number, waited is not None, frames, waited or 0.1, **fields)


def stack(rank, *record, inside="load_batch", state=""):
    frames = next((c.frames for c in record if c.is_open), [Frame("/p/data.py", 40, inside)])
    frames = [*frames, Frame(C10D, 1, inside)] if inside == "recv" else frames
    text = "".join(f'  File "{f.file}", line {f.line} in {f.function}\n' for f in reversed(frames))
    own = [attrs.evolve(c, rank=rank) for c in record]
    return Stack("worker", rank, f"gpu0{rank // 2 + 1}", "" if state else text, state, own)


def judge(*stacks, size=None, **options):
    return diagnose(stacks, {"worker": size or len(stacks)}, **options)


def said(diagnosis):
    return diagnosis.kind, diagnosis.ranks


def test_a_missing_rank():
    found = judge(*(stack(rank, one(4811) if rank == 2 else one(4812, 61)) for rank in range(8)))
    assert said(found) == ("missing", (2,))
    assert str(found) == (
        "rank 2 on gpu02 has not entered all_reduce 4,812, where 7 ranks have waited 61 s; "
        "it is in load_batch (data.py:40)"
    )
    stored = Diagnosis._from_dict(json.loads(json.dumps(found._to_dict())))
    assert stored == pickle.loads(pickle.dumps(found)) == found


@pytest.mark.parametrize(
    ("other", "kind", "words"),
    [
        (stack(1), "missing", "it is in load_batch"),  # It holds the GIL.
        (stack(1, state=EXITED), "missing", "it has exited"),
        (stack(1, state="python, stopped"), "missing", "it is stopped by a signal"),
        (stack(1, one(6), inside="recv"), "mismatch", "rank 1 on gpu01 in recv"),
        (stack(1, state="its host does not answer"), "unknown", "its host does not answer"),
        (stack(1, one(7, 59)), "unknown", "which all its ranks have entered, so the network"),
        (stack(1, one(7)), "unknown", "which all its ranks have entered, the last just now"),
        (stack(1, one(7, 59, shape=(2, 2))), "unknown", "which all its ranks have entered"),
        (None, "unknown", "nothing is known here of rank 1"),
    ],
)
def test_what_is_said_of_a_rank_that_others_wait_for(other, kind, words):
    found = judge(*filter(None, [stack(0, one(7, 60)), other, stack(2, one(7, 60))]), size=3)
    assert said(found) == (kind, () if kind == "unknown" else (1,)) and words in str(found)


def test_a_mismatch_gives_each_sides_line():
    found = judge(stack(0, one(7, 9)), stack(1, one(7, 9, "barrier", line=12)), stack(2, one(7, 9)))
    assert said(found) == ("mismatch", (1,))
    assert str(found) == (
        "the ranks disagree about collective 7: rank 1 on gpu01 began barrier in barrier (train.py:12); "
        "ranks 0,2 on gpu[01-02] began all_reduce in all_reduce (train.py:9)"
    )


def test_a_shape_that_differs_is_found_after_its_rank_has_gone_on_and_a_tie_names_both():
    found = judge(stack(0, one(7, 9)), stack(1, one(8, 9, earlier=[one(7, shape=(0,))])))
    assert said(found) == ("mismatch", (0, 1))
    assert "passed Float[4]" in str(found) and "passed Float[0]" in str(found)


def test_sizes_that_may_differ_and_backends_that_count_apart_are_no_mismatch():
    parts = [stack(rank, one(7, 9, "all_to_all", shape=(rank,))) for rank in range(2)]
    assert said(judge(*parts, stack(2, one(6)))) == ("missing", (2,))
    on_cpu = one(7, name="barrier", backend="gloo")
    mixed = stack(0, on_cpu, one(7, 9, backend="nccl")), stack(1, on_cpu, one(6, backend="nccl"))
    assert said(judge(*mixed)) == ("missing", (1,))


def test_nothing_is_guessed():
    assert said(judge(stack(0, one(7, 0.5)), stack(1, one(6)))) == ("running", ())
    without_records = judge(stack(0, inside="main"), stack(1, inside="main"), stack(2))
    assert said(without_records) == ("unknown", ()) and "rank 2 in load_batch" in str(without_records)
    renumbered = attrs.evolve(stack(0, one(7, 9)), rank=1), attrs.evolve(stack(1, one(6)), rank=0)
    assert said(judge(*renumbered)) == said(judge()) == ("unknown", ())
    talking = [stack(rank, one(6), inside="recv") for rank in (1, 2)]
    assert said(judge(stack(0, one(7, 9)), *talking)) == ("unknown", ())


def test_ranks_that_timed_out_count_as_waiting():
    found = judge(stack(0, one(7)), stack(1, one(7, name="barrier")), stack(2, one(7)), gave_up=[0, 1, 2])
    assert said(found) == ("mismatch", (1,))


def test_only_a_timeout_has_a_diagnosis_and_an_old_one_must_fit():
    absent = Failure(reason="did not come: it was in f when rank 0 gave up waiting", rank=1, role="worker")
    fitting, stale = (Diagnosis("missing", [rank], Stacks(), "") for rank in (1, 2))
    assert of_a_timeout([Failure(reason="raised KeyError")], Stacks(), fitting) is None
    assert of_a_timeout([absent], Stacks(), fitting) is fitting
    assert said(of_a_timeout([absent], Stacks(), stale)) == ("missing", (1,))


def test_a_verdict_is_only_text():
    found = judge(stack(0, one(7, 9)), stack(1, one(6), inside="<b>\x1b[2J"))
    assert "\x1b" not in str(found) and "<b>" not in found._repr_html_()


def layout(chance):
    """The groups of one step, in order: a few random partitions of the ranks, and then all of them."""
    size = chance.randint(2, 12)
    groups = []
    for _ in range(chance.randint(0, 3)):
        ranks, width = chance.sample(range(size), size), chance.randint(2, 4)
        groups += [tuple(sorted(ranks[first : first + width])) for first in range(0, size, width)]
    return size, [*groups, tuple(range(size))]


def train(size, groups, steps, work):
    """Blocking collectives, after ``work(rank, step)`` seconds in each step. Gives the stacks at the end."""
    clocks, starts = [0.0] * size, {}
    for step in range(1, steps + 1):
        clocks = [clock + work(rank, step) for rank, clock in enumerate(clocks)]
        for index, members in enumerate(groups):
            end = max(clocks[rank] for rank in members) + 0.002
            for rank in members:
                if clocks[rank] < float("inf"):
                    starts.setdefault((rank, index), []).append((step, clocks[rank], end))
                clocks[rank] = end
    now = max(at for own in starts.values() for _, at, _ in own) + (60 if max(clocks) > 1e9 else 0.1)

    def row(index, own):
        number, at, end = own[-1]
        place = {"group": str(index), "members": groups[index], "starts": [entry[:2] for entry in own]}
        return one(number, now - at if end > 1e9 else None, **place)

    return [stack(r, *(row(i, own) for (rank, i), own in starts.items() if rank == r)) for r in range(size)]


@pytest.mark.parametrize("fault", ["stuck", "silent", "slow", "slow host", "none"])
def test_the_culprit_is_found_through_any_groups(fault):
    for seed in range(60):
        chance = random.Random(seed)
        size, groups = layout(chance)
        culprits = tuple(sorted(chance.sample(range(size), size // 2 if fault == "slow host" else 1)))

        def work(rank, step, chance=chance, culprits=culprits):
            if fault == "none":  # Uneven, with checkpoints.
                return chance.uniform(0.1, 0.5) + 100 * (rank == 0 and step % 15 == 0)
            extra = 0.3 if fault.startswith("slow") else float("inf") if step == 38 else 0
            return chance.uniform(0.1, 0.13) + (extra if rank in culprits else 0)

        stacks = train(size, groups, 40, work)
        if fault == "silent":
            stacks[culprits[0]] = stack(culprits[0])
        kind = "running" if fault == "none" else "straggler" if fault.startswith("slow") else "missing"
        found = judge(*stacks)
        if fault == "slow host":  # One that only ever meets late ranks keeps nobody waiting.
            culprits = tuple(rank for rank in culprits if rank in found.ranks)
        assert said(found) == (kind, () if fault == "none" else culprits), (seed, found)
        assert not any(c.starts for each in found.stacks for c in each.collectives)


def test_a_stragglers_share_is_the_time_that_the_others_lose():
    found = judge(*train(4, [(0, 1), (2, 3), (0, 2), (1, 3)], 50, lambda rank, _: 1.0 if rank == 3 else 0.6))
    assert str(found) == (
        "rank 3 on gpu02 keeps the others waiting: 50 times in 50 s, which costs them 40% of their time"
    )


def test_a_rank_that_is_last_for_a_moment_is_no_straggler():
    assert judge(*train(2, [(0, 1)], 12, lambda rank, _: 0.1 * rank)).kind == "running"


def test_collectives_that_overlap_are_one_wait():
    """DDP begins one for each bucket, and waits only for the last."""

    def starts(lag):
        return [(step * 10 + n, step + n // 2 * 0.02 + lag) for step in range(20) for n in range(10)]

    found = judge(stack(0, one(199, starts=starts(0))), stack(1, one(199, starts=starts(0.3))))
    assert said(found) == ("straggler", (1,)) and "costs them 30% of" in str(found)
