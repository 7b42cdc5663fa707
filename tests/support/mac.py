"""Makes a Python on Linux lack what a Mac lacks. A .pth file loads it, so a controller gets it too."""

import enum
import fcntl
import mmap
import os
import re
import resource
import select
import selectors
import signal
import socket
import sys
import sysconfig
import time
import types

_LINUX_ONLY = {
    os: r"posix_f.*|O_(PATH|TMPFILE|DIRECT|NOATIME)|pipe2|memfd_create|eventfd.*|splice|copy_file_range|"
    r"sched_.etaffinity|pidfd_open|fdatasync|.*xattr|getrandom|unshare|setns|ST_NOEXEC|.etres.id",
    socket: r"MSG_(NOSIGNAL|CMSG_CLOEXEC|MORE)|SO_(PEERCRED|PASSCRED)|AF_NETLINK|SOCK_(CLOEXEC|NONBLOCK)|"
    r"TCP_(KEEPIDLE|USER_TIMEOUT|CORK|QUICKACK|INFO)",
    select: r"epoll|EPOLL.*|POLLRDHUP",
    fcntl: r"F_.ETPIPE_SZ|F_.*SEAL.*",
    mmap: r"MAP_POPULATE|MADV_(HUGEPAGE|DONTFORK|REMOVE)",
    resource: r"prlimit",
    signal: r"SIG(PWR|STKFLT|POLL|CLD|RTM..)|pidfd_send_signal|sigwaitinfo|sigtimedwait",
    time: r"CLOCK_BOOTTIME",
}
_SIGNALS = (
    "HUP INT QUIT ILL TRAP ABRT EMT FPE KILL BUS SEGV SYS PIPE ALRM TERM URG STOP TSTP CONT CHLD TTIN TTOU "
    "IO XCPU XFSZ VTALRM PROF WINCH INFO USR1 USR2"
)
_getrlimit, _setrlimit = resource.getrlimit, resource.setrlimit


def _refuse_linux_sockets(event, arguments):
    if event in ("socket.bind", "socket.connect") and arguments[0].family == socket.AF_UNIX:
        path = os.fsencode(arguments[1])
        if path.startswith(b"\0") or len(path) > 103:
            raise OSError("a Mac has no such address")


def _set_limit(kind, limits):
    if limits[0] > 10240:
        raise ValueError("current limit exceeds maximum limit")
    _setrlimit(kind, (limits[0], _getrlimit(kind)[1]))


sysconfig.get_config_vars()  # Their file is named after the platform.
sys.modules["_scproxy"] = types.SimpleNamespace(_get_proxy_settings=dict, _get_proxies=dict)
sys.platform = "darwin"
for module, pattern in _LINUX_ONLY.items():
    for name in list(filter(re.compile(pattern).fullmatch, vars(module))):
        delattr(module, name)
selectors.DefaultSelector = selectors.PollSelector
os.__all__ = [name for name in os.__all__ if hasattr(os, name)]
signal.Signals = enum.IntEnum("Signals", [f"SIG{name}" for name in _SIGNALS.split()], module="signal")
vars(signal).update(signal.Signals.__members__)
resource.getrlimit = lambda kind: (_getrlimit(kind)[0], 2**63 - 1)
resource.setrlimit = _set_limit
sys.addaudithook(_refuse_linux_sockets)
with open(os.environ["MAC_PROCESSES"], "a") as file:
    print(ascii(sys.orig_argv), file=file)
