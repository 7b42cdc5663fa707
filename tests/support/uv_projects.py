"""Projects for the real uv, and an index that has all they need: wheels, uv itself and a Python."""

import contextlib
import functools
import hashlib
import http.server
import json
import os
import platform
import subprocess
import sys
import sysconfig
import tarfile
import threading
import zipfile
from pathlib import Path

from . import require
from .file_hosts import write
from .software import PACKAGES, PACKAGES_ON_HOSTS

UV = Path(sysconfig.get_path("scripts"), "uv")
MINOR = "{}.{}".format(*sys.version_info)
_PYPROJECT = """\
[project]
name = "study"
version = "1.0"
requires-python = ">=3.8"
dependencies = {dependencies}
optional-dependencies = {{ more = ["slow"] }}
scripts = {{ tell = "study:tell" }}

[build-system]
requires = ["{requirement}"]
build-backend = "{backend}"

[tool.uv]
python-downloads = "never"

[[tool.uv.index]]
url = "{index}/simple"
default = true
"""
_BACKENDS = {"uv_build": "uv_build", "setuptools": "setuptools.build_meta"}


class Index:
    """Serves at ``address`` as a context manager. The wheel ``slow`` arrives only while ``flows`` is set.

    ``installed-torch`` is a wheel that points to the torch which the test hosts have mounted.
    """

    def __init__(self, folder, address):
        require(UV.exists(), "needs uv, from the dev extra")
        self.folder, self.asked, self.flows = Path(folder), [], threading.Event()
        self.flows.set()
        index = self

        class Handler(http.server.SimpleHTTPRequestHandler):
            def do_GET(self):
                index.asked.append(self.path)
                if "/slow-" in self.path:
                    index.flows.wait()
                with contextlib.suppress(ConnectionError):
                    super().do_GET()

            def log_message(self, *_):
                pass

        handler = functools.partial(Handler, directory=folder)
        self._server = http.server.ThreadingHTTPServer((address, 0), handler)
        self.url = f"http://{address}:{self._server.server_port}"
        for version in ("1.0", "2.0"):
            self.add("tool", version, {"tool.py": f"VERSION = {version!r}"})
        self.add("slow", "1.0", {"slow.py": ""})
        self.add("installed-torch", "1.0", {"torch.pth": str(PACKAGES_ON_HOSTS)})
        parts = [path for top in ("setuptools", "_distutils_hack") for path in (PACKAGES / top).rglob("*")]
        files = {str(p.relative_to(PACKAGES)): p for p in parts if p.is_file() and p.suffix != ".pyc"}
        points = next(PACKAGES.glob("setuptools-*.dist-info/entry_points.txt"))
        self.add("setuptools", "80.0", {**files, "setuptools-80.0.dist-info/entry_points.txt": points})

    def __enter__(self):
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.05])
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.flows.set()
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def add(self, name, version, files, tag="py3-none-any"):
        stem, folder = f"{name.replace('-', '_')}-{version}", self.folder / "simple" / name
        files = {
            **files,
            f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        }
        files[f"{stem}.dist-info/RECORD"] = "".join(f"{n},,\n" for n in [*files, f"{stem}.dist-info/RECORD"])
        folder.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(wheel := folder / f"{stem}-{tag}.whl", "w") as archive:
            for path, content in files.items():
                archive.writestr(path, content.read_bytes() if isinstance(content, Path) else content)
        with open(folder / "index.html", "a") as page:
            print(f'<a href="{wheel.name}#sha256={_digest(wheel)}">{wheel.name}</a>', file=page)

    def add_uv(self):
        self.add(
            "uv", "1.0.0", {"uv-1.0.0.data/scripts/uv": UV}, f"py3-none-manylinux_2_17_{platform.machine()}"
        )

    def add_python(self):
        """This Python, as one of uv's downloads. Gives the variables with which uv knows of no other."""
        left_out = {"site-packages", "test", "idlelib", "tkinter", "ensurepip", "__pycache__"}

        def needed(entry):
            return None if Path(entry.name).name in left_out or entry.name.endswith(".a") else entry

        with tarfile.open(path := self.folder / "python.tar.gz", "w:gz", compresslevel=0) as archive:
            archive.add(os.path.realpath(sys.executable), f"python/bin/python{MINOR}")
            archive.add(sysconfig.get_path("stdlib"), f"python/lib/python{MINOR}", filter=needed)
        download = {
            **dict(zip(("major", "minor", "patch"), sys.version_info[:3], strict=True)),
            **{"name": "cpython", "os": "linux", "libc": "gnu", "prerelease": "", "variant": None},
            **{"url": f"{self.url}/{path.name}", "sha256": _digest(path)},
            "arch": {"family": platform.machine(), "variant": None},
        }
        (self.folder / "pythons.json").write_text(json.dumps({"ours": download}))
        return {
            "UV_PYTHON_DOWNLOADS": "automatic",
            "UV_PYTHON_DOWNLOADS_JSON_URL": f"{self.url}/pythons.json",
            "UV_MANAGED_PYTHON": "1",
        }

    def project(self, folder, dependencies=("tool==1.0",), backend="uv_build", files=None):
        """A locked project with the package ``study``, whose ``tell`` prints its ``WORD``."""
        text = _PYPROJECT.format(
            dependencies=list(dependencies), requirement=backend, backend=_BACKENDS[backend], index=self.url
        )
        package = "src/study" if backend == "uv_build" else "study"
        write(folder, {"pyproject.toml": text, f"{package}/__init__.py": source("first"), **(files or {})})
        options = ["--no-cache", "--python", sys.executable]
        subprocess.run([UV, "lock", "--quiet", *options], cwd=folder, env={}, check=True)
        return folder


def source(word):
    return f"WORD = {word!r}\ndef tell():\n    print(WORD)\n"


def install_uv(host):
    """Where uv's installer puts it, which is not on the PATH of a login without a terminal."""
    host.mount(UV.parent, "/srv/tools")
    host.run("mkdir -p .local/bin && ln -s /srv/tools/uv .local/bin/uv")


def _digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()
