"""Keeps pickles loading after their classes have gained fields or moved.

A new field needs nothing but a default in its constructor. Unpickling imports ``launchlib`` before any module
in it, so this file has always run by then.
"""

from __future__ import annotations

import sys
from types import ModuleType

import attrs

from launchlib.backends.builtin import Gloo, Nccl, Smddp
from launchlib.backends.ucc import Ucc
from launchlib.client.history import JobInfo
from launchlib.client.result import JobFailed, JobTimeout, Result
from launchlib.failure import Failure
from launchlib.jobstore.events import Notice, Output, RankExited, RankStarted, StateChanged
from launchlib.jobstore.records import Record
from launchlib.launcher import Launcher
from launchlib.planning.plan import Plan
from launchlib.planning.process import Process
from launchlib.report import Finding, HostReport, Report
from launchlib.spec.command import Argv, ShellText, Training
from launchlib.spec.elastic import Elastic, Etcd
from launchlib.spec.env import EnvSpec
from launchlib.spec.facts import HostFacts, Interface, Mpi
from launchlib.spec.host import Host, Share
from launchlib.spec.hosts import HostSet
from launchlib.spec.mapping import FrozenMap
from launchlib.spec.policy import Policy
from launchlib.spec.role import Place, Role
from launchlib.spec.ssh import SSH
from launchlib.spec.state import restore
from launchlib.spec.via import Direct, Mpirun, Torchrun
from launchlib.stacks import Frame, Stack, Stacks

# Where version 0.1.0 had each class, below ``launchlib``. When a file moves, only the imports above change.
_HOMES: dict[str, list[type]] = {
    "backends.builtin": [Gloo, Nccl, Smddp],
    "backends.ucc": [Ucc],
    "errors": [JobFailed, JobTimeout],
    "failure": [Failure],
    "launcher": [Launcher],
    "planning.plan": [Plan, Process],
    "report": [Finding, HostReport, Report],
    "runtime.events": [Notice, Output, RankExited, RankStarted, StateChanged],
    "runtime.history": [JobInfo],
    "runtime.records": [Record],
    "runtime.result": [Result],
    "spec.command": [Argv, ShellText, Training],
    "spec.elastic": [Elastic, Etcd],
    "spec.env": [EnvSpec],
    "spec.facts": [HostFacts, Interface, Mpi],
    "spec.host": [Host, Share],
    "spec.hosts": [HostSet],
    "spec.mapping": [FrozenMap],
    "spec.policy": [Policy],
    "spec.role": [Place, Role],
    "spec.ssh": [SSH],
    "spec.via": [Direct, Mpirun, Torchrun],
    "stacks": [Frame, Stack, Stacks],
}


def keep_loading() -> None:
    for home, classes in _HOMES.items():
        for name in (f"launchlib.{home.partition('.')[0]}", f"launchlib.{home}"):
            module = sys.modules.setdefault(name, ModuleType(name))
        for cls in classes:
            vars(module).setdefault(cls.__name__, cls)
            if attrs.has(cls):
                cls.__setstate__ = restore  # type: ignore[attr-defined]
