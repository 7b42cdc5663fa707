"""Gets an agent running at the far end of a stream, whatever the login shell is and prints."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import itertools
import marshal
import os
import shlex
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from launchlib.controller.agents import container
from launchlib.failure import describe_exit
from launchlib.transport.process import ProcessStream
from launchlib.transport.stream import Stream

if TYPE_CHECKING:
    from launchlib.protocol.shapes import BootOptions

_PACKAGE = Path(__file__).parents[2]
_MOST_NOISE = 1 << 20
_PROTOCOL = (
    *("__init__", "files", "keeper", "message", "orders", "parcel"),
    *("rank", "reports", "spool", "stopmark", "wire"),
)
_HOOK = (
    *("__init__", "hook", "debugger", "handlers", "takeover", "watcher", "recorder"),
    *("absent", "experiment", "reporting", "site/sitecustomize"),
)
# What a stand-in, a probe or a rank's hook reads from the agent's folder.
FOLDER_PATHS = {
    *(_PACKAGE / "agent" / f"{name}.py" for name in ("__init__", "driver", "place", "probe", "standin")),
    *(_PACKAGE / "protocol" / f"{name}.py" for name in ("__init__", "message", "rank", "stopmark", "wire")),
    *(_PACKAGE / "rank" / f"{name}.py" for name in _HOOK),
}
AGENT_PATHS = {
    *FOLDER_PATHS,
    *_PACKAGE.glob("agent/*.py"),
    *(_PACKAGE / "protocol" / f"{name}.py" for name in _PROTOCOL),
}
# For a rank's spawned children, which start without the hook.
_STAND_IN = b"import sys, _launchlib.rank.absent as absent; absent.fill(sys.modules[__name__])"
# For the output of python -V, which answers without starting up: that is a tenth of a host's work.
_IS_RECENT = "*'Python 3.'[89].*|*'Python 3.'[1-9][0-9].*"
_TERMINAL = "the connection has a terminal, which would garble it; leave out -t"
_NO_INPUT = "the connection carries no input; kubectl, docker and podman need -i"
_NEWLINE = "nl=$(printf '\\n.'); nl=${nl%.}; "
_UNCHECKED_BYTECODE = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)  # PEP 552
_packing = threading.Lock()


class BootFailed(Exception):
    pass


@attrs.frozen
class Interpreters:
    """Where to look for a Python that can run the agent, besides ``python3`` on PATH.

    With a ``container``, that is inside it, where the caller's own is none of the user's choosing.
    """

    caller: str
    named: str | None = None
    activate: str | None = None
    container: str | None = None


@attrs.frozen
class Booted:
    """``folder`` is empty if the agent that was sought is gone."""

    version: int
    folder: str


class Bootstrap:
    """``program`` is Exec's, or srun. It gives no sign of a login, so it speaks until the shell has."""

    def __init__(self, program: str | None = None) -> None:
        self._token = os.urandom(8).hex()
        self._program, self._has_shell = program, False
        self._seen, self._is_entering = b"", False

    @property
    def command(self) -> str:
        """It means the same to sh, csh and fish, and a shell that echoes it does not print the mark."""
        steps = [
            f'test -t 0 && exec echo "{_TERMINAL}"',
            f'echo launchlib""-{self._token}',
            f'read -r line || exec echo "{_NO_INPUT}"',
            'eval "$line"',
        ]
        return f"/bin/sh -c '{'; '.join(steps)}'"

    def run(self, stream: Stream, interpreters: Interpreters, options: BootOptions) -> tuple[Booted, bytes]:
        """Blocks. Also gives the agent's first bytes."""
        # Speak second: a start-up file that reads its input would swallow whatever came earlier.
        self._skip_to(stream, f"launchlib-{self._token}".encode())
        self._has_shell = True
        if interpreters.container:
            self._enter(stream, interpreters.container)
        marker = f"agent-{self._token}:"
        boot, files = pack_agent()
        if options["folder"] and not options["journal"]:
            files = {}, {}
        payload = marshal.dumps((*boot, dict(options), marker, *files), 4)
        with contextlib.suppress(OSError):  # A shell that has ended says why in its output.
            stream.write(os.fsencode(_shell_line(interpreters, len(payload))) + payload)
        rest = self._skip_to(stream, marker.encode())
        while b"\n" not in rest and (more := stream.read()):
            rest += more
        line, _, rest = rest.partition(b"\n")
        version, _, folder = os.fsdecode(line).partition(" ")
        return Booted(int(version or 0), folder), rest

    def _enter(self, stream: Stream, words: str) -> None:
        """The shell inside greets as the first did."""
        self._is_entering = True
        script = _one_line(container.entry(words, self.command))
        with contextlib.suppress(OSError):
            stream.write(os.fsencode(f"{_NEWLINE}exec bash --norc -c {script}\n{container.WHO_READS}\n"))
        self._skip_to(stream, f"launchlib-{self._token}".encode())

    def why_late(self, seconds: float, errors: str) -> str:
        if self._is_entering:
            return f"the agent did not start in the container within {seconds:g} s. {self._said(errors)}"
        if self._program == "srun":
            return f"Slurm did not start the agent's step within {seconds:g} s. {self._said(errors)}"
        if self._program:
            return (
                f"the agent did not start within {seconds:g} s. {self._said(errors)}\n"
                "Does it wait for an answer, or hold its input back? Else raise Exec(connect_timeout=...)"
            )
        return (
            f"the login worked, but the agent did not start within {seconds:g} s. "
            "Does a shell start-up file wait for input? Else raise SSH(connect_timeout=...)"
        )

    def _skip_to(self, stream: Stream, marker: bytes) -> bytes:
        while marker not in self._seen:
            data = stream.read() if len(self._seen) < _MOST_NOISE else b""
            if not data:
                where = " in the container" if self._is_entering else ""
                code = stream.exit_code() if self._program and isinstance(stream, ProcessStream) else None
                errors = stream.errors()
                said = self._said(errors)
                if code is not None and not (self._seen.strip() or errors.strip()):
                    said = f"{self._program} {describe_exit(code)}, and said nothing"
                raise BootFailed(f"the agent did not start{where}. {said}")
            self._seen += data
        # What came with the mark may be the shell's last words.
        self._seen = self._seen.partition(marker)[2]
        return self._seen

    def _said(self, errors: str) -> str:
        said = (self._seen[-2000:].decode(errors="replace") + "\n" + errors).strip()
        last_lines = "\n".join(filter(None, said.splitlines()[-8:]))
        speaker = self._program if self._program and not self._has_shell else "The host"
        return f"{speaker} said: {last_lines or 'nothing'}"


