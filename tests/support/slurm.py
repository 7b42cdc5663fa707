"""A real Slurm cluster on test hosts: slurmctld, a login node, and nodes with two stand-in GPUs each.

They have the same settings and munge key, each on its own disk, and share no folder.
"""

import contextlib
import os
import subprocess
from pathlib import Path

from . import wait_until
from .namespaces import SYSTEM_PATH, find
from .platforms import fake_gpus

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
_FOLDER = Path("/var/slurm")
VARIABLES = {
    "SLURM_CONF": _FOLDER / "slurm.conf",
    "PATH": f"{_FOLDER}/bin:{SYSTEM_PATH}",
    "LD_LIBRARY_PATH": _FOLDER / "bin",
}


def missing_programs():
    return [name for name in PROGRAMS if not find(name)]


class SlurmCluster:
    """A context manager over a ``resolvable`` Network, whose first host has slurmctld.

    That is the login node too, or with ``own_controller`` the second one is.
    """

    def __init__(self, network, own_controller=False, settings=()):
        self.network, self._settings = network, settings
        self.controller = network.hosts[0]
        self.login, *self.nodes = network.hosts[own_controller:]
        self._env = {**VARIABLES, "PATH": f"{Path(self.login.python).parent}:{VARIABLES['PATH']}"}

    def __enter__(self):
        with contextlib.ExitStack() as self._undo:
            self._build()
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def run(self, *argv, check=True, timeout=120, env=None, on=None, **options):
        """By default ``on`` the login node. Returns a CompletedProcess, whose stdout holds both streams."""
        options.update(env={**self._env, **(env or {})}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        with (on or self.login).popen(argv, text=True, **options) as process:
            try:
                output = process.communicate(timeout=timeout)[0]
            except subprocess.TimeoutExpired as error:
                raise AssertionError(f"{argv} still runs after {timeout} s:\n{error.output}") from None
            finally:
                process.kill()
        assert not (check and process.returncode), f"{argv} exited {process.returncode}:\n{output}"
        return subprocess.CompletedProcess(argv, process.returncode, output)

    def jobs(self):
        return self.run("squeue", "--noheader", "--format=%i", on=self.controller).stdout.split()

    def drain(self):
        """Cancel every job, and wait until the nodes are free."""
        if jobs := self.jobs():
            self.run("scancel", *jobs, check=False, on=self.controller, as_root=True)
        wait_until(lambda: not self.jobs(), KILL_WAIT + 30, "Slurm's jobs to end")

    def _start_munge(self, host):
        names = ("socket", "key-file", "pid-file", "seed-file")
        self._serve(host, "munged", "--foreground", "--force", *(f"--{n}={_FOLDER}/munge.{n}" for n in names))
        wait_until(host.disk(_FOLDER / "munge.socket").exists, what=f"munged on {host.name}")

    def _build(self):
        key = os.urandom(128)
        for host in self.network.hosts:
            self._write_files(host, key)
            self._start_munge(host)
        self._serve(self.controller, "slurmctld", "-D", "-i")
        for node in self.nodes:
            fake_gpus(node.disk(_FOLDER / "bin"), 2)
            self._serve(node, "slurmd", "-D", "-N", node.name)
        idle, states = ["idle"] * len(self.nodes), ("sinfo", "--noheader", "--Node", "--format=%T")
        wait_until(lambda: self.run(*states, check=False).stdout.split() == idle, 60, "idle nodes")
        self._undo.callback(self.drain)

    def _serve(self, host, program, *arguments):
        with open(host.disk(_FOLDER / f"{program}.log"), "w") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True, "as_root": True}
            process = host.popen([find(program), *arguments], env=self._env, cwd="/", **options)
        self._undo.callback(process.wait)
        self._undo.callback(process.kill)

    def _write_files(self, host, key):
        folder = host.disk(_FOLDER)
        (folder / "state").mkdir(parents=True)
        (folder / "munge.key-file").write_bytes(key)
        (folder / "munge.key-file").chmod(0o600)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        # Slurm wants a device file for each GPU, and never opens it.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        nodes = [
            f"NodeName={node.name} NodeAddr={node.address} CPUs={os.cpu_count()} RealMemory=1000 Gres=gpu:2"
            for node in self.nodes
        ]
        settings = [
            "ClusterName=test",
            f"SlurmctldHost={self.controller.name}({self.controller.address})",
            "SlurmUser=root",
            f"AuthInfo=socket={_FOLDER}/munge.socket",
            f"StateSaveLocation={_FOLDER}/state",
            f"SlurmctldPidFile={_FOLDER}/slurmctld.pid",
            f"SlurmdPidFile={_FOLDER}/slurmd.pid",
            f"SlurmdSpoolDir={_FOLDER}/state",
            "SlurmdParameters=config_overrides",
            "ProctrackType=proctrack/linuxproc",
            "TaskPlugin=task/affinity",
            "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_CPU",
            "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
            "LaunchParameters=use_interactive_step",
            "GresTypes=gpu",
            "MailProg=/bin/true",
            "MessageTimeout=60",
            f"KillWait={KILL_WAIT}",
            *self._settings,
        ]
        settings = [
            *{line.partition("=")[0]: line for line in settings}.values(),
            *nodes,
            "PartitionName=all Nodes=ALL Default=YES",
        ]
        (folder / "slurm.conf").write_text("\n".join(settings) + "\n")
