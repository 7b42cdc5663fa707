"""What launchlib needs of IPython, which it never loads by itself."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

Bundle = dict[str, str]  # One content in several forms, by MIME type.

_REFRESH_SECONDS = 0.25
_CELL_FILE = re.compile(r"(?<![\w/.-])(?:/[\w/.-]*/ipykernel_\d+/)?(\d+\.py)\b")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def shell() -> Any:
    """The running IPython, or None."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()


def is_live() -> bool:
    """Whether output goes to a kernel's front end, rather than to a terminal or a capture."""
    is_kernel = hasattr(shell(), "kernel") and hasattr(sys.stdout, "set_parent")
    # Spyder's console is a kernel's front end too, but shows no updates.
    return (
        is_kernel and os.environ.get("LAUNCHLIB_LIVE", "0" if "spyder_kernels" in sys.modules else "1") != "0"
    )


def takes_input() -> bool:
    """Whether the running cell's front end answers ``input()``. A batch run does not."""
    return bool(getattr(getattr(shell(), "kernel", None), "_allow_stdin", False))


def environment() -> dict[str, str]:
    """This process's variables, as ranks on this machine inherit them."""
    variables = dict(os.environ)
    # A kernel's own backend draws nowhere in another process, and fails in a Python that lacks it.
    if "matplotlib_inline" in variables.get("MPLBACKEND", ""):
        variables["MPLBACKEND"] = "agg"
    return variables


def publish(bundle: Bundle, **options: Any) -> None:
    if ipython := shell():
        ipython.display_pub.publish(bundle, **options)
    else:
        print(bundle["text/plain"])


class Display:
    """One output of the running cell, redrawn in place a few times a second until it is closed.

    Hold ``lock`` to change what ``render`` reads. ``render`` is told whether this is the last time.
    """

    def __init__(self, render: Callable[[bool], Bundle]) -> None:
        self.lock = threading.Lock()
        self._render = render
        self._id = {"display_id": f"launchlib-{os.urandom(8).hex()}"}
        self._shown: Bundle | None = None
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        """Claim a place in the cell; so call it from the cell's own thread. Later calls do nothing."""
        if self._thread is None and is_live():
            self._draw(False)
            self._thread = threading.Thread(target=self._redraw, name="launchlib-display", daemon=True)
            self._thread.start()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            if self._thread:
                self._thread.join()
            self._draw(True)

    def _redraw(self) -> None:
        while not self._closed.wait(_REFRESH_SECONDS):
            self._draw(False)

    def _draw(self, is_last: bool) -> None:
        with self.lock:
            bundle = self._render(is_last)
        is_update = self._shown is not None
        if bundle != self._shown and (bundle or is_update or not is_last):
            self._shown = bundle
            # A kernel that is shutting down has closed its sockets, and that must not harm the job's handle.
            with contextlib.suppress(Exception):
                publish(bundle or {"text/plain": ""}, transient=self._id, update=is_update)


class CellRun(NamedTuple):
    """``cell`` is the front end's id of a cell, or else its text. ``run`` names one execution of it."""

    cell: str
    run: str

    def repeats(self, earlier: CellRun) -> bool:
        return bool(self.cell) and self.cell == earlier.cell and self.run != earlier.run


def this_cell() -> CellRun:
    request = getattr(shell(), "parent_header", None) or {}
    cell = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code", "")
    return CellRun(cell, request.get("msg_id", ""))


def running_cell() -> str | None:
    """Such as ``In[3]``."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if name := _cell_in(frame.f_code.co_filename):
            return name
        frame = frame.f_back
    return None


def name_cells(text: str) -> str:
    """Say ``In[3]`` in place of the temporary file that a kernel makes up for a cell."""
    compiler = sys.modules.get("ipykernel.compiler")
    if compiler is None or ".py" not in text:
        return text
    folder = compiler.get_tmp_directory()
    return _CELL_FILE.sub(lambda found: _cell_in(os.path.join(folder, found[1])) or found[0], text)


def _cell_in(file: str) -> str | None:
    describe = getattr(getattr(shell(), "compile", None), "format_code_name", None)
    found = describe and describe(file)
    return str(found[1]) if found else None


@contextlib.contextmanager
def brief_interrupts() -> Iterator[None]:
    """Around a wait: IPython would show an interrupt with every frame of launchlib's and of threading's."""
    try:
        yield
    except KeyboardInterrupt as error:
        if shell():
            vars(error)["_render_traceback_"] = functools.partial(short_traceback, error)
        raise


def short_traceback(error: BaseException) -> list[str]:
    """For ``_render_traceback_``: the user's own lines and the message, without the frames between."""
    import traceback

    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_PACKAGE) and "/IPython/" not in frame.filename
        if os.path.dirname(frame.filename) != os.path.dirname(os.__file__)
    ]
    lines = [
        f"{frame.filename}, line {frame.lineno}: {frame.line}"
        for frame in frames
        if not (frame.line or "").startswith("get_ipython().run_cell_magic(")
    ]
    is_interrupt = isinstance(error, KeyboardInterrupt)
    if error.__context__ and not (error.__cause__ or error.__suppress_context__ or is_interrupt):
        lines.insert(0, f"While handling {error.__context__!r}:")
    lines += [
        f"\x1b[1m{type(error).__name__}\x1b[0m: {error}".removesuffix(": "),
        *getattr(error, "__notes__", ()),
    ]
    return [name_cells(line) for line in lines]
