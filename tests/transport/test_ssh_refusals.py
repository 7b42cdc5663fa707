"""Where ``ssh HOST`` works, launchlib works, and the server's log shows no more refusals than for ssh."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import OPENSSH, alive, require, wait_until
from support.hosts import make_key

from launchlib import SSH, Host, HostError, Launcher
from launchlib.transport.ssh.login import ChannelStream
from launchlib.transport.ssh.login_try import LoginFailed, Refusals, Refused
from launchlib.transport.ssh.program import ProgramStream
from launchlib.transport.ssh.transport import SSHTransport

GO_LIBRARIES = Path("/usr/share/gocode")
EITHER_WAY = pytest.mark.parametrize("way", ["", "ForwardAgent yes"], ids=["fabric", "program"])
EITHER_CLIENT = pytest.mark.parametrize("client", ["/usr/bin", OPENSSH / "bin"], ids=["ssh9", "ssh10"])


class User:
    """Someone with a configuration, keys and an agent, who logs in with ssh and with launchlib."""

    def __init__(self, folder, stack):
        self.folder, self.config, self._stack = folder, folder / "config", stack
        self.known, self.agent = folder / "known", folder / "agent"

    def configure(self, *lines, identity="/absent"):
        self.config.write_text(
            "\n".join(lines) + f"\nHost *\nIdentityFile {identity}\nIdentityAgent {self.agent}\nUser guest\n"
            f"Include {self.folder}/aliases\n"
            f"UserKnownHostsFile {self.known}\nGlobalKnownHostsFile /dev/null\n"
        )

    def key(self, name, kind="ed25519"):
        make_key(self.folder / name, kind)
        return self.folder / name

    def certify(self, key, hosts, validity="+1h"):
        authority = make_key(self.folder / "ca")
        sign = ["ssh-keygen", "-q", "-s", self.folder / "ca", "-I", "test", "-n", "guest", "-V", validity]
        subprocess.run([*sign, f"{key}.pub"], check=True)
        for host in hosts:
            host.write(".ssh/authorized_keys", f"cert-authority {authority}\n")

    def start_agent(self, confirms=False):
        askpass = self.folder / "askpass"
        askpass.write_text(f"#!/bin/sh\necho asked >>{self.folder}/prompts\nexit {int(not confirms)}\n")
        askpass.chmod(0o755)
        (self.folder / "prompts").touch()
        env = {**os.environ, "SSH_ASKPASS": askpass, "SSH_ASKPASS_REQUIRE": "force"}
        argv = [OPENSSH / "bin/ssh-agent", "-D", "-a", self.agent]
        process = self._stack.enter_context(subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL))
        self._stack.callback(process.kill)
        wait_until(self.agent.exists)

    def add(self, *arguments):
        env = {**os.environ, "SSH_AUTH_SOCK": self.agent}
        subprocess.run(["ssh-add", "-q", "-H", self.known, *arguments], env=env, check=True)

    def prompts(self):
        return (self.folder / "prompts").read_text().count("asked")

    def ssh_works(self, name):
        argv = ["ssh", "-F", self.config, "-oBatchMode=yes", name, "true"]
        return subprocess.run(argv, stdin=subprocess.DEVNULL).returncode == 0

    def transport(self, **options):
        return self._stack.enter_context(
            contextlib.closing(SSHTransport(SSH(config_file=self.config, **options)))
        )


@pytest.fixture(scope="module")
def nine_hosts(make_network):
    with make_network(9, odd=range(9), sshd_options=["LogLevel VERBOSE"]) as network:
        yield network


@pytest.fixture
def hosts(nine_hosts):
    """Each runs OpenSSH 10, with its default penalties."""
    yield nine_hosts.hosts
    for host in nine_hosts.hosts:
        was_wronged = refusals(host)
        host.reset()
        if was_wronged:
            host.configure_sshd()  # A new listener has forgotten its penalties.
        host.sshd_log.write_text("")


@pytest.fixture
def user(tmp_path):
    with contextlib.ExitStack() as stack:
        yield User(tmp_path, stack)


@pytest.fixture
def guest(user, hosts, nine_hosts):
    """A user who knows ``hosts``. Through node0, they are also inner1 to inner8."""
    user.known.write_text("".join(f"{h.ssh_address},{h.address} {nine_hosts.host_key}\n" for h in hosts))
    aliases = [f"Host {host.name}\nHostName {host.ssh_address}\n" for host in hosts]
    aliases += [f"Host inner{i}\nHostName {hosts[i].address}\nProxyJump node0\n" for i in range(1, 9)]
    (user.folder / "aliases").write_text("".join(aliases))
    return user


def use(client, monkeypatch):
    monkeypatch.setenv("PATH", f"{client}:{os.environ['PATH']}")


def authorize(host, key):
    host.write(".ssh/authorized_keys", Path(f"{key}.pub").read_text())


def refusals(host):
    """The connections that ended without a login."""
    return host.sshd_log.read_text().count("Connection from ") - logins(host)


def logins(host):
    return host.sshd_log.read_text().count("Accepted publickey")


def way_in(transport, name):
    with contextlib.closing(transport.open(Host(name), "echo here")) as stream:
        assert b"".join(iter(stream.read, b"")) == b"here\n"
        assert stream.errors() == ""
        return type(stream)


def complaint(transport, name, **options):
    with pytest.raises(HostError) as caught:
        transport.open(Host(name), "true", **options)
    return caught.value.hosts[name]


def launch_behind_the_bastion(user):
    return Launcher("inner[1-8]:1", ssh=SSH(config_file=user.config), via="direct", backend=None).run(
        ["hostname"]
    )


def test_these_servers_lock_out_an_address_that_is_refused_often(guest, hosts, nine_hosts):
    guest.configure(identity=guest.key("stranger"))
    for _ in range(4):
        assert not guest.ssh_works("node0")
    assert refusals(hosts[0]) == 4
    guest.configure(identity=nine_hosts.key)
    wait_until(lambda: "activating" in hosts[0].sshd_log.read_text())
    assert not guest.ssh_works("node0")
    assert "penalties" in complaint(guest.transport(), "node0", timeout=30)


@EITHER_CLIENT
def test_a_certificate_takes_eight_hosts_through_one_login_to_the_bastion(guest, hosts, client, monkeypatch):
    use(client, monkeypatch)
    guest.certify(key := guest.key("mine"), hosts)
    guest.configure(identity=key)
    result = launch_behind_the_bastion(guest)
    assert [result.stdout(rank) for rank in range(8)] == [f"{host.hostname}\n" for host in hosts[1:]]
    assert [(logins(host), refusals(host)) for host in hosts] == [(1, 0)] * 9
    assert guest.ssh_works("inner1")


def test_an_expired_certificate_is_refused_once_for_eight_hosts(guest, hosts, nine_hosts):
    hosts[0].configure_sshd("PasswordAuthentication yes")
    guest.certify(key := guest.key("mine"), hosts, validity="-2h:-1h")
    guest.configure(identity=key)
    with pytest.raises(HostError, match=r"at the jump host node0, .*Permission denied") as caught:
        launch_behind_the_bastion(guest)
    assert len(caught.value.hosts) == 8
    assert refusals(hosts[0]) == 1
    assert "Failed password" not in hosts[0].sshd_log.read_text()
    guest.configure(identity=nine_hosts.key)
    assert guest.ssh_works("inner1")


@pytest.mark.parametrize("place", ["file", "agent"])
def test_a_certificate_goes_to_ssh_at_once(guest, hosts, place):
    guest.certify(key := guest.key("mine"), hosts[:1])
    if place == "agent":
        guest.start_agent()
        guest.add(key)
    guest.configure(identity=key if place == "file" else "/absent")
    assert way_in(guest.transport(), "node0") is ProgramStream
    assert refusals(hosts[0]) == 0


def test_the_options_reach_the_bastion(guest, hosts, nine_hosts):
    guest.configure()
    guest.known.write_text("")
    assert way_in(guest.transport(key=nine_hosts.key, host_keys="accept-new"), "inner1") is ProgramStream
    assert len(guest.known.read_text().splitlines()) == 2


def test_a_detached_job_outlives_a_restart_of_the_bastion(guest, hosts):
    guest.certify(key := guest.key("mine"), hosts[:3])
    guest.configure(identity=key)
    launcher = Launcher("inner[1-2]:1", ssh=SSH(config_file=guest.config), via="direct", backend=None)
    script = "touch ~/began; until [ -e ~/go ]; do sleep 0.1; done; echo done"
    with launcher.start(["sh", "-c", script], detach=True) as job:
        wait_until(lambda: all(host.disk(host.home / "began").exists() for host in hosts[1:3]))
        hosts[0].kill()
        hosts[0].revive()
        for host in hosts[1:3]:
            host.write("go", "")
        result = job.wait()
    assert [result.stdout(rank) for rank in range(2)] == ["done\n"] * 2
    assert [(logins(host), refusals(host)) for host in hosts[:3]] == [(2, 0)] * 3


def test_the_users_own_master_on_the_bastion_is_used(guest, hosts, nine_hosts):
    lines = f"ControlMaster auto\nControlPath {guest.folder}/m-%n"
    guest.configure(lines, identity=nine_hosts.key)
    with subprocess.Popen(["ssh", "-F", guest.config, "-N", "node0"], stdin=subprocess.DEVNULL) as master:
        try:
            wait_until((guest.folder / "m-node0").exists)
            assert way_in(guest.transport(), "inner1") is ProgramStream
        finally:
            master.terminate()
    assert logins(hosts[0]) == 1


def test_the_login_to_the_bastion_ends_with_a_killed_caller(guest, nine_hosts):
    guest.configure("ControlPersist yes", identity=nine_hosts.key)
    script = """if True:
        import signal, sys
        from launchlib import SSH, Host
        from launchlib.transport.ssh.transport import SSHTransport
        transport = SSHTransport(SSH(config_file=sys.argv[1]))
        stream = transport.open(Host("inner1"), "cat")
        print(transport._masters.pop().socket, flush=True)
        signal.pause()
    """
    with subprocess.Popen(
        [sys.executable, "-c", script, guest.config], stdout=subprocess.PIPE, text=True
    ) as caller:
        try:
            path = Path(caller.stdout.readline().strip())
            check = subprocess.run(["ssh", "-S", path, "-Ocheck", "x"], capture_output=True, text=True)
            master = int(re.search(r"pid=(\d+)", check.stderr)[1])
        finally:
            caller.send_signal(signal.SIGKILL)
    wait_until(lambda: not alive(master) and not path.parent.exists())


@pytest.mark.parametrize("limit", ["-c", "-h"])
def test_an_unrelated_key_that_will_not_sign_is_never_asked_to(guest, hosts, limit):
    guest.start_agent()
    guest.add(*(["-c"] if limit == "-c" else ["-h", hosts[1].ssh_address]), guest.key("unrelated"))
    guest.add(key := guest.key("mine", "rsa"))
    authorize(hosts[0], key)
    guest.configure()
    assert guest.ssh_works("node0")
    assert way_in(guest.transport(), "node0") is ChannelStream
    assert (refusals(hosts[0]), guest.prompts()) == (0, 0)


def test_a_key_for_one_destination_opens_that_one_alone(guest, hosts):
    guest.start_agent()
    guest.known.write_text(f"{hosts[0].ssh_address} {make_key(guest.folder / 'elsewhere')}\n")
    guest.add("-h", hosts[0].ssh_address, key := guest.key("mine"))
    authorize(hosts[0], key)
    guest.known.write_text(f"{hosts[0].ssh_address} {hosts[0].network.host_key}\n")
    guest.configure()
    assert "no key" in complaint(guest.transport(), "node0")
    guest.add("-h", hosts[0].ssh_address, key)
    assert guest.ssh_works("node0")
    assert way_in(guest.transport(), "node0") is ChannelStream
    assert refusals(hosts[0]) == 1


@pytest.mark.parametrize("confirms", [True, False])
def test_a_key_that_needs_confirming_is_asked_for_once(guest, hosts, confirms):
    guest.start_agent(confirms)
    guest.add("-c", key := guest.key("mine"))
    authorize(hosts[0], key)
    guest.configure()
    if confirms:
        assert way_in(guest.transport(), "node0") is ChannelStream
    else:
        assert "the agent would not sign" in complaint(guest.transport(), "node0")
    ours = refusals(hosts[0])
    assert guest.ssh_works("node0") == confirms
    assert (refusals(hosts[0]), guest.prompts()) == (2 * ours, 2)


def test_the_next_key_follows_one_that_was_not_confirmed(guest, hosts, nine_hosts):
    guest.start_agent()
    guest.add("-c", key := guest.key("mine"))
    authorize(hosts[0], key)
    guest.configure(identity=nine_hosts.key)
    assert way_in(guest.transport(), "node0") is ChannelStream
    assert (refusals(hosts[0]), guest.prompts()) == (0, 1)


@EITHER_WAY
@EITHER_CLIENT
@pytest.mark.parametrize("fault", ["key", "host key", "unknown host", "hang-up", "too many keys"])
def test_a_refusal_costs_what_it_costs_ssh_however_often_we_ask(
    guest, hosts, nine_hosts, monkeypatch, way, client, fault
):
    use(client, monkeypatch)
    stranger = guest.key("stranger")
    guest.configure(way, identity=stranger if "key" in fault else nine_hosts.key)
    if fault == "host key":
        guest.known.write_text("* " + Path(f"{stranger}.pub").read_text())
    elif fault == "unknown host":
        guest.known.write_text("")
    elif fault != "key":
        hosts[0].configure_sshd("RefuseConnection yes" if fault == "hang-up" else "MaxAuthTries 1")
    transport = guest.transport(connect_timeout=1000)
    assert len({complaint(transport, "node0") for _ in range(5)}) == 1
    assert refusals(hosts[0]) == 1
    assert not guest.ssh_works("node0")
    assert refusals(hosts[0]) == 2


@pytest.mark.parametrize("penalty", [5, 10])
def test_an_hour_of_asking_never_adds_up_to_a_lockout(monkeypatch, penalty):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("launchlib.transport.ssh.login_try.time", clock)
    memory, paid_at, asked_at = Refusals(), 0, 0
    for now in range(3600):
        with pytest.raises(LoginFailed, match="wrong key"), memory.minding("server"):
            paid_at, asked_at = max(paid_at, now) + penalty, now
            raise Refused("wrong key")
        assert paid_at - now < 15
        assert now - asked_at < 30


def test_a_refusal_does_not_stand_for_ever(guest, hosts, monkeypatch):
    monkeypatch.setattr("launchlib.transport.ssh.login_try._FIRST_REST", 0)
    guest.configure(identity=(key := guest.key("mine")))
    transport = guest.transport()
    assert "refused" in complaint(transport, "node0")
    key.unlink()
    authorize(hosts[0], guest.key("mine"))
    assert way_in(transport, "node0") is ChannelStream


@EITHER_CLIENT
def test_a_busy_bastion_is_tried_again(guest, hosts, nine_hosts, client, monkeypatch):
    use(client, monkeypatch)
    hosts[0].configure_sshd("MaxStartups 1")
    guest.configure(identity=nine_hosts.key)
    with ThreadPoolExecutor() as pool, socket.create_connection((hosts[0].ssh_address, 22)) as hog:
        hog.recv(100)
        patient = pool.submit(way_in, guest.transport(), "inner1")
        wait_until(lambda: "maxstartups" in hosts[0].sshd_log.read_text().lower())
        hog.close()
        assert patient.result() is ProgramStream


@pytest.mark.parametrize("fault", ["cipher", "bug"])
def test_paramikos_own_failure_is_remembered(guest, hosts, nine_hosts, monkeypatch, fault):
    if fault == "cipher":
        hosts[0].configure_sshd("Ciphers chacha20-poly1305@openssh.com")
    else:
        monkeypatch.setattr("paramiko.Transport._parse_kex_init", lambda *_: 1 / 0)
    guest.configure(identity=nine_hosts.key)
    transport = guest.transport()
    assert [way_in(transport, "node0") for _ in range(3)] == [ProgramStream] * 3
    assert refusals(hosts[0]) == 1


def test_a_kerberos_ticket_and_not_the_setting_calls_for_ssh(guest, nine_hosts, monkeypatch):
    """No KDC runs here, so klist is a stand-in."""
    use(guest.folder, monkeypatch)
    guest.configure("GSSAPIAuthentication yes", identity=nine_hosts.key)
    for status, way in ((1, ChannelStream), (0, ProgramStream)):
        (guest.folder / "klist").write_text(f"#!/bin/sh\nexit {status}\n")
        (guest.folder / "klist").chmod(0o755)
        assert way_in(guest.transport(), "node0") is way


@pytest.fixture(scope="module")
def go_sshd(tmp_path_factory):
    require(
        shutil.which("go") and (GO_LIBRARIES / "src/golang.org/x/crypto").exists(), "needs Go and x/crypto"
    )
    folder = tmp_path_factory.mktemp("go")
    env = {**os.environ, "GO111MODULE": "off", "GOPATH": GO_LIBRARIES, "GOCACHE": folder / "cache"}
    source = Path(__file__).with_name("go_sshd.go")
    subprocess.run(["go", "build", "-o", folder / "sshd", source], env=env, check=True)
    return folder / "sshd"


@pytest.mark.parametrize("wanted", ["ed25519", "rsa", None])
def test_a_go_server_takes_the_second_key_or_none(user, go_sshd, wanted):
    host_key, first, second = user.key("host"), user.key("first"), user.key("second", wanted or "ecdsa")
    user.known.write_text("* " + Path(f"{host_key}.pub").read_text())
    argv = [go_sshd, host_key, *([f"{second}.pub"] if wanted else [])]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = server.stdout.readline()
            user.configure(f"HostName 127.0.0.1\nPort {port}IdentityFile {first}", identity=second)
            assert user.ssh_works("gateway")
            assert way_in(user.transport(), "gateway") is ChannelStream
        finally:
            server.kill()
        assert server.stdout.read().split() == ["accepted"] * 2
