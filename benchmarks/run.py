"""Runs launchlib and its peers in turn on the same work. docs/performance.md has the method.

Usage, as root: python benchmarks/run.py [--repeats 3] [CASE ...]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import calls
import environments
import measure
import metrics
import overhead
import queueing
import recovery
import scale
import starts
import sweeps
from support import hosts, namespaces


def recoveries(repeats):
    faults = {}
    for label, seconds in recovery.measure(repeats).items():
        fault, _, launcher = label.partition(", ")
        faults.setdefault(fault, {})[launcher] = seconds
    for fault, figures in faults.items():
        measure.show(f"Recovery from a {fault}, to the next all_reduce", figures)


CASES = {
    "cold": starts.cold,
    "session": starts.session,
    "tests": starts.tests,
    "pool": sweeps.pool,
    "slurm": queueing.slurm,
    "recovery": recoveries,
    "metrics": metrics.metrics,
    "environments": environments.environments,
    **{case.__name__: case for case in (scale.hosts, scale.output, scale.plan)},
    "more-hosts": scale.more_hosts,
    "output-memory": scale.output_memory,
    **{case.__name__: case for case in (overhead.steps, overhead.idle, overhead.imports)},
    **{case.__name__: case for case in (calls.calls, calls.remote, calls.gigabytes, calls.latency)},
    "first-step": calls.first_step,
    "warm": starts.warm,  # Last, because torchrunx loads torch into this process.
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}; choose from {', '.join(CASES)}")
    if args.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if reason := hosts.unavailable():
        parser.error(f"the benchmark {reason}")
    namespaces.adopt_orphans()
    for name in args.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_STATE_HOME"] = f"{folder}/state"
            CASES[name](args.repeats)


if __name__ == "__main__":
    main()
