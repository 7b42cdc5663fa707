"""Reading a rank's record of collectives must not harm the rank, or tell of what is over."""

import os
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout
from types import SimpleNamespace

import pytest

from launchlib import Launcher
from launchlib.agent.stack import StackRequest
from launchlib.protocol.rank import HasCollectives
from launchlib.rank import recorder


class Group:
    def __init__(self, entries):
        self._launchlib_entries = entries


def world_of(group):
    world = SimpleNamespace(pg_names={group: "0"}, pg_group_ranks={})
    return SimpleNamespace(_world=world, get_world_size=lambda: 2, get_rank=lambda: 0)


def open_for_a_minute(group):
    return {
        "process_group": (group, ""),
        "time_created_ns": time.time_ns() - 60 * 10**9,
        "retired": False,
        "state": "scheduled",
    }


@pytest.mark.parametrize("question", ["collectives", "longest_wait"])
def test_python_does_not_end_while_the_reader_holds_a_destroyed_group(question, monkeypatch):
    """The group's destructor would run in the reader's thread, and abort the process."""
    monkeypatch.setattr(recorder, "_dumps", lambda **_: ())
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace())
    is_reading, may_go_on = threading.Event(), threading.Event()
    c10d = world_of(Group(lambda: is_reading.set() or (may_go_on.wait(30) and [])))
    group, reader = weakref.ref(*c10d._world.pg_names), recorder.Recorder(c10d)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(getattr(reader, question))
        assert is_reading.wait(30)
        c10d._world.pg_names.clear()
        left_at_exit = pool.submit(lambda: reader.close() or group())
        try:
            with pytest.raises(FutureTimeout):
                left_at_exit.result(0.05)
        finally:
            may_go_on.set()
        assert left_at_exit.result() is None
    c10d._world.pg_names[Group(lambda: [open_for_a_minute("0")])] = "0"
    assert not getattr(reader, question)()


@pytest.mark.parametrize(("group", "is_a_wait"), [("0", True), ("destroyed", False)])
def test_what_a_destroyed_group_left_open_is_no_wait(group, is_a_wait, monkeypatch):
    monkeypatch.setattr(recorder, "_dumps", lambda **_: [{"entries": [open_for_a_minute(group)]}])
    assert (recorder.Recorder(world_of(Group(list))).longest_wait() >= 60) == is_a_wait


def test_a_late_answer_is_not_taken_for_the_next_questions(tmp_path):
    questions = []
    watcher = SimpleNamespace(closed=False, send=questions.append)
    _, request = (StackRequest(os.getpid(), str(tmp_path / "dump"), watcher) for _ in range(2))
    for question, expected in zip(questions, (None, []), strict=True):
        request.hear(HasCollectives(asked_at=question.asked_at, collectives=[]))
        assert request.collectives == expected


def test_reading_the_record_of_a_cold_rank_imports_nothing():
    """A warm rank may have torch's compiler already, whose import takes longer than a diagnosis may."""
    with Launcher("localhost:1", via="direct", backend="gloo", warm=False, echo=False).session() as session:
        session.execute("import sys, torch; torch.distributed.all_reduce(torch.ones(1))")
        [[last]] = [stack.collectives for stack in session.stacks()]
        assert (last.name, last.frames[-1].function) == ("all_reduce", "all_reduce")
        assert session.execute("'torch._inductor' in sys.modules") == [False]
