"""What ssh would do for a host. ``ssh -G`` is the judge: launchlib reads no configuration itself."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import shutil
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence

import attrs
import paramiko

from launchlib.transport.ssh.login_try import LoginFailed, LoginTry

Options = Mapping[str, Sequence[str]]

_FILES = ("~/.ssh/config", "/etc/ssh/ssh_config")
_MAX_HOPS = 8
_HOP = re.compile(r"(?:ssh://)?(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::(\d+))?")


def _account() -> tuple[str, str]:
    """The local user and home. Like ssh, this trusts the password file over $HOME."""
    try:
        entry = pwd.getpwuid(os.getuid())
    except KeyError:
        return os.environ.get("USER", str(os.getuid())), os.path.expanduser("~")
    return entry.pw_name, entry.pw_dir


def expand_home(path: str) -> str:
    return _account()[1] + path[1:] if path.startswith("~/") else os.path.expanduser(path)


@attrs.frozen
class Destination:
    """One login: the name as typed, where it leads, and the jump host in front of it."""

    alias: str
    hostname: str
    user: str
    port: int
    arguments: Sequence[str] = attrs.field(eq=False)  # What ssh needs beside the alias and the jump host.
    options: Options = attrs.field(eq=False, repr=False)
    jump: Destination | None = None

    def __str__(self) -> str:
        return f"{self.user}@{self.hostname} port {self.port}"

    def option(self, name: str) -> str | None:
        """The value, or None where the option is unset or switched off."""
        value = self.options.get(name, ["none"])[0]
        return None if value in ("none", "no", "false") else value

    def allowed(self, name: str, algorithms: Sequence[str]) -> list[str]:
        """Those of ``algorithms`` that this option lists, in its order."""
        listed = self.option(name)
        return [each for each in (listed.split(",") if listed else algorithms) if each in algorithms]

    def files(self, name: str) -> list[str]:
        """A list of paths. ssh -G joins them with spaces, and does not quote those that have one."""
        return [expand_home(path) for path in re.split(r" (?=[/~])", self.option(name) or "") if path]


class Config:
    """Resolves names to targets, each once."""

    def __init__(self, file: str | None) -> None:
        self._file = file
        self._running = threading.Semaphore(16)
        self._locks: dict[object, threading.Lock] = {}
        self._answers: dict[object, Options] = {}

    def resolve(
        self, alias: str, user: str | None, port: int | None, attempt: LoginTry, via: str = "", hops: int = 0
    ) -> Destination:
        """``via`` holds the earlier hops of a ProxyJump list, which override this host's own."""
        if hops > _MAX_HOPS:
            raise LoginFailed(f"ProxyJump loops through {alias}. Give that host 'ProxyJump none'")
        chosen = {"-F": self._file, "-l": user, "-p": port, "-J": via}
        arguments = [word for flag, value in chosen.items() if value for word in (flag, str(value))]
        key = (alias, *arguments)
        with attempt.holding(self._locks.setdefault(key, threading.Lock())):
            if key not in self._answers:
                with attempt.holding(self._running):
                    found = _ask_ssh(alias, arguments, attempt) if shutil.which("ssh") else None
                self._answers[key] = found or self._defaults(alias, user, port)
        options = self._answers[key]
        hostname, user, port = options["hostname"][0], options["user"][0], int(options["port"][0])
        target = Destination(alias, hostname, user, port, arguments, options)
        earlier, _, last = (target.option("proxyjump") or "").rpartition(",")
        if "%" not in earlier + last and (hop := _HOP.fullmatch(last)):  # Any other is left to ssh.
            jump = self.resolve(hop[2] or hop[3], hop[1], int(hop[4] or 0), attempt, earlier, hops + 1)
            return attrs.evolve(target, jump=jump, arguments=arguments[:-2] if via else arguments)
        return target

    def _defaults(self, alias: str, user: str | None, port: int | None) -> Options:
        """For a machine with no ssh program, where no line of a configuration may apply."""
        files = filter(os.path.exists, map(expand_home, _FILES))
        if self._file or any(_may_apply(path, alias) for path in files):
            raise LoginFailed("reading your ssh configuration takes the ssh program. Install openssh-client")
        return {
            "hostname": [alias],
            "user": [user or _account()[0]],
            "port": [str(port or 22)],
            "identityfile": [f"~/.ssh/id_{kind}" for kind in ("rsa", "ecdsa", "ed25519")],
            "userknownhostsfile": ["~/.ssh/known_hosts"],
            "globalknownhostsfile": ["/etc/ssh/ssh_known_hosts"],
        }


def _may_apply(path: str, alias: str) -> bool:
    with contextlib.suppress(paramiko.SSHException, OSError, ValueError):
        return paramiko.SSHConfig.from_path(path).lookup(alias) != {"hostname": alias}
    return True


def ask(argv: Sequence[str], attempt: LoginTry) -> tuple[int, str, str]:
    """A local program's exit code, output and errors."""
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
    )

    def kill() -> None:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # A Mac says so of a zombie.
                os.killpg(process.pid, signal.SIGKILL)  # The group, because of Match exec.

    with process, contextlib.ExitStack() as stack:
        stack.callback(kill)
        with attempt.interrupting(kill):
            output, complaint = map(os.fsdecode, process.communicate())
    return process.returncode, output, complaint


def _ask_ssh(alias: str, arguments: list[str], attempt: LoginTry) -> Options:
    _, output, complaint = ask(["ssh", "-G", "-T", *arguments, "--", alias], attempt)
    options: dict[str, list[str]] = {}
    for line in output.splitlines():
        keyword, _, value = line.partition(" ")
        options.setdefault(keyword, []).append(value)
    if "hostname" not in options:
        said = "; ".join(complaint.strip().splitlines())
        raise LoginFailed(f"ssh rejects its configuration: {said}. Fix that until `ssh -G {alias}` works")
    return options
