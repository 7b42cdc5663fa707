"""A real kernel of this Python, driven as a front end drives it."""

import contextlib
import sys
import time

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_core.utils import ensure_event_loop


class Cell:
    """``outputs`` is what a front end would show now. ``messages`` counts those that it took to get there."""

    def __init__(self):
        self.outputs, self.messages, self.error, self.is_done = [], 0, None, False

    def forms(self, kind):
        return [output[kind] for output in self.outputs if kind in output]

    @property
    def text(self):
        return "\n".join(self.forms("text/plain"))

    @property
    def html(self):
        return "\n".join(self.forms("text/html"))


class Kernel:
    def __init__(self, folder):
        # With no folders to search, the only kernel is this interpreter's own.
        self.manager = KernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            connection_file=str(folder / "kernel.json"),
        )
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(cwd=folder)
        self._cells, self._displays = {}, {}
        self._connect()

    def submit(self, source):
        cell = self._cells[self._client.execute(source, stop_on_error=False)] = Cell()
        return cell

    def run(self, source, check=True):
        cell = self.finish(self.submit(source))
        assert not (check and cell.error), cell.error
        return cell

    def type(self, line):
        """Answers the next ``input()``, and gives its prompt."""
        self.wait_until(lambda: self._client.stdin_channel.socket.poll(0))
        prompt = self._client.get_stdin_msg()["content"]["prompt"]
        self._client.input(line)
        return prompt

    def finish(self, cell):
        self.wait_until(lambda: cell.is_done)
        return cell

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, [cell.text for cell in self._cells.values()][-2:]
            if self._client.iopub_channel.socket.poll(50):
                self._take(self._client.get_iopub_msg())

    def restart(self, now):
        self._client.stop_channels()
        self.manager.restart_kernel(now=now)
        self._connect()

    def close(self):
        self._client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def _connect(self):
        self._client = self.manager.client()
        self._client.start_channels(hb=False)
        self._client.wait_for_ready()

    def _take(self, message):
        kind, content = message["msg_type"], message["content"]
        cell = self._cells.get(message["parent_header"].get("msg_id"), Cell())
        display_id = content.get("transient", {}).get("display_id")
        if kind == "update_display_data":
            cell, index = self._displays[display_id]
            cell.outputs[index] = content["data"]
        elif kind in ("display_data", "execute_result"):
            self._displays[display_id] = cell, len(cell.outputs)
            cell.outputs.append(content["data"])
        elif kind == "stream":
            cell.outputs.append({"text/plain": content["text"]})
        elif kind == "error":
            cell.error = "\n".join(content["traceback"])
        elif kind == "status":
            cell.is_done = content["execution_state"] == "idle"
        cell.messages += 1


@pytest.fixture(scope="module")
def start_kernel(tmp_path_factory):
    # jupyter_client keeps one loop. Left to make it inside a test, it would fail that test's leak check.
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(ensure_event_loop()):
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        patch.delenv("LAUNCHLIB_LIVE", raising=False)
        yield Kernel


@pytest.fixture(scope="module")
def kernel(start_kernel, tmp_path_factory):
    """One for the module. Its ``launcher`` has two local ranks and no torch."""
    kernel = start_kernel(tmp_path_factory.mktemp("kernel"))
    try:
        kernel.run(
            "%load_ext launchlib\n"
            "from launchlib import *\n"
            "launcher = Launcher('localhost:2', via='direct', backend=None)"
        )
        yield kernel
    finally:
        kernel.close()
