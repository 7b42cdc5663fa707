"""Stands in for launchlib where the host has none.

What training code calls works. A module often holds the code that launches it too, so importing any other
name succeeds, and only using it fails.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, NoReturn, Sequence

_AGENT_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def offer() -> None:
    """Behind all other finders, so a launchlib that is installed comes first."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.append(_Finder())


def fill(module: ModuleType) -> None:
    from .experiment import log_metrics, should_stop

    def absent(name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(name, (Exception,), {})  # An Exception, so that it may stand in an `except`.

    offer()
    vars(module).update(__getattr__=absent, __path__=[], log_metrics=log_metrics, should_stop=should_stop)
    if _AGENT_FOLDER not in sys.path:
        # A spawned child, such as a DataLoader's, gets this path and imports the script again.
        sys.path.append(_AGENT_FOLDER)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != "launchlib" and not (name.startswith("launchlib.") and path == []):
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        fill(module)


class _Absent(type):
    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise ImportError(
            f"launchlib is not installed on this host, so {cls.__name__} cannot be used in a rank. "
            "Move that use into a function that only the caller runs, or install launchlib"
        )

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Absent(f"{cls.__name__}.{name}", (Exception,), {})
