"""What each end of a link decides, with the time passed in."""

import pytest

from launchlib import Policy
from launchlib.agent.lease import Lease
from launchlib.controller.agents.contact import Contact, Dial, Lose, Miss

POLICY = Policy(lease=30, grace=10)


def ends(policy=POLICY, is_redialled=True):
    contact = Contact(policy, is_redialled, 0)
    lease = Lease(policy.lease, contact.allowance, contact.beat, is_redialled, 0)
    contact.connected(0)
    contact.heard(0)
    lease.heard(0, 0)
    return contact, lease


def dials(contact, seconds):
    """When the host is tried, if each login is refused at once."""
    found = []
    for now in (step / 2 for step in range(2 * seconds)):
        if isinstance(move := contact.tick(now), Dial):
            found.append((now, move))
            assert contact.dial_failed("refused", now) is None
    return found


def test_a_silent_host_is_dialled_once_at_a_time_and_then_given_up():
    contact, _ = ends()
    assert contact.tick(3) is None
    assert contact.tick(3.5) == Dial(4)
    assert contact.tick(4) is None
    assert contact.dial_failed("timed out", 7.5) is None
    assert contact.tick(35.5) == Lose("nothing was heard from it for 30 s (Policy.lease)")


def test_neither_end_concludes_anything_from_a_reset_or_a_failed_login():
    contact, lease = ends()
    assert lease.hung_up() is None
    assert contact.hung_up("", 0) == Dial(4)
    assert contact.dial_failed("refused", 0) is None
    assert (30.5, Dial(5, is_last_call=True)) in dials(contact, 35)
    assert contact.tick(35.5).why.endswith("its connection ended, and a new login failed: refused")


def test_logins_to_a_detached_host_back_off():
    contact, _ = ends()
    contact.outlasts_silence = True
    times = [now for now, _ in dials(contact, 303)]
    assert len(times) < 80
    assert times[-1] - times[-2] == POLICY.lease / 4


def test_a_packet_renews_the_lease_from_when_it_was_sent():
    _, lease = ends()
    lease.connected(33)
    lease.heard(10, 33)
    assert lease.tick(45, is_idle=False) is None
    assert lease.tick(45.5, is_idle=False).why == "it heard nothing from the controller (Policy.lease)"


def test_a_pipe_is_not_dialled_for_silence_and_its_end_is_the_agent_s():
    contact, _ = ends(is_redialled=False)
    assert contact.tick(29) is None
    assert contact.hung_up("it was killed by signal 9", 29) == Lose(
        "its agent is gone: it was killed by signal 9", is_certain=True
    )


@pytest.mark.parametrize("policy", [POLICY, Policy(lease=1, grace=0), Policy(lease=2, grace=600)])
def test_the_agent_gives_up_before_the_fence_opens(policy):
    contact, lease = ends(policy)
    contact.spoke(0.5)
    lease.heard(0.5, 0.5)
    contact.lose(Lose("it stopped answering"), 0.6)
    now = 0.6
    while not (verdict := lease.tick(now, is_idle=False)):
        now += lease.next_tick(now) + 0.001
    assert policy.lease < now < contact.fenced_from
    assert now + policy.grace - verdict.late < 0.6 + policy.lease + policy.grace
    assert lease.is_leaving
    assert lease.tick(now + 1, is_idle=False) is None


def test_a_detached_job_outlasts_silence_at_both_ends():
    contact, lease = ends()
    contact.outlasts_silence = lease.is_detached = True
    assert not lease.is_alone(3)
    assert [contact.tick(now) for now in (100, 101, 102)] == [Miss(), Dial(15), None]
    assert (lease.tick(100, is_idle=False), lease.hung_up()) == (None, None)
    assert lease.is_alone(100)


def test_only_damage_in_a_row_loses_a_host():
    contact, _ = ends()

    def damage():
        contact.connected(0)
        return contact.damaged("noise", 0)

    assert [damage() for _ in range(5)] == [Dial(4)] * 5
    contact.heard(0, whole_message=True)
    assert [damage() for _ in range(6)] == [Dial(4)] * 5 + [Lose("its connection carried noise")]


def test_an_agent_that_has_said_farewell_is_not_dialled_again():
    contact, _ = ends()
    contact.is_leaving = True
    assert contact.tick(10) is None
    assert contact.ended() is None
    assert contact.hung_up("", 10).is_certain


def test_a_host_that_takes_no_login_is_given_up_once_another_has_seen_its_agent_end():
    contact, _ = ends()
    assert contact.hung_up("", 0) == Dial(4)
    assert contact.dial_failed("refused", 0) is None
    assert contact.ended().is_certain


def test_a_connection_that_is_stuck_one_way_is_replaced():
    contact, lease = ends()
    contact.heard(3, their_clock=3)
    contact.told_of(stuck := lease.hearing(3))
    assert lease.hearing(4) is None
    assert contact.tick(3.5) == Dial(4)
    contact.connected(4)
    contact.heard(8, their_clock=8)
    contact.told_of(stuck)  # As a replay would.
    assert contact.tick(8) is None
