"""What each end of a link decides, with the time passed in."""

import pytest

from launchlib import Policy
from launchlib.agent.lease import Lease
from launchlib.controller.agents.contact import Contact, Dial, Lose, Miss

POLICY = Policy(lease=30, grace=10)


def ends(policy=POLICY, is_ssh=True):
    contact = Contact(policy, is_ssh, 0)
    lease = Lease(policy.lease, contact.allowance, contact.beat, 0)
    contact.connected(0)
    lease.heard(0)
    return contact, lease


def test_a_silent_host_is_dialled_once_at_a_time_and_then_given_up():
    contact, _ = ends()
    assert contact.tick(3) is None
    assert contact.tick(3.5) == Dial()
    assert contact.tick(4) is None
    assert contact.dial_failed("timed out") is None
    assert contact.tick(34) == Dial()
    assert contact.tick(34.5) == Lose("nothing was heard from it for 30 s (Policy.lease)")


def test_a_new_login_renews_the_lease_at_both_ends():
    contact, lease = ends()
    assert contact.tick(29) == Dial()
    contact.connected(33)
    lease.heard(33)
    assert (contact.tick(35), lease.tick(35)) == (None, None)


def test_a_pipe_is_not_dialled_for_silence_and_its_end_is_the_agent_s():
    contact, _ = ends(is_ssh=False)
    assert contact.tick(29) is None
    assert contact.hung_up("it was killed by signal 9") == Lose(
        "its agent is gone: it was killed by signal 9", is_certain=True
    )


@pytest.mark.parametrize("policy", [POLICY, Policy(lease=1, grace=0), Policy(lease=2, grace=600)])
def test_the_agent_gives_up_before_the_fence_opens(policy):
    contact, lease = ends(policy)
    contact.spoke(0.5)
    lease.heard(0.5)
    contact.lose(Lose("it stopped answering"), 0.6)
    now = 0.6
    while not (verdict := lease.tick(now)):
        now += lease.next_tick(now) + 0.001
    assert policy.lease < now < contact.fenced_from
    assert now + policy.grace - verdict.late < 0.6 + policy.lease + policy.grace
    assert lease.is_leaving
    assert lease.tick(now + 1) is None


def test_a_detached_job_outlasts_silence_at_both_ends():
    contact, lease = ends()
    contact.outlasts_silence = lease.is_detached = True
    assert not lease.is_alone(3)
    assert [contact.tick(now) for now in (100, 101, 102)] == [Miss(), Dial(), None]
    assert (lease.tick(100), lease.hung_up()) == (None, None)
    assert lease.is_alone(100)


def test_only_damage_in_a_row_loses_a_host():
    contact, _ = ends()

    def damage():
        contact.connected(0)
        return contact.damaged("noise")

    assert [damage() for _ in range(5)] == [Dial()] * 5
    contact.heard(0, whole_message=True)
    assert [damage() for _ in range(6)] == [Dial()] * 5 + [Lose("its connection carried noise")]


def test_an_agent_that_was_told_to_leave_is_not_dialled_again():
    contact, _ = ends()
    contact.is_leaving = True
    assert contact.tick(10) is None
    assert contact.hung_up("").is_certain
