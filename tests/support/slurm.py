"""A real Slurm cluster on test hosts: slurmctld here, and a slurmd with two fake GPUs on each host."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from . import wait_until
from .namespaces import SYSTEM_PATH, find

PROGRAMS = (
    "munged",
    "slurmctld",
    "slurmd",
    "sbatch",
    "salloc",
    "srun",
    "scancel",
    "squeue",
    "sinfo",
    "scontrol",
)
KILL_WAIT = 60


def missing_programs():
    return [name for name in PROGRAMS if not find(name)]


class Slurm:
    """A context manager over a ``resolvable`` Network. ``env`` is what Slurm's commands need."""

    def __init__(self, network):
        self.network = network
        self.cpus = os.cpu_count()

    def __enter__(self):
        with contextlib.ExitStack() as self._undo:
            self._build()
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def popen(self, *argv, env=None, **options):
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(list(map(str, argv)), env={**self.env, **(env or {})}, text=True, **options)

    def run(self, *argv, check=True, timeout=120, **options):
        """Returns a CompletedProcess, whose stdout holds both streams."""
        with self.popen(*argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as process:
            try:
                output = process.communicate(timeout=timeout)[0]
            except subprocess.TimeoutExpired as error:
                raise AssertionError(f"{argv} still runs after {timeout} s:\n{error.output}") from None
            finally:
                process.kill()
        assert not (check and process.returncode), f"{argv} exited {process.returncode}:\n{output}"
        return subprocess.CompletedProcess(argv, process.returncode, output)

    def jobs(self):
        return self.run("squeue", "--noheader", "--format=%i").stdout.split()

    def drain(self):
        """Cancel every job, and wait until the nodes are free."""
        if jobs := self.jobs():
            self.run("scancel", *jobs, check=False)
        wait_until(lambda: not self.jobs(), KILL_WAIT + 30, "Slurm's jobs to end")

    def _build(self):
        folder = self.folder = Path(tempfile.mkdtemp(prefix="ll-slurm-", dir="/tmp"))
        self._undo.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.chmod(0o755)
        self.env = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{folder}/bin:{SYSTEM_PATH}",
            "XDG_STATE_HOME": str(folder / "launchlib-state"),
            "TMPDIR": str(folder / "tmp"),
            "HOME": str(folder),
        }
        self._write_files()
        munge = [
            f"--{name}={folder}/munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file")
        ]
        self._serve(self.popen, "munged", "--foreground", "--force", *munge)
        wait_until((folder / "munge.socket").exists, what="munged")
        self._serve(self.popen, "slurmctld", "-D", "-i")
        for host in self.network.hosts:

            def on_host(*argv, host=host, **options):
                return host.popen(argv, env=self.env, **options)

            self._serve(on_host, "slurmd", "-D", "-N", host.name, log=host.name)
        idle = ["idle"] * len(self.network.hosts)
        states = ("sinfo", "--noheader", "--Node", "--format=%T")
        wait_until(lambda: self.run(*states, check=False).stdout.split() == idle, 60, f"nodes; see {folder}")
        self._undo.callback(self.drain)

    def _serve(self, popen, program, *arguments, log=None):
        with open(self.folder / f"{log or program}.log", "w") as output:
            process = popen(find(program), *arguments, stdout=output, stderr=output, start_new_session=True)
        self._undo.callback(process.wait)
        self._undo.callback(process.kill)

    def _write_files(self):
        folder, network = self.folder, self.network
        for name in ("bin", "state", "tmp", *network.names):
            (folder / name).mkdir()
        (folder / "munge.key-file").write_bytes(os.urandom(128))
        (folder / "munge.key-file").chmod(0o600)
        (folder / "bin/nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Fake'; echo 'GPU 1: Fake'\n")
        (folder / "bin/nvidia-smi").chmod(0o755)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        # Slurm wants a device file for each GPU, and never opens it.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        nodes = [
            f"NodeName={host.name} NodeAddr={host.address} CPUs={self.cpus} RealMemory=1000 Gres=gpu:2"
            for host in network.hosts
        ]
        settings = [
            "ClusterName=test",
            f"SlurmctldHost={socket.gethostname().partition('.')[0]}({network.controller_job_address})",
            "SlurmUser=root",
            f"AuthInfo=socket={folder}/munge.socket",
            f"StateSaveLocation={folder}/state",
            f"SlurmctldPidFile={folder}/slurmctld.pid",
            f"SlurmdPidFile={folder}/%n/slurmd.pid",
            f"SlurmdSpoolDir={folder}/%n",
            "SlurmdParameters=config_overrides",
            "ProctrackType=proctrack/linuxproc",
            "TaskPlugin=task/affinity",
            "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_CPU",
            "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
            "LaunchParameters=use_interactive_step",
            "GresTypes=gpu",
            "MailProg=/bin/true",
            "MessageTimeout=60",
            f"KillWait={KILL_WAIT}",
            *nodes,
            "PartitionName=all Nodes=ALL Default=YES",
        ]
        (folder / "slurm.conf").write_text("\n".join(settings) + "\n")
