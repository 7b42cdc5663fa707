"""Waits for the nodes of a ``Slurm(...)``, and says why it has to."""

from __future__ import annotations

from launchlib.client.connection import Connection
from launchlib.display.queueview import QueueView
from launchlib.errors import SpecError
from launchlib.planning import planner
from launchlib.planning.request import Request
from launchlib.protocol import control
from launchlib.spec.project import list_project
from launchlib.spec.slurm import Standing


def wait_for_nodes(request: Request, connection: Connection, echo: bool) -> Standing:
    """Closing the connection takes the job out of the queue."""
    _require_that_it_can_run(request)
    with QueueView(echo) as view:
        while True:
            view.show(standing := connection.ask(control.LookAtQueue()))
            if standing.nodes:
                return standing


def require_that_it_can_be_left(request: Request) -> None:
    """To Slurm's queue, as a detached job."""
    assert request.hosts.slurm
    if request.hosts.slurm.job_id:
        raise SpecError("a detached job needs a Slurm job of its own, to be requeued in; leave out job_id")
    if request.hosts.slurm_job:
        raise SpecError("these nodes are given back with their cluster; detach the job from the Launcher")
    if request.elastic and request.elastic.discover:
        raise SpecError("discover is called in this process, so a job that is left to Slurm cannot use it")
    _require_that_it_can_run(request)


def _require_that_it_can_run(request: Request) -> None:
    """What can be refused is, before hours in the queue."""
    if request.sync_folder:
        list_project(request.sync_folder, request.env.keep, bool(request.env.uv))
    if request.elastic and request.elastic.etcd:
        raise SpecError("with etcd each node runs the launch for itself; with Slurm(...), leave etcd out")
    if request.transport and request.hosts.slurm and not request.hosts.slurm.login:
        raise SpecError("with Slurm(...), transport is the way to the login host; name that with login=")
    planner.preview(request)
