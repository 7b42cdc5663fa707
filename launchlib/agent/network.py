"""This host's addresses and ports, and whether it reaches the other hosts of the job."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import struct
import time

from ..protocol.orders import FindSource, ReachBeacon
from .lean import socket
from .processes import read_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.shapes import Facts
    from .loop import Loop

_GET_ADDRESSES, _DUMP_REQUEST, _NEW_ADDRESS = 22, 0x301, 20  # rtnetlink(7)
_ADDRESS, _LOCAL_ADDRESS, _HOST_SCOPE, _LINK_SCOPE = 1, 2, 254, 253
_GET_FLAGS, _UP_AND_RUNNING = 0x8913, 0x41  # netdevice(7)


def interfaces() -> list[Facts]:
    """Every address by which another host might reach this one."""
    found = []
    with contextlib.suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:  # type: ignore[attr-defined, unused-ignore]
        kernel.send(struct.pack("=IHHII8x", 24, _GET_ADDRESSES, _DUMP_REQUEST, 1, 0))
        data = b""
        while True:
            data = data or kernel.recv(1 << 16)
            size, kind = struct.unpack_from("=IH", data)
            if kind != _NEW_ADDRESS:
                break
            body, data = data[16:size], data[(size + 3) & ~3 :]
            family, prefix, _, scope, index = struct.unpack_from("=BBBBI", body)
            name = socket.if_indextoname(index)
            if name != "lo" and scope not in (_HOST_SCOPE, _LINK_SCOPE) and _is_up(kernel, name):
                speed = read_text(f"/sys/class/net/{name}/speed").strip()
                address = socket.inet_ntop(family, _own_address(body[8:]))
                found.append(
                    {
                        "name": name,
                        "address": address,
                        "prefix": prefix,
                        "speed": max(0, int(speed or 0)),
                        "is_bridge": os.path.isdir(f"/sys/class/net/{name}/bridge"),
                    }
                )
    return found


def _own_address(attributes: bytes) -> bytes:
    values = {}
    while attributes:
        size, kind = struct.unpack_from("=HH", attributes)
        values[kind], attributes = attributes[4:size], attributes[(size + 3) & ~3 :]
    return values.get(_LOCAL_ADDRESS) or values[_ADDRESS]  # They differ on point-to-point links.


def _is_up(any_socket: socket.socket, name: str) -> bool:
    answer = fcntl.ioctl(any_socket, _GET_FLAGS, struct.pack("16s24x", name.encode()))
    return bool(struct.unpack_from("H", answer, 16)[0] & _UP_AND_RUNNING == _UP_AND_RUNNING)


def encoded(name: str) -> bytes:
    """For ``getaddrinfo``, which would import the tables of IDNA for any text."""
    return name.encode("ascii" if name.isascii() else "idna")


def reserve_port() -> socket.socket:
    """A bound socket that does not listen: no other job is given its port, yet torch's store can take it."""
    try:
        holder = socket.socket(socket.AF_INET6)
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        holder = socket.socket(socket.AF_INET)
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


class Beacon:
    """Tells whoever connects a token, by which other hosts know that they reached this very host."""

    def __init__(self, loop: Loop, token: str) -> None:
        self._loop, self._token = loop, token.encode()
        self._listener = reserve_port()
        self.port: int = self._listener.getsockname()[1]
        self._listener.listen(1024)
        self._listener.setblocking(False)
        loop.on_readable(self._listener.fileno(), self._greet)

    def close(self) -> None:
        self._loop.on_readable(self._listener.fileno(), None)
        self._listener.close()

    def _greet(self) -> None:
        with contextlib.suppress(OSError), self._listener.accept()[0] as visitor:
            visitor.send(self._token)


@ReachBeacon.answered_by
def reach(order: ReachBeacon) -> dict[str, str]:
    pending, sources = {}, {}
    poller = select.poll()
    with contextlib.ExitStack() as sockets:
        for address in order.addresses:
            with contextlib.suppress(OSError):
                found = socket.getaddrinfo(encoded(address), order.port, type=socket.SOCK_STREAM)
                family, _, _, _, target = found[0]
                attempt = sockets.enter_context(socket.socket(family))
                attempt.setblocking(False)
                attempt.connect_ex(target)
                pending[attempt.fileno()] = (address, attempt)
                poller.register(attempt, select.POLLIN)
        deadline = time.monotonic() + order.timeout
        while pending and time.monotonic() < deadline:
            for descriptor, _ in poller.poll(max(0, deadline - time.monotonic()) * 1000):
                poller.unregister(descriptor)
                address, attempt = pending.pop(descriptor)
                with contextlib.suppress(OSError):
                    if attempt.recv(256) == order.token.encode():
                        sources[address] = attempt.getsockname()[0]
                        # An address that drops packets never says no: do not wait long for a better one.
                        deadline = min(deadline, time.monotonic() + order.patience)
    return sources


@FindSource.answered_by
def find_source(order: FindSource) -> str | None:
    names, deadline = order.names, time.monotonic() + order.timeout
    while _source_towards(names[0]) is None:
        if time.monotonic() > deadline:
            raise OSError(f"the first host's name, {names[0]}, did not resolve within {order.timeout:g} s")
        time.sleep(0.5)
    sources = filter(None, map(_source_towards, names))
    return next((source for source in sources if not source.startswith(("127.", "::1"))), None)


def _source_towards(name: str) -> str | None:
    with contextlib.suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(encoded(name), 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return None
