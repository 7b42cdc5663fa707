"""Faults between the controller and a test host. Each lasts for as long as its ``with`` block."""

import contextlib
import subprocess
from pathlib import Path

import attrs

from . import faults, require, wait_until
from .namespaces import find

_LIST = ["ss", "-Htn", "state", "established"]
_SMALL_DISK = "/var/tmp"


def _ports_at_the_controller(host):
    lines = subprocess.check_output([*_LIST, "dst", f"{host.ssh_address}:22"], text=True).splitlines()
    return {line.split()[2].rpartition(":")[2] for line in lines}


def _ports_at(host):
    lines = host.run([*_LIST, "sport = :22"]).stdout.splitlines()
    return {line.split()[3].rpartition(":")[2] for line in lines}


def reset(host, end, timeout=30):
    """As a NAT that has forgotten them: one ``end`` of the connections gets a reset, the other nothing."""
    nft, ports = require(find("nft"), "needs nftables"), _ports_at_the_controller(host)
    if not ports:
        return
    hook, match, remaining = {
        "controller": ("output", f"ip daddr {host.ssh_address} tcp sport", _ports_at_the_controller),
        "host": ("input", f"ip saddr {host.ssh_address} tcp dport", _ports_at),
    }[end]
    rules = f"""table ip router {{ chain only {{ type filter hook {hook} priority 0
        {match} {{ {", ".join(ports)} }} reject with tcp reset; }}; }}"""
    subprocess.run([nft, "-f", "-"], input=rules, text=True, check=True)
    try:
        wait_until(lambda: ports.isdisjoint(remaining(host)), timeout, "the reset")
    finally:
        subprocess.run([nft, "delete table ip router"], check=True)


@contextlib.contextmanager
def sshd_away(host):
    host.sshd.kill()
    host.sshd.wait()
    try:
        yield
    finally:
        host.revive()


@contextlib.contextmanager
def handshakes_dropped(host):
    """sshd has room for one login at a time, and somebody has taken it."""
    host.configure_sshd("MaxStartups 1")
    script = "exec 3<>/dev/tcp/127.0.0.1/22; read line <&3; echo; read line"
    with host.popen(["bash", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as idler:
        idler.stdout.readline()
        yield


@contextlib.contextmanager
def switched_off(host):
    host.kill()
    try:
        yield
    finally:
        host.revive()


@contextlib.contextmanager
def unplugged(*hosts):
    """The hosts still reach each other."""
    for host in hosts:
        host.cut(management_only=True)
    try:
        yield
    finally:
        for host in hosts:
            host.heal()


def give_a_small_disk(host):
    """For the temporary files of the logins to come."""
    host.hide(_SMALL_DISK)
    host.run(["mount", "-o", "remount,size=32m", _SMALL_DISK], as_root=True)
    host.configure_sshd(f"SetEnv TMPDIR={_SMALL_DISK} PATH={host.path}")  # Only the first SetEnv counts.


@contextlib.contextmanager
def small_disk_full(host):
    assert "No space" in host.run(f"head -c 33M /dev/zero > {_SMALL_DISK}/filler", check=False).stderr
    try:
        yield
    finally:
        host.run(["rm", f"{_SMALL_DISK}/filler"])


def reboot(host):
    with switched_off(host):
        host.disk.empty_temporary_folders()


def through(jump, host, folder):
    """SSH settings by which ``host`` is reached only by way of ``jump``."""
    ssh, config = host.network.ssh, folder / "ssh_config"
    lines = f"Host {host.name}\nHostName {host.address}\nHostKeyAlias {host.ssh_address}\n"
    config.write_text(f"{lines}ProxyJump {jump.name}\n{Path(ssh.config_file).read_text()}")
    return attrs.evolve(ssh, config_file=config)


def dismiss_sshd(*hosts):
    """sshd keeps for hours a connection whose end it has missed."""
    faults.kill(*(pid for host in hosts for pid in host.pids() if faults.name_of(pid).startswith("sshd")))
