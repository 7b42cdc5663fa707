"""Signals by the numbers of the hosts. A Mac has others: its 10 is SIGBUS, and Linux's is SIGUSR1."""

from __future__ import annotations

from signal import Signals

# fmt: off
_FROM_ONE_UP = (
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM",
    "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ", "VTALRM", "PROF",
    "WINCH", "IO", "PWR", "SYS",
)
# fmt: on
ON_LINUX = {f"SIG{name}": number for number, name in enumerate(_FROM_ONE_UP, 1)}
ON_LINUX.update(SIGRTMIN=34, SIGRTMAX=64)
_NAMES = {number: name for name, number in ON_LINUX.items()}


def to_linux(signal: int | str) -> int:
    """From a name, or from this machine's number. Raises KeyError or ValueError."""
    if isinstance(signal, str):
        return ON_LINUX.get(signal) or ON_LINUX[Signals[signal].name]
    return ON_LINUX[Signals(signal).name]


def from_linux(number: int) -> Signals | None:
    return named(_NAMES.get(number))


def named(name: str | None) -> Signals | None:
    """None also for one that this machine lacks."""
    return Signals.__members__.get(name or "")
