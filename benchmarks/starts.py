"""How long a job takes to start and end: cold, warm, on live ranks, and under pytest."""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

from measure import PYTHON, WORK, free_port, in_turn, one_thread, run, run_together, show, timed, torchrun
from support import MPIRUNS
from support.hosts import Network
from work import ddp

from launchlib import Launcher, Mpirun

ALL_REDUCE = str(WORK / "all_reduce.py")
MPIRUN = Mpirun(program=MPIRUNS["openmpi4"])


def by_hand(launcher, network=None):
    """The same torchrun or mpirun line: the plan of a real launch, pasted into a shell on each host."""
    plan = launcher.run([ALL_REDUCE]).plan
    hosts = dict.fromkeys(process.host for process in plan.processes if process.argv)
    ssh = network and ["ssh", "-F", network.ssh.config_file]
    commands = [
        [*ssh, host, plan.script(host)] if ssh else ["bash", "-c", plan.script(host)] for host in hosts
    ]
    return timed(lambda: run_together(commands))


def cold(repeats):
    with Network(4, trust=True) as network:
        for host in network.hosts:
            host.mount(WORK)
        for place, hosts in (("local", "localhost:8"), ("4 hosts x 2", network.hostset(2))):
            for name, via in (("torchrun", "torchrun"), ("mpirun", MPIRUN)):
                launcher = Launcher(hosts, via=via, ssh=network.ssh)
                contestants = {
                    f"{name} by hand": by_hand(launcher, None if place == "local" else network),
                    "launchlib": timed(lambda launcher=launcher: launcher.run([ALL_REDUCE])),
                }
                show(f"Cold command, 8 ranks, {place}, one all_reduce", in_turn(contestants, repeats))


def bare_fork():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([PYTHON, WORK / "bare_fork.py"], env=one_thread(), **pipes)


def fork_once(server):
    print(free_port(), file=server.stdin, flush=True)
    assert server.stdout.readline()


def warm(repeats):
    import torchrunx

    def import_and_fork():
        with bare_fork() as server:
            fork_once(server)

    def with_torchrunx():
        variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(WORK.parent)}
        peer = torchrunx.Launcher(["localhost"], 8, backend="gloo", extra_env_vars=variables)
        peer.set_logging_handlers(None).run(ddp.train)

    launcher, script = Launcher("localhost:8"), WORK / "ddp.py"
    forking = ("--start-method=fork", "--run-path")
    first = {
        "launchlib": timed(lambda: launcher.call(ddp.train)),
        "torchrun": timed(lambda: run(*torchrun(8, script))),
        "torchrun --start-method=fork --run-path": timed(
            lambda: run(*torchrun(8, *forking, script), env=one_thread())
        ),
        "torchrunx": timed(with_torchrunx),
        "import once, then fork": timed(import_and_fork),
    }
    figures = in_turn(first, repeats)
    show("First warm launch, 8 local ranks, one DDP + AdamW step", figures)

    with launcher.connect() as cluster, bare_fork() as server:
        again = {"launchlib": lambda: cluster.call(ddp.train), "bare fork": lambda: fork_once(server)}
        in_turn(again, 1)
        repeated = in_turn({label: timed(action) for label, action in again.items()}, 5 * repeats)
    show("Repeat launch inside connect()", {**repeated, "torchrun": figures["torchrun"]})


def session(repeats):
    import ipyparallel

    nothing = ipyparallel.interactive(lambda: None)  # As if it came from a cell.

    def each_of_200(call):
        def measure():
            began = time.perf_counter()
            for _ in range(200):
                call(nothing)
            return (time.perf_counter() - began) / 200

        return measure

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, IPYTHONDIR=folder),
        Launcher("localhost:4").session() as ours,
        ipyparallel.Cluster(n=4, log_level=40) as theirs,
    ):
        contestants = {
            "launchlib": each_of_200(ours.call),
            "ipyparallel": each_of_200(theirs[:].apply_sync),
            "ipyparallel, broadcast view": each_of_200(theirs.broadcast_view(is_coalescing=True).apply_sync),
        }
        in_turn(contestants, 1)
        show("Empty call on 4 live ranks", in_turn(contestants, repeats), "ms")


SUITE = """
import pytest

@pytest.mark.distributed(world_size=4, backend="gloo")
@pytest.mark.parametrize("number", range(50))
def test_sum(number):
    import torch
    total = torch.tensor([number])
    torch.distributed.all_reduce(total)
    assert total.item() == 4 * number
"""


def tests(repeats):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_sum.py").write_text(SUITE)
        one_launch = timed(lambda: run(*torchrun(4, ALL_REDUCE)))
        contestants = {
            "launchlib's pytest plugin": timed(lambda: run(PYTHON, "-m", "pytest", cwd=folder)),
            "one torchrun launch, times 50": lambda: 50 * one_launch(),
        }
        show("50 small tests on 4 ranks", in_turn(contestants, repeats))
