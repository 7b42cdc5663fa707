"""Logins through the ssh program, for what Paramiko cannot do."""

from __future__ import annotations

import os
import re
import secrets
import shlex
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable

from launchlib.spec.ssh import SSH
from launchlib.transport.process import ProcessStream
from launchlib.transport.ssh.config import Destination, ask
from launchlib.transport.ssh.login_try import Dropped, LoginFailed, LoginTry, Refused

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
    "proxyjump",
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
# An alias that was made for a tunnel has these. ssh before 8.7 refuses their names.
_NEWER_OPTIONS = {"ForkAfterAuthentication": "no", "SessionType": "default", "StdinNull": "no"}
_HOST_KEY_OPTIONS = {
    None: (),
    "strict": ("StrictHostKeyChecking=yes",),
    "accept-new": ("StrictHostKeyChecking=accept-new",),
    "off": ("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"),
}
# ssh -N never reads its input. This ends it and removes its socket once we are gone, even by SIGKILL.
_KEEPER = 'mkdir -m 700 "$0" || exit; "$@" & exec >&-; read line; rm -rf "$0"; trap "" TERM; kill 0; wait'
_LONGEST_TEMPORARY_FOLDER = 48  # A socket's path holds about 100 bytes.
_NO_GREETING = re.compile(r"exchange_identification")
_NO_WAY = re.compile(r"refused$|not resolve|No route|unreachable|timed out|not found")
_REFUSED = re.compile(
    r"Permission denied|verification failed|Received disconnect|^Connection (closed|reset) by"
)


def is_listening(path: str | None) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return bool(path) and probe.connect_ex(path or "") == 0


def beyond_paramiko(target: Destination, attempt: LoginTry) -> str | None:
    """What in the configuration only ssh can do."""
    options = target.options
    paths = [
        *options.get("identityfile", ()),
        *options.get("identityagent", ()),
        *options["userknownhostsfile"],
    ]
    reasons = {
        **{name: target.option(name) for name in _BEYOND_PARAMIKO},
        "a path with tokens": any("%" in path or "$" in path for path in paths),
        "a login without keys": options.get("pubkeyauthentication", [""])[0] in ("no", "false"),
        "PreferredAuthentications": "publickey"
        not in (target.option("preferredauthentications") or "publickey"),
        "a running master": is_listening(target.option("controlpath")),
        # Many distributions switch GSSAPI on for everyone, so the ticket decides.
        "Kerberos": target.option("gssapiauthentication")
        and (ask(["klist", "-s"], attempt)[0] == 0 if shutil.which("klist") else "KRB5CCNAME" in os.environ),
    }
    return next((name for name, applies in reasons.items() if applies), None)


class ProgramStream:
    """A Stream over ssh. ``through`` is the socket of a master on the target's jump host.

    With no ``command``, this is such a master, and listens at ``socket``.
    """

    def __init__(
        self,
        ssh: SSH,
        target: Destination,
        command: str | None,
        through: str | None,
        on_close: Callable[[], None],
    ) -> None:
        self._target = target
        self._on_close, self._closing = on_close, threading.Lock()
        self._early = b""
        # ssh gives no sign of a finished login, so a shell prints one.
        self._marker = f"launchlib-{secrets.token_hex(8)}"
        options = [*_FIXED_OPTIONS, *_HOST_KEY_OPTIONS[ssh.host_keys]]
        newer = {**_NEWER_OPTIONS, **({"SessionType": "none"} if command is None else {})}
        options += [f"{name}={value}" for name, value in newer.items() if name.lower() in target.options]
        if "logverbose" in target.options:  # Newer clients do not say otherwise that no greeting came.
            options.append("LogVerbose=*:kex_exchange_identification():*")
        if through:
            hop = ["ssh", "-F", "/dev/null", "-S", through.replace("%", "%%"), "-oProxyCommand=false"]
            hop += ["-W", f"[{target.hostname}]:{target.port}", "jump"]
            options.append(f"ProxyCommand={shlex.join(hop)}".replace("%", "%%"))
        words = [*(f"-o{option}" for option in options), *(["-i", ssh.key] if ssh.key else [])]
        words += [*target.arguments, "--", target.alias]
        if command is None:
            base = tempfile.gettempdir()
            folder = os.path.join(base if len(base) <= _LONGEST_TEMPORARY_FOLDER else "/tmp", self._marker)
            self.socket = f"{folder}/ssh"
            argv = ["/bin/sh", "-c", _KEEPER, folder, "ssh", "-N", "-S", self.socket.replace("%", "%%")]
            argv += ["-oControlMaster=yes", "-oControlPersist=no", "-oPermitLocalCommand=yes"]
            argv += [f"-oLocalCommand=echo {self._marker}", *words]
        else:
            argv = ["ssh", "-T", *words, f"echo {self._marker}; {command}"]
        # An ssh in the user's ProxyCommand does not inherit BatchMode.
        self._process = ProcessStream(argv, env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"})

    def wait_for_login(self, attempt: LoginTry) -> None:
        marker = f"{self._marker}\n".encode()
        with attempt.interrupting(self._process.close):
            while marker not in self._early:
                if not (data := self._process.read()):
                    raise self._failure()
                self._early += data
        self._early = self._early.replace(marker, b"", 1)

    def _failure(self) -> LoginFailed:
        self._process.close()
        target, alias = self._target, self._target.alias
        text = self.errors() + self._early[-300:].decode(errors="replace")  # nologin says why on its output.
        lines = list(filter(None, (line.strip(" @\r.") for line in text.splitlines())))
        said = f"ssh said: {'; '.join(lines)}" if lines else f"{target} hung up during the login"
        if target.jump and "Stdio forwarding request failed" in said:
            return LoginFailed(
                f"the jump host {target.jump.alias} cannot reach {target.hostname} port {target.port}. "
                "Check that the host is up, and that the jump host allows TCP forwarding"
            )
        # When a ProxyCommand fails, ssh adds that no greeting came. So the first complaint counts.
        kinds = (kind for line in lines for kind in (_NO_GREETING, _NO_WAY, _REFUSED) if kind.search(line))
        if (cause := next(kinds, None)) is _NO_GREETING:
            return Dropped(f"the host hung up during the handshake ({said})")
        remedy = f"Make `ssh -o BatchMode=yes {alias} true` work"
        if "Permission denied" in said:
            remedy = f"Check the user name, run `ssh-add` if the key is locked, or run `ssh-copy-id {alias}`"
        elif "verification failed" in said and not re.search("CHANGED|REVOKED", said):
            remedy = (
                f"If the host key of {alias} is not in known_hosts, log in once with `ssh {alias}` to check "
                "and record it, or pass SSH(host_keys='accept-new')"
            )
        return (LoginFailed if cause is _NO_WAY else Refused)(f"{said}. {remedy}")

    def read(self) -> bytes:
        early, self._early = self._early, b""
        return early or self._process.read()

    def write(self, data: bytes) -> None:
        self._process.write(data)

    def close(self) -> None:
        self._early = b""
        self._process.close()
        with self._closing:
            self._on_close()

    def errors(self) -> str:
        return re.sub(r"(?m)^debug\d: .*kex_exchange_identification.*\n", "", self._process.errors())
