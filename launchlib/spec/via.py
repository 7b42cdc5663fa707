"""The engines that start ranks, and their options."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from typing import ClassVar

import attrs

from launchlib.errors import SpecError


def _to_options(given: str | Iterable[str | int]) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(given) if isinstance(given, str) else map(str, given))
    except (TypeError, ValueError) as error:
        raise SpecError(
            f"options must be text such as '--bind-to numa', or a list of words: {error}"
        ) from None


def _refuse(engine: str, options: tuple[str, ...], remedies: dict[str, str]) -> None:
    for option in options:
        name = option.partition("=")[0].lstrip("-").replace("_", "-")
        for names, remedy in remedies.items():
            if option.startswith("-") and name in names.split():
                raise SpecError(f"launchlib decides {engine}'s {option.partition('=')[0]}; {remedy}")


@attrs.frozen
class Torchrun:
    """``options`` are added to torchrun's command line."""

    name: ClassVar[str] = "torchrun"
    options: tuple[str, ...] = attrs.field(default=(), converter=_to_options)

    def __attrs_post_init__(self) -> None:
        remedies = {
            "nnodes nproc-per-node node-rank": "describe the hosts instead",
            "standalone rdzv-backend rdzv-endpoint": "for a job whose hosts change, use Elastic",
            "master-addr master-port": "set MASTER_ADDR or MASTER_PORT in EnvSpec instead",
            "max-restarts": "use Policy(restarts=...) instead",
            "log-dir redirects r tee t": "each rank's output is in Launcher's log_dir",
            "m module no-python run-path start-method": "write the command as you would run one rank",
        }
        _refuse("torchrun", self.options, remedies)


@attrs.frozen
class Mpirun:
    """``options`` are added to mpirun's command line. ``program`` is mpirun's name or path on the hosts."""

    name: ClassVar[str] = "mpirun"
    options: tuple[str, ...] = attrs.field(default=(), converter=_to_options)
    program: str = attrs.field(default="mpirun", kw_only=True, converter=os.fspath)

    def __attrs_post_init__(self) -> None:
        remedies = {
            "np n c N H host hosts hostfile machinefile f ppn npernode": "describe the hosts instead",
            "wdir wd": "use EnvSpec(cwd=...) instead",
        }
        _refuse("mpirun", self.options, remedies)


@attrs.frozen
class Direct:
    """No engine: each host's agent starts the ranks."""

    name: ClassVar[str] = "direct"


Via = Torchrun | Mpirun | Direct


def to_via(given: Via | str) -> Via:
    if isinstance(given, Via):
        return given
    for engine in (Torchrun, Mpirun, Direct):
        if given == engine.name:
            return engine()
    raise SpecError(
        f"via must be 'torchrun', 'mpirun', 'direct', Torchrun(...) or Mpirun(...), not {given!r}"
    )
