"""pdb in a rank, with the agent for a terminal. It is loaded when a rank first stops."""

from __future__ import annotations

import _socket
import contextlib
import io
import linecache
import marshal
import os
import pdb
import select
import sys
import threading
import traceback

from ..protocol.message import local_frame
from ..protocol.rank import Prompts, TypeLine
from ..protocol.wire import Decoder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any, Callable

    from ..protocol.rank import ToAgent

_MOST_CHARACTERS = 1 << 20
# These call the user's code, so they and all below them are left out of its stack.
_CALLERS = {os.path.join(os.path.dirname(__file__), f"{name}.py") for name in ("cells", "warm", "worker")}
_FROM_THE_SIDE = "The rank is inside a call to C. You can look at its variables, but not step or set them."


class Desk(io.TextIOBase):
    """pdb's stdin and stdout. Threads take turns at it. Once the agent hangs up, it reads as at its end."""

    def __init__(self, connect: Callable[[ToAgent], _socket.socket]) -> None:
        self.turn = threading.RLock()
        self.where: str | None = None
        self.interrupt: BaseException | None = None
        self._connect = connect
        self._agent: _socket.socket | None = None
        self._pdb: _RankPdb | None = None
        self._unsent = ""
        self._is_looked_at = False

    def set_trace(self, frame: FrameType | None, **options: Any) -> None:
        self.tidy()
        self._new_pdb(frame).set_trace(frame, **options)  # The last call, or pdb would stop in the next.

    def break_in(self, frame: FrameType | None, error: BaseException | None) -> None:
        """From a signal handler. A session's idle rank opens at its last ``error``, or among its globals."""
        if self.where:
            return
        frames = _user_frames(frame)
        debugger = self._new_pdb(frame)
        if frame and frames:
            debugger.stop_at(frame, frames)
            return
        if error:
            self.write("".join(traceback.format_exception_only(type(error), error)))
        else:
            idle = compile("__import__('sys')._getframe()", "<between calls>", "eval")
            frame = eval(idle, vars(sys.modules["__main__"]))
        debugger.look_at(None if error else frame, error.__traceback__ if error else None)

    def look_from_the_side(self, frame: FrameType) -> None:
        """In another thread than the frame's, which waits in ``tidy`` if it comes back meanwhile."""
        with self.turn:
            self._is_looked_at = True
            try:
                self.write(f"{_FROM_THE_SIDE}\n")
                self._new_pdb(frame).look_at(frame, None)
            finally:
                self._is_looked_at = False

    def tidy(self) -> None:
        """Stop tracing for a debugger that went away while the rank ran."""
        if self._is_looked_at:
            with self.turn:
                return
        if self._agent and self._pdb and not self.where and _is_readable(self._agent, 0):
            self._pdb.let_go()

    def write(self, text: str) -> int:
        self._unsent += text
        if len(self._unsent) > _MOST_CHARACTERS:
            half = _MOST_CHARACTERS // 4
            self._unsent = f"{self._unsent[:half]}\n[...]\n{self._unsent[-half:]}"
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            with contextlib.suppress(Exception):
                stream.flush()
        text, newline, prompt = self._unsent.rpartition("\n")
        self._unsent, decoder = text + newline, Decoder(marshal.loads)
        try:
            self.report(prompt)
            while self._agent and _is_readable(self._agent, None) and (data := self._agent.recv(1 << 16)):
                for fields, blob in decoder.feed(data):
                    return TypeLine.from_parts(fields, blob).line + "\n"
        except OSError:
            pass
        except BaseException as error:  # A signal handler's, which is meant for the program.
            self.interrupt = error
        return ""

    def report(self, prompt: str | None = None) -> None:
        message, self._unsent = Prompts(text=self._unsent, prompt=prompt, where=self.where), ""
        with contextlib.suppress(OSError):
            if self._agent:
                self._agent.sendall(local_frame(message), _socket.MSG_NOSIGNAL)
            elif prompt is not None:
                self._agent = self._connect(message)
                self._agent.settimeout(None)

    def hang_up(self) -> None:
        self.report()
        agent, self._agent, self._pdb = self._agent, None, None
        if agent:
            agent.close()

    def _new_pdb(self, frame: FrameType | None) -> _RankPdb:
        self._pdb = _RankPdb(self, next(iter(_user_frames(frame)[-1:]), None))
        return self._pdb


