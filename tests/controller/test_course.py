"""What an attempt does next, with the time passed in."""

import math

from support.attempts import exited, process

from launchlib import Policy
from launchlib.controller.agents.contact import Contact
from launchlib.controller.course import Abandon, Course, Look, Pause, Tell
from launchlib.protocol import orders, reports
from launchlib.stacks import Stacks

PAIR = [process("a", 0), process("b", 1)]


class Attempt:
    """Its hosts send heartbeats, unless they are ``silent``."""

    def __init__(self, processes=PAIR, deadline=math.inf, **policy):
        policy = Policy(**policy)
        self.contacts = {each.host: Contact(policy, True, 0) for each in processes}
        self.course = Course("run", processes, self.contacts, policy, deadline, 0)
        self.launches = [orders.Launch(run="run", process=each._to_dict()) for each in processes]
        self.silent = set()

    def hear(self, host, *news):
        return [step for each in news for step in self.course.hear(host, each, self.course.now)]

    def steps(self, stage, at):
        """Up to the next pause, or the stage's end."""
        self.course.now, taken = at, []
        for host in self.contacts.keys() - self.silent:
            self.contacts[host].heard(at)
        for step in stage:
            taken.append(step)
            if isinstance(step, Pause):
                break
        return taken

    def answer(self, steps):
        for step in steps:
            if isinstance(step, Tell) and step.host not in self.silent:
                self.course.answered(step.host, step.order, None)

    def cause(self):
        return str(self.course.outcome(str).failures[0])


def told(steps):
    return [(step.host, type(step.order)) for step in steps if isinstance(step, Tell)]


def test_workers_start_once_the_services_have():
    attempt = Attempt([process("a", 0), process("b", 0, role="server", service=True)])
    launch = attempt.course.launch(attempt.launches, False)
    assert told(attempt.steps(launch, 0)) == [("b", orders.Launch)]
    attempt.hear("b", reports.Started(run="run", role="server", rank=0, pid=7))
    assert attempt.steps(launch, 1) == [Tell("a", attempt.launches[0])]


def test_a_stop_or_the_timeout_ends_the_wait_for_a_service():
    for is_stopped in (True, False):
        attempt = Attempt([process("a", 0), process("b", 0, role="server", service=True)], 5, timeout=5)
        launch = attempt.course.launch(attempt.launches, False)
        assert attempt.steps(launch, 0)[-1] == Pause(5)
        attempt.course.is_job_stopped, now = is_stopped, 1 if is_stopped else 5
        assert attempt.steps(launch, now) == attempt.steps(attempt.course.follow(), now) == []
        assert (attempt.course.ends_the_job, attempt.course.timed_out) == (True, not is_stopped)


def test_engines_are_released_when_the_last_rank_has_succeeded():
    attempt = Attempt()
    assert attempt.hear("a", exited(0)) == []
    due = [(host, order) for order in (orders.Release, orders.CloseWhenDone) for host in "ab"]
    assert told(attempt.hear("b", exited(1))) == due
    assert not attempt.course.is_over
    for host in "ab":
        attempt.hear(host, reports.Finished(run="run", role="worker", at=0))
    assert attempt.steps(attempt.course.follow(), 1) == []
    assert attempt.course.outcome(str).has_succeeded


def test_a_silent_host_holds_the_stall_timeout_back():
    attempt = Attempt(stall_timeout=10)
    follow = attempt.course.follow()
    assert attempt.steps(follow, 0) == [Pause(10)]
    attempt.silent = {"b"}
    assert attempt.steps(follow, 10) == [Pause(20)]
    attempt.silent = set()
    assert attempt.steps(follow, 20) == []
    assert attempt.cause() == "no rank printed anything for 10 s (Policy.stall_timeout)"
    assert attempt.course.timed_out and not attempt.course.ends_the_job


def test_a_rank_that_lost_its_peer_waits_for_the_cause_and_then_all_is_ended_in_order():
    attempt = Attempt(grace=10, lease=30)
    course = attempt.course
    attempt.hear("a", exited(0, 1, "ConnectionResetError: Connection closed by peer"))
    assert attempt.steps(course.follow(), 0) == []
    end = course.end(has_restart=False)
    assert attempt.steps(end, 0) == [Pause(3)]
    attempt.hear("b", reports.Raised(run="run", role="worker", rank=1, at=1, traceback="KeyError: 'x'"))
    assert attempt.steps(end, 1)[0] == Look()
    course.saw_stacks(Stacks(), 1)
    steps = attempt.steps(end, 1)
    assert told(steps) == [("a", orders.StopRanks), ("b", orders.StopRanks)]
    attempt.answer(steps)
    steps = attempt.steps(end, 2)
    assert told(steps) == [("a", orders.CloseRun), ("b", orders.CloseRun)]
    attempt.silent = {"a"}
    attempt.answer(steps)
    assert attempt.steps(end, 41) == [Pause(42)]
    attempt.contacts["a"].last_heard = 2
    assert attempt.steps(end, 42) == [Abandon("a", "it stopped answering")]
    assert attempt.cause() == "rank 1 on b raised KeyError: 'x'"


def test_an_exception_whose_report_comes_after_the_stop_counts_if_it_was_raised_before():
    for raised_at, causes in ((4, ["rank 1 on b raised KeyError: 7"]), (6, [])):
        attempt = Attempt()
        attempt.course.is_job_stopped = True
        attempt.steps(attempt.course.follow(), 5)
        attempt.steps(attempt.course.end(False), 5)
        attempt.hear(
            "b", reports.Raised(run="run", role="worker", rank=1, at=raised_at, traceback="KeyError: 7")
        )
        assert list(map(str, attempt.course.outcome(str).failures)) == causes


def test_output_that_waits_for_the_logs_is_no_stall():
    attempt = Attempt(stall_timeout=5)
    follow, attempt.contacts["a"].is_held_back = attempt.course.follow(), True
    assert attempt.steps(follow, 9) == [Pause(14)]


def test_a_host_that_cannot_open_the_roll_s_port_does_not_hold_the_launch_up():
    attempt = Attempt(restarts=1)
    enrol = attempt.course.enrol()
    question, pause = attempt.steps(enrol, 0)
    assert isinstance(pause, Pause)
    attempt.course.refused("a", question.order)
    assert attempt.steps(enrol, 1) == []
