"""One login through Fabric, and a command's stream on it."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import selectors
import socket
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import fabric
import paramiko

from launchlib.transport.ssh.auth import Authentication
from launchlib.transport.ssh.config import Destination
from launchlib.transport.ssh.keys import Keys, shut_down
from launchlib.transport.ssh.known_hosts import KnownHost
from launchlib.transport.ssh.login_try import Dropped, LoginFailed, LoginTry

_WINDOW = 8 << 20
_PACKET = 32 << 10
_ERROR_TAIL = 8 << 10
_CLOSE_SECONDS = 1.0
_BROKEN = (paramiko.SSHException, EOFError, OSError)

# Paramiko logs a traceback for each dropped connection. Add a handler to this logger to see them.
_log = logging.getLogger("launchlib.paramiko")
_log.addHandler(logging.NullHandler())
_log.propagate = False

# Targets arrive resolved, so Fabric reads no file. Its Config is slow to make and not thread-safe.
_fabric_config = fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True)
_fabric_lock = threading.Lock()


class _Connection(fabric.Connection):  # type: ignore[misc]
    __setattr__ = object.__setattr__  # Fabric's is slow, and would put a new attribute in the shared Config.


class _Transport(paramiko.Transport):
    _active_check_timeout = 2.0  # Closing wakes the thread, so it need not poll ten times a second.
    proof: tuple[bytes, ...] = ()  # The host key, the session's id, and the host's signature of it.

    def _parse_debug(self, m: paramiko.Message) -> None:
        """Paramiko would escape each of sshd's remarks byte by byte, for a log that is usually off."""
        if _log.isEnabledFor(logging.DEBUG):
            super()._parse_debug(m)  # type: ignore[misc]

    def _parse_global_request(self, m: paramiko.Message) -> None:
        """sshd sends one after the login, and no more until TCP acknowledges it, which would take 40 ms."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                cast("socket.socket", self.sock).setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        super()._parse_global_request(m)  # type: ignore[misc]

    def _verify_key(self, host_key: bytes, sig: bytes) -> None:
        super()._verify_key(host_key, sig)  # type: ignore[misc]
        self.proof = self.proof or (host_key, self.session_id or b"", sig)


def dial(target: Destination, attempt: LoginTry) -> socket.socket:
    families = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}
    family = families.get(target.option("addressfamily") or "", socket.AF_UNSPEC)
    try:
        addresses = socket.getaddrinfo(target.hostname, target.port, family, socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise LoginFailed(
            f"cannot resolve {target.hostname!r} ({error}). "
            "Check the name, or give it a HostName in ~/.ssh/config"
        ) from error
    for index, (family, kind, _, _, address) in enumerate(addresses):
        try:
            return _connect(socket.socket(family, kind), address, attempt, len(addresses) - index)
        except OSError as error:
            failure = error
    if isinstance(failure, TimeoutError):
        raise failure
    raise (Dropped if failure.errno == errno.ECONNRESET else LoginFailed)(
        f"cannot reach {target.hostname} port {target.port}: {failure.strerror}. "
        "Check that the host is up and that sshd listens on that port"
    )


def _connect(connection: socket.socket, address: Any, attempt: LoginTry, shares: int) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(connection.close)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setblocking(False)
        if (code := connection.connect_ex(address)) == errno.EINPROGRESS:
            with selectors.PollSelector() as selector, attempt.interrupting(lambda: shut_down(connection)):
                selector.register(connection, selectors.EVENT_WRITE)
                ready = selector.select(attempt.remaining() / shares)
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if ready else errno.ETIMEDOUT
        if code:
            raise OSError(code, os.strerror(code))
        on_failure.pop_all()
    return connection


class Login:
    """Owns ``link``, and Paramiko's thread on it."""

    def __init__(self, target: Destination, link: socket.socket) -> None:
        self.target = target
        self._link = link
        self._transport = _Transport(link, default_window_size=_WINDOW)
        self._transport.name = f"launchlib-ssh-{target.alias}"
        self._transport.set_log_channel(_log.name)
        # The attempt keeps the deadline. Paramiko's handshake timer would outlive a failed login.
        self._transport.banner_timeout = self._transport.auth_timeout = threading.TIMEOUT_MAX
        self._transport.packetizer.start_handshake = lambda timeout: None  # type: ignore[method-assign]

    def authenticate(self, known: KnownHost, keys: Keys, attempt: LoginTry) -> None:
        target, transport = self.target, self._transport
        self._choose_algorithms(known)
        authentication = transport.auth_handler = Authentication(transport, target)  # type: ignore[assignment]
        hooks = {
            "sock": self._link,
            "transport_factory": lambda *_, **__: transport,
            "auth_strategy": SimpleNamespace(
                authenticate=lambda transport: authentication.run(keys.in_order(transport.proof))
            ),
        }
        with _fabric_lock:
            self._connection = _Connection(
                target.hostname, target.user, target.port, _fabric_config, connect_kwargs=hooks
            )
        self._connection.client.set_missing_host_key_policy(known)  # Fabric would accept any key.
        with attempt.interrupting(self.interrupt):
            try:
                self._connection.open()
            except _BROKEN as error:
                if transport.remote_version:
                    raise
                raise Dropped(f"{target} hung up during the handshake") from error

    def _choose_algorithms(self, known: KnownHost) -> None:
        allowed, choice = self.target.allowed, self._transport.get_security_options()
        choice.key_types = sorted(
            allowed("hostkeyalgorithms", choice.key_types), key=known.knows, reverse=True
        )
        # GCM needs no separate MAC, which nearly halves the work for each packet.
        choice.ciphers = sorted(allowed("ciphers", choice.ciphers), key=lambda cipher: "gcm" not in cipher)
        choice.digests = allowed("macs", choice.digests)
        choice.kex = allowed("kexalgorithms", choice.kex)

    def execute(self, command: str, attempt: LoginTry) -> paramiko.Channel:
        with attempt.interrupting(self.interrupt):
            channel: paramiko.Channel = self._transport.open_session()
            for setting in self.target.options.get("setenv", ()):
                channel.set_environment_variable(*setting.split("=", 1))
            channel.exec_command(command)
        return channel

    def interrupt(self) -> None:
        shut_down(self._link)

    def close(self) -> None:
        self.interrupt()
        if self._transport.is_alive():
            self._transport.join(_CLOSE_SECONDS)  # It reads the end of the link, and wakes every channel.
        self._transport.close()
        self._link.close()


