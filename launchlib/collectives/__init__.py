"""Check and time the collectives of any launcher and backend, mpi4py included.

The hosts need no launchlib, and the caller never imports torch or MPI.
"""

from launchlib.collectives.links import Link, Links, pairwise
from launchlib.collectives.timing import Timing
from launchlib.collectives.timings import Benchmark, benchmark
from launchlib.collectives.verification import Outcome, Verification, verify

__all__ = [
    "Benchmark",
    "Link",
    "Links",
    "Outcome",
    "Timing",
    "Verification",
    "benchmark",
    "pairwise",
    "verify",
]
