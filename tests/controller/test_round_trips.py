"""How often the controller has to wait for the hosts. A gate holds its orders back, so nothing is timed."""

import contextlib
import json
import select
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import wait_until

from launchlib import Exec, Launcher

# Hands its command and its streams to the test, and stays until that hangs up.
HAND_OVER = """import json, socket, sys
line = socket.socket(socket.AF_UNIX); line.connect(sys.argv[1])
socket.send_fds(line, [json.dumps(sys.argv[2:]).encode()], [0, 1]); line.recv(1)"""


class Gate:
    """Stands in the way to one host. The way back is always open."""

    def __init__(self, door, ssh):
        self._line = door.accept()[0]
        words, (incoming, outgoing), *_ = socket.recv_fds(self._line, 1 << 16, 2)
        with open(outgoing, "wb"):
            self._ssh = subprocess.Popen([*ssh, *json.loads(words)], stdin=subprocess.PIPE, stdout=outgoing)
        self.held, self._is_shut, self._lock = b"", False, threading.Lock()
        self._thread = threading.Thread(target=self._carry, args=[incoming])
        self._thread.start()

    def let_through(self, then_shut):
        with self._lock:
            self._is_shut = then_shut
            self._pass_on()

    def has_order(self, name):
        """Packets are small, and a pipe delivers those whole."""
        return f'"op":"{name}"'.encode() in self.held

    def close(self):
        self._thread.join()

    def _pass_on(self):
        with contextlib.suppress(BrokenPipeError):
            self._ssh.stdin.write(self.held)
            self._ssh.stdin.flush()
        self.held = b""

    def _carry(self, descriptor):
        with self._line, self._ssh, open(descriptor, "rb", buffering=0) as incoming:
            while self._ssh.poll() is None:
                if select.select([incoming], [], [], 0.05)[0]:
                    if not (data := incoming.read(1 << 20)):
                        return
                    with self._lock:
                        self.held += data
                        self._is_shut or self._pass_on()


@pytest.fixture
def gated(network, tmp_path):
    """A cluster of two hosts, and a function that gives the work one round trip for each list of orders."""
    gates = []

    def within(work, *turns):
        work()
        for gate in gates:
            gate.let_through(then_shut=True)
        outcome = threads.submit(work)
        try:
            for names in turns:
                for name in names:
                    hosts = any if name == "ReservePorts" else all
                    wait_until(lambda: hosts(gate.has_order(name) for gate in gates), 20, name)  # noqa: B023
                for gate in gates:
                    gate.let_through(then_shut=True)
            return outcome.result(20)
        finally:
            for gate in gates:
                gate.let_through(then_shut=False)

    with socket.socket(socket.AF_UNIX) as door, ThreadPoolExecutor(1) as threads:
        door.bind(str(tmp_path / "door"))
        door.listen()
        door.settimeout(60)
        threads.submit(lambda: gates.extend(Gate(door, ["ssh", "-F", network.ssh.config_file]) for _ in "ab"))
        transport = Exec([sys.executable, "-c", HAND_OVER, str(tmp_path / "door"), "{host}"])
        with Launcher(
            "node0:1,node2:1", transport=transport, echo=False, via="torchrun"
        ).connect() as cluster:
            yield cluster, within
    for gate in gates:
        gate.close()


def test_a_call_takes_one_round_trip_and_a_repeated_launch_three(network, gated):
    cluster, within = gated
    for host in network.hosts:
        host.write(f"{host.home}/script.py", "print(7)")
    direct, opening = cluster.replace(via="direct", backend=None), ["OpenRun", "ReservePorts"]
    with direct.session() as session:
        assert within(lambda: session.call(int, "7"), ["PassCall"]) == [7, 7]
    call, script = [opening, ["Launch", "PassCall"]], [[*opening, "Fingerprint"], ["Launch"]]
    assert within(lambda: cluster.call(int, "7"), *call, ["CloseWhenDone"]) == [7, 7]  # Through torchrun.
    assert within(lambda: direct.run("script.py"), *script, ["CloseWhenDone"]).stdout(1) == "7\n"
