"""Keeps pickles loading after their classes have moved.

Unpickling imports ``launchlib`` before any module in it, so this file has always run by then.
"""

import importlib
import sys
from types import ModuleType

# Modules of version 0.1.0 that are gone, and where their classes are now.
_MOVED = {
    "runtime.events": "jobstore.events",
    "runtime.history": "client.history",
    "runtime.records": "jobstore.records",
    "runtime.result": "client.result",
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> object:
        if not name[:1].isupper():  # Tools that go through sys.modules must not set an import off.
            raise AttributeError(name)
        home = _MOVED[self.__name__.removeprefix("launchlib.")]
        return getattr(importlib.import_module(f"launchlib.{home}"), name)


def keep_loading() -> None:
    sys.modules.setdefault("launchlib.runtime", ModuleType("launchlib.runtime"))
    for old in _MOVED:
        sys.modules.setdefault(f"launchlib.{old}", _Moved(f"launchlib.{old}"))
