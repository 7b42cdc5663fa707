"""What ssh would do for a host. ``ssh -G`` is the judge: Paramiko's parser ignores Include and more."""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import os
import pwd
import re
import shlex
import shutil
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence

import attrs

from launchlib.spec.ssh import SSH
from launchlib.transport.ssh_attempt import Attempt, LoginFailed

Options = Mapping[str, Sequence[str]]
_Line = tuple[str, str]
_Rule = tuple[tuple["Patterns", ...], _Line]

_MAX_HOPS = 8
_PLAIN_NAME = re.compile(r"(?!0x)[a-z][a-z0-9._-]*|((0|[1-9][0-9]{0,2})\.){3}(0|[1-9][0-9]{0,2})")
_HOP = re.compile(r"(?:ssh://)?(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::(\d+))?")
# ssh -G prints these without expanding their %h, so one answer can serve many hosts.
_PRINTED_RAW = ("identityfile", "certificatefile", "proxycommand")


class Patterns:
    """An OpenSSH pattern list: ``*``, ``?`` and ``!``. Brackets are ordinary characters."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._wanted = self._compile([p for p in patterns if not p.startswith("!")])
        self._refused = self._compile([p[1:] for p in patterns if p.startswith("!")])

    @staticmethod
    def _compile(patterns: Sequence[str]) -> tuple[set[str], list[re.Pattern[str]]]:
        wild = [re.escape(p) for p in patterns if "*" in p or "?" in p]
        return set(patterns), [re.compile(p.replace(r"\*", ".*").replace(r"\?", ".")) for p in wild]

    def match(self, name: str) -> bool:
        return self._holds(name, *self._wanted) and not self._holds(name, *self._refused)

    @staticmethod
    def _holds(name: str, plain: set[str], wild: list[re.Pattern[str]]) -> bool:
        return name in plain or (bool(wild) and any(pattern.fullmatch(name) for pattern in wild))


@functools.cache
def _account() -> tuple[str, str]:
    """The local user and home. Like ssh, this trusts the password file over $HOME."""
    try:
        entry = pwd.getpwuid(os.getuid())
    except KeyError:
        return os.environ.get("USER", str(os.getuid())), os.path.expanduser("~")
    return entry.pw_name, entry.pw_dir


def _expand_home(path: str) -> str:
    return _account()[1] + path[1:] if path.startswith("~/") else os.path.expanduser(path)


@attrs.frozen
class Target:
    """One login: the name as typed, where it leads, and the jump host in front of it."""

    alias: str
    hostname: str
    user: str
    port: int
    options: Options = attrs.field(eq=False, repr=False)
    jump: Target | None

    def __str__(self) -> str:
        return f"{self.user}@{self.hostname} port {self.port}"

    def option(self, name: str) -> str | None:
        """The value, or None where the option is unset or switched off."""
        value = self.options.get(name, ["none"])[0]
        return None if value in ("none", "no", "false") else value

    def expand(self, text: str) -> str:
        """Fill in ``~``, ``${VARIABLE}`` and the ``%`` tokens of ssh_config."""
        if "%" not in text and "$" not in text:
            return _expand_home(text)
        local = socket.gethostname()
        tokens = {
            "%": "%",
            "C": hashlib.sha1(f"{local}{self.hostname}{self.port}{self.user}".encode()).hexdigest(),
            "d": _account()[1],
            "h": self.hostname,
            "i": str(os.getuid()),
            "k": self.option("hostkeyalias") or self.alias,
            "L": local.partition(".")[0],
            "l": local,
            "n": self.alias,
            "p": str(self.port),
            "r": self.user,
            "u": _account()[0],
        }
        return re.sub(
            r"%(.)|\$\{(\w+)\}",
            lambda m: tokens.get(m[1], m[0]) if m[1] else os.environ.get(m[2], m[0]),
            _expand_home(text),
        )

    def files(self, name: str) -> list[str]:
        """A list of paths. ssh -G joins them with spaces, and does not quote those that have one."""
        value = self.option(name) or ""
        return [_expand_home(path) for path in re.split(r" (?=[/~])", value) if path]


class _TooClever(Exception):
    """Only ssh can tell which lines of this configuration apply to a host."""


def _read_rules(path: str, folder: str, outer: tuple[Patterns, ...] = (), depth: int = 0) -> Iterator[_Rule]:
    """A file's lines, each with the Host conditions that govern it."""
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            text = file.read()
    except FileNotFoundError:
        return
    conditions = outer
    for line in map(str.strip, text.split("\n")):
        if not line or line.startswith("#"):
            continue
        parts = re.fullmatch(r"([A-Za-z0-9]+)(?:\s*=\s*|\s+)(.+)", line)
        if not parts:
            raise _TooClever
        keyword, value = parts[1].lower(), parts[2]
        if keyword in ("match", "canonicalizehostname") or depth > 16:
            raise _TooClever
        if keyword in ("host", "hostname", "include") and re.search(r"[\\#$]", value):
            raise _TooClever
        if keyword == "host":
            conditions = (*outer, Patterns(shlex.split(value)))
        elif keyword == "include":
            if "%" in value or (folder.startswith("~") and os.path.expanduser("~") != _account()[1]):
                raise _TooClever
            for pattern in shlex.split(value):
                for name in sorted(glob.glob(os.path.join(_expand_home(folder), _expand_home(pattern)))):
                    yield from _read_rules(name, folder, conditions, depth + 1)
        else:
            yield conditions, (keyword, value)


