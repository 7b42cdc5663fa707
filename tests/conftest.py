"""Isolation, test hosts, the leak check and the watchdog. docs/contributing.md explains them."""

import contextlib
import faulthandler
import glob
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from support import hosts, leaks, namespaces, require, slurm, slurm_lab

WATCHDOG_SECONDS = 180
_TEMP_FOLDER = pytest.StashKey()
_FAILED = pytest.StashKey()
_networks = []


def pytest_configure(config):
    namespaces.isolate()
    namespaces.adopt_orphans()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` leaves it ignored.
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/tmp")  # tmp_path stays outside the folder below.
    # Short, because the path of a Unix socket holds 107 bytes.
    folder = config.stash[_TEMP_FOLDER] = Path(tempfile.mkdtemp(prefix="ll-", dir="/tmp"))
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    os.environ["XDG_STATE_HOME"] = str(folder / "state")  # For fixtures wider than one test.


def pytest_itemcollected(item):
    if "make_network" in item.fixturenames:
        item.add_marker("hosts")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not glob.glob("/dev/nvidia[0-9]*"):
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    marker = item.get_closest_marker("watchdog")
    seconds = marker.args[0] if marker else WATCHDOG_SECONDS

    def bark(*_):
        faulthandler.dump_traceback(sys.__stderr__)
        pytest.fail(f"still running after {seconds} s; the captured stderr has every thread's stack")

    previous = signal.signal(signal.SIGALRM, bark)
    signal.setitimer(signal.ITIMER_REAL, seconds, 30)  # It repeats, because clean-up can hang too.
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.stash[_FAILED] = True
    return report


class _AcceptWiderFixtures:
    """getfixturevalue() can start a module or session fixture in the middle of a test."""

    def __init__(self, check):
        self.check = check

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        value = yield
        if fixturedef.scope != "function":
            self.check.accept_present()
        return value


@pytest.fixture(autouse=True)
def _leak_check(request):
    check = leaks.LeakCheck(request.config.stash[_TEMP_FOLDER], _networks)
    plugin = _AcceptWiderFixtures(check)
    request.config.pluginmanager.register(plugin)
    yield
    request.config.pluginmanager.unregister(plugin)
    allowed = {kind for marker in request.node.iter_markers("allow_leaks") for kind in marker.args}
    failed = request.node.stash.get(_FAILED, False)
    found = check.finish([kind for kind in leaks.KINDS if kind not in allowed and not failed])
    # A job's own programs leave files, such as torchrun's logs. A later test would blame launchlib.
    for host in (host for network in _networks for host in network.hosts):
        host.disk.empty_temporary_folders(but=() if "folders" in allowed or failed else ("launchlib-",))
    if found:
        pytest.fail("the test left behind:\n  " + "\n  ".join(found), pytrace=False)


@pytest.fixture(autouse=True)
def _state_folder(request):
    # Not through monkeypatch: that would keep the test's own patches in place during the leak check.
    wider = os.environ["XDG_STATE_HOME"]
    os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="state-", dir=request.config.stash[_TEMP_FOLDER])
    yield
    os.environ["XDG_STATE_HOME"] = wider


@pytest.fixture(scope="session")
def make_network():
    """``with make_network(count, ...) as network``: a Network of your own, or a skip."""

    @contextlib.contextmanager
    def make(count, **options):
        reason = hosts.unavailable()
        if os.geteuid() != 0:
            pytest.skip(reason)
        require(reason is None, reason)
        with hosts.Network(count, **options) as network:
            _networks.append(network)
            try:
                yield network
            finally:
                _networks.remove(network)

    return make


@pytest.fixture(scope="session")
def shared_network(make_network):
    """The hosts behind ``network``, for fixtures wider than one test."""
    with make_network(5, odd=[1]) as network:
        yield network


@pytest.fixture
def network(shared_network):
    """Five hosts, node0 to node4. Whatever the test breaks, or adds to their homes, is undone."""
    yield shared_network
    for host in shared_network.hosts:
        host.reset()


@pytest.fixture
def shared(network, tmp_path):
    """A folder that this machine and the hosts of ``network`` all have."""
    (tmp_path / "shared").mkdir()
    return network.share(tmp_path / "shared")


@pytest.fixture(scope="module")
def shared_lab(make_network):
    """The cluster behind ``lab``. Not for the whole session, since its daemons never rest."""
    require(not slurm.missing_programs(), f"needs Slurm and munge: {slurm.missing_programs()} are missing")
    with slurm_lab.make_lab(make_network) as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    """A Slurm cluster behind a login host, and no Slurm on our PATH. Its queue is emptied afterwards."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", shared_lab.callers_path)
        yield shared_lab
    shared_lab.reset()
