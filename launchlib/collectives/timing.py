"""One row of a benchmark."""

from __future__ import annotations

import attrs

from launchlib.collectives.target import Status


@attrs.frozen
class Timing:
    """One row of a ``Benchmark``: a ``collective`` on ``world_size`` ranks, with ``bytes`` of ``dtype``.

    Attributes:
        label, mode: As given to ``benchmark``.
        status, reason: ``"passed"``, or ``"failed"`` or ``"unsupported"`` and why. Only a pass has figures.
        p50_us, p75_us, p95_us: Percentiles of the time of one call, in microseconds.
        algbw_gb_s, busbw_gb_s: The bandwidths as nccl-tests defines them, in 10^9 bytes a second.
    """

    label: str
    collective: str
    mode: str
    dtype: str
    world_size: int
    bytes: int
    status: Status
    reason: str = ""
    p50_us: float | None = None
    p75_us: float | None = None
    p95_us: float | None = None
    algbw_gb_s: float | None = None
    busbw_gb_s: float | None = None
