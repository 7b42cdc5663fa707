import importlib
import sys
import textwrap

import pytest


class Project:
    """A folder of the caller's own modules."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return path

    def load(self, name, text):
        self.write(f"{name.replace('.', '/')}.py", text)
        return importlib.import_module(name)


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    before = set(sys.modules)
    yield Project(folder)
    for name in set(sys.modules) - before:
        spec = getattr(sys.modules[name], "__spec__", None)
        if spec and str(folder) in f"{spec.origin}{getattr(spec.submodule_search_locations, '_path', '')}":
            del sys.modules[name]
