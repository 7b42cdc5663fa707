"""Builds a shipped project's environment with uv.

The work is done by a process of its own: it can be stopped, it has the job's variables, such as a proxy, and
no keeper that the agent forks meanwhile inherits its lock.
"""

from __future__ import annotations

import fcntl
import hashlib
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from . import uv_store
from .environment import HostProblem, compose, in_words, quote_all, which
from .files_in import REQUEST_SECONDS, make_cache, remove
from .folders import cache_folder
from .processes import read_text

if TYPE_CHECKING:
    from ..protocol.orders import BuildWithUv
    from ..protocol.shapes import UvProgress

_ENTRY = f"import sys; sys.path.insert(0, sys.argv[1]); import {__name__} as m; m.main(*sys.argv[2:])"
_CHOOSES_PACKAGES = ("UV_NO_DEV", "UV_DEV", "UV_NO_GROUP", "UV_NO_DEFAULT_GROUPS", "UV_NO_INSTALL")
_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
_FETCH_SECONDS = 30
# What the job's own lines find under the name uv. Other jobs run in this environment too.
_UV_FOR_JOBS = """\
#!/bin/sh
if [ "$1" = sync ]; then echo "launchlib: skipping uv sync, since EnvSpec(uv=...) has done it" >&2; exit; fi
export UV_PROJECT_ENVIRONMENT={environment} UV_PYTHON={environment}/bin/python UV_NO_SYNC=1
exec {uv} "$@"
"""


class UvBuild:
    """The agent's side of one job's wish for its environment."""

    def __init__(self, order: BuildWithUv) -> None:
        self._order, self._copy = order, Path(order.copy)
        self._process: subprocess.Popen[bytes] | None = None
        self._output: IO[bytes]
        self._key, self._taken = "", 0
        self._is_closed, self._lock = False, threading.Lock()

    def follow(self) -> UvProgress:
        """Blocks, but for the build itself only briefly."""
        if self._process is None:
            self._begin()
        lines, code = [], None
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                code = self._process.wait(REQUEST_SECONDS)
            said = os.pread(self._output.fileno(), 1 << 20, self._taken)
            said = said[: said.rfind(b"\n") + 1] if code is None else said
            self._taken += len(said)
            lines = said.decode(errors="replace").splitlines()
            if code != 0:
                return {"lines": lines, "code": code, "built": None}
        environment = uv_store.find(self._key)
        if environment is None:
            raise HostProblem(f"the environment that was built in {uv_store.shelf()} is gone")
        hooks = uv_store.lend(environment, self._copy)
        return {"lines": lines, "code": 0, "built": (str(environment), str(hooks))}

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._process and self._process.returncode is None:
                with suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGTERM)
                threading.Thread(target=self._process.wait, daemon=True).start()

    def _begin(self) -> None:
        order, env = self._order, compose(self._order.environment, self._order.copy)
        pins, lock = (read_text(f"{self._copy}/{name}") for name in (".python-version", "uv.lock"))
        env["UV_PYTHON"] = os.path.expanduser(
            order.python or python_for(pins, lock, order.caller, order.is_function)
        )
        chosen = sorted(item for item in env.items() if item[0].startswith(_CHOOSES_PACKAGES))
        choices = [env["UV_PYTHON"], order.options, chosen, order.environment["activate"], order.container]
        self._key = uv_store.key_of(self._copy, choices)
        if uv_store.find(self._key):
            return
        make_cache("envs")
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        folder = str(Path(__file__).parents[2])
        if "TMPDIR" not in order.environment["vars"]:
            env["TMPDIR"] = folder  # What uv or a killed compiler leaves there then goes with the agent.
        arguments = [folder, str(cache_folder().parent), self._key, *order.options]
        with self._lock:
            if not self._is_closed:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-u", "-X", "utf8", "-c", _ENTRY, *arguments],
                    env=env,
                    cwd=self._copy,
                    stdout=self._output,
                    stderr=self._output,
                    start_new_session=True,
                )


def python_for(pins: str, lock: str, caller: str, is_function: bool) -> str:
    """What to ask uv for, given the texts of ``.python-version`` and ``uv.lock``, and the caller's minor."""
    pin: str = next(iter(re.findall(r"^\s*([^#\s]\S*)", pins.lstrip("\ufeff"), re.M)), "")
    if pin and (not is_function or re.search(rf"(?<![\d.]){re.escape(caller)}(?!\d)", pin)):
        return pin
    allowed = "".join(re.findall(r'^requires-python = "(.*)"', lock, re.M)[:1])
    nearest = _nearest_minor(caller, allowed)
    if is_function and nearest != caller:
        return caller  # For uv to refuse.
    # Asked for 3.11, uv takes a host's 3.11.2 and then finds that the project needs 3.11.5.
    return f"=={nearest}.*, {allowed}" if re.search(rf"{re.escape(nearest)}\.\d", allowed) else nearest


def _nearest_minor(version: str, allowed: str) -> str:
    minor = int(version.partition(".")[2])
    for relation, bound, patch in re.findall(r"(>=?|==|<=?)3\.(\d+)(\.[1-9])?", allowed):
        if relation[0] != "<":
            minor = max(minor, int(bound))
        if relation[0] != ">":
            minor = min(minor, int(bound) - (relation == "<" and not patch))
    return f"3.{minor}"


