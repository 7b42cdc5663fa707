"""Takes calls to one agent: a small one in its order, a large one through the hatch or in pieces."""

from __future__ import annotations

import collections
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable

import attrs

from launchlib.agent.boot import is_own_user
from launchlib.errors import HostError
from launchlib.protocol import orders
from launchlib.protocol.parcel import Hatch, Parcel


@attrs.define
class _Errand:
    order: orders.PassCall
    parcel: Parcel | None
    on_progress: Callable[[int, int], object]
    sent: int = 0


class Courier:
    """Pieces are asked for only as the line takes them, so that other orders need not wait for them all."""

    def __init__(self) -> None:
        self.hatch: Hatch | None = None
        self._errands: collections.deque[_Errand] = collections.deque()

    async def open_hatch(self, ask: Callable[[orders.OpenHatch], Awaitable[bool]]) -> None:
        """To an agent on this machine. One in a container may be out of reach, and then gets pieces."""
        address = f"\0launchlib-{os.urandom(8).hex()}"
        with contextlib.suppress(OSError, HostError), socket.socket(socket.AF_UNIX) as door:
            door.bind(address)
            door.listen()
            door.setblocking(False)
            if await ask(orders.OpenHatch(address=address)):
                with door.accept()[0] as visitor:
                    self.hatch = Hatch(visitor.dup()) if is_own_user(visitor) else None

    def take(
        self, order: orders.PassCall, payload: bytes | Parcel, on_progress: Callable[[int, int], object]
    ) -> orders.PassCall | None:
        """Gives the order back if it can go at once."""
        if self.hatch:
            order.is_near = True
        if isinstance(payload, bytes):
            order.blob, parcel = payload, None
        elif self.hatch and (ticket := self.hatch.put(payload)):
            order.ticket, parcel = ticket, None
        else:
            parcel = payload
        if not (parcel or any(errand.order.run == order.run for errand in self._errands)):
            return order
        self._errands.append(_Errand(order, parcel, on_progress))
        return None

    def next_order(self, size: int) -> orders.RunOrder[None] | None:
        if not self._errands:
            return None
        errand = self._errands[0]
        if not errand.parcel or errand.sent == errand.parcel.size:
            return self._errands.popleft().order
        piece = errand.parcel.read(errand.sent, size)
        errand.sent += len(piece)
        errand.on_progress(errand.sent, errand.parcel.size)
        return orders.CallPiece(run=errand.order.run, size=errand.parcel.size, blob=piece)

    def withdraw(self, run: str) -> None:
        for errand in self._errands:
            if errand.order.run == run and errand.parcel:
                errand.order.is_withdrawn, errand.parcel = True, None
                errand.on_progress(0, 0)

    def close(self) -> None:
        self._errands.clear()
        if self.hatch:
            self.hatch.close()
