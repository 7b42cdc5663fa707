"""Seconds from a fault to the next all_reduce, on 2 hosts x 2 ranks, for launchlib and for torchrun.

Usage, as root: python benchmarks/recovery.py [--repeats 1] [--only TEXT] [--json]

Every job may run on one host or two. The faults strike the second host. A killed host's connections close;
a silent partition drops its packets. launchlib's ranks start warm. torchrun gets a new store for each round,
without which it does not recover at all.
"""

import argparse
import contextlib
import functools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import hosts, wait_until
from support.etcd import EtcdCluster

from launchlib import Elastic, Launcher, Policy

SHORT_LEASE = {"lease": 5, "grace": 1}
TUNED = "--rdzv-conf=last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
FORKING = ("--start-method=fork", "--run-path")
PATIENCE = 150
WORKER = """
import os, sys, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
with open(sys.argv[1], "a") as log:
    log.write(f"{time.monotonic()} {dist.get_world_size()} {os.uname().nodename} {os.getpid()}\\n")
while True:
    dist.all_reduce(torch.ones(1))
    time.sleep(0.02)
"""


class Trial:
    """One job. Each of its ranks logs its first all_reduce, in a shared folder."""

    def __init__(self, network, folder):
        self.network, self.folder, self.victim = network, folder, network.hosts[1]
        self.script, self.log = folder / "worker.py", folder / "log"
        self.script.write_text(WORKER)
        self.log.touch()
        self.command = ["python", str(self.script), str(self.log)]
        self._ranks = []

    def begin(self):
        self._await_ranks(0, 4)

    def kill_rank(self):
        pid = next(int(pid) for _, _, host, pid in self._ranks if host == self.victim.hostname)
        pid = self.victim.outer_pid(pid)
        return self._time(lambda: os.kill(pid, signal.SIGKILL), 4)

    def kill_host(self):
        return self._time(self.victim.kill, 2)

    def partition(self):
        return self._time(self.victim.cut, 2)

    def _time(self, fault, world_size):
        time.sleep(1)  # Start-up work has died down.
        struck = time.monotonic()
        fault()
        return self._await_ranks(struck, world_size) - struck

    def _await_ranks(self, since, world_size):
        def found():
            rows = [line.split() for line in self.log.read_text().split("\n")[:-1]]
            rows = [row for row in rows if float(row[0]) > since and int(row[1]) == world_size]
            return len(rows) >= world_size and rows[-world_size:]

        self._ranks = wait_until(found, PATIENCE, f"an all_reduce of {world_size} ranks")
        return max(float(row[0]) for row in self._ranks)


@contextlib.contextmanager
def one_caller(trial, **policy):
    launcher = Launcher(
        trial.network.hostset(2),
        ssh=trial.network.ssh,
        backend="gloo",
        warm=True,
        elastic=Elastic("1:2"),
        policy=Policy(restarts=5, **policy),
        log_dir=trial.folder,
        echo=False,
    )
    with launcher.start(trial.command):
        yield


@contextlib.contextmanager
def on_etcd(trial):
    with EtcdCluster(trial.folder, address=trial.network.controller_address) as etcd:
        flags = ["--elastic=1:2", f"--etcd={etcd.endpoints[0]}", "--job-id=recovery", "--restarts=5"]
        flags += ["--slots=2", "--backend=gloo", "--warm", *(f"--{k}={v}" for k, v in SHORT_LEASE.items())]
        trial.network.install_launchlib()
        argv = ["python", "-m", "launchlib", "run", *flags]
        with on_each_host(trial, lambda host: ([*argv, f"--address={host.address}", *trial.command], {})):
            yield


def torchrun(trial, *options):
    def describe(host):
        argv = ["python", "-m", "torch.distributed.run", "--nnodes=1:2", "--nproc-per-node=2"]
        argv += ["--max-restarts=5", "--rdzv-backend=c10d", "--rdzv-id=recovery"]
        argv += [f"--rdzv-endpoint={trial.network.hosts[0].name}:29400"]
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": host.interface}
        return [*argv, *options, *trial.command[1:]], env

    return on_each_host(trial, describe)


@contextlib.contextmanager
def on_each_host(trial, describe):
    processes = []
    try:
        for host in trial.network.hosts:
            argv, env = describe(host)
            processes.append(host.popen(argv, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        yield
    finally:
        for host in trial.network.hosts:
            host.kill()
        for process in processes:
            process.wait()


KILLS = {"killed rank": Trial.kill_rank, "killed host": Trial.kill_host}
PARTITION = {"silent partition": Trial.partition}
_SHORT = f"lease {SHORT_LEASE['lease']} s, grace {SHORT_LEASE['grace']} s"
JOBS = [
    ("launchlib", one_caller, KILLS),
    ("torchrun", torchrun, KILLS),
    ("torchrun tuned", lambda trial: torchrun(trial, TUNED), KILLS),
    ("torchrun tuned, forking", lambda trial: torchrun(trial, TUNED, *FORKING), KILLS),
    (f"launchlib on etcd ({_SHORT})", on_etcd, KILLS),
    (f"launchlib ({_SHORT})", functools.partial(one_caller, **SHORT_LEASE), PARTITION),
    (f"launchlib on etcd ({_SHORT})", on_etcd, PARTITION),
]


def measure(repeats=1, only=""):
    """{"FAULT, LAUNCHER": [seconds, ...]}, for the jobs that have a label with ``only`` in it."""
    warnings.filterwarnings("ignore", "launchlib: leaving out")
    seconds = {}
    with hosts.Network(2, resolvable=True) as network:
        for name, start, faults in JOBS * repeats:
            labels = {f"{fault}, {name}": strike for fault, strike in faults.items()}
            if not any(only in label for label in labels):
                continue
            with tempfile.TemporaryDirectory() as folder:
                trial = Trial(network, network.share(Path(folder)))
                with start(trial):
                    trial.begin()
                    for label, strike in labels.items():
                        seconds.setdefault(label, []).append(strike(trial))
                for host in network.hosts:
                    host.kill()
                    host.reset()
    return dict(sorted(seconds.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", default="", metavar="TEXT", help="such as launchlib, or etcd")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if reason := hosts.unavailable():
        sys.exit(f"this benchmark {reason}")
    seconds = measure(args.repeats, args.only)
    if args.json:
        print(json.dumps(seconds, indent=2))
        return
    for label, runs in seconds.items():
        print(f"{label:<62}{statistics.median(runs):6.2f} s   ({min(runs):.2f} to {max(runs):.2f})")


if __name__ == "__main__":
    main()
