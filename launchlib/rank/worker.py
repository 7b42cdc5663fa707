"""A rank that runs functions: one, or a session's many."""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
import sys
from typing import Any, Iterator

from ..agent.wire import Decoder, frame, to_marshal
from . import hook, shipment
from .store import hasten_rendezvous

_LINGER_SECONDS = 5.0


def main() -> None:
    assert hook.installed, "the interpreter ignored PYTHONPATH, so launchlib's hook is missing"
    hook.installed.pickle_exception = _pickle_exception
    is_session = sys.argv.pop() == "session"
    vars(sys.modules["__main__"]).pop("w", None)
    worker = _Worker(hook.installed.connect("worker"))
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
    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self._payloads = self._receive()
        self._is_interruptible = False

    def call_once(self) -> None:
        self._reply(_call(next(self._payloads)), None)
        # Leaving at once could break a peer's last collective; never leaving would hide a mismatched one.
        self._agent.settimeout(_LINGER_SECONDS)
        with contextlib.suppress(OSError):
            next(self._payloads, None)

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._interrupt)
        for payload in self._payloads:
            try:
                try:
                    self._is_interruptible = True
                    value = _call(payload)
                finally:
                    self._is_interruptible = False
            except BaseException as error:
                self._reply(_pickle_exception(error), error)
            else:
                self._reply(value, None)

    def _interrupt(self, *_: object) -> None:
        if self._is_interruptible:
            self._is_interruptible = False
            raise KeyboardInterrupt

    def _receive(self) -> Iterator[bytes]:
        """Until an empty one says that there are no more."""
        decoder = Decoder(marshal.loads)
        for data in iter(lambda: self._agent.recv(1 << 18), b""):
            for _, payload in decoder.feed(data):
                if not payload:
                    return
                yield payload

    def _reply(self, blob: bytes, error: BaseException | None) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        traceback = None if error is None else hook.describe(error)
        is_backend_error = error is not None and (
            "gloo/" in str(error) or type(error).__name__.startswith("Dist")
        )
        reply = {
            "traceback": traceback,
            "is_backend_error": is_backend_error,
            "collectives": _count_collectives(),
        }
        self._agent.sendall(frame(to_marshal({"reply": reply}), blob))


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
    import torch
    import torch.distributed as dist

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    hasten_rendezvous()
    dist.init_process_group(backend)


def _leave_process_group() -> None:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


def _count_collectives() -> dict[str, int | None]:
    """How many this rank has begun in each group; None where the backend does not count them.

    Making a group is a collective too, of all the ranks.
    """
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not c10d.is_initialized():
        return {}
    counts = {"groups": c10d._world.group_count}
    for group, name in list(c10d._world.pg_names.items()):
        key = f"{name} from {min(c10d._world.pg_group_ranks.get(group, ()), default=0)}"
        try:
            counts[key] = group._get_sequence_number_for_group()
        except (RuntimeError, AttributeError):
            counts[key] = None
    return counts
