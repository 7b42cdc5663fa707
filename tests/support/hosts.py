"""Hosts for tests and benchmarks: a real sshd each, with a network, a disk and a process table of its own.

They are awkward on purpose, in the ways that real clusters are; docs/contributing.md has the list.
"""

import contextlib
import functools
import itertools
import os
import resource
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from launchlib.spec.ssh import SSH

from . import OPENSSH, janitor, namespaces, wait_until
from .disks import Disk, open_to_all, remove
from .namespaces import find, in_new_thread, ip
from .software import PACKAGES_ON_HOSTS, make_environment

DECOY_ADDRESS = "172.17.0.1"
_SSHD_FOLDER = Path("/var/sshd")
_subnets = itertools.cycle(range(1, 100))


def unavailable():
    """Isolate this process, and say why it cannot make test hosts. None if it can."""
    missing = [name for name in ("sshd", "ssh", "ssh-keygen", "nsenter", "tcsh") if not find(name)]
    missing += [] if (OPENSSH / "bin/sshd").exists() else [f"OpenSSH 10 in {OPENSSH}"]
    return namespaces.isolate() or (f"needs {', '.join(missing)}" if missing else None)


def make_key(path, kind="ed25519"):
    """Write a key pair, and return the public half as 'type base64'."""
    size = ["-b", "2048"] if kind == "rsa" else []
    subprocess.run(["ssh-keygen", "-q", "-t", kind, *size, "-N", "", "-C", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip()


def _mac(address):
    return "02:00:" + socket.inet_aton(address).hex(":")


def outer_pid(table, pid):
    """Our number for the process that is ``pid`` in the table ``pid:[...]``. None once it is gone."""
    if table == os.readlink("/proc/self/ns/pid"):
        return pid
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{name}/ns/pid") == table:
                status = Path(f"/proc/{name}/status").read_text()
                if status.partition("NSpid:")[2].partition("\n")[0].split()[-1:] == [str(pid)]:
                    return int(name)
    return None


class Machine:
    """One test host. ``address`` and ``interface`` are on the job network.

    ``home`` and ``python`` are paths on the host; ``disk(path)`` is where a test finds such a path.
    """

    def __init__(self, network, index, name, is_odd):
        self.network = network
        self.name = name
        self.hostname = name if network.resolvable else f"box{index}"
        suffix = f"{index // 200}.{index % 200 + 10}"
        self.ssh_address = f"10.{network.subnet}.{suffix}"
        self.address = f"10.{100 + network.subnet}.{suffix}"
        self.interface = f"fab{index}"
        self.user, self.uid = ("guest", 1500) if is_odd else ("root", 0)
        self.home = Path("/home", self.user)
        self.python = "/srv/envs/train/bin/python" if is_odd else "/opt/env/bin/python"
        self.folder = network.folder / str(index)
        self.disk = Disk(self.folder / "disk")
        self.sshd_log = self.disk(_SSHD_FOLDER / "log")
        self.init = self.sshd = None
        self.namespaces = {}
        self._prefix = Path(self.python).parents[1]
        self.path = f"{self._prefix}/bin:{namespaces.SYSTEM_PATH}"
        self._usual_shell = find("tcsh") if is_odd else "/bin/bash"
        self._sshd_program = OPENSSH / "bin/sshd" if is_odd else find("sshd")
        self._ssh_port = f"m{network.subnet}p{index}"
        self._job_port = f"j{network.subnet}p{index}"
        self._sshd_options = ()
        self._started = []
        self._is_cut = False
        self._has_sshd = True

    def __repr__(self):
        return f"<test host {self.name}>"

    def popen(self, command, *, env=None, cwd=None, as_root=False, **options):
        """Start an argv or shell text here, in a login's environment plus ``env``."""
        argv = ["sh", "-c", command] if isinstance(command, str) else list(map(str, command))
        login = {"PATH": self.path, "HOME": self.home, "USER": self.user}
        # nsenter would fork to change the process table, and then pass no signal on.
        enter = [f"--{kind}={self._namespace(kind)}" for kind in self.namespaces if kind != "pid"]
        enter += [] if as_root else [f"--setuid={self.uid}", f"--setgid={self.uid}"]
        options.setdefault("stdin", subprocess.DEVNULL)

        def start():
            namespaces.start_children_in(self.namespaces["pid"])
            return subprocess.Popen(
                [find("nsenter"), *enter, find("env"), "-C", cwd or self.home, *argv],
                env={name: str(value) for name, value in {**login, **(env or {})}.items()},
                **options,
            )

        self._started = [*(p for p in self._started if p.returncode is None), in_new_thread(start)]
        return self._started[-1]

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

    def write(self, path, text, mode=0o644):
        """Give the host's user a file; ``path`` is on the host, and may start from the home."""
        target = self.disk(self.home / path)
        made = [folder for folder in target.parents if not folder.exists()]
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text)
        target.chmod(mode)
        for owned in (target, *made):
            os.chown(owned, self.uid, self.uid)
        return self.home / path

    def pids(self):
        """Every live process here but init and sshd's listener, by our numbers."""
        found = janitor.pids_in([self.namespaces["net"]])
        return [pid for pid in found if pid not in (self.init.pid, self.sshd.pid)]

    def outer_pid(self, pid):
        """Our number for the process that the host knows as ``pid``."""
        return outer_pid(os.readlink(self._namespace("pid")), pid)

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
        janitor.kill_all_in([self.namespaces["net"]], but=self.init.pid)
        self.sshd.wait()

    def remove_sshd(self):
        """As on a cluster's compute nodes."""
        self._has_sshd = False
        self.sshd.kill()
        self.sshd.wait()

    @contextlib.contextmanager
    def sshd_back(self):
        self._has_sshd = True
        self.revive()
        try:
            yield
        finally:
            self.remove_sshd()

    def revive(self):
        if self._has_sshd and self.sshd.poll() is not None:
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
        others = [line for line in self.network.passwd if line.partition(":")[0] != self.user]
        own = f"{self.user}:*:{self.uid}:{self.uid}::{self.home}:{shell}\n"
        (self.folder / "passwd").write_text(own + "".join(others))

    def mount(self, folder, at=None):
        """Show this host a folder of ours, read-only."""
        self.disk.mount(folder, at or folder, writable=False)

    def hide(self, folder):
        """Give this host an empty ``folder``, on a file system of its own."""
        self.disk.hide(folder)

    def install_launchlib(self):
        self.mount(self.network.environment_with_launchlib, at=self._prefix)

    def reset(self):
        """Undo whatever a test has broken, mounted, installed or left in the home."""
        self.heal()
        self.disk.unmount_all()
        self._empty_home()
        self.set_shell(self._usual_shell)
        if self._sshd_options:
            self.configure_sshd()
        self.revive()

    def _namespace(self, kind):
        return f"/proc/{os.getpid()}/fd/{self.namespaces[kind]}"

    def _empty_home(self):
        home = self.disk(self.home)
        home.mkdir(parents=True, exist_ok=True)
        os.chown(home, self.uid, self.uid)
        for entry in home.iterdir():
            remove(entry)

    def _create(self):
        self._empty_home()
        self.disk(_SSHD_FOLDER).mkdir(parents=True)
        for name in ("host_key", "key.pub"):
            shutil.copy(self.network.folder / name, self.disk(_SSHD_FOLDER))
        names = self.network.host_names or f"127.0.1.1 {self.hostname}\n"
        (self.folder / "hosts").write_text(namespaces.LOOPBACK_NAMES + names)
        (self.folder / "shadow").touch()  # The machine's root account may be locked.
        self.set_shell(self._usual_shell)
        namespaces.unshare(
            namespaces.NET | namespaces.MOUNT | namespaces.UTS | namespaces.IPC | namespaces.PID
        )
        socket.sethostname(self.hostname)
        self.namespaces = {kind: namespaces.hold(kind) for kind in ("net", "uts", "ipc")}
        # A process that ignores SIGCHLD reaps every orphan. Its root moves when this thread's does.
        init = [find("env"), "--ignore-signal=CHLD", "sleep", "infinity"]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self.init = subprocess.Popen(init, cwd="/", start_new_session=True, **quiet)
        self.namespaces["pid"] = namespaces.hold("pid_for_children")
        wait_until(lambda: Path(f"/proc/{self.init.pid}/comm").read_text() == "sleep\n")
        replaced = {f"/etc/{name}": self.folder / name for name in ("hosts", "shadow", "passwd")}
        self.namespaces["mount"] = self.disk.become_root(replaced, self.network.environment, self._prefix)
        subprocess.run([find("mount"), "-t", "proc", "proc", "/proc"], check=True)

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
        self.disk(_SSHD_FOLDER / "pid").unlink(missing_ok=True)
        options = [
            *self._sshd_options,
            *self.network.sshd_options,
            f"HostKey {_SSHD_FOLDER}/host_key",
            f"AuthorizedKeysFile {_SSHD_FOLDER}/key.pub .ssh/authorized_keys",
            f"PidFile {_SSHD_FOLDER}/pid",
            f"SetEnv PATH={self.path}",
            "AddressFamily inet",
            "StrictModes no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
        ]
        self.disk(_SSHD_FOLDER / "config").write_text("\n".join(options) + "\n")
        self.sshd = self.popen(
            [self._sshd_program, "-D", "-f", _SSHD_FOLDER / "config", "-E", _SSHD_FOLDER / "log"],
            cwd="/",
            as_root=True,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _wait_for_sshd(self):
        ready = self.disk(_SSHD_FOLDER / "pid")
        wait_until(lambda: ready.exists() or self.sshd.poll() is not None, what=f"sshd on {self.name}")
        assert self.sshd.poll() is None, self.sshd_log.read_text()

    def _reap(self):
        for process in filter(None, [*self._started, self.init]):  # init ends only after all the others.
            process.wait()
        for fd in self.namespaces.values():
            os.close(fd)


class Network:
    """``count`` test hosts, as a context manager. Entering it isolates the calling process for good.

    names: the SSH aliases, by default node0, node1, ...
    odd: the indices of the hosts that have another user, login shell, Python path and sshd.
    trust: see trust().
    resolvable: each alias is its host's own name, and resolves everywhere to its job address.
        The controller joins the job network too, at ``controller_job_address``.
    sshd_options: sshd_config lines for every host.
    """

    def __init__(self, count, *, names=None, odd=(), trust=False, resolvable=False, sshd_options=()):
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
        self._odd, self._always_trust = odd, trust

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

    def share(self, folder):
        """Mount a folder of ours on every host, at the same path, as a network file system would."""
        open_to_all(folder)
        for host in self.hosts:
            host.disk.mount(folder, folder, writable=True)
        return folder

    def install_launchlib(self):
        for host in self.hosts:
            host.install_launchlib()

    @functools.cached_property
    def environment_with_launchlib(self):
        return make_environment(self.folder / "env-launchlib", PACKAGES_ON_HOSTS, with_launchlib=True)

    def trust(self):
        """Let the hosts log in to each other by job address, as a hand-typed mpirun needs."""
        users = "".join(f"Host {host.address}\n  User {host.user}\n" for host in self.hosts)
        for host in self.hosts:
            host.write(".ssh/id_ed25519", self.key.read_text(), 0o600)
            host.write(".ssh/known_hosts", f"* {self.host_key}\n")
            host.write(".ssh/config", users)

    def _build(self):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 16 * len(self.names)), hard), hard))
        self.folder = Path(tempfile.mkdtemp(prefix="ll-net-", dir="/tmp"))
        self._undo.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.folder.chmod(0o755)
        self.passwd = Path("/etc/passwd").read_text().splitlines(keepends=True)
        self.environment = make_environment(self.folder / "env", PACKAGES_ON_HOSTS)
        self.hosts = [Machine(self, index, name, index in self._odd) for index, name in enumerate(self.names)]
        self._write_ssh_files()
        self._add_bridges()
        if self.resolvable:
            self._publish_names()
        self._undo.callback(self._remove_hosts)
        for host in self.hosts:
            in_new_thread(host._create)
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
            + "".join(f"Host {h.name} {h.address}\n  User {h.user}\n" for h in self.hosts if h.uid)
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
            host._reap()
