"""The launcher under test, and the checks on arguments that all three calls share."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

import attrs

from launchlib import Backend, Launcher, Mpirun, Session, SpecError, Unavailable
from launchlib.backends import HostFacts
from launchlib.collectives.ranks.group import mpi_has_ucc

Api = Literal["torch", "mpi4py"]
Status = Literal["passed", "failed", "unsupported"]


@attrs.frozen
class _ForMpi(Backend):
    """Keeps what a backend does to mpirun, and drops its process group, so that ranks need no torch."""

    name = "mpi4py"
    inner: Backend

    @property
    def modules(self) -> Sequence[str]:
        return ("mpi4py", "numpy")

    @property
    def process_group(self) -> str:
        return ""

    @property
    def prepend(self) -> Mapping[str, str]:
        return self.inner.prepend

    def variables(self, host: HostFacts, world_hosts: int) -> Mapping[str, str]:
        return self.inner.variables(host, world_hosts)

    def mpirun_options(self, host: HostFacts) -> Sequence[str]:
        return self.inner.mpirun_options(host)


@attrs.frozen
class Target:
    launcher: Launcher
    api: Api

    @classmethod
    def of(cls, launcher: Launcher, api: Api | None) -> Target:
        if not isinstance(launcher, Launcher):
            raise SpecError(f"pass a Launcher, such as Launcher('localhost:2'), not {launcher!r}")
        if api not in (None, "torch", "mpi4py"):
            raise SpecError(f"api must be 'torch' or 'mpi4py', not {api!r}")
        if launcher.backend is not None and api != "mpi4py":
            return cls(launcher, "torch")
        if api == "torch" or not isinstance(launcher.via, Mpirun):
            raise SpecError("torch needs a launcher with a backend, and mpi4py needs one with via='mpirun'")
        inner = launcher.backend if isinstance(launcher.backend, Backend) else Backend()
        return cls(launcher.replace(backend=_ForMpi(inner)), "mpi4py")

    def confirm(self, session: Session) -> None:
        """An MPI without UCC runs its own collectives in silence, and they would pass for UCC's."""
        if self.label(session) == "mpi+ucc" and not all(session.call(mpi_has_ucc)):
            why = "this MPI has not loaded UCC. Use an Open MPI built with it, such as conda-forge's"
            raise Unavailable(dict.fromkeys(self.launcher.hosts.names, why))

    def label(self, session: Session | None) -> str:
        """Only a launch tells what "auto" stands for."""
        backend = self.launcher.backend
        if isinstance(backend, _ForMpi):
            return "mpi+ucc" if getattr(backend.inner, "name", None) == "ucc" else "mpi"
        if isinstance(backend, Backend):
            return backend.name
        return (session and session.plan.backend) or "auto"


def verdict(answers: Iterable[tuple[str, str]]) -> tuple[Status, str]:
    """The worst of the ranks' statuses, with the first such rank's reason."""
    reasons = dict(reversed(list(answers)))
    for status in ("failed", "unsupported"):
        if status in reasons:
            return status, reasons[status]
    return "passed", ""


def whole_number(what: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise SpecError(f"{what} must be a whole number of at least {least}, not {value!r}")
    return value


def whole_numbers(what: str, given: int | Iterable[int]) -> list[int]:
    values = _listed(what, given)
    return sorted({whole_number(f"each of {what}", value) for value in values})


def some_of(what: str, given: str | Iterable[str], choices: Collection[str]) -> list[str]:
    names = _listed(what, given)
    for name in names:
        if not isinstance(name, str) or name not in choices:
            raise SpecError(f"{what} cannot be {name!r}; choose from {', '.join(choices)}")
    return list(dict.fromkeys(map(str, names)))


def _listed(what: str, given: object) -> list[object]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values:
        raise SpecError(f"{what} is empty; give at least one")
    return values
