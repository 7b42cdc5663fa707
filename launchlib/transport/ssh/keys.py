"""The plain keys that ssh would offer, from files and the agent."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import socket
import threading
from collections.abc import Iterator, Sequence

import paramiko
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_ssh_private_key
from paramiko.agent import AgentSSH

from launchlib.transport.ssh.auth import encode
from launchlib.transport.ssh.config import Destination, expand_home
from launchlib.transport.ssh.login_try import LoginTry, NeedsOpenSSH

_AGENT_EXTENSION = b"\x1b"
_loading = threading.Lock()


def shut_down(connection: socket.socket) -> None:
    """Wake every thread that waits on this socket, which closing it would not do."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _prefer_ssh(reason: str) -> None:
    if shutil.which("ssh"):  # Without it, the plain keys are still worth a try.
        raise NeedsOpenSSH(reason)


class Keys:
    """Raises NeedsOpenSSH if ssh has anything else to offer: a try without it would count as a failure."""

    def __init__(self, target: Destination, first: str | None, agent: socket.socket | None) -> None:
        self._first, self._connection, self._agent = first, agent, AgentSSH()
        self._only_files = bool(target.option("identitiesonly"))
        held = self._held()
        if not self._only_files and any("@" in key.name for key in held.values()):
            _prefer_ssh("a certificate or a security key in the agent")
        self._files: dict[str, paramiko.PKey] = {}
        for path in filter(None, [first, *map(expand_home, target.options.get("identityfile", ()))]):
            if os.path.exists(f"{path.removesuffix('.pub')}-cert.pub"):
                _prefer_ssh(f"the certificate of {path}")
            if os.path.exists(path):
                with _loading:
                    key = _private_half(path, os.stat(path).st_mtime_ns) or held.get(_public_half(path))
                if key is None or "@" in key.get_name():
                    _prefer_ssh(f"{path}, which is neither a plain key nor in the agent")
                else:
                    self._files[path] = key

    def in_order(self, session: Sequence[bytes]) -> list[tuple[str, paramiko.PKey]]:
        """Each with its name. The order matters, because sshd hangs up after six refusals.

        ``session`` proves to the agent which host this is, as a key from ``ssh-add -h`` requires.
        """
        if self._connection:
            request = _AGENT_EXTENSION + encode("session-bind@openssh.com", *session, False)
            self._agent._send_message(request)  # type: ignore[attr-defined]
        held = self._held()
        early: list[tuple[str, paramiko.PKey]] = []
        late: list[tuple[str, paramiko.PKey]] = []
        for path, key in self._files.items():
            (early if held.pop(key.asbytes(), None) or path == self._first else late).append((path, key))
        others = [] if self._only_files else [(f"agent key {key.fingerprint}", key) for key in held.values()]
        return [*early, *others, *late]

    def _held(self) -> dict[bytes, paramiko.AgentKey]:
        if self._connection:
            self._agent._connect(self._connection)  # type: ignore[attr-defined]
        return {key.blob: key for key in self._agent.get_keys()}


@contextlib.contextmanager
def agent_of(target: Destination, attempt: LoginTry) -> Iterator[socket.socket | None]:
    """A connection to the agent, if one runs. paramiko.Agent knows only $SSH_AUTH_SOCK."""
    setting = target.options.get("identityagent", ["SSH_AUTH_SOCK"])[0]
    path = {"SSH_AUTH_SOCK": os.environ.get("SSH_AUTH_SOCK"), "none": None}.get(setting, expand_home(setting))
    with socket.socket(socket.AF_UNIX) as connection, attempt.interrupting(lambda: shut_down(connection)):
        yield connection if path and connection.connect_ex(path) == 0 else None


def _public_half(path: str) -> bytes:
    """This finds a locked key in the agent. IdentityFile may also name the public file itself."""
    with contextlib.suppress(OSError, ValueError):
        return bytes(paramiko.pkey.PublicBlob.from_file(f"{path.removesuffix('.pub')}.pub").key_blob)
    return b""


@functools.lru_cache  # Checking an RSA key costs more than a login.
def _private_half(path: str, _version: int) -> paramiko.PKey | None:
    """Paramiko's own reader rejects some RSA and ECDSA files, depending on their padding."""
    with contextlib.suppress(Exception), open(path, "rb") as file:  # The readers raise many types.
        text = file.read()
        key = (load_ssh_private_key if b"BEGIN OPENSSH" in text else load_pem_private_key)(text, None)
        if isinstance(key, rsa.RSAPrivateKey):
            return paramiko.RSAKey(key=key)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return paramiko.ECDSAKey(vals=(key, key.public_key()))
        return paramiko.Ed25519Key(filename=path)
    return None
