"""Real jobs on test hosts, each with one or two seeded faults."""

from .case import Case
from .trial import PROBLEMS, run_case

__all__ = ["PROBLEMS", "Case", "run_case"]
