"""Lays a pickle out so that its large arrays are copied neither into it nor out of it.

Without such arrays, the pickle is all there is. Else come ``_MAGIC``, the number of sections, their sizes,
and the sections: the pickle, and then each array's memory. Stored values have this form too.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
import struct
import sys
import weakref
from typing import Any, Iterator

from ..protocol.parcel import LARGE_BYTES, PIECE_BYTES, Parcel

_MAGIC = b"\0arrays1"  # No pickle begins so. The digit is the version.
_ALIGNMENT = 64
_MADV_HUGEPAGE = 14  # Not every build of Python names it.


class Packing:
    """A pickler's file, with its ``buffer_callback``. It refers to what it is given, and copies nothing."""

    def __init__(self) -> None:
        self._pickle: list[bytes | memoryview] = []
        self._arrays: list[memoryview] = []

    def write(self, data: Any) -> None:
        self._pickle.append(data if type(data) is bytes else pickle.PickleBuffer(data).raw())

    def stays_inside(self, buffer: pickle.PickleBuffer) -> bool:
        if len(memory := buffer.raw()) >= LARGE_BYTES:
            self._arrays.append(memory)
        return len(memory) < LARGE_BYTES

    def parts(self, *before: bytes) -> list[bytes | memoryview]:
        """``before`` are pickles to be read first."""
        parts = [*before, *self._pickle]
        if not self._arrays:
            return parts
        sizes = [sum(map(len, parts)), *map(len, self._arrays)]
        parts.insert(0, _MAGIC + struct.pack(f"!{len(sizes) + 1}Q", len(sizes), *sizes))
        end = len(parts[0]) + sizes[0]
        for array in self._arrays:
            parts += [bytes(-end % _ALIGNMENT), array]
            end += -end % _ALIGNMENT + len(array)
        return parts


def in_pieces(parts: list[bytes | memoryview]) -> Iterator[bytes]:
    """Each but the last is of ``PIECE_BYTES``. The last may be empty."""
    held: list[memoryview] = []
    room = PIECE_BYTES
    for part in parts:
        rest = memoryview(part)
        while len(rest) >= room:
            yield b"".join([*held, rest[:room]])
            held, rest, room = [], rest[room:], PIECE_BYTES
        held.append(rest)
        room -= len(rest)
    yield b"".join(held)


def unpack(data: bytes | memoryview) -> tuple[Any, list[memoryview]]:
    """An unpickler's file and its ``buffers``. Arrays go on using ``data``, if that can be written to."""
    if data[: len(_MAGIC)] != _MAGIC:
        return io.BytesIO(data) if type(data) is bytes else _Reader(memoryview(data)), []
    if (memory := memoryview(data)).readonly:
        memory = new_memory(len(data))
        memory[:] = data
    [count] = struct.unpack_from("!Q", memory, len(_MAGIC))
    first, *sizes = struct.unpack_from(f"!{count}Q", memory, len(_MAGIC) + 8)
    start = len(_MAGIC) + 8 * (count + 1)
    file, end, arrays = _Reader(memory[start : start + first]), start + first, []
    for size in sizes:
        end += -end % _ALIGNMENT + size
        arrays.append(memory[end - size : end])
    if end != len(memory):
        raise pickle.UnpicklingError(f"it has {len(memory)} bytes, and should have {end}")
    return file, arrays


def new_memory(size: int) -> memoryview:
    """Unlike a bytearray, it is aligned and is not filled with zeros first."""
    ask_for_huge_pages(memory := memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)))
    return memory


def ask_for_huge_pages(memory: memoryview) -> None:
    """Filling new memory then takes far fewer page faults. The kernel is free to refuse."""
    if sys.platform == "linux" and len(memory) >= LARGE_BYTES:
        import ctypes

        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        skipped = -address % mmap.PAGESIZE
        start, size = ctypes.c_void_p(address + skipped), ctypes.c_size_t(len(memory) - skipped)
        ctypes.CDLL(None).madvise(start, size, _MADV_HUGEPAGE)


def mapped(parcel: Parcel) -> memoryview:
    """Closes the parcel. Its pages are shared with whoever else has mapped it, until they are written to.

    Python's own ``mmap`` would keep a descriptor open for as long as any array lives.
    """
    import ctypes

    libc, size = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(parcel.size)
    libc.mmap.restype = ctypes.c_ssize_t
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.mmap(None, size, protection, mmap.MAP_PRIVATE, parcel.descriptor, ctypes.c_long(0))
    parcel.close()
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * parcel.size).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), size).atexit = False
    return memoryview(memory).cast("B")


class _Reader:
    """As ``BytesIO``, which would begin with a copy."""

    def __init__(self, memory: memoryview) -> None:
        self._rest = memory

    def read(self, size: int) -> bytes:
        data, self._rest = self._rest[:size], self._rest[size:]
        return bytes(data)

    def readinto(self, target: memoryview) -> int:
        data, self._rest = self._rest[: len(target)], self._rest[len(target) :]
        target[: len(data)] = data
        return len(data)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("only a pickle of protocol 4 or later is expected")