class _RankPdb(pdb.Pdb):
    def __init__(self, desk: Desk, outermost: FrameType | None) -> None:
        streams: Any = {"stdin": desk, "stdout": desk}
        super().__init__(skip=[f"{__name__.partition('.')[0]}.*"], nosigint=True, **streams)
        self._desk, self._outermost = desk, outermost
        self._is_tracing, self._is_idle = True, False
        self.reset()

    def stop_at(self, frame: FrameType, frames: list[FrameType]) -> None:
        """Here and now, where ``set_trace`` would wait for the next line: this one may sleep for hours."""
        for each in frames:
            each.f_trace = self.trace_dispatch
        self.botframe = frames[-1].f_back or frames[-1]
        self.set_step()
        sys.settrace(None)
        self.interaction(frame, None)
        if sys.version_info < (3, 13):  # Only the return from a trace function would store the variables.
            with contextlib.suppress(ImportError):
                import ctypes

                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        if self._is_tracing:
            sys.settrace(self.trace_dispatch)

    def look_at(self, frame: FrameType | None, frames: TracebackType | None) -> None:
        self._is_idle = frame is not None and self._outermost is None
        try:
            self.interaction(frame, frames)
        finally:
            self.let_go()

    def let_go(self) -> None:
        self.clear_all_breaks()
        self.set_continue()
        self._desk.hang_up()

    def set_continue(self) -> None:
        super().set_continue()
        self._is_tracing = bool(self.breaks)

    def interaction(self, frame: FrameType | None, frames: Any) -> None:
        desk, self._is_tracing = self._desk, True
        with desk.turn:
            try:
                super().interaction(frame, frames)
            finally:
                desk.where = None
                desk.report() if self._is_tracing else desk.hang_up()
            interrupt, desk.interrupt = desk.interrupt, None
        if interrupt:
            raise interrupt

    def preloop(self) -> None:
        super().preloop()
        # torch.distributed.breakpoint stops in itself.
        own = [entry for entry in self.stack if entry[0].f_globals.get("__name__") != "torch.distributed"]
        frame, line = (own or self.stack)[-1]
        self._desk.where = f"{frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}:{line})"

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[Any], int]:
        stack, index = super().get_stack(f, t)
        if t and stack[-1][0].f_code.co_name == "_interrupt" and not f:  # The worker's handler of SIGINT.
            stack, index = stack[:-1], index - 1
        callers = (n for n, (frame, _) in enumerate(stack[:index]) if frame.f_code.co_filename in _CALLERS)
        first = index if self._is_idle else max(callers, default=-1) + 1
        return stack[first:], index - first

    def canonic(self, filename: str) -> str:
        """A cell's name, such as ``In[3]``, is no path."""
        is_cell = filename.startswith("In[") and filename in linecache.cache
        return filename if is_cell else super().canonic(filename)

    def dispatch_return(self, frame: FrameType, arg: Any) -> Any:
        trace = super().dispatch_return(frame, arg)
        if frame is self._outermost:
            self.let_go()
        return trace

    def do_interact(self, arg: str) -> None:
        streams = sys.stdin, sys.stdout, sys.stderr
        sys.stdin = sys.stdout = sys.stderr = self._desk
        try:
            super().do_interact(arg)
        finally:
            sys.stdin, sys.stdout, sys.stderr = streams

    def do_quit(self, arg: str) -> bool:
        """q(uit)

        Leave the debugger, and let the rank go on.
        """
        self.clear_all_breaks()
        self.set_continue()
        return True

    do_q = do_exit = do_EOF = do_quit


def _user_frames(frame: FrameType | None) -> list[FrameType]:
    """The innermost first."""
    frames = []
    while frame and frame.f_code.co_filename not in _CALLERS:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _is_readable(agent: _socket.socket, milliseconds: float | None) -> bool:
    """Unlike ``recv``, this lets every signal's handler run."""
    poller = select.poll()
    poller.register(agent, select.POLLIN)
    return bool(poller.poll(milliseconds))
