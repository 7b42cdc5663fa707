"""Unpacks a call in a rank, and packs what it returns."""

from __future__ import annotations

import copyreg
import importlib
import io
import pickle
import sys
from types import FunctionType
from typing import Any

from . import packing, reducers
from .modules import ShippedModules, remember_lines

# The caller's own copy, so the host needs none, and one that it has is left alone.
cloudpickle: Any = importlib.import_module(f"{__name__.partition('.')[0]}.cloudpickle")

_PLAIN = {type(None), bool, int, float}
_shipped = ShippedModules()
_namespaces: dict[str, dict[str, Any]] = {}
_captured: dict[tuple[int, str], Any] = {}


def load_call(payload: bytes | memoryview) -> Any:
    file, arrays = packing.unpack(payload)
    sources, lines = pickle.load(file)
    if sources is not None:
        _shipped.update(sources)
    _shipped.renew([vars(sys.modules["__main__"]), *_namespaces.values(), _captured])
    for name, text in lines.items():
        remember_lines(name, text)
    unpickler, main = _Unpickler(file, buffers=arrays), vars(sys.modules["__main__"])
    call = unpickler.load()
    main.update(_sparing_ranks_values(main, unpickler.load()))  # Where torch.save() looks for a class.
    return call


def dump(value: object) -> list[bytes | memoryview]:
    """The parts may be the value's own memory."""
    if type(value) in _PLAIN:
        return [pickle.dumps(value)]
    file = packing.Packing()
    _Pickler(file, buffer_callback=file.stays_inside).dump(value)
    return file.parts()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("launchlib.rank."):
            return super().find_class(f"_{module}", name)
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _load_storage
        if module.partition(".")[0] != "cloudpickle":
            return super().find_class(module, name)
        found = super().find_class(f"_launchlib.{module}", name)
        if name == "_make_function":
            return lambda code, namespace, *rest: found(code, _lasting(namespace), *rest)
        if name == "_function_setstate":

            def set_state(function: FunctionType, state: Any) -> None:
                _sparing_ranks_values(function.__globals__, state[1]["__globals__"])
                found(function, state)

            return set_state
        if name == "subimport":
            return lambda wanted: found(f"_{wanted}" if wanted.startswith("launchlib.rank.") else wanted)
        return found


def _load_storage(data: bytes) -> Any:
    """What lay on one of the caller's GPUs goes to this rank's own, or stays in memory if it has none."""
    import torch

    def place(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


def _lasting(namespace: dict[str, Any]) -> dict[str, Any]:
    """Functions from one module of the caller share their globals from call to call, as they do there."""
    name = namespace.get("__name__")
    if name == "__main__":
        return vars(sys.modules["__main__"])
    return _namespaces.setdefault(name, namespace) if name else namespace


def _sparing_ranks_values(namespace: dict[str, Any], brought: dict[str, Any]) -> dict[str, Any]:
    """Takes out of the caller's globals those that would replace one that this rank assigned."""
    for name, value in list(brought.items()):
        key = (id(namespace), name)
        if name in namespace and namespace[name] is not _captured.get(key, _captured):
            del brought[name]
        else:
            _captured[key] = value
    return brought


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind, torch = type(value), sys.modules.get("torch")
        # A Parameter reduces to its data, which then comes through here.
        if torch and kind is torch.Tensor:
            return _portable(value).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        is_error = issubclass(kind, BaseException) and kind.__reduce__ is BaseException.__reduce__
        if is_error and isinstance(kind.__init__, FunctionType):
            # Python would call __init__ with the message, which is seldom what it takes.
            return copyreg.__newobj__, (kind, *value.args), vars(value)  # type: ignore[attr-defined]
        return reducers.reduce(value) or super().reducer_override(value)


def _portable(tensor: Any) -> Any:
    """For a caller that may have no GPU. A slice leaves behind the rest of what it was cut from."""
    if tensor.grad_fn or tensor.device.type not in ("cpu", "meta"):
        tensor = tensor.detach().cpu()
    is_plain = str(tensor.layout) == "torch.strided" and not (tensor.is_meta or tensor.is_nested)
    if is_plain and tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size():
        return tensor.detach().clone()
    return tensor
