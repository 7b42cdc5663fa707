import os
import subprocess
import sys

import pytest
from support import require_mpirun, require_ucc

WITH_TORCH = """
    import os, signal, time
    import pytest

    @pytest.fixture
    def dist():
        import torch.distributed
        return torch.distributed

    def total(dist, value):
        import torch
        tensor = torch.tensor([value])
        dist.all_reduce(tensor)
        return tensor.item()

    @pytest.mark.distributed(world_size=[1, 3], backend=["gloo", "ucc"])
    @pytest.mark.parametrize("factor", [2, 5])
    def test_sum(dist, rank, world_size, factor):
        assert dist.get_backend() in os.environ["PYTEST_CURRENT_TEST"]
        assert total(dist, (rank + 1) * factor) == factor * world_size * (world_size + 1) // 2

    three = pytest.mark.distributed(world_size=3, backend="gloo")

    @three
    def test_assert(dist, rank):
        print(f"word of rank {rank}")
        assert [1, 2, 3] == [1, 2, 3 + (rank == 1)]
        dist.barrier()

    @three
    def test_crash(dist, rank):
        if rank == 2:
            print("last words")
            os.kill(os.getpid(), signal.SIGSEGV)
        dist.barrier()

    @three
    def test_skip(dist, rank):
        if rank == 1:
            pytest.skip("not here")
        dist.barrier()

    def load_batch():
        time.sleep(600)

    @pytest.mark.distributed(world_size=3, backend="gloo", timeout=3)
    def test_hang(dist, rank):
        if rank == 2:
            load_batch()
        dist.barrier()

    @three
    def test_destroys_the_group(dist):
        dist.destroy_process_group()

    @three
    def test_afterwards(dist):
        assert total(dist, 1) == 3

    @pytest.mark.distributed(backend="smddp")
    def test_missing():
        raise AssertionError
"""


@pytest.fixture(scope="module")
def with_torch(run_suite):
    return run_suite(WITH_TORCH, f"--launchlib-options=--prepend LD_LIBRARY_PATH={require_ucc()}")


def test_every_combination_runs_and_each_fault_is_one_outcome(with_torch):
    sums = {
        f"test_sum[ranks{size}-{backend}-{factor}]": "passed"
        for size in (1, 3)
        for backend in ("gloo", "ucc")
        for factor in (2, 5)
    }
    assert with_torch.code == 1
    assert with_torch.outcomes == {
        **sums,
        "test_assert[ranks3-gloo]": "failure",
        "test_crash[ranks3-gloo]": "failure",
        "test_skip[ranks3-gloo]": "skipped",
        "test_hang[ranks3-gloo]": "failure",
        "test_destroys_the_group[ranks3-gloo]": "passed",
        "test_afterwards[ranks3-gloo]": "passed",
        "test_missing[ranks2-smddp]": "skipped",
    }


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("test_assert[ranks3-gloo]", ["At index 2 diff: 3 != 4", "rank 1 of 3", "word of rank 1", "barrier"]),
        ("test_crash[ranks3-gloo]", ["rank 2", "SIGSEGV", "last words", "test_crash"]),
        ("test_skip[ranks3-gloo]", ["rank 1: not here", "test_suite.py"]),
        ("test_hang[ranks3-gloo]", ["timeout of 3 s", "ranks 0-1 in barrier", "rank 2 in load_batch"]),
        ("test_missing[ranks2-smddp]", ["smdistributed.dataparallel"]),
    ],
)
def test_the_report_has_the_evidence(with_torch, name, pieces):
    assert [piece for piece in pieces if piece not in with_torch.detail(name)] == []


