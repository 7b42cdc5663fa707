"""Runs contestants in turn, and prints their figures."""

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

from support import leaks, wait_until

WORK = Path(__file__).parent / "work"
PYTHON = sys.executable


def processes():
    """All that descends from this process, the test hosts included."""
    return set(leaks.descendants(set())[0])


def timed(action):
    """Seconds from the call until it has returned and its processes are gone."""

    def measure():
        before, began = processes(), time.perf_counter()
        action()
        ended = time.perf_counter()
        if not processes() <= before:
            wait_until(lambda: processes() <= before, 120, "the processes to end")
            ended = time.perf_counter()
        return ended - began

    return measure


def cpu_of_children(action):
    """CPU seconds of the processes that the action starts and waits for. Not the test hosts."""

    def measure():
        before = sum(os.times()[2:4])
        action()
        return sum(os.times()[2:4]) - before

    return measure


def in_turn(contestants, repeats):
    """Each round runs everyone once, in the reverse order of the round before: drift favours nobody."""
    figures = {label: [] for label in contestants}
    for turn in range(repeats):
        for label in list(contestants)[:: -1 if turn % 2 else 1]:
            figures[label].append(contestants[label]())
    return figures


def show(title, figures, unit="s"):
    """The ratios are to the first row."""
    scale = {"ms": 1e3, "us": 1e6}.get(unit, 1)
    ours = statistics.median(next(iter(figures.values())))
    print(f"\n{title}")
    for label, values in figures.items():
        low, median, high = (scale * pick(values) for pick in (min, statistics.median, max))
        ratio = f"{statistics.median(values) / ours:7.3f} x" if ours else ""
        print(f"  {label:<46}{median:9.4g} {unit:<3} {f'({low:.4g} to {high:.4g})':<22}{ratio}", flush=True)


def run(*argv, **options):
    """Returns stdout, unless the options send it elsewhere."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, **options}
    done = subprocess.run(list(map(str, argv)), text=True, **options)
    assert done.returncode == 0, f"{argv} exited with {done.returncode}:\n{done.stderr}"
    return done


def run_together(commands):
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(subprocess.Popen(argv, **quiet)) for argv in commands]
    assert not any(process.returncode for process in started), commands


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *words):
    return (
        PYTHON,
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={ranks}",
        f"--master_port={free_port()}",
        *words,
    )


def one_thread():
    """What torchrun and launchlib set by themselves, for the peers that do not."""
    return {**os.environ, "OMP_NUM_THREADS": "1"}
