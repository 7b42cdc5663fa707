"""What cloudpickle gets wrong, put right in the same way for a call and for its value."""

from __future__ import annotations

import functools
import marshal
import pickle
import sys
from types import CodeType
from typing import Any

from ..protocol.parcel import LARGE_BYTES
from .packing import ask_for_huge_pages

_CACHED = type(functools.lru_cache(int))
# Each process has its own. After `from random import random`, a copy would make all ranks draw alike.
_OF_THE_PROCESS = {
    "_Environ": ("os", "environ"),
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
}


def reduce(value: Any) -> Any:
    """As ``Pickler.reducer_override``, but None for what is left to cloudpickle."""
    kind = type(value)
    if kind is CodeType:
        return marshal.loads, (marshal.dumps(value),)  # cloudpickle 3.1.3 would drop the file's name.
    if kind is functools.cached_property:  # It holds a lock before Python 3.12.
        return kind, (value.func,), {"attrname": value.attrname}
    if kind is _CACHED and (
        value.__module__ == "__main__" or "<locals>" in str(vars(value).get("__qualname__"))
    ):
        return _cached, (value.__wrapped__, value.cache_parameters())
    if kind.__name__ == "Signals" and kind.__module__ == "signal":  # A Mac numbers them otherwise.
        return getattr, (kind, value.name)
    if kind.__name__ in _OF_THE_PROCESS:
        module, name = _OF_THE_PROCESS[kind.__name__]
        if value is getattr(sys.modules.get(module), name, None):
            return getattr, (sys.modules[module], name)
    if kind.__module__ == "torch.storage" and kind.__name__ in ("TypedStorage", "UntypedStorage"):
        return _reduce_storage(value)
    return None


def _reduce_storage(storage: Any) -> Any:
    """torch would copy it into its pickle, several times over."""
    untyped = getattr(storage, "_untyped_storage", storage)
    if untyped.device.type != "cpu" or untyped.nbytes() < LARGE_BYTES:
        return None
    if untyped is not storage:
        return storage_as, (untyped, storage.dtype)
    return storage_from, (pickle.PickleBuffer(_memory_of(storage)),)


def _memory_of(storage: Any) -> memoryview:
    import ctypes

    memory: Any = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage
    return memoryview(memory).cast("B")


# Stored values name these two.
def storage_from(memory: memoryview) -> Any:
    """A copy, since torch resizes only memory of its own, and ``out=`` and sharded training do resize."""
    import torch

    storage = torch.empty(len(memory), dtype=torch.uint8, device="cpu").untyped_storage()
    ask_for_huge_pages(own := _memory_of(storage))
    own[:] = memory
    return storage_as(storage, torch.uint8)


def storage_as(storage: Any, dtype: Any) -> Any:
    """torch rebuilds a tensor from a typed storage, even if it was pickled with an untyped one."""
    untyped = getattr(storage, "_untyped_storage", storage)
    return sys.modules["torch"].storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def reduce_compiled(function: Any) -> Any:
    """What ``torch.compile`` returns holds the state of this process's compiler, so it is compiled anew."""
    plain = vars(function).get("_torchdynamo_orig_callable")
    if plain is None or not function.__code__.co_filename.endswith("_dynamo/eval_frame.py"):
        return None
    try:
        context = function.__closure__[function.__code__.co_freevars.index("self")].cell_contents
        if not callable(context.callback):
            return None  # torch.compiler.disable
        backend = sys.modules["torch._dynamo.eval_frame"].innermost_backend(context.callback)
        is_whole = bool(context.fullgraph or context.error_on_graph_break)
        return _compiled, (plain, backend, {"nopython": is_whole, "dynamic": context._dynamic})
    except (AttributeError, ValueError):  # None of this is public, and releases of torch differ.
        raise TypeError(
            f"{function.__name__} is under torch.compile, which cannot travel with this torch"
        ) from None


def _compiled(function: Any, backend: Any, options: dict[str, Any]) -> Any:
    import torch._dynamo

    optimize: Any = torch._dynamo.optimize
    return optimize(backend, **options)(function)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
