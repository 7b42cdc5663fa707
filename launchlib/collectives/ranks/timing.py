"""What ``benchmark`` and ``pairwise`` run. Every result is checked, off the clock."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from launchlib.collectives.ranks.cases import Case, Cases
from launchlib.collectives.ranks.group import Group, refusal, world

Timed = tuple[str, str, list[float]]  # A status, its reason, and the seconds of each iteration.

_WARM_UPS = 3


def time_collective(api: str, name: str, count: int, dtype: str, window: int, iterations: int) -> Timed:
    """``window`` calls are in flight at once; with 1 they block."""
    group = world(api)

    def prepare() -> tuple[list[Case], Callable[[], None]]:
        cases = [Cases(group, count, dtype, seed).collective(name) for seed in range(window)]
        return cases, lambda: _run(group, cases)

    return _repeat(group, prepare, group.barrier, iterations, calls=window)


def time_transfers(
    api: str, pairs: Sequence[tuple[int, int]], count: int, dtype: str, window: int, iterations: int
) -> Timed:
    """All pairs at once, from the first rank of each to the second. Only the first reports times.

    The receiver answers with one element, so a time holds the transfer and one small message back.
    """
    group = world(api)
    pair = next((pair for pair in pairs if group.rank in pair), None)
    if pair is None:
        return "passed", "", []
    is_source = group.rank == pair[0]
    peer = pair[is_source]

    def message(count: int, dtype: str, seed: int, is_mine: bool) -> Case:
        cases = Cases(group, count, dtype, seed)
        return cases.sending(peer) if is_mine else cases.receiving(peer)

    ready, answer = (message(1, "int32", seed, not is_source) for seed in (-1, -2))

    def prepare() -> tuple[list[Case], Callable[[], None]]:
        cases = [message(count, dtype, seed, is_source) for seed in range(window)]

        def transfer() -> None:
            _run(group, cases)
            answer.start()

        return [*cases, answer], transfer

    status, reason, seconds = _repeat(group, prepare, ready.start, iterations, calls=window)
    return status, reason, seconds if is_source else []


def _run(group: Group, cases: list[Case]) -> None:
    if len(cases) == 1:
        cases[0].start()
        return
    with group.without_blocking():
        handles = [case.start() for case in cases]
    for handle in handles:
        group.wait(handle)


def _repeat(
    group: Group,
    prepare: Callable[[], tuple[list[Case], Callable[[], None]]],
    line_up: Callable[[], object],
    iterations: int,
    calls: int,
) -> Timed:
    seconds, fault = [], None
    try:
        cases, run = prepare()
        for _ in range(_WARM_UPS + iterations):
            for case in cases:
                case.reset()
            line_up()
            group.synchronize()
            began = time.perf_counter()
            run()
            group.synchronize()
            seconds.append((time.perf_counter() - began) / calls)
            line_up()  # Or one rank's checking would take the core from another that is still on the clock.
            fault = fault or next(filter(None, (case.fault() for case in cases)), None)
    except Exception as error:
        if reason := refusal(error):
            return "unsupported", reason, []
        raise
    return ("failed", f"on rank {group.rank}, {fault}", []) if fault else ("passed", "", seconds[_WARM_UPS:])
