"""Runs the ``launchlib`` command as a user does."""

import subprocess
import sys

LAUNCHLIB = [sys.executable, "-m", "launchlib"]
DIRECT = ["--via", "direct", "--backend", "none"]


def launchlib(*words, code=0, **options):
    """Asserts the exit code, and returns the CompletedProcess with its output as text."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    done = subprocess.run([*LAUNCHLIB, *map(str, words)], stdin=subprocess.DEVNULL, timeout=150, **options)
    assert done.returncode == code, f"{done.stdout}\n{done.stderr}"
    return done
