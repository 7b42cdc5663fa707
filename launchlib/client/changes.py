"""The launcher's arguments, for type checkers to hold ``replace`` to."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TypedDict

from launchlib.backends import Backend
from launchlib.spec.elastic import Elastic
from launchlib.spec.env import EnvSpec, Value
from launchlib.spec.exec import Exec
from launchlib.spec.hosts import HostsLike
from launchlib.spec.policy import Policy
from launchlib.spec.slurm import Slurm
from launchlib.spec.ssh import SSH
from launchlib.spec.via import Via


class Changes(TypedDict, total=False):
    hosts: HostsLike | Slurm | None
    env: EnvSpec | Mapping[str, Value] | None
    backend: Backend | str | None
    via: Via | str
    ssh: SSH | None
    transport: Exec | None
    policy: Policy | None
    elastic: Elastic | None
    warm: bool | Iterable[str] | None
    log_dir: str | os.PathLike[str] | None
    echo: bool
