"""What went wrong in one place, which of several such things is the cause, and how to say so."""

from __future__ import annotations

import re
import signal as signals
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from launchlib import markup
from launchlib.stacks import Stacks, name_ranks

# How gloo, NCCL, UCC, MPI, torch's store and plain sockets say that some other rank has gone.
_PEER_IS_GONE = re.compile(
    r"(gloo|tcp/pair|c10d|TCPStore|DistNetworkError|DistStoreError|DistBackendError|\bucc|mpi4py\.MPI).*"
    r"(Connection (closed|reset|refused|was likely closed)|Broken pipe|[Ss]ocket closed|failed to recv|peer)"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted|connectFullMesh failed"
    r"|^Connection(Reset|Refused|Aborted)Error|^BrokenPipeError",
    re.I | re.S,
)
# An exception group has a bar in front of its own lines, and indents its members further.
_EXCEPTION_LINE = re.compile(r"^(?:  \| )?([^\W\d][\w.<>]*(?::.*)?)$", re.M)
_FRAME_OR_CHAIN = re.compile(r'\A|^(?:  \| )?  File "|^During handling of|^The above exception was', re.M)
_SCREEN_LINES, _SCREEN_WIDTH = 20, 200


@attrs.frozen(kw_only=True)
class Failure:
    """One thing that failed: a rank, or with ``rank=None`` a host, an engine or the whole job.

    ``reason`` says what happened. ``tail`` is its last output. ``exception`` is set for functions, if the
    exception could be brought back. ``is_consequence`` marks a rank that only lost a failed peer.
    """

    reason: str
    rank: int | None = None
    host: str | None = None
    role: str | None = None
    exit_code: int | None = None
    signal: signals.Signals | None = None
    traceback: str | None = None
    exception: BaseException | None = attrs.field(default=None, eq=False)
    tail: str = ""
    is_consequence: bool = False

    def __str__(self) -> str:
        if self.rank is None or self.role is None:
            return self.reason
        return f"{name_ranks(self.role, [self.rank])} on {self.host} {self.reason}"

    def to_dict(self) -> dict[str, Any]:
        fields = attrs.asdict(self, filter=lambda field, _: field.name != "exception")
        return {**fields, "signal": self.signal and self.signal.name}

    @classmethod
    def _from_dict(cls, data: Mapping[str, Any]) -> Failure:
        return cls(**{**data, "signal": data["signal"] and signals.Signals[data["signal"]]})

    def _repr_html_(self) -> str:
        return markup.panel(str(self), markup.pre(self.traceback or self.tail), tone="bad")


def raised(host: str, role: str, rank: int, traceback: str) -> Failure:
    """The exit code is the one that Python is about to give, whether or not the rank gets that far."""
    # Some libraries begin their messages with a line break.
    headline = re.sub(r"^(\S+:)\s+", r"\1 ", exception_text(traceback)).splitlines()[0]
    return Failure(
        reason=f"raised {headline}",
        rank=rank,
        host=host,
        role=role,
        exit_code=1,
        traceback=traceback,
        is_consequence=blames_a_peer(traceback, ""),
    )


def exit_status(code: int) -> tuple[int | None, signals.Signals | None]:
    """An exit code and a signal, of which one is None. A negative ``code`` is a signal's number."""
    if code >= 0:
        return code, None
    known = {number.value: number for number in signals.Signals}
    return (None, known[-code]) if -code in known else (128 - code, None)


def describe_exit(code: int, out_of_memory: str | None = None) -> str:
    """``out_of_memory`` says where the kernel has just killed for memory: "here", or only "nearby"."""
    exit_code, signal = exit_status(code)
    text = f"was killed by {signal.name}" if signal else f"exited with code {exit_code}"
    if code > 128 and (hidden := exit_status(128 - code)[1]):
        text += f" (a shell's code for {hidden.name})"
    if out_of_memory == "nearby":
        return f"{text}, just when the kernel killed some process on that host for lack of memory"
    return f"{text}: the kernel ran out of memory" if out_of_memory else text


def exception_text(traceback: str) -> str:
    """The last exception's type and message."""
    for mark in reversed([*_FRAME_OR_CHAIN.finditer(traceback)]):
        if found := _EXCEPTION_LINE.search(traceback, mark.start()):
            return traceback[found.start(1) :].strip()
    return traceback.strip().rpartition("\n")[2]


def blames_a_peer(traceback: str | None, tail: str) -> bool:
    """Judged by the exception if there is one: C++ threads abort, and leave only their output."""
    if traceback and not traceback.startswith("Fatal Python error"):
        return bool(_PEER_IS_GONE.search(exception_text(traceback)[:2000]))
    if "write_line error; fd=" in tail:  # MPICH, once its mpirun has gone.
        return True
    return "terminate called" in tail and bool(_PEER_IS_GONE.search(tail))


def in_order(timed: Sequence[tuple[float, Failure]]) -> list[Failure]:
    """The cause first. Times are on one clock, but a peer can notice a death before its own host does."""
    ordered = [failure for _, failure in sorted(timed, key=lambda item: (item[1].is_consequence, item[0]))]
    return [attrs.evolve(ordered[0], is_consequence=False), *ordered[1:]] if ordered else []


def explain(failures: Sequence[Failure], stacks: Stacks) -> str:
    """One screen: the cause with its evidence, then a line for everything else."""
    cause, *others = failures
    lines = [_clip(str(cause), 4 * _SCREEN_WIDTH)]
    if cause.traceback and cause.traceback.strip() not in lines[0]:
        lines += _excerpt(cause.traceback, keep_start=cause.traceback.startswith("Fatal"))
    elif cause.tail.strip() and not cause.traceback:
        lines += ["Its last output:", *_excerpt(cause.tail, most=_SCREEN_LINES // 2)]
    alike: dict[tuple[str | None, str], list[Failure]] = {}
    for failure in others:
        reason = failure.reason
        if failure.is_consequence:
            reason = "lost the connection to a peer, as a consequence"
        elif reason == cause.reason and reason.startswith("raised "):
            reason = "raised the same"
        alike.setdefault((failure.role, reason), []).append(failure)
    for (role, reason), group in list(alike.items())[:4]:
        ranks = [failure.rank for failure in group if failure.rank is not None]
        lines.append(
            _clip(f"Then {name_ranks(role, ranks)} {reason}" if role and ranks else f"Also, {reason}")
        )
    if len(alike) > 4:
        lines.append(f"And {len(alike) - 4} more kinds of failure; see JobFailed.others.")
    if any(stack.text for stack in stacks):
        lines.append(_clip(f"When the job was stopped: {stacks}", 3 * _SCREEN_WIDTH))
    return "\n".join(lines)


def _excerpt(text: str, most: int = _SCREEN_LINES, keep_start: bool = False) -> list[str]:
    # Of a progress bar, only what a terminal would still show.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")]
    if len(lines) > most:
        head = most - 1 if keep_start else most // 3 if text.startswith("Traceback") else 0
        lines = [
            *lines[:head],
            f"... {len(lines) - most + 1} more lines",
            *lines[len(lines) + head + 1 - most :],
        ]
    return [f"  {_clip(line)}" for line in lines]


def _clip(line: str, width: int = _SCREEN_WIDTH) -> str:
    return line if len(line) <= width else f"{line[: width - 3]}..."
