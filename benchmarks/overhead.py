"""What launchlib costs while a job runs, and to import."""

import time
from pathlib import Path

from measure import PYTHON, WORK, in_turn, processes, run, show, torchrun
from support.hosts import Network

from launchlib import Launcher, RankStarted

IDLE_SECONDS = 10


def steps(repeats):
    loop = [str(WORK / "ddp.py"), "1000", "256"]
    contestants = {
        "torchrun": lambda: float(run(*torchrun(2, *loop)).stdout),
        "launchlib": lambda: float(Launcher("localhost:2", echo=False).run(loop).stdout(0)),
    }
    show("Median step of a training loop, 2 ranks", in_turn(contestants, 2 * repeats), "ms")


def cpu_seconds(pids):
    threads = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def megabytes(pids):
    """Proportional set size: a page that processes share counts once among them."""
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def idle(repeats):
    with Network(1) as network:
        before = processes()
        with Launcher("node0:8", ssh=network.ssh).start(["sleep", "600"]) as job:
            started = (event.pid for event in job.events() if isinstance(event, RankStarted))
            ranks = {network.hosts[0].outer_pid(next(started)) for _ in range(8)}
            on_host = set(network.hosts[0].pids())
            commands = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in on_host - ranks}
            theirs = {p for p, text in commands.items() if "sshd" in text or "torch.distributed.run" in text}
            groups = {"on the host": on_host - ranks - theirs, "controller": processes() - before - on_host}
            began = {label: cpu_seconds(pids) for label, pids in groups.items()}
            time.sleep(IDLE_SECONDS)
            load = {
                label: [100 * (cpu_seconds(pids) - began[label]) / IDLE_SECONDS]
                for label, pids in groups.items()
            }
            show("Supervising 8 idle ranks, torchrun and sshd aside: share of a core", load, "%")
            show("The same: memory", {label: [megabytes(pids)] for label, pids in groups.items()}, "MB")


def imports(repeats):
    def seconds(statement):
        code = f"import time; began = time.perf_counter(); {statement}; print(time.perf_counter() - began)"
        return lambda: float(run(PYTHON, "-c", code).stdout)

    statements = ("from launchlib import Launcher", "from torchrunx import Launcher")
    show("Import", in_turn({statement: seconds(statement) for statement in statements}, repeats), "ms")
