"""The Linux calls behind the test hosts. Namespaces belong to a thread, and to what it starts."""

import contextlib
import ctypes
import functools
import os
import shutil
import socket
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import janitor

MOUNT, UTS, IPC, PID, NET = 0x20000, 0x4000000, 0x8000000, 0x20000000, 0x40000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_MNT_DETACH = 2
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _MOUNT_ATTR_RDONLY = 1, 4, 1
_PR_SET_CHILD_SUBREAPER = 36
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
LOOPBACK_NAMES = "127.0.0.1 localhost\n::1 ip6-localhost\n"

_libc = ctypes.CDLL(None, use_errno=True)
_janitors = []


def _call(name, *args):
    result = getattr(_libc, name)(*(os.fsencode(a) if isinstance(a, (str, Path)) else a for a in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}{args}: {os.strerror(ctypes.get_errno())}")
    return result


def in_new_thread(function):
    """A thread can change its namespaces without taking the process along."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def find(program):
    return shutil.which(program, path=SYSTEM_PATH)


def adopt_orphans():
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def mount(kind, target):
    _call("mount", kind, target, kind, 0, None)


def unmount(target):
    _call("umount2", target, _MNT_DETACH)


def bind(source, target):
    _call("mount", source, target, None, _MS_BIND | _MS_REC, None)


@contextlib.contextmanager
def copy_of_mounts(folder, writable):
    """A descriptor for attach(), which unlike a path is good in another mount namespace."""
    tree = _call("open_tree", _AT_FDCWD, folder, _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC)
    try:
        change = struct.pack("4Q", 0 if writable else _MOUNT_ATTR_RDONLY, 0, 0, 0)
        _call("mount_setattr", tree, "", _AT_EMPTY_PATH | _AT_RECURSIVE, change, ctypes.c_size_t(len(change)))
        yield tree
    finally:
        os.close(tree)


def attach(tree, target):
    _call("move_mount", tree, "", _AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH)


def change_root(folder):
    """Nothing outside ``folder`` stays in this mount namespace."""
    os.chdir(folder)
    _call("pivot_root", ".", ".")
    unmount(".")
    os.chdir("/")


def overlay(target, text, folder):
    """Replace a system file in this mount namespace alone, by a copy kept in ``folder``."""
    copy = Path(folder, Path(target).name)
    copy.write_text(text)
    if os.path.exists(target):
        bind(copy, target)


def unshare(kinds):
    _call("unshare", kinds)
    _call("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)
    # sysfs shows the interfaces of whoever mounted it, and UCX and MPI read them there.
    cgroups = os.open("/sys/fs/cgroup", os.O_PATH)
    try:
        mount("sysfs", "/sys")
        bind(f"/proc/self/fd/{cgroups}", "/sys/fs/cgroup")
    finally:
        os.close(cgroups)


def enter_mounts(fd):
    _call("unshare", MOUNT)  # Threads share a root directory until one of them does this.
    _call("setns", fd, MOUNT)


def start_children_in(fd):
    """Give this thread's children another process table."""
    _call("setns", fd, PID)


def hold(kind):
    """A descriptor that keeps this thread's namespace alive."""
    return os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY)


def ip(*lines, namespace=None):
    enter = [] if namespace is None else [find("nsenter"), f"--net={namespace}"]
    done = subprocess.run(
        [*enter, find("ip"), "-batch", "-"], input="\n".join(lines), text=True, capture_output=True
    )
    if done.returncode:
        raise OSError(f"ip failed: {done.stderr}")


def is_isolated():
    """Whether this thread is where isolate() put the process."""
    return any(os.path.samefile("/proc/thread-self/ns/net", f"/proc/{j.pid}/ns/net") for j in _janitors)


@functools.cache
def isolate():
    """Move this process where only loopback exists. Returns None, or the reason why it cannot.

    Call it from the main thread: threads that already run stay behind.
    """
    if os.geteuid() != 0:
        return "needs root, to make network namespaces"
    if not hasattr(_libc, "open_tree"):
        return "needs glibc 2.36"
    if not find("ip"):
        return "needs the ip program (Debian: iproute2)"
    try:
        os.close(janitor.own_pidfd())  # The janitor needs this call.
        unshare(NET | MOUNT)
    except OSError as error:
        return f"needs the right to make namespaces: {error}"
    folder = tempfile.mkdtemp(prefix="ll-etc-", dir="/tmp")
    network = hold("net")
    _janitors.append(janitor.start([network], folder))
    _janitors[-1].returncode = 0  # It must outlive this process, so Popen need not warn of that.
    os.close(network)
    ip("link set lo up")
    overlay("/etc/hosts", f"{LOOPBACK_NAMES}127.0.0.1 {socket.gethostname()}\n", folder)
    databases = ("passwd", "group", "shadow", "hosts", "networks", "protocols", "services")
    overlay("/etc/nsswitch.conf", "".join(f"{name}: files\n" for name in databases), folder)
    return None
