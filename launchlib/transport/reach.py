"""Chooses how each host is reached."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from launchlib.errors import HostError
from launchlib.spec.access import Access
from launchlib.spec.hosts import Host
from launchlib.transport import srun
from launchlib.transport.process import ProcessStream
from launchlib.transport.stream import Stream

if TYPE_CHECKING:
    from launchlib.transport.ssh.transport import SSHTransport

_NOT_HERE = (
    "ranks run only on Linux, so this machine can only drive other hosts. Name some, or a Linux container "
    "with transport=Exec('docker exec -i {host}')"
)


class Reach:
    """Thread-safe. The hosts say whether they are a Slurm allocation, and which of them this machine is.

    With a ``relay``, that starts a command on any host: the nodes lie behind Slurm's login host.
    """

    def __init__(self, access: Access) -> None:
        hosts, self._settings, self._exec = access.hosts, access.ssh, access.transport
        if hosts.slurm:  # It is the way to the login host.
            self._exec = None
        self._own = hosts[hosts.share.node_rank].name if hosts.share else None
        # A task of an srun step reaches the step's other nodes only for mpirun.
        self._uses_srun = hosts.srun or bool(hosts.share and srun.has_started(hosts.names, os.environ))
        self._steps = srun.Steps(os.environ, hosts)
        self._ssh: SSHTransport | None = None
        self._programs: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._lock = threading.Lock()
        self.relay: Callable[[str, list[str]], Stream] | None = None

    def is_local(self, host: Host) -> bool:
        return not self.relay and (host.is_local or host.name == self._own)

    def is_redialled(self, host: Host) -> bool:
        """Whether the stream can end while the agent lives on."""
        return not self.is_local(host) and bool(self._exec or not self._uses_srun)

    def program(self, host: Host) -> str | None:
        """The name of Exec's, or srun, if that is how the host is reached."""
        if self.is_local(host):
            return None
        return os.path.basename(self._exec.command[0]) if self._exec else "srun" if self._uses_srun else None

    def open(self, host: Host, command: str, timeout: float | None = None, is_urgent: bool = False) -> Stream:
        """Have a shell on the host run ``command``. Blocks; raises HostError."""
        argv = ["/bin/sh", "-c", f"exec {command}"]
        if self.relay:
            return self.relay(host.name, argv)
        if self.is_local(host):
            if sys.platform != "linux":
                raise HostError({host.name: _NOT_HERE})
            return _child(host, argv)
        if self._exec:
            # Some programs keep these words apart, and some join them for a shell, which then reads
            # `/bin/sh -c true; COMMAND; exit`. Without `exit` the agent could take the program's own process,
            # and be killed in its place.
            words = [*self._exec._words(host), "/bin/sh", "-c", f"true; {command}; exit"]
            with self._lock:
                self._programs.add(stream := _child(host, words, patience=1.0))
            return stream
        if self._uses_srun:
            return _child(host, *self._steps.step(host.name, argv))
        return self._ssh_transport().open(host, command, timeout=timeout, is_urgent=is_urgent)

    def close(self) -> None:
        with self._lock:
            programs = list(self._programs)
        for program in programs:  # One that hangs must not outlive this process.
            program.close()
        if self._ssh:
            self._ssh.close()

    def _ssh_transport(self) -> SSHTransport:
        with self._lock:
            if self._ssh is None:
                # Fabric takes a quarter of a second.
                from launchlib.transport.ssh.transport import SSHTransport

                self._ssh = SSHTransport(self._settings)
            return self._ssh


def _child(
    host: Host, argv: list[str], env: dict[str, str] | None = None, patience: float | None = None
) -> Stream:
    """With no ``patience`` it is never killed: an agent ends once its ranks have had their grace."""
    try:
        return ProcessStream(argv, env, patience)
    except OSError as error:
        raise HostError({host.name: f"cannot run {argv[0]}: {error.strerror}"}) from None
