"""The codec and the resumable channel, with no sockets."""

import contextlib
import json
import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchlib.protocol import spool, wire
from launchlib.protocol.message import frame
from launchlib.protocol.spool import Spool
from launchlib.protocol.wire import Channel, Decoder, WireError, to_json

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)
messages = st.tuples(
    st.dictionaries(st.text(max_size=3), st.text(max_size=5) | st.integers(), max_size=2),
    st.binary(max_size=90) | st.just(wire._MAGIC * 9),
)


@pytest.fixture(scope="module", autouse=True)
def _tiny_limits():
    """So that small examples fill packets, the window and the memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "PACKET_BYTES", 40)
        patch.setattr(wire, "WINDOW_BYTES", 120)
        patch.setattr(spool, "MEMORY_BYTES", 100)
        patch.setattr(spool, "FILE_BYTES", 150)
        yield


@contextlib.contextmanager
def channel():
    with contextlib.closing(Spool()) as outbox:
        yield Channel(outbox)


def pump(sender, receiver):
    """What the receiver gets over a sound connection."""
    received = []
    for _ in range(sender.outbox.end // wire.PACKET_BYTES + 3):
        received += receiver.feed(sender.packet(0.0, even_if_empty=True))
        sender.feed(receiver.packet(0.0, even_if_empty=True))
    return received


def packets_of(sent):
    with channel() as sender:
        for message in sent:
            sender.send(*message)
        return list(iter(lambda: sender.packet(1.0), b""))


SAMPLE = [({"op": "a"}, b"\0" * 40), ({}, b""), ({"é": "\udcff"}, wire._MAGIC)]


@quick
@given(st.lists(messages, max_size=3))
def test_frames_survive_every_split(sent):
    data = b"".join(frame(to_json(message), blob) for message, blob in sent)
    for cut in range(len(data) + 1):
        decoder = Decoder(json.loads)
        assert decoder.feed(data[:cut]) + decoder.feed(data[cut:]) == sent


def test_packets_survive_every_pair_of_splits():
    data = b"".join(packets_of(SAMPLE))
    for first in range(len(data)):
        for second in range(first, len(data)):
            with channel() as receiver:
                parts = data[:first], data[first:second], data[second:]
                assert [message for part in parts for message in receiver.feed(part)] == SAMPLE


@quick
@given(
    st.lists(st.binary(max_size=60).filter(lambda noise: wire._MAGIC not in noise), min_size=4, max_size=4)
)
def test_noise_between_packets_is_skipped(noise):
    data = b"".join(junk + packet for junk, packet in zip(noise, packets_of(SAMPLE), strict=False))
    with channel() as receiver:
        assert [message for byte in data for message in receiver.feed(bytes([byte]))] == SAMPLE


@quick
@given(st.lists(st.binary(max_size=40) | st.sampled_from([wire._MAGIC, bytes(24), *[b"\0\0\0\1"] * 2])))
def test_garbage_gives_no_message_and_no_other_error(pieces):
    with channel() as receiver, contextlib.suppress(WireError):
        assert [message for piece in pieces for message in receiver.feed(piece)] == []


def test_damage_anywhere_is_never_believed_and_a_new_connection_mends_it():
    data = b"".join(packets_of(SAMPLE))
    for position in range(len(data)):
        before, after = data[:position], data[position + 1 :]
        for damaged in (bytes([data[position] ^ 8]), b"", b"noise" + data[position : position + 1]):
            with channel() as receiver:
                received = []
                with contextlib.suppress(WireError):
                    received = receiver.feed(before + damaged + after)
                assert receiver.peer_clock in (None, 1.0)
                receiver.reconnected()
                assert received + receiver.feed(data) == SAMPLE


steps = st.one_of(
    st.tuples(st.just("send"), st.integers(0, 1), messages),
    st.tuples(st.just("write"), st.integers(0, 1), st.booleans()),
    st.tuples(st.just("read"), st.integers(0, 1), st.integers(1, 200)),
    st.tuples(st.just("break"), st.just(0), st.none()),
)


@quick
@given(st.lists(steps, min_size=20, max_size=80))
def test_each_message_arrives_once_and_in_order_however_connections_break(script):
    with channel() as left, channel() as right:
        ends, in_flight, sent, received = [left, right], [b"", b""], [[], []], [[], []]
        for action, side, value in [*script, ("break", 0, None)]:
            if action == "send":
                ends[side].send(*value)
                sent[side].append(value)
            elif action == "write":
                in_flight[side] += ends[side].packet(0.0, even_if_empty=value)
            elif action == "read":
                received[side] += ends[1 - side].feed(in_flight[side][:value])
                in_flight[side] = in_flight[side][value:]
            else:
                in_flight = [b"", b""]
                left.reconnected()
                right.reconnected()
        for _ in range((left.outbox.end + right.outbox.end) // wire.PACKET_BYTES + 3):
            for side in (0, 1):
                received[side] += ends[1 - side].feed(ends[side].packet(0.0, even_if_empty=True))
        assert received == sent
        assert left.backlog == right.backlog == 0


def test_a_silent_peer_is_sent_no_more_than_the_window():
    packets = packets_of([({}, bytes(1000))])
    assert len(packets) == wire.WINDOW_BYTES // wire.PACKET_BYTES


@quick
@given(st.lists(st.binary(max_size=90) | st.integers(0, 200), max_size=60))
def test_a_spool_gives_back_what_it_got_and_frees_what_was_read(script):
    whole = b""
    with contextlib.closing(Spool()) as queue:
        for step in script:
            if isinstance(step, bytes):
                queue.append(step)
                whole += step
            else:
                queue.release(min(queue.start + step, queue.end))
            assert queue.read(queue.start, len(whole)) == whole[queue.start :]
            on_disk = sum(os.fstat(file).st_size for _, file in queue._files)
            assert on_disk <= queue.end - queue.start + spool.FILE_BYTES + spool.MEMORY_BYTES + 90


def test_a_spool_is_full_by_what_waits_and_not_by_what_has_passed():
    with contextlib.closing(Spool(limit=1000)) as queue:
        for _ in range(100):
            queue.append(bytes(90))
            queue.release(max(0, queue.end - 900))
            assert not queue.full
        queue.append(bytes(101))
        assert queue.full


def test_what_is_not_accepted_is_not_acknowledged():
    with channel() as sender, channel() as receiver:
        sender.send({}, bytes(1000))
        receiver.accepts_until = 200
        assert pump(sender, receiver) == [] and receiver.received == 200 + wire.WINDOW_BYTES
        receiver.accepts_until = 2000
        assert pump(sender, receiver) == [({}, bytes(1000))]


@pytest.mark.parametrize("seed", range(10))
def test_a_spool_reads_like_one_string_of_bytes(seed, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 200)
    monkeypatch.setattr(spool, "FILE_BYTES", 500)
    monkeypatch.setattr(spool, "_PIECE_BYTES", 16)
    chance, queue, whole = random.Random(seed), spool.Spool(), b""
    for _ in range(300):
        queue.append(data := chance.randbytes(chance.choice([0, 1, 5, 16, 70])))
        whole += data
        if chance.random() < 0.2:
            queue.release(chance.randint(queue.start, queue.end))
        offset, size = chance.randint(queue.start, queue.end), chance.choice([0, 1, 30, 1000])
        assert (queue.end, queue.read(offset, size)) == (len(whole), whole[offset : offset + size])
    queue.close()
