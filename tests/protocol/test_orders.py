"""The conversations with and on the hosts."""

import json
import marshal

import pytest
from support import faults, wait_until

from launchlib import HostError, Job, Launcher
from launchlib.agent import files_in, files_out, job_folder, login, main, uv_store  # noqa: F401 - handlers
from launchlib.protocol import keeper, orders, rank, reports
from launchlib.protocol.message import local_frame
from launchlib.protocol.wire import Decoder


def kinds_of(conversation):
    return [kind for kind in conversation.kinds.values() if not kind.__subclasses__()]


@pytest.mark.parametrize("conversation", [orders.Order, keeper.ToKeeper])
def test_every_order_has_a_handler_of_its_own(conversation):
    assert kinds_of(conversation)
    assert [kind for kind in kinds_of(conversation) if "handle" not in vars(kind)] == []


def test_only_these_orders_go_to_an_agent_of_version_1():
    known = {kind.op for kind in kinds_of(orders.Order) if kind().is_in_version_1}
    assert known == {"let_go", "detach", "leave", "daemon", "release", "signal", "stacks", "stop", "close"}


def test_a_report_of_version_1_is_read_and_one_of_a_later_version_is_of_no_kind():
    old = '{"op":"raised","run":"r","role":"worker","rank":1,"at":2.5,"stopped":false,"traceback":"T"}'
    news = reports.HostNews.from_parts(json.loads(old), b"pickle")
    assert isinstance(news, reports.Raised)
    assert (news.rank, news.traceback, news.blob, news.exposed) == (1, "T", b"pickle", ())
    assert type(reports.HostNews.from_parts({"op": "Later"})) is reports.HostNews


@pytest.mark.parametrize("value", [None, [1], {"a": 1, "blob": b"\xff"}, {"blob": b""}, {"blob": "10.0.0.2"}])
def test_an_answer_arrives_as_it_was_given(value):
    fields, blob = reports.Answered.of("7", value).taken_apart()
    assert reports.HostNews.from_parts(json.loads(json.dumps(fields)), blob).value == value


def test_a_local_message_keeps_its_fields_and_its_blob():
    [parts] = Decoder(marshal.loads).feed(local_frame(rank.Uncaught(pid=3, traceback="\udcff", blob=b"\0")))
    message = rank.ToAgent.from_parts(*parts)
    assert (type(message), message.pid, message.traceback, message.blob) == (
        rank.Uncaught,
        3,
        "\udcff",
        b"\0",
    )


def test_a_newer_agent_is_refused_and_left_as_it_is(network):
    host = network.hosts[0]
    launcher = Launcher("node0:1", ssh=network.ssh, via="direct", backend=None)
    with launcher.start("sleep 600", detach=True) as job:
        job_id = job.id
    controller = faults.controller_pid()
    faults.kill(controller)
    wait_until(lambda: faults.controller_pid() is None)
    [folder] = host.disk.litter()
    newer = host.disk(folder / f"version-{orders.VERSION + 1}")
    newer.touch()
    with pytest.raises(HostError, match="started by a newer launchlib, and is left as it is"):
        Job.attach(job_id)
    newer.unlink()
    with Job.attach(job_id) as job:
        assert [stack.rank for stack in job.stacks()] == [0]
        job.stop()
