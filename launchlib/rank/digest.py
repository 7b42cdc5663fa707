"""Tells whether the ranks' values are equal, since what they print leaves out digits and elements."""

from __future__ import annotations

import ctypes
import hashlib
import pickle
import sys
from typing import Any

_MOST_BYTES = 256 << 20


def digest(value: object) -> str:
    """Empty for a value that is too large, or that cannot be taken apart."""
    sink = _Sink()
    pickler = _Pickler(sink, 4)
    pickler.sink = sink
    pickler.fast = True  # Which of the equal parts are one object makes no difference.
    try:
        pickler.dump(value)
    except Exception:
        return ""
    return sink.hash.hexdigest()


class _Sink:
    def __init__(self) -> None:
        self.hash, self._size = hashlib.sha256(), 0

    def make_room(self, size: int) -> None:
        self._size += size
        if self._size > _MOST_BYTES:
            raise OverflowError

    def write(self, data: Any) -> None:
        self.make_room(len(data))
        self.hash.update(data)


class _Pickler(pickle.Pickler):
    sink: _Sink

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if not (torch and isinstance(value, torch.Tensor)):
            return NotImplemented
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        if not is_plain or value.is_meta or value.is_nested or value.is_quantized:
            raise TypeError  # To read a sharded tensor may even take a collective.
        size = value.numel() * value.element_size()
        self.sink.make_room(size)
        data = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        self.sink.hash.update(ctypes.string_at(data.data_ptr(), size))
        return str, (f"{value.dtype} {value.shape}",)
