"""A cluster as a laptop meets it: only the login host answers SSH, and the laptop has no Slurm."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from launchlib import Launcher, Slurm

from .namespaces import SYSTEM_PATH
from .slurm import PROGRAMS, VARIABLES, SlurmCluster

_NAMES = ["ctl", "login", "n1", "n2"]
_OF_LAUNCHER = ("env", "backend", "via", "ssh", "policy", "elastic", "warm", "log_dir", "echo")


class Lab(SlurmCluster):
    """slurmctld has a host of its own. The user is ``guest``, with tcsh, and the hosts share no folder."""

    def __init__(self, network, settings=()):
        super().__init__(network, own_controller=True, settings=settings)
        self.ssh = network.ssh
        self.callers_path = f"{Path(sys.executable).parent}:{network.folder / 'bin'}"

    def launcher(self, nodes=2, **arguments):
        """Takes the arguments of both Slurm and Launcher. By default there is no engine and no backend."""
        own = {name: arguments.pop(name) for name in _OF_LAUNCHER if name in arguments}
        hosts = Slurm(nodes, **{"login": self.login.name, **arguments})
        return Launcher(hosts, **{"ssh": self.ssh, "via": "direct", "backend": None, **own})

    def share_home(self):
        """Give the login host and the nodes one home, until the test ends. Returns our path to it."""
        home = self.login.disk(self.login.home)
        for node in self.nodes:
            node.disk.mount(home, node.home, writable=True)
        return home

    def reset(self):
        for host in self.network.hosts:
            host.heal()
        self.drain()
        for host in reversed(self.network.hosts):  # The nodes first, which may have the login's home.
            host.reset()

    def _build(self):
        for host in (self.controller, *self.nodes):
            host.remove_sshd()
        programs = self.network.folder / "bin"
        programs.mkdir()
        for folder in map(Path, SYSTEM_PATH.split(":")):
            for path in folder.glob("*"):
                if path.name not in (*PROGRAMS, "sacct") and not os.path.lexists(programs / path.name):
                    (programs / path.name).symlink_to(path)
        assert not shutil.which("sbatch", path=self.callers_path)
        super()._build()


@contextlib.contextmanager
def make_lab(make_network, settings=()):
    """``make_network`` is the fixture, or Network itself. The caller's PATH should be ``callers_path``."""
    variables = {**VARIABLES, "PATH": f"/srv/envs/train/bin:{VARIABLES['PATH']}"}
    options = ["SetEnv " + " ".join(f"{name}={value}" for name, value in variables.items())]
    layout = {"names": _NAMES, "odd": range(len(_NAMES)), "resolvable": True, "sshd_options": options}
    with make_network(len(_NAMES), **layout) as network, Lab(network, settings) as lab:
        yield lab
