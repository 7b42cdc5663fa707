"""Which failure is the cause. Jobs, sessions and hosts that share a job all ask here. No I/O and no clock."""

from __future__ import annotations

import collections
import re
import signal
from collections.abc import Iterable, Sequence

import attrs

from launchlib.failure import Failure, meaning_of
from launchlib.failure.wordings import Meaning
from launchlib.stacks import Stack, name_ranks

FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM)  # An engine may well crash because a rank did.
_LEAVING = "destroy_process_group"
_GROUP_IN_A_MESSAGE = re.compile(r"PG GUID (\w+)")
_HOW_IT_ENDED = re.compile(r"^raised |^.*?SIGABRT\)?: ")


@attrs.frozen
class Cleanup:
    """A rank that has an exception in hand, and has not yet let it go.

    ``is_fatal``: its block will raise again, as a ``finally`` does, and nothing will catch that.
    ``stuck_in``: the function of torch.distributed in which it has been for some seconds.
    """

    failure: Failure
    is_fatal: bool
    stuck_in: str | None = None

    @property
    def is_leaving(self) -> bool:
        """Whatever it means to do next, it will come to no further collective."""
        return self.stuck_in == _LEAVING


def choose(
    failures: Sequence[Failure], stacks: Iterable[Stack] = (), finished: Iterable[Failure] = ()
) -> list[Failure]:
    """The cause, and then the rest. ``failures`` are in order of time; a peer may notice a death first.

    If ranks only timed out, the cause is one that did not come: one of ``stacks``, which are those of the
    ranks that had not failed, or one that had ``finished``.
    """
    if only_timed_out(failures):
        failures = [*_not_come(failures, list(stacks), finished), *failures]
    if any(map(is_cause, failures)):  # An engine that gives up after something else has failed adds nothing.
        failures = [found for found in failures if not _is_engine_giving_up(found)]
    ordered = sorted(failures, key=lambda found: found.is_consequence)
    return [attrs.evolve(ordered[0], is_consequence=False), *ordered[1:]] if ordered else []


def is_cause(found: Failure) -> bool:
    """Whether it is more than a reaction."""
    return not (found.is_consequence or _is_engine_giving_up(found))


def only_timed_out(failures: Sequence[Failure]) -> bool:
    """Whether ranks gave up waiting, and nothing that failed says for whom."""
    return not any(map(is_cause, failures)) and any(map(has_timed_out, failures))


def reopened(found: Failure) -> Failure:
    """Undoes ``choose`` for a part of a job: its first failure may only be a reaction to another part's."""
    return attrs.evolve(found, is_consequence=True) if meaning_of(found).is_reaction else found


def stuck_for_good(cleanups: Sequence[Cleanup], stacks: Iterable[Stack] = ()) -> list[Cleanup]:
    """The clean-ups that will never end, so that the job has failed though no exception reached the top."""
    if any(one.is_fatal and not one.stuck_in for one in cleanups):
        return []  # That rank may be saving a checkpoint, for which the others rightly wait.
    stacks = list(stacks)

    def is_for_good(one: Cleanup) -> bool:
        own = one.failure
        peers = [stack._waits_in for stack in stacks if stack.role == own.role and stack.rank != own.rank]
        if one.is_leaving:
            return one.is_fatal or any(call not in (None, _LEAVING) for call in peers)
        return one.is_fatal and bool(peers) and all(peers)  # A peer that is at work may yet come.

    return list(filter(is_for_good, cleanups))


def not_waiting(stacks: Iterable[Stack]) -> list[Stack]:
    """A rank that waits for others itself is one more victim. One that is tearing the group down is not."""
    return [stack for stack in stacks if stack._waits_in in (None, _LEAVING) and not stack._is_exiting]


def did_not_come(failures: Iterable[Failure]) -> list[Failure]:
    """Those that `choose` has put in."""
    return [found for found in failures if found.reason.startswith("did not come")]


def _not_come(failures: Sequence[Failure], stacks: list[Stack], finished: Iterable[Failure]) -> list[Failure]:
    victims = [found for found in failures if has_timed_out(found)]
    role = victims[0].role or ""
    stacks = [stack for stack in stacks if stack.role == role]
    awaited = {name for victim in victims for name in _GROUP_IN_A_MESSAGE.findall(victim.traceback or "")}
    awaited.update(one.group for stack in stacks for one in stack.collectives if one.is_open)

    def is_awaited(stack: Stack) -> bool:
        groups = {one.group for one in stack.collectives}
        return not (awaited and groups) or bool(awaited & groups)

    suspects = list(filter(is_awaited, not_waiting(stacks)))
    company = collections.Counter(stack.where for stack in suspects)
    suspects.sort(key=lambda stack: company[stack.where])  # The odd one out comes first.
    absent = [found for found in finished if found.role == role]
    absent += [Failure(reason=f"was {s.where}", rank=s.rank, host=s.host, role=role) for s in suspects]
    if not absent:
        return []
    waited = name_ranks(role, (v.rank for v in victims if v.role == role and v.rank is not None))
    words = _HOW_IT_ENDED.sub("", victims[0].reason)
    first = f"did not come: it {absent[0].reason} when {waited} gave up waiting: {words}"
    rest = (attrs.evolve(found, reason=f"did not come either: it {found.reason}") for found in absent[1:])
    return [attrs.evolve(absent[0], reason=first), *rest]


def has_timed_out(found: Failure) -> bool:
    return meaning_of(found) is Meaning.TIMED_OUT


def _is_engine_giving_up(found: Failure) -> bool:
    return found.rank is None and found.role is not None and found.signal not in FROM_OUTSIDE
