"""scripts/test-gpu, as far as it goes with no card."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/test-gpu"


@pytest.mark.watchdog(480)
def test_every_check_passes_in_a_rehearsal():
    env = {**os.environ, "PYTHON": sys.executable}
    done = subprocess.run([SCRIPT, "--rehearse"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "a rehearsal, with no GPU" in done.stdout
    assert done.stdout.count(" ok") == 13
