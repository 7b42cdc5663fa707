"""One kind of process in a job."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

import attrs

from launchlib.errors import SpecError
from launchlib.spec.command import Argv, Command, ShellText, parse_command
from launchlib.spec.env import EnvSpec, Value
from launchlib.spec.state import restorable
from launchlib.spec.via import Via, to_via

DEFAULT_ROLE = "worker"


@restorable
@attrs.frozen(kw_only=True)
class Place:
    """Where one process of a role stands in a job. ``Role(rank_env=...)`` is called with one.

    Attributes:
        rank, world_size: Within this role, on all hosts.
        local_rank, local_world_size: Within this role, on this host.
        host, node_rank: This host's name, and its position from 0.
        addresses: Every host's address, by node rank.
        endpoints: For each role with ``ports=True``, its processes' ``address:port`` by rank.
        master: This role's ``MASTER_ADDR:MASTER_PORT``.
        has_gpus: Whether every host has GPUs.
    """

    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    local_world_size: int
    host: str
    addresses: tuple[str, ...]
    endpoints: Mapping[str, tuple[str, ...]] = attrs.field(hash=False)
    master: str
    has_gpus: bool


def _to_command(given: Command | Argv | ShellText) -> Argv | ShellText:
    return given if isinstance(given, Argv | ShellText) else parse_command(given)


def _to_env(given: EnvSpec | Mapping[str, Value] | None) -> EnvSpec:
    return EnvSpec._of(given)


@restorable
@attrs.frozen
class Role:
    """One kind of process in a job of several, such as servers beside trainers. Pass a list to ``run``.

    Args:
        name: A word that labels its output and its errors.
        command: What one process runs, as shell text or a list of words.
        per_host: The processes on each host. None means the host's slots, or 1 for a service.
        env: An ``EnvSpec`` or a mapping, merged over the launcher's.
        via: Its engine. None means the launcher's.
        service: Whether it starts first, with no engine and no process group, and is stopped when the other
            roles have ended.
        rank_env: A function from a ``Place`` to one process's own variables. It runs in another process.
        ports: Whether to find a free port for each process, for ``Place.endpoints``.
    """

    name: str
    command: Argv | ShellText = attrs.field(converter=_to_command)
    per_host: int | None = attrs.field(default=None, kw_only=True)
    env: EnvSpec = attrs.field(default=None, kw_only=True, converter=_to_env)
    via: Via | None = attrs.field(default=None, kw_only=True, converter=attrs.converters.optional(to_via))
    service: bool = attrs.field(default=False, kw_only=True)
    rank_env: Callable[[Place], Mapping[str, Value]] | None = attrs.field(default=None, kw_only=True)
    ports: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[A-Za-z][\w-]{0,63}", self.name, re.ASCII)):
            raise SpecError(f"a role's name is a word of letters, digits, _ and -, not {self.name!r}")
        if self.per_host is not None and (type(self.per_host) is not int or self.per_host < 1):
            raise SpecError(f"per_host of role {self.name} must be 1 or more, not {self.per_host!r}")
        if self.rank_env is not None and not callable(self.rank_env):
            raise SpecError(f"rank_env of role {self.name} must be a function of a Place")
        for name, value in (("service", self.service), ("ports", self.ports)):
            if not isinstance(value, bool):
                raise SpecError(f"{name} of role {self.name} must be True or False, not {value!r}")
        if self.service and self.via is not None and self.via.name != "direct":
            raise SpecError(f"the service {self.name} needs no engine; leave via out")
        if self.env.sync or self.env.keep:
            raise SpecError(
                f"role {self.name} cannot ship or keep a folder; set sync in the launcher's EnvSpec"
            )
        if self.env.uv or self.env.container:
            raise SpecError(f"uv and container hold for all roles, so role {self.name} cannot have its own")


Work = Command | Role | Sequence[Role]


def to_roles(work: Work) -> tuple[Role, ...]:
    """Services first, since they start first."""
    items = [work] if isinstance(work, Role) else work
    if not (isinstance(items, list | tuple) and any(isinstance(item, Role) for item in items)):
        return (Role(DEFAULT_ROLE, work),)  # type: ignore[arg-type]
    roles = [item for item in items if isinstance(item, Role)]
    if len(roles) < len(items):
        raise SpecError("a list holds either roles or the words of one command, not both")
    if len({role.name for role in roles}) < len(roles):
        raise SpecError(f"each role needs a name of its own; got {[role.name for role in roles]}")
    if all(role.service for role in roles):
        raise SpecError("services stop when the workers end, so a job needs a role that is no service")
    return tuple(sorted(roles, key=lambda role: not role.service))
