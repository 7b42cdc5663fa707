"""A test host's file system: a root of its own, into which only installed software is mounted."""

import contextlib
import os
import shutil
import struct
import sys
from pathlib import Path

from . import CONDA, MPICH, OPENSSH, namespaces
from .software import PACKAGES, PACKAGES_ON_HOSTS

_SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64")
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
_CHECKOUT = Path(__file__).parents[2]
# Version 2, then rwx for the owner, the group and others.
_OPEN_TO_ALL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", tag, 7, -1) for tag in (1, 4, 32))


def open_to_all(folder):
    """Let every user write here, and to whatever is made here later, under any umask."""
    for parent, _, files in os.walk(folder):
        os.chmod(parent, 0o777)
        os.setxattr(parent, "system.posix_acl_default", _OPEN_TO_ALL)
        for path in (Path(parent, name) for name in files):
            if not path.is_symlink():
                path.chmod(path.stat().st_mode | 0o666)


def remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class Disk:
    """Calling it with a path on the host gives the path at which the test finds that file."""

    def __init__(self, root):
        self.root = root
        self._namespace = None
        self._mounted = []

    def __call__(self, path):
        return self.root / Path(path).relative_to("/")

    def become_root(self, replaced, environment, prefix):
        """In a thread with a new mount namespace. ``replaced`` maps system files to ours."""
        self._namespace = namespaces.hold("mnt")
        for folder in (*_TEMPORARY, "/proc", "/run/sshd", "/var/empty"):
            self(folder).mkdir(parents=True, exist_ok=True)
            self(folder).chmod(0o1777 if folder in _TEMPORARY else 0o755)
        namespaces.bind(self.root, self.root)
        for folder in map(Path, (*_SYSTEM, CONDA, MPICH, OPENSSH, sys.base_prefix)):
            if folder.is_symlink() and folder.parent == Path("/"):
                self(folder).symlink_to(folder.readlink())
            elif folder.exists() and not any(self(folder).glob("*")):
                self._attach(folder, folder)
        self._attach(environment, prefix)
        self._attach(PACKAGES, PACKAGES_ON_HOSTS, writable=True)  # So that byte code is cached.
        for folder in ("/sys", "/dev"):
            self._attach(folder, folder, writable=True)
        namespaces.mount("tmpfs", self("/dev/shm"))
        for target, source in replaced.items():
            namespaces.bind(source, self(target))
        for folder in (_CHECKOUT, PACKAGES / "launchlib", PACKAGES_ON_HOSTS / "launchlib"):
            if any(self(folder).glob("*")):
                namespaces.mount("tmpfs", self(folder))
        namespaces.change_root(self.root)
        return self._namespace

    def mount(self, folder, target, writable):
        with namespaces.copy_of_mounts(folder, writable) as tree:
            self._cover(target, lambda: namespaces.attach(tree, target))

    def hide(self, folder):
        self._cover(folder, lambda: namespaces.mount("tmpfs", folder))

    def unmount_all(self):
        while self._mounted:
            target, made = self._mounted.pop()
            with contextlib.suppress(OSError):  # Deleting the folder also removes the mount.
                self._inside(lambda target=target: namespaces.unmount(target))
            if made:
                shutil.rmtree(self(made), ignore_errors=True)

    def litter(self):
        """What the temporary folders hold, besides torch's own cache and the way to a mounted folder."""
        found = self._inside(lambda: [entry for folder in _TEMPORARY for entry in Path(folder).iterdir()])
        mounted = {made for _, made in self._mounted}
        return [path for path in found if path not in mounted and not path.name.startswith("torchinductor_")]

    def empty_temporary_folders(self, but=()):
        """As a host does when it boots. Names that begin with one of ``but`` stay."""
        litter = [path for path in self.litter() if not path.name.startswith(but)]
        self._inside(lambda: [remove(path) for path in litter])

    def _attach(self, folder, target, writable=False):
        self(target).mkdir(parents=True, exist_ok=True)
        with namespaces.copy_of_mounts(folder, writable) as tree:
            namespaces.attach(tree, self(target))

    def _cover(self, target, mount):
        def make_and_mount():
            missing = [path for path in (Path(target), *Path(target).parents) if not path.exists()]
            os.makedirs(target, exist_ok=True)
            mount()
            return missing[-1] if missing else None

        self._mounted.append((target, self._inside(make_and_mount)))

    def _inside(self, function):
        return namespaces.in_new_thread(lambda: (namespaces.enter_mounts(self._namespace), function())[1])
