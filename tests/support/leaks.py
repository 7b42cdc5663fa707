"""Finds the processes, folders, threads and descriptors that a test leaves behind."""

import contextlib
import gc
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

KINDS = ("processes", "folders", "threads", "descriptors")


def descendants(inits):
    """Maps each live descendant of this process to its line of ancestors, itself first."""
    parents, zombies = {}, set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:
            state, parent = stat.read().rpartition(b")")[2].split()[:2]
            parents[int(name)] = int(parent)
            if state in b"ZX":
                zombies.add(int(name))
    lines, me = {}, os.getpid()
    for pid in parents.keys() - zombies - inits:
        line = [pid]
        while (parent := parents.get(line[-1])) and parent != me:
            line.append(parent)
        if parent == me:
            lines[pid] = line
    return lines, {pid for pid in zombies if parents[pid] == me}


def _command(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")[:200]
    return ""


def _descriptors():
    # multiprocessing keeps its tracker for the life of the process, and drivers keep their devices.
    tracker = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None)
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{name}")
            if int(name) != getattr(tracker, "_fd", None) and not target.startswith("/dev/nvidia"):
                found.add((int(name), target.removesuffix(" (deleted)")))
    return found


def _threads():
    return {
        thread
        for thread in threading.enumerate()
        if type(thread).__name__ not in ("TMonitor", "_DummyThread")  # tqdm's, and those of C libraries
    }


class LeakCheck:
    """What exists when this is made is no leak, nor is whatever those processes start later."""

    def __init__(self, temp_folder, networks):
        self._temp_folder, self._networks = temp_folder, networks
        self.accept_present()

    def accept_present(self):
        processes, self._old_zombies = descendants(self._listeners())
        self._old_processes = set(processes)
        self._old_folders = self._folders()
        self._old_threads = _threads()
        self._old_descriptors = _descriptors()

    def finish(self, kinds=KINDS, timeout=5):
        """Wait for things to end, remove what can be removed, and describe the leaks of these kinds."""
        deadline = time.monotonic() + timeout
        collect_at = time.monotonic() + 0.3
        while (leaks := self._leaks()) and any(map(leaks.get, kinds)) and time.monotonic() < deadline:
            if time.monotonic() > collect_at:
                gc.collect()
                collect_at = deadline
            time.sleep(0.01)
        described = {**leaks, "processes": [f"{pid} {_command(pid)}" for pid in leaks["processes"]]}
        for pid in leaks["processes"]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for folder in leaks["folders"]:
            shutil.rmtree(folder, ignore_errors=True)
        return [f"{kind}: {leak}" for kind in kinds for leak in described[kind]]

    def _hosts(self):
        return [host for network in self._networks for host in network.hosts]

    def _listeners(self):
        return {process.pid for host in self._hosts() for process in (host.init, host.sshd)}

    def _folders(self):
        places = [self._temp_folder, *(host.disk("/tmp") for host in self._hosts())]
        return {folder for place in places for folder in place.glob("launchlib-*")}

    def _leaks(self):
        processes, zombies = descendants(self._listeners())
        for pid in zombies - self._old_zombies:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        # Where a wider fixture keeps a cluster, new folders may be that cluster's.
        in_use = {folder.parent for folder in self._old_folders}
        return {
            "processes": [
                pid
                for pid, line in processes.items()
                if self._old_processes.isdisjoint(line) and "resource_tracker" not in _command(pid)
            ],
            "folders": [folder for folder in self._folders() if folder.parent not in in_use],
            "threads": _threads() - self._old_threads,
            "descriptors": _descriptors() - self._old_descriptors,
        }
