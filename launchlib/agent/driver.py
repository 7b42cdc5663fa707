"""Run by a job's interpreter, in the job's environment, to ask the GPU driver what torch will ask it.

Usage: python driver.py JSON. No call here makes a context, which would take memory from a card.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_STUB_LIBRARY, _NO_DEVICE = 34, 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class _Refused(Exception):
    def __init__(self, call: str, code: int, words: bytes | None) -> None:
        self.code = code
        super().__init__(f"{call} fails with error {code}" + (f": {words.decode()}" if words else ""))


def _cuda(with_memory: bool) -> dict[str, Any]:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        # The loader names the file that it missed, which may be one that the driver needs.
        return {} if str(error).startswith("libcuda.so.1: cannot open") else {"failure": str(error)}

    def call(name: str, *arguments: object) -> None:
        if code := getattr(cuda, name)(*arguments):
            words = ctypes.c_char_p()
            cuda.cuGetErrorString(code, ctypes.byref(words))
            raise _Refused(name, code, words.value)

    def number(name: str, *arguments: object) -> int:
        value = ctypes.c_int()
        call(name, ctypes.byref(value), *arguments)
        return value.value

    def card(device: int) -> dict[str, Any]:
        name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        call("cuDeviceGetName", name, len(name), device)
        parts = [number("cuDeviceGetAttribute", n, device) for n in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)]
        found: dict[str, Any] = {"name": name.value.decode(errors="replace"), "capability": parts}
        if with_memory and hasattr(cuda, "cuDeviceGetUuid_v2"):
            call("cuDeviceGetUuid_v2", uuid, device)
            found.update(_memory(uuid.raw.hex()))
        return found

    try:
        version = number("cuDriverGetVersion")
        call("cuInit", 0)
        cards = [card(number("cuDeviceGet", index)) for index in range(number("cuDeviceGetCount"))]
    except _Refused as error:
        if error.code in (_STUB_LIBRARY, _NO_DEVICE):
            return {"refusal": str(error), "is_stub": error.code == _STUB_LIBRARY}
        return {"failure": str(error)}
    return {"cards": cards, "cuda": [version // 1000, version % 1000 // 10]}


def _memory(digits: str) -> dict[str, int]:
    """From NVML, since CUDA tells only one who has a context. The two number the cards differently."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return {}
    uuid = "-".join(digits[start:end] for start, end in ((0, 8), (8, 12), (12, 16), (16, 20), (20, 32)))
    handle, sizes = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
    for kind in () if nvml.nvmlInit_v2() else ("GPU", "MIG"):
        is_known = not nvml.nvmlDeviceGetHandleByUUID(f"{kind}-{uuid}".encode(), ctypes.byref(handle))
        if is_known and not nvml.nvmlDeviceGetMemoryInfo(handle, sizes):
            return {"memory": sizes[0], "used": sizes[2]}
    return {}


def _hip(library: str) -> dict[str, Any]:
    hip, count = ctypes.CDLL(library), ctypes.c_int()
    hip.hipGetErrorString.restype = ctypes.c_char_p
    if code := hip.hipGetDeviceCount(ctypes.byref(count)):
        words = str(_Refused("hipGetDeviceCount", code, hip.hipGetErrorString(code)))
        return {"refusal" if code == _NO_DEVICE else "failure": words}
    return {"cards": [{"name": "AMD"}] * count.value}


def _in_child(ask: Callable[[], dict[str, Any]], seconds: float) -> dict[str, Any]:
    """A sick driver can crash its caller, or hold it where not even SIGKILL reaches. Nobody waits for it."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            answer = ask()
        except Exception as error:
            answer = {"failure": str(error)}
        os.write(writer, json.dumps(answer).encode() + b"\n")
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        if not select.select([pipe], [], [], seconds)[0]:
            os.kill(child, signal.SIGKILL)
            return {"failure": f"it gave no answer within {seconds:g} s"}
        line = pipe.readline()
    return json.loads(line) if line else {"failure": "it crashed the process that asked it"}


if __name__ == "__main__":
    wanted = json.loads(sys.argv[1])
    report = _in_child(
        lambda: _hip(wanted["hip"]) if wanted["hip"] else _cuda(wanted["memory"]), wanted["seconds"]
    )
    sys.stdout.write(f"\0launchlib\0{json.dumps(report)}\0launchlib\0")
