"""Chooses how each host is reached."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING

from launchlib.errors import HostError
from launchlib.spec.hosts import Host, HostSet
from launchlib.spec.ssh import SSH
from launchlib.transport import srun
from launchlib.transport.process import ProcessStream
from launchlib.transport.stream import Stream

if TYPE_CHECKING:
    from launchlib.transport.ssh.transport import SSHTransport


class Reach:
    """Thread-safe. ``hosts`` says whether they are a Slurm allocation, and which of them this machine is."""

    def __init__(self, hosts: HostSet, ssh: SSH) -> None:
        self._settings = ssh
        self._own = hosts[hosts.share.node_rank].name if hosts.share else None
        # A task of an srun step reaches the step's other nodes only for mpirun.
        self._uses_srun = hosts.srun or bool(hosts.share and srun.has_started(hosts.names, os.environ))
        self._steps = srun.Steps(os.environ, hosts)
        self._ssh: SSHTransport | None = None
        self._lock = threading.Lock()

    def is_local(self, host: Host) -> bool:
        return host.is_local or host.name == self._own

    def is_ssh(self, host: Host) -> bool:
        return not (self.is_local(host) or self._uses_srun)

    def open(self, host: Host, command: str, timeout: float | None = None, is_urgent: bool = False) -> Stream:
        """Have a shell on the host run ``command``. Blocks; raises HostError."""
        if self.is_ssh(host):
            return self._ssh_transport().open(host, command, timeout=timeout, is_urgent=is_urgent)
        argv = ["/bin/sh", "-c", f"exec {command}"]
        env = None
        if not self.is_local(host):
            argv, env = self._steps.step(host.name, argv)
        try:
            # The agent ends by itself once its ranks have had their grace.
            return ProcessStream(argv, env, patience=None)
        except OSError as error:
            raise HostError({host.name: f"cannot run {argv[0]}: {error.strerror}"}) from None

    def close(self) -> None:
        if self._ssh:
            self._ssh.close()

    def _ssh_transport(self) -> SSHTransport:
        with self._lock:
            if self._ssh is None:
                # Fabric takes a quarter of a second.
                from launchlib.transport.ssh.transport import SSHTransport

                self._ssh = SSHTransport(self._settings)
            return self._ssh