PLAIN = """
    import os, unittest, warnings
    import pytest

    pytestmark = pytest.mark.distributed(backend=None, via="direct")
    made = []

    @pytest.fixture(scope="module")
    def wide(rank):
        made.append(rank)
        yield
        open(f"torn-down-{os.getpid()}", "w").close()

    @pytest.fixture
    def broken(rank):
        assert rank != 1, "in set-up"

    @pytest.fixture
    def broken_later(rank):
        yield
        assert rank != 1, "in tear-down"

    @pytest.mark.parametrize("turn", [0, 1])
    def test_wide_fixture(wide, rank, turn, tmp_path, pytestconfig, record_property):
        assert made == [rank] and not list(tmp_path.iterdir())
        (tmp_path / "mine").touch()
        record_property("colour", pytestconfig.getoption("colour"))

    def test_setup(broken): pass

    def test_teardown(broken_later): pass

    @pytest.mark.xfail(strict=True, raises=KeyError)
    def test_xfail(rank):
        {0: 0}[rank]

    @pytest.mark.xfail(strict=True)
    def test_xpass(): pass

    @pytest.mark.filterwarnings("error")
    def test_warning():
        warnings.warn("careful")

    def test_failure_outweighs_skip(rank):
        assert rank == 0
        pytest.skip()

    def test_exit(rank):
        os._exit(0)

    def test_subtest(subtests, rank):
        with subtests.test():
            assert rank == 0

    @pytest.mark.parametrize("world_size", [3])
    def test_size_as_parameter(world_size): pass

    @pytest.mark.parametrize("x", [pytest.param(0, marks=pytest.mark.distributed(world_size=3))])
    def test_size_on_parameter(x): pass

    @pytest.mark.distributed(wolrd_size=2)
    class TestTypo(unittest.TestCase):
        def test_typo(self): pass

    class TestOldStyle(unittest.TestCase):
        def test_case(self):
            self.assertEqual(os.environ["RANK"], "0")
"""
OPTION = "def pytest_addoption(parser): parser.addoption('--colour')"
LOCAL = """
    import os
    def test_local(): assert "RANK" not in os.environ
    def test_local_rank(rank): pass
"""
PLAIN_OUTCOMES = {
    "test_wide_fixture[ranks2-direct-0]": "passed",
    "test_wide_fixture[ranks2-direct-1]": "passed",
    "test_setup[ranks2-direct]": "error",
    "test_teardown[ranks2-direct]": "error",
    "test_xfail[ranks2-direct]": "skipped",
    "test_xpass[ranks2-direct]": "failure",
    "test_warning[ranks2-direct]": "failure",
    "test_failure_outweighs_skip[ranks2-direct]": "failure",
    "test_exit[ranks2-direct]": "failure",
    "test_subtest[ranks2-direct]": "failure",
    "test_size_as_parameter[ranks2-direct-3]": "error",
    "test_size_on_parameter[ranks2-direct-0]": "error",
    "test_typo": "error",
    "test_case": "failure",
    "test_local": "passed",
    "test_local_rank": "error",
}


