"""Every transport, each as a launcher on two hosts. tests/transport/test_transports.py runs over them."""

import os
import shlex
from pathlib import Path

import attrs

from launchlib import Exec, HostSet, Launcher, Policy, Slurm

from . import outages
from .namespaces import find


@attrs.frozen
class Way:
    """``machines`` run one rank each. There are none where the ranks are local."""

    launcher: Launcher
    machines: list


def _way(machines, hosts=None, **options):
    hosts = hosts or ",".join(f"{machine.name}:1" for machine in machines)
    plain = {"via": "direct", "backend": None, "echo": False, "policy": Policy(grace=0.5)}
    return Way(Launcher(hosts, **plain, **options), machines)


def nsenter(machines, folder):
    """Words that enter ``{host}``, one of root's, as `docker exec` would: with no login shell."""
    for machine in machines:
        (folder / machine.name).mkdir()
        for kind, descriptor in machine.namespaces.items():
            (folder / machine.name / kind).symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
    first = machines[0]
    enter = [find("nsenter"), *(f"--{kind}={folder}/{{host}}/{kind}" for kind in first.namespaces)]
    return [*enter, find("env"), "-i", "-C", first.home, f"HOME={first.home}", f"PATH={first.path}"]


def local(request):
    return _way([], "localhost:2")


def fabric(request):
    network = request.getfixturevalue("network")
    return _way(network.hosts[:2], ssh=network.ssh)


def ssh_program(request):
    network, config = request.getfixturevalue("network"), request.getfixturevalue("tmp_path") / "ssh_config"
    config.write_text(f"ForwardAgent yes\n{Path(network.ssh.config_file).read_text()}")
    return _way(network.hosts[:2], ssh=attrs.evolve(network.ssh, config_file=config))


def ssh_jump(request):
    hosts = request.getfixturevalue("network").hosts
    return _way(hosts[:2], ssh=outages.through(hosts[2], hosts[0], request.getfixturevalue("tmp_path")))


def exec_nsenter(request):
    """A program that keeps its words apart."""
    hosts = request.getfixturevalue("network").hosts
    machines = [hosts[0], hosts[2]]
    return _way(machines, transport=Exec(nsenter(machines, request.getfixturevalue("tmp_path"))))


def exec_ssh(request):
    """A program that joins its words for a shell, which on the second host is tcsh."""
    network = request.getfixturevalue("network")
    return _way(network.hosts[:2], transport=Exec(["ssh", "-F", network.ssh.config_file, "{host}"]))


def srun(request):
    """This process is the caller, so its srun and scontrol lead to the login node's."""
    (slurm, job), folder = request.getfixturevalue("allocation"), request.getfixturevalue("tmp_path")
    enter = [str(word).replace("{host}", slurm.login.name) for word in nsenter([slurm.login], folder)]
    enter += [f"{name}={value}" for name, value in slurm._env.items()]
    for program in ("srun", "scontrol"):
        (folder / program).write_text(f'#!/bin/sh\nexec {shlex.join(enter)} {program} "$@"\n')
        (folder / program).chmod(0o755)
    request.getfixturevalue("monkeypatch").setenv("PATH", str(folder), prepend=":")
    return _way(slurm.nodes, HostSet(["n1:1", "n2:1"], srun=True, slurm_job=job))


def slurm_login(request):
    """srun's streams, relayed by the login host."""
    lab = request.getfixturevalue("lab")
    return _way(lab.nodes, Slurm(2, login=lab.login.name), ssh=lab.ssh)
