"""A stream over a child process: the local agent, srun, ssh or the program of an Exec."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence

_ERROR_BYTES = 4096
_EXIT_SECONDS = 2.0


class ProcessStream:
    """``patience`` is how long the child may outlive its input before it is killed; None leaves it be."""

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str] | None = None, patience: float | None = 1.0
    ) -> None:
        self._patience = patience
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - a file never fills up as a pipe would
        self._last_errors = ""
        try:
            self._process = subprocess.Popen(
                argv,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                bufsize=0,
                start_new_session=True,
            )
        except OSError:
            self._errors.close()
            raise
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)
        self._closed = False
        self._wake, self._waker = os.pipe()
        # Held while a descriptor is in use, so that close() never frees one under a blocked thread.
        self._reading, self._writing, self._closing = threading.Lock(), threading.Lock(), threading.Lock()

    def read(self) -> bytes:
        with self._reading:
            if self._closed or not self._wait(self._output.fileno(), select.POLLIN):
                return b""
            return os.read(self._output.fileno(), 1 << 20)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._writing:
            while rest:
                if self._closed or not self._wait(self._input.fileno(), select.POLLOUT):
                    raise BrokenPipeError("the stream is closed")
                with contextlib.suppress(BlockingIOError):
                    rest = rest[os.write(self._input.fileno(), rest) :]

    def descriptors(self) -> tuple[int, int]:
        """Copies of its two ends, to read and to write without a thread. Close them before the stream."""
        return os.dup(self._output.fileno()), os.dup(self._input.fileno())

    def close(self) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
            os.close(self._waker)
            with self._reading, self._writing:
                self._input.close()
                self._output.close()
                os.close(self._wake)
            try:
                self._process.wait(self._patience or 0)
            except subprocess.TimeoutExpired:
                if self._patience is not None and self._kill():
                    self._process.wait()
                else:
                    threading.Thread(target=self._process.wait, name="launchlib-reap", daemon=True).start()
            self._last_errors = self._read_errors()
            self._errors.close()

    def errors(self) -> str:
        with self._closing:
            return self._last_errors if self._closed else self._read_errors()

    def exit_code(self) -> int | None:
        """For a child whose output has ended. None if it lives on nevertheless."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        return self._process.returncode

    def _kill(self) -> bool:
        try:
            os.killpg(self._process.pid, signal.SIGKILL)  # With ssh's ProxyCommand, if it has one.
        except OSError:  # It runs under sudo, or has just ended.
            return False
        return True

    def _read_errors(self) -> str:
        size = os.fstat(self._errors.fileno()).st_size
        tail = os.pread(self._errors.fileno(), _ERROR_BYTES, max(0, size - _ERROR_BYTES))
        return tail.decode(errors="replace")

    def _wait(self, descriptor: int, event: int) -> bool:
        poller = select.poll()
        poller.register(descriptor, event)
        poller.register(self._wake, select.POLLIN)
        poller.poll()
        return not self._closed
