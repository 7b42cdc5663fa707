"""Stands in for a command: tells the agent how it was started, then exits as the agent says.

Usage: python -I -S standin.py SOCKET KIND TOKEN [ARGUMENT...]

An engine starts it in place of each rank, a shell in place of the training command, and mpirun in
place of ssh. It runs once per rank, so it imports next to nothing, and waits as a shell, which is small.
"""

import _socket
import posix
import resource
import sys

if __name__ == "__main__":
    sys.path.insert(0, __file__.rsplit("/", 3)[0])
    __package__ = "_launchlib.agent"

from ..protocol.message import local_frame
from ..protocol.rank import StandsIn


def _inherited_descriptors() -> "list[int]":
    numbers = []
    for name in sorted(posix.listdir("/proc/self/fd"), key=int):
        try:
            posix.fstat(int(name))
        except OSError:
            continue  # The listing's own descriptor.
        numbers.append(int(name))
    return numbers


def main() -> None:
    numbers = _inherited_descriptors()
    with open("/proc/self/environ", "rb") as file:  # As it was given, before Python chose a locale.
        entries = file.read().decode("utf-8", "surrogateescape").split("\0")
    kinds = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    report = StandsIn(
        kind=sys.argv[2],
        token=sys.argv[3],
        argv=sys.argv[4:],
        env=dict(entry.split("=", 1) for entry in entries if "=" in entry),
        cwd=posix.getcwd(),
        fds={number: number for number in numbers},
        inherit={
            "umask": posix.umask(0o22),
            "cpus": list(posix.sched_getaffinity(0)),  # type: ignore[attr-defined, unused-ignore]
            "limits": [(kind, resource.getrlimit(kind)) for kind in kinds],
        },
    )
    data = local_frame(report)
    agent = _socket.socket(_socket.AF_UNIX)
    agent.connect(sys.argv[1])
    packed = b"".join(number.to_bytes(4, sys.byteorder) for number in numbers)
    agent.sendmsg([data[:1]], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])
    agent.sendall(data[1:])
    posix.dup2(agent.fileno(), 0)
    posix.execve("/bin/sh", ["sh", "-c", 'read -r code; exit "${code:-1}"', "launchlib-standin"], {})


if __name__ == "__main__":
    main()
