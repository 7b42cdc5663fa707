"""Where the other nodes can reach this one."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from urllib.parse import urlsplit


def own_address(endpoint: str) -> str:
    """The address by which this machine reaches ``endpoint``; if that is loopback, the one of its name."""
    parts = urlsplit(endpoint)
    # IPv4 first, as most listeners are.
    routes = sorted(socket.getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_DGRAM))
    address = "127.0.0.1"
    for family, kind, _, _, target in routes:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)  # Picks a route and sends nothing.
            address = probe.getsockname()[0]
            break
    if is_loopback(address):
        with contextlib.suppress(OSError):
            return socket.gethostbyname(socket.gethostname())
    return address


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


class PortReservation:
    """Holds a free port, so that nothing else takes it between its announcement and its use."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._recent: list[int] = []

    def renew(self) -> int:
        """Hold a port that no recent attempt has used, so that no straggler can reach the new store."""
        self.release()
        while True:
            self._socket = socket.socket()
            self._socket.bind(("", 0))
            port: int = self._socket.getsockname()[1]
            if port not in self._recent:
                self._recent = [*self._recent[-15:], port]
                return port
            self.release()

    def release(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None
