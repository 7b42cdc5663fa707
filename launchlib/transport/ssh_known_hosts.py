"""Host key verification. Paramiko's own reader ignores wildcards and fails on markers."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import hmac
import os
import shlex
import threading
from typing import NamedTuple

from launchlib.transport.ssh_attempt import LoginFailed, NeedsOpenSSH
from launchlib.transport.ssh_config import Patterns, Target

_MODES = {"false": "off", "no": "off", "accept-new": "accept-new"}


class Entry(NamedTuple):
    marker: str
    kind: str
    key: bytes
    path: str
    line: int


class KnownHostsFile:
    """Like ssh, this skips the lines that it cannot read."""

    def __init__(self, path: str) -> None:
        self._plain: dict[str, list[Entry]] = {}
        self._wild: list[tuple[Patterns, Entry]] = []
        self._hashed: list[tuple[bytes, bytes, Entry]] = []
        with contextlib.suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                with contextlib.suppress(ValueError):
                    self._add(line.split(), path, number)

    def _add(self, words: list[str], path: str, number: int) -> None:
        if not words or words[0].startswith("#"):
            return
        marker = words.pop(0) if words[0].startswith("@") else ""
        names, kind, key = words[:3]
        entry = Entry(marker, kind, base64.b64decode(key, validate=True), path, number)
        if names.startswith("|1|"):
            salt, digest = map(base64.b64decode, names[3:].split("|"))
            self._hashed.append((salt, digest, entry))
        elif any(character in names for character in "*?!"):
            self._wild.append((Patterns(names.lower().split(",")), entry))
        else:
            for name in names.lower().split(","):
                self._plain.setdefault(name, []).append(entry)

    def lookup(self, name: str) -> list[Entry]:
        encoded = name.encode()
        return [
            *self._plain.get(name, ()),
            *(entry for patterns, entry in self._wild if patterns.match(name)),
            *(entry for salt, digest, entry in self._hashed if hmac.digest(salt, encoded, "sha1") == digest),
        ]


class KnownHosts:
    """Every known_hosts file in use, each parsed again only when it changes."""

    def __init__(self, mode: str | None) -> None:
        self._mode = mode
        self._lock = threading.Lock()
        self._files: dict[str, tuple[tuple[int, int], KnownHostsFile]] = {}

    def mode(self, target: Target) -> str:
        return self._mode or _MODES.get(target.options.get("stricthostkeychecking", [""])[0], "strict")

    def entries(self, target: Target) -> list[Entry]:
        entries = self._lookup(target, _name(target))
        if any(entry.marker == "@cert-authority" for entry in entries):
            raise NeedsOpenSSH
        return entries

    def verify(self, target: Target, entries: list[Entry], kind: str, key: bytes) -> None:
        name, mode = _name(target), self.mode(target)
        fingerprint = base64.b64encode(hashlib.sha256(key).digest()).decode().rstrip("=")
        shown = f"the host key of {name} ({kind} SHA256:{fingerprint})"
        known = [entry for entry in entries if not entry.marker]
        if not known and name.startswith("["):  # ssh also accepts a key that is listed without the port.
            entries = entries + self._lookup(target, target.hostname)
        for entry in entries:
            if entry.marker == "@revoked" and entry.key == key:
                raise LoginFailed(
                    f"{shown} is revoked in {entry.path}:{entry.line}. The host needs a new key"
                )
        if mode == "off" or any(entry.key == key and not entry.marker for entry in entries):
            return
        if known:
            forget = shlex.join(["ssh-keygen", "-R", name, "-f", known[0].path])
            raise LoginFailed(
                f"{shown} differs from the one in {known[0].path}:{known[0].line}. "
                f"If the host was reinstalled, run `{forget}`; if not, someone may be intercepting the login"
            )
        if mode == "strict":
            raise LoginFailed(
                f"{shown} is not in known_hosts. Log in once with `ssh {target.alias}` to check and "
                "record it, or pass SSH(host_keys='accept-new')"
            )
        self._record(target, name, kind, key)

    def _lookup(self, target: Target, name: str) -> list[Entry]:
        entries = []
        for path in target.files("userknownhostsfile") + target.files("globalknownhostsfile"):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                version = (status.st_mtime_ns, status.st_size)
                with self._lock:
                    if path not in self._files or self._files[path][0] != version:
                        self._files[path] = version, KnownHostsFile(path)
                    file = self._files[path][1]
                entries += file.lookup(name.lower())
        return entries

    def _record(self, target: Target, name: str, kind: str, key: bytes) -> None:
        if target.option("hashknownhosts"):
            salt = os.urandom(20)
            digest = hmac.digest(salt, name.lower().encode(), "sha1")
            name = f"|1|{base64.b64encode(salt).decode()}|{base64.b64encode(digest).decode()}"
        for path in target.files("userknownhostsfile")[:1]:
            # As with ssh, a file that cannot be written does not stop the login.
            with self._lock, contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(path) or ".", mode=0o700, exist_ok=True)
                with open(path, "a+b") as file:
                    file.seek(max(0, file.tell() - 1))
                    gap = "" if file.read(1) in (b"", b"\n") else "\n"
                    file.write(f"{gap}{name} {kind} {base64.b64encode(key).decode()}\n".encode())


def _name(target: Target) -> str:
    plain = target.hostname if target.port == 22 else f"[{target.hostname}]:{target.port}"
    return target.option("hostkeyalias") or plain
