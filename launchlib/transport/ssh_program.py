"""Logins through the ssh program, for what Paramiko cannot do."""

from __future__ import annotations

import os
import re
import secrets
import shutil
from collections.abc import Callable

from launchlib.spec.ssh import SSH
from launchlib.transport.process import ProcessStream
from launchlib.transport.ssh_attempt import Attempt, Dropped, LoginFailed
from launchlib.transport.ssh_config import Target

_BEYOND_PARAMIKO = (
    "bindaddress",
    "bindinterface",
    "certificatefile",
    "forwardagent",
    "gssapidelegatecredentials",
    "gssapikeyexchange",
    "hostbasedauthentication",
    "knownhostscommand",
    "nohostauthenticationforlocalhost",
    "pkcs11provider",
    "proxycommand",
    "revokedhostkeys",
    "verifyhostkeydns",
)
_FIXED_OPTIONS = (
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "ControlMaster=no",  # Use a master that exists, but leave none behind.
    "ForwardX11=no",
    "LogLevel=ERROR",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
)
_HOST_KEY_OPTIONS = {
    None: (),
    "strict": ("StrictHostKeyChecking=yes",),
    "accept-new": ("StrictHostKeyChecking=accept-new",),
    "off": ("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"),
}
_DROPPED = re.compile(r"(kex|ssh)_exchange_identification|Connection reset")
_FINAL = re.compile(
    r"Permission denied|verification failed|refused|not resolve|No route|unreachable|not found|open failed"
)


def needs_program(target: Target | None) -> bool:
    if target is None:
        return False
    master = target.option("controlpath")
    return (
        any(map(target.option, _BEYOND_PARAMIKO))
        or target.options.get("pubkeyauthentication", [""])[0] in ("no", "false")
        or (master is not None and os.path.exists(master))
        or needs_program(target.jump)
    )


class ProgramStream:
    """A Stream over ssh. ``arguments`` choose its configuration, user and port."""

    def __init__(
        self, ssh: SSH, arguments: list[str], alias: str, command: str, on_close: Callable[[], None]
    ) -> None:
        if not shutil.which("ssh"):
            raise LoginFailed("this login takes the ssh program. Install openssh-client")
        self._alias = alias
        self._on_close = on_close
        self._early = b""
        # ssh gives no sign of a finished login, so the remote shell prints one.
        self._marker = f"launchlib-login-{secrets.token_hex(8)}"
        options = [f"-o{option}" for option in (*_FIXED_OPTIONS, *_HOST_KEY_OPTIONS[ssh.host_keys])]
        key = ["-i", ssh.key] if ssh.key else []
        self._process = ProcessStream(
            ["ssh", "-T", *options, *key, *arguments, "--", alias, f"echo {self._marker}; {command}"],
            env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},  # Jump hosts do not inherit BatchMode.
        )

    def wait_for_login(self, attempt: Attempt) -> None:
        marker = f"{self._marker}\n".encode()
        with attempt.interrupting(self._process.close):
            while marker not in self._early:
                if not (data := self._process.read()):
                    raise self._failure()
                self._early += data
        self._early = self._early.replace(marker, b"", 1)

    def _failure(self) -> LoginFailed:
        self._process.close()
        lines = [line.strip(" @\r.") for line in self.errors().splitlines()]
        said = "; ".join(filter(None, lines)) or "nothing"
        if _DROPPED.search(said) and not _FINAL.search(said):
            return Dropped(f"the host hung up during the handshake (ssh said: {said})")
        return LoginFailed(f"ssh said: {said}. Make `ssh -o BatchMode=yes {self._alias} true` work")

    def read(self) -> bytes:
        early, self._early = self._early, b""
        return early or self._process.read()

    def write(self, data: bytes) -> None:
        self._process.write(data)

    def close(self) -> None:
        self._early = b""
        self._process.close()
        self._on_close()

    def errors(self) -> str:
        return self._process.errors()
