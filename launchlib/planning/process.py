"""One row of a plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import attrs

from launchlib.spec.mapping import FrozenMap
from launchlib.spec.state import restorable

if TYPE_CHECKING:
    from launchlib.protocol.shapes import PlannedProcess


@restorable
@attrs.frozen(kw_only=True)
class Process:
    """One row of a ``Plan``: what starts the ``ranks`` of one ``role`` on one ``host``.

    Attributes:
        argv: What you would type there. With ``via="direct"`` it runs once per rank, and under mpirun it is
            empty on all hosts but the first.
        engine, program, shell: The parts of ``argv``: torchrun's or mpirun's words, one rank's words, and the
            shell text before the training command and from it on.
        via: The engine's name.
        service: Whether the role is a service.
        address: Where the other hosts reach this one.
        env: The variables of all these ranks, less the secrets.
        secrets: The names of the secret variables, without their values.
        rank_env: Each rank's own variables, by local rank, or empty.
        cwd, prepend, unset, activate: As in ``EnvSpec``.
    """

    host: str
    role: str
    via: str
    ranks: range
    address: str
    argv: tuple[str, ...]
    cwd: str
    env: FrozenMap
    secrets: tuple[str, ...] = ()
    prepend: FrozenMap = attrs.Factory(FrozenMap)
    unset: tuple[str, ...] = ()
    activate: str | None = None
    rank_env: tuple[FrozenMap, ...] = ()
    engine: tuple[str, ...] = ()
    program: tuple[str, ...] = ()
    shell: tuple[str, str] | None = None
    service: bool = False

    def _to_dict(self) -> PlannedProcess:
        """As users see it in ``Plan.to_dict()``, and as its agent gets it."""
        fields = attrs.asdict(self, recurse=False)
        return cast("PlannedProcess", {name: _plain(value) for name, value in fields.items()})

    @classmethod
    def _from_dict(cls, plain: Mapping[str, Any]) -> Process:
        fields: dict[str, Any] = {name: _frozen(value) for name, value in plain.items()}
        fields["ranks"] = range(plain["ranks"][0], plain["ranks"][-1] + 1)
        return cls(**fields)

    def variables_of(self, rank: int) -> dict[str, str]:
        """Return the variables that one ``rank``, by its global number, gets on top of ``env``."""
        local_rank = rank - self.ranks.start
        own = {} if self.service else {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}
        return {**own, **(self.rank_env[local_rank] if self.rank_env else {})}


def _plain(value: object) -> object:
    if isinstance(value, tuple | range):
        return [_plain(item) for item in value]
    return dict(value) if isinstance(value, FrozenMap) else value


def _frozen(value: object) -> object:
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    return FrozenMap(value) if isinstance(value, dict) else value
