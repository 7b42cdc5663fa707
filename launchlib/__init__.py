"""Launch distributed training from Python. ``help(Launcher)`` is the place to begin.

A ``Launcher`` says where to run: on this machine, on SSH hosts, or on nodes from ``Slurm``. Its ``run`` waits
for a command, ``start`` returns a ``Job`` at once, and ``call`` returns a function's value from every rank.
"""

import importlib
from typing import TYPE_CHECKING, Any

from launchlib import old_pickles

if TYPE_CHECKING:
    from launchlib import backends
    from launchlib.backends import Backend
    from launchlib.client.cluster import Cluster
    from launchlib.client.debugger import Debugger
    from launchlib.client.history import JobInfo
    from launchlib.client.job import Job
    from launchlib.client.pool import Pool
    from launchlib.client.result import JobFailed, JobTimeout, Result
    from launchlib.client.session import Session
    from launchlib.errors import HostError, LaunchError, SessionBroken, SpecError, Unavailable
    from launchlib.failure import Failure
    from launchlib.failure.diagnosis import Diagnosis
    from launchlib.jobstore.events import (
        Event,
        Metrics,
        Notice,
        Output,
        RankExited,
        RankPaused,
        RankStarted,
        StateChanged,
    )
    from launchlib.launcher import Launcher
    from launchlib.planning.plan import Plan
    from launchlib.planning.process import Process
    from launchlib.rank.experiment import log_metrics, should_stop
    from launchlib.report import Finding, HostReport, Report
    from launchlib.spec.elastic import Elastic, Etcd
    from launchlib.spec.env import EnvSpec
    from launchlib.spec.exec import Exec
    from launchlib.spec.hosts import Host, HostSet, Share
    from launchlib.spec.policy import Policy
    from launchlib.spec.role import Place, Role
    from launchlib.spec.slurm import Slurm
    from launchlib.spec.ssh import SSH
    from launchlib.spec.via import Mpirun, Torchrun
    from launchlib.stacks import Stack, Stacks

# A name is imported when it is first used: a rank, the controller and pytest each need only a few.
_HOMES = {
    "backends": "Backend",
    "client.cluster": "Cluster",
    "client.debugger": "Debugger",
    "client.history": "JobInfo",
    "client.job": "Job",
    "client.pool": "Pool",
    "client.result": "JobFailed JobTimeout Result",
    "client.session": "Session",
    "errors": "HostError LaunchError SessionBroken SpecError Unavailable",
    "failure": "Failure",
    "failure.diagnosis": "Diagnosis",
    "jobstore.events": "Event Metrics Notice Output RankExited RankPaused RankStarted StateChanged",
    "launcher": "Launcher",
    "planning.plan": "Plan",
    "planning.process": "Process",
    "rank.experiment": "log_metrics should_stop",
    "report": "Finding HostReport Report",
    "spec.elastic": "Elastic Etcd",
    "spec.env": "EnvSpec",
    "spec.exec": "Exec",
    "spec.hosts": "Host HostSet Share",
    "spec.policy": "Policy",
    "spec.role": "Place Role",
    "spec.slurm": "Slurm",
    "spec.ssh": "SSH",
    "spec.via": "Mpirun Torchrun",
    "stacks": "Stack Stacks",
}

__all__ = [
    "SSH",
    "Backend",
    "Cluster",
    "Debugger",
    "Diagnosis",
    "Elastic",
    "EnvSpec",
    "Etcd",
    "Event",
    "Exec",
    "Failure",
    "Finding",
    "Host",
    "HostError",
    "HostReport",
    "HostSet",
    "Job",
    "JobFailed",
    "JobInfo",
    "JobTimeout",
    "LaunchError",
    "Launcher",
    "Metrics",
    "Mpirun",
    "Notice",
    "Output",
    "Place",
    "Plan",
    "Policy",
    "Pool",
    "Process",
    "RankExited",
    "RankPaused",
    "RankStarted",
    "Report",
    "Result",
    "Role",
    "Session",
    "SessionBroken",
    "Share",
    "Slurm",
    "SpecError",
    "Stack",
    "Stacks",
    "StateChanged",
    "Torchrun",
    "Unavailable",
    "backends",
    "log_metrics",
    "should_stop",
]

old_pickles.keep_loading()

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in ("backends", "errors"):
            return importlib.import_module(f"launchlib.{name}")
        for home, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(importlib.import_module(f"launchlib.{home}"), name)
                return value
        raise AttributeError(f"module 'launchlib' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


def load_ipython_extension(ipython: Any) -> None:
    """``%load_ext launchlib`` adds the ``%%ranks`` cell magic."""
    from launchlib.client.magic import register

    register(ipython)
