"""Stand-ins for a trainer, and the two ways of running an elastic job on test hosts."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from launchlib import Elastic, Launcher, Notice, Policy

from . import wait_until

WRITER = Path(__file__).with_name("elastic_writer.py")


class Ledger:
    """The file that every rank of WRITER appends to, as it would to a checkpoint, in a shared folder."""

    def __init__(self, folder):
        self.path = folder / "ledger"
        self.path.touch()
        self.command = ["python", "-I", "-S", shutil.copy(WRITER, folder), str(self.path)]
        self._seen = -1

    def entries(self):
        return [json.loads(line) for line in self.path.read_text().split("\n")[:-1]]

    def next_attempt(self, *hosts, slots=1):
        """Wait for a new attempt on just these hosts, and give each rank's entry, with our pid for it."""
        wanted = sorted(host.hostname for host in hosts for _ in range(slots))

        def found():
            entries = self.entries()
            latest = max((entry["attempt"] for entry in entries), default=-1)
            ranks = {entry["rank"]: entry for entry in entries if entry["attempt"] == latest > self._seen}
            is_whole = all(entry["world"] == len(wanted) for entry in ranks.values())
            if is_whole and sorted(entry["host"] for entry in ranks.values()) == wanted:
                return [ranks[rank] for rank in range(len(wanted))]

        ranks = wait_until(found, 90, f"an attempt on {wanted}")
        self._seen = ranks[0]["attempt"]
        assert len({entry["master"] for entry in ranks}) == 1
        by_name = {host.hostname: host for host in hosts}
        return [{**entry, "pid": by_name[entry["host"]].outer_pid(entry["pid"])} for entry in ranks]

    def resist_sigterm(self, host):
        Path(f"{self.path}.{host.hostname}").touch()

    def finish(self):
        Path(f"{self.path}.finish").touch()

    def assert_no_overlap(self):
        attempts = [entry["attempt"] for entry in self.entries()]
        assert attempts == sorted(attempts), "an attempt wrote after the next had begun"


def notices(job):
    return [event.text for event in job.events(follow=False) if isinstance(event, Notice)]


def said(job, text):
    """Wait for notices with this text in them."""
    return wait_until(lambda: [line for line in notices(job) if text in line], 90, repr(text))


def seats(ranks):
    return [entry["host"] for entry in ranks]


def terminate(host):
    """As when a machine shuts down: every process gets SIGTERM at the same moment."""
    pids = [host.sshd.pid, *host.pids()]
    for number, pid in itertools.product([signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT], pids):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    host.sshd.wait()


class _Mode:
    def __init__(self, network, ledger):
        self.network, self.ledger = network, ledger
        self._read = {}

    def expect(self, host, text):
        """Wait for a line that this host's log has not shown before."""

        def has_come():
            lines = self.log(host)
            for index in range(self._read.get(self.reader(host), 0), len(lines)):
                if text in lines[index]:
                    self._read[self.reader(host)] = index
                    return lines[index]

        try:
            return wait_until(has_come, 90)
        except AssertionError:
            raise AssertionError(f"no {text!r} in:\n" + "\n".join(self.log(host))) from None


class OneCaller(_Mode):
    def __init__(self, network, ledger, nodes, *, settle=0, wait=None, via="direct", **policy):
        super().__init__(network, ledger)
        self.job = None
        self._options = {"elastic": Elastic(nodes, settle=settle, wait=wait), "policy": Policy(**policy)}
        self._options.update(via=via, ssh=network.ssh, backend=None)

    def name(self, host):
        return host.name

    def reader(self, host):
        return None

    def join(self, *hosts):
        names = [host.name for host in hosts]
        if self.job:
            self.job.add_hosts(names)
        else:
            self.job = Launcher(names, **self._options).start(self.ledger.command)

    def log(self, host):
        return notices(self.job)

    def log_dir(self, host):
        return self.job.log_dir

    def returncode(self, host):
        return self.job.wait(90, check=False).returncode

    def error(self, host):
        return str(self.job.wait(90, check=False).error()).splitlines()

    def close(self):
        if self.job:
            self.job.close()


class OnEtcd(_Mode):
    """Each node runs ``launchlib run``. etcd is on the management network, and ranks use the job network."""

    def __init__(self, network, ledger, nodes, *, etcd, job_id, settle=0, via="direct", **flags):
        super().__init__(network, ledger)
        self.processes = {}
        network.install_launchlib()
        flags.update(elastic=nodes, etcd=",".join(etcd.endpoints), job_id=job_id, settle=settle, via=via)
        self._flags = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]

    def name(self, host):
        return host.address

    def reader(self, host):
        return host

    def join(self, *hosts):
        for host in hosts:
            own = ["--backend=none", f"--address={host.address}", f"--log-dir={self._folder(host)}"]
            with open(f"{self._folder(host)}.log", "ab") as log:
                self.processes[host] = host.popen(
                    ["python", "-m", "launchlib", "run", *self._flags, *own, *self.ledger.command],
                    stdout=log,
                    stderr=subprocess.STDOUT,
                )

    def log(self, host):
        return Path(f"{self._folder(host)}.log").read_text().splitlines()

    def log_dir(self, host):
        return max(self._folder(host).iterdir())

    def returncode(self, host):
        return self.processes[host].wait(90)

    def error(self, host):
        return self.log(host)

    def close(self):
        for host, process in self.processes.items():
            print(f"--- {host.name}", *self.log(host), sep="\n")
            process.terminate()
        for process in self.processes.values():
            process.wait()

    def _folder(self, host):
        return self.ledger.path.with_name(host.name)
