"""Talks with the processes of launchlib 0.1.0, which sent each other pickled dicts and no version.

Its detached jobs may still run, so what an attached handle needs is translated. ``old_pickles`` sees to it
that their pickles load.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

from launchlib.errors import LaunchError
from launchlib.protocol import control
from launchlib.protocol.message import frame
from launchlib.spec.hosts import Host
from launchlib.spec.mapping import FrozenMap

# Their fields have the same names there.
_QUESTIONS: dict[type, str] = {
    control.FollowJob: "follow",
    control.StopJob: "stop",
    control.GetStacks: "stacks",
    control.SignalRanks: "signal",
    control.ChangeHosts: "hosts",
}
_MESSAGES: dict[str, type] = {
    "answer": control.Answer,
    "event": control.JobEvent,
    "record": control.JobRecord,
    "end": control.JobEnd,
}
_HOMES = {Host: "launchlib.spec.host:Host", FrozenMap: "launchlib.spec.mapping:FrozenMap"}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Names each class as the other side knows it."""
        import pkgutil

        is_ours = isinstance(value, type) and value in _HOMES
        return (pkgutil.resolve_name, (_HOMES[value],)) if is_ours else NotImplemented


def encode(message: control.ControlMessage, number: int | None = None) -> bytes:
    if type(message) not in _QUESTIONS:
        raise LaunchError(f"the job is run by launchlib 0.1.0, which lacks {type(message).__name__}")
    fields = dict(vars(message))
    if isinstance(message, control.SignalRanks) and fields.pop("role", None) is not None:
        raise LaunchError("the job is run by launchlib 0.1.0, which cannot signal one role alone")
    head = io.BytesIO()
    _Pickler(head).dump({"op": _QUESTIONS[type(message)], "ask": number, **fields})
    return frame(head.getvalue())


def decode(head: bytes, blob: bytes) -> tuple[int | None, control.ControlMessage | LaunchError]:
    fields = pickle.loads(head)
    number, kind = fields.pop("ask", None), _MESSAGES.get(fields.pop("op"))
    return number, kind(**fields) if kind else LaunchError("only a job's owner needs its ranks' replies")


def refusal() -> bytes:
    """The answer to such a caller's first question. It would take a LaunchError for our death."""
    error = RuntimeError(
        "the job is run by a newer launchlib than this process has loaded; upgrade or restart"
    )
    return frame(pickle.dumps({"op": "answer", "ask": 0, "error": error}))
