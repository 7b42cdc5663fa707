"""The Python environments of the test hosts: this one's packages, at another path."""

import os
import shutil
import sysconfig
import venv
from pathlib import Path

import launchlib

PACKAGES = Path(sysconfig.get_path("purelib"))
PACKAGES_ON_HOSTS = Path("/opt/packages")


def make_environment(folder, packages=None, *, with_launchlib=False):
    """A virtual environment that links to what ``packages`` holds of ours, less launchlib and cloudpickle."""
    venv.create(folder, symlinks=True)
    site = next(Path(folder).glob("lib/*/site-packages"))
    left_out = ("launchlib", ".pth", "__pycache__", *([] if with_launchlib else ["cloudpickle"]))
    for name in os.listdir(PACKAGES) if packages else ():
        if not any(word in name for word in left_out):
            (site / name).symlink_to(packages / name)
    if with_launchlib:
        for source in (Path(launchlib.__file__).parent, *PACKAGES.glob("launchlib-*.dist-info")):
            shutil.copytree(source, site / source.name)
        script = Path(folder, "bin", "launchlib")
        script.write_text('#!/bin/sh\nexec "${0%/*}/python" -m launchlib "$@"\n')
        script.chmod(0o755)
    return Path(folder)
