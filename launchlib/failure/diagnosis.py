"""Why ranks wait: joins their records of collectives with their stacks. No I/O and no clock."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs

from launchlib.display import markup
from launchlib.failure import Failure, causes, stragglers
from launchlib.spec.ranges import counted, fold_names
from launchlib.stacks import Collective, Stack, Stacks, name_ranks

Kind = Literal["running", "missing", "mismatch", "straggler", "unknown"]

LEAST_WAIT = 1.0  # Seconds. A shorter one is part of a step.
EXITED = "exited"  # The state of a stack that stands for a rank that has ended well.
_SAME_SIZE = ("all_reduce", "allreduce", "all_gather", "broadcast", "reduce")  # How their names start.
_MESSAGES = ("send", "recv", "send_object_list", "recv_object_list", "batch_isend_irecv", "coalesced")
_UNRECORDED = (*_MESSAGES, "monitored_barrier", "new_group", "init_process_group")
_MOST_NAMED = 3


@attrs.frozen(repr=False)
class Diagnosis:
    """Why a job's ranks wait, from ``Job.diagnose()``. Print it for the verdict in a sentence.

    Attributes:
        kind: ``"missing"`` if a rank has not come to a collective, ``"mismatch"`` if ranks began different
            ones, ``"straggler"`` if one is often late, ``"running"`` if none waits, or ``"unknown"``.
        ranks: Those at fault.
        stacks: Where all ranks were.
    """

    kind: Kind
    ranks: tuple[int, ...] = attrs.field(converter=tuple[int, ...])
    stacks: Stacks
    _text: str

    def __str__(self) -> str:
        return markup.inert(self._text)

    def __repr__(self) -> str:
        return f"<Diagnosis, {self.kind}: {self}>"

    def _repr_html_(self) -> str:
        tone = {"running": "good", "missing": "bad", "mismatch": "bad"}.get(self.kind, "plain")
        details = [markup.details("Stacks", self.stacks.details())] if self.stacks else []
        return markup.panel(str(self), *details, tone=tone, aside=self.kind)

    def _to_dict(self) -> dict[str, Any]:
        stacks = [attrs.asdict(stack) for stack in self.stacks]
        return {"kind": self.kind, "ranks": [*self.ranks], "stacks": stacks, "text": self._text}

    @classmethod
    def _from_dict(cls, data: Mapping[str, Any]) -> Diagnosis:
        stacks = Stacks(tuple(Stack(**stack) for stack in data["stacks"]))
        return cls(data["kind"], data["ranks"], stacks, data["text"])


def diagnose(stacks: Iterable[Stack], sizes: Mapping[str, int], gave_up: Collection[int] = ()) -> Diagnosis:
    """``sizes`` has each role's number of ranks, seen or not. Those that ``gave_up`` count as waiting."""
    stacks = list(stacks)
    shown = still_running(stacks)
    worlds = [
        _World([stack for stack in stacks if stack.role == role], sizes[role], gave_up)
        for role in dict.fromkeys(stack.role for stack in shown)
    ]
    if not worlds:
        return Diagnosis("unknown", (), shown, "no rank is running")
    world = max(reversed(worlds), key=lambda world: (world.longest_wait, world.has_records))
    kind, ranks, text = world.verdict()
    return Diagnosis(kind, sorted(ranks), shown, text)


def still_running(stacks: Iterable[Stack]) -> Stacks:
    """As they are shown and stored: without what only a diagnosis needs."""
    return Stacks(
        tuple(
            attrs.evolve(stack, collectives=[attrs.evolve(one, starts=()) for one in stack.collectives])
            for stack in stacks
            if stack.state != EXITED
        )
    )


def hung(seconds: float | None) -> str:
    return f"a collective waited for {seconds:g} s (Policy.hang_timeout)"


