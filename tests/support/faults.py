"""Runs victim.py, and finds the processes to do faults to. Only this process's descendants are ever found."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from launchlib import Launcher, Policy
from launchlib.agent import processes

from . import alive, wait_until
from .hosts import outer_pid
from .launching import engine

_VICTIM = Path(__file__).with_name("victim.py")
_ENGINES = ("torch.distributed.run", "mpirun", "prterun", "orted", "prted", "hydra_pmi_proxy")
# The verdict is pickled to stdout. On stdin, "+" starts a greedy second job, and a newline stops the first.
_CALLER = """
import contextlib, os, pickle, signal, sys, threading
from launchlib import LaunchError, Role
def obey():
    while (key := os.read(0, 1)) == b"+":
        try:
            said = starter.run(Role("worker", ["sleep", "5"], per_host=40)).state
        except LaunchError as error:
            said = str(error)
        with open(os.environ["XDG_STATE_HOME"] + "/neighbour", "w") as file:
            file.write(said)
    key and job.stop()
signal.signal(signal.SIGINT, signal.default_int_handler)
launcher, command, detach, on_cluster = pickle.loads(bytes.fromhex(sys.argv[1]))
try:
    os.write(1, b".")
    with launcher.connect() if on_cluster else contextlib.nullcontext(launcher) as starter:
        with starter.start(command) if on_cluster else starter.start(command, detach=detach) as job:
            threading.Thread(target=obey, daemon=True).start()
            verdict = job.id if detach else job.wait()
except (LaunchError, KeyboardInterrupt) as error:
    verdict = error
sys.stdout.buffer.write(pickle.dumps(verdict))
"""


class Victim:
    """One run of victim.py. On test hosts, ``folder`` has to be shared."""

    def __init__(self, folder, *habits, size=4):
        folder.mkdir(exist_ok=True)
        self.folder, self.size = folder, size
        self._pids = {}
        self.command = ["python", shutil.copy(_VICTIM, folder), str(folder), *habits]

    def pid(self, rank):
        """By our numbers. None until the rank has started."""
        path = self.folder / f"pid-{rank}"
        if path.exists() and not self._pids.get(rank):
            table, pid = path.read_text().split()
            self._pids[rank] = outer_pid(table, int(pid))
        return self._pids.get(rank)

    def is_ready(self):
        return all((self.folder / f"ready-{rank}").exists() for rank in range(self.size))

    def wait(self):
        wait_until(self.is_ready, 120, "the ranks to meet")

    def is_running(self):
        return all(alive(self.pid(rank)) for rank in range(self.size))

    def order(self, rank, what):
        (self.folder / "draft").write_text(what)
        (self.folder / "draft").rename(self.folder / f"order-{rank}")

    def finish(self):
        (self.folder / "finish").touch()

    def ledger(self):
        """The attempt of each entry, in the order of writing."""
        path = self.folder / "ledger"
        return list(path.read_bytes()) if path.exists() else []


class Caller:
    """A user's program that runs one job, in a process group of its own as under a terminal."""

    def __init__(self, launcher, command, detach=False, on_cluster=False):
        argv = [sys.executable, "-c", _CALLER, pickle.dumps((launcher, command, detach, on_cluster)).hex()]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True)
        assert self.process.stdout.read(1)

    def stop(self):
        self.process.stdin.write(b"\n")

    def start_a_neighbour(self):
        self.process.stdin.write(b"+")

    def neighbour_s_verdict(self):
        """Empty until it has ended."""
        return processes.read_text(os.environ["XDG_STATE_HOME"] + "/neighbour")

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def verdict(self, timeout=90):
        """The Result, the exception, or a detached job's id. If the caller died, its exit status."""
        with self.process:
            try:
                said = self.process.communicate(timeout=timeout)[0]
            finally:
                self.process.kill()
        return pickle.loads(said) if said else self.process.returncode


def _words(pid):
    return processes.read_text(f"/proc/{pid}/cmdline").split("\0")


def name_of(pid):
    return processes.status(pid).get("Name", "")


def _on(host):
    """``host`` is a test host, or None for this machine."""
    return host.pids() if host else processes.descendants(os.getpid())


def helpers(host):
    """launchlib's own processes that are on a host so far, by name."""
    ours = {pid for pid in _on(host) if "-S" in _words(pid) and "g['boot']" in "".join(_words(pid))}
    line = [pid for pid in processes.descendants(os.getpid()) if pid in ours]
    return dict(zip(("guard", "agent", "keeper"), line, strict=False))


def engine_pid(host):
    """torchrun, mpirun or its daemon."""
    keeper = helpers(host).get("keeper")
    for pid in processes.descendants(keeper) if keeper else ():
        if any(os.path.basename(word).startswith(_ENGINES) for word in _words(pid)[:4]):
            return pid
    return None


def controller_pid():
    return next((pid for pid in _on(None) if "controller.main import" in " ".join(_words(pid))), None)


def kill(*pids, number=signal.SIGKILL):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def litter_on(hosts):
    """The processes and temporary files on these test hosts."""
    found = [" ".join(_words(pid))[:100] for host in hosts for pid in host.pids()]
    return found + [f"{path} on {host.name}" for host in hosts for path in host.disk.litter()]


def wait_until_clean(hosts, timeout=20):
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not litter_on(hosts), timeout)
    assert not (litter := litter_on(hosts)), litter


def launcher_on(network, via="direct", **policy):
    """Two ranks on each of two test hosts; with no ``network``, four on this machine."""
    place = (
        {"hosts": network.hostset(2, count=2), "ssh": network.ssh} if network else {"hosts": "localhost:4"}
    )
    policy = Policy(**{"grace": 0.5, **policy})
    return Launcher(**place, via=engine(via), backend=None, echo=False, policy=policy)


def failure_of(job):
    """The JobFailed that a job ends with."""
    error = job.wait(120, check=False).error()
    assert error, f"{job} did not fail"
    return error
