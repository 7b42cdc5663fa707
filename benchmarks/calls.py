"""Calls and their data, beside Monarch, Ray and plain ssh."""

import contextlib
import json
import os
import queue
import signal
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from measure import PYTHON, WORK, in_turn, one_thread, processes, run, show
from support import namespaces, wait_until
from support.hosts import Network
from support.software import PACKAGES_ON_HOSTS

from launchlib import SSH, Launcher

PEERS = {"launchlib": "launchlib", "Monarch": "monarch", "Ray": "ray"}
RAY_VARIABLES = {
    "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1",
    "RAY_AUTH_MODE": "disabled",
    # The rest keeps Ray from turning to any address but loopback. Check that again for a new version.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # A head may report that its statistics are off.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Else it learns its address from the route to a public one.
    "TPU_VISIBLE_CHIPS": "",  # It would ask Google's metadata service about a TPU.
}
CIPHERS = {"ssh": [], "ssh, with AES-GCM as launchlib": ["-c", "aes128-gcm@openssh.com"]}
LATENCY = 0.05


@contextlib.contextmanager
def tidy():
    """Gives the variables for the peers, and ends the processes that they leave."""
    assert namespaces.is_isolated(), "the peers open ports, so they run only in a network namespace"
    before = processes()
    with tempfile.TemporaryDirectory() as folder:
        # Without this file Ray asks the clouds' metadata services where it runs, even with no statistics.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        try:
            yield {**one_thread(), **RAY_VARIABLES, "TMPDIR": folder, "HOME": folder}
        finally:
            for pid in processes() - before:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def figures_in(lines):
    return next(([*map(float, line.split()[1:])] for line in lines if line.startswith("seconds ")), None)


@contextlib.contextmanager
def crew(name, env, **place):
    """Gives a function that has work/crews.py time a task."""

    def ask(*task):
        print(*task, file=process.stdin, flush=True)
        figures = figures_in(process.stdout)
        assert figures, f"{name} has ended:\n{Path(log.name).read_text()[-3000:]}"
        return figures[0]

    argv, pipe = [PYTHON, WORK / "crews.py", name, json.dumps(place)], subprocess.PIPE
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=log, text=True, env=env) as process,
    ):
        yield ask


def compare(title, crews, task, repeats):
    contestants = {label: lambda ask=ask: ask(*task) for label, ask in crews.items()}
    for ask in crews.values():
        ask(*task[:2], 1)
    show(title, in_turn(contestants, repeats), "ms")


def calls(repeats):
    with tidy() as env, contextlib.ExitStack() as stack:
        crews = {label: stack.enter_context(crew(name, env)) for label, name in PEERS.items()}
        compare("Empty call on 4 live ranks", crews, ("empty", 0, 300), repeats)
        compare("A 100 MB array to 4 live ranks", crews, ("array", 100, 3), repeats)
        compare("25 MB back from each", crews, ("back", 25, 3), repeats)
        compare("A 100 MB tensor to 4 live ranks", crews, ("tensor", 100, 3), repeats)


def plain_ssh(network, options):
    """Answers as a crew does. The login is not timed, and the bytes go from memory to nowhere."""

    def ask(task, megabytes, times):
        size = megabytes * 10**6 * (4 if task == "back" else 1)
        step = {"empty": "", "array": f"head -c {size} >/dev/null;", "back": f"head -c {size} /dev/zero;"}[
            task
        ]
        argv = [
            "ssh",
            "-F",
            network.ssh.config_file,
            *options,
            "node0",
            f"echo; while read x; do {step} echo; done",
        ]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ssh:
            ssh.stdout.read(1)
            data, seconds = memoryview(bytearray(10**6)), []
            for _ in range(times):
                began = time.perf_counter()
                ssh.stdin.write(b"\n")
                for _ in range(megabytes if task == "array" else 0):
                    ssh.stdin.write(data)
                ssh.stdin.flush()
                for _ in range(4 * megabytes if task == "back" else 0):
                    ssh.stdout.readinto(data)
                assert ssh.stdout.read(1) == b"\n"
                seconds.append(time.perf_counter() - began)
            return statistics.median(seconds)

    return ask


