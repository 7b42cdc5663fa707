"""What the errors of torch, gloo, NCCL, CUDA and the C++ runtime mean, by their own words."""

from __future__ import annotations

import enum
import re


class Meaning(enum.Enum):
    OWN = enum.auto()
    BROKE_THE_DEVICE = enum.auto()  # Its own fault too, after which every CUDA call in that process fails.
    TIMED_OUT = enum.auto()
    LOST_A_PEER = enum.auto()

    @property
    def is_reaction(self) -> bool:
        return self in (Meaning.TIMED_OUT, Meaning.LOST_A_PEER)


_TRANSPORT = (
    r"(gloo|tcp/pair|c10d|TCPStore|DistNetworkError|DistStoreError|DistBackendError|\bucc|mpi4py\.MPI)"
)
# The first that matches holds.
_TABLE: dict[Meaning, tuple[str, ...]] = {
    Meaning.BROKE_THE_DEVICE: (
        r"device-side assert triggered|unspecified launch failure",
        r"CUDA error: (hardware stack error|invalid program counter|misaligned address)",
        r"an illegal (memory access|instruction) was encountered|the launch timed out and was terminated",
        r"uncorrectable (ECC|NVLink) error|Invalid access of peer GPU memory",
        r"operation not supported on global/shared address space",
    ),
    Meaning.TIMED_OUT: (
        r"Watchdog caught collective operation timeout|timed out in blocking wait|NCCL operation timed out",
        r"due to collective timeout or exception|Aborting process on rank \d+ due to timeout",
        r"Work timed out during finalize",
        r"Timed out waiting \d+ms for (send|recv)|Application timeout caused pair closure",
        r"failed to pass monitoredBarrier in|timed out in monitoredBarrier",
        r"wait timeout after \d+ms, keys|Timed out after \d+ seconds waiting for clients",
        r"The client socket has timed out after|DistStoreError: Socket Timeout",
        r"\bucc: .*timed out after",
    ),
    Meaning.LOST_A_PEER: (
        r"ncclRemoteError|remote process exited|NCCL communicator was aborted|connectFullMesh failed",
        rf"{_TRANSPORT}.*(Connection (closed|reset|refused|was likely closed)|Broken pipe|Socket closed)",
        rf"{_TRANSPORT}.*(failed to recv|Endpoint timeout|Endpoint is not connected)",
        r"NCCL (Last )?error.*(Connection (closed|reset) by (remote )?peer|Connection refused|Broken pipe)",
        r"^Connection(Reset|Refused|Aborted)Error|^BrokenPipeError",
    ),
}
_PATTERNS = {meaning: re.compile("|".join(rows), re.I | re.S) for meaning, rows in _TABLE.items()}
_LONGEST = 3000

# The C++ runtime's last words. torch's heartbeat monitor and nccl2's watchdog abort with no exception.
_ABORT = re.compile(
    r"terminate called (after throwing|without an active)|Terminating the process after attempting to dump"
    r"|Aborting process on rank \d+ due to"
)
_NATIVE_FRAMES = re.compile(r"^(Exception raised from |frame #\d+: |Fatal Python error)", re.M)
_THROWN = re.compile(r"an instance of '(.*?)'")
_WHAT = re.compile(r"what\(\): +(.*)")
_WATCHDOG_PREFIX = re.compile(r"^(\[[^]]*\] )?Process group watchdog thread terminated with exception: ")
_KERNEL_ASSERTION = re.compile(
    r"([^\s/]+:\d+): .*block: \[[\d,]+\], thread: \[[\d,]+\] (Assertion `.*` failed)"
)


def meaning(text: str) -> Meaning:
    """Of an exception's type and message. The C++ frames that may follow name libraries in vain."""
    said = _NATIVE_FRAMES.split(text, maxsplit=1)[0][:_LONGEST]
    return next((name for name, pattern in _PATTERNS.items() if pattern.search(said)), Meaning.OWN)


def abort_report(output: str) -> str | None:
    """What a process that aborted said of the reason, without the C++ frames."""
    starts = [found.start() for found in _ABORT.finditer(output)]
    return _NATIVE_FRAMES.split(output[starts[-1] :], maxsplit=1)[0].rstrip() if starts else None


def is_abort_report(text: str) -> bool:
    return bool(_ABORT.match(text))


def abort_headline(report: str) -> str:
    """The first line of what() if there is one, less the words in which the watchdog wraps it."""
    what, thrown = _WHAT.search(report), _THROWN.search(report)
    if not what or not what[1].strip():
        return f"an uncaught C++ exception, {thrown[1]}" if thrown else report.partition("\n")[0]
    return _WATCHDOG_PREFIX.sub("", what[1].strip())


def kernel_assertion(output: str) -> str | None:
    """The exception for a device-side assert says neither which one nor where; the kernel prints that."""
    found = _KERNEL_ASSERTION.search(output)
    return f"{found[2]} at {found[1]}" if found else None
