"""Reaching the hosts, and the network between them."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import pytest
from support import require, wait_until
from support.launching import REPORT, engine, reports
from support.pythons import other_pythons

from launchlib import EnvSpec, Host, HostError, Launcher

# Rank 0 listens where torch's store would, and every other rank reports to it.
MEET = """
import os, socket, time
place, size = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), int(os.environ["WORLD_SIZE"])
if os.environ["RANK"] == "0":
    server = socket.create_server(("", place[1]))
    print({server.accept()[0].recv(99).decode() for _ in range(size - 1)} == {os.environ["LAUNCHLIB_JOB_ID"]})
else:
    while (peer := socket.socket()).connect_ex(place):
        time.sleep(0.02)
    peer.send(os.environ["LAUNCHLIB_JOB_ID"].encode())
"""


def on(network, hosts, **options):
    return Launcher(hosts, **{"ssh": network.ssh, "via": "direct", "backend": None, "echo": False, **options})


def test_noisy_start_up_files_and_other_login_shells(network):
    noise = "echo welcome; printf 'no newline'; echo warning >/dev/stderr\n"
    shells = [require(shutil.which(name), f"needs {name}") for name in ("bash", "tcsh", "fish", "dash")]
    for host, shell in zip(network.hosts, shells, strict=False):
        host.set_shell(shell)
        for name in (".bashrc", ".cshrc", ".config/fish/config.fish"):
            host.write(name, noise)
    result = on(network, network.hostset(1, 4)).run(["printenv", "RANK"])
    assert [result.stdout(rank) for rank in range(4)] == ["0\n", "1\n", "2\n", "3\n"]


def test_a_start_up_file_that_waits_for_input_is_named(network):
    network.hosts[0].write(".bashrc", "read -r answer\n")
    with pytest.raises(HostError, match="start-up file wait for input"):
        on(network, "node0", ssh=attrs.evolve(network.ssh, connect_timeout=4)).run("true")


def test_all_bad_hosts_are_reported_together_and_no_rank_starts(network, shared):
    (shared / "touch.py").write_text("import os; open(os.path.expanduser('~/ran'), 'w')")
    network.hosts[1].kill()
    network.hosts[2].hide(shared)
    with pytest.raises(HostError) as refused:
        on(network, network.hostset(1, 4), env=EnvSpec(cwd=shared)).run("touch.py")
    assert list(refused.value.hosts) == ["node1", "node2"]
    assert "refused" in refused.value.hosts["node1"]
    assert "no touch.py" in refused.value.hosts["node2"]
    assert not any(host.disk(host.home / "ran").exists() for host in network.hosts)


def test_a_host_without_python_says_so(network):
    network.hosts[0].write(".bashrc", "export PATH=/nowhere\n")
    with pytest.raises(HostError, match=r"found no Python 3\.8 or newer"):
        on(network, "node0").run("true")


def test_eight_jobs_at_once_each_get_their_own_port(network):
    launcher = on(network, network.hostset(2, 2))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: launcher.run(["python", "-c", MEET]), range(8)))
    assert [result.stdout(0) for result in results] == ["True\n"] * 8


def test_hosts_that_cannot_reach_each_other_are_named(network):
    hosts = [Host("node0", interface="eth0"), Host("node1")]  # The management network isolates them.
    with pytest.raises(HostError, match=f"node1: cannot reach node0 at .*{network.hosts[0].ssh_address}"):
        on(network, hosts, backend="gloo").run("true")


def test_a_named_address_or_interface_is_used(network):
    first, second = network.hosts[:2]
    hosts = [Host("node0", address=first.address), Host("node1", interface=second.interface)]
    seen = [report["env"] for report in reports(on(network, hosts).run(["python", "-c", REPORT]))]
    assert [(env["MASTER_ADDR"], env["GLOO_SOCKET_IFNAME"]) for env in seen] == [
        (first.address, "fab0"),
        (first.address, "fab1"),
    ]
    with pytest.raises(HostError, match=r"no interface ib0 with an address, only .*fab0"):
        on(network, [Host("node0", interface="ib0")]).run("true")


def test_this_machine_can_be_one_of_the_hosts(network):
    result = on(network, "localhost,node0").run(["python", "-c", MEET])
    assert result.stdout(0) == "True\n"
    here, there = result.plan.processes
    assert here.address == network.controller_address
    assert (here.env["UCX_NET_DEVICES"], here.env["UCX_TCP_BRIDGE_ENABLE"]) == (network.ssh_bridge, "y")
    assert "UCX_TCP_BRIDGE_ENABLE" not in there.env


def test_a_network_with_only_ipv6_is_found_but_will_not_do_for_mpirun(make_network):
    with make_network(2) as network:
        for number, host in enumerate(network.hosts, 1):
            host.run(f"ip address flush {host.interface}")
            host.run(f"ip address add fd00::{number}/64 dev {host.interface} nodad")
        launcher = on(network, network.hostset(1))
        assert launcher.run("printenv MASTER_ADDR GLOO_SOCKET_IFNAME").stdout(1) == "fd00::1\nfab1\n"
        with pytest.raises(HostError, match=r"IPv6.*via='torchrun'"):
            launcher.replace(via=engine("openmpi4")).run("hostname")


def test_a_host_that_finishes_first_keeps_torchruns_store_open(network, shared):
    code = (
        "import os, socket, time\n"
        "if os.environ['RANK'] == '1':\n"
        f"    while not os.path.exists('{shared}/go'): time.sleep(0.01)\n"
        "    socket.create_connection((os.environ['MASTER_ADDR'], os.environ['MASTER_PORT']))"
    )
    with on(network, network.hostset(1, 2), via="torchrun").start(["python", "-c", code]) as job:
        wait_until(lambda: [e for e in job.events(follow=False) if hasattr(e, "exit_code")], timeout=90)
        assert job.state == "running"
        (shared / "go").touch()
        assert job.wait().ok


@pytest.mark.parametrize("via", ["direct", "openmpi4"])
def test_a_host_with_only_an_old_python_runs_the_agent_and_the_hook(network, via):
    version, python = next(iter(other_pythons().items()))
    for host in network.hosts[:2]:
        host.hide(Path(host.python).parents[1])
        host.mount(Path(python).parents[1])
    code = "import os, sys; print(sys.version, flush=True); assert os.environ['RANK'] == '0', 'second'"
    launcher = on(network, network.hostset(1, 2), env=EnvSpec(python=python), via=engine(via))
    result = launcher.run(["python", "-c", code], check=False)
    assert result.stdout(1).startswith(f"{version}.")
    assert result.failures[0].reason == "raised AssertionError: second"
