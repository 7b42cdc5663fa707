"""The user's side of RFC 4252, in ssh's order, so that a server answers us as it answers ssh.

Paramiko's own handlers sign with a key before they ask whether it will do, which makes an agent prompt
or refuse for keys that do not matter. One repeats its service request, and the other cannot try "none".
"""

from __future__ import annotations

import functools
import queue

import paramiko
from paramiko import common

from launchlib.transport.ssh.config import Destination
from launchlib.transport.ssh.login_try import NeedsOpenSSH, Refused

_HUNG_UP = 0
_REPLIES = (
    common.MSG_SERVICE_ACCEPT,
    common.MSG_USERAUTH_BANNER,
    common.MSG_USERAUTH_FAILURE,
    common.MSG_USERAUTH_PK_OK,
    common.MSG_USERAUTH_SUCCESS,
)


def encode(*fields: object) -> bytes:
    message = paramiko.Message()
    message.add(*fields)
    return message.asbytes()


class Authentication:
    """Takes the place of the transport's ``auth_handler``."""

    def __init__(self, transport: paramiko.Transport, target: Destination) -> None:
        self._transport, self._target = transport, target
        self._replies: queue.SimpleQueue[tuple[int, paramiko.Message]] = queue.SimpleQueue()
        self._handler_table = {kind: functools.partial(self._receive, kind) for kind in _REPLIES}
        self._last = _HUNG_UP
        self._methods: list[str] = []
        self._has_passed_one = False
        self._banner = ""

    def is_authenticated(self) -> bool:
        return self._last == common.MSG_USERAUTH_SUCCESS

    def abort(self) -> None:
        self._receive(_HUNG_UP, paramiko.Message())

    def run(self, keys: list[tuple[str, paramiko.PKey]]) -> None:
        if self._exchange(common.cMSG_SERVICE_REQUEST + encode("ssh-userauth")) != common.MSG_SERVICE_ACCEPT:
            raise NeedsOpenSSH("a server that hangs up on Paramiko")
        self._exchange(self._request("none"))
        tried = []
        for name, key in keys:
            if self._last != _HUNG_UP and not self.is_authenticated() and "publickey" in self._methods:
                tried.append(name + self._offer(key))
        if not self.is_authenticated():
            banner = " ".join(self._banner.split())[-300:]
            raise Refused(
                self._explain(", ".join(tried)) + (f". The host said: {banner!r}" if banner else "")
            )

    def _offer(self, key: paramiko.PKey) -> str:
        """Returns a remark on the key, for the error."""
        algorithms = [key.get_name()]
        if algorithms == ["ssh-rsa"]:
            extensions = self._transport.server_extensions  # type: ignore[attr-defined]
            taken = extensions.get("server-sig-algs", b"").decode().split(",")
            if not (algorithms := [each for each in ("rsa-sha2-512", "rsa-sha2-256") if each in taken]):
                raise NeedsOpenSSH("a server that names no SHA-2 signature for RSA keys")
        if not (algorithms := self._target.allowed("pubkeyacceptedalgorithms", algorithms)):
            return " (PubkeyAcceptedAlgorithms leaves it out)"
        question, claim = (
            self._request("publickey", signs, algorithms[0], key.asbytes()) for signs in (False, True)
        )
        if self._exchange(question) == common.MSG_USERAUTH_PK_OK:
            try:
                signature = key.sign_ssh_data(
                    encode(self._transport.session_id or b"") + claim, algorithms[0]
                )
            except paramiko.SSHException:
                return " (the agent would not sign with it)"
            self._exchange(claim + encode(paramiko.util.asbytes(signature)))
        return ""

    def _request(self, *fields: str | bytes | bool) -> bytes:
        return common.cMSG_USERAUTH_REQUEST + encode(self._target.user, "ssh-connection", *fields)

    def _receive(self, kind: int, message: paramiko.Message) -> None:
        if kind == common.MSG_USERAUTH_BANNER:
            self._banner += message.get_string().decode(errors="replace")
        else:
            self._replies.put((kind, message))

    def _exchange(self, request: bytes) -> int:
        self._transport._send_message(paramiko.Message(request))  # type: ignore[attr-defined]
        self._last, reply = self._replies.get()
        if self._last == common.MSG_USERAUTH_FAILURE:
            self._methods = reply.get_list()
            self._has_passed_one |= reply.get_boolean()
        return self._last

    def _explain(self, tried: str) -> str:
        target, wanted = self._target, " or ".join(self._methods)
        if self._last == _HUNG_UP:
            return (
                f"{target} was offered {tried or 'no key'}, then hung up. "
                "Check that this user may log in there now, or name the right key with SSH(key=...)"
            )
        if "publickey" in self._methods:
            reason = f"{target} refused {tried}" if tried else f"found no key to offer to {target}"
            return f"{reason}. Check the user name, run `ssh-copy-id {target.alias}`, or pass SSH(key=...)"
        wish = f"wants {wanted} as well as a key" if self._has_passed_one else f"takes only {wanted}"
        return (
            f"{target} {wish}, and launchlib never prompts. "
            f"Set ControlMaster and ControlPath, and keep `ssh {target.alias}` open"
        )
