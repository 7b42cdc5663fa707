"""log_metrics and should_stop, from the rank to the caller."""

import asyncio
import itertools
import json
import logging
import math
import os
import random
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
from support import alive, faults, wait_until

import launchlib
from launchlib import Job, Launcher, Metrics, Output, Policy, SpecError, log_metrics, should_stop
from launchlib.agent.output import MetricsPipe
from launchlib.client.inbox import Inbox
from launchlib.display.echo import Silence
from launchlib.jobstore.logs import unpack
from launchlib.protocol.control import TOO_FAR_BEHIND
from launchlib.protocol.stopmark import StopMark

LAUNCHER = Launcher("localhost:2", via="direct", backend=None, echo=False)
ONE = LAUNCHER.replace(hosts="localhost:1")
LISTENS = """
import itertools, os, time
for step in itertools.count():
    log_metrics(step=step)
    if should_stop():
        break
    time.sleep(0.002 * int(os.environ["RANK"]) + 0.001)
assert should_stop()
print(step)
"""


def python(source):
    return ["python", "-c", f"from launchlib import log_metrics, should_stop\n{source}"]


def values(metrics, rank=0):
    return [event.values for event in metrics if event.rank == rank]


def test_outside_a_job_nothing_happens():
    assert log_metrics(loss=1, name="text") is None
    assert should_stop() is False


def test_a_script_logs_and_stops_on_hosts_without_launchlib(network):
    launcher = Launcher(network.hostset(2, count=2), ssh=network.ssh, via="direct", backend=None, echo=False)
    with launcher.start(
        python(f"import launchlib; assert launchlib.__spec__.origin is None\n{LISTENS}")
    ) as job:
        wait_until(lambda: len({event.rank for event in job.metrics(follow=False)}) == 4)
        assert job.request_stop()
        result = job.wait()
    [last] = {int(result.stdout(rank)) for rank in range(4)}
    assert values(result.metrics, 3) == [{"step": step} for step in range(last + 1)]
    assert {event.host for event in result.metrics} == {"node0", "node1"}
    assert result.notices[-1] == "the ranks were asked to stop"


def test_a_function_and_a_spawned_child_need_no_launchlib(network):
    def train():
        log_metrics(by_name=1)
        launchlib.log_metrics(by_module=2)
        return should_stop()

    script = f"{network.hosts[0].home}/train.py"
    network.hosts[0].write(
        script,
        "import multiprocessing\nfrom launchlib import Launcher, log_metrics\nlog_metrics(imported=1)\n"
        "if __name__ == '__main__':\n"
        "    child = multiprocessing.get_context('spawn').Process(target=print, args=['spawned'])\n"
        "    child.start(); child.join()\n",
    )
    launcher = Launcher(network.hostset(1, count=1), ssh=network.ssh, via="direct", backend=None, echo=False)
    with launcher.connect() as cluster, cluster.session() as session:
        assert session.call(train) == [False]
        assert values(session.metrics()) == [{"by_name": 1}, {"by_module": 2}]
        result = cluster.run(["python", script])
    assert (result.stdout(), values(result.metrics)) == ("spawned\n", [{"imported": 1}])


def test_what_is_no_number_is_left_out_with_one_warning():
    source = """
import decimal, fractions, numpy
for _ in range(2):
    log_metrics(nan=float("nan"), inf=-float("inf"), yes=True, large=10**30, **{"é\\n<b>": numpy.float32(2)})
    log_metrics(a=numpy.array([3]), b=decimal.Decimal("0.5"), c=fractions.Fraction(1, 4), text="1", no=None)
    log_metrics(many=numpy.zeros(2), complex=1j, huge=10**5000)
    log_metrics(**{"x" * 70_000: 1})
"""
    with pytest.warns(RuntimeWarning) as caught:
        result = LAUNCHER.run(python(source))
    first, second, *again = values(result.metrics)
    assert math.isnan(first.pop("nan"))
    assert first == {"inf": -math.inf, "yes": 1, "large": 1e30, "é\n<b>": 2.0}
    assert (second, len(again)) == ({"a": 3, "b": 0.5, "c": 0.25}, 2)
    assert len(caught) == 6
    assert "log_metrics left out 'text': this str is not one number" in result.notices


def test_values_can_come_as_a_mapping_which_is_left_as_it_was():
    source = """
logs = {"train/loss": 0.5, "step": 0, (1, 2): 3, 4: None}
log_metrics(logs, step=1, values=2)
assert len(logs) == 4 and logs["step"] == 0
"""
    with pytest.warns(RuntimeWarning, match="left out '4'"):
        result = ONE.run(python(source))
    assert values(result.metrics) == [{"train/loss": 0.5, "step": 1, "(1, 2)": 3, "values": 2}]


