"""One row of a benchmark."""

from __future__ import annotations

import attrs

from launchlib.collectives.target import Status


@attrs.frozen
class Timing:
    """One collective at one size. There are figures only if every result was right; GB is 10^9 bytes."""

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
