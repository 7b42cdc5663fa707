"""A detached job's journal, with no sockets: whoever listens gets the whole story, and little is kept."""

import collections
import random
import tempfile

import pytest

from launchlib.agent import journal
from launchlib.agent.journal import Journal
from launchlib.protocol import spool, wire
from launchlib.protocol.reports import HostNews, Skipped, Started, Wrote
from launchlib.protocol.spool import Spool
from launchlib.protocol.wire import Channel


@pytest.fixture(autouse=True)
def _tiny_limits(monkeypatch):
    for module, name, size in [
        (wire, "PACKET_BYTES", 90),
        (wire, "WINDOW_BYTES", 400),
        (spool, "MEMORY_BYTES", 700),
        (spool, "FILE_BYTES", 1000),
        (journal, "_TAIL_BYTES", 20),
        (journal, "_PIECE_BYTES", 70),
    ]:
        monkeypatch.setattr(module, name, size)


class Controller:
    """Passes over what the ``logs`` of an earlier one hold, and checks it."""

    def __init__(self, logs):
        self.channel, self.logs = Channel(Spool()), logs
        self.heard, self.tails, self.started = collections.Counter(), {}, []

    def listen(self, agent, packets):
        for _ in range(packets):
            for parts in self.channel.feed(agent.packet(0, even_if_empty=True)):
                self._hear(HostNews.from_parts(*parts))
            agent.feed(self.channel.packet(0, even_if_empty=True))

    def _hear(self, news):
        if isinstance(news, Started):
            self.started.append(news.pid)
            return
        log, start = self.logs[news.rank], self.heard[news.rank]
        self.heard[news.rank] += news.size if isinstance(news, Skipped) else len(news.blob)
        assert start <= len(log), "the logs have a gap"
        assert news.blob.startswith(log[start : start + len(news.blob)])
        log += news.blob[len(log) - start :]
        self.tails[news.rank] = self.tails.get(news.rank, b"") + news.blob


def wrote(rank, data):
    return Wrote(run="run", role="worker", rank=rank, stream="stdout", blob=data).taken_apart()


@pytest.mark.parametrize("seed", range(4))
def test_the_logs_stay_whole_whoever_comes_and_goes(tmp_path, seed):
    for story in range(25):
        dice, path = random.Random(25 * seed + story), str(tmp_path / str(story))
        agent, controller = Channel(Journal(path)), Controller([bytearray(), bytearray()])
        said, started = [b"", b""], []
        for step in range(80):
            match dice.choice("wwwwslllffnkr"):
                case "w":
                    rank, data = dice.randrange(2), dice.randbytes(dice.randrange(1, 60))
                    said[rank] += data
                    agent.send(*wrote(rank, data))
                case "s":
                    started.append(step)
                    agent.send(*Started(run="run", role="worker", rank=0, pid=step).taken_apart())
                case "l":
                    controller.listen(agent, dice.randrange(8))
                case "f":
                    agent.outbox.forget(dice.randint(0, controller.channel.received))
                case "n":
                    controller = Controller(controller.logs)
                    agent.outbox.start_over()
                    agent.meet_new_peer(0)
                    agent.reconnected()
                case "k":
                    assert agent.outbox.keep()
                    agent.outbox.close()
                    agent = Channel(Journal(path))
                case "r":
                    agent.reconnected()
        controller.listen(agent, agent.outbox.end // wire.PACKET_BYTES + 3)
        agent.outbox.close()
        assert (controller.logs, controller.started) == (said, started)
        assert all(controller.tails.get(rank, b"").endswith(said[rank][-20:]) for rank in range(2))


def test_what_is_logged_takes_no_room(tmp_path):
    agent, controller = Channel(Journal(str(tmp_path / "journal"))), Controller([bytearray()])
    for _ in range(500):
        agent.send(*wrote(0, bytes(100)))
        controller.listen(agent, 3)
        agent.outbox.forget(controller.channel.received)
    assert agent.outbox.keep() and (tmp_path / "journal").stat().st_size < 300


def test_with_no_disk_it_makes_room_before_the_next_acknowledgement(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    agent, controller = Channel(Journal(str(tmp_path / "gone/journal"))), Controller([bytearray()])
    for _ in range(100):
        agent.send(*wrote(0, b"x"))
        assert not agent.outbox.full, "output would be dropped, though the controller keeps up"
        controller.listen(agent, 2)
    assert not agent.outbox.keep()
