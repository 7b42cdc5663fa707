"""A real etcd cluster for tests, and a link to it that can be cut."""

import contextlib
import http.client
import http.server
import json
import os
import select
import shutil
import socket
import subprocess
import threading
from pathlib import Path

from launchlib.spec.elastic import Etcd
from support import require, wait_until

USER, PASSWORD = "trainer", "pass word$1"


class EtcdCluster:
    """``with EtcdCluster(tmp_path) as etcd``; then ``Elastic(..., etcd=etcd.spec())``.

    Clients connect to ``address``. ``tls`` also demands a client certificate. ``auth`` makes a user who may
    touch only /launchlib/. Tokens are etcd's default kind, or JWTs that last ``token_seconds``.
    """

    def __init__(self, folder, members=1, *, address="127.0.0.1", tls=False, auth=False, token_seconds=None):
        require(shutil.which("etcd") and shutil.which("etcdctl"), "needs etcd-server and etcd-client")
        self.folder = Path(folder) / "etcd"
        self.address, self.tls, self.auth, self.token_seconds = address, tls, auth, token_seconds
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(socket.create_server((address, 0))) for _ in range(2 * members)]
            ports = [listener.getsockname()[1] for listener in held]
        self.ports, self._peer_ports = ports[:members], ports[members:]
        self.endpoints = [f"{'https' if tls else 'http'}://{address}:{port}" for port in self.ports]
        self.processes = {}
        self._login = []

    def __enter__(self):
        self.folder.mkdir(parents=True)
        try:
            if self.tls or self.token_seconds:
                self._make_keys()
            self.start()
            if self.auth:
                self._enable_auth()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.folder)

    def spec(self, endpoints=None, **changes):
        options = {}
        if self.tls:
            options.update(
                ca=self._file("ca.crt"), cert=self._file("client.crt"), key=self._file("client.key")
            )
        if self.auth:
            options.update(user=USER, password=PASSWORD)
        return Etcd(endpoints or self.endpoints, **options | changes)

    def start(self, *members):
        """Start these members (by default all that are down) with their data, and wait for a quorum."""
        members = members or [n for n in range(len(self.ports)) if n not in self.processes]
        for member in members:
            with open(self._file(f"{member}.log"), "ab") as log:
                self.processes[member] = subprocess.Popen(
                    self._command(member), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=_clean_env()
                )
        for member in members:
            wait_until(lambda member=member: self._healthy(member), what=f"etcd; see {self.folder}")

    def stop(self, *members):
        """Kill these members, by default all."""
        for member in members or list(self.processes):
            process = self.processes.pop(member)
            process.kill()
            process.wait()

    def ctl(self, *args):
        """Run etcdctl, as root where that matters, and return its output."""
        return self._ctl(min(self.processes), *args)

    def leader(self):
        for member in self.processes:
            status = json.loads(self._ctl(member, "endpoint", "status", "-w", "json"))[0]["Status"]
            if status["leader"] == status["header"]["member_id"]:
                return member
        raise AssertionError("etcd has no leader")

    def _file(self, name):
        return str(self.folder / name)

    def _ctl(self, member, *args):
        command = ["etcdctl", "--endpoints", self.endpoints[member], *self._login, *args]
        if self.tls:
            spec = self.spec()
            command += ["--cacert", spec.ca, "--cert", spec.cert, "--key", spec.key]
        return subprocess.run(command, env=_clean_env(), capture_output=True, text=True, check=True).stdout

    def _healthy(self, member):
        assert self.processes[member].poll() is None, Path(self._file(f"{member}.log")).read_text()
        try:
            # etcdctl would back off for a second if it came before the port is open.
            socket.create_connection((self.address, self.ports[member]), 1).close()
            self._ctl(member, "endpoint", "health")
        except (OSError, subprocess.CalledProcessError):
            return False
        return True

    def _command(self, member):
        peers = [f"http://{self.address}:{port}" for port in self._peer_ports]
        options = {
            "name": f"m{member}",
            "data-dir": self._file(f"data{member}"),
            "listen-client-urls": self.endpoints[member],
            "advertise-client-urls": self.endpoints[member],
            "listen-peer-urls": peers[member],
            "initial-advertise-peer-urls": peers[member],
            "initial-cluster": ",".join(f"m{n}={url}" for n, url in enumerate(peers)),
            "heartbeat-interval": 20 if len(peers) == 1 else 50,
            "election-timeout": 100 if len(peers) == 1 else 500,
            "bcrypt-cost": 4,
        }
        if self.tls:
            options["cert-file"], options["key-file"] = self._file("server.crt"), self._file("server.key")
            options["trusted-ca-file"], options["client-cert-auth"] = self._file("ca.crt"), "true"
        if self.token_seconds:
            key = self._file("ca.key")
            options["auth-token"] = f"jwt,priv-key={key},sign-method=ES256,ttl={self.token_seconds}s"
        return ["etcd", *(f"--{name}={value}" for name, value in options.items())]

    def _make_keys(self):
        require(shutil.which("openssl"), "needs openssl")
        new = "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        leaf = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
        # With authentication on, etcd's HTTP gateway refuses a client certificate with a CN, like the last.
        for name, extra in [
            ("ca", "-addext keyUsage=keyCertSign"),
            ("server", f"{leaf} -addext subjectAltName=IP:{self.address}"),
            ("client", leaf),
            ("named", f"{leaf} -subj /CN={USER}"),
        ]:
            command = f"{new} -subj /O={name} -keyout {name}.key -out {name}.crt {extra}"
            subprocess.run(command.split(), cwd=self.folder, capture_output=True, check=True)

    def _enable_auth(self):
        for command in [
            ["user", "add", "root:root"],
            ["user", "add", f"{USER}:{PASSWORD}"],
            ["role", "add", "jobs"],
            ["role", "grant-permission", "jobs", "--prefix", "readwrite", "/launchlib/"],
            ["user", "grant-role", USER, "jobs"],
            ["auth", "enable"],
        ]:
            self._ctl(0, *command)
        self._login = ["--user", "root:root"]


