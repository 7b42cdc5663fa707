"""What a controller's logs must keep for the next one."""

import os

from launchlib import Output
from launchlib.jobstore.logs import LogWriter
from launchlib.jobstore.values import ValueWriter, value_path


def test_a_new_controller_leaves_the_stored_values_alone(tmp_path):
    """Their host may have restarted, and cannot tell them again."""
    ValueWriter(tmp_path).write(0, 1, b"a week's work", is_last=True)
    (tmp_path / "attempt-0/worker-1.stdout").write_bytes(b"with no entry in the journal")
    LogWriter(tmp_path).rewind(0)
    assert value_path(tmp_path, 0, 1).read_bytes() == b"a week's work"
    assert (tmp_path / "attempt-0/worker-1.stdout").read_bytes() == b""


def test_every_log_of_a_large_job_is_synced_before_its_host_may_forget_it(tmp_path, monkeypatch):
    synced, logs = [], LogWriter(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file.fileno()).st_ino))
    for rank in range(200):
        logs.write(Output(0, "a", "worker", rank, "stdout", b"x"))
    logs.sync()
    logs.sync()
    logs.close()
    assert sorted(synced) == sorted(path.stat().st_ino for path in tmp_path.rglob("*.*"))
