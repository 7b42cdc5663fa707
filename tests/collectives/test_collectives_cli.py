"""``launchlib verify`` and ``launchlib benchmark``."""

import csv
import io
import json

import pytest
from support import require_mpirun

from launchlib.cli import main


@pytest.fixture
def mpi():
    return ["-H", "localhost:2", "--backend", "none", "--mpirun", require_mpirun("openmpi4")]


def test_verify_prints_the_matrix_and_exits_with_1_unless_it_is_ok(mpi, capfd):
    assert main(["verify", *mpi, "--sizes", "2", "--checks", "gather,ddp"]) == 0
    assert "mpi: 1 passed, 0 failed, 1 unsupported" in capfd.readouterr().out
    assert main(["verify", *mpi, "--sizes", "1", "--checks", "ddp", "--format", "json"]) == 1
    assert json.loads(capfd.readouterr().out)[0]["status"] == "unsupported"


@pytest.mark.allow_leaks("descriptors")  # matplotlib keeps its fonts open
def test_benchmark_compares_and_plots(mpi, capfd, tmp_path):
    flags = ["--sizes", "4:100,1KiB", "--pairs", "1:0", "--modes", "blocking", "--compare", "mpi"]
    assert main(["benchmark", *mpi, *flags, "--format", "csv", "--plot", str(tmp_path / "a.svg")]) == 0
    rows = list(csv.DictReader(io.StringIO(capfd.readouterr().out)))
    assert [int(row["bytes"]) for row in rows] == [4, 16, 64, 100, 1024] * 2
    assert "send_recv: bus bandwidth" in (tmp_path / "a.svg").read_text()


def test_a_missing_backend_does_not_cost_the_figures_before_it(mpi, capfd):
    assert main(["benchmark", *mpi, "--sizes", "4", "--compare", "smddp"]) == 125
    output = capfd.readouterr()
    assert "mpi all_reduce, blocking" in output.out and "smddp cannot run" in output.err


def test_pairwise(mpi, capfd):
    assert main(["benchmark", *mpi, "--pairwise", "--sizes", "64k", "--slowdown", "1e9"]) == 0
    assert "GB/s at 64 KiB" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("verify --sizes 1-4", "such as 2,4,8"),
        ("verify --checks nothing", "choose from"),
        ("benchmark --sizes 4M:4", "nor a range"),
        ("benchmark --sizes 0:4", "nor a range"),
        ("benchmark --pairs 0,1", "such as 0:1"),
        ("benchmark --compare glue", "no backend 'glue'"),
        ("benchmark --plot a.txt", ".png"),
        ("benchmark --plot /nowhere/a.png", "no folder /nowhere"),
        ("benchmark --slowdown 2", "without --pairwise"),
        ("benchmark --pairwise --dtype float16", "--dtype does not go"),
        ("benchmark --pairwise --sizes 4:4M", "one size"),
    ],
)
def test_bad_flags_exit_with_2_and_say_why(flags, words, capfd):
    try:
        code = main([*flags.split(), "-H", "localhost"])
    except SystemExit as exit:
        code = exit.code
    assert code == 2 and words in capfd.readouterr().err
