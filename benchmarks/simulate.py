"""Runs jobs under seeded faults on a fake network and clock, and counts the invariants that break.

Usage: python benchmarks/simulate.py [--schedules 100000] [--first 0] [--verbose]

--first N --schedules 1 --verbose tells the story of schedule N.
"""

import argparse
import collections
import functools
import multiprocessing
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.simulation import INVARIANTS, Schedule, Violation, simulate


def judge(seed, is_verbose):
    """The job's verdict, or the invariant that broke."""
    say = functools.partial(print, flush=True)
    if is_verbose:
        say(Schedule.draw(seed))
    try:
        return simulate(seed, trace=say if is_verbose else None)
    except Violation as violation:
        say(f"schedule {seed}: {': '.join(violation.args)}")
        return violation.args[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first schedule")
    parser.add_argument("--verbose", action="store_true", help="print what happens")
    options = parser.parse_args()
    verdicts, broken = collections.Counter(), collections.Counter()
    seeds = range(options.first, options.first + options.schedules)
    with multiprocessing.Pool() as pool:
        for verdict in pool.imap(functools.partial(judge, is_verbose=options.verbose), seeds, 100):
            (broken if verdict in INVARIANTS else verdicts)[verdict] += 1
    print(", ".join(f"{verdict} {count}" for verdict, count in verdicts.most_common()))
    print(f"{options.schedules} schedules; {', '.join(f'{name}: {broken[name]}' for name in INVARIANTS)}")
    sys.exit(1 if broken else 0)


if __name__ == "__main__":
    main()