class ChannelStream:
    """A Stream over a raw channel. ``release`` closes the login, and may be called twice."""

    def __init__(self, channel: paramiko.Channel, release: Callable[[], None]) -> None:
        self._channel = channel
        self._release = release
        self._closed = False
        self._errors = b""
        self._errors_lock = threading.Lock()
        # Unread standard error fills the window that output shares, so waits pause to empty it.
        channel.settimeout(0.5)

    def read(self) -> bytes:
        while not self._closed:
            self._collect_errors()
            try:
                return self._channel.recv(_WINDOW)
            except TimeoutError:
                continue
            except _BROKEN:
                break
        return b""

    def write(self, data: bytes) -> None:
        position = 0
        while position < len(data):
            try:
                sent = 0 if self._closed else self._channel.send(data[position : position + _PACKET])
            except TimeoutError:
                self._collect_errors()
                continue
            except _BROKEN:
                sent = 0
            if not sent:
                raise BrokenPipeError(errno.EPIPE, "the SSH connection is closed")
            position += sent

    def close(self) -> None:
        was_closed, self._closed = self._closed, True
        if was_closed or self._channel.closed:
            self._release()
            return
        # Paramiko retries a write to a dead peer until the connection closes, so wait only briefly.
        farewell = threading.Thread(target=self._finish_input, name="launchlib-ssh-close", daemon=True)
        farewell.start()
        farewell.join(_CLOSE_SECONDS)
        self._release()
        farewell.join(_CLOSE_SECONDS)

    def errors(self) -> str:
        self._collect_errors()
        return self._errors.decode(errors="replace")

    def _finish_input(self) -> None:
        with contextlib.suppress(*_BROKEN):
            self._channel.shutdown_write()
            # sshd drops input that it still holds when the connection ends. This waits until it has read all.
            self._channel.get_transport().global_request("keepalive@openssh.com")

    def _collect_errors(self) -> None:
        if self._channel.recv_stderr_ready():
            with self._errors_lock, contextlib.suppress(*_BROKEN):
                self._errors = (self._errors + self._channel.recv_stderr(_WINDOW))[-_ERROR_TAIL:]
