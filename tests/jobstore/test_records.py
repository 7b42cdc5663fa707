"""Stored jobs. launchlib wrote each sample for a real job, and none may be changed or made again."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from launchlib import Job, JobFailed, LaunchError, Output, RankExited, SpecError, StateChanged


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("record_v1"), tmp_path / "job"))


def change(folder, **fields):
    path = folder / "job.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def test_a_record_of_version_1_opens_whole(folder):
    job = Job.attach(folder)
    with pytest.raises(JobFailed, match=r"^rank 3 on node1 raised ValueError: bad batch \*\*\*\n") as caught:
        job.wait()
    error, result = caught.value, caught.value.result
    assert (job.state, result.returncode, result.attempts) == ("failed", 1, 1)
    assert (job.plan.world_size, list(job.plan.hosts)) == (4, ["node0", "node1"])
    assert "mpirun" in str(job.plan)
    assert "in load_batch" in error.cause.traceback
    assert error.others == ()
    assert "rank 0 in load_batch (victim.py:" in str(job.stacks())
    events = list(job.events())
    states = [event.state for event in events if isinstance(event, StateChanged)]
    assert states == ["starting", "running", "stopping", "failed"]
    assert RankExited(0, "node0", "worker", 0, None, signal.SIGTERM) in events
    for rank in range(4):
        own = [e.text for e in events if isinstance(e, Output) and (e.rank, e.stream) == (rank, "stdout")]
        assert "".join(own) == result.stdout(rank)
        assert result.stdout(rank).startswith("step 0\n")
    assert job.stop().state == "failed"


def test_a_newer_version_asks_for_an_upgrade(folder):
    change(folder, version=99, field_of_the_future=1)
    with pytest.raises(LaunchError, match="has format 99, which needs a newer launchlib; upgrade it"):
        Job.attach(folder)


@pytest.mark.parametrize(
    "fields",
    [
        {"version": "1"},
        {"state": "fine"},
        {"created": None},
        {"plan": {"processes": 3}},
        {"failures": [{}]},
        {"stacks": [1]},
        {"access": {}},
        {"unknown": 1},
    ],
)
def test_a_damaged_record_is_named(folder, fields):
    change(folder, **fields)
    with pytest.raises(LaunchError, match=r"job\.json is damaged"):
        Job.attach(folder)


@pytest.mark.parametrize("content", [b"", b"[]", b"null", b'{"version": 1', b"\xff\0"])
def test_a_record_that_is_not_one(folder, content):
    (folder / "job.json").write_bytes(content)
    with pytest.raises(LaunchError, match=r"job\.json is damaged"):
        Job.attach(folder)


def test_a_torn_journal_and_a_deleted_log_cost_only_their_own_events(folder):
    whole, journal = list(Job.attach(folder).events()), folder / "events.jsonl"
    first, *rest = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join([first, b"\0\0\n", first[:20], *rest, first[:20]]))
    (folder / "attempt-0" / "worker-1.stdout").unlink()
    assert list(Job.attach(folder).events()) == [
        e for e in whole if not (isinstance(e, Output) and e.rank == 1)
    ]


def test_a_job_whose_controller_died_is_failed_and_not_left_running(folder):
    change(folder, state="running", detach=False, controller_host="elsewhere")
    with pytest.raises(LaunchError, match="is run from elsewhere; attach to it there"):
        Job.attach(folder)
    change(folder, controller_host=os.uname().nodename)
    with pytest.raises(JobFailed, match="controller process was killed"):
        Job.attach(folder).wait()


@pytest.mark.parametrize("name", ["20200101-000000-abcdef", "../..", ""])
def test_an_unknown_job(name):
    with pytest.raises(SpecError, match=r"no job|neither a job id"):
        Job.attach(name)


def test_a_record_of_version_2_opens_with_its_name_and_values():
    result = Job.attach(Path(__file__).with_name("record_v2")).wait()
    assert (result.name, result.values) == ("baseline", [{"rank": "0"}, {"rank": "1"}])


def test_the_whole_copy_of_a_job_that_was_left_to_slurm_opens_with_no_cluster():
    result = Job.attach(Path(__file__).with_name("record_v2_slurm")).wait()
    assert (result.values, len(result.metrics), list(result.plan.hosts)) == ([10, 10], 20, ["n1", "n2"])


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"version": 2}, "has format 2, which needs a newer launchlib"),
        ({"slurm_job": "--me"}, "is damaged"),
        ({"origin": "."}, "is damaged"),
        ({"access": {}}, "is damaged"),
    ],
)
def test_a_receipt_that_cannot_be_used_is_named(tmp_path, fields, why):
    folder = Path(shutil.copytree(Path(__file__).with_name("record_v2_slurm"), tmp_path / "job"))
    receipt = folder / "slurm.json"
    receipt.write_text(json.dumps(json.loads(receipt.read_text()) | fields))
    with pytest.raises(LaunchError, match=rf"slurm\.json {why}"):
        Job.attach(folder)


def test_stored_metrics_open_and_a_torn_line_costs_only_itself(tmp_path):
    folder = Path(shutil.copytree(Path(__file__).with_name("record_v2_metrics"), tmp_path / "job"))

    def losses():
        return [(point.rank, str(point.values["loss"])) for point in Job.attach(folder).wait().metrics]

    whole = [(rank, loss) for rank in (1, 0) for loss in ("2.5", "1.25", "nan")]
    assert losses() == whole
    path = folder / "attempt-0" / "worker-1.metrics"
    path.write_bytes(b"\0\xff" + path.read_bytes()[2:-3])
    assert losses() == [whole[1], *whole[3:]]


def test_the_events_of_version_1_have_positions_but_no_time(folder):
    job = Job.attach(folder)
    first, *rest = job.events()
    assert (first.time, list(job.events(after=first.position))) == (None, rest)
