"""The caller's own modules, served to a rank from their text."""

from __future__ import annotations

import importlib
import importlib.machinery
import linecache
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import Any, Iterable, Sequence


def remember_lines(file: str, lines: list[str]) -> None:
    if lines:
        linecache.cache[file] = (0, None, lines, file)  # With no time, the host's disk is never consulted.


class ShippedModules:
    """Stands ahead of any older copy on this host."""

    def __init__(self) -> None:
        self._sources: dict[str, Any] = {}
        self._to_import_again: list[str] = []

    def update(self, sources: dict[str, Any]) -> None:
        if sources and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        loaded = [name for name in {**self._sources, **sources} if name in sys.modules]
        if any(self._sources.get(name) != sources.get(name) for name in loaded):
            for name in loaded:  # All of them: one that imported from the changed one holds old code.
                del sys.modules[name]
            self._to_import_again += loaded
        self._sources = sources

    def renew(self, namespaces: Iterable[dict[Any, Any]]) -> None:
        """Point the names that were imported from an edited module at its new code."""
        if not self._to_import_again:
            return
        names = [name for name in self._to_import_again if name in self._sources]
        fresh = {name: importlib.import_module(name) for name in names}
        for namespace in namespaces:
            for key, value in list(namespace.items()):
                if type(value) is ModuleType:
                    namespace[key] = fresh.get(value.__name__, value)
                elif issubclass(type(value), (type, FunctionType)) and value.__module__ in fresh:
                    namespace[key] = getattr(fresh[value.__module__], value.__qualname__, value)
        self._to_import_again = []

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        file, folders, text = self._sources[name]
        spec = ModuleSpec(name, None, origin=file)
        spec.submodule_search_locations = folders
        if file:
            loader = spec.loader = _ShippedLoader(name, file)
            loader.text, spec.has_location = text, True
            lines = text.splitlines(keepends=True)
            remember_lines(file, [line.decode("utf-8-sig", "replace") for line in lines])
        return spec


class _ShippedLoader(importlib.machinery.SourceFileLoader):
    text = b""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)
