"""The engines that start ranks, and their options."""

from __future__ import annotations

import os
import re
import shlex
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

import attrs

from launchlib.errors import SpecError
from launchlib.spec.options import Option, local_ranks_filter, read_options
from launchlib.spec.state import restorable
from launchlib.spec.text import require_passable

_FORWARDING = ("x", "genvlist", "envlist")


def _to_options(given: str | Iterable[str | int]) -> tuple[str, ...]:
    try:
        if isinstance(given, Mapping):
            raise TypeError("a mapping would lose its values")
        words = tuple(shlex.split(given) if isinstance(given, str) else map(str, given))
    except (TypeError, ValueError) as error:
        raise SpecError(
            f"options must be text such as '--bind-to numa', or a list of words: {error}"
        ) from None
    require_passable("an option", "".join(words))
    return words


def _to_program(given: str | os.PathLike[str]) -> str:
    program = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not (isinstance(program, str) and program.strip()):
        raise SpecError(f"program must be mpirun's name or path on the hosts, not {given!r}")
    require_passable("program", program)
    return program


def _matching(
    words: tuple[str, ...], remedies: dict[str, str], may_be_cut_short: bool = False
) -> Iterator[tuple[Option, str]]:
    for option in read_options(words):
        is_cut = may_be_cut_short and option.flag.startswith("--") and len(option.name) > 1
        for names, remedy in remedies.items():
            if any(name.startswith(option.name) if is_cut else name == option.name for name in names.split()):
                yield option, remedy


def _is_round_robin(option: Option) -> bool:
    by_node = "".join(option.values[:1]).lower().partition(":")[0] == "node"
    return option.name == "bynode" or (by_node and option.name.replace("-", "") in ("mapby", "rankby"))


@restorable
@attrs.frozen
class Torchrun:
    """Starts the ranks with one torchrun on each host, as in ``via=Torchrun("--numa-binding=node")``.

    ``options`` are added to torchrun's command line, as text or a list of words. Those that launchlib
    decides, such as ``--nnodes``, raise SpecError. The engine's ``name`` is ``"torchrun"``.
    """

    name: ClassVar[str] = "torchrun"
    options: tuple[str, ...] = attrs.field(default=(), converter=_to_options)

    def __attrs_post_init__(self) -> None:
        remedies = {
            "nnodes nproc nproc-per-node node-rank": "describe the hosts instead",
            "standalone rdzv-backend rdzv-endpoint": "for a job whose hosts change, use Elastic",
            "master-addr master-port": "set MASTER_ADDR or MASTER_PORT in EnvSpec instead",
            "max-restarts": "use Policy(restarts=...) instead",
            "log-dir redirects r tee t": "each rank's output is in Launcher's log_dir",
            "m module no-python run-path start-method": "write the command as you would run one rank",
        }
        for option, remedy in _matching(self.options, remedies, may_be_cut_short=True):
            raise SpecError(f"launchlib decides torchrun's {option.flag}; {remedy}")
        local_ranks_filter(self.options)  # Refuses a bad one.
        stopping = {
            "shutdown-timeout": "use Policy(grace=...)",
            "signals-to-handle": "use job.signal(), which reaches the ranks",
        }
        for option, remedy in _matching(self.options, stopping, may_be_cut_short=True):
            text = f"launchlib stops the ranks itself, so torchrun's {option.flag} has no effect; {remedy}"
            warnings.warn(text, RuntimeWarning, stacklevel=3)


@restorable
@attrs.frozen
class Mpirun:
    """Starts the ranks with one mpirun on the first host, as in ``Launcher(via=Mpirun("--bind-to numa"))``.

    ``options`` are added to mpirun's command line, as text or a list of words. Those that launchlib decides,
    such as ``-np``, raise SpecError. ``program`` is mpirun's name or path on the hosts. The engine's ``name``
    is ``"mpirun"``.
    """

    name: ClassVar[str] = "mpirun"
    options: tuple[str, ...] = attrs.field(default=(), converter=_to_options)
    program: str = attrs.field(default="mpirun", kw_only=True, converter=_to_program)

    def __attrs_post_init__(self) -> None:
        remedies = {
            "np n c N H host hosts hostfile machinefile f ppn npernode": "describe the hosts instead",
            "wdir wd": "use EnvSpec(cwd=...) instead",
        }
        for option, remedy in _matching(self.options, remedies):
            raise SpecError(f"launchlib decides mpirun's {option.flag}; {remedy}")
        for option in filter(_is_round_robin, read_options(self.options)):
            raise SpecError(
                f"{' '.join([option.flag, *option.values])} deals ranks out to the hosts in turn, but "
                "launchlib numbers them host by host; leave it out, or map by slot, core, socket or numa"
            )

    @property
    def _forwarded(self) -> list[str]:
        """The names whose value mpirun would take from its caller, but PATH: a host has its own programs."""
        lists = (o.values[0] for o in read_options(self.options) if o.name in _FORWARDING and o.values)
        names = (name for text in lists if "=" not in text for name in text.split(","))
        return [name for name in names if name != "PATH" and re.fullmatch(r"\w+\*?", name, re.ASCII)]


@restorable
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
