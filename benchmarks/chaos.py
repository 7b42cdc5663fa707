"""Injects one or two faults into each of many jobs, at a random moment, and counts what launchlib got wrong.

Usage, as root: python benchmarks/chaos.py [--jobs 300] [--first 0] [--seed 0] [--workers 4] [--verbose]

A job's faults, engine, place and moment follow from the seed and its number, so --first N --jobs 1 repeats
job N. The moment is a step of the launch plus a random delay.
"""

import argparse
import collections
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import hosts, namespaces
from support.chaos import PROBLEMS, Case, run_case

TAKEN = multiprocessing.Value("i", 0)


def work(cases, is_verbose):
    """In a process and on hosts of its own, for as long as cases are left."""
    if reason := hosts.unavailable():
        sys.exit(f"the chaos run {reason}")
    namespaces.adopt_orphans()
    warnings.filterwarnings("ignore", "launchlib: ")
    counts = collections.Counter()
    with (
        tempfile.TemporaryDirectory(prefix="ll-", dir="/tmp") as scratch,
        hosts.Network(3, odd=[1]) as network,
    ):
        os.environ.update(TMPDIR=scratch, PYTHONWARNINGS="ignore:launchlib")
        while True:
            with TAKEN:
                index, TAKEN.value = TAKEN.value, TAKEN.value + 1
            if index >= len(cases):
                return counts
            began = time.monotonic()
            problems, story = run_case(cases[index], network, Path(scratch))
            counts.update(problems)
            if problems or is_verbose:
                heading = f"{', '.join(problems).upper() or 'ok'}, {time.monotonic() - began:.0f} s"
                print(f"{heading}: {cases[index]}\n{story}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the number of the first job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=4, help="how many jobs run at once")
    parser.add_argument("--verbose", action="store_true", help="print every job's verdict")
    options = parser.parse_args()
    cases = [Case.draw(options.seed, options.first + index) for index in range(options.jobs)]
    workers = min(options.workers, options.jobs)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        shares = [pool.submit(work, cases, options.verbose) for _ in range(workers)]
        counts = sum((share.result() for share in shares), collections.Counter())
    for field in ("fault", "second", "kind", "via", "has_torch", "moment", "is_local"):
        mix = collections.Counter(getattr(case, field) for case in cases)
        print(f"{field}: {', '.join(f'{value} {count}' for value, count in mix.most_common())}")
    print(f"{len(cases)} jobs; {', '.join(f'{problem}: {counts[problem]}' for problem in PROBLEMS)}")
    sys.exit(1 if counts else 0)


if __name__ == "__main__":
    main()
