"""Errors, split by who must act. Those that hold a job's result lie beside ``Result``."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from launchlib.display import jupyter, markup
from launchlib.spec.ranges import fold_names


class LaunchError(Exception):
    """The base of every error that launchlib raises."""

    outcomes: list[Any]  # Only on the one that ``Pool.map`` raises: each item's values, or its error.

    def __str__(self) -> str:
        return markup.inert(super().__str__())

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of launchlib's own frames."""
        return jupyter.short_traceback(self)


class SpecError(LaunchError, ValueError):
    """An argument is wrong. The message says which, and what to write in its place."""


class HostError(LaunchError):
    """Some hosts cannot run the job. No user code ran.

    ``hosts`` maps each such host's name to the reason.
    """

    def __init__(self, hosts: Mapping[str, str]) -> None:
        self.hosts = dict(hosts)
        by_reason: dict[str, list[str]] = {}
        for name, why in self.hosts.items():
            by_reason.setdefault(why, []).append(name)
        super().__init__("\n".join(f"{fold_names(names)}: {why}" for why, names in by_reason.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.hosts,)


class Unavailable(HostError):
    """Some ``hosts`` were reached, but lack the backend or the engine. No user code ran."""


class SessionBroken(LaunchError):
    """A session's ranks are out of step or gone, so they cannot take another call.

    ``Session.recover()`` frees them and keeps their variables, and ``Session.restart()`` gives fresh ones.
    """


if not TYPE_CHECKING:

    def __getattr__(name):
        """Pickles and tracebacks have these two here."""
        if name not in ("JobFailed", "JobTimeout"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(sys.modules["launchlib"], name)
