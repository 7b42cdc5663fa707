"""benchmark(), its figures and its plot."""

import csv
import io
import json

import attrs
import pytest
from support.launching import engine

from launchlib import Launcher, LaunchError, SpecError
from launchlib.collectives import Benchmark, Timing, benchmark
from launchlib.collectives.ranks.cases import COLLECTIVES, Cases
from launchlib.collectives.timings import with_figures


@pytest.fixture
def mpi():
    return Launcher("localhost:3", backend=None, via=engine("openmpi4"))


def timing(collective="all_reduce", label="x", size=4000, seconds=(0.001,)):
    return with_figures(Timing(label, collective, "blocking", "float32", 4, size, "passed"), list(seconds))


def test_the_defaults_reach_from_4_bytes_to_4_megabytes_in_both_modes(mpi):
    result = benchmark(mpi.replace(hosts="localhost:2"), iterations=3)
    assert result.ok, str(result)
    assert [(t.mode, t.bytes) for t in result.timings] == [
        (mode, 4**power) for mode in ("blocking", "non-blocking") for power in range(1, 12)
    ]
    assert all(0 < t.p50_us <= t.p75_us <= t.p95_us for t in result.timings)
    assert "mpi all_reduce, non-blocking, float32, world of 2" in str(result)


def test_every_collective_and_chosen_pairs_with_sizes_rounded_to_whole_shares(mpi):
    result = benchmark(mpi, [*COLLECTIVES, "send_recv"], sizes=[1, 4, 100], pairs=[(2, 0)], iterations=1)
    assert {t.status for t in result.timings} == {"passed"}, str(result)
    sizes = {
        name: {t.bytes for t in result.timings if t.collective == name} for name in ("send_recv", "gather")
    }
    assert sizes == {"send_recv": {4, 100}, "gather": {12, 96}}


def test_torch_reduces_16_bit_floats_and_mpi_says_that_it_cannot(mpi):
    options = {"sizes": [2, 1 << 16], "dtype": "bfloat16", "iterations": 2}
    ours = benchmark(Launcher("localhost:3", via="direct"), ["all_reduce", "send_recv"], **options)
    assert {(t.label, t.status) for t in ours.timings} == {("gloo", "passed")}, str(ours)
    theirs = benchmark(mpi, label="other", **options)
    assert not theirs.ok and "no 16-bit floats" in str(theirs)
    with pytest.raises(LaunchError, match="nothing to plot"):
        theirs.plot()
    assert (ours + theirs).ok


def test_a_pair_beyond_the_last_rank_is_refused(mpi):
    with pytest.raises(SpecError, match="needs rank 1"):
        benchmark(mpi.replace(hosts="localhost:1"), "send_recv")


@pytest.mark.parametrize(
    ("collective", "factor"),
    {"all_reduce": 1.5, "all_gather": 0.75, "reduce_scatter": 0.75, "all_to_all": 0.75, "reduce": 1}.items(),
)
def test_the_figures_follow_nccl_tests(collective, factor):
    found = timing(collective, size=6_000_000, seconds=[0.005, 0.001, 0.003, 0.002, 0.004])
    assert (found.p50_us, found.p75_us, found.p95_us) == pytest.approx((3000, 4000, 4800))
    assert (found.algbw_gb_s, found.busbw_gb_s) == pytest.approx((2, 2 * factor))


@pytest.mark.parametrize(("dtype", "exact"), [("bfloat16", 256), ("float16", 2048), ("float32", 2**24)])
@pytest.mark.parametrize("size", [2, 37, 600])
def test_reductions_stay_exact_and_feel_every_rank(dtype, exact, size):
    cases = Cases(attrs.make_class("Group", ["size"])(size), 1000, dtype)
    for op in "SUM", "PRODUCT":
        assert max(cases._reduced(0, op)) <= exact
    assert len({tuple(cases._values(rank)) for rank in range(size)}) == size


def test_tables_and_files_hold_the_same_figures_and_text_stays_text():
    result = Benchmark((timing(label="<b>"),)) + Benchmark((timing(label="a,b"),))
    assert str(result).splitlines()[4].split() == [
        "3.906",
        "KiB",
        "1000",
        "1000",
        "1000",
        "0.00400",
        "0.00600",
    ]
    assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()
    rows = list(csv.DictReader(io.StringIO(result.to_csv())))
    assert rows == [{key: str(value) for key, value in row.items()} for row in json.loads(result.to_json())]
    assert (rows[1]["label"], float(rows[1]["p50_us"])) == ("a,b", 1000)


@pytest.mark.allow_leaks("descriptors")  # matplotlib keeps its fonts open
def test_the_plot_has_a_line_for_each_backend_and_a_row_for_each_collective():
    labels = ["gloo", r"_$\odd$"]
    timings = [
        timing(name, label, size) for name in ("reduce", "gather") for label in labels for size in (4, 8)
    ]
    figure = Benchmark(tuple(timings)).plot()
    latency, bandwidth, *others = figure.axes
    assert len(others) == 2
    assert [text.get_text() for text in bandwidth.get_legend().texts] == [f"{x}, blocking" for x in labels]
    assert latency.lines[1].get_xydata().tolist() == [[4, 1000], [8, 1000]]
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"collectives": "allreduce"}, "choose from"),
        ({"sizes": [4.0]}, "whole number"),
        ({"modes": "async"}, "non-blocking"),
        ({"dtype": "half"}, "float16"),
        ({"iterations": 0}, "at least 1"),
        ({"pairs": (0, 1)}, "such as"),
        ({"pairs": [(0, 1), (1, 2)]}, "twice"),
        ({"pairs": [(0, -1)]}, "at least 0"),
        ({"collectives": "reduce", "pairs": [(0, 1)]}, "are for 'send_recv'"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(SpecError, match=words):
        benchmark(Launcher("localhost"), **options)
