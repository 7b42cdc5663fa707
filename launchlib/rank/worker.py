"""A rank that runs functions: one, or a session's many."""

from __future__ import annotations

import contextlib
import marshal
import os
import select
import signal
import sys
from typing import TYPE_CHECKING, Any

from ..protocol.message import local_frame
from ..protocol.parcel import LARGE_BYTES, PIECE_BYTES, Parcel, as_rights, receive
from ..protocol.rank import AwaitsCalls, MakeCall, Returns
from ..protocol.wire import Decoder
from . import cells, hook, packing, progress, shipment
from .joining import join_process_group, leave_process_group
from .safe_point import SafePoint

if TYPE_CHECKING:
    from types import FrameType

    from ..protocol.shapes import CallEnd

    Parts = list[bytes | memoryview]

_LINGER_SECONDS = 5.0


def main() -> None:
    assert hook.installed, "the interpreter ignored PYTHONPATH, so launchlib's hook is missing"
    hook.installed.pickle_exception = _pickle_exception
    hook.installed.takeover.is_on = False
    is_session = sys.argv.pop() == "session"
    vars(sys.modules["__main__"]).pop("w", None)
    worker = _Worker(hook.installed)
    try:
        join_process_group()
        worker.serve() if is_session else worker.call_once()
    except Exception as error:
        # Python's own printer would look for the caller's source files on this host.
        sys.stderr.write(hook.describe(error))
        hook.installed.report(error)
        sys.exit(1)
    leave_process_group()


class _Worker:
    def __init__(self, installed: hook.Hook) -> None:
        self._hook, self._agent = installed, installed.connect(AwaitsCalls())
        self._safe_point = SafePoint(installed.stop_path(of_steps=True))
        self._runs_user_code = False
        self._decoder = Decoder(marshal.loads)
        self._arrived: list[tuple[Any, bytes]] = []
        self._parcels: list[Parcel] = []
        self._payload: bytes | memoryview = b""
        self._poller = select.poll()  # Unlike recv(), it lets a debugger's signal in.
        self._poller.register(self._agent, select.POLLIN)
        self._is_interruptible = self._is_interrupted = self._is_near = False
        self._pid = os.getpid()

    def call_once(self) -> None:
        call = self._receive()
        self._reply(self._call(call, self._parcel_of(call)), None)
        # Leaving at once could break a peer's last collective; never leaving would hide a mismatched one.
        with contextlib.suppress(OSError):
            self._receive(_LINGER_SECONDS)

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._interrupt)
        progress.watch_messages()
        while self._answer(self._receive()):
            pass

    def _answer(self, call: MakeCall) -> bool:
        """A method of its own, so that nothing of a call that went well stays in memory until the next."""
        if call.is_the_end:
            return False
        self._safe_point.begin_call()
        parcel = self._parcel_of(call)
        try:
            try:
                self._is_interruptible = True
                value = self._call(call, parcel)
            finally:
                self._is_interruptible = False
                self._safe_point.disarm()
        except BaseException as error:
            if self._runs_user_code:
                self._hook.last_error = error
            self._reply([_pickle_exception(error)], error)
        else:
            if not self._reply(value, None):
                self._reply([_pickle_exception(interrupt := KeyboardInterrupt())], interrupt)
        self._payload = b""
        return True

    def _parcel_of(self, call: MakeCall) -> Parcel | None:
        return self._parcels.pop(0) if call.fds and self._parcels else None

    def _call(self, call: MakeCall, parcel: Parcel | None) -> Parts:
        self._runs_user_code, self._is_near = False, call.is_near
        if call.is_withdrawn:
            raise KeyboardInterrupt
        if call.trouble or (call.fds and not parcel):
            raise OSError(f"the call did not reach this rank: {call.trouble or 'too many open files'}")
        self._payload = packing.mapped(parcel) if parcel else call.blob  # Freeing it can wait for the reply.
        function, args, kwargs = shipment.load_call(self._payload)
        is_ours = str(getattr(function, "__module__", "")).startswith(f"{__package__}.")
        self._runs_user_code = function is cells.execute or not is_ours
        if self._runs_user_code:  # Its frames may hold the memory that it ran out of.
            self._hook.last_error = None
        value = function(*args, **kwargs)
        try:
            return shipment.dump(value)
        except Exception as error:
            raise TypeError(
                f"the returned {type(value).__name__} cannot be sent to the caller: {error}"
            ) from None

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        self._is_interrupted = True
        if self._is_interruptible:
            self._is_interruptible = False
            self._safe_point.note_interrupt(frame)
            raise KeyboardInterrupt

    def _receive(self, seconds: float | None = None) -> MakeCall:
        while not self._arrived:
            is_ready = self._poller.poll(seconds and seconds * 1000)
            data, parcel = receive(self._agent, 1 << 16) if is_ready else (b"", None)
            if not data:
                return MakeCall()
            self._parcels += [parcel] if parcel else []
            self._arrived += self._decoder.feed(data)
        return MakeCall.from_parts(*self._arrived.pop(0))

    def _reply(self, parts: Parts, error: BaseException | None) -> bool:
        """False if an interrupt has cut a long value short."""
        self._is_interrupted = False
        if os.getpid() != self._pid:  # The user's code forked, and the child has come to its end.
            raise SystemExit if error is None else error
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self._hook.flush_metrics()
        traceback = None if error is None else hook.describe(error)
        is_backend_error = error is not None and (
            "gloo/" in str(error) or type(error).__name__.startswith("Dist")
        )
        reply: CallEnd = {
            "traceback": traceback,
            "is_backend_error": is_backend_error,
            "device_error": _device_error(),
            "progress": progress.read(),
            "steps": self._safe_point.steps,
            "stopped_in": self._safe_point.stopped_in,
        }
        size = sum(map(len, parts))
        if size < LARGE_BYTES:
            self._agent.sendall(local_frame(Returns(reply=reply, blob=b"".join(parts))))
            return True
        if self._is_near and self._hand_over(parts, size, reply):
            return True
        for number, piece in enumerate(packing.in_pieces(parts)):
            if self._is_interrupted and error is None:
                return False
            is_last = len(piece) < PIECE_BYTES
            message = Returns(reply=reply if is_last else None, size=0 if number else size, blob=piece)
            self._agent.sendall(local_frame(message))
        return True

    def _hand_over(self, parts: Parts, size: int, reply: CallEnd) -> bool:
        """False if there is no room for a file. Pieces need none."""
        data = local_frame(Returns(reply=reply, fds={0: 0}))
        try:
            with contextlib.closing(Parcel.of(parts, size)) as parcel:
                sent = self._agent.sendmsg([data], as_rights(parcel))
        except OSError:
            return False
        self._agent.sendall(data[sent:])
        return True


def _pickle_exception(error: BaseException) -> bytes:
    try:
        return b"".join(shipment.dump(error))
    except Exception:
        return b""


def _device_error() -> str | None:
    """After a fault in a kernel every CUDA call fails, whether or not the user's code caught the first."""
    cuda = sys.modules.get("torch.cuda")
    try:
        if cuda and cuda.is_initialized():
            cuda.current_stream().query()  # Unlike synchronize(), it does not wait for an open collective.
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None
