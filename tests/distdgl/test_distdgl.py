"""launchlib.dgl on test hosts, with programs that need no DGL. with_dgl.py trains with the real one."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
from support import wait_until
from support.frameworks import DGL_FILES, dgl_command_line, dgl_launcher, write_dgl_files
from support.launching import REPORT, reports

from launchlib import Elastic, HostError, HostSet, JobFailed, JobInfo, Launcher, RankStarted, Share, SpecError
from launchlib.dgl import DistDGL
from launchlib.dgl.__main__ import main

# A server that is killed with its shared memory in place, beside files that are not its own.
LEAK = """
import os, signal, time
if os.environ["DGL_ROLE"] == "server":
    while not os.path.exists("go"):
        time.sleep(0.01)
    for name in "toy toy_node__ID toytoy_0_csc_data node~_N~x-kvdata- toy_checkpoint".split():
        open(f"/dev/shm/{name}", "w").close()
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(600)
"""


def on_hosts(network, workspace, count=2, **options):
    write_dgl_files(workspace, [host.address for host in network.hosts[:count]])
    return DistDGL(workspace, **DGL_FILES, launcher=dgl_launcher(network, via="direct"), **options)


def test_servers_and_trainers_get_dgls_variables(network, shared):
    job = on_hosts(network, shared, num_trainers=3, num_servers=2, num_samplers=1, num_omp_threads=5)
    wait = "import glob, time\nwhile len(glob.glob('done*')) < 4: time.sleep(0.01)"
    mark = "open('done' + os.environ['DGL_SERVER_ID'], 'w') if 'DGL_SERVER_ID' in os.environ else 0"
    result = job.run(["python", "-c", f"{REPORT}\n{mark}\n{wait}"])
    common = {
        "DGL_NUM_CLIENT": "12",
        "DGL_NUM_SERVER": "2",
        "DGL_NUM_SAMPLER": "1",
        "DGL_GRAPH_FORMAT": "csc",
    }
    common |= {"DGL_CONF_PATH": "data/toy.json", "DGL_IP_CONFIG": "ip_config.txt"}
    for number in range(4):
        server = json.loads(result.stdout(number, role="server"))
        own = {"DGL_ROLE": "server", "DGL_SERVER_ID": str(number), "OMP_NUM_THREADS": "1"}
        assert (common | own | {"HOME": str(network.hosts[number // 2].home)}).items() <= server[
            "env"
        ].items()
        assert ("RANK" in server["env"], server["cwd"]) == (False, str(shared))
    for rank, trainer in enumerate(reports(result)):
        own = {"DGL_ROLE": "client", "DGL_DIST_MODE": "distributed", "OMP_NUM_THREADS": "5"}
        own |= {"RANK": str(rank), "WORLD_SIZE": "6", "MASTER_ADDR": network.hosts[0].address}
        assert (common | own).items() <= trainer["env"].items()
    assert [info.id for info in JobInfo.all()] == [result.id]


def test_what_is_wrong_on_a_host_is_reported_before_anything_starts(network, shared):
    job = on_hosts(network, shared, count=4, num_servers=2)
    _, busy, bare, stale = network.hosts[:4]
    bare.hide(shared / "data")
    (shared / "old").write_text(f"{network.hosts[0].address}\n\n{busy.address}\n")
    stale.run(["mount", "--bind", shared / "old", shared / "ip_config.txt"])
    listen = "import socket, time; s = socket.create_server(('', 30051)); print(flush=True); time.sleep(600)"
    with busy.popen(["python3", "-c", listen], stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            with pytest.raises(HostError) as caught:
                job.run(["touch", "started"])
        finally:
            holder.kill()
            stale.run(["umount", shared / "ip_config.txt"])
    assert list(caught.value.hosts) == ["node1", "node2", "node3"], caught.value
    assert "the server port 30051 is in use" in caught.value.hosts["node1"]
    assert "there is no data/toy.json" in caught.value.hosts["node2"]
    assert "misread line 2 of ip_config.txt" in caught.value.hosts["node3"]
    assert not (shared / "started").exists()


def test_a_missing_workspace_is_refused(network, shared):
    (shared / "work").mkdir()
    job = on_hosts(network, shared / "work")
    network.hosts[1].hide(shared)
    with pytest.raises(HostError, match=f"node1: .*{shared}/work"):
        job.run(["true"])


def test_a_killed_servers_shared_memory_is_removed_and_nothing_else(network, shared):
    host = network.hosts[0]
    host.hide("/dev/shm")
    host.run(["touch", "/dev/shm/older-kvdata-"])
    with on_hosts(network, shared, count=1).start(["python", "-c", LEAK]) as job:
        wait_until(lambda: sweeper_is_waiting(job, host))
        (shared / "go").touch()
        with pytest.raises(JobFailed, match="server 0 on node0 was killed by SIGKILL"):
            job.wait()
    assert host.run("ls /dev/shm").stdout.split() == ["older-kvdata-", "toy_checkpoint"]


def sweeper_is_waiting(job, host):
    for event in job.events(follow=False):
        if isinstance(event, RankStarted) and event.role == "sweeper":
            folder = Path("/proc", str(host.outer_pid(event.pid)))
            return "sigwait" in (folder / "cmdline").read_text() and ") S " in (folder / "stat").read_text()


def test_sigterm_to_the_command_line_during_start_up_stops_every_host(network, shared):
    hosts = network.hosts[:2]
    write_dgl_files(shared, [host.address for host in hosts])
    (shared / "t.py").write_text(
        "import os, time\nopen(os.environ['MARK'] + os.environ['DGL_ROLE'] + os.environ['NODE_RANK'], 'w')\n"
        "time.sleep(600)"
    )
    flags = ["--num_trainers=1", "--num_servers=1", "--extra_envs", "MARK=it's up ", "python t.py"]
    with subprocess.Popen(dgl_command_line(network, shared, *flags)) as launcher:
        try:
            wait_until(
                lambda: len([*shared.glob("it's up server*")]) == 2 or launcher.poll() is not None, 120
            )
        finally:
            launcher.terminate()
    assert launcher.returncode == -signal.SIGTERM
    wait_until(lambda: not any(host.pids() for host in hosts))


@pytest.mark.parametrize(
    ("ips", "parts", "message"),
    [
        ("127.0.0.1\n127.0.0.2", '{"num_parts": 3}', "num_parts is 3 in data/toy.json, but .* lists 2"),
        ("127.0.0.1", '{"num_parts": "1"}', "no whole number in num_parts"),
        ("127.0.0.1", "[]", "no whole number in num_parts"),
        ("127.0.0.1", "num_parts: 1", "is not JSON"),
        ("127.0.0.1 1\n127.0.0.1 2", '{"num_parts": 2}', "lists 127.0.0.1 twice"),
        ("127.0.0.1 65535", '{"num_parts": 1}', "go past 65535"),
        ("127.0.0.1 30050 8", '{"num_parts": 1}', "line 1"),
        ("localhost", '{"num_parts": 1}', "lists localhost, but DGL.* IPv4 addresses only"),
        ("", '{"num_parts": 1}', "lists no hosts"),
    ],
)
def test_bad_files_are_refused_before_any_login(tmp_path, ips, parts, message):
    write_dgl_files(tmp_path, [ips])
    (tmp_path / "data/toy.json").write_text(parts)
    with pytest.raises(SpecError, match=message):
        DistDGL(tmp_path, **DGL_FILES, num_servers=2).run("python t.py")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_trainers": 0}, "num_trainers must be a whole number, 1 or more"),
        ({"num_samplers": -1}, "num_samplers must be a whole number, 0 or more"),
        ({"graph_format": "csv"}, "graph_format must be"),
        ({"launcher": Launcher("localhost", elastic=Elastic(1))}, "hosts cannot change"),
        ({"launcher": Launcher(HostSet("a,b", share=Share(0, 1234)))}, "run it on one host"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(SpecError, match=message):
        DistDGL(".", **DGL_FILES, **options)


def test_the_command_line_shows_a_plan_and_reports_bad_input(tmp_path, capsys):
    write_dgl_files(tmp_path, ["127.0.0.2", "127.0.0.3 40000"])
    flags = [f"--{name}={path}" for name, path in DGL_FILES.items()]
    flags += [f"--workspace={tmp_path}", "--num_trainers=2", "--num_servers=1", "--dry_run"]
    assert main([*flags, "python3 t.py"]) == 0
    shown = capsys.readouterr().out
    assert "--nproc_per_node=2 --nnodes=2 --node_rank=1 --master_addr=127.0.0.2" in shown
    assert "also runs a sweeper" in shown and "def sweep" not in shown
    assert main([*flags, "--extra_envs", "A", "python3 t.py"]) == 2
    assert "item 1 of extra_envs has no '='" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*flags, "python3", "t.py", "--lr", "1"])
    assert "cannot place t.py --lr 1; give the command as one quoted" in capsys.readouterr().err