class Config:
    """Resolves names to targets. Hosts to which the same lines apply share one run of ``ssh -G``."""

    def __init__(self, ssh: SSH) -> None:
        self._ssh = ssh
        self._locks: dict[object, threading.Lock] = {}
        self._answers: dict[object, Options] = {}
        files = [(_expand_home("~/.ssh/config"), "~/.ssh"), ("/etc/ssh/ssh_config", "/etc/ssh")]
        if ssh.config_file:
            files = [(ssh.config_file, "~/.ssh")]
        self._rules: list[_Rule] | None = None
        with contextlib.suppress(_TooClever, OSError, ValueError):
            self._rules = [rule for path, folder in files for rule in _read_rules(path, folder)]

    def arguments(self, user: str | None, port: int | None) -> list[str]:
        """The options of ssh that choose configuration, user and port."""
        chosen = {"-F": self._ssh.config_file, "-l": user, "-p": port}
        return [word for flag, value in chosen.items() if value for word in (flag, str(value))]

    def resolve(
        self, alias: str, user: str | None, port: int | None, attempt: Attempt, via: str = "", hops: int = 0
    ) -> Target:
        """``via`` holds the earlier hops of a ProxyJump list, which override this host's own."""
        if hops > _MAX_HOPS:
            raise LoginFailed(f"ProxyJump loops through {alias}. Give that host 'ProxyJump none'")
        hostname, lines = self._applicable(alias) or (None, None)
        key = (alias if lines is None else lines, user, port)
        with attempt.holding(self._locks.setdefault(key, threading.Lock())):
            if key not in self._answers:
                self._answers[key] = self._ask_ssh(alias, user, port, lines, attempt)
        options = self._answers[key]
        hostname = hostname or options["hostname"][0]
        target = Target(alias, hostname, options["user"][0], int(options["port"][0]), options, None)
        if jumps := via or target.option("proxyjump"):
            earlier, _, last = target.expand(jumps).rpartition(",")
            if not (hop := _HOP.fullmatch(last)):
                raise LoginFailed(f"cannot read the ProxyJump host {last!r}. Write it as [user@]host[:port]")
            hop_port = int(hop[4]) if hop[4] else None
            jump = self.resolve(hop[2] or hop[3], hop[1], hop_port, attempt, earlier, hops + 1)
            target = attrs.evolve(target, jump=jump)
        return target

    def _applicable(self, alias: str) -> tuple[str, tuple[_Line, ...]] | None:
        """The host name and the other lines that apply, where nothing else can depend on the alias."""
        if self._rules is None or not _PLAIN_NAME.fullmatch(alias):
            return None
        lines = [line for conditions, line in self._rules if all(each.match(alias) for each in conditions)]
        hostname = next((value for keyword, value in lines if keyword == "hostname"), "%h")
        hostname = hostname.replace("%h", alias)
        others = tuple(line for line in lines if line[0] != "hostname")
        if any("%" in value and keyword not in _PRINTED_RAW for keyword, value in others):
            return None
        return (hostname, others) if _PLAIN_NAME.fullmatch(hostname) else None

    def _ask_ssh(
        self,
        alias: str,
        user: str | None,
        port: int | None,
        lines: tuple[_Line, ...] | None,
        attempt: Attempt,
    ) -> Options:
        if not shutil.which("ssh"):
            if lines != () or self._ssh.config_file:
                raise LoginFailed(
                    "reading your ssh configuration takes the ssh program. Install openssh-client"
                )
            return {
                "user": [user or _account()[0]],
                "port": [str(port or 22)],
                "identityfile": [f"~/.ssh/id_{kind}" for kind in ("rsa", "ecdsa", "ed25519")],
                "userknownhostsfile": ["~/.ssh/known_hosts"],
                "globalknownhostsfile": ["/etc/ssh/ssh_known_hosts"],
            }
        process = subprocess.Popen(
            ["ssh", "-G", "-T", *self.arguments(user, port), "--", alias],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

        def kill() -> None:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # The group, because of Match exec.

        with process, contextlib.ExitStack() as stack:
            stack.callback(kill)
            with attempt.interrupting(kill):
                output, complaint = map(os.fsdecode, process.communicate())
        options: dict[str, list[str]] = {}
        for line in output.splitlines():
            keyword, _, value = line.partition(" ")
            options.setdefault(keyword, []).append(value)
        if "hostname" not in options:
            said = "; ".join(complaint.strip().splitlines())
            raise LoginFailed(f"ssh rejects its configuration: {said}. Fix that until `ssh -G {alias}` works")
        return options
