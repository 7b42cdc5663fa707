"""Finds the user's own modules that a function needs, as they are on disk right now."""

from __future__ import annotations

import ast
import dis
import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import CodeType

from launchlib.errors import SpecError

Source = tuple[str | None, list[str] | None, bytes]  # Its file, its folders if it is a package, its text.

_MOST_BYTES = 50 << 20
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_NEVER_SHIPPED = ("", "__main__", "launchlib", "_launchlib", "cloudpickle")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """A function's, and those of the functions within it."""
    yield from (found for found in dis.get_instructions(code) if found.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


def imported_by(code: CodeType, package: str | None) -> Iterator[str]:
    """The modules that a function of this package imports when it runs."""
    if not _has_import(code):  # Taking code apart is slow.
        return
    module, steps = "", list(instructions(code))
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            yield (module := _absolute(step.argval, steps[index - 2].argval, package))
        elif step.opname == "IMPORT_FROM" and module:
            yield f"{module}.{step.argval}"


def imported_in(source: str) -> list[str]:
    """The modules that a cell's text imports."""
    return _imports(source.encode(errors="replace"), "") if "import" in source else []


def collect(names: Iterable[str]) -> dict[str, Source]:
    """These modules and all that they import, leaving out what is installed."""
    found: dict[str, Source] = {}
    seen = set(_NEVER_SHIPPED)
    pending = list(names)

    def visit(name: str) -> None:
        parent = name.rpartition(".")[0]
        if name in seen:
            return
        seen.add(name)
        if parent:
            visit(parent)
        spec = _find(name) if parent in found or not parent else None
        if spec is None or not _is_own(spec):
            return
        folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
        text = _read(spec.origin) if spec.origin else b""
        found[name] = (spec.origin, folders, text)
        pending.extend(_imports(text, parent if folders is None else name))
        if folders is not None and not parent:  # What is loaded may have been imported by a computed name.
            pending.extend(loaded for loaded in list(sys.modules) if loaded.startswith(f"{name}."))

    while pending:
        visit(pending.pop())
    if sum(len(source[2]) for source in found.values()) > _MOST_BYTES:
        raise SpecError(
            f"the function needs over {_MOST_BYTES >> 20} MB of local modules; install them on the hosts"
        )
    # Any folder imports as a package. One without code, such as wandb/, must not hide the host's real one.
    with_code = {name.partition(".")[0] for name, source in found.items() if source[0]}
    return {name: source for name, source in found.items() if name.partition(".")[0] in with_code}


def _has_import(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return _IMPORT_NAME in code.co_code[::2] or any(map(_has_import, inner))


def _absolute(module: str | None, level: int, package: str | None) -> str:
    """Empty for a relative import outside any package."""
    if not level:
        return module or ""
    return ".".join(filter(None, [package.rsplit(".", level - 1)[0], module])) if package else ""


def _find(name: str) -> ModuleSpec | None:
    """Without importing anything."""
    if name in sys.modules:
        spec: ModuleSpec | None = getattr(sys.modules[name], "__spec__", None)
        return spec
    parent, _, last = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name)
    above = _find(parent)
    for folder in (above.submodule_search_locations or ()) if above else ():
        path = os.path.join(folder, last)
        for file in (os.path.join(path, "__init__.py"), f"{path}.py"):
            if os.path.isfile(file):
                return importlib.util.spec_from_file_location(name, file)
        if os.path.isdir(path):
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [path]
            return spec
    return None


def _is_own(spec: ModuleSpec) -> bool:
    if spec.name.partition(".")[0] == "torch":  # Wherever it lies, and even if the caller never imported it.
        return False
    places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    if any(
        p.startswith(_STANDARD_LIBRARY) or "/site-packages/" in p or "/dist-packages/" in p for p in places
    ):
        return False
    if spec.origin and not (spec.origin.endswith(".py") and os.path.isfile(spec.origin)):
        return False
    return "." in spec.name or spec.submodule_search_locations is None or not _has_compiled_parts(spec.name)


def _has_compiled_parts(top: str) -> bool:
    """As a torch built in place has. Its Python half must match the host's own binaries."""
    parts = (module for name, module in list(sys.modules.items()) if name.startswith(f"{top}."))
    return any(
        isinstance(vars(part).get("__loader__"), importlib.machinery.ExtensionFileLoader)
        for part in parts
        if part
    )


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


@functools.lru_cache(1024)
def _imports(text: bytes, package: str) -> list[str]:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return []  # The rank that imports it will say so.
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (module := _absolute(node.module, node.level, package)):
            names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return names
