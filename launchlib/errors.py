"""Errors, split by who must act."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class LaunchError(Exception):
    """The base of every error that launchlib raises."""


class SpecError(LaunchError, ValueError):
    """The arguments are wrong."""


class HostError(LaunchError):
    """Some hosts cannot run the job. No user code ran.

    ``hosts`` maps each such host's name to the reason.
    """

    def __init__(self, hosts: Mapping[str, str]) -> None:
        self.hosts = dict(hosts)
        super().__init__("\n".join(f"{name}: {why}" for name, why in self.hosts.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.hosts,)
