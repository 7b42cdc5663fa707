"""Plants hangs in real training jobs on two test hosts, and counts how often the right rank is named.

Usage, as root: python benchmarks/hangs.py [--faults 60] [--healthy 20] [--first 0] [--seed 0] [--verbose]
                python benchmarks/hangs.py --cost

A job follows from the seed and its number, so --first N --faults 1 --healthy 0 repeats job N. --cost measures
the processor time that watching takes from a rank.
"""

import argparse
import collections
import functools
import statistics
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs

from launchlib import Launcher, Policy

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import hangs, hosts, namespaces


def try_fault(cluster, case, is_verbose):
    try:
        diagnosis, seconds = hangs.first_accusation(cluster, case)
        is_right = hangs.is_right(case, diagnosis)
    except AssertionError as error:
        diagnosis, seconds, is_right = error, None, False
    if is_verbose or not is_right:
        print(f"{'ok' if is_right else 'WRONG'}: {case}\n  {diagnosis}", flush=True)
    return is_right, seconds


def try_healthy(cluster, case):
    """The first has a checkpoint of over a minute and no limit, which must bring exactly one warning."""
    if is_long := case.number == 0:
        case = attrs.evolve(case, checkpoint=70, saves=(9,))
    limit = None if is_long else hangs.HANG_TIMEOUT
    result, warned, seen = hangs.run_healthy(cluster, case, hang_timeout=limit)
    accused = [diagnosis for diagnosis in seen if diagnosis.kind in ("mismatch", "straggler")]
    problems = {
        "failed": [] if result.ok else [result.error()],
        "wrongly warned": []
        if ["save_checkpoint" in text for text in warned] == [True] * is_long
        else [warned],
        "called a mismatch or a straggler": accused,
    }
    for problem, evidence in problems.items():
        if evidence:
            print(f"{problem.upper()}: {case}\n  {evidence[0]}", flush=True)
    return [problem for problem, evidence in problems.items() if evidence]


def watched_steps(seconds):
    """Gives the processor time of launchlib's thread, as a share of the time that passed."""
    import torch
    import torch.distributed as dist

    [watcher] = [key for key, frame in sys._current_frames().items() if "watcher" in frame.f_code.co_filename]
    clock = time.pthread_getcpuclockid(watcher)
    used, began, is_over = time.clock_gettime(clock), time.monotonic(), torch.zeros(1)
    while not is_over:
        time.sleep(0.005)
        is_over += time.monotonic() - began > seconds
        dist.all_reduce(is_over)
    return (time.clock_gettime(clock) - used) / (time.monotonic() - began)


def measure_cost():
    for limit in (None, 2):
        launcher = Launcher("localhost:2", via="direct", backend="gloo", policy=Policy(hang_timeout=limit))
        share = max(launcher.replace(echo=False).call(watched_steps, 65))
        print(f"hang_timeout={limit}: watching took {share:.3%} of the time", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--healthy", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the number of the first job of each sort")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cost", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="print every verdict")
    options = parser.parse_args()
    if options.cost:
        return measure_cost()
    if reason := hosts.unavailable():
        sys.exit(f"the run {reason}")
    namespaces.adopt_orphans()
    warnings.filterwarnings("ignore", "launchlib: ")
    draw = functools.partial(hangs.Case.draw, options.seed)
    began = time.monotonic()
    with (
        hosts.Network(2, odd=[1]) as network,
        hangs.connect(network, "torch._dynamo", "torch.distributed.fsdp") as cluster,
        ThreadPoolExecutor(2) as for_faults,  # Most of a job's time is waiting.
        ThreadPoolExecutor(3) as for_healthy,
    ):
        cluster.run(["python", "-c", "import torch"])
        faults = [
            for_faults.submit(try_fault, cluster, draw(options.first + index), options.verbose)
            for index in range(options.faults)
        ]
        healthy = [
            for_healthy.submit(try_healthy, cluster, draw(options.first + index, is_healthy=True))
            for index in range(options.healthy)
        ]
        outcomes = [future.result() for future in faults]
        problems = collections.Counter(problem for future in healthy for problem in future.result())
    right, times = sum(is_right for is_right, _ in outcomes), [each for _, each in outcomes if each]
    print(f"{right} of {len(faults)} faults named rightly, in {time.monotonic() - began:.0f} s")
    if times:
        print(f"diagnose() took {statistics.median(times):.2f} s, at most {max(times):.2f} s")
    print(f"{len(healthy)} healthy jobs: {dict(problems) or 'none failed, none accused'}")
    sys.exit(1 if problems or right < len(faults) else 0)


if __name__ == "__main__":
    main()
