"""Who is in the next attempt, when it may start, and what the last one cost. No clock and no I/O.

A controller keeps one `State` and loops::

    state, decision = rules.decide(state, usable_nodes, now)

Start
    Launch ``decision.members`` in that order. The state already counts the attempt as running.
Wait
    Change nothing. Ask again when the nodes change, when the attempt ends, or at ``decision.until``.
Stop
    Stop the running attempt, then call `Rules.ended`.
Done, GiveUp
    The job is over.

Call `Rules.ended` once for each attempt, and only when every member has either confirmed that its ranks
are gone or been given a `State.fence`. Ranks crash when a peer's host dies, often before that host is
missed; only by then is it known whether a crash was the job's own fault.

A node is any string. Messages leave out what follows a ``#``, so that can tell namesakes apart.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs

if TYPE_CHECKING:
    from launchlib.spec.elastic import Elastic

STRIKES = 2  # A node that is blamed for this many failures is set aside.
FORGIVEN_AFTER = 3600.0  # An attempt that lasts this long clears its members' strikes.
STEADY_AFTER = 60.0  # An attempt that lasts this long resets the back-off.
FIRST_BACKOFF = 0.5
MAX_BACKOFF = 30.0
MAX_SETTLES = 3  # Arrivals that never cease hold growth back for this many settling times at most.
MAX_HISTORY = 200


@attrs.frozen
class Ended:
    """How an attempt ended, if not in success. ``failed`` says that it counted against the restarts."""

    attempt: int
    cause: str
    failed: bool

    def __str__(self) -> str:
        return f"attempt {self.attempt}: {self.cause}"


@attrs.frozen
class Start:
    attempt: int
    members: tuple[str, ...]

    def __str__(self) -> str:
        return f"ready with hosts {show(self.members)}"


@attrs.frozen
class Wait:
    """``reason`` is a line for the log, empty while all is well. ``short`` means too few nodes."""

    reason: str = ""
    until: float | None = None
    short: bool = False


@attrs.frozen
class Stop:
    reason: str


@attrs.frozen
class Done:
    """An attempt succeeded."""


@attrs.frozen
class GiveUp:
    """The job cannot go on: the restarts are used up or, if ``short``, too few nodes came in time."""

    reason: str
    history: tuple[Ended, ...]
    short: bool = False

    def __str__(self) -> str:
        return "\n".join([self.reason, *(f"  {ended}" for ended in self.history)])


Decision = Start | Wait | Stop | Done | GiveUp


@attrs.frozen
class State:
    """All that the rules remember. Times are on whichever clock the caller passes as ``now``."""

    phase: Literal["waiting", "running", "done", "failed"] = "waiting"
    attempt: int = -1  # The running or latest one. The first is 0.
    members: tuple[str, ...] = ()  # Of that attempt, by node rank.
    started: float = 0.0
    failures: int = 0
    streak: int = 0  # Failures since the last steady attempt.
    not_before: float = 0.0
    short_since: float | None = None
    arrivals: tuple[tuple[str, float], ...] = ()  # The usable nodes, and since when.
    fences: tuple[tuple[str, float], ...] = ()
    strikes: tuple[str, ...] = ()  # A node appears once for each failure that it was blamed for.
    history: tuple[Ended, ...] = ()  # The first and the latest, up to MAX_HISTORY.

    def fence(self, node: str, until: float) -> State:
        """Start nothing before ``until``, when the ranks of this cut-off node are certainly gone."""
        fences = dict(self.fences)
        fences[node] = max(until, fences.get(node, until))
        return attrs.evolve(self, fences=tuple(fences.items()))

    def unfence(self, node: str) -> State:
        """The node's old ranks are known to be gone. That it can be reached again is no proof of that."""
        return attrs.evolve(self, fences=tuple(fence for fence in self.fences if fence[0] != node))

    def vacate(self, node: str) -> State:
        """Between attempts: the node was lost. Should it return, it is a newcomer and no survivor."""
        members = tuple(f"{name}#lost" if name == node else name for name in self.members)
        return attrs.evolve(self, members=members)

    def forgive(self, node: str) -> State:
        """Forget the node's failures, as when the user adds it again."""
        return attrs.evolve(self, strikes=tuple(name for name in self.strikes if name != node))

    @property
    def set_aside(self) -> tuple[str, ...]:
        """The nodes that are used only when the job is too small without them."""
        return tuple(node for node in dict.fromkeys(self.strikes) if self.strikes.count(node) >= STRIKES)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> State:
        fields: dict[str, Any] = {
            **data,
            "members": tuple(data["members"]),
            "strikes": tuple(data["strikes"]),
            "arrivals": tuple(map(tuple, data["arrivals"])),
            "fences": tuple(map(tuple, data["fences"])),
            "history": tuple(Ended(**ended) for ended in data["history"]),
        }
        return cls(**fields)


