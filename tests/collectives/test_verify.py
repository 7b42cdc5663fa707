"""verify() passes what is right, and fails what is wrong in any way."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
from support.launching import engine

import launchlib
from launchlib import Backend, HostError, HostSet, Launcher, Policy, Share, SpecError, Unavailable
from launchlib.collectives import Outcome, Verification, benchmark, pairwise, verify

FAULTY_GROUPS = str(Path(__file__).with_name("faulty_groups.py"))
NEED_TWO = {"send_recv", "isend_irecv", "timeout"}
NOT_IN_MPI = {"float16", "bfloat16", "futures", "ddp", "timeout"}


def faulty(fault, **options):
    @attrs.frozen
    class Faulty(Backend):
        name = "faulty"
        setup = f"import runpy; runpy.run_path({FAULTY_GROUPS!r})"

        def problem(self, host, ranks):
            return "it has room for three ranks" if ranks > 3 else None

    return Launcher("localhost:2", backend=Faulty(), via="direct", env={"FAULT": fault}, **options)


def checks(verification, status, size):
    return {o.check for o in verification.outcomes if (o.status, o.world_size) == (status, size)}


def test_gloo_passes_under_torchrun_and_the_caller_imports_no_torch():
    script = """
import sys
from launchlib import Launcher
from launchlib.collectives import verify
print(verify(Launcher("localhost"), progress=True).to_json())
assert not {"torch", "mpi4py", "numpy", "matplotlib"} & set(sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    verification = Verification("", tuple(Outcome(**row) for row in json.loads(run.stdout)))
    assert verification.ok, str(verification)
    assert [checks(verification, "unsupported", size) for size in (1, 2, 3, 4)] == [NEED_TWO, *[set()] * 3]
    assert "91/92 timeout, world of 4" in run.stderr


@pytest.mark.parametrize("mpi", ["openmpi4", "mpich"])
def test_mpi4py_passes(mpi):
    verification = verify(Launcher("localhost", backend=None, via=engine(mpi)), sizes=3)
    # MPICH 4.0 really crashes on a large in-place reduction to a root other than 0.
    failed = [
        o for o in verification.failed if (mpi, o.check, o.reason[-7:]) != ("mpich", "reduce", "SIGSEGV")
    ]
    assert not failed and verification.label == "mpi", str(verification)
    assert checks(verification, "unsupported", 3) == NOT_IN_MPI
    assert verification["futures", 3].reason == "MPI has no futures"


def test_ucc_under_mpi4py_on_hosts_that_lack_launchlib(network, capfd):
    env = {"UCC_COLL_TRACE": "info", "UCX_TLS": "tcp,self"}
    launcher = Launcher(network.hostset(), ssh=network.ssh, backend="ucc", via=engine("openmpi5"), env=env)
    verification = verify(launcher, sizes=2, api="mpi4py")
    assert verification.ok and verification.label == "mpi+ucc", str(verification)
    assert "coll_init: Allreduce" in capfd.readouterr().out


@pytest.mark.parametrize("call", [verify, benchmark, pairwise])
def test_an_mpi_without_ucc_is_not_passed_off_as_ucc(call):
    with pytest.raises(Unavailable, match="has not loaded UCC"):
        call(Launcher("localhost:1", backend="ucc", via=engine("mpich")), api="mpi4py")


def test_a_backend_that_does_nothing_fails_every_check_and_gets_no_figures():
    launcher = faulty("does_nothing", echo=False)
    verification = verify(launcher, sizes=2)
    assert not verification and not checks(verification, "passed", 2), str(verification)
    assert not checks(verification, "unsupported", 2)
    assert "before rank" in verification["barrier", 2].reason
    # With a barrier that does nothing, rank 0 may also leave the check's group while rank 1 still connects.
    assert any(words in verification["timeout", 2].reason for words in ("never joined", "connectFullMesh"))
    assert "element 0 is -1 and should be" in verification["all_gather", 2].reason

    result = benchmark(launcher, ["all_reduce", "send_recv"], sizes=64)
    assert {(timing.status, timing.p50_us) for timing in result.timings} == {("failed", None)}
    assert not result and "WRONG RESULTS in 4 of 4" in str(result)


def test_a_backend_that_misroutes_fails_by_its_values():
    names = [
        "barrier",
        "broadcast",
        "reduce",
        "all_reduce",
        "all_gather",
        "gather",
        "scatter",
        "reduce_scatter",
    ]
    names += ["reduce_scatter_tensor", "all_to_all_single", "all_to_all_uneven", "send_recv", "bfloat16"]
    verification = verify(faulty("misroutes"), sizes=3, checks=names)
    assert checks(verification, "passed", 3) == {"barrier"}, str(verification)
    assert all(" and should be " in outcome.reason for outcome in verification.failed), str(verification)
    assert len(verification.failed) == len(names) - 1


def test_errors_crashes_and_hangs_fail_their_own_cells():
    launcher = faulty("breaks", policy=Policy(timeout=6), echo=False)
    names = ["broadcast", "reduce", "gather", "all_gather", "scatter", "all_reduce"]
    verification = verify(launcher, sizes=[2, 3, 4], checks=names)
    expected = {
        ("broadcast", 2): ("failed", "a bug in the backend"),
        ("reduce", 2): ("failed", "SIGABRT"),
        ("gather", 2): ("unsupported", "no <gather> here"),
        ("all_gather", 2): ("failed", "element 0 is -1"),  # wrong for floats, and refused for integers
        ("scatter", 2): ("failed", "it hangs"),
        ("all_reduce", 2): ("passed", ""),
        ("all_reduce", 3): ("failed", "three is a crowd"),
        ("all_reduce", 4): ("unsupported", "room for three"),
    }
    for cell, (status, words) in expected.items():
        assert verification[cell].status == status and words in verification[cell].reason, str(verification)
    assert "no &lt;gather&gt; here" in verification._repr_html_()


def test_a_backend_that_is_missing_raises():
    with pytest.raises(HostError, match="nowhere"):
        verify(Launcher("localhost", backend=launchlib.backends.Ucc(library="/nowhere")))


def test_the_matrix_as_text_and_data():
    outcomes = [Outcome("gather", 1, "passed"), Outcome("gather", 2, "failed", 'a "b",\nc')]
    outcomes += [Outcome("ddp", size, "unsupported", "none") for size in (1, 2)]
    verification = Verification("x", tuple(outcomes))
    assert [line.split() for line in str(verification).splitlines()[:5]] == [
        ["x:", "1", "passed,", "1", "failed,", "2", "unsupported"],
        [],
        ["check", "1", "rank", "2", "ranks"],
        ["gather", "passed", "FAILED", "[1]"],
        ["ddp", "unsupported", "[2]", "unsupported", "[2]"],
    ]
    assert list(csv.DictReader(io.StringIO(verification.to_csv())))[1]["reason"] == outcomes[1].reason
    assert not Verification("x", tuple(outcomes[2:])).ok, "a backend that refuses everything"


def test_cells_stay_text_in_a_spreadsheet():
    reasons = {"=1+1": "'=1+1", " @SUM(A1)": "' @SUM(A1)", "10%\r=2": "10%\\r=2", "a - b": "a - b"}
    text = Verification("x", tuple(Outcome("ddp", 2, "failed", reason) for reason in reasons)).to_csv()
    assert [row["reason"] for row in csv.DictReader(io.StringIO(text, newline=""))] == [*reasons.values()]


@pytest.mark.parametrize(
    ("launcher", "options", "words"),
    [
        ("localhost:2", {}, "pass a Launcher"),
        (Launcher("localhost"), {"sizes": [0]}, "at least 1"),
        (Launcher("localhost"), {"sizes": "1,2"}, "whole number"),
        (Launcher("localhost"), {"sizes": []}, "empty"),
        (Launcher("localhost"), {"checks": "allreduce"}, "choose from barrier"),
        (Launcher("localhost"), {"api": "mpi"}, "'torch' or 'mpi4py'"),
        (Launcher("localhost", backend=None), {}, "via='mpirun'"),
        (Launcher(HostSet("a,b", share=Share(0, 1234))), {"sizes": 1}, "2 or more"),
    ],
)
def test_bad_arguments_are_refused_before_any_host_is_touched(launcher, options, words):
    with pytest.raises(SpecError, match=words):
        verify(launcher, **options)
