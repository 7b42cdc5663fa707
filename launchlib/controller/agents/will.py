"""Dismisses the agents of a controller that was killed.

To a host, that looks like a network fault, and it would keep its ranks for the whole lease. So a shell waits
for the controller's end, and then starts Python to log in and tell them.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import subprocess
import sys
import tempfile

import attrs

from launchlib.spec.access import Access
from launchlib.spec.hosts import Host, HostSet

_ENTRY = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from launchlib.controller.agents.link_set import carry_out_will; carry_out_will(int(sys.argv[2]))"
)


class Will:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - it lasts as long as the process
        python = [sys.executable, "-I", "-c", _ENTRY, json.dumps(sys.path), str(self._file.fileno())]
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r line || exec "$@"', "launchlib-will", *python],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._file.fileno()],
            start_new_session=True,
        )

    def add(self, host: Host, folder: str) -> None:
        access = attrs.evolve(self._access, hosts=HostSet([host]))
        self._file.write(json.dumps([access.to_dict(), folder]).encode() + b"\n")

    async def revoke(self) -> None:
        with contextlib.suppress(OSError):
            await asyncio.to_thread(self._shell.communicate, b"\n")


def read_will(descriptor: int) -> list[tuple[Access, str]]:
    """Each agent's host and folder."""
    with open(descriptor, "rb") as file:
        file.seek(0)
        return [(Access.from_dict(access), folder) for access, folder in map(json.loads, file)]