def pack_agent() -> tuple[tuple[bytes, bytes, bytes], tuple[dict[str, bytes], dict[str, bytes]]]:
    with _packing:  # Or each login's thread would find the cache empty, and fill it.
        return _boot(), _agent_files()


def _shell_line(interpreters: Interpreters, size: int) -> str:
    code = (
        "import marshal, _frozen_importlib_external as i; "
        f"s, n, c, *a = marshal.loads(open(0, 'rb', closefd=False).read({size})); "
        "g = {}; exec(marshal.loads(c) if n == i.MAGIC_NUMBER else s, g); g['boot'](*a)"
    )
    named = interpreters.named or "python3"
    others = [
        '"$HOME"' + _one_line(named[1:]) if named.startswith("~/") else _one_line(named),
        "python3",
        "python",
    ]
    steps = [
        f'run() {{ exec "$1" -I -S -X utf8 -c {shlex.quote(code)}; }}',
        f'try() {{ case $("$1" -V </dev/null 2>/dev/null) in {_IS_RECENT}) run "$1";; esac; }}',
        container.ARRIVAL
        if interpreters.container
        else f'p={_one_line(interpreters.caller)}; [ -x "$p" ] && try "$p"',
        *(f"try {python}" for python in dict.fromkeys(others)),
    ]
    if interpreters.activate:
        find = _one_line(f"{{ {interpreters.activate}\n}} >/dev/null 2>&1; command -v python3")
        steps.append(f'try "$(bash -c {find} </dev/null)"')
    steps.append("echo 'found no Python 3.8 or newer; install one, or set EnvSpec(python=...)' >&2")
    return _NEWLINE + "; ".join(steps) + "\n"


def _one_line(text: str) -> str:
    return '"$nl"'.join(map(shlex.quote, text.split("\n")))


@functools.cache
def _boot() -> tuple[bytes, bytes, bytes]:
    """Its source, and for a Python with this magic number its code."""
    path = _PACKAGE / "agent" / "boot.py"
    return path.read_bytes(), importlib.util.MAGIC_NUMBER, _code_of(path)


@functools.cache
def _agent_files() -> tuple[dict[str, bytes], dict[str, bytes]]:
    """For the folder, and the agent's own. Each is compressed by itself, since a host needs only some."""
    extra = {"_launchlib/__init__.py": b"", "launchlib.py": _STAND_IN}
    files = itertools.chain(extra.items(), _with_bytecode(_PACKAGE, FOLDER_PATHS, "_launchlib"))
    own = _with_bytecode(_PACKAGE, AGENT_PATHS - FOLDER_PATHS, "_launchlib")
    return _compressed(files), _compressed(own)


@functools.cache
def rank_files() -> bytes:
    """What only functions, warm starts and some backends need. The hosts need not have cloudpickle."""
    import cloudpickle

    theirs = Path(cloudpickle.__file__).parent
    ours = set(_PACKAGE.glob("rank/**/*.py")) - AGENT_PATHS
    files = _compressed(_with_bytecode(_PACKAGE, ours, "_launchlib"))
    files |= _compressed(_with_bytecode(theirs, theirs.glob("*.py"), "_launchlib/cloudpickle"))
    return marshal.dumps(files, 4)


def _with_bytecode(root: Path, paths: Iterable[Path], prefix: str) -> Iterator[tuple[str, bytes]]:
    """Compiling would take a host with our Python longer than all the rest of the agent's start."""
    for path in paths:
        name = prefix + str(path).removeprefix(str(root))
        yield name, path.read_bytes()
        cached = f"{os.path.dirname(name)}/__pycache__/{path.stem}.{sys.implementation.cache_tag}.pyc"
        yield cached, _UNCHECKED_BYTECODE + _code_of(path)


def _code_of(path: Path) -> bytes:
    return marshal.dumps(importlib.machinery.SourceFileLoader(path.stem, str(path)).get_code(path.stem))


def _compressed(files: Iterable[tuple[str, bytes]]) -> dict[str, bytes]:
    return {name: zlib.compress(content, 1) for name, content in files}
