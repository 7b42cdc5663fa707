import os

import pytest
from support import require_mpirun

from launchlib import SpecError
from launchlib.testing import parametrize_mpi_groups

HEAD = """
    import pytest
    from mpi4py import MPI
    from launchlib.testing import parametrize_mpi_groups

    seen = {}
"""
GOOD = """
    @pytest.mark.parametrize("turn", [0, 1])
    @parametrize_mpi_groups(2, 4, 9)
    def test_first_ranks(mpi_group, turn):
        comm = mpi_group.comm
        assert comm.allgather(MPI.COMM_WORLD.rank) == list(range(mpi_group.size))
        assert seen.setdefault(comm.size, comm) is comm
"""
SKIPS = """
    @parametrize_mpi_groups(2)
    def test_skips(mpi_group):
        if mpi_group.rank == 1:
            pytest.skip("not here")
"""
FAILS = """
    @parametrize_mpi_groups(3)
    def test_fails(mpi_group):
        assert mpi_group.rank != 2, "the third"
"""
HANGS = FAILS + "        mpi_group.comm.barrier()\n"
HANGS_WITHOUT_GROUP = """
    def test_world(rank):
        assert rank != 1, "the second"
        MPI.COMM_WORLD.recv(source=1)
"""
NEXT = """
    @parametrize_mpi_groups(3)
    def test_next(mpi_group):
        assert mpi_group.comm.allreduce(1) == 3
"""


def under_mpirun(run_suite, source, *args, ranks=4):
    mpirun = [require_mpirun("openmpi4"), "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]
    return run_suite(source, *args, before=mpirun, env={**os.environ, "MPI4PY_LIBMPI": "libmpi.so.40"})


def test_under_mpirun_groups_are_the_first_ranks(run_suite):
    ran = under_mpirun(run_suite, HEAD + GOOD + SKIPS, ranks=8)
    assert ran.code == 0
    assert sorted(ran.outcomes.values()) == ["passed"] * 4 + ["skipped"] * 3
    assert "rank 1: Skipped: not here" in ran.detail("test_skips[ranks2]")
    assert "needs 9 ranks, and mpirun started 8" in ran.detail("test_first_ranks[ranks9-0]")
    assert "outside the group of 2" in ran.text


@pytest.mark.parametrize(("options", "expected"), [([], ["failure", "passed"]), (["-x"], ["failure"])])
def test_under_mpirun_every_rank_hears_of_a_failure(run_suite, options, expected):
    ran = under_mpirun(run_suite, HEAD + FAILS + NEXT, *options)
    assert ran.code == 1
    assert list(ran.outcomes.values()) == expected
    assert "Failed on rank 2" in ran.detail("test_fails[ranks3]")


@pytest.mark.parametrize(
    ("source", "evidence"),
    [
        (HANGS, "AssertionError: the third"),
        (HANGS_WITHOUT_GROUP + NEXT, "AssertionError: the second"),
        (NEXT.replace("assert", "mpi_group.comm.recv();"), "in test_next"),
        ("    assert MPI.COMM_WORLD.rank != 1, 'at import'\n" + NEXT, "at import"),
        (NEXT + "    if MPI.COMM_WORLD.rank == 1: test_odd = test_next\n", "the end of the run"),
    ],
    ids=["failure", "no group", "deadlock", "collection", "other tests"],
)
def test_under_mpirun_nothing_hangs_the_run(run_suite, source, evidence):
    timeout = f"--launchlib-timeout={2 if 'recv' in source else 100}"
    ran = under_mpirun(run_suite, HEAD + source, timeout, ranks=3)
    assert ran.code != 0
    assert evidence in ran.text


def test_plain_pytest_launches_the_ranks(run_suite):
    source = HEAD + GOOD.replace("4, 9", "3") + HANGS + NEXT
    ran = run_suite(source, f"--launchlib-options=--mpirun {require_mpirun('mpich')}")
    assert list(ran.outcomes.values()) == ["passed"] * 4 + ["failure", "passed"]
    assert "rank 2: AssertionError: the third" in ran.detail("test_fails[ranks3]")


def test_a_suite_may_import_the_fixture_or_build_on_it(run_suite):
    imported = """
        import pytest
        from launchlib.testing import mpi_group

        def test_imported(mpi_group):
            assert mpi_group.comm.allreduce(1) == 2

        class TestWrapped:
            @pytest.fixture
            def mpi_group(self, mpi_group):
                return mpi_group.comm

            def test_wrapped(self, mpi_group):
                assert mpi_group.allreduce(1) == 2
    """
    ran = run_suite(imported, f"--launchlib-options=--mpirun {require_mpirun('mpich')}")
    assert ran.outcomes == {"test_imported": "passed", "test_wrapped": "passed"}


def test_without_mpirun_the_tests_skip(run_suite):
    ran = run_suite(
        HEAD.replace("from mpi4py import MPI", "") + NEXT, "--launchlib-options=--mpirun no-mpirun"
    )
    assert "no-mpirun is not on PATH" in ran.detail("test_next[ranks3]")
    assert ran.outcomes == {"test_next[ranks3]": "skipped"}


@pytest.mark.parametrize("sizes", [(), (0,), ([2, 4],), ("2",), (True,)])
def test_bad_sizes_are_refused(sizes):
    with pytest.raises(SpecError, match="sizes of 1 or more"):
        parametrize_mpi_groups(*sizes)
