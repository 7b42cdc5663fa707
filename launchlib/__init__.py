"""Launch distributed training from Python."""

from launchlib import backends
from launchlib.backends import Backend
from launchlib.errors import HostError, JobFailed, JobTimeout, LaunchError, SessionBroken, SpecError
from launchlib.failure import Failure
from launchlib.launcher import Launcher
from launchlib.planning.plan import Plan, Process
from launchlib.runtime.cluster import Cluster
from launchlib.runtime.events import Event, Notice, Output, RankExited, RankStarted, StateChanged
from launchlib.runtime.job import Job
from launchlib.runtime.result import Result
from launchlib.runtime.session import Session
from launchlib.spec.elastic import Elastic, Etcd
from launchlib.spec.env import EnvSpec
from launchlib.spec.hosts import Host, HostSet, Share
from launchlib.spec.policy import Policy
from launchlib.spec.role import Place, Role
from launchlib.spec.ssh import SSH
from launchlib.spec.via import Mpirun, Torchrun
from launchlib.stacks import Stack, Stacks

__all__ = [
    "SSH",
    "Backend",
    "Cluster",
    "Elastic",
    "EnvSpec",
    "Etcd",
    "Event",
    "Failure",
    "Host",
    "HostError",
    "HostSet",
    "Job",
    "JobFailed",
    "JobTimeout",
    "LaunchError",
    "Launcher",
    "Mpirun",
    "Notice",
    "Output",
    "Place",
    "Plan",
    "Policy",
    "Process",
    "RankExited",
    "RankStarted",
    "Result",
    "Role",
    "Session",
    "SessionBroken",
    "Share",
    "SpecError",
    "Stack",
    "Stacks",
    "StateChanged",
    "Torchrun",
    "backends",
]
