"""Errors, split by who must act."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from launchlib import jupyter, markup

if TYPE_CHECKING:
    from launchlib.failure import Failure
    from launchlib.runtime.result import Result
    from launchlib.stacks import Stacks


class LaunchError(Exception):
    """The base of every error that launchlib raises."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of launchlib's own frames."""
        return jupyter.short_traceback(self)


class SpecError(LaunchError, ValueError):
    """The arguments are wrong."""


class HostError(LaunchError):
    """Some hosts cannot run the job. No user code ran.

    ``hosts`` maps each such host's name to the reason.
    """

    def __init__(self, hosts: Mapping[str, str]) -> None:
        from launchlib.spec.ranges import fold_names  # That module raises the errors defined here.

        self.hosts = dict(hosts)
        by_reason: dict[str, list[str]] = {}
        for name, why in self.hosts.items():
            by_reason.setdefault(why, []).append(name)
        super().__init__("\n".join(f"{fold_names(names)}: {why}" for why, names in by_reason.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.hosts,)


class Unavailable(HostError):
    """The hosts were reached, but lack the backend or the engine."""


class JobFailed(LaunchError):
    """The job ran and failed.

    ``cause`` is what failed first, and ``others`` what failed besides. ``stacks`` shows where the remaining
    ranks were before they were stopped. ``result`` has the logs.
    """

    def __init__(
        self, message: str, cause: Failure, others: Sequence[Failure], stacks: Stacks, result: Result
    ) -> None:
        super().__init__(message)
        self.cause, self.others, self.stacks, self.result = cause, tuple(others), stacks, result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.cause, self.others, self.stacks, self.result)

    def _repr_html_(self) -> str:
        headline, _, rest = str(self).partition("\n")
        return markup.panel(headline, markup.pre(rest), tone="bad")


class JobTimeout(JobFailed):
    """``Policy.timeout`` or ``Policy.stall_timeout`` ran out. ``stacks`` shows where each rank was."""


class SessionBroken(LaunchError):
    """A session's ranks cannot be trusted with another call. ``Session.restart()`` gives fresh ones."""