def test_a_host_that_had_no_room_joins_no_halves_of_two_lines():
    uplink = mock.Mock(is_full=False)
    pipe = MetricsPipe(uplink, bytes)
    pieces = [b'[1,{"a":1}]\n[2,{"a":2', b'2}]\n[3,{"a":3', b'3}]\n[4,{"a":4}]\n']
    for piece, uplink.is_full in zip(pieces, [False, True, False], strict=True):
        os.write(pipe.write_end, piece)
        pipe.drain()
    pipe.close()
    os.close(pipe.write_end)
    sent = b"".join(call.args[0] for call in uplink.send.call_args_list)
    assert values(unpack(Output(0, "host", "worker", 0, "metrics", sent))) == [{"a": 1}, {"a": 4}]


def test_a_session_holds_only_so_many_points_for_a_view_that_is_behind():
    inbox, point = Inbox(Silence()), Metrics(0, "host", "worker", 0, {"loss": 1})
    inbox.is_in_call = True
    for _ in range(150_000):
        inbox.show(point)
    *points, last = (inbox.take(0) for _ in range(inbox.waiting))
    assert (len(points), last.text) == (100_000, TOO_FAR_BEHIND)


def test_what_was_logged_outlives_a_killed_rank_and_is_no_output():
    source = "import os; print('last words', flush=True); log_metrics(loss=7); os.kill(os.getpid(), 9)"
    result = ONE.run(python(source), check=False)
    assert values(result.metrics) == [{"loss": 7}]
    assert result.metrics[0].to_dict() == {
        "time": pytest.approx(time.time(), abs=60), "attempt": 0, "role": "worker", "rank": 0, "loss": 7
    }  # fmt: skip
    assert "loss" not in str(result.error())


def test_a_flood_never_waits_for_the_agent_and_says_what_it_lost():
    source = """
import os, signal
log_metrics(step=-1)
agent = int(open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[1])
os.kill(agent, signal.SIGSTOP)
for step in range(2000):
    log_metrics(step=step, **{"x" * 10_000: 0})
os.kill(agent, signal.SIGCONT)
"""
    with pytest.warns(RuntimeWarning, match="some were dropped; log less often"):
        steps = [event.values["step"] for event in ONE.run(python(source)).metrics]
    assert 1600 < len(steps) < 2000
    assert steps == list(range(-1, len(steps) - 1))


def test_metrics_count_as_signs_of_life():
    source = "import time\nfor step in range(25): log_metrics(step=step); time.sleep(0.1)"
    assert ONE.replace(policy=Policy(stall_timeout=2)).run(python(source)).ok


def test_ranks_in_collectives_stop_at_the_same_call():
    def train():
        import torch

        step, total = 0, torch.zeros(1, requires_grad=True)
        while not should_stop():
            torch.distributed.all_reduce(torch.ones(1))
            log_metrics(step=(step := step + 1), total=total + step)
        return step

    def ask(live, known):
        wait_until(lambda: len(session.metrics()) > known + 20)
        live.job.request_stop()

    with LAUNCHER.replace(backend="gloo").session() as session:
        for _ in range(5):  # And each call begins unasked.
            asker = threading.Thread(target=ask, args=[session._live, len(session.metrics())])
            asker.start()
            first, second = session.call(train)
            asker.join()
            assert first == second > 5
        assert values(session.metrics())[-1] == {"step": first, "total": float(first)}


@pytest.mark.parametrize("seed", range(10))
def test_ranks_that_race_their_agent_agree(tmp_path, seed):
    paths, stopped, chance = [str(tmp_path / str(n)) for n in range(3)], [], random.Random(seed)

    def rank(mark):
        calls = 1
        while not mark.count_call():
            calls += 1
        stopped.append(calls)
        mark.close()

    marks, threads = (
        [*map(StopMark, paths)],
        [threading.Thread(target=rank, args=[StopMark(p)]) for p in paths],
    )
    for thread in threads:
        thread.start()
    for gives_up in (True, False):
        counts = [time.sleep(chance.random() / 1000) or mark.hold() for mark in marks]
        for mark in marks:
            mark.release(0 if gives_up else max(counts) + 1)
    for thread, mark in zip(threads, marks, strict=True):
        thread.join()
        mark.close()
    assert stopped == [max(counts) + 1] * 3


def test_a_request_holds_for_code_that_listens_later_and_for_the_next_attempt(tmp_path):
    source = f"""
import os, time
while not os.path.exists({str(tmp_path / "go")!r}):
    time.sleep(0.01)
if os.environ["LAUNCHLIB_ATTEMPT"] == "0":
    print(should_stop())
    raise SystemExit(1)
{LISTENS}"""
    with ONE.replace(policy=Policy(restarts=1)).start(python(source)) as job:
        assert job.request_stop() is False
        (tmp_path / "go").touch()
        result = job.wait(60)
    assert (result.stdout(attempt=0), result.attempts) == ("True\n", 2)
    assert job.request_stop() is False


def test_a_schedulers_warning_to_one_rank_asks_all():
    with LAUNCHER.start(python(LISTENS)) as job:
        next(event for event in job.metrics() if event.rank == 1 and event.values["step"])  # It listens.
        assert job.signal(signal.SIGUSR1, [1]) == []
        result = job.wait()
    assert result.stdout(0) == result.stdout(1)
    assert result.notices[1:] == ("the ranks were asked to stop because of SIGUSR1",)


