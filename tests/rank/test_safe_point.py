"""Interrupts of training that does not call should_stop(), with real DDP and FSDP2."""

import random
import runpy
import signal
import sys
import threading
from pathlib import Path

import pytest
from support import wait_until

from launchlib import JobFailed, JobTimeout, Launcher, Policy
from launchlib.client.training import TrainingWatch
from launchlib.protocol.stopmark import SAFE_POINT

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "interrupts.py"))
is_whole = BENCHMARK["is_whole"]
LOCAL = Launcher("localhost:2", via="direct", backend="gloo", policy=Policy(grace=5))
PRELUDE = f"""{BENCHMARK["TRAINING"]}
import signal, time
model, twin, rank = Trainee("ddp"), Trainee("ddp"), dist.get_rank()
"""


@pytest.fixture(scope="module")
def cluster():
    with LOCAL.connect() as cluster:
        yield cluster


@pytest.fixture
def session(cluster):
    with cluster.session() as session:
        session.execute(PRELUDE)
        yield session


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def run_until_all_printed(session, source):
    waiting = {0, 1}

    def on_output(event):
        if event.rank in waiting and b"!" in event.data:
            waiting.remove(event.rank)
            waiting or ctrl_c()

    with pytest.raises(KeyboardInterrupt):
        session.execute(source, on_output=on_output)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_model_trains_on_as_if_it_had_never_been_interrupted(session, kind):
    chance = random.Random(4)
    counts, _ = BENCHMARK["try_often"](session, kind, [chance.uniform(0, 0.05) for _ in range(5)])
    assert counts == {"whole": 5}


def test_a_timeout_stops_between_steps_too(session):
    session.execute("model.train_to(1)")
    with pytest.raises(JobTimeout, match="still usable"):
        session.execute("model.train_to(1e9)", timeout=0.2)
    assert is_whole(session)


def test_an_evaluation_on_one_rank_is_no_safe_point(session):
    source = """
while True:
    model.train_to(len(model.losses) + 1)
    if not rank:
        with torch.no_grad():
            model.model.module(nn.Identity()(torch.ones(8)))
    dist.barrier()
    print("!")
"""
    run_until_all_printed(session, source)
    assert is_whole(session)


def test_a_compiled_loop_stops_after_a_step_and_a_handler_of_the_users_is_called_there(session, capfd):
    source = """
weight = torch.ones(2, requires_grad=True)
optimizer, seen, steps = torch.optim.SGD([weight], lr=0.1), [], 0
loss_of = torch.compile(lambda: weight.square().sum(), backend="eager", fullgraph=True)
signal.signal(signal.SIGINT, lambda *_: seen.append(steps))
while not seen:
    loss_of().backward()
    dist.all_reduce(weight.grad)
    optimizer.step()
    steps += 1
    print("!")
optimizer.step()
torch.compile(optimizer.step, backend="eager")()
"""
    run_until_all_printed(session, source)
    wait_until(lambda: session.is_usable)
    first, second = session.execute("seen[0]")
    assert first == second
    assert "spoiled" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("hook", "part"),
    [
        ("model.model.module.register_forward_hook(nap)", "a forward pass"),
        ("model.model.module[4].bias.register_hook(nap)", "a backward pass"),
        ("model.optimizer.register_step_pre_hook(nap)", "the optimizer"),
        ("model.optimizer.step = nap", "the loop"),
    ],
)
def test_with_no_safe_point_it_says_where_even_if_the_code_catches_the_interrupt(session, capfd, hook, part):
    session.execute(f"def nap(*_): print('!'); time.sleep(1000)\n{hook};")
    run_until_all_printed(session, "try: model.train_to(1)\nexcept KeyboardInterrupt: pass")
    wait_until(lambda: session.is_usable)
    session.execute("1")
    session.execute("2")
    said = capfd.readouterr().err
    assert said.count("may be spoiled") == 1
    assert f"ranks 0-1 in {part} before the first step" in said


def test_a_cell_that_does_not_train_gets_no_warning(session, capfd):
    run_until_all_printed(session, "print('!'); time.sleep(1000)")
    wait_until(lambda: session.is_usable)
    session.execute("1")
    assert "spoiled" not in capfd.readouterr().err


def test_a_rank_that_fails_in_a_step_leaves_the_others_in_doubt(session):
    source = "model.optimizer.register_step_pre_hook(lambda *_: 1 / rank and time.sleep(1000))"
    with pytest.raises(JobFailed, match=r"(?s)ZeroDivisionError.*may be spoiled.*rank 1 in the optimizer"):
        session.execute(f"{source}; model.train_to(1)")


def test_a_silent_host_is_waited_for(network, capsys, monkeypatch):
    host, write = network.hosts[1], sys.stderr.write

    def heal_when_told(text):
        if "waiting for a silent host" in text:
            host.heal()
        return write(text)

    def on_output(_):
        if not cuts:
            cuts.append(host.cut(management_only=True))
            ctrl_c()

    cuts = []
    monkeypatch.setattr(sys.stderr, "write", heal_when_told)
    with LOCAL.replace(hosts=network.hostset(1, count=2), ssh=network.ssh).session() as session:
        session.execute(f"{PRELUDE}model.optimizer.register_step_pre_hook(lambda *_: time.sleep(0.2));")
        with pytest.raises(KeyboardInterrupt):
            session.execute("model.train_to(1); print(); model.train_to(1e9)", on_output=on_output)
        assert "waiting for a silent host" in capsys.readouterr().err
        assert is_whole(session)


def test_patience_follows_the_length_of_a_step():
    watch = TrainingWatch()
    assert [watch.patience(steps, 100) for steps in (0, 1, 10, 1000)] == [0, 60, 30, 5]
    watch.record(0, 25, None, 100)
    watch.begin_call(200)
    assert watch.patience(0, 201) == 12


@pytest.mark.parametrize(
    ("ends", "words"),
    [
        ([(3, SAFE_POINT), (3, None)], None),
        ([(3, None), (4, None)], None),
        ([(3, SAFE_POINT), (2, None)], "rank 0 after step 3; rank 1 after step 2."),
        ([(3, SAFE_POINT), (3, "the loop")], "rank 0 after step 3; rank 1 in the loop after step 3."),
    ],
)
def test_only_safe_stops_after_the_same_step_leave_no_doubt(ends, words):
    watch = TrainingWatch()
    for rank, (steps, stopped_in) in enumerate(ends):
        watch.record(rank, steps, stopped_in, 1)
    doubt = watch.take_doubt()
    assert words in doubt if words else doubt is None
