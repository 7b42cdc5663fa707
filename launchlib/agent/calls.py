"""Turns the orders that bring a call into the one message that each of this host's ranks gets."""

from __future__ import annotations

from ..protocol.orders import CallPiece, PassCall
from ..protocol.parcel import Hatch, Parcel
from ..protocol.rank import MakeCall


class Arrival:
    """One call, on its way in. A lack of room is told to the ranks, which fail that call and nothing else."""

    def __init__(self) -> None:
        self.parcel: Parcel | None = None
        self._trouble: str | None = None

    def add(self, piece: CallPiece) -> None:
        try:
            if not self._trouble:
                self.parcel = self.parcel or Parcel.with_room_for(piece.size)
                self.parcel.write(piece.blob)
        except OSError as error:
            self.parcel, self._trouble = None, f"there is no room for its {piece.size:,} bytes ({error})"

    def complete(self, order: PassCall, hatch: Hatch | None) -> MakeCall:
        """The message is good for as long as this object lives."""
        try:
            if order.ticket and hatch:
                self.parcel = hatch.take(order.ticket)
        except OSError as error:
            self._trouble = str(error)
        message = MakeCall(blob=order.blob, is_near=order.is_near)
        if order.is_withdrawn:
            self.parcel, message.is_withdrawn = None, True
        elif self.parcel:
            message.fds = {0: self.parcel.descriptor}
        elif self._trouble:
            message.trouble = self._trouble
        return message
