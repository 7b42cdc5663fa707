"""Host keys in the plain cases. Paramiko's own reader ignores wildcards and fails on markers."""

from __future__ import annotations

import base64
import contextlib
import fnmatch
import functools
import hmac
import os
import shlex
import threading

import paramiko

from launchlib.transport.ssh.config import Destination
from launchlib.transport.ssh.login_try import NeedsOpenSSH, Refused

_Line = tuple[int, str, str, tuple[str, str]]  # Its number, marker, names and key.

_MODES = {"false": "off", "no": "off", "accept-new": "accept-new"}
_recording = threading.Lock()


class KnownHost:
    """What the known_hosts files say of one target. Raises NeedsOpenSSH unless that settles its key."""

    def __init__(self, target: Destination, mode: str | None) -> None:
        plain = target.hostname if target.port == 22 else f"[{target.hostname}]:{target.port}"
        self._name = (target.option("hostkeyalias") or plain).lower()
        self._target = target
        self._mode = mode or _MODES.get(target.options.get("stricthostkeychecking", [""])[0], "strict")
        self._known: dict[tuple[str, str], tuple[str, int]] = {}
        self._revoked: dict[tuple[str, str], tuple[str, int]] = {}
        for path in target.files("userknownhostsfile") + target.files("globalknownhostsfile"):
            for number, marker, names, key in _lines_about(path, self._name):
                # A marker counts for every port of its host.
                if _matches(names, self._name) or (marker and _matches(names, target.hostname)):
                    if marker == "@cert-authority":
                        raise NeedsOpenSSH("a certificate authority for hosts")
                    (self._revoked if marker else self._known).setdefault(key, (path, number))
        if self._mode == "strict" and not self._known:
            raise NeedsOpenSSH("a host that is not in known_hosts, unless SSH(host_keys='accept-new')")

    def knows(self, algorithm: str) -> bool:
        return any(kind == ("ssh-rsa" if "rsa" in algorithm else algorithm) for kind, _ in self._known)

    def missing_host_key(self, _client: object, _hostname: str, offered: paramiko.PKey) -> None:
        """Paramiko's hook for a key that its client does not know, which here is every key."""
        key = offered.get_name(), offered.get_base64()
        shown = f"the host key of {self._name} ({key[0]} {offered.fingerprint})"
        if key in self._revoked:
            path, line = self._revoked[key]
            raise Refused(f"{shown} is revoked in {path}:{line}. The host needs a new key")
        if self._mode == "off" or key in self._known:
            return
        if not self._known:
            self._record(*key)
        elif self.knows(key[0]):
            path, line = next(place for (kind, _), place in self._known.items() if kind == key[0])
            forget = shlex.join(["ssh-keygen", "-R", self._name, "-f", path])
            raise Refused(
                f"{shown} differs from the one in {path}:{line}. "
                f"If the host was reinstalled, run `{forget}`; if not, someone may be intercepting the login"
            )
        else:
            raise NeedsOpenSSH("a host key of another type than the one in known_hosts")

    def _record(self, kind: str, key: str) -> None:
        name = (
            paramiko.HostKeys.hash_host(self._name) if self._target.option("hashknownhosts") else self._name
        )
        for path in self._target.files("userknownhostsfile")[:1]:
            # As with ssh, a file that cannot be written does not stop the login.
            with _recording, contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(path) or ".", mode=0o700, exist_ok=True)
                with open(path, "a+b") as file:
                    file.seek(max(0, file.tell() - 1))
                    gap = "" if file.read(1) in (b"", b"\n") else "\n"
                    file.write(f"{gap}{name} {kind} {key}\n".encode())


def _lines_about(path: str, name: str) -> list[_Line]:
    """Those that may match, in their order. The file is read each time, since it may have changed."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            by_name, others = _parsed(file.read())
    except OSError:
        return []
    return sorted([*by_name.get(name, ()), *others])


@functools.lru_cache(4)  # A file has a line for each host, so the work would grow with their square.
def _parsed(text: str) -> tuple[dict[str, list[_Line]], list[_Line]]:
    """The lines with nothing but plain names, by name, and all others."""
    by_name: dict[str, list[_Line]] = {}
    others: list[_Line] = []
    for number, words in enumerate(map(str.split, text.split("\n")), 1):
        marker = words.pop(0) if words and words[0].startswith("@") else ""
        if len(words) >= 3 and not words[0].startswith("#"):
            line = number, marker, words[0], (words[1], words[2])
            if marker or any(character in words[0] for character in "*?!|"):
                others.append(line)
            else:
                for name in words[0].lower().split(","):
                    by_name.setdefault(name, []).append(line)
    return by_name, others


def _matches(names: str, name: str) -> bool:
    if names.startswith("|1|"):
        with contextlib.suppress(ValueError):
            salt, digest = map(base64.b64decode, names[3:].split("|"))
            return hmac.digest(salt, name.encode(), "sha1") == digest
    patterns = names.lower().split(",")
    if not any(character in names for character in "*?!"):
        return name in patterns
    found = [p for p in patterns if fnmatch.fnmatchcase(name, p.removeprefix("!").replace("[", "[[]"))]
    return bool(found) and not any(pattern.startswith("!") for pattern in found)
