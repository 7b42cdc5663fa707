"""The other tests prove little unless the test hosts are as awkward as they claim to be."""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import support
from support import alive, leaks, wait_until


def ssh(network, name, command):
    argv = ["ssh", "-F", network.ssh.config_file, "-o", "BatchMode=yes", name, command]
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def reaches(host, address):
    probe = ["timeout", "0.5", "bash", "-c", f": </dev/tcp/{address}/22"]
    return host.run(probe, check=False).returncode == 0


def test_a_login_lands_on_a_host_of_its_own(network):
    said = ssh(network, "node2", "hostname; hostname -i; pwd; ls /sys/class/net").stdout
    assert said.split() == ["box2", "127.0.1.1", "/home/root", "docker0", "eth0", "fab2", "lo"]
    with pytest.raises(socket.gaierror):
        socket.gethostbyname("node1")


def test_one_host_has_another_user_shell_python_and_sshd(network):
    question = "whoami; echo $SHELL; python -c 'import sys; print(sys.executable)'"
    usual, odd = (ssh(network, name, question).stdout.split() for name in ("node0", "node1"))
    assert usual == ["root", "/bin/bash", network.hosts[0].python]
    assert odd == ["guest", "/usr/bin/tcsh", network.hosts[1].python]
    assert len({usual[2], odd[2], sys.executable}) == 3
    with socket.create_connection((network.hosts[1].ssh_address, 22)) as sshd:
        assert sshd.recv(99).startswith(b"SSH-2.0-OpenSSH_10.")


@pytest.mark.parametrize("folder", ["/tmp", "/var/tmp", "/run", "/dev/shm", "/home/root", "/opt"])
def test_no_folder_is_shared(network, folder):
    first, second, path = network.hosts[0], network.hosts[2], f"{folder}/{os.urandom(4).hex()}"
    first.run(["touch", path])
    assert second.run(["test", "-e", path], check=False).returncode == 1 and not os.path.exists(path)
    first.run(["rm", path])


def test_hosts_see_nothing_of_ours_until_a_test_asks(network, tmp_path):
    host = network.hosts[0]
    for path in (__file__, sys.executable, tmp_path, network.key):
        assert host.run(["test", "-e", path], check=False).returncode == 1
    assert "Read-only" in host.run("touch /usr/x /etc/x", check=False).stderr
    assert "No module named 'launchlib'" in host.run("python -c 'import launchlib'", check=False).stderr
    host.install_launchlib()
    assert "usage" in host.run("launchlib --help").stdout
    (network.share(tmp_path) / "folder").mkdir()
    network.hosts[1].run(["touch", tmp_path / "folder/file"])
    assert (tmp_path / "folder/file").exists() and host.disk.litter() == []


def test_each_host_has_its_own_process_table(network):
    first, second = network.hosts[:2]
    with first.popen("echo $$; exec sleep 100", stdout=subprocess.PIPE) as sleeper:
        assert first.outer_pid(int(sleeper.stdout.readline())) == sleeper.pid
        wait_until(lambda: "sleep 100" in first.run("ps -eo args").stdout)
        others = second.run("ps -eo args").stdout
        sleeper.kill()
    assert "sleep 100" not in others and "pytest" not in others


def test_hosts_meet_only_on_the_job_network_until_cut(network):
    first, second = network.hosts[:2]
    assert not reaches(first, second.ssh_address)
    second.cut(management_only=True)
    with pytest.raises(TimeoutError):
        socket.create_connection((second.ssh_address, 22), timeout=0.1)
    wait_until(lambda: reaches(first, second.address))
    second.cut()
    assert not reaches(first, second.address)
    second.heal()
    wait_until(lambda: reaches(first, second.address))


def test_kill_revive_hide_and_trust(network, tmp_path):
    first, second = network.hosts[:2]
    with first.popen(["sleep", "100"]) as sleeper:
        wait_until(lambda: first.pids() == [sleeper.pid])
        first.kill()
    assert "refused" in ssh(network, "node0", "true").stderr
    first.revive()
    (network.share(tmp_path) / "file").touch()
    first.hide(tmp_path)
    assert [ssh(network, name, f"ls {tmp_path}").stdout for name in ("node0", "node1")] == ["", "file\n"]
    hop = ["ssh", "-o", "BatchMode=yes", second.address, "hostname"]
    assert first.run(hop, check=False).returncode == 255
    network.trust()
    assert first.run(hop).stdout == "box1\n"


def test_resolvable_names(make_network):
    with make_network(2, names=["algo-1", "algo-2"], resolvable=True) as network:
        first, second = network.hosts
        assert socket.gethostbyname("algo-2") == second.address
        assert first.run("hostname -i; getent hosts algo-2").stdout.split()[:2] == [
            first.address,
            second.address,
        ]
        assert network.hostset([2, 1]) == "algo-1:2,algo-2:1"


def test_nothing_outlives_a_killed_owner(network):
    script = """if True:
        import subprocess, time
        from support.hosts import Network
        with Network(1) as network:
            host = network.hosts[0]
            local = subprocess.Popen(["sleep", "100"], start_new_session=True)
            print(network.folder, host.sshd.pid, host.popen(["sleep", "100"]).pid, local.pid, flush=True)
            time.sleep(100)
    """
    tests = Path(support.__file__).parents[1]
    with subprocess.Popen([sys.executable, "-c", script], cwd=tests, stdout=subprocess.PIPE) as owner:
        folder, *pids = owner.stdout.readline().split()
        owner.kill()
    wait_until(lambda: not any(alive(int(pid)) for pid in pids) and not os.path.exists(folder))


def test_the_leak_check_sees_each_kind(tmp_path):
    check = leaks.LeakCheck(tmp_path, [])
    subprocess.run("sleep 100 &", shell=True, check=True)
    (tmp_path / "launchlib-x").mkdir()
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    with socket.socket():
        found = check.finish(timeout=0)
    done.set()
    assert [line.partition(":")[0] for line in found] == list(leaks.KINDS)
