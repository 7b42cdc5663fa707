"""Hosts for tests and benchmarks: a real sshd in its own network, mount and UTS namespaces each.

They are awkward on purpose, in the ways that real clusters are; docs/contributing.md has the list.
Process ids and the file system are shared with the caller, who is the controller.
"""

import contextlib
import itertools
import os
import resource
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launchlib.spec.ssh import SSH

from . import janitor, namespaces, wait_until
from .namespaces import find, ip, overlay

DECOY_ADDRESS = "172.17.0.1"
_subnets = itertools.cycle(range(1, 100))


def unavailable():
    """Isolate this process, and say why it cannot make test hosts. None if it can."""
    missing = [name for name in ("sshd", "ssh", "ssh-keygen", "nsenter") if not find(name)]
    return namespaces.isolate() or (f"needs {', '.join(missing)}" if missing else None)


def make_key(path, kind="ed25519"):
    """Write a key pair, and return the public half as 'type base64'."""
    size = ["-b", "2048"] if kind == "rsa" else []
    subprocess.run(["ssh-keygen", "-q", "-t", kind, *size, "-N", "", "-C", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip()


def _mac(address):
    return "02:00:" + socket.inet_aton(address).hex(":")


def _in_new_thread(function):
    """A thread can change its namespaces without taking the process along."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class Machine:
    """One test host. ``address`` and ``interface`` are on the job network."""

    def __init__(self, network, index, name):
        self.network = network
        self.name = name
        self.hostname = name if network.resolvable else f"box{index}"
        suffix = f"{index // 200}.{index % 200 + 10}"
        self.ssh_address = f"10.{network.subnet}.{suffix}"
        self.address = f"10.{100 + network.subnet}.{suffix}"
        self.interface = f"fab{index}"
        self.folder = network.folder / str(index)
        self.home = self.folder / "home"
        self.tmp = self.folder / "tmp"
        self.sshd_log = self.folder / "sshd.log"
        self.sshd = None
        self.namespaces = {}
        self._ssh_port = f"m{network.subnet}p{index}"
        self._job_port = f"j{network.subnet}p{index}"
        self._sshd_options = ()
        self._hidden = []
        self._is_cut = False

    def __repr__(self):
        return f"<test host {self.name}>"

    def popen(self, command, *, env=None, cwd=None, **options):
        """Start an argv or shell text here, in a login's environment plus ``env``."""
        argv = ["sh", "-c", command] if isinstance(command, str) else list(map(str, command))
        login = {"PATH": namespaces.SYSTEM_PATH, "HOME": self.home, "TMPDIR": self.tmp, "USER": "root"}
        enter = [f"--{kind}={self._namespace(kind)}" for kind in self.namespaces]
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(
            [find("nsenter"), *enter, find("env"), "-C", cwd or self.home, *argv],
            env={name: str(value) for name, value in {**login, **(env or {})}.items()},
            **options,
        )

    def run(self, command, *, check=True, timeout=60, **options):
        """Run an argv or shell text here. Returns a CompletedProcess, with its output as text."""
        pipe = subprocess.PIPE
        with self.popen(command, stdout=pipe, stderr=pipe, text=True, **options) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
            finally:
                process.kill()
        if check and process.returncode:
            raise AssertionError(f"{command!r} exited {process.returncode} on {self.name}:\n{stdout}{stderr}")
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def pids(self):
        """Every live process here but sshd's listener."""
        return [pid for pid in janitor.pids_in([self.namespaces["net"]]) if pid != self.sshd.pid]

    def cut(self, *, management_only=False):
        """Drop every packet to and from this host, and tell nobody."""
        ports = [self._ssh_port] if management_only else [self._ssh_port, self._job_port]
        self._is_cut = True
        ip(*(f"link set {port} nomaster" for port in ports))

    def heal(self):
        if self._is_cut:
            ip(*self._plug_in())
            self._is_cut = False

    def kill(self):
        """SIGKILL everything here. Peers see connections close; cut() first for a power failure."""
        janitor.kill_all_in([self.namespaces["net"]])
        self.sshd.wait()

    def revive(self):
        if self.sshd.poll() is not None:
            self._start_sshd()
            self._wait_for_sshd()

    def configure_sshd(self, *options):
        """Restart the listener with these sshd_config lines ahead of the usual ones."""
        self._sshd_options = options
        self.sshd.kill()
        self.sshd.wait()
        self.revive()

    def set_shell(self, shell):
        """Choose the login shell, by path."""
        users = [line for line in self.network.passwd if not line.startswith("root:")]
        (self.folder / "passwd").write_text(f"root:*:0:0:root:{self.home}:{shell}\n" + "".join(users))

    def hide(self, folder):
        """Give this host an empty ``folder`` of its own. To make a path absent, hide its parent."""
        self._change_mounts(lambda: namespaces.mount("tmpfs", folder))
        self._hidden.append(folder)

    def reset(self):
        """Undo cut, kill, hide, set_shell and configure_sshd."""
        self.heal()
        while self._hidden:
            with contextlib.suppress(OSError):  # Deleting the folder also removes the mount.
                self._change_mounts(lambda: namespaces.unmount(self._hidden.pop()))
        self.set_shell("/bin/bash")
        if self._sshd_options:
            self.configure_sshd()
        self.revive()

    def _namespace(self, kind):
        return f"/proc/{os.getpid()}/fd/{self.namespaces[kind]}"

    def _change_mounts(self, change):
        _in_new_thread(lambda: (namespaces.enter_mounts(self.namespaces["mount"]), change()))

    def _create(self):
        self.home.mkdir(parents=True)
        self.tmp.mkdir()
        namespaces.unshare(namespaces.NET | namespaces.MOUNT | namespaces.UTS)
        self.namespaces = {"net": namespaces.hold("net"), "mount": namespaces.hold("mnt")}
        self.namespaces["uts"] = namespaces.hold("uts")
        socket.sethostname(self.hostname)
        namespaces.mount("tmpfs", "/dev/shm")
        namespaces.mount("tmpfs", "/run")
        os.mkdir("/run/sshd", 0o755)
        names = self.network.host_names or f"127.0.1.1 {self.hostname}\n"
        overlay("/etc/hosts", namespaces.LOOPBACK_NAMES + names, self.folder)
        overlay("/etc/shadow", "", self.folder)  # The machine's root account may be locked.
        overlay("/etc/passwd", "", self.folder)
        self.set_shell("/bin/bash")

    def _cables(self):
        inside = f"netns {self._namespace('net')}"
        return [
            f"link add name {self._ssh_port} type veth"
            f" peer name eth0 address {_mac(self.ssh_address)} {inside}",
            f"link add name {self._job_port} type veth peer name {self.interface} {inside}",
            *(f"link set {port} addrgenmode none" for port in (self._ssh_port, self._job_port)),
            *self._plug_in(),
            # Without fixed neighbours, failing ARP would give a cut away.
            f"neigh add {self.ssh_address} lladdr {_mac(self.ssh_address)} dev {self.network.ssh_bridge}",
        ]

    def _plug_in(self):
        return [
            f"link set {self._ssh_port} master {self.network.ssh_bridge} up",
            f"link set {self._ssh_port} type bridge_slave isolated on",
            f"link set {self._job_port} master {self.network.job_bridge} up",
        ]

    def _bring_up(self):
        controller = self.network.controller_address
        lines = ["link set lo up", "link add name docker0 type bridge"]
        addresses = {"docker0": DECOY_ADDRESS, "eth0": self.ssh_address, self.interface: self.address}
        for device, address in addresses.items():
            lines += [f"link set {device} addrgenmode none", f"addr add {address}/16 dev {device}"]
            lines += [f"link set {device} up"]
        lines += [f"neigh add {controller} lladdr {_mac(controller)} dev eth0"]
        ip(*lines, f"route add default via {controller}", namespace=self._namespace("net"))

    def _start_sshd(self):
        shared = self.network.folder
        (self.folder / "sshd.pid").unlink(missing_ok=True)
        options = [
            *self._sshd_options,
            *self.network.sshd_options,
            f"HostKey {shared}/host_key",
            f"AuthorizedKeysFile {shared}/key.pub .ssh/authorized_keys",
            f"PidFile {self.folder}/sshd.pid",
            f"SetEnv TMPDIR={self.tmp}",
            "AddressFamily inet",
            "UsePAM no",
            "StrictModes no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
        ]
        (self.folder / "sshd_config").write_text("\n".join(options) + "\n")
        self.sshd = self.popen(
            [find("sshd"), "-D", "-f", self.folder / "sshd_config", "-E", self.sshd_log],
            cwd="/",
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=namespaces.adopt_orphans,  # The listener reaps any child, so it serves as init.
        )

    def _wait_for_sshd(self):
        ready = self.folder / "sshd.pid"
        wait_until(lambda: ready.exists() or self.sshd.poll() is not None, what=f"sshd on {self.name}")
        assert self.sshd.poll() is None, self.sshd_log.read_text()


class Network:
    """``count`` test hosts, as a context manager. Entering it isolates the calling process for good.

    names: the SSH aliases, by default node0, node1, ...
    trust: see trust().
    resolvable: each alias is its host's own name, and resolves everywhere to its job address.
        The controller joins the job network too, at ``controller_job_address``.
    sshd_options: sshd_config lines for every host.
    """

    def __init__(self, count, *, names=None, trust=False, resolvable=False, sshd_options=()):
        self.names = list(names or (f"node{index}" for index in range(count)))
        assert len(self.names) == count
        self.resolvable = resolvable
        self.sshd_options = sshd_options
        self.subnet = next(_subnets)
        self.ssh_bridge, self.job_bridge = f"mgmt{self.subnet}", f"job{self.subnet}"
        self.controller_address = f"10.{self.subnet}.0.1"
        self.controller_job_address = f"10.{100 + self.subnet}.0.1" if resolvable else None
        self.hosts = []
        self.host_names = ""
        self._always_trust = trust

    def __enter__(self):
        if reason := unavailable():
            raise RuntimeError(f"Network {reason}")
        if not namespaces.is_isolated():
            raise RuntimeError("this thread is older than isolate(), and would change the real network")
        with contextlib.ExitStack() as self._undo:
            self._build()
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def hostset(self, slots=None, count=None):
        """HostSet text for the first ``count`` hosts: hostset(2, 2) and hostset([2, 2]) are the same."""
        if not isinstance(slots, (list, tuple)):
            slots = [slots] * (count or len(self.hosts))
        pairs = zip(self.names[: len(slots)], slots, strict=True)
        return ",".join(name if n is None else f"{name}:{n}" for name, n in pairs)

    def trust(self):
        """Let the hosts log in to each other by job address, as a hand-typed mpirun needs."""
        for host in self.hosts:
            (host.home / ".ssh").mkdir(exist_ok=True)
            shutil.copy(self.key, host.home / ".ssh/id_ed25519")
            (host.home / ".ssh/known_hosts").write_text(f"* {self.host_key}\n")

    def _build(self):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 16 * len(self.names)), hard), hard))
        self.folder = Path(tempfile.mkdtemp(prefix="ll-net-", dir="/tmp"))
        self._undo.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.folder.chmod(0o755)
        self.passwd = Path("/etc/passwd").read_text().splitlines(keepends=True)
        self.hosts = [Machine(self, index, name) for index, name in enumerate(self.names)]
        self._write_ssh_files()
        self._add_bridges()
        if self.resolvable:
            self._publish_names()
        self._undo.callback(self._remove_hosts)
        for host in self.hosts:
            _in_new_thread(host._create)
        watcher = janitor.start([host.namespaces["net"] for host in self.hosts], self.folder)
        self._undo.callback(watcher.wait)
        self._undo.callback(watcher.kill)
        ip(*(line for host in self.hosts for line in host._cables()))
        for host in self.hosts:
            host._bring_up()
            host._start_sshd()
        for host in self.hosts:
            host._wait_for_sshd()
        if self._always_trust:
            self.trust()

    def _write_ssh_files(self):
        self.key, self.known_hosts = self.folder / "key", self.folder / "known_hosts"
        make_key(self.key)
        self.host_key = make_key(self.folder / "host_key")
        self.known_hosts.write_text("".join(f"{host.ssh_address} {self.host_key}\n" for host in self.hosts))
        self.ssh = SSH(config_file=self.folder / "ssh_config")
        Path(self.ssh.config_file).write_text(
            "".join(f"Host {host.name}\n  HostName {host.ssh_address}\n" for host in self.hosts)
            + f"Host *\n  User root\n  IdentityFile {self.key}\n  IdentitiesOnly yes\n  IdentityAgent none\n"
            + f"  UserKnownHostsFile {self.known_hosts}\n  GlobalKnownHostsFile /dev/null\n"
        )

    def _add_bridges(self):
        bridges = {self.ssh_bridge: self.controller_address, self.job_bridge: self.controller_job_address}
        for bridge, address in bridges.items():
            mac = f"address {_mac(address)}" if address else ""
            ip(f"link add name {bridge} {mac} type bridge", f"link set {bridge} addrgenmode none")
            self._undo.callback(ip, f"link del {bridge}")
            ip(f"link set {bridge} up", *([f"addr add {address}/16 dev {bridge}"] if address else []))
            Path(f"/proc/sys/net/ipv4/conf/{bridge}/forwarding").write_text("0")

    def _publish_names(self):
        names = "".join(f"{host.address} {host.name}\n" for host in self.hosts)
        self.host_names = f"{names}{self.controller_job_address} {socket.gethostname()}\n"
        private = Path("/etc/hosts")  # isolate() has put a copy in its place.
        private.write_text(private.read_text() + names)
        self._undo.callback(lambda: private.write_text(private.read_text().replace(names, "")))

    def _remove_hosts(self):
        janitor.kill_all_in([host.namespaces["net"] for host in self.hosts if host.namespaces])
        for host in self.hosts:
            if host.sshd:
                host.sshd.wait()
            for fd in host.namespaces.values():
                os.close(fd)
