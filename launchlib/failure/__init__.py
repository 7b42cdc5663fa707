"""What went wrong in one place, and how to say so."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from signal import SIGABRT, Signals
from typing import Any

import attrs

from launchlib.display import markup
from launchlib.failure import wordings
from launchlib.failure.wordings import Meaning
from launchlib.spec import signals
from launchlib.spec.state import restorable
from launchlib.stacks import Stacks, name_ranks

# An exception group has a bar in front of its own lines, and indents its members further.
_EXCEPTION_LINE = re.compile(r"^(?:  \| )?([^\W\d][\w.<>]*(?::.*)?)$", re.M)
_FRAME_OR_CHAIN = re.compile(r'\A|^(?:  \| )?  File "|^During handling of|^The above exception was', re.M)
_RULE_OR_BLANK = re.compile(r"^[-=]*\s*\n", re.M)
_SCREEN_LINES, _SCREEN_WIDTH = 20, 200


@restorable
@attrs.frozen(kw_only=True)
class Failure:
    """One thing that failed: a rank, or with ``rank=None`` a host, an engine or the whole job.

    Attributes:
        reason: What happened, such as ``raised KeyError: 'label'``.
        rank, host, role: Where it happened.
        exit_code, signal: How the process ended. What does not apply is None.
        traceback: As text, if there is one.
        exception: For a function, the exception itself, if it could be brought back.
        tail: The last output.
        is_consequence: Whether the rank only lost a peer, or timed out while it waited for one.
    """

    reason: str
    rank: int | None = None
    host: str | None = None
    role: str | None = None
    exit_code: int | None = None
    signal: Signals | None = None
    traceback: str | None = None
    exception: BaseException | None = attrs.field(default=None, eq=False)
    tail: str = ""
    is_consequence: bool = False

    def __str__(self) -> str:
        if self.rank is None or self.role is None:
            return markup.inert(self.reason)
        return markup.inert(f"{name_ranks(self.role, [self.rank])} on {self.host} {self.reason}")

    def to_dict(self) -> dict[str, Any]:
        """Return the failure as plain data, fit for JSON, and so without ``exception``."""
        fields = attrs.asdict(self, filter=lambda field, _: field.name != "exception")
        return {**fields, "signal": self.signal and self.signal.name}

    @classmethod
    def _from_dict(cls, data: Mapping[str, Any]) -> Failure:
        return cls(**{**data, "signal": signals.named(data["signal"])})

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
        is_consequence=wordings.meaning(exception_text(traceback)).is_reaction,
    )


def ended(
    host: str,
    role: str,
    rank: int,
    code: int,
    dump: str | None,
    output: str,
    out_of_memory: str | None = None,
) -> Failure:
    """A rank that ended with no Python exception. ``dump`` is the fault handler's, if it crashed."""
    reason = describe_exit(code, out_of_memory)
    if code in (-SIGABRT, 128 + SIGABRT) and (report := wordings.abort_report(output)):
        reason, dump = f"{reason}: {wordings.abort_headline(report)}", "\n".join(filter(None, [report, dump]))
    exit_code, signal = exit_status(code)
    found = Failure(reason=reason, rank=rank, host=host, role=role, exit_code=exit_code, signal=signal)
    found = attrs.evolve(found, traceback=dump, tail=output)
    return attrs.evolve(found, is_consequence=meaning_of(found).is_reaction)


def exit_status(code: int) -> tuple[int | None, Signals | None]:
    """An exit code and a signal, of which one is None. A negative ``code`` is a signal's number on Linux."""
    if code >= 0:
        return code, None
    signal = signals.from_linux(-code)
    return (None, signal) if signal else (128 - code, None)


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


def is_crash(traceback: str) -> bool:
    """Whether it is what a process said as a signal ended it, and not an exception's."""
    return traceback.startswith("Fatal Python error") or wordings.is_abort_report(traceback)


def meaning_of(found: Failure) -> Meaning:
    if found.traceback and not is_crash(found.traceback):
        return wordings.meaning(exception_text(found.traceback))
    if found.rank is not None and "write_line error; fd=" in found.tail:  # MPICH, once its mpirun has gone.
        return Meaning.LOST_A_PEER
    return wordings.meaning(found.traceback or "")


def explain(failures: Sequence[Failure], stacks: Stacks) -> str:
    """One screen: the cause with its evidence, then a line for everything else."""
    cause, *others = failures
    lines = [_clip(str(cause), 4 * _SCREEN_WIDTH)]
    if cause.traceback and cause.traceback.strip() not in lines[0]:
        head = _SCREEN_LINES // 3 if cause.traceback.startswith("Traceback") else 0
        lines += _excerpt(cause.traceback, head=_SCREEN_LINES - 1 if is_crash(cause.traceback) else head)
    elif cause.tail.strip() and cause.rank is None:
        # Open MPI gives its reason first, and general advice after it. torchrun gives its own last.
        said = _RULE_OR_BLANK.sub("", cause.tail)
        lines += ["Its output:", *_excerpt(said, head=2 * _SCREEN_LINES // 3)]
    elif cause.tail.strip() and not cause.traceback:
        lines += ["Its last output:", *_excerpt(cause.tail, most=_SCREEN_LINES // 2)]
    alike: dict[tuple[str | None, str], list[Failure]] = {}
    for failure in others:
        reason = failure.reason
        if failure.is_consequence:
            has_timed_out = meaning_of(failure) is Meaning.TIMED_OUT
            reason = f"{'timed out' if has_timed_out else 'lost the connection to a peer'}, as a consequence"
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


def _excerpt(text: str, most: int = _SCREEN_LINES, head: int = 0) -> list[str]:
    """At most so many lines: the first ``head``, and then the last."""
    # Of a progress bar, only what a terminal would still show.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")]
    if len(lines) > most:
        lines = [
            *lines[:head],
            f"... {len(lines) - most + 1} more lines",
            *lines[len(lines) + head + 1 - most :],
        ]
    return [f"  {_clip(line)}" for line in lines]


def _clip(line: str, width: int = _SCREEN_WIDTH) -> str:
    line = markup.inert(line)
    return line if len(line) <= width else f"{line[: width - 3]}..."