@attrs.frozen
class Rules:
    """One job's limits. Make them with `fixed` or `elastic`."""

    min_nodes: int
    max_nodes: int
    restarts: int = 0
    settle: float = 0.0
    wait: float | None = None
    free_changes: bool = True  # Losing a node uses no restart.
    gather: bool = False  # Nodes turn up one by one, so let them settle before starting below the maximum.

    @classmethod
    def fixed(cls, nodes: int, restarts: int) -> Rules:
        """For a job without `Elastic`: always the same hosts, and losing one is a failure like any other.

        Pass every host to `decide` each time, unless one is gone for good: that ends the job.
        """
        return cls(nodes, nodes, restarts, wait=0.0, free_changes=False)

    @classmethod
    def elastic(cls, spec: Elastic, restarts: int) -> Rules:
        gather = spec.etcd is not None
        return cls(spec.min_nodes, spec.max_nodes, restarts, spec.settle, spec.wait, gather=gather)

    def decide(self, state: State, nodes: Iterable[str], now: float) -> tuple[State, Decision]:
        """What to do now. ``nodes`` are those that could run ranks, members included, best first."""
        if state.phase == "done":
            return state, Done()
        if state.phase == "failed":
            return state, self._give_up(state)
        known = dict(state.arrivals)
        arrivals = {node: known.get(node, now) for node in nodes}
        state = attrs.evolve(state, arrivals=tuple(arrivals.items()))
        chosen = self._choose(state, list(arrivals))
        newcomers = [arrivals[node] for node in chosen if node not in state.members]
        if state.phase == "waiting":
            return self._start(state, chosen, newcomers, now)

        if gone := [node for node in state.members if node not in arrivals]:
            return state, Stop(f"hosts {show(gone)} left")
        if len(chosen) <= len(state.members):
            return state, Wait()
        growth = f"growing from {len(state.members)} to {len(chosen)} nodes"
        settled = self._settled(newcomers)
        return state, Stop(growth) if now >= settled else Wait(f"{growth} once they settle", settled)

    def succeeded(self, state: State) -> State:
        """Every member's ranks ended well, by themselves."""
        _require_running(state)
        return attrs.evolve(state, phase="done")

    def ended(
        self,
        state: State,
        now: float,
        cause: str,
        *,
        failed: bool,
        blame: str | None = None,
        lost: bool = False,
    ) -> State:
        """The running attempt is over without success, for the reason in ``cause``.

        ``failed``: a rank failed before anyone asked it to stop; ``blame`` is the node of the first one.
        ``lost``: a member was lost or left before it confirmed the stop, which explains any failure.
        Neither is set for an attempt that was stopped in good health.
        """
        _require_running(state)
        failed = (failed and not lost) if self.free_changes else (failed or lost)
        history = (*state.history, Ended(state.attempt, cause, failed))
        if len(history) > MAX_HISTORY:
            history = history[:1] + history[2:]
        streak = 0 if now - state.started >= STEADY_AFTER else state.streak
        if now - state.started >= FORGIVEN_AFTER:
            for node in state.members:
                state = state.forgive(node)
        state = attrs.evolve(state, phase="waiting", history=history, streak=streak)
        if not failed:
            return state
        return attrs.evolve(
            state,
            phase="waiting" if state.failures < self.restarts else "failed",
            failures=state.failures + 1,
            streak=streak + 1,
            not_before=now + _backoff(streak),
            strikes=state.strikes if blame is None else (*state.strikes, blame),
        )

    def too_few(self, state: State) -> GiveUp:
        """The verdict when ``wait`` has run out."""
        have = [node for node, _ in state.arrivals]
        reason = f"the job needs {self.min_nodes} nodes and has {len(have)}, {show(have)}"
        if self.free_changes:
            reason += f", after waiting {self.wait:g} s; start more nodes or raise Elastic(wait=...)"
        return GiveUp(reason, state.history, short=True)

    def _give_up(self, state: State) -> GiveUp:
        if state.short_since is not None:
            return self.too_few(state)
        return GiveUp(
            f"the job failed with no restart left (Policy.restarts is {self.restarts})", state.history
        )

    def _start(
        self, state: State, chosen: list[str], newcomers: list[float], now: float
    ) -> tuple[State, Decision]:
        if len(chosen) < self.min_nodes:
            since = now if state.short_since is None else state.short_since
            state = attrs.evolve(state, short_since=since)
            limit = None if self.wait is None else since + self.wait
            if limit is not None and now >= limit:
                return attrs.evolve(state, phase="failed"), self.too_few(state)
            reason = f"not ready: {len(chosen)} of {self.min_nodes} nodes, with hosts {show(chosen)}"
            return state, Wait(reason, limit, short=True)

        state = attrs.evolve(state, short_since=None)
        holds = [(until, f"the ranks on {show([node])} may still be running") for node, until in state.fences]
        if state.failures:
            holds.append(
                (state.not_before, f"backing off before restart {state.failures} of {self.restarts}")
            )
        survivors = len(chosen) - len(newcomers)
        if self.gather and len(chosen) < self.max_nodes and survivors < self.min_nodes:
            holds.append((self._settled(newcomers), f"more nodes may join {show(chosen)}"))
        until, reason = max(holds, default=(now, ""))
        if now < until:
            return state, Wait(f"waiting: {reason}", until)
        start = Start(state.attempt + 1, _seat(state.members, chosen))
        state = attrs.evolve(state, phase="running", attempt=start.attempt, members=start.members)
        return attrs.evolve(state, started=now, fences=()), start

    def _choose(self, state: State, nodes: list[str]) -> list[str]:
        nodes = sorted(nodes, key=lambda node: node not in state.members)
        aside = state.set_aside
        sound = [node for node in nodes if node not in aside]
        suspect = sorted((node for node in nodes if node in aside), key=state.strikes.count)
        enough = sound + suspect[: max(0, self.min_nodes - len(sound))]
        return enough[: self.max_nodes]

    def _settled(self, arrivals: list[float]) -> float:
        return min(max(arrivals) + self.settle, min(arrivals) + MAX_SETTLES * self.settle)


def label(node: str) -> str:
    return node.rsplit("#", 1)[0]


def show(nodes: Iterable[str]) -> str:
    return str([label(node) for node in nodes])


def _require_running(state: State) -> None:
    if state.phase != "running":
        raise RuntimeError(f"no attempt is running: the job is {state.phase}")


def _backoff(streak: int) -> float:
    """A lone crash is restarted at once; only a run of them is slowed down."""
    return min(MAX_BACKOFF, FIRST_BACKOFF * 2.0 ** min(streak - 1, 32)) if streak else 0.0


def _seat(before: Sequence[str], chosen: Sequence[str]) -> tuple[str, ...]:
    """Survivors keep their seats. Rank 0 goes to a survivor, as it is the one that has state to share."""
    size = len(chosen)
    seats = {rank: node for rank, node in enumerate(before[:size]) if node in chosen}
    standing = [node for node in before[size:] if node in chosen]
    if seats and 0 not in seats and not standing:
        seats[0] = seats.pop(max(seats))
    queue = iter(standing + [node for node in chosen if node not in before])
    return tuple(seats[rank] if rank in seats else next(queue) for rank in range(size))
