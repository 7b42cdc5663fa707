"""Finds the ranks that keep coming late, from when each rank began each collective. No I/O and no clock."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import attrs

from launchlib.stacks import Collective

_LEAST_LAG = 0.02  # Seconds. The hosts' clocks are known to less than this.
_LEAST_SECONDS, _WINDOW_SECONDS = 5.0, 600.0  # On a busy host, any rank may be last for a moment.
_LEAST_WAITS = 8
_LEAST_BLAME, _LEAST_SHARE = 0.85, 0.1  # Of all the waiting, and of the others' time.


@attrs.frozen
class Stragglers:
    """The others waited for them ``count`` times in ``seconds``, and so lost ``share`` of their time."""

    ranks: list[int]
    count: int
    seconds: float
    share: float
    usual_wait: float


@attrs.define
class _Delay:
    """Until ``end``, the waiters were held up from the times given."""

    end: float
    waiters: dict[int, float]
    late: set[int]

    @property
    def begin(self) -> float:
        return min(self.waiters.values())


@attrs.frozen
class _Holdup:
    """Delays that overlap: one late rank holds up many groups. ``losses`` are seconds, by rank."""

    begin: float
    length: float
    late: set[int]
    losses: dict[int, float]

    @classmethod
    def of(cls, delays: Sequence[_Delay]) -> _Holdup:
        begin, length = delays[0].begin, max(delay.end - delay.begin for delay in delays)
        late = {rank for delay in delays if delay.end - delay.begin > length / 2 for rank in delay.late}
        losses: dict[int, float] = collections.defaultdict(float)
        counted_until: dict[int, float] = {}
        for delay in sorted(delays, key=lambda delay: delay.end):
            for rank, at in delay.waiters.items():
                losses[rank] += delay.end - max(at, counted_until.get(rank, at))
                counted_until[rank] = delay.end
        return cls(begin, length, late, losses)


def find(records: Mapping[int, Sequence[Collective]]) -> Stragglers | None:
    """``records`` is by rank, with all starts on one clock."""
    times = {rank: sorted(at for one in own for _, at in one.starts) for rank, own in records.items()}
    times = {rank: own for rank, own in times.items() if own}
    if len(times) < 2:
        return None
    end = max(own[-1] for own in times.values())
    delays = [delay for delay in _delays(records, times) if delay.end > end - _WINDOW_SECONDS]
    _pass_the_blame(delays)
    holdups = list(_holdups(delays))
    if len(holdups) < _LEAST_WAITS:
        return None
    # A few long waits, as for checkpoints, weigh no more than the usual one. Short ones are noise.
    usual = sorted(holdup.length for holdup in holdups)[-_LEAST_WAITS // 2]
    holdups = [holdup for holdup in holdups if holdup.length >= usual / 4]
    blame: dict[int, float] = collections.defaultdict(float)
    for holdup in holdups:
        for rank in holdup.late:
            blame[rank] += min(holdup.length, usual)
    total = sum(min(holdup.length, usual) for holdup in holdups)
    ranks = {rank for rank, weight in blame.items() if weight >= _LEAST_BLAME * total}
    caused = [holdup for holdup in holdups if holdup.late & ranks]
    if len(caused) < _LEAST_WAITS or not (others := times.keys() - ranks):
        return None
    if (seconds := end - caused[0].begin) < _LEAST_SECONDS:
        return None
    lost = [loss for holdup in caused for rank, loss in holdup.losses.items() if rank in others]
    quiet_for = min(one.age for own in records.values() for one in own if one.name)
    if sum(min(each, usual) for each in lost) < _LEAST_SHARE * len(others) * seconds or quiet_for > seconds:
        return None
    return Stragglers(sorted(ranks), len(caused), seconds, sum(lost) / len(others) / seconds, usual)


def _holdups(delays: Sequence[_Delay]) -> Iterator[_Holdup]:
    runs: list[list[_Delay]] = []
    end = -math.inf
    for delay in sorted(delays, key=lambda delay: delay.begin):
        if delay.begin >= end - _LEAST_LAG / 2:
            runs.append([])
        runs[-1].append(delay)
        end = max(end, delay.end)
    return map(_Holdup.of, runs)


def _delays(records: Mapping[int, Sequence[Collective]], times: dict[int, list[float]]) -> Iterator[_Delay]:
    arrivals: dict[tuple[object, int], dict[int, float]] = collections.defaultdict(dict)
    attendance: collections.Counter[object] = collections.Counter()
    for rank, own in records.items():
        for one in own:
            channel = one.channel
            attendance[channel] += 1
            for number, at in one.starts:
                arrivals[channel, number].setdefault(rank, at)
    following = {rank: dict(itertools.pairwise(own)) for rank, own in times.items()}
    for (channel_of, _), came in arrivals.items():
        first, last = min(came.values()), max(came.values())
        if len(came) < attendance[channel_of] or last - first < _LEAST_LAG:
            continue
        late = {rank for rank, at in came.items() if at > (first + last) / 2}
        # A rank that began another collective meanwhile was not held up by this one.
        waiters = {
            rank: at
            for rank, at in came.items()
            if rank not in late and following[rank].get(at, math.inf) > last - _LEAST_LAG / 2
        }
        if waiters:
            yield _Delay(last, waiters, late)


def _pass_the_blame(delays: Sequence[_Delay]) -> None:
    """A rank that is late because it was waiting in another group hands the blame on."""
    latest: dict[int, _Delay] = {}
    for delay in sorted(delays, key=lambda delay: delay.end):
        late, begin, half = set(), delay.begin, (delay.end - delay.begin) / 2
        for rank in delay.late:
            own = latest.get(rank)
            late |= own.late if own and own.end - max(begin, own.waiters[rank]) > half else {rank}
        delay.late = late
        latest.update(dict.fromkeys(delay.waiters, delay))
