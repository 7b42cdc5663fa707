"""Interpreters that differ from the one that runs the tests."""

import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import require
from .software import PACKAGES, make_environment


def bare_python(folder, *, with_packages=False):
    """This Python without launchlib and cloudpickle, and unless asked without any other package."""
    return str(make_environment(folder, PACKAGES if with_packages else None) / "bin/python")


def other_pythons():
    """The supported versions besides this one that PATH or pyenv has, oldest first, each with its path."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = {}
    for version in (f"3.{minor}" for minor in range(8, 16) if minor != sys.version_info.minor):
        for path in filter(
            None, [*glob.glob(f"{pyenv}/versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
        ):
            # pyenv's shims are on PATH, and fail for a version that is not selected.
            if (
                version not in found
                and not subprocess.run([path, "-S", "-c", ""], capture_output=True).returncode
            ):
                found[version] = str(path)
    return require(found, "needs a second version of Python, 3.8 or newer, on PATH or in pyenv")
