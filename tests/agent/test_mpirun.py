"""mpirun, on hosts that differ."""

import os
import shlex
import shutil
from pathlib import Path

import pytest
from support import require, require_mpirun
from support.launching import MPIS, REPORT, engine, reports

from launchlib import EnvSpec, HostError, JobFailed, Launcher, Mpirun, Policy

SUM = (
    "import os; from mpi4py import MPI; world = MPI.COMM_WORLD\n"
    "cores = len(os.sched_getaffinity(0))\n"
    "print(world.rank, world.allreduce(world.rank + 1), cores, MPI.get_vendor()[0])"
)


def on(network, slots, via, **options):
    return Launcher(network.hostset(slots), ssh=network.ssh, via=via, backend=None, echo=False, **options)


@pytest.mark.parametrize("shell", ["bash", "tcsh", "fish"])
@pytest.mark.parametrize("mpi", ["openmpi4", "openmpi5", "mpich5"])  # MPICH 4.0 can hang in MPI_Finalize.
def test_mpi4py_across_hosts_unbound_and_with_no_ssh_trust(network, mpi, shell):
    """mpirun writes for the first host's shell. The other two hosts have tcsh and bash."""
    network.hosts[0].set_shell(require(shutil.which(shell), f"needs {shell}"))
    result = on(network, [1, 2, 1], engine(mpi)).run(["python", "-c", SUM])
    cores, vendor = network.hosts[0].run("nproc").stdout.strip(), "MPICH" if mpi == "mpich5" else "Open MPI"
    assert [result.stdout(rank).splitlines()[-1] for rank in range(4)] == [
        f"{rank} 10 {cores} {vendor}" for rank in range(4)
    ]
    assert [result.stderr(rank) for rank in range(4)] == [""] * 4


@pytest.mark.parametrize(
    ("mpi", "shell"), [*((mpi, "bash") for mpi in MPIS), ("mpich", "tcsh"), ("mpich", "fish")]
)
def test_an_exception_ends_the_ranks_that_wait(network, mpi, shell):
    network.hosts[0].set_shell(require(shutil.which(shell), f"needs {shell}"))
    code = "from mpi4py.MPI import COMM_WORLD as c; 1 / (c.rank - 2); c.barrier()"
    with pytest.raises(JobFailed, match="rank 2 on node1 raised ZeroDivisionError"):
        on(network, [2, 1], engine(mpi)).run(["python", "-c", code])


@pytest.mark.parametrize("mpi", MPIS)
def test_no_rank_is_told_of_another_hosts_temporary_folder(network, mpi):
    code = f"{REPORT}; import glob; print(*glob.glob('/tmp/launchlib-*'), end='', file=sys.stderr)"
    result = on(network, [1, 1], engine(mpi)).run(["python", "-c", code])
    folder = os.path.basename(result.stderr(0))
    assert folder.startswith("launchlib-")
    assert [name for name, value in reports(result)[1]["env"].items() if folder in value] == []


@pytest.mark.parametrize(("mpi", "daemon"), [("openmpi4", "orted"), ("mpich", "hydra_pmi_proxy")])
def test_each_host_has_mpi_at_a_path_of_its_own(network, mpi, daemon):
    mpirun = Path(require_mpirun(mpi))
    for host in network.hosts[:2]:
        folder = host.disk(host.home / "mpi/bin")
        folder.mkdir(parents=True)
        shutil.copy(mpirun, folder / "mpirun")
        shutil.copy(mpirun.with_name(daemon), folder)
    launcher = on(network, [1, 1], Mpirun(), env=EnvSpec(prepend={"PATH": "~/mpi/bin"}))
    result = launcher.run(["sh", "-c", "ps -eo args"])
    assert f"\n/home/guest/mpi/bin/{daemon} " in result.stdout(1)


@pytest.mark.parametrize("mpi", ["openmpi4", "openmpi5"])
def test_a_parameter_on_the_command_line_wins_over_a_hosts_variable_and_stays_text(network, mpi):
    network.hosts[1].write(".cshrc", "setenv OMPI_MCA_btl_tcp_links 7; setenv OMPI_MCA_btl_base_verbose 0")
    via = engine(mpi, "--mca", "btl_tcp_links", "2", "--mca", "btl_note", "it's $(touch ~/ran)")
    seen = reports(on(network, [1, 1], via).run(["python", "-c", REPORT]))[1]["env"]
    names = ("tcp_links", "base_verbose", "note")
    assert [seen[f"OMPI_MCA_btl_{name}"] for name in names] == ["2", "0", "it's $(touch ~/ran)"]
    assert not network.hosts[1].disk("/home/guest/ran").exists()


def test_root_may_follow_another_user(network):
    launcher = Launcher("node1:1,node0:1", ssh=network.ssh, via=engine("openmpi5"), backend=None, echo=False)
    result = launcher.run(["sh", "-c", "id -un; printenv PRTE_ALLOW_RUN_AS_ROOT; true"])
    assert [result.stdout(rank) for rank in range(2)] == ["guest\n", "root\n"]


@pytest.mark.parametrize(
    ("mpi", "options"),
    [
        ("openmpi4", "-mca plm_rsh_args '-p 2222 -4 -o A=b' --mca plm_rsh_no_tree_spawn 0"),
        ("openmpi4", "--mca plm_rsh_agent ssh"),
        ("mpich", "-launcher ssh -launcher-exec /usr/bin/ssh"),
    ],
)
def test_settings_for_mpiruns_own_ssh_do_no_harm(network, mpi, options):
    launcher = on(network, [1, 1, 1], engine(mpi, *shlex.split(options)), policy=Policy(timeout=60))
    result = launcher.run("hostname")
    assert [result.stdout(rank) for rank in range(3)] == ["box0\n", "box1\n", "box2\n"]


def test_binding_that_the_user_asks_for_reaches_the_rank():
    launcher = Launcher("localhost:1", via=engine("openmpi4", "--bind-to", "hwthread"), backend=None)
    assert launcher.run("nproc").stdout(0) == "1\n"


def test_a_missing_mpirun_is_a_host_error():
    with pytest.raises(HostError, match="localhost: no-mpirun is not on PATH"):
        Launcher("localhost", via=Mpirun(program="no-mpirun"), backend=None).run("hostname")
