"""Large calls and values, with no ranks: their layout, their files, and their pace on a slow line."""

import collections
import contextlib
import os
import pickle
import socket
import struct
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchlib import LaunchError
from launchlib.agent.uplink import Uplink
from launchlib.client.calls import stored_value
from launchlib.controller.agents.throttle import Throttle
from launchlib.controller.meter import Meter
from launchlib.jobstore.values import ValueWriter
from launchlib.protocol.parcel import Hatch, Parcel
from launchlib.protocol.spool import Spool
from launchlib.protocol.wire import WINDOW_BYTES, Channel
from launchlib.rank import packing


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.binary(max_size=90), max_size=5))
def test_arrays_come_out_of_their_pieces_whole_aligned_and_writable(contents):
    with mock.patch.multiple(packing, LARGE_BYTES=20, PIECE_BYTES=32):
        file = packing.Packing()
        arrays = [pickle.PickleBuffer(bytearray(each)) for each in contents]
        pickle.Pickler(file, 5, buffer_callback=file.stays_inside).dump(arrays)
        *pieces, last = packing.in_pieces(file.parts(pickle.dumps("first")))
    assert {len(piece) for piece in pieces} <= {32} and len(last) < 32
    whole = b"".join([*pieces, last])
    file, outside = packing.unpack(whole)
    assert pickle.load(file) == "first"
    assert [bytes(each) for each in pickle.load(file, buffers=outside)] == contents
    assert len(outside) == sum(len(each) >= 20 for each in contents)
    for array in outside:
        assert not array.readonly and bytes(array) in {
            whole[at : at + len(array)] for at in range(0, 999, 64)
        }


def test_stored_arrays_of_version_1_open_and_a_file_that_was_cut_is_refused(tmp_path):
    stored = (b"\0arrays1" + struct.pack("!3Q", 2, 4, 3) + b"\x80\x05\x97.").ljust(64, b"\0") + b"abc"
    for rank, data in enumerate([stored, stored[:-1], b""]):
        ValueWriter(tmp_path).write(0, rank, data, is_last=True)
    assert stored_value(tmp_path, 0, 0) == b"abc"
    with pytest.raises(LaunchError, match="has 66 bytes, and should have 67"):
        stored_value(tmp_path, 0, 1)
    with pytest.raises(LaunchError, match="cannot be loaded"):
        stored_value(tmp_path, 0, 2)


def test_a_parcel_has_no_name_and_keeps_off_a_disk_that_it_would_fill(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for size, place in ((1, str(tmp_path)), (1 << 60, "/memfd:")):
        with contextlib.closing(Parcel.with_room_for(size)) as parcel:
            assert os.readlink(f"/proc/self/fd/{parcel.descriptor}").startswith(place)
            assert os.fstat(parcel.descriptor).st_nlink == 0


def test_a_hatch_gives_each_ticket_its_parcel_and_says_when_it_is_full():
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    with contextlib.closing(Hatch(ours)) as near, contextlib.closing(Hatch(theirs)) as far:
        tickets = []
        while ticket := near.put(Parcel.of([b"%9d" % len(tickets)], 9)):
            tickets.append(ticket)
        assert [int(far.take(ticket).read(0, 9)) for ticket in tickets[::-1]] == [*range(len(tickets))][::-1]
        assert len(tickets) > 1


def upload(rate_at, seconds):
    """Over a line with a queue, in steps of 10 ms. Gives the age of the agent's newest packet at each."""
    sender, agent, throttle = Channel(Spool()), Channel(Spool(), hears_a_throttle=True), Throttle(beat=1)
    line, ages = collections.deque(), []
    for step in range(seconds * 100):
        now = step / 100
        sender.window, sender.packet_bytes = throttle.window, throttle.packet_bytes
        while sender.outbox.end - sender.acknowledged < sender.window:
            sender.send({}, bytes(sender.packet_bytes))
        while packet := sender.packet(now):
            line.append(memoryview(packet))
            throttle.sent(sender.sent, sender.acknowledged, now)
        if line:
            agent.feed(line[0][: (size := rate_at(now) // 100)])
            line[0] = line[0][size:]
            line[0] or line.popleft()
        sender.feed(agent.packet(now, even_if_empty=step % 100 == 0))
        throttle.heard(sender.acknowledged, now)
        ages.append(now - (agent.peer_clock or 0))
    return ages, throttle, agent.received


@pytest.mark.parametrize("rate", [40_000, 400_000])
def test_an_upload_fills_a_slow_line_and_still_renews_the_lease(rate):
    ages, throttle, received = upload(lambda now: rate, 40)
    assert max(ages) < 8 and max(ages[-1000:]) < 4
    assert received > 0.8 * 40 * rate and throttle.jammed_since(40) is None


def test_a_fast_line_gets_the_whole_window_and_one_that_slows_down_is_seen_to_be_jammed():
    assert upload(lambda now: 20_000_000, 1)[1].window == WINDOW_BYTES
    assert upload(lambda now: 20_000_000 if now < 1 else 10_000, 7)[1].jammed_since(7) <= 1


def test_an_upload_that_was_held_up_renews_the_lease_only_from_when_it_was_sent():
    sender, lease, loop = Channel(Spool()), mock.Mock(**{"hearing.return_value": None}), mock.Mock()
    loop.scratch = memoryview(bytearray(1 << 16))
    sender.send({}, bytes(1 << 20))
    sender.packet_bytes = 40_000
    uplink, (ours, theirs) = Uplink(loop, lease, None, print, print), socket.socketpair()
    with ours, theirs:
        uplink.connect(os.dup(theirs.fileno()), os.dup(theirs.fileno()))
        ours.sendall(sender.packet(7.0))
        loop.on_readable.call_args.args[1]()
        uplink.disconnect()
    assert lease.heard.call_args.args[0] == 7.0


def test_only_a_long_transfer_is_spoken_of_and_ever_less_often():
    meter = Meter("sending")
    assert [meter.note("a", done, 2, now) for done, now in ((1, 0), (2, 1), (1, 50), (2, 51))] == [None] * 4
    meter.note("b", 0, 1000, 100)
    said = {now: text for now in range(100, 200) if (text := meter.note("a", now - 100, 1000, now))}
    assert list(said) == [102, 104, 106, 109, 114, 121, 132, 148, 172]
    assert said[104].startswith("sending: 4 B") and said[104].endswith("/s")
