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
from ..protocol.rank import AwaitsCalls, MakeCall, Returns
from ..protocol.wire import Decoder
from . import cells, hook, progress, shipment
from .joining import join_process_group, leave_process_group
from .safe_point import SafePoint

if TYPE_CHECKING:
    from types import FrameType

    from ..protocol.shapes import CallEnd

_LINGER_SECONDS = 5.0
_PIECE_BYTES = 1 << 18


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
        self._is_interruptible = False
        self._pid = os.getpid()

    def call_once(self) -> None:
        self._reply(self._call(self._receive()), None)
        # Leaving at once could break a peer's last collective; never leaving would hide a mismatched one.
        with contextlib.suppress(OSError):
            self._receive(_LINGER_SECONDS)

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._interrupt)
        progress.watch_messages()
        while self._answer(self._receive()):
            pass

    def _answer(self, payload: bytes) -> bool:
        """A method of its own, so that nothing of a call that went well stays in memory until the next."""
        if not payload:
            return False
        self._safe_point.begin_call()
        try:
            try:
                self._is_interruptible = True
                value = self._call(payload)
            finally:
                self._is_interruptible = False
                self._safe_point.disarm()
        except BaseException as error:
            if self._runs_user_code:
                self._hook.last_error = error
            self._reply(_pickle_exception(error), error)
        else:
            self._reply(value, None)
        return True

    def _call(self, payload: bytes) -> bytes:
        self._runs_user_code = False
        function, args, kwargs = shipment.load_call(payload)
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
        if self._is_interruptible:
            self._is_interruptible = False
            self._safe_point.note_interrupt(frame)
            raise KeyboardInterrupt

    def _receive(self, seconds: float | None = None) -> bytes:
        """The next call. An empty one says that there are no more."""
        poller = select.poll()  # Unlike recv(), it lets a debugger's signal in.
        poller.register(self._agent, select.POLLIN)
        while not self._arrived:
            data = self._agent.recv(1 << 18) if poller.poll(seconds and seconds * 1000) else b""
            if not data:
                return b""
            self._arrived += self._decoder.feed(data)
        return MakeCall.from_parts(*self._arrived.pop(0)).blob

    def _reply(self, blob: bytes, error: BaseException | None) -> None:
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
        for end in range(_PIECE_BYTES, max(len(blob), 1) + _PIECE_BYTES, _PIECE_BYTES):
            piece = Returns(reply=reply if end >= len(blob) else None, blob=blob[end - _PIECE_BYTES : end])
            self._agent.sendall(local_frame(piece))


def _pickle_exception(error: BaseException) -> bytes:
    try:
        return shipment.dump(error)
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