def remarks(diagnosis: Diagnosis | None, message: str) -> list[str]:
    """What a diagnosis adds to the message of a failure."""
    is_news = diagnosis and diagnosis.ranks and str(diagnosis)[:40] not in message
    return [f"Diagnosis: {diagnosis}"] if is_news else []


def of_a_timeout(failures: Sequence[Failure], stacks: Stacks, seen: Diagnosis | None) -> Diagnosis | None:
    """For ranks that their backend's timeout ended, or else None. ``seen`` is from while they waited."""
    absent = causes.did_not_come(failures)
    # gloo closes its connections as it times out, and a peer may be the first to say so.
    if not (absent or causes.only_timed_out([causes.reopened(found) for found in failures])):
        return None
    ranks = sorted(found.rank for found in absent if found.rank is not None)
    if seen and (seen.kind == "mismatch" or (seen.kind == "missing" and set(seen.ranks) <= set(ranks))):
        return seen
    if absent:
        return Diagnosis("missing", ranks, stacks, "".join(str(absent[0]).partition(" gave up")[:2]))
    return Diagnosis("unknown", (), stacks, "a collective timed out, and no rank was seen to stay away")


_Verdict = tuple[Kind, Iterable[int], str]


@attrs.define(eq=False)
class _Wait:
    """One collective, and the ranks that are held up in it."""

    members: Sequence[int]
    waiters: dict[int, Collective] = attrs.Factory(dict)

    @property
    def first(self) -> Collective:
        return max(self.waiters.values(), key=lambda one: one.age)


