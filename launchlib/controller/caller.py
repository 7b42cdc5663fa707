"""The controller's end of a connection to a caller."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable

from launchlib.errors import LaunchError
from launchlib.protocol import control, unversioned
from launchlib.protocol.parcel import Hatch, Parcel
from launchlib.protocol.spool import UNSHOWN_BYTES, Spool
from launchlib.protocol.wire import Decoder


class CallerEnd:
    """Never waits for the caller, which may hold its GIL for minutes: what it has not read is spooled."""

    def __init__(
        self,
        incoming: int,
        outgoing: int,
        on_message: Callable[[CallerEnd, int | None, control.ControlMessage | LaunchError], object],
        on_refusal: Callable[[CallerEnd], object],
        on_close: Callable[[CallerEnd], object],
    ) -> None:
        self.is_closed = False
        self.hatch: Hatch | None = None
        self._incoming, self._outgoing = incoming, outgoing
        self._on_message, self._on_refusal, self._on_close = on_message, on_refusal, on_close
        self._loop = asyncio.get_running_loop()
        self._decoder, self._scratch = Decoder(bytes), memoryview(bytearray(1 << 18))
        self._is_understood: bool | None = None
        self._spool, self._sent = Spool(limit=UNSHOWN_BYTES), 0
        self._is_waiting = self._is_gathering = False
        os.set_blocking(outgoing, False)
        self._loop.add_reader(incoming, self._read)

    @property
    def is_behind(self) -> bool:
        return self._spool.full

    def send(self, message: control.ControlMessage, number: int | None = None) -> None:
        self._send(control.encode(message, number))

    def send_reply(self, piece: control.RankReply, parcel: Parcel | None) -> None:
        """Those that arrive together leave together, and so wake the caller once."""
        if parcel:
            piece.ticket = self.hatch.put(parcel) if self.hatch else 0
            piece.data = b"" if piece.ticket else b"".join(parcel.pieces())
        if not self.is_closed:
            self._spool.append(control.encode(piece))
            if not (self._is_waiting or self._is_gathering):
                self._is_gathering = True
                self._loop.call_soon(self._write)

    def call_in(self, ask: control.StartJob | control.CallRanks) -> bytes | Parcel:
        return self.hatch.take(ask.ticket) if self.hatch and ask.ticket else ask.payload

    async def drain(self) -> None:
        """Until the caller has read everything or is gone."""
        while (self._is_waiting or self._is_gathering) and not self.is_closed:
            await asyncio.sleep(0.005)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._loop.remove_reader(self._incoming)
            self._loop.remove_writer(self._outgoing)
            os.close(self._incoming)
            os.close(self._outgoing)
            self._spool.close()
            if self.hatch:
                self.hatch.close()
            self._on_close(self)

    def _send(self, data: bytes) -> None:
        if not self.is_closed:
            self._spool.append(data)
            if not self._is_waiting:
                self._write()

    def _write(self) -> None:
        self._is_gathering = False
        if self.is_closed:
            return
        try:
            while data := self._spool.read(self._sent, 1 << 17):
                self._sent += os.write(self._outgoing, data)
        except BlockingIOError:
            pass
        except OSError:
            self._sent = self._spool.end  # The reading side reports the end.
        self._spool.release(self._sent)
        was_waiting, self._is_waiting = self._is_waiting, self._sent < self._spool.end
        if self._is_waiting and not was_waiting:
            self._loop.add_writer(self._outgoing, self._write)
        elif was_waiting and not self._is_waiting:
            self._loop.remove_writer(self._outgoing)

    def _read(self) -> None:
        try:
            data = self._scratch[: os.readv(self._incoming, [self._scratch])]
        except BlockingIOError:
            return
        except OSError:
            data = self._scratch[:0]
        if not data:
            self.close()
        for head, blob in self._decoder.feed(data):
            if self._is_understood is None:
                self._greet(head, blob)
            elif self._is_understood:
                self._on_message(self, *control.decode(head, blob))

    def _greet(self, head: bytes, version: bytes) -> None:
        """A caller that is refused stays connected: it would take a hang-up for the controller's death."""
        self._is_understood = head == control.HELLO and int(version) == control.VERSION
        self._send(control.greeting() if head == control.HELLO else unversioned.refusal())
        if not self._is_understood:
            self._on_refusal(self)
