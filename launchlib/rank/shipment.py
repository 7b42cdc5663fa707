"""Unpacks a call in a rank, and packs what it returns."""

from __future__ import annotations

import importlib
import importlib.machinery
import io
import linecache
import pickle
import sys
from importlib.machinery import ModuleSpec
from types import CodeType
from typing import Any, Sequence

# The caller's own copy, so the host needs none, and one that it has is left alone.
cloudpickle: Any = importlib.import_module(f"{__name__.partition('.')[0]}.cloudpickle")


class _ShippedLoader(importlib.machinery.SourceFileLoader):
    text = b""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)


class _ShippedModules:
    """Serves the caller's modules, ahead of any older copy on this host."""

    def __init__(self) -> None:
        self._sources: dict[str, Any] = {}

    def update(self, sources: dict[str, Any]) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        is_changed = any(
            name in sys.modules and self._sources.get(name) != new for name, new in sources.items()
        )
        self._sources.update(sources)
        for name in self._sources if is_changed else ():
            sys.modules.pop(name, None)  # All of them: one that imported from the changed one holds old code.

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        file, folders, text = self._sources[name]
        spec = ModuleSpec(name, None, origin=file)
        spec.submodule_search_locations = folders
        if file:
            loader = spec.loader = _ShippedLoader(name, file)
            loader.text, spec.has_location = text, True
            _remember_lines(file, text.decode("utf-8-sig", "replace").splitlines(keepends=True))
        return spec


_shipped = _ShippedModules()
_namespaces: dict[str, dict[str, Any]] = {}
_captured: dict[tuple[int, str], Any] = {}


def load_call(payload: bytes) -> Any:
    file = io.BytesIO(payload)
    sources, lines = pickle.load(file)
    _shipped.update(sources)
    for name, text in lines.items():
        _remember_lines(name, text)
    return _Unpickler(file).load()


def dump(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def _remember_lines(file: str, lines: list[str]) -> None:
    if lines:
        linecache.cache[file] = (0, None, lines, file)  # With no time, the host's disk is never consulted.


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("launchlib.rank."):
            return super().find_class(f"_{module}", name)
        if module.partition(".")[0] != "cloudpickle":
            return super().find_class(module, name)
        found = super().find_class(f"_launchlib.{module}", name)
        if name == "_make_function":
            return lambda code, namespace, *rest: found(code, _lasting(namespace), *rest)
        if name == "_function_setstate":
            return lambda function, state: found(function, _sparing_ranks_values(function.__globals__, state))
        if name == "subimport":
            return lambda wanted: found(f"_{wanted}" if wanted.startswith("launchlib.rank.") else wanted)
        return found


def _lasting(namespace: dict[str, Any]) -> dict[str, Any]:
    """Functions from one module of the caller share their globals from call to call, as they do there."""
    name = namespace.get("__name__")
    if name == "__main__":
        return vars(sys.modules["__main__"])
    return _namespaces.setdefault(name, namespace) if name else namespace


def _sparing_ranks_values(namespace: dict[str, Any], state: Any) -> Any:
    """A function brings the caller's globals along, but never replaces one that this rank assigned."""
    brought = state[1]["__globals__"]
    for name, value in list(brought.items()):
        key = (id(namespace), name)
        if name in namespace and namespace[name] is not _captured.get(key, _captured):
            del brought[name]
        else:
            _captured[key] = value
    return state


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        # The caller may have no GPU. A Parameter reduces to its data, which then comes through here.
        if (
            torch
            and type(value) is torch.Tensor
            and (value.grad_fn or value.device.type not in ("cpu", "meta"))
        ):
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)
