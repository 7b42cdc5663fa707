"""What training code calls. Each does nothing outside a rank, so the same code also runs by itself."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any


def log_metrics(values: Mapping[str, object] | None = None, /, **named: object) -> None:
    """Record numbers or one-element tensors with this rank's job, as in ``log_metrics(step=3, loss=loss)``.

    Give them as ``named`` arguments, or in the mapping ``values``. Anything else is left out with a warning.
    It never waits, and does nothing outside a job. ``Job.metrics()`` reads them, and notebooks plot them.
    """
    if values is not None:
        named = {str(name): value for name, value in {**values, **named}.items()}
    if rank := _this_rank():
        rank.log_metrics(named)


def should_stop() -> bool:
    """Whether the job was asked to stop, as by ``Job.request_stop()``. Outside a job it is false.

    It turns true at the same call on every rank and stays true, so call it equally often on each.
    """
    rank = _this_rank()
    return bool(rank and rank.should_stop())


def _this_rank() -> Any:
    """The hook came with the job, and may be of another version than a launchlib that the host has."""
    hook = getattr(sys.modules.get("_launchlib.rank.hook"), "installed", None)
    return getattr(hook, "reporting", None) if hook and hook.is_in_rank else None
