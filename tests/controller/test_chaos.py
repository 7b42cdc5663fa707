"""A short slice of benchmarks/chaos.py."""

import subprocess
import sys
from pathlib import Path

import pytest

CHAOS = Path(__file__).parents[2] / "benchmarks" / "chaos.py"


@pytest.mark.watchdog(400)
@pytest.mark.usefixtures("shared_network")  # For its skip, where test hosts cannot be made.
def test_four_jobs_with_random_faults():
    argv = [sys.executable, CHAOS, "--first", "23", "--jobs", "4", "--workers", "2"]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    summary = (
        "4 jobs; survivor: 0, hang: 0, overlap: 0, false success: 0, wrong cause: 0, needless death: 0\n"
    )
    assert done.stdout.endswith(summary), done.stdout + done.stderr
