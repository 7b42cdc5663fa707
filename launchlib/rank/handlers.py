"""Whether an exception that is being handled will end the program. Only the bytecode can tell."""

from __future__ import annotations

import dis

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


def reaches_the_top(handler: FrameType) -> bool:
    """Whether the frame is in a ``finally`` or an ``except: raise``, with no ``except`` around it."""
    if not _Code(handler).always_raises(handler.f_lasti):
        return False
    frame: FrameType | None = handler
    while frame and "/_launchlib/" not in frame.f_code.co_filename:
        if _Code(frame).may_catch(frame.f_lasti):
            return False
        frame = frame.f_back
    return True


class _Code:
    def __init__(self, frame: FrameType) -> None:
        bytecode = dis.Bytecode(frame.f_code)
        self._steps = list(bytecode)
        self._index_at = {step.offset: index for index, step in enumerate(self._steps)}
        self._guarded = getattr(bytecode, "exception_entries", ())  # From Python 3.11.

    def always_raises(self, offset: int) -> bool:
        """On each way from there to the end of the handling block."""
        start = self._index_at[max(at for at in self._index_at if at <= offset)]
        pending, seen, raises = [start], set(), False
        while pending:
            index = pending.pop()
            if index in seen:
                continue
            seen.add(index)
            step = self._steps[index]
            if step.opname.startswith(("POP_EXCEPT", "RETURN_")) or step.argval == "SystemExit":
                return False
            if step.opname in ("RERAISE", "RAISE_VARARGS"):
                raises = True
                continue
            if step.opcode in _JUMPS:
                pending.append(self._index_at[step.argval])
            if not step.opname.startswith(_ALWAYS_JUMPS):
                pending.append(index + 1)
        return raises

    def may_catch(self, offset: int) -> bool:
        """An exception raised there. A ``with`` block is taken to let it through, as nearly all do."""
        while entry := next((one for one in self._guarded if one.start <= offset < one.end), None):
            offset = entry.target
            first, second = (step.opname for step in self._steps[self._index_at[offset] :][:2])
            if first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START" and not self.always_raises(offset):
                return True
        return False