def interrupt_when(*conditions):
    def interrupt():
        for condition in conditions:
            wait_until(condition)
            os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=interrupt)
    thread.start()
    return thread


@pytest.mark.filterwarnings("ignore:launchlib. waiting for the ranks")
@pytest.mark.parametrize(
    ("sequel", "state"), [("", "succeeded"), ("log_metrics(late=1); time.sleep(99)", "stopped")]
)
def test_the_first_interrupt_asks_and_the_second_forces(sequel, state):
    def has_logged(name, count):
        return lambda: sum(name in event.values for event in job.metrics(follow=False)) >= count

    job = LAUNCHER.start(python(LISTENS + sequel))
    with pytest.raises(KeyboardInterrupt), job:
        thread = interrupt_when(has_logged("step", 10), *([has_logged("late", 2)] if sequel else []))
        job.wait()
    thread.join()
    assert job.state == state


@pytest.mark.filterwarnings("ignore:launchlib. waiting for the ranks")
def test_an_interrupted_session_call_ends_by_itself():
    with LAUNCHER.session() as session:
        session.execute("from launchlib import log_metrics, should_stop")
        session.execute("for _ in range(1000): should_stop()", [0])  # An earlier call's count is forgotten.
        with pytest.raises(KeyboardInterrupt):
            thread = interrupt_when(lambda: len(session.metrics()) > 10)
            session.execute(LISTENS + "saved = step")
        thread.join()
        first, second = session.pull("saved")
        assert first == second
        assert session.execute("should_stop()") == [False, False]


def test_a_reader_resumes_after_any_event():
    began = time.time()
    result = ONE.run(python("for step in range(3): log_metrics(step=step)\nprint('done')"))
    job = Job.attach(result.id)
    events = list(job.events())
    assert [event for event in events if isinstance(event, Metrics)] == result.metrics
    assert {event.stream for event in events if isinstance(event, Output)} == {"stdout"}
    assert all(began <= event.time <= time.time() for event in events)
    for index, event in enumerate(events, 1):
        assert list(job.events(after=json.loads(json.dumps(event.position)))) == events[index:]
    assert list(job.metrics(after=result.metrics[0].position)) == result.metrics[1:]
    with pytest.raises(SpecError, match="after takes an event's position"):
        job.events(after=events[0])


def test_a_cancelled_async_reader_loses_nothing():
    async def read(job):
        feed, steps, cancelled = job.metrics(), [], 0
        while len(steps) < 30 or not cancelled:
            try:
                steps.append((await asyncio.wait_for(anext(feed), 0.01)).values["step"])
            except asyncio.TimeoutError:
                cancelled += 1
        job.request_stop()
        return steps + [event.values["step"] async for event in feed]

    with ONE.start(python(LISTENS)) as job:
        assert asyncio.run(read(job)) == list(range(int(job.wait().stdout()) + 1))


def test_a_jobs_steps_go_to_the_logger(caplog):
    with caplog.at_level(logging.DEBUG, "launchlib"):
        result = ONE.run([sys.executable, "-c", "print('not logged')"])
    assert [record.levelname for record in caplog.records if record.job == result.id].count("DEBUG") == 2
    assert caplog.messages[-1] == f"job {result.id}, attempt 0: succeeded"
    assert "not logged" not in caplog.text


def test_an_event_waits_for_a_thread_that_is_importing_logging():
    program = """if True:
        import sys, threading
        from launchlib.client.tracker import _log
        from launchlib.jobstore.events import Notice

        def in_mid_import(event, arguments):
            if event == "exec" and "logging" in sys.modules and not listener.ident:
                listener.start()
                listener.join(0.2)  # Enough to fail in, if it does not wait.

        listener = threading.Thread(target=_log, args=["job", Notice("text")])
        assert "logging" not in sys.modules
        sys.addaudithook(in_mid_import)
        import logging
        listener.join()
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_request_waits_for_a_host_that_is_cut_off(network):
    launcher = Launcher(network.hostset(1, count=2), ssh=network.ssh, via="direct", backend=None, echo=False)
    with launcher.start(python(LISTENS.replace("0.002 *", "0 *"))) as job:
        next(event for event in job.metrics() if event.rank == 1)
        network.hosts[1].cut()
        assert job.request_stop() is False
        latest = max(event.position for event in job.metrics(follow=False))
        assert len([*itertools.islice(job.metrics(after=latest), 200)]) == 200  # The other host goes on.
        network.hosts[1].heal()
        result = job.wait(120)
    assert result.stdout(0) == result.stdout(1)


def test_a_detached_job_keeps_each_point_once_without_its_controller():
    with LAUNCHER.start(python(LISTENS), detach=True) as job:
        next(event for event in job.metrics() if event.values["step"] > 50)
    faults.kill(controller := faults.controller_pid())
    wait_until(lambda: not alive(controller))
    with Job.attach(job.id) as job:
        assert job.request_stop()
        result = job.wait(60)
    assert values(result.metrics, 1) == [{"step": step} for step in range(int(result.stdout()) + 1)]
