"""Public-key authentication, with the keys that ssh would offer."""

from __future__ import annotations

import base64
import contextlib
import os
import socket
import threading
from collections.abc import Iterator

import attrs
import paramiko
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_ssh_private_key
from paramiko.agent import AgentSSH

from launchlib.transport.ssh_attempt import Attempt, Dropped, LoginFailed, NeedsOpenSSH
from launchlib.transport.ssh_config import Target

_OPENSSH_MAGIC = b"openssh-key-v1\0"


@attrs.frozen
class _KeyFile:
    path: str
    public: bytes | None
    private: paramiko.PKey | None
    locked: bool
    needs_openssh: bool


def _public_half(path: str) -> bytes | None:
    """This finds a locked key in the agent. IdentityFile may also name the public file itself."""
    for candidate in (path, f"{path}.pub"):
        with contextlib.suppress(OSError, ValueError, IndexError), open(candidate, "rb") as file:
            text = file.read()
            if b"-----BEGIN" not in text:
                return base64.b64decode(text.split()[1], validate=True)
            body = base64.b64decode(text.split(b"-----")[2])
            if body.startswith(_OPENSSH_MAGIC):
                message = paramiko.Message(body[len(_OPENSSH_MAGIC) :])
                for _cipher_and_derivation in range(3):
                    message.get_string()
                message.get_int()
                return message.get_string()
    return None


def _private_half(path: str) -> paramiko.PKey:
    """Paramiko's own reader rejects some RSA and ECDSA files, depending on their padding."""
    with open(path, "rb") as file:
        text = file.read()
    is_openssh = b"BEGIN OPENSSH" in text
    key = load_ssh_private_key(text, None) if is_openssh else load_pem_private_key(text, None)
    if isinstance(key, rsa.RSAPrivateKey):
        return paramiko.RSAKey(key=key)
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return paramiko.ECDSAKey(vals=(key, key.public_key()))
    return paramiko.Ed25519Key(filename=path)


def _is_plain(public: bytes) -> bool:
    """Certificates and security keys have types that end in @openssh.com."""
    return b"@" not in paramiko.Message(public).get_string()


def _load(path: str) -> _KeyFile:
    public, private, locked = _public_half(path), None, False
    try:
        private = _private_half(path)
        public = private.asbytes()
    except Exception as error:  # Paramiko and cryptography raise many types for a file they cannot use.
        locked = "password" in str(error).lower() or "encrypted" in str(error).lower()
    unreadable = private is None and not locked and not path.endswith(".pub")
    return _KeyFile(path, public, private, locked, unreadable or os.path.exists(f"{path}-cert.pub"))


@contextlib.contextmanager
def _agent_keys(target: Target, attempt: Attempt) -> Iterator[list[paramiko.AgentKey]]:
    setting = target.options.get("identityagent", ["SSH_AUTH_SOCK"])[0]
    if setting == "SSH_AUTH_SOCK" or (setting.startswith("$") and "{" not in setting):
        path = os.environ.get(setting.lstrip("$"))
    else:
        path = None if setting == "none" else target.expand(setting)
    if not path:
        yield []
        return
    with socket.socket(socket.AF_UNIX) as connection, attempt.interrupting(lambda: shut_down(connection)):
        agent = AgentSSH()  # paramiko.Agent knows only $SSH_AUTH_SOCK.
        with contextlib.suppress(OSError, paramiko.SSHException):
            connection.connect(path)
            agent._connect(connection)  # type: ignore[attr-defined]
        yield list(agent.get_keys())


def shut_down(connection: socket.socket) -> None:
    """Wake every thread that waits on this socket, which closing it would not do."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Keys:
    """Each key file is read once: checking an RSA key costs more than a login."""

    def __init__(self, first: str | None) -> None:
        self._first = first
        self._lock = threading.Lock()
        self._files: dict[str, _KeyFile] = {}

    def authenticate(self, transport: paramiko.Transport, target: Target, attempt: Attempt) -> None:
        files = self._key_files(target)
        refused: list[str] = []
        methods = ["publickey"]
        with _agent_keys(target, attempt) as held:
            for label, key in _in_order(files, held, bool(target.option("identitiesonly")), self._first):
                try:
                    if "publickey" in (further := transport.auth_publickey(target.user, key)):
                        raise NeedsOpenSSH
                    if further:
                        raise LoginFailed(
                            f"{target} wants {' or '.join(further)} as well as a key, and launchlib never "
                            f"prompts. Set ControlMaster and ControlPath, and keep `ssh {target.alias}` open"
                        )
                    return
                except (paramiko.SSHException, EOFError, OSError) as error:
                    if not transport.is_active() and not refused:
                        raise Dropped(f"{target} hung up during the login") from error
                    refused.append(label)
                    if isinstance(error, paramiko.BadAuthenticationType):
                        methods = list(error.allowed_types)
                    if "publickey" not in methods or not transport.is_active():
                        break
        beyond_paramiko = any(file.needs_openssh for file in files) or not all(
            _is_plain(k.blob) for k in held
        )
        is_up = transport.is_active()
        offered = _ask_without_a_key(transport, target) if is_up else []
        if transport.is_authenticated():
            return
        # Many distributions switch GSSAPI on in the client, so the server's offer decides.
        if beyond_paramiko or (target.option("gssapiauthentication") and "gssapi-with-mic" in offered):
            raise NeedsOpenSSH
        raise LoginFailed(_explain(target, refused, files, offered or methods, is_up))

    def _key_files(self, target: Target) -> list[_KeyFile]:
        paths = [self._first] if self._first else []
        paths += map(target.expand, target.options.get("identityfile", ()))
        files = []
        with self._lock:
            for path in dict.fromkeys(paths):
                if path not in self._files and os.path.exists(path):
                    self._files[path] = _load(path)
                if path in self._files:
                    files.append(self._files[path])
        return files


def _in_order(
    files: list[_KeyFile], held: list[paramiko.AgentKey], only_files: bool, first: str | None
) -> list[tuple[str, paramiko.PKey]]:
    """The order matters, because sshd hangs up after six refusals."""
    agent = {key.blob: key for key in held if _is_plain(key.blob)}
    early: list[tuple[str, paramiko.PKey]] = []
    late: list[tuple[str, paramiko.PKey]] = []
    for file in files:
        in_agent = agent.pop(file.public or b"", None)
        if key := file.private or in_agent:
            (early if in_agent or file.path == first else late).append((file.path, key))
    others = [] if only_files else [(f"agent key {key.fingerprint}", key) for key in agent.values()]
    return [*early, *others, *late]


def _ask_without_a_key(transport: paramiko.Transport, target: Target) -> list[str]:
    """The methods that the server offers. One that knows the caller by other means lets it in."""
    try:
        return list(transport.auth_none(target.user))
    except (paramiko.SSHException, EOFError, OSError) as error:
        return list(getattr(error, "allowed_types", ()))


def _explain(target: Target, refused: list[str], files: list[_KeyFile], methods: list[str], up: bool) -> str:
    if "publickey" not in methods:
        return f"{target} takes only {' or '.join(methods)}, and launchlib never prompts. Enable key logins"
    reason = f"{target} refused {', '.join(refused)}" if refused else f"found no key to offer to {target}"
    if not up:
        return f"{reason}, then hung up. Name the right key with SSH(key=...)"
    if locked := [file.path for file in files if file.locked and file.path not in refused]:
        return f"{reason}. {locked[0]} needs a passphrase, so run `ssh-add {locked[0]}`"
    return f"{reason}. Check the user name, run `ssh-copy-id {target.alias}`, or pass SSH(key=...)"
