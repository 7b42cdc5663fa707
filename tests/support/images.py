"""A container image with a shell, a Python and a place for torch, and the real apptainer to run it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from . import APPTAINER, MPICH, require
from .file_hosts import write
from .namespaces import find
from .software import PACKAGES, PACKAGES_ON_HOSTS, make_environment

IMAGE, LAYER = "/srv/image", "/srv/layer"
PYTHON = "/opt/inside/bin/python"
PATH = "/opt/inside/bin:/usr/bin:/bin"
#: What is too large to copy, as the host and the image know it.
MOUNTS = {LAYER: "/opt/inside-packages", sys.base_prefix: "/opt/python", str(MPICH): str(MPICH)}
_PROGRAMS = ("sh", "bash", "env", "echo", "cat", "sleep")
_FOR_WHEELS = ("libstdc++.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1")


def build_image(root):
    """A folder, as ``apptainer build --sandbox`` makes one."""
    root.mkdir(exist_ok=True)
    root.chmod(0o755)
    programs = [Path(find(name)) for name in _PROGRAMS]
    wanted = [Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), name) for name in _FOR_WHEELS]
    modules = Path(sysconfig.get_config_var("DESTSHARED")).glob("*.so")
    linked = subprocess.check_output(["ldd", sys.executable, *programs, *wanted, *modules], text=True)
    libraries = map(Path, re.findall(r"(/\S+) \(0x", linked))
    for name in ("bin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    for path in {*programs, *wanted, *libraries}:
        is_python = path.is_relative_to(sys.base_prefix) and path.name.startswith("libpython")
        folder = root / (wanted[0] if is_python else path).parent.relative_to("/")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    for name in ("/tmp", "/var/tmp", "/dev", "/proc", "/sys", "/home", *MOUNTS.values()):
        os.makedirs(f"{root}{name}", exist_ok=True)
    make_environment(root / "opt/inside", Path(MOUNTS[LAYER]))
    for link in (root / "opt/inside/bin").glob("python*"):
        link.unlink()
        link.symlink_to(f"/opt/python/bin/python{sysconfig.get_python_version()}")
    files = dict.fromkeys(("etc/passwd", "etc/group", "etc/hosts", "etc/resolv.conf"), "")
    files[".singularity.d/env/10-image.sh"] = f"export PATH={PATH} FROM_THE_IMAGE=yes\n"
    files["opt/inside/pyvenv.cfg"] = "home = /opt/python/bin\n"
    files["etc/nsswitch.conf"] = "hosts: files\n"  # The test hosts have no name server.
    return write(root, files)


def provide(host, image):
    """Give the host the image and apptainer, and take its own torch away."""
    require((APPTAINER / "bin/apptainer").exists(), f"needs apptainer in {APPTAINER}; .ci/run installs it")
    host.mount(APPTAINER)
    host.mount(image, IMAGE)
    host.disk.mount(PACKAGES, LAYER, writable=True)  # So that byte code is cached.
    host.hide(PACKAGES_ON_HOSTS)


def apptainer(options=""):
    """In a user namespace, as on a cluster, also where the host's user is root."""
    mounts = ",".join(f"{outside}:{inside}" for outside, inside in MOUNTS.items())
    return f"export PATH={APPTAINER}/bin:$PATH && apptainer exec --userns --bind {mounts} {options} {IMAGE}"
