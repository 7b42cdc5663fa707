"""Builds a process's variables on this host, and runs the short commands that ask about the host."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import sys

from .lean import signal
from .processes import read_text
from .shell_tools import DEFINE_TOOLS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Sequence

    from ..protocol.shapes import ProcessSettings, Recipe

_PROBE_SECONDS = 120
_MARK = "\0launchlib\0"
_activated: dict[str, dict[str, Any]] = {}


class HostProblem(Exception):
    """Something about this host that its user must fix."""


def in_words(error: Exception) -> str:
    return str(error) if isinstance(error, (HostProblem, OSError, ValueError)) else repr(error)


def quote_all(words: Sequence[str]) -> str:
    return " ".join("'" + word.replace("'", "'\\''") + "'" for word in words)


def shell_argv(text: str) -> list[str]:
    """bash where there is one: people write ``source``, and a pipe must not hide a failure."""
    bash = which("bash", {"PATH": "/bin:/usr/bin:/usr/local/bin:" + os.environ.get("PATH", "")})
    # --norc: bash reads ~/.bashrc again whenever it believes that sshd started it.
    return [bash, "--norc", "-o", "pipefail", "-c", text] if bash else ["/bin/sh", "-c", text]


def which(program: str, env: dict[str, str], cwd: str = "/") -> str | None:
    folders = [""] if "/" in program else env.get("PATH", os.defpath).split(":")
    for folder in folders:
        path = os.path.join(cwd, folder, os.path.expanduser(program))
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.normpath(path)
    return None


def compose(recipe: Recipe, cwd: str) -> dict[str, str]:
    inherited = _activate(recipe, cwd)["env"] if recipe["activate"] else _login(recipe)
    foreign = _matching(inherited, recipe["inherited"]["identity"])
    unwanted = foreign - _matching(inherited, recipe["inherited"]["tuning"]) | _matching(
        inherited, recipe["unset"]
    )
    env = {name: value for name, value in inherited.items() if name not in unwanted}
    env.setdefault("PATH", os.defpath)  # Or the folders that go in front of it would be all there is.
    env.update(recipe["vars"])
    for name, value in recipe["prepend"].items():
        expanded = ":".join(map(os.path.expanduser, value.split(":")))
        env[name] = f"{expanded}:{env[name]}" if env.get(name) else expanded
    return env


def settings(recipe: Recipe, cwd: str) -> ProcessSettings:
    """The ``limits`` and the ``umask`` after ``activate``; none, if there is no such text."""
    found: ProcessSettings = _activate(recipe, cwd)["settings"] if recipe["activate"] else {}
    return found


def _matching(env: dict[str, str], patterns: Sequence[str]) -> set[str]:
    # Most patterns match nothing, and are ruled out by their start without being compiled.
    starts = [
        (pattern, pattern.replace("?", "*").replace("[", "*").partition("*")[0]) for pattern in patterns
    ]
    return {n for p, start in starts for n in env if n.startswith(start) and fnmatch.fnmatchcase(n, p)}


def ask(argv: Sequence[str], env: dict[str, str], cwd: str = "/") -> tuple[int, str]:
    """Run a short command, and give its exit code and all its output."""
    import subprocess
    import tempfile

    # A file, since a daemon that the command leaves behind would hold a pipe open.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                argv, env=env, cwd=cwd, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            return 127, str(error)
        try:
            process.wait(_PROBE_SECONDS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return 124, f"no answer within {_PROBE_SECONDS} s"
        output.seek(0)
        said = output.read()
        os.pwrite(output.fileno(), b"\0", 1 << 24)  # Raises on a full disk, which has cut the output short.
        return process.returncode, said.decode("utf-8", "surrogateescape")


def ask_python(argv: Sequence[str], env: dict[str, str], cwd: str, what: str) -> dict[str, Any]:
    """Run a command that ends in ``probe.py``, and give what that reports."""
    code, output = ask(argv, env, cwd)
    noise, _, rest = output.partition(_MARK)
    if code or not rest:
        last_lines = "\n".join(noise.strip().splitlines()[-10:])
        raise HostProblem(f"{what} failed with exit code {code}" + (f":\n{last_lines}" if last_lines else ""))
    report: dict[str, Any] = json.loads(rest.partition(_MARK)[0])
    return report


def probe_script() -> str:
    return os.path.join(os.path.dirname(__file__), "probe.py")


def _login(recipe: Recipe) -> dict[str, str]:
    if (base := recipe["inherited"]["base"]) is not None:
        return dict(base)
    entries = read_text("/proc/self/environ").split("\0")  # As it was given, before Python chose a locale.
    return dict(entry.partition("=")[::2] for entry in entries if entry)


def _activate(recipe: Recipe, cwd: str) -> dict[str, Any]:
    login = _login(recipe)
    key = repr((recipe["activate"], cwd, login))
    if key not in _activated:
        report = quote_all([sys.executable, "-I", "-S", probe_script()])
        text = f'{recipe["activate"]}\nstatus=$?; [ "$status" = 0 ] || exit "$status"; exec {report}'
        argv = shell_argv(DEFINE_TOOLS + text)
        _activated[key] = ask_python(argv, login, cwd, "EnvSpec.activate")
    return _activated[key]
