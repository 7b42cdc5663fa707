"""Everything that decides a launch, before any host has been asked."""

from __future__ import annotations

import os
import sys
from pathlib import PurePath
from typing import Literal

import attrs

from launchlib import backends
from launchlib.backends import Backend
from launchlib.errors import SpecError
from launchlib.spec.command import Argv, ShellText
from launchlib.spec.elastic import Elastic
from launchlib.spec.env import EnvSpec, star_out
from launchlib.spec.exec import Exec
from launchlib.spec.hosts import Host, HostSet
from launchlib.spec.mapping import FrozenMap, names_only
from launchlib.spec.policy import Policy
from launchlib.spec.programs import wrapped_python_call
from launchlib.spec.role import Role
from launchlib.spec.schedulers import batch
from launchlib.spec.slots import PoolSpec
from launchlib.spec.ssh import SSH
from launchlib.spec.via import Direct, Mpirun, Via


@attrs.frozen
class Caller:
    """The process that asks for the launch. Unless it ``is_linux``, its paths say nothing of the hosts'."""

    python: str
    python_version: str
    cwd: str
    environ: FrozenMap = attrs.field(repr=names_only)
    is_linux: bool = sys.platform == "linux"


@attrs.frozen(kw_only=True)
class Request:
    """``mode`` says whether the ranks run a command, one function, or a session's many.

    ``notes`` say what became of a launcher that a command named, and ``conflicts`` where it wanted otherwise.
    """

    job_id: str
    caller: Caller
    hosts: HostSet
    roles: tuple[Role, ...]
    env: EnvSpec
    backend: Backend | Literal["auto"] | None
    via: Via
    ssh: SSH
    policy: Policy
    transport: Exec | None = None
    elastic: Elastic | None = None
    warm: bool | tuple[str, ...] | None = None
    mode: Literal["command", "call", "session"] = "command"
    detach: bool = False
    pool: PoolSpec | None = None
    notes: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()

    def __attrs_post_init__(self) -> None:
        if self.env.uv and not self.env.sync:
            raise SpecError(
                "uv builds the environment of the shipped project; name its folder, as in sync='.'"
            )
        for role in self.roles:
            command, via = role.command, self.via_of(role).name
            if (
                isinstance(command, ShellText)
                and command.problem
                and not command.per_rank
                and (via != "direct" or (command.calls_python and not role.service))
            ):
                raise SpecError(command.problem)
            if root := self.sync_folder:
                self._require_that_the_copy_runs(role, root)
            if via == "mpirun" and self.hosts.share and len(self.hosts) > 1:
                self._require_that_one_host_can_lead()

    def _require_that_the_copy_runs(self, role: Role, root: str) -> None:
        """A full path into the shipped folder leads to whatever a host has there, such as an old clone."""
        command, paths = role.command, [(self.env | role.env).cwd]
        if isinstance(command, Argv):
            paths.append(command.cwd)
        words = command.words if isinstance(command, Argv) else command.training and command.training.words
        if (call := wrapped_python_call(words or ())) and call.kind == "script":
            paths.append(call.target)
        for path in filter(None, paths):
            if (full := PurePath(os.path.normpath(os.path.expanduser(path)))).is_relative_to(root):
                raise SpecError(
                    f"{path} would be each host's own version, not the one that sync ships; "
                    f"write a path relative to the shipped folder: {str(full.relative_to(root))!r}"
                )

    def _require_that_one_host_can_lead(self) -> None:
        """Every host runs the program, but under mpirun the first starts all ranks and the others wait."""
        if self.hosts[-1].name.endswith(".invalid"):
            raise SpecError("mpirun needs every host's name, and a pod is told only one; use via='torchrun'")
        if self.mode != "command":
            raise SpecError(
                "under mpirun all hosts but the first only wait, so they cannot call functions; "
                "run a script, or use via='torchrun'"
            )

    @property
    def lead_role(self) -> Role:
        """The first that is no service."""
        return next(role for role in self.roles if not role.service)

    @property
    def uses_mpirun(self) -> bool:
        return any(self.via_of(role).name == "mpirun" for role in self.roles)

    @property
    def needs_network(self) -> bool:
        """With no engine and no process group, the ranks may well have nothing to say to each other."""
        return self.backend is not None or any(self.via_of(role).name != "direct" for role in self.roles)

    @property
    def sync_folder(self) -> str | None:
        """The full path of the folder to ship."""
        sync = self.env.sync
        return sync and os.path.normpath(os.path.join(self.caller.cwd, os.path.expanduser(sync)))

    def via_of(self, role: Role) -> Via:
        return Direct() if role.service else role.via or self.via

    def env_of(self, role: Role, host: Host | None = None) -> EnvSpec:
        """The most specific wins: the launcher's, the role's, the host's, then the command's own."""
        env, via = self.env | role.env, self.via_of(role)
        if isinstance(via, Mpirun) and via._forwarded:
            env = EnvSpec(forward=via._forwarded) | env
        if host and host.env:
            env |= host.env
        return env | role.command.env if role.command.env else env

    def scheduler_variables(self, nodes: int) -> dict[str, str]:
        """What the scheduler's own launcher would tell the ranks of so many nodes, and their hosts do not."""
        return {"SLURM_NNODES": str(nodes)} if self.hosts.srun else batch.job_variables(self.caller.environ)

    @property
    def warnings(self) -> list[str]:
        """Those that need no facts about the hosts."""
        if not (self.detach and self.hosts.srun):
            return []
        return [
            "the job is detached, but still ends with its Slurm allocation; "
            "keep the batch script or salloc running until it is done"
        ]

    def backends_of(self, role: Role) -> list[Backend]:
        """The backends that the role may end up with."""
        if role.service or self.backend is None:
            return []
        return [backends.get("gloo"), backends.get("nccl")] if self.backend == "auto" else [self.backend]

    def secrets_of(self, role: Role, host: Host | None) -> dict[str, str]:
        env = self.env_of(role, host)
        return {
            name: value for name, value in env._resolve(self.caller.environ).items() if env.is_secret(name)
        }

    def mask(self, text: str) -> str:
        """The text with every secret's value starred out."""
        places = [None, *(host for host in self.hosts if host.env)]
        sent = {
            value for role in self.roles for host in places for value in self.secrets_of(role, host).values()
        }
        # Local ranks inherit the caller's other secrets. A short one is more likely a switch, such as "true".
        inherited = {v for name, v in self.caller.environ.items() if len(v) >= 8 and self.env.is_secret(name)}
        return star_out(sent | inherited, text)
