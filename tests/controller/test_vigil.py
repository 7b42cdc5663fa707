"""When a wait is looked into, with the time passed in."""

import math

from launchlib import Diagnosis, Policy, Stacks
from launchlib.controller.vigil import Vigil

MISSING = Diagnosis("missing", [1], Stacks(), "")


def watch(waits, until, **policy):
    """What happens when, if collectives wait from and to the given times."""
    vigil, now, story = Vigil(Policy(**policy)), 0.0, []
    while (now := now + vigil.pause) < until:
        if vigil.heard(next((now - begin for begin, end in waits if begin <= now < end), 0.0), now):
            story.append((now, "warn" if vigil.saw(MISSING, now) else "fail" if vigil.is_overdue else "look"))
            if vigil.is_overdue:
                break
    return story, vigil.seen


def test_each_long_wait_gives_one_warning_and_fails_nothing():
    story, seen = watch([(7, 500), (600, 650), (655, 710), (800, 900)], 2000)
    assert story == [(67, "warn"), (860, "warn")] and seen is None


def test_the_limit_is_for_one_wait():
    assert watch([(7, 290), (295, math.inf)], 2000, hang_timeout=300)[0] == [
        (67, "warn"),
        (355, "warn"),
        (595, "fail"),
    ]
    assert watch([(1, math.inf)], 99, hang_timeout=5) == ([(6, "fail")], MISSING)


def test_ranks_are_looked_at_before_their_backend_ends_them():
    assert watch([(1, 21)], 22, group_timeout=20) == ([(11, "look")], MISSING)


def test_a_wait_that_ends_as_it_is_looked_at_is_forgotten():
    vigil = Vigil(Policy(hang_timeout=60))
    assert vigil.heard(60, 100)
    assert not vigil.saw(Diagnosis("running", [], Stacks(), ""), 100) and not vigil.is_overdue