def _clean_env():
    return {"PATH": os.environ["PATH"], "ETCDCTL_API": "3"}


@contextlib.contextmanager
def with_replies_of_3_6(cluster):
    """Gives an endpoint that passes requests on to ``cluster``, and words its errors as etcd 3.6 does.

    Debian and conda-forge have only 3.4. From 3.6 on an error is a google.rpc.Status, in a stream too.
    """

    def as_status(old):
        return {"code": old.get("code", old.get("grpc_code")), "message": old["message"]}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            with contextlib.closing(http.client.HTTPConnection(cluster.address, cluster.ports[0])) as etcd:
                etcd.request("POST", self.path, body, dict(self.headers))
                response = etcd.getresponse()
                reply = json.load(response)
            if error := reply.get("error"):
                reply = {"error": as_status(error)} if isinstance(error, dict) else as_status(reply)
            self.send_response_only(response.status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


class Link:
    """A TCP relay to the first member, at ``endpoint``. While ``cut`` is set it drops every byte."""

    def __init__(self, cluster):
        self.cut = False
        self._target = (cluster.address, cluster.ports[0])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._closed = False
        self._thread = threading.Thread(target=self._relay)
        self._thread.start()

    def close(self):
        self._closed = True
        self._thread.join()
        self._listener.close()

    def _relay(self):
        peers = {}
        while not self._closed:
            for ready in select.select([self._listener, *peers], [], [], 0.02)[0]:
                if ready is self._listener:
                    near, far = ready.accept()[0], socket.socket()
                    far.connect_ex(self._target)  # A refusal shows at the first read.
                    for end in near, far:
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    peers[near], peers[far] = far, near
                elif ready in peers and not self._pass_on(ready, peers[ready]):
                    peers.pop(peers[ready]).close()
                    peers.pop(ready).close()
        for end in peers:
            end.close()

    def _pass_on(self, source, target):
        try:
            data = source.recv(65536)
            if not self.cut:
                target.sendall(data)
        except OSError:
            return False
        return bool(data)
