"""Large arguments and values: through the hatch on this machine, and in pieces over SSH."""

import contextlib
import functools
import gc
import logging
import os
import resource
import signal
import subprocess
import threading
from pathlib import Path

import numpy
import pytest
from support import faults, outages, require, wait_until
from support.namespaces import find

from launchlib import JobFailed, Launcher, LaunchError

PLAIN = Launcher("localhost:2", via="direct", backend=None, echo=False)
DATA = numpy.arange(400_000)


@pytest.fixture
def far(network):
    return PLAIN.replace(hosts="node0:2", ssh=network.ssh)


def probes():
    """Made here, so that they travel by value and the hosts need not import this file."""

    def file_behind(array):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(number, 16) for number in line.split()[0].split("-"))
            if start <= array.ctypes.data < end:
                return int(line.split()[4])

    def add_rank(array, columns, text):
        array += int(os.environ["RANK"]) + 1
        return array, columns, text, file_behind(array)

    return add_rank


@pytest.mark.parametrize("place", ["here", "far"])
def test_ranks_share_one_copy_and_each_writes_only_to_its_own(request, place):
    launcher = PLAIN if place == "here" else request.getfixturevalue("far")
    work = functools.partial(probes(), DATA, numpy.asfortranarray(DATA.reshape(4, -1)), os.urandom(1 << 21))
    with launcher.connect() as cluster, cluster.session() as session:
        for values in (session.call(work), cluster.call(work), cluster.run(work).values):
            assert len({file for *_, file in values} - {0}) == 1
            for rank, (array, columns, text, _) in enumerate(values):
                array -= rank + 1
                assert (array == DATA).all() and (columns == work.args[1]).all() and text == work.args[2]
    assert DATA[0] == 0


def test_arrays_that_are_kept_hold_no_descriptor_and_others_are_freed():
    def files_of(pid):
        return len(os.listdir(f"/proc/{pid}/fd")), Path(f"/proc/{pid}/maps").read_text().count("(deleted)")

    with PLAIN.session() as session:
        session.push(first=DATA)
        gc.collect()  # Of the arrays of earlier tests.
        pids = [os.getpid(), faults.controller_pid(), faults.helpers(None)["agent"], *session.call(os.getpid)]
        before, kept = [files_of(pid) for pid in pids], []
        for number in range(5):
            session.push(**{f"kept{number}": DATA})
            kept += session.pull("first")

        def has_grown_by(mappings):
            now = [files_of(pid) for pid in pids]
            return all(a <= c and b <= d + mappings for (a, b), (c, d) in zip(now, before, strict=True))

        wait_until(lambda: has_grown_by(10))
        assert files_of(os.getpid())[1] >= before[0][1] + 10  # So they have come through the hatch.
        kept.clear()
        session.execute("del kept0, kept1, kept2, kept3, kept4")
        wait_until(lambda: has_grown_by(0))


@contextlib.contextmanager
def no_room(pid):
    """As on a full disk, its writes to a file fail."""
    old = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1 << 20, old[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, old)


def test_a_lack_of_room_here_is_an_error_for_a_call_and_none_for_a_value():
    with PLAIN.session() as session:
        with pytest.raises(LaunchError, match=r"no room here for the 3,2.* bytes.*TMPDIR"), no_room(0):
            session.push(data=DATA)
        session.push(data=DATA)
        with no_room(session.call(os.getpid)[0]):
            assert all((array == DATA).all() for array in session.pull("data"))


def test_a_lack_of_room_on_a_host_fails_only_that_call(network, far):
    with far.session() as session:
        agent = faults.helpers(network.hosts[0])["agent"]
        limit = [
            "prlimit",
            f"--pid={Path(f'/proc/{agent}/status').read_text().split('NSpid:')[1].split()[1]}",
        ]
        network.hosts[0].run([*limit, f"--fsize={1 << 20}:"])
        with pytest.raises(JobFailed, match=r"(?s)no room for its 3,2.* bytes.*still usable"):
            session.push(data=DATA)
        network.hosts[0].run([*limit, "--fsize=unlimited:"])
        assert session.call(len, DATA) == [len(DATA)] * 2


@contextlib.contextmanager
def in_mid_transfer(network, doing, action):
    """The line crawls until the first word of progress. Then comes the action, and the line is fast again."""
    tc, host = [require(find("tc"), "needs tc, from iproute2"), "qdisc"], network.hosts[0]
    is_upload, has_spoken = doing.startswith("sending"), threading.Event()
    run = (
        functools.partial(subprocess.run, check=True)
        if is_upload
        else functools.partial(host.run, as_root=True)
    )
    device = ["dev", network.ssh_bridge if is_upload else "eth0", "root"]

    def act():
        try:
            if has_spoken.wait(60):
                action()
        finally:
            run([*tc, "del", *device])

    handler, logger = logging.Handler(), logging.getLogger("launchlib")
    handler.emit = lambda record: f"{doing}: " in record.getMessage() and has_spoken.set()
    run([*tc, "add", *device, "tbf", "rate", "4mbit", "burst", "16k", "limit", "4m"])
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    thread = threading.Thread(target=act)
    thread.start()
    try:
        yield
    finally:
        thread.join()
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    assert has_spoken.is_set()


def test_an_interrupt_in_mid_transfer_keeps_the_session(network, far):
    interrupt = functools.partial(signal.pthread_kill, threading.get_ident(), signal.SIGINT)
    with far.session() as session:
        session.push(data=1)
        with in_mid_transfer(network, "sending the arguments", interrupt), pytest.raises(KeyboardInterrupt):
            session.push(data=bytes(200 << 20))
        wait_until(lambda: session.is_usable, 60)
        assert session.pull("data") == [1, 1]
        with in_mid_transfer(network, "receiving the values", interrupt), pytest.raises(KeyboardInterrupt):
            session.call(bytes, 200 << 20)
        wait_until(lambda: session.is_usable, 60)
        session.push(data=DATA)
        assert all((array == DATA).all() for array in session.pull("data"))


def test_a_connection_that_breaks_in_mid_transfer_loses_nothing(network, far):
    data, reset = os.urandom(30 << 20), functools.partial(outages.reset, network.hosts[0], "controller")
    with far.session() as session:
        with in_mid_transfer(network, "sending the arguments", reset):
            session.push(data=data)
        with in_mid_transfer(network, "receiving the values", reset):
            is_whole = session.pull("data", [1]) == [data]
    assert is_whole
