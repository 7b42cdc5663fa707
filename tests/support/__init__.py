"""What tests and benchmarks share. Importing it does not load pytest."""

import os
import time
from pathlib import Path

CONDA = Path(os.environ.get("LAUNCHLIB_TEST_CONDA", "/opt/launchlib-ompi5"))
OPENSSH = Path(os.environ.get("LAUNCHLIB_TEST_OPENSSH", "/opt/launchlib-openssh"))
MPICH = Path(os.environ.get("LAUNCHLIB_TEST_MPICH", "/opt/launchlib-mpich"))
APPTAINER = Path(os.environ.get("LAUNCHLIB_TEST_APPTAINER", "/opt/launchlib-apptainer"))
UCC_LIB = CONDA / "lib"
MPIRUNS = {
    "openmpi4": "/usr/bin/mpirun.openmpi",
    "openmpi5": str(CONDA / "bin" / "mpirun"),
    "mpich": "/usr/bin/mpirun.mpich",
    "mpich5": str(MPICH / "bin" / "mpirun"),
}


def wait_until(condition, timeout=30, what=None):
    """Poll ``condition`` and return its first truthy value."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or condition}")
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return value


def require(available, reason):
    """Return ``available`` if it is truthy. Otherwise skip the test, or fail it in CI."""
    if available:
        return available
    import pytest

    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"CI lacks a component: {reason}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require_mpirun(name):
    """The path of one of MPIRUNS."""
    require(os.path.exists(MPIRUNS[name]), f"needs {name} at {MPIRUNS[name]}; .ci/run installs it")
    return MPIRUNS[name]


def require_ucc():
    """The folder that holds libucc."""
    require((UCC_LIB / "libucc.so.1").exists(), f"needs libucc in {UCC_LIB}; .ci/run installs it")
    return UCC_LIB


def alive(pid):
    """Whether a process runs. A zombie does not: pytest adopts orphans, and reaps them after the test."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] not in b"ZX"
    except OSError:
        return False
