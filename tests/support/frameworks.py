"""DistDGL's files and Paddle's nodes, on test hosts."""

import json
import subprocess
import sys
from pathlib import Path

from launchlib import Host, Launcher

from . import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
DGL_FILES = {"ip_config": "ip_config.txt", "part_config": "data/toy.json"}


def write_dgl_files(folder, lines, parts=None):
    (folder / "data").mkdir(exist_ok=True)
    (folder / "ip_config.txt").write_text("".join(f"{line}\n" for line in lines))
    (folder / "data/toy.json").write_text(json.dumps({"graph_name": "toy", "num_parts": parts or len(lines)}))


def dgl_launcher(network, **options):
    """ip_config holds job addresses, which the controller cannot reach, so the hosts say how to log in."""
    hosts = [Host(host.name, address=host.address) for host in network.hosts]
    return Launcher(hosts, ssh=network.ssh, backend=None, **options)


def dgl_command_line(network, workspace, *flags):
    """Here the ssh configuration leads from each job address to its host."""
    config = workspace / "ssh_config"
    routes = "".join(f"Host {host.address}\n  HostName {host.ssh_address}\n" for host in network.hosts)
    config.write_text(routes + Path(network.ssh.config_file).read_text())
    files = [f"--{name}={path}" for name, path in DGL_FILES.items()]
    return [
        sys.executable,
        "-m",
        "launchlib.dgl",
        f"--workspace={workspace}",
        f"--ssh_config={config}",
        *files,
        *flags,
    ]


class PaddleNode:
    """``python -m launchlib.paddle`` on one host, in its home, as a pod would run it."""

    def __init__(self, host, arguments, variables):
        self.host, self.folder = host, host.disk(host.home)
        host.install_launchlib()
        with open(self.folder / "console", "wb") as console:
            self.process = host.popen(
                [host.python, "-m", "launchlib.paddle", *arguments],
                env={"POD_IP": host.address, **variables},
                stdout=console,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        print(f"--- {self.host.name}\n{self.read('console')}")

    def read(self, name="log/workerlog.0"):
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def expect(self, text, name="log/workerlog.0", times=1):
        wait_until(
            lambda: self.read(name).count(text) >= times, 90, f"{text!r} in {name} on {self.host.name}"
        )


def paddle_elastic_variables(etcd, nodes):
    return {
        "PADDLE_ELASTIC_SERVER": f"{etcd.address}:{etcd.ports[0]}",
        "PADDLE_ELASTIC_JOB_ID": "demo",
        "PADDLE_ELASTIC_NP": nodes,
        "PADDLE_ELASTIC_TTL": 5,
    }
