"""What one agent takes for the end of another, on real sockets."""

import contextlib
import select
import socket
import struct
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from launchlib.agent import witness
from launchlib.protocol.wire import greeting


class Steps:
    """A loop whose work the test runs by hand, so that it knows when nothing more will happen."""

    def __init__(self):
        self.readers, self.work = {}, []

    def on_readable(self, descriptor, callback):
        self.readers[descriptor] = callback

    def in_thread(self, work, then):
        self.work.append(lambda: then(work()))

    def settle(self):
        for reader in filter(None, list(self.readers.values())):
            reader()
        while self.work:
            self.work.pop()()


@pytest.fixture
def watch(monkeypatch):
    """Has a witness connect to a port, where ``answer`` is called. Gives its loop, and the ends it saw."""
    monkeypatch.setattr(witness, "_KNOCK_PAUSES", (0, 0))

    def begin(port, answer):
        scene = types.SimpleNamespace(loop=Steps(), ends=[])
        witness.Witness(scene.loop, "run", ("127.0.0.1", port), lambda: scene.ends.append(port))
        with ThreadPoolExecutor(1) as pool:
            connecting = pool.submit(scene.loop.work.pop())
            scene.answer = answer()
            connecting.result()
        return scene

    return begin


@pytest.mark.parametrize(
    ("is_direct", "is_orderly", "still_listens", "is_seen"),
    [
        (True, True, False, True),
        (True, False, False, False),
        (True, True, True, False),  # Something on the way closed an idle connection.
        (False, True, False, False),  # A proxy has ended, and the agent behind it has not.
    ],
)
def test_an_end_is_a_direct_connection_closed_in_order_and_then_a_refusal(
    watch, is_direct, is_orderly, still_listens, is_seen
):
    def answer():
        visitor, origin = listener.accept()
        visitor.send(greeting("run", origin[1] ^ (not is_direct)))
        return visitor

    with socket.create_server(("127.0.0.1", 0)) as listener:
        scene = watch(listener.getsockname()[1], answer)
        if not still_listens:
            listener.close()
        with scene.answer as visitor:
            if not is_orderly:
                visitor.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        scene.loop.settle()
    assert bool(scene.ends) is is_seen


@pytest.mark.parametrize("fault", ["its run closes", "its connection is closed"])
def test_an_agent_that_lives_on_is_not_seen_to_end(watch, fault):
    def answer():
        assert select.select(list(loop.readers), [], [], 30)[0]
        loop.settle()

    with contextlib.closing(watched := witness.Watched(loop := Steps(), "run", lambda: False)):
        scene = watch(watched.port, answer)
        assert any(scene.loop.readers.values())
        if fault == "its run closes":
            watched.close()
        else:
            watched._connection.shutdown(socket.SHUT_WR)
        scene.loop.settle()
    assert not scene.ends
