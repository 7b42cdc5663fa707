"""A rank that runs functions: one, or a session's many."""

from __future__ import annotations

import contextlib
import functools
import marshal
import os
import signal
import sys
from typing import TYPE_CHECKING, Any

from ..protocol.message import local_frame
from ..protocol.rank import AwaitsCalls, MakeCall, Returns
from ..protocol.wire import Decoder
from . import hook, progress, shipment
from .safe_point import SafePoint
from .store import hasten_rendezvous, wait_for_all_to_join

if TYPE_CHECKING:
    from types import FrameType

    from ..protocol.shapes import CallEnd

_BOTH_DEVICES = "cpu:gloo,cuda:nccl"
_LINGER_SECONDS = 5.0
_PIECE_BYTES = 1 << 18


def main() -> None:
    assert hook.installed, "the interpreter ignored PYTHONPATH, so launchlib's hook is missing"
    hook.installed.pickle_exception = _pickle_exception
    hook.installed.takeover.is_on = False
    is_session = sys.argv.pop() == "session"
    vars(sys.modules["__main__"]).pop("w", None)
    worker = _Worker(
        hook.installed.connect(AwaitsCalls()), SafePoint(hook.installed.stop_path(of_steps=True))
    )
    try:
        _join_process_group()
        worker.serve() if is_session else worker.call_once()
    except Exception as error:
        # Python's own printer would look for the caller's source files on this host.
        sys.stderr.write(hook.describe(error))
        hook.installed.report(error)
        sys.exit(1)
    _leave_process_group()


class _Worker:
    def __init__(self, agent: Any, safe_point: SafePoint) -> None:
        self._agent, self._safe_point = agent, safe_point
        self._decoder = Decoder(marshal.loads)
        self._arrived: list[tuple[Any, bytes]] = []
        self._is_interruptible = False
        self._pid = os.getpid()

    def call_once(self) -> None:
        self._reply(_call(self._receive()), None)
        # Leaving at once could break a peer's last collective; never leaving would hide a mismatched one.
        self._agent.settimeout(_LINGER_SECONDS)
        with contextlib.suppress(OSError):
            self._receive()

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._interrupt)
        progress.watch_messages()
        while self._answer(self._receive()):
            pass

    def _answer(self, payload: bytes) -> bool:
        """A method of its own, so that nothing of the call stays in memory until the next."""
        if not payload:
            return False
        self._safe_point.begin_call()
        try:
            try:
                self._is_interruptible = True
                value = _call(payload)
            finally:
                self._is_interruptible = False
                self._safe_point.disarm()
        except BaseException as error:
            self._reply(_pickle_exception(error), error)
        else:
            self._reply(value, None)
        return True

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._is_interruptible:
            self._is_interruptible = False
            self._safe_point.note_interrupt(frame)
            raise KeyboardInterrupt

    def _receive(self) -> bytes:
        """The next call. An empty one says that there are no more."""
        while not self._arrived:
            data = self._agent.recv(1 << 18)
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
        if hook.installed:
            hook.installed.flush_metrics()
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


def _call(payload: bytes) -> bytes:
    function, args, kwargs = shipment.load_call(payload)
    value = function(*args, **kwargs)
    try:
        return shipment.dump(value)
    except Exception as error:
        raise TypeError(
            f"the returned {type(value).__name__} cannot be sent to the caller: {error}"
        ) from None


def _pickle_exception(error: BaseException) -> bytes:
    try:
        return shipment.dump(error)
    except Exception:
        return b""


def _join_process_group() -> None:
    backend = os.environ["LAUNCHLIB_BACKEND"]
    if not backend:
        return
    import inspect

    import torch
    import torch.distributed as dist

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    options: dict[str, Any] = {"timeout": hook.group_timeout()}
    if backend == "nccl":
        backend = _BOTH_DEVICES
        _keep_calling_it_nccl(dist)
        # torch would give a mixed group gloo's timeout, which is three times as long.
        options["timeout"] = options["timeout"] or getattr(dist.constants, "default_pg_nccl_timeout", None)
        if "device_id" in inspect.signature(dist.init_process_group).parameters:
            options["device_id"] = torch.device("cuda", torch.cuda.current_device())
    hasten_rendezvous()
    dist.init_process_group(backend, **{name: value for name, value in options.items() if value is not None})
    if "gloo" in backend:
        wait_for_all_to_join(dist)


def _keep_calling_it_nccl(dist: Any) -> None:
    """Much code takes the GPU if ``get_backend() == "nccl"``, and would else train on the CPU in silence."""
    get_backend = dist.get_backend

    @functools.wraps(get_backend)
    def plain_name(group: object = None) -> Any:
        name = get_backend(group)
        return "nccl" if name == _BOTH_DEVICES else name

    dist.get_backend = plain_name


def _device_error() -> str | None:
    """After a fault in a kernel every CUDA call fails, whether or not the user's code caught the first."""
    cuda = sys.modules.get("torch.cuda")
    try:
        if cuda and cuda.is_initialized():
            cuda.current_stream().query()  # Unlike synchronize(), it does not wait for an open collective.
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def _leave_process_group() -> None:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