@pytest.mark.parametrize("options", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_pytest_features_keep_their_meaning(run_suite, options):
    ran = run_suite(PLAIN, "--colour=red", *options, conftest=OPTION, test_then=LOCAL)
    assert ran.outcomes == PLAIN_OUTCOMES
    assert ran.cases["test_wide_fixture[ranks2-direct-1]"].find("*/property").get("value") == "red"
    assert "got wolrd_size=" in ran.detail("test_typo")
    assert "rank 1: AssertionError: '1' != '0'" in ran.detail("test_case")


def test_x_and_k_apply_and_wide_fixtures_are_torn_down(run_suite):
    ran = run_suite(PLAIN, "-x", "-k", "wide or warning or subtest", conftest=OPTION)
    assert list(ran.outcomes.values()) == ["passed", "passed", "failure"]
    assert len(list(ran.folder.glob("torn-down-*"))) == 2


def test_a_wide_fixture_that_fails_at_the_end_fails_the_run(run_suite):
    suite = PLAIN.replace('"w").close()', '"w").close(); assert rank == 0, "left dirty"')
    ran = run_suite(suite, "-k", "wide or test_local and not local_rank", conftest=OPTION, test_then=LOCAL)
    assert list(ran.outcomes.values()) == ["passed", "passed", "error"]
    assert "fixtures of ranks2-direct" in ran.text and "left dirty" in ran.detail("test_local")


@pytest.mark.allow_leaks("folders")  # pytest keeps the last few tmp_path.
def test_options_point_the_suite_at_hosts(run_suite, network):
    suite = """
        import getpass, socket, pytest
        from launchlib.testing import parametrize_mpi_groups

        @pytest.mark.distributed(world_size=[2, 3, 5], backend=None, via="direct")
        def test_where(rank, world_size, tmp_path):
            assert socket.gethostname() == "box" + {2: "01", 3: "001"}[world_size][rank]
            assert f"/pytest-of-{getpass.getuser()}/" in str(tmp_path) and not list(tmp_path.iterdir())
            (tmp_path / "mine").touch()

        @parametrize_mpi_groups(2)
        def test_mpi(mpi_group):
            assert mpi_group.comm.allgather(socket.gethostname()) == ["box0", "box1"]
    """
    network.install_launchlib()
    options = f"--sync . --ssh-config {network.ssh.config_file} --mpirun {require_mpirun('openmpi4')}"
    flags = ["--launchlib-hosts=node[0-1]:2", f"--launchlib-options={options}"]
    ran = run_suite(suite, *flags)
    assert list(ran.outcomes.values()) == ["passed", "passed", "skipped", "passed"]
    assert "needs 5 ranks" in ran.detail("test_where[ranks5-direct]")
    for mpi in "openmpi5", "mpich5":
        ran = run_suite(suite, flags[0], f"{flags[1]} --mpirun {require_mpirun(mpi)}", "-k", "test_mpi")
        assert ran.outcomes == {"test_mpi[ranks2]": "passed"}

    network.hosts[1].kill()
    assert list(run_suite(suite, *flags, "-k", "ranks2").outcomes.values()) == ["error", "error"]


def test_a_shipped_suite_runs_from_a_subfolder_with_an_editors_absolute_paths(network, tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "own.ini").write_text("[pytest]\npython_functions = check_*\n")
    (tmp_path / "tests/test_it.py").write_text(
        "import os, pytest\n"
        "@pytest.mark.distributed(world_size=1, backend=None, via='direct')\n"
        "def check_it(): assert os.getcwd().startswith('/home/guest/')"
    )
    network.install_launchlib()
    options = f"--launchlib-options=--hosts node1 --sync .. --ssh-config {network.ssh.config_file}"
    paths = [f"--rootdir={tmp_path}", "-c", tmp_path / "own.ini", "--confcutdir", tmp_path]
    command = [sys.executable, "-m", "pytest", options, *paths, "--", tmp_path / "tests/test_it.py"]
    done = subprocess.run(command, cwd=tmp_path / "tests", stdout=subprocess.PIPE, text=True)
    assert "1 passed" in done.stdout, done.stdout


@pytest.mark.parametrize(("option", "words"), [("options=--hots a", "--hots"), ("timeout=0", "above 0")])
def test_a_bad_option_is_a_usage_error(run_suite, option, words):
    ran = run_suite(PLAIN, f"--launchlib-{option}", conftest=OPTION)
    assert ran.code == pytest.ExitCode.USAGE_ERROR
    assert words in ran.text


def test_one_pytest_on_each_pod_is_refused(run_suite):
    pod = {"PET_NNODES": "2", "PET_NODE_RANK": "0", "PET_MASTER_ADDR": "127.0.0.1"}
    ran = run_suite(PLAIN, conftest=OPTION, env={**os.environ, **pod})
    assert ran.code == pytest.ExitCode.USAGE_ERROR
    assert "each of 2 hosts runs this pytest" in ran.text


def test_loading_the_plugin_is_light():
    code = "import sys, launchlib.testing.plugin; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"torch", "fabric", "paramiko", "mpi4py"}