def main(cache: str, key: str, *options: str) -> None:
    variables = dict(os.environ)
    os.environ["XDG_CACHE_HOME"] = cache  # The agent's. If the job has moved its own, that is for uv.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("the build was stopped"))
    try:
        with open(uv_store.shelf() / f"{key}-lock", "w") as lock:
            _take(lock)
            if not uv_store.find(key):
                _build(key, options, variables)
    except (HostProblem, OSError) as error:
        sys.exit(in_words(error))


def _take(lock: IO[str]) -> None:
    """It only saves work, so a file system without locks does no harm."""
    with suppress(OSError):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another build of the same environment")
            fcntl.flock(lock, fcntl.LOCK_EX)


def _build(key: str, options: tuple[str, ...], variables: dict[str, str]) -> None:
    copy, uv = Path.cwd(), _uv()
    environment = uv_store.shelf() / f"{key}.{uuid.uuid4().hex[:8]}"
    env = {name: value for name, value in variables.items() if name not in ("VIRTUAL_ENV", "UV_NO_EDITABLE")}
    env["UV_PROJECT_ENVIRONMENT"] = str(environment)
    # uv looks past a virtual environment, which may be all the Python that an image shows.
    env["PATH"] += ":" + os.path.dirname(os.path.realpath(sys.executable))
    locked = [] if "--frozen" in options or "UV_FROZEN" in env else ["--locked"]
    before = uv_store.stamps(copy)
    try:
        if subprocess.run([uv, "sync", "--color=never", *locked, *options], env=env).returncode:
            sys.exit(1)
        uv_store.set_project_aside(environment, copy, before)
        script = environment / "bin/uv"
        if script.exists():  # The project depends on it.
            uv = str(script.rename(environment / "project/uv"))
        script.write_text(_UV_FOR_JOBS.format(environment=quote_all([str(environment)]), uv=quote_all([uv])))
        script.chmod(0o755)
    except BaseException:
        remove(environment, math.inf)
        raise
    uv_store.publish(key, environment)


def _uv() -> str:
    ours = cache_folder() / f"uv-{os.uname().machine}" / "uv"
    path = f"{os.environ['PATH']}:{Path.home()}/.local/bin:{Path.home()}/.cargo/bin"
    # A job that launches another has the script above on its PATH.
    theirs = ":".join(folder for folder in path.split(":") if not folder.startswith(str(uv_store.shelf())))
    if found := which("uv", {"PATH": f"{theirs}:{ours.parent}"}):
        return found
    index = next(filter(None, map(os.environ.get, _INDEX_VARIABLES)), "https://pypi.org/simple")
    shown = re.sub(r"//[^/]*@", "//", index)
    print(f"Downloading uv from {shown}")
    try:
        program = _download_uv(index)
    except Exception as error:
        raise HostProblem(
            f"uv is not installed, and its wheel could not be had from {shown}: {error}\n"
            "Put uv on PATH or in ~/.local/bin there, or set HTTPS_PROXY or UV_DEFAULT_INDEX in EnvSpec"
        ) from None
    ours.parent.mkdir(exist_ok=True)
    partial = ours.with_name("partial-" + uuid.uuid4().hex)
    partial.write_bytes(program)
    partial.chmod(0o755)
    partial.replace(ours)
    return str(ours)


def _download_uv(index: str) -> bytes:
    """Out of its newest wheel. Not with pip, which many hosts lack."""
    import html
    import io
    import zipfile
    from urllib import parse, request

    parts, passwords = parse.urlsplit(index), request.HTTPPasswordMgrWithDefaultRealm()
    place = parts.netloc.rpartition("@")[2]
    if parts.username:
        passwords.add_password(
            None, place, parse.unquote(parts.username), parse.unquote(parts.password or "")
        )
    fetch = request.build_opener(request.HTTPBasicAuthHandler(passwords)).open
    with fetch(f"{parts.scheme}://{place}{parts.path.rstrip('/')}/uv/", timeout=_FETCH_SECONDS) as page:
        link = newest_wheel(page.read().decode(errors="replace"), os.uname().machine)
        url, digest = parse.urldefrag(parse.urljoin(page.url, html.unescape(link)))
    with fetch(url, timeout=_FETCH_SECONDS) as download:
        wheel = download.read()
    if digest.startswith("sha256=") and digest != f"sha256={hashlib.sha256(wheel).hexdigest()}":
        raise ValueError("it does not have the hash that the index lists")
    with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("/scripts/uv")))


def newest_wheel(page: str, machine: str) -> str:
    """The link on an index's page. A wheel for musl is linked statically, and so runs on any Linux."""
    wheel = rf'href="([^"]*\buv-(\d+)\.(\d+)\.(\d+)-[^"/]*(many|musl)linux[\d_]*_{machine}\.whl[^"]*)"'
    found = [
        re.search(wheel, tag) for tag in re.findall(r"<a\s.*?</a>", page, re.S) if "data-yanked" not in tag
    ]
    if not any(found):
        raise ValueError(f"it lists none for {machine}")
    return max(filter(None, found), key=lambda one: (*map(int, one.group(2, 3, 4)), one[5]))[1]
