"""A quick share of benchmarks/simulate.py, and proof that it finds what it is there to find."""

import pytest
from support.simulation import Schedule, Violation, simulate

from launchlib.controller.agents.contact import Contact, Lose
from launchlib.controller.course import Course


class TrustsAFailedLogin(Contact):
    def dial_failed(self, why, now):
        return super().dial_failed(why, now) if self.is_connected else Lose(why, is_certain=True)


class NeverGivesUp(Contact):
    def tick(self, now):
        self.outlasts_silence = True
        return super().tick(now)

    def found_no_agent(self):
        return None


class ForgetsTheRoll(Course):
    def _leave_roll(self):
        return iter(())

    def _fence(self, host):
        return self._contacts[host].fenced_from

    def _may_run_on(self):
        return False


class HopesForTheBest(Course):
    def _was_through(self, host):
        return True


def test_no_schedule_breaks_an_invariant():
    assert {simulate(seed) for seed in range(300)} >= {"succeeded", "failed", "stopped", "inconclusive"}


@pytest.mark.parametrize("seed", [3593, 5940, 6379, 15342, 78134])
def test_schedules_that_once_broke_one(seed):
    assert simulate(seed) == ("succeeded" if Schedule.draw(seed).is_harmless else "failed")


def test_a_host_that_wakes_after_its_lease_starts_no_rank():
    story = []
    simulate(67776, trace=lambda *words: story.append(" ".join(map(str, words))))
    assert any("a gives up" in line for line in story)
    assert not any("a rank of attempt 1" in line for line in story)


@pytest.mark.parametrize(
    ("bug", "invariant"),
    [
        ({"contact": TrustsAFailedLogin}, "needless death"),
        ({"contact": TrustsAFailedLogin}, "overlap"),
        ({"contact": NeverGivesUp}, "no end"),
        ({"course": ForgetsTheRoll}, "overlap"),
        ({"course": HopesForTheBest}, "false success"),
    ],
)
def test_a_planted_bug_is_caught(bug, invariant):
    def broken(seed):
        try:
            simulate(seed, **bug)
        except Violation as violation:
            return violation.args[0]

    assert invariant in map(broken, range(1000))
