"""The real Intel MPI, which tox installs."""

import sys
from pathlib import Path

import pytest

from launchlib import JobFailed, Launcher, Mpirun

MPIRUN = Mpirun(program=f"{sys.prefix}/bin/mpirun")
SUM = (
    "import os; from mpi4py import MPI; world = MPI.COMM_WORLD\n"
    "print(MPI.get_vendor()[0], world.rank, world.allreduce(1), os.environ['LOCAL_RANK'], os.uname()[1])"
)


def test_one_host():
    launcher = Launcher("localhost:2", via=MPIRUN, backend=None)
    assert launcher.run(["python", "-c", SUM]).stdout(1).startswith("Intel MPI 1 2 1 ")
    assert "intel 2021." in str(launcher.check())


def test_hosts_with_unequal_slots(network):
    for host in network.hosts[:2]:
        host.mount(Path(sys.prefix))
    launcher = Launcher(network.hostset([2, 1]), ssh=network.ssh, via=MPIRUN, backend=None)
    result = launcher.run(["python", "-c", SUM])
    expected = ["0 3 0 box0", "1 3 1 box0", "2 3 0 box1"]
    assert [result.stdout(rank) for rank in range(3)] == [f"Intel MPI {line}\n" for line in expected]
    with pytest.raises(JobFailed, match="rank 2 on node1 exited with code 3"):
        launcher.run(["sh", "-c", "[ $RANK = 2 ] && exit 3; exec sleep 600"])
