"""SSHTransport against real sshd."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import alive, require, wait_until
from support.hosts import make_key

from launchlib.errors import HostError, SpecError
from launchlib.spec.hosts import Host
from launchlib.spec.ssh import SSH
from launchlib.transport.ssh.login import ChannelStream
from launchlib.transport.ssh.program import ProgramStream
from launchlib.transport.ssh.transport import SSHTransport

NODE0 = Host("node0")
EITHER_WAY = pytest.mark.parametrize("way", ["", "ForwardAgent yes"], ids=["fabric", "program"])
EVERY_WAY = pytest.mark.parametrize(
    "way",
    ["", "ForwardAgent yes", "Host node0\nProxyJump node1\nHostName {job}"],
    ids=["fabric", "program", "jump"],
)


@pytest.fixture
def connect(network, tmp_path):
    """Makes a transport whose configuration is ``lines``, then defaults that work."""
    (tmp_path / "known").write_text(f"* {network.host_key}\n")
    aliases = "".join(
        f"Host {h.name} {h.address}\nUser {h.user}\nHost {h.name}\nHostName {h.ssh_address}\n"
        for h in network.hosts
    )
    (tmp_path / "aliases").write_text(aliases)

    def make(lines="", *, identity=network.key, known=None, **options):
        if known is not None:
            (tmp_path / "known").write_text(known)
        (tmp_path / "config").write_text(
            f"{lines.replace('{job}', network.hosts[0].address)}\nHost *\nInclude {tmp_path}/alias*\n"
            f"IdentityFile {identity}\nIdentityAgent none\n"
            f"UserKnownHostsFile {tmp_path}/known\nGlobalKnownHostsFile /dev/null\n"
        )
        transport = SSHTransport(SSH(config_file=tmp_path / "config", **options))
        return stack.enter_context(contextlib.closing(transport))

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def agent(tmp_path):
    path = tmp_path / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL) as process:
        wait_until(path.exists)
        yield path
        process.kill()


def output(transport, host=NODE0, command="hostname", kind=ChannelStream, **options):
    with contextlib.closing(transport.open(host, command, **options)) as stream:
        assert isinstance(stream, kind)
        return b"".join(iter(stream.read, b"")).decode().strip()


def refusal(transport, host=NODE0, **options):
    with pytest.raises(HostError) as caught:
        transport.open(host, "true", **options)
    return caught.value.hosts[host.name]


def log_count(host, text):
    return host.sshd_log.read_text().count(text)


def hand_over(host, file):
    return host.write(file.name, file.read_text(), 0o600)


def authorize(host, public):
    host.write(".ssh/authorized_keys", public + "\n")


@pytest.mark.parametrize(
    "bad", [{"host_keys": "no"}, {"user": "-oX"}, {"connect_timeout": 0}, {"key": 3}, {"key": "a\nsecret"}]
)
def test_bad_values_are_refused(bad):
    with pytest.raises(SpecError, match=next(iter(bad))) as caught:
        SSH(**bad)
    assert "secret" not in str(caught.value)


def test_any_positive_timeout_is_taken():
    assert SSH(connect_timeout=1e-6).connect_timeout == 1e-6


@EVERY_WAY
def test_close_wakes_reader_and_writer_on_a_dead_network(connect, network, way):
    stream = connect(way).open(NODE0, "cat")
    for host in network.hosts[:2]:
        host.cut()
    with ThreadPoolExecutor() as pool:
        reader, writer = pool.submit(stream.read), pool.submit(stream.write, bytes(32 << 20))
        wait_until(writer.running)
        stream.close()
        assert reader.result(30) == b""
        assert isinstance(writer.exception(30), OSError)
    for host in network.hosts[:2]:
        host.kill()


@EVERY_WAY
def test_closing_the_transport_aborts_logins(connect, network, way):
    network.hosts[0].cut()
    transport = connect(way, connect_timeout=1000)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(refusal, transport)
        assert "within 0.3 s" in refusal(transport, timeout=0.3)
        transport.close()
        assert "cancelled" in waiting.result(30)
    assert "cancelled" in refusal(transport)
    network.hosts[1].kill()


def test_a_server_that_never_speaks_times_out(connect):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "within" in refusal(connect(), Host("127.0.0.1", port=server.getsockname()[1]), timeout=0.2)


@EITHER_WAY
def test_hopeless_logins_say_why_and_are_not_retried(connect, network, tmp_path, way):
    make_key(tmp_path / "stranger")
    transport = connect(way, identity=tmp_path / "stranger", connect_timeout=1000)
    before = log_count(network.hosts[0], "authenticating user")
    assert ("Permission denied" if way else "ssh-copy-id node0") in refusal(transport)
    assert wait_until(lambda: log_count(network.hosts[0], "authenticating user") - before) == 1
    assert "refused" in refusal(transport, Host("node0", port=23))
    assert "resolve" in refusal(transport, Host("nowhere"))


def test_bad_files_are_named(connect, tmp_path):
    assert "line 1" in refusal(connect("Prot 22"))
    assert "absent does not exist" in refusal(connect(key=tmp_path / "absent"))
    assert "absent" in refusal(SSHTransport(SSH(config_file=tmp_path / "absent")))
    assert "loop" in refusal(connect("Host node0\nProxyJump node1\nHost node1\nProxyJump node0"))


@EITHER_WAY
def test_dropped_handshakes_are_retried_within_a_bound(connect, network, way):
    host = network.hosts[0]
    host.configure_sshd("MaxStartups 1")
    with ThreadPoolExecutor() as pool, socket.create_connection((host.ssh_address, 22)) as hog:
        hog.recv(100)
        patient = pool.submit(output, connect(way), kind=object)
        wait_until(lambda: log_count(host, "past MaxStartups"))
        assert "hung up" in refusal(connect(way), timeout=1000)
        assert "MaxStartups" in refusal(connect(way, connect_timeout=0.5))
        hog.close()
        assert patient.result() == "box0"


def test_paramiko_logs_nothing(network):
    script = """if True:
        import logging, socket, sys, threading
        from launchlib.spec.hosts import Host
        from launchlib.spec.ssh import SSH
        from launchlib.transport.ssh.transport import SSHTransport
        logging.basicConfig()
        server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=lambda: server.accept()[0].close()).start()
        try:
            host = Host("127.0.0.1", port=server.getsockname()[1])
            SSHTransport(SSH(config_file=sys.argv[1])).open(host, "true", timeout=30)
        except Exception as error:
            print(error)
    """
    done = subprocess.run(
        [sys.executable, "-c", script, network.ssh.config_file], capture_output=True, text=True
    )
    assert "hung up" in done.stdout
    assert done.stderr == ""


def test_port_user_and_setenv(connect, network):
    network.hosts[0].configure_sshd("Port 2200", "AcceptEnv COLOUR")
    assert output(connect("Port 2200 # comment\nSetEnv COLOUR=a=b"), command="echo $COLOUR") == "a=b"
    transport = connect("User absent", user="missing")
    assert "missing@" in refusal(transport, Host("node0", port=2200))
    assert output(transport, Host("node0", port=2200, user="root")) == "box0"


def test_a_jump_chain_is_dialled_in_order_and_shared(connect, network):
    first, second, *inner = network.hosts
    lines = f"Host inner*\nProxyJump root@node0:22,{second.address}\n"
    lines += "".join(f"Host inner{i}\nHostName {host.address}\n" for i, host in enumerate(inner))
    transport = connect(lines)
    before = [log_count(host, "Accepted") for host in (first, second)]
    with ThreadPoolExecutor() as pool:
        peers = list(
            pool.map(
                lambda i: output(transport, Host(f"inner{i}"), "echo $SSH_CLIENT", ProgramStream), range(3)
            )
        )
    assert {peer.split()[0] for peer in peers} == {second.address}
    assert [log_count(host, "Accepted") - 1 for host in (first, second)] == before
    assert "cannot reach" in refusal(transport, Host("inner0", port=23))


def test_a_jump_host_that_died_in_silence_is_replaced(connect, network):
    transport = connect("Host node0\nProxyJump node1\nHostName {job}")
    assert output(transport, kind=ProgramStream) == "box0"
    jump = network.hosts[1]
    jump.cut()
    jump.kill()
    assert "within" in refusal(transport, timeout=0.2)
    jump.reset()
    assert output(transport, kind=ProgramStream, timeout=30) == "box0"
    jump.kill()
    assert "at the jump host node1" in refusal(transport)


@EVERY_WAY
def test_an_alias_that_was_made_for_a_tunnel_still_carries_input(connect, way):
    transport = connect(f"SessionType none\nForkAfterAuthentication yes\nStdinNull yes\n{way}")
    with contextlib.closing(transport.open(NODE0, "head -n 1")) as stream:
        stream.write(b"there and back\n")
        assert b"".join(iter(stream.read, b"")) == b"there and back\n"


def test_proxy_command(connect, tmp_path):
    lines = f"Host node0\nHostName {{job}}\nProxyCommand ssh -F {tmp_path}/config -W %h:%p node1"
    assert output(connect(lines), kind=ProgramStream) == "box0"


def test_a_proxy_command_that_hangs_is_ended(connect, tmp_path):
    transport = connect(f"ProxyCommand sh -c 'echo $$ >{tmp_path}/pid; exec sleep 100'")
    with ThreadPoolExecutor() as pool:
        pool.submit(refusal, transport)
        pid = int(wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
        transport.close()
    wait_until(lambda: not alive(pid))


@pytest.mark.parametrize("shell", ["tcsh", "fish"])
def test_the_login_marker_works_in_other_shells(connect, network, shell):
    network.hosts[0].set_shell(require(shutil.which(shell), f"needs {shell}"))
    assert output(connect("ForwardAgent yes"), command="echo $SHELL", kind=ProgramStream).endswith(shell)


def test_a_control_master_is_used(connect, tmp_path):
    make_key(tmp_path / "stranger")
    lines = f"ControlMaster auto\nControlPath {tmp_path}/m-%n"
    assert output(connect(lines)) == "box0"
    with subprocess.Popen(
        ["ssh", "-F", tmp_path / "config", "-N", "node0"], stdin=subprocess.DEVNULL
    ) as master:
        try:
            wait_until((tmp_path / "m-node0").exists)
            assert output(connect(lines, identity=tmp_path / "stranger"), kind=ProgramStream) == "box0"
        finally:
            master.terminate()


def test_algorithms_that_paramiko_lacks(connect, network):
    network.hosts[0].configure_sshd("Ciphers chacha20-poly1305@openssh.com")
    assert output(connect(), kind=ProgramStream) == "box0"


def test_without_the_ssh_program_a_configuration_is_not_guessed_at(connect, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "openssh-client" in refusal(connect())


def test_a_plain_login_needs_no_ssh_program(network, tmp_path, monkeypatch):
    monkeypatch.setattr("launchlib.transport.ssh.config._FILES", ["~/.ssh/config"])
    monkeypatch.setattr("launchlib.transport.ssh.config._account", lambda: ("root", str(tmp_path)))
    config = tmp_path / ".ssh/config"
    config.parent.mkdir()
    config.write_text("Host other\nPort 23\n")
    (tmp_path / ".ssh/id_rsa").write_text("not a key that Paramiko reads")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    host = Host(network.hosts[0].ssh_address)
    with contextlib.closing(SSHTransport(SSH(key=network.key))) as strict:
        assert "not in known_hosts" in refusal(strict, host)
        with contextlib.closing(SSHTransport(SSH(key=network.key, host_keys="accept-new"))) as trusting:
            assert output(trusting, host) == "box0"
        assert output(strict, host) == "box0"
    for lines in ("Port 23", "Include more", "Match all\nPort 23", "unreadable"):
        config.write_text(lines)
        assert "openssh-client" in refusal(SSHTransport(SSH(key=network.key)), host)


def test_an_account_without_a_shell_says_so(connect, network):
    network.hosts[0].set_shell("/usr/sbin/nologin")
    assert "not available" in refusal(connect("ForwardAgent yes"))


@pytest.mark.parametrize("kind", ["ecdsa", "rsa"])
def test_key_files(connect, network, tmp_path, kind):
    authorize(network.hosts[0], make_key(tmp_path / "my key-node0", kind))
    assert output(connect(identity=f'"{tmp_path}/my key-node0"')) == "box0"
    assert output(connect(identity=f'"{tmp_path}/my key-%n"'), kind=ProgramStream) == "box0"
    assert output(connect(identity="/absent", key=tmp_path / "my key-node0")) == "box0"


def test_agent_and_identities_only(connect, network, tmp_path, agent, monkeypatch):
    key = tmp_path / "mine"
    authorize(network.hosts[0], make_key(key))
    monkeypatch.setenv("SSH_AUTH_SOCK", str(agent))
    strangers = [tmp_path / f"stranger{i}" for i in range(7)]
    for stranger in strangers:
        make_key(stranger)
    subprocess.run(["ssh-add", "-q", key], check=True)
    assert output(connect("IdentityAgent SSH_AUTH_SOCK", identity="/absent")) == "box0"
    assert "no key" in refusal(connect(f"IdentityAgent {agent}\nIdentitiesOnly yes", identity="/absent"))

    subprocess.run(["ssh-add", "-qD"], check=True)
    subprocess.run(["ssh-add", "-q", *strangers, key], check=True)
    subprocess.run(["ssh-keygen", "-q", "-p", "-a1", "-N", "phrase", "-f", key], check=True)
    assert output(connect(f"IdentityAgent {agent}\nIdentitiesOnly yes", identity=f"{key}.pub")) == "box0"
    assert output(connect(f"IdentityAgent {agent}", identity=key)) == "box0"
    os.remove(f"{key}.pub")
    assert output(connect(f"IdentityAgent {agent}", identity=key), kind=ProgramStream) == "box0"
    assert "ssh-add" in refusal(connect(identity=key))
    assert "then hung up" in refusal(connect(f"IdentityAgent {agent}", identity="/absent"))


def test_passwords_are_never_asked_for(connect, network):
    network.hosts[0].configure_sshd("PubkeyAuthentication no", "PasswordAuthentication yes")
    assert "takes only password" in refusal(connect())


def test_a_host_that_asks_for_no_key_or_for_two(connect, network, tmp_path):
    host = network.hosts[0]
    authorize(host, make_key(tmp_path / "second"))
    host.configure_sshd("AuthenticationMethods publickey,publickey")
    assert output(connect(key=tmp_path / "second")) == "box0"

    passwd = host.folder / "passwd"
    passwd.write_text(passwd.read_text().replace("root:*:", "root::"))
    host.configure_sshd("PasswordAuthentication yes", "PermitEmptyPasswords yes", "PermitRootLogin yes")
    assert output(connect(identity="/absent")) == "box0"


def test_certificates(connect, network, tmp_path):
    authority = make_key(tmp_path / "ca")
    sign = ["ssh-keygen", "-q", "-s", tmp_path / "ca", "-I", "test"]
    for name, flags in (("user", ["-n", "root"]), ("host", ["-h", "-n", network.hosts[0].ssh_address])):
        make_key(tmp_path / name)
        subprocess.run([*sign, *flags, tmp_path / f"{name}.pub"], check=True)
    authorize(network.hosts[0], f"cert-authority {authority}")
    assert output(connect(identity=tmp_path / "user"), kind=ProgramStream) == "box0"
    key, certificate = (hand_over(network.hosts[0], tmp_path / name) for name in ("host", "host-cert.pub"))
    network.hosts[0].configure_sshd(f"HostKey {key}", f"HostCertificate {certificate}")
    transport = connect(known=f"@cert-authority * {authority}\n")
    assert output(transport, kind=ProgramStream) == "box0"
    assert "verification failed" in refusal(transport, Host("node2"))


@pytest.mark.parametrize(
    ("lines", "known", "complaint"),
    [
        ("", "", "not in known_hosts"),
        ("", "{address} {other}", "differs"),
        ("", "{address} {other}\nbroken line\n\n# note\nx,{address}\t{key} comment\r", None),
        ("", "10.?*,!10.0.0.0 {key}", None),
        ("", "*,!{address} {key}", "not in known_hosts"),
        ("", "{address} {key}\n@revoked * {key}", "revoked"),
        ("", "{address} {key}\n@revoked * {other}\n@cert-authority *.test {other}", None),
        ("", "* {other}\n{address} {key}", None),
        ("HostKeyAlias Pool", "pool {key}", None),
        ("HostKeyAlias pool", "x,POOL {key}", None),
        ("HostKeyAlias pool", "{address} {key}", "not in known_hosts"),
        ("StrictHostKeyChecking accept-new", "{address} {other}", "differs"),
        ("StrictHostKeyChecking no", "{address} {other}", None),
    ],
)
def test_host_keys_are_judged_as_ssh_judges_them(connect, network, tmp_path, lines, known, complaint):
    values = {"address": network.hosts[0].ssh_address, "key": network.host_key}
    transport = connect(lines, known=known.format(**values, other=make_key(tmp_path / "other")) + "\n")
    assert complaint in refusal(transport) if complaint else output(transport) == "box0"
    argv = ["ssh", "-F", tmp_path / "config", "-oBatchMode=yes", "node0", "true"]
    assert subprocess.run(argv, stdin=subprocess.DEVNULL).returncode == (255 if complaint else 0)


@EITHER_WAY
def test_accept_new_records_a_hashed_key_that_strict_then_finds(connect, network, tmp_path, way):
    network.hosts[0].configure_sshd("Port 2200")
    lines = "Port 2200\nHashKnownHosts yes\n"
    note = "# note\n" if way else "# no final newline"
    assert output(connect(lines + way, known=note, host_keys="off"), kind=object) == "box0"
    assert (
        "host key" in refusal(connect(f"{lines}{way}\nStrictHostKeyChecking no", host_keys="strict")).lower()
    )
    assert output(connect(lines + way, host_keys="accept-new"), kind=object) == "box0"
    assert Path(tmp_path / "known").read_text().splitlines()[1].startswith("|1|")
    assert output(connect(lines)) == "box0"
    assert output(connect(lines + "ForwardAgent yes"), kind=ProgramStream) == "box0"


def test_the_known_type_of_host_key_is_asked_for(connect, network, tmp_path):
    public = make_key(tmp_path / "ecdsa", "ecdsa")
    network.hosts[0].configure_sshd(f"HostKey {hand_over(network.hosts[0], tmp_path / 'ecdsa')}")
    assert output(connect(known=f"* {public}\n")) == "box0"