class _World:
    """The ranks of one role."""

    def __init__(self, stacks: Sequence[Stack], size: int, gave_up: Collection[int]) -> None:
        self._role, self._size = stacks[0].role, size
        self._stacks = {stack.rank: stack for stack in stacks}
        self._live = Stacks(tuple(stack for stack in stacks if stack.state != EXITED))
        self._records = {stack.rank: stack.collectives for stack in stacks if stack.collectives}
        if any(one.rank != rank for rank, record in self._records.items() for one in record):
            self._records = {}  # The program has numbered its ranks in its own way, or made several worlds.
        self.has_records = any(one.name for record in self._records.values() for one in record)
        waits: dict[object, _Wait] = {}
        self._held: dict[int, list[_Wait]] = collections.defaultdict(list)
        for rank, record in self._records.items():
            held = [one for one in record if one.is_open and one.age >= LEAST_WAIT]
            if rank in gave_up and not held:
                held = sorted((one for one in record if one.name), key=lambda one: one.age)[:1]
            for one in held:
                key = one.channel, one.number, rank if one.name in _MESSAGES else None
                wait = waits.setdefault(key, _Wait(one.members or range(size)))
                wait.waiters[rank] = one
                self._held[rank].append(wait)
        self._waits = sorted(waits.values(), key=lambda wait: -wait.first.age)
        self.longest_wait = self._waits[0].first.age if self._waits else 0.0

    def verdict(self) -> _Verdict:
        if not self.has_records:
            return "unknown", (), f"no collective is on record, and stacks alone tell this: {self._places()}"
        if mismatch := next(filter(None, map(self._mismatch, self._waits)), None):
            return mismatch
        slow = stragglers.find(self._records)
        if slow and self.longest_wait <= 2 * slow.usual_wait:
            verb = "keeps" if len(slow.ranks) == 1 else "keep"
            text = f"{self._placed(slow.ranks)} {verb} the others waiting: {slow.count:,} times"
            cost = f"in {_seconds(slow.seconds)}, which costs them {slow.share:.0%} of their time"
            return "straggler", slow.ranks, f"{text} {cost}"
        if self._waits:
            return self._follow_the_waits()
        if any(self._is_in_unrecorded_call(rank) or not self._is_seen(rank) for rank in self._stacks):
            return "unknown", (), f"no recorded collective is held up, but not all is known: {self._places()}"
        return "running", (), f"no collective is held up: {self._live}"

    def _mismatch(self, wait: _Wait) -> _Verdict | None:
        first = wait.first
        sides: dict[object, dict[int, Collective]] = {}
        for rank in wait.members if first.name not in _MESSAGES else ():
            own = self._own(rank, first)
            for one in (own, *own.earlier) if own else ():
                if one.number == first.number and one.name not in _MESSAGES:
                    is_sized = one.name.lstrip("_").startswith(_SAME_SIZE)
                    form = (one.name, math.prod(one.shape), one.dtype) if is_sized else one.name
                    sides.setdefault(form, {})[rank] = one
                    break
        if len(sides) < 2:
            return None
        is_by_shape = len({one.name for side in sides.values() for one in side.values()}) == 1

        def describe(side: dict[int, Collective]) -> str:
            one = side[min(side)]
            what = f"passed {one.dtype}{[*one.shape]}" if is_by_shape else f"began {one.name}"
            return f"{self._placed(side)} {what}{f' in {one.place}' if one.place else ''}"

        subject = self._title(wait, None if is_by_shape else "collective")
        text = _listed(map(describe, sorted(sides.values(), key=len)))
        return "mismatch", _minority(sides.values()), f"the ranks disagree about {subject}: {text}"

    def _follow_the_waits(self) -> _Verdict:
        """From the longest waits, through ranks that wait themselves, to those that do not."""
        reached = [wait for wait in self._waits if wait.first.age >= self.longest_wait / 2]
        awaited: dict[int, _Wait] = {}
        for wait in reached:  # It grows.
            for rank in self._absent(wait):
                if rank not in awaited:
                    awaited[rank] = wait
                    reached += [own for own in self._held.get(rank, ()) if own not in reached]
        ends = [rank for rank in awaited if rank not in self._held]
        free = [rank for rank in ends if self._is_seen(rank) and not self._is_in_unrecorded_call(rank)]
        # A record proves that a rank has not come. One that has a collective open may be about to wait.
        proven = [rank for rank in free if rank in self._records]
        if at_fault := [rank for rank in proven if not self._stacks[rank]._open] or proven or free:
            return "missing", at_fault, self._tell_of_absence(at_fault, awaited, reached)
        complete = next((wait for wait in reached if not self._absent(wait)), None)
        is_closed = len(ends) == 1 and self._is_seen(ends[0]) and len(self._held) == self._size - 1
        if complete is None and (is_closed or not ends):
            return self._deadlock(reached, ends)
        wait = complete or reached[0]
        text = f"{name_ranks(self._role, wait.waiters)} {_have(wait.waiters)} waited"
        text += f" {_seconds(wait.first.age)} in {self._title(wait)}"
        if complete and wait.first.name not in _MESSAGES:
            text += ", which all its ranks have entered"
            entered = filter(None, (self._own(rank, wait.first) for rank in wait.members))
            is_ending = any(own.age < LEAST_WAIT for own in entered)  # The ranks are not seen at one moment.
            text += ", the last just now" if is_ending else ", so the network or a device may be stuck"
        elif unseen := [rank for rank in ends if rank not in self._stacks]:
            text += f", and nothing is known here of {name_ranks(self._role, unseen)}"
        return "unknown", (), f"{text}: {self._places()}"

    def _tell_of_absence(self, ranks: list[int], awaited: dict[int, _Wait], reached: list[_Wait]) -> str:
        wait = awaited[ranks[0]]
        absent = [rank for rank in ranks if awaited[rank] is wait]
        waiters = f"{counted(len(wait.waiters), 'rank')} {_have(wait.waiters)}"
        parts = [
            f"{self._placed(absent)} {_have(absent)} not entered {self._title(wait)}, "
            f"where {waiters} waited {_seconds(wait.first.age)}"
        ]
        places: dict[str, list[int]] = {}
        for rank in ranks:
            places.setdefault(self._where(rank), []).append(rank)
        for where, group in sorted(places.items(), key=lambda item: len(item[1]))[:_MOST_NAMED]:
            who = name_ranks(self._role, group) if group != absent else "they" if absent[1:] else "it"
            is_gone = where == EXITED
            parts.append(f"{who} {_have(group) if is_gone else 'are' if group[1:] else 'is'} {where}")
        if behind := {rank for other in reached for rank in other.waiters} - wait.waiters.keys():
            verb = "waits" if len(behind) == 1 else "wait"
            parts.append(f"{name_ranks(self._role, behind)} {verb} in other collectives")
        return "; ".join(parts)

    def _deadlock(self, waits: list[_Wait], in_messages: list[int]) -> _Verdict:
        sides: list[tuple[Collection[int], str]] = [([rank], self._where(rank)) for rank in in_messages]
        for wait in waits:
            first = wait.first
            title = self._title(wait) + ("" if first.members else f" of group {first.group}")
            sides.append((wait.waiters, f"in {title}, from {first.place}" if first.place else f"in {title}"))
        text = _listed(f"{self._placed(ranks)} {where}" for ranks, where in sorted(sides, key=_size))
        intro = f"the ranks have waited {_seconds(self.longest_wait)} for each other in different collectives"
        return "mismatch", _minority([ranks for ranks, _ in sides]), f"{intro}: {text}"

    def _absent(self, wait: _Wait) -> list[int]:
        """The members that are not known to have entered it. The record of a message names no peer."""
        first = wait.first
        members = () if first.name in _MESSAGES else wait.members
        return [rank for rank in members if not (own := self._own(rank, first)) or own.number < first.number]

    def _own(self, rank: int, other: Collective) -> Collective | None:
        return next((one for one in self._records.get(rank, ()) if one.channel == other.channel), None)

    def _is_seen(self, rank: int) -> bool:
        """A rank that holds the GIL has no record, and none is needed: waiting lets go of the GIL."""
        stack = self._stacks.get(rank)
        if stack is None or rank in self._records:
            return stack is not None
        return stack.state == EXITED or stack._is_stopped or (bool(stack.text) and not stack._may_be_waiting)

    def _is_in_unrecorded_call(self, rank: int) -> bool:
        return self._stacks[rank]._waits_in in _UNRECORDED

    def _where(self, rank: int) -> str:
        stack = self._stacks[rank]
        return (
            EXITED if stack.state == EXITED else "stopped by a signal" if stack._is_stopped else stack.where
        )

    def _places(self) -> str:
        exited = [rank for rank, stack in self._stacks.items() if stack.state == EXITED]
        gone = f"; {name_ranks(self._role, exited)} {_have(exited)} exited" if exited else ""
        return f"{self._live}{gone}"

    def _placed(self, ranks: Collection[int]) -> str:
        hosts = dict.fromkeys(self._stacks[rank].host for rank in sorted(ranks))
        return f"{name_ranks(self._role, ranks)} on {fold_names(hosts)}"

    def _title(self, wait: _Wait, name: str | None = None) -> str:
        first = wait.first
        if first.name in _MESSAGES:
            return first.name
        group = f" of {name_ranks(self._role, first.members)}" if first.members else ""
        return f"{name or first.name} {first.number:,}{group}"


def _minority(sides: Collection[Collection[int]]) -> set[int]:
    """All but the largest side. If none is the largest, nothing says who is right."""
    *smaller, largest = sorted(sides, key=len)
    is_tie = not smaller or len(smaller[-1]) == len(largest)
    return {rank for side in (sides if is_tie else smaller) for rank in side}


def _size(side: tuple[Collection[int], str]) -> int:
    return len(side[0])


def _listed(parts: Iterable[str]) -> str:
    named = list(parts)
    if len(named) > _MOST_NAMED + 1:
        named[_MOST_NAMED:] = [f"and {len(named) - _MOST_NAMED} more"]
    return "; ".join(named)


def _have(ranks: Collection[int]) -> str:
    return "has" if len(ranks) == 1 else "have"


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s"
