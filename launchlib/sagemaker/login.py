"""Lets the first host start this container's ranks over SSH, as mpirun needs."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from launchlib import HostError

_FILE = ".launchlib-container-environment"
_SSH_PORT = 22
_START_SECONDS = 60
# bash refuses to set the first few, and the rest describe this process.
_PASSED_ON = re.compile(
    r"(?!(BASHOPTS|SHELLOPTS|BASH_VERSINFO|E?UID|PPID|PWD|SHLVL|_)$)[A-Za-z_]\w*", re.ASCII
)

#: Shell text that gives a login the container's variables: PATH, SM_*, and this host's own AWS credentials.
ACTIVATE = f'[ ! -r "$HOME/{_FILE}" ] || . "$HOME/{_FILE}"'


@contextlib.contextmanager
def offered(host: str, environ: Mapping[str, str]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        try:
            _leave_variables(environ, undo)
            if not _is_listening():
                _start_sshd(environ, undo)
        except (OSError, KeyError) as error:
            why = f"mpirun needs an SSH login here: {error}. Mend the image, or use torch_distributed"
            raise HostError({host: why}) from None
        yield


def _leave_variables(environ: Mapping[str, str], undo: contextlib.ExitStack) -> None:
    path = Path(pwd.getpwuid(os.getuid()).pw_dir, _FILE)
    path.unlink(missing_ok=True)
    names = filter(_PASSED_ON.fullmatch, environ)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        undo.callback(path.unlink, missing_ok=True)
        file.writelines(os.fsencode(f"export {name}={shlex.quote(environ[name])}\n") for name in names)


def _start_sshd(environ: Mapping[str, str], undo: contextlib.ExitStack) -> None:
    if not (sshd := shutil.which("sshd", path=f"{environ.get('PATH', os.defpath)}:/usr/sbin")):
        raise OSError("there is no sshd")
    with contextlib.suppress(OSError):  # An init system would make it, and sshd says so if it is needed.
        os.makedirs("/run/sshd", 0o755)
    log = undo.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - closed by undo
    server = undo.enter_context(subprocess.Popen([sshd, "-D", "-e"], stdin=subprocess.DEVNULL, stderr=log))
    undo.callback(server.kill)
    deadline = time.monotonic() + _START_SECONDS
    while not _is_listening():
        if server.poll() is not None or time.monotonic() > deadline:
            said = os.pread(log.fileno(), 500, 0).decode(errors="replace").strip().rstrip(".")
            raise OSError(f"sshd does not listen on port {_SSH_PORT}, and said: {said or 'nothing'}")
        time.sleep(0.02)


def _is_listening() -> bool:
    with socket.socket() as probe:
        probe.settimeout(5)
        return probe.connect_ex(("127.0.0.1", _SSH_PORT)) == 0
