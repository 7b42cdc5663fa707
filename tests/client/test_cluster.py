"""Copies of a cluster, and how long its connections last."""

import os

import pytest
from support import alive, wait_until

from launchlib import SSH, Launcher, Policy, SpecError

LOCAL = Launcher("localhost:2", via="direct", backend=None)


def agent_pid():
    with open(f"/proc/{os.getppid()}/stat") as stat:
        return int(stat.read().rpartition(")")[2].split()[1])


def test_a_copy_shares_the_agent_and_closing_it_does_nothing():
    with LOCAL.connect() as cluster:
        agent = cluster.call(agent_pid)[0]
        with cluster.replace(hosts="localhost:3") as copy, copy.session() as session:
            assert session.call(agent_pid) == [agent] * 3
        assert cluster.call(agent_pid) == [agent] * 2
        for change in {"hosts": "other"}, {"ssh": SSH(user="other")}, {"policy": Policy(lease=5)}:
            with pytest.raises(SpecError, match="connect anew"):
                cluster.replace(**change)
    assert not alive(agent)
    assert repr(copy) == "<Cluster on localhost:2: closed>"
    for use in lambda: cluster.run("true"), copy.session:
        with pytest.raises(SpecError, match="the cluster is closed"):
            use()


def test_a_dropped_cluster_lasts_as_long_as_its_jobs_and_sessions(tmp_path):
    cluster = LOCAL.connect()
    agent = cluster.call(agent_pid)[0]
    job = cluster.start(["sh", "-c", 'until [ -e "$0" ]; do sleep 0.02; done', str(tmp_path / "go")])
    session = cluster.session()
    del cluster
    assert session.call(int) == [0, 0]
    del session
    (tmp_path / "go").touch()
    assert job.wait().ok
    wait_until(lambda: not alive(agent))
