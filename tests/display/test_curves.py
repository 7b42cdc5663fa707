"""What the views make of metrics and of many ranks, with no job."""

import math
import random
import re

import attrs
import pytest

from launchlib import Launcher, Metrics, RankStarted, Stack, StateChanged
from launchlib.display.curves import Curve, Curves
from launchlib.display.echo import Echo
from launchlib.display.jobview import JobView
from launchlib.display.rankrows import RankView, into_rows
from launchlib.jobstore.records import Record


def logged(rank=0, attempt=0, **values):
    return Metrics(attempt, "host", "worker", rank, values)


def drawn(events):
    curves = Curves()
    for event in events:
        curves.take(event)
    return curves.html()


@pytest.mark.parametrize("seed", range(5))
def test_a_curve_stays_small_and_keeps_its_extremes_and_its_mean(seed):
    chance, curve = random.Random(seed), Curve()
    scale = chance.choice([0.01, 1, 1000])
    points = [(scale * (step - 100), chance.gauss(0, 1)) for step in range(5000)]
    for step, value in points:
        curve.add(logged(step=step), value)
    bins, values = curve.bins.values(), [value for _, value in points]
    assert 80 <= len(bins) <= 160
    assert (min(one.low for one in bins), max(one.high for one in bins)) == (min(values), max(values))
    assert sum(one.mean * one.count for one in bins) == pytest.approx(sum(values))
    assert (curve.first, curve.last) == (points[0][0], points[-1][0])


def test_a_new_attempt_replaces_the_steps_that_it_repeats():
    curve = Curve()
    for attempt, step, value in [(0, 0, 9), (0, 1, 8), (0, 2, 7), (0, 3, math.nan), (1, 1, 5)]:
        curve.add(logged(attempt=attempt, step=step), value)
    assert ([(one.x, one.mean) for one in curve.bins.values()], curve.not_finite) == ([(0, 9), (1, 5)], 0)


@pytest.mark.parametrize("odd", [math.nan, math.inf, -1.7e308])
def test_what_cannot_be_drawn_is_counted(odd):
    html = drawn([logged(step=1, loss=2.0), logged(step=7, loss=odd), logged(step=odd, other=odd)])
    assert re.findall("1 NaN or infinite, from (.*?)<", html) == ["step 7", "call 1"]
    assert all(re.fullmatch(r"[\d, ]*", points) for points in re.findall(r'points="(.*?)"', html))


def test_names_are_text_and_their_number_is_bounded():
    html = drawn([logged(**{"<img src=x>\x1b[2J": 1}), *(logged(**{f"n{n}": n}) for n in range(1000))])
    assert ("<img" in html, "\x1b" in html, html.count("<svg")) == (False, False, 6)
    assert "job.metrics() has more names" in html
    assert len(html) < 10_000


def test_the_terminal_gets_the_first_and_the_last_values_of_the_lowest_rank(capsys):
    echo = Echo()
    for step in range(1000, 1100):
        echo.show(logged(step=step, loss=1 / step))
        echo.show(logged(rank=1, step=step, loss=7.0))
        echo.tick()
    echo.close()
    assert (
        capsys.readouterr().err == "[metrics] step=1,000  loss=0.001\n[metrics] step=1,099  loss=0.00090992\n"
    )


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ("step 40", "step 7"),
        ("rank {rank} step 8 loss 0.{rank}3", "rank 5 step 7 loss 0.9"),
        (" 80%|████ | 8{rank}/100 [3.{rank}it/s]", " 7%|▌    | 7/100 [2.1it/s]"),
        ("step 1{rank}", "loading shard 3"),
        ("step 1{rank}", ""),
    ],
)
def test_the_odd_rank_has_a_row_of_its_own(usual, odd):
    ranks = [
        RankView("worker", n, "host", "running", odd if n == 5 else usual.format(rank=n)) for n in range(12)
    ]
    assert [[rank.number for rank in row] for row in into_rows(ranks)][1:] == [[5]]


def test_a_silent_rank_stands_apart_from_ranks_that_all_differ():
    ranks = [RankView("worker", n, f"host{n}", "running", f"step {n}", n == 5) for n in range(100)]
    assert [len(row) for row in into_rows(ranks)] == [99, 1]


@pytest.mark.parametrize(
    ("files", "where"),
    [
        (["/x/train.py", "<frozen importlib._bootstrap>"], "in an import (train.py:1)"),
        (["/x/site-packages/torch/a.py", "<frozen importlib._bootstrap>"], "in an import (a.py:1)"),
        (["<frozen runpy>", "<frozen importlib._bootstrap_external>"], "in an import"),
    ],
)
def test_a_stack_is_never_placed_in_the_import_machinery(files, where):
    text = "Thread 1:\n" + "".join(f'  File "{file}", line 1 in f\n' for file in reversed(files))
    assert Stack("worker", 0, "host", text).where == where


@pytest.mark.parametrize(("has_started_it", "count"), [(False, 1), (True, 0)], ids=["replayed", "slow clock"])
def test_a_new_view_knows_which_rank_fell_silent_before(has_started_it, count):
    record = Record.read(Launcher("localhost:1", via="direct", backend=None, echo=False).run("true").log_dir)
    view = JobView(attrs.evolve(record, state="running"), has_started_it)
    view.show(StateChanged(0, "running"))
    for rank in range(3):
        view.show(RankStarted(0, "a", "worker", rank, 1, time=100))
        view.show(Metrics(0, "a", "worker", rank, {"loss": 1}, time=101 if rank == 2 else 200))
    assert view._render(False)["text/html"].count("running, silent") == count
