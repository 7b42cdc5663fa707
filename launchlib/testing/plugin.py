"""Options, the marker and the fixtures. pytest loads this on every run, so it stays light."""

from __future__ import annotations

import os
import sys

import pytest

from launchlib.testing import groups, marker
from launchlib.testing.groups import mpi_group  # noqa: F401 - pytest finds fixtures among a plugin's names
from launchlib.testing.marker import ON_RANK


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("launchlib", "distributed tests").addoption
    add("--launchlib-hosts", metavar="HOSTS", help="where the ranks run, such as 'gpu[01-02]:8'")
    add(
        "--launchlib-options",
        metavar="FLAGS",
        default="",
        help="flags of `launchlib run`, as in --launchlib-options='--sync . --backend nccl'",
    )
    add(
        "--launchlib-timeout",
        metavar="SECONDS",
        type=float,
        default=120.0,
        help="a distributed test fails with every rank's stack after so long (default: 120)",
    )


def pytest_configure(config: pytest.Config) -> None:
    if not marker.is_timeout(seconds := config.getoption("launchlib_timeout")):
        raise pytest.UsageError(f"--launchlib-timeout takes seconds, above 0, not {seconds:g}")
    config.addinivalue_line("markers", marker.DECLARATION)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker.is_marked(metafunc.definition) and not groups.uses_group(metafunc.definition):
        metafunc.fixturenames.append(marker.PARAMETER)
        metafunc.parametrize(marker.PARAMETER, marker.shapes(metafunc.definition), ids=str)


def pytest_collection_finish(session: pytest.Session) -> None:
    plugins = session.config.pluginmanager
    if plugins.has_plugin(ON_RANK) or session.config.getoption("collectonly"):
        return
    if groups.is_under_mpirun() and any(map(groups.uses_group, session.items)):
        from launchlib.testing.lockstep import Lockstep

        Lockstep.join(session.config)
    if any(map(marker.needs_ranks, session.items)):
        from launchlib.testing.delegate import Delegate

        plugins.register(Delegate(session))


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    has_broken_off = exitstatus in (
        pytest.ExitCode.INTERRUPTED,
        pytest.ExitCode.INTERNAL_ERROR,
        pytest.ExitCode.USAGE_ERROR,
    )
    if has_broken_off and groups.is_under_mpirun() and "mpi4py.MPI" in sys.modules:
        # Leaving MPI in order would wait for the other ranks, while they wait for this one.
        sys.modules["mpi4py.MPI"]._set_abort_status(int(exitstatus))
    else:
        session.config.add_cleanup(groups.free_all)


@pytest.fixture(scope="session")
def rank(request: pytest.FixtureRequest) -> int:
    """This process's rank in a distributed test."""
    return int(os.environ["RANK"] if _is_on_rank(request) else groups.world().rank)


@pytest.fixture(scope="session")
def world_size(request: pytest.FixtureRequest) -> int:
    """How many ranks run this distributed test."""
    return int(os.environ["WORLD_SIZE"] if _is_on_rank(request) else groups.world().size)


def _is_on_rank(request: pytest.FixtureRequest) -> bool:
    """False under ``mpirun pytest``, where MPI knows the answer."""
    is_on_rank = request.config.pluginmanager.has_plugin(ON_RANK)
    if not is_on_rank and not groups.is_under_mpirun():
        pytest.fail(f"{request.fixturename} is for tests with pytest.mark.distributed", pytrace=False)
    return is_on_rank