def _is_listening(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def remote(repeats):
    """Monarch has its own server on the host, and does not encrypt.

    Ray is left out: no setting keeps a node that joins it from looking up the route to a public address.
    """
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with Network(1) as network, tidy() as env, contextlib.ExitStack() as stack:
        host, here = network.hosts[0], network.controller_address
        packages = f"PYTHONPATH={PACKAGES_ON_HOSTS}"  # Monarch needs cloudpickle, which the hosts lack.
        there = ["env", "OMP_NUM_THREADS=1", packages, host.python]
        address = {"own": f"tcp://{here}:0", "worker": f"tcp://{host.ssh_address}:26600"}
        serve = f"run_worker_loop_forever(address={address['worker']!r}, ca='trust_all_connections')"
        host.popen([*there, "-c", f"from monarch.actor import *; {serve}"], **quiet)
        wait_until(lambda: _is_listening(host.ssh_address, 26600), 60, "Monarch's worker")
        ours = {"config": str(network.ssh.config_file), "host": "node0", "backend": None}
        crews = {
            "launchlib": stack.enter_context(crew("launchlib", env, **ours)),
            **{label: plain_ssh(network, options) for label, options in CIPHERS.items()},
            "Monarch": stack.enter_context(crew("monarch", env, address=address)),
        }
        compare("Empty call on 4 live ranks of another host", crews, ("empty", 0, 100), repeats)
        compare("A 100 MB array to 4 live ranks of another host", crews, ("array", 100, 3), repeats)
        compare("25 MB back from each", crews, ("back", 25, 3), repeats)


def _peak_megabytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1000 for line in lines if line.startswith("VmHWM:")), 0)


def gigabytes(repeats):
    """One run of each size, whatever the repeats."""
    with Network(1) as network, tidy() as env:
        before, place = (
            processes(),
            {"config": str(network.ssh.config_file), "host": "node0", "backend": None},
        )
        with crew("launchlib", env, **place) as ask:
            ask("array", 1, 1)
            seconds = {f"{size} MB": [ask("array", size, 1) * 100 / size] for size in (100, 500, 2000)}
            show("An array to 4 live ranks of another host: time for each 100 MB", seconds, "ms")
            commands = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in processes() - before}
            marks = {
                "caller, which holds the three arrays": "crews.py",
                "controller": "launchlib.controller",
                "agent": "g['boot']",
                "a rank, with the pages that all four share": "worker",
            }
            peaks = {
                label: [max(_peak_megabytes(pid) for pid in commands if mark in commands[pid])]
                for label, mark in marks.items()
            }
            show("The same: peak memory", peaks, "MB")


@contextlib.contextmanager
def far_away(host):
    """Gives a port that leads to the host's sshd, with ``LATENCY`` for the way there and back."""

    def carry(source, target):
        def deliver():
            with contextlib.suppress(OSError):
                while (item := on_the_way.get())[1]:
                    time.sleep(max(0, item[0] - time.monotonic()))
                    target.sendall(item[1])
                target.shutdown(socket.SHUT_WR)

        on_the_way = queue.SimpleQueue()
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=deliver, daemon=True).start()
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                on_the_way.put((time.monotonic() + LATENCY / 2, data))
        on_the_way.put((0, b""))

    def accept():
        with contextlib.suppress(OSError):
            while ends := (server.accept()[0], socket.create_connection((host.ssh_address, 22))):
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=carry, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield server.getsockname()[1]


def latency(repeats):
    def seconds(action, *arguments):
        def measure():
            began = time.perf_counter()
            action(*arguments)
            return time.perf_counter() - began

        return measure

    with Network(2) as network, tempfile.NamedTemporaryFile("w") as config, contextlib.ExitStack() as stack:
        for host in network.hosts:
            port = stack.enter_context(far_away(host))
            print(f"Host {host.name}\n HostName 127.0.0.1\n Port {port}", file=config)
        print(Path(network.ssh.config_file).read_text(), file=config, flush=True)
        rows = {"A session's call": {}, "A repeated launch of a function": {}, "The same for `true`": {}}
        far = SSH(config_file=config.name, host_keys="off")
        for label, ssh in (("no latency", network.ssh), (f"{LATENCY * 1000:g} ms of latency", far)):
            cluster = stack.enter_context(Launcher(network.hostset(1), ssh=ssh, echo=False).connect())
            session = stack.enter_context(cluster.session())
            plain = cluster.replace(via="direct", backend=None)
            actions = seconds(session.call, int), seconds(cluster.call, int), seconds(plain.run, "true")
            for row, action in zip(rows.values(), actions, strict=True):
                row[label] = action
        for title, contestants in rows.items():
            in_turn(contestants, 1)
            show(f"{title}, on 2 hosts", in_turn(contestants, 3 * repeats), "ms")


def first_step(repeats):
    def both(name):
        with tidy() as env:
            return figures_in(run(PYTHON, WORK / "first_step.py", name, env=env).stdout.splitlines())

    pairs = in_turn({label: lambda name=name: both(name) for label, name in PEERS.items()}, repeats)
    titles = (
        "From before the import to 8 ranks' first DDP + AdamW step",
        "Again, on fresh ranks, to their end",
    )
    for index, title in enumerate(titles):
        show(title, {label: [pair[index] for pair in runs] for label, runs in pairs.items()})
