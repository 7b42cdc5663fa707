"""Hosts that stay connected between jobs."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import attrs

from launchlib.client.connection import Connection
from launchlib.client.job import Job
from launchlib.client.pool import Pool
from launchlib.client.result import Result
from launchlib.client.session import Session
from launchlib.client.starter import Describer, Hold, Runnable, Starter, access_for, send_when_dropped
from launchlib.elastic.fit import fitted
from launchlib.errors import SpecError
from launchlib.protocol import control
from launchlib.spec.hosts import HostSet
from launchlib.spec.slurm import Standing

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from launchlib.client.changes import Changes

P = ParamSpec("P")
T = TypeVar("T")


class Cluster:
    """Hosts that stay connected, with torch imported, so that jobs start at once.

    ``Launcher.connect()`` makes one. Each job gets fresh ranks; for ranks that keep their variables, use
    ``session()``. Leaving the ``with`` block stops the jobs that still run.

    Example:
        >>> with launcher.connect() as cluster:
        ...     cluster.call(abs, -1), cluster.call(abs, -2)
        ([1, 1], [2, 2])
    """

    def __init__(self, launcher: Describer) -> None:
        request = fitted(launcher._request(["true"]), os.uname().nodename)
        self._launcher, self._access, self._owns_connection = launcher, access_for(request), True
        self._connection = Connection.to_new_controller(self._access)
        self._hold = Hold()
        self._when_dropped = send_when_dropped(self._hold, self._connection, control.Close())
        self._granted: Standing | None = None
        try:
            if launcher.hosts._awaits_slurm:
                from launchlib.client.queueing import wait_for_nodes

                self._granted = wait_for_nodes(request, self._connection, launcher.echo)
                self._launcher = self._on_our_nodes(launcher)
                self._access = attrs.evolve(self._access, hosts=self._launcher.hosts)
            self._starter = Starter(self._launcher, self._connection, self._hold)
            if request.elastic is None:  # An elastic job finds out for itself which hosts it can reach.
                self._connection.ask(control.ConnectHosts())
        except BaseException:
            self.close()
            raise

    @property
    def hosts(self) -> HostSet:
        """The launcher's hosts. For a ``Slurm(...)`` these are its nodes, and ``slurm_job`` is its id."""
        return self._launcher.hosts

    def run(self, command: Runnable, *, check: bool = True, name: str | None = None) -> Result:
        """Run ``command`` on every rank and return its ``Result``, as ``Launcher.run`` does.

        With ``check``, a job that fails raises JobFailed. ``name`` is for ``Job.attach``.
        """
        return self._starter.run(command, check=check, name=name)

    def start(self, command: Runnable, *, detach: bool = False, name: str | None = None) -> Job:
        """Launch ``command`` and return its ``Job`` without waiting, as ``Launcher.start`` does.

        With ``detach`` the job outlives the cluster, and so connects by itself. That is refused on the
        nodes of a ``Slurm(...)``, which go back with the cluster. ``name`` is for ``Job.attach``.
        """
        return self._starter.start(command, detach=detach, name=name)

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Run ``fn(*args, **kwargs)`` on fresh ranks and return their values, as ``Launcher.call`` does."""
        return self._starter.call(fn, *args, **kwargs)

    def pool(self, ranks: int) -> Pool:
        """Return a ``Pool`` for many jobs of ``ranks`` ranks, each on slots and GPUs of its own.

        All pools of a cluster share one queue. Raises SpecError if so many ranks can never fit.
        """
        return Pool(self._launcher, self._connection, self._hold, ranks)

    def session(self) -> Session:
        """Start ranks that keep their variables from call to call, and return their ``Session``."""
        self._hold.require_open()
        session = Session(self._launcher, self._connection)
        weakref.finalize(session, lambda hold: None, self._hold)
        return session

    def replace(self, **changes: Unpack[Changes]) -> Cluster:
        """Return a cluster on the same connections, with ``changes`` to the launcher's arguments.

        The hosts may be fewer, or have other slots. A new host, or another ``ssh`` or ``Policy.lease``,
        raises SpecError. Closing the copy does nothing.
        """
        launcher = self._on_our_nodes(self._launcher.replace(**changes))
        request, access = fitted(launcher._request(["true"]), os.uname().nodename), self._access
        logins = {(host.name, host.user, host.port) for host in access.hosts}
        if strangers := [
            host.name for host in request.hosts if (host.name, host.user, host.port) not in logins
        ]:
            raise SpecError(f"the cluster has no host {strangers[0]}, only {access.hosts}; connect anew")
        if (request.ssh, request.transport, request.policy.lease) != (
            access.ssh,
            access.transport,
            access.policy.lease,
        ):
            raise SpecError(
                "transport, ssh and Policy.lease belong to a cluster's connections; "
                "to change them, connect anew"
            )
        if request.env.container != access.container:
            raise SpecError("the cluster lives in the container that it was connected with; connect anew")
        view = copy.copy(self)
        view._launcher, view._owns_connection = launcher, False
        view._starter = Starter(launcher, self._connection, self._hold)
        return view

    def _on_our_nodes(self, launcher: Describer) -> Describer:
        """Slurm's nodes may be named by their own names, or by their stand-ins."""
        hosts, ours = launcher.hosts, self._access.hosts
        if not (self._granted and ours.slurm):
            return launcher
        if hosts.slurm and attrs.evolve(hosts.slurm, slots=ours.slurm.slots) != ours.slurm:
            raise SpecError(f"the cluster holds the nodes of {ours.slurm}; for others, connect anew")
        if hosts._awaits_slurm:
            return launcher.replace(hosts=hosts._allotted(self._granted.job, self._granted.nodes))
        return launcher.replace(hosts=ours._holding(hosts))

    def close(self) -> None:
        """Stop the jobs that still run, and leave the hosts."""
        if self._owns_connection:
            self._hold.is_closed = True
            self._when_dropped.detach()
            self._connection.close()

    def __repr__(self) -> str:
        return f"<Cluster on {self._access.hosts}: {'closed' if self._hold.is_closed else 'open'}>"

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
