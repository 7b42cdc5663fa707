"""The first code that runs on a host: unpacks the agent, or finds the one that is already there."""

from __future__ import annotations

import _socket
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.shapes import BootOptions

_LONGEST_FOLDER = 50  # The path of a Unix socket holds about 100 bytes, and Open MPI makes its own in here.


def unpack(folder: str, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        path = os.path.join(folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)


def boot(options: BootOptions, marker: str, files: dict[str, bytes]) -> None:
    folder = options["folder"] or _new_folder({**files, f"version-{options['version']}": b""})
    names = os.listdir(folder) if os.path.isdir(folder) else []
    version = max([1, *(int(name[8:]) for name in names if name.startswith("version-"))])
    if version > options["version"]:
        sys.exit("the job was started by a newer launchlib, and is left as it is; upgrade to attach")
    address = os.path.join(folder, "socket")
    is_running = bool(options["folder"]) and _answers(address)
    if options["folder"] and not is_running and not os.path.exists(os.path.join(folder, "journal")):
        folder = ""
    try:
        os.write(1, os.fsencode(f"{marker}{version} {folder}\n"))
    except OSError:  # The controller has died meanwhile.
        if not options["folder"]:
            __import__("shutil").rmtree(folder, ignore_errors=True)
        return
    if is_running:
        standin = os.path.join(folder, "_launchlib", "agent", "standin.py")
        os.execv(sys.executable, [sys.executable, "-I", "-S", standin, address, options["purpose"], ""])
    if folder:
        sys.path.insert(0, folder)
        __import__("_launchlib.agent.main", fromlist=["main"]).main(folder, options)


def _new_folder(files: dict[str, bytes]) -> str:
    reasons = []
    for parent in (
        os.environ.get("TMPDIR") or "/tmp",
        "/tmp",
        "/var/tmp",
        "/dev/shm",
        os.path.expanduser("~"),
    ):
        folder = os.path.join(os.path.abspath(parent), f"launchlib-{os.urandom(4).hex()}")
        try:
            # It goes into PYTHONPATH, and mpirun has to execute a script in it.
            is_plain = len(folder) <= _LONGEST_FOLDER and ":" not in folder and " " not in folder
            if is_plain and not os.statvfs(parent).f_flag & os.ST_NOEXEC:
                os.mkdir(folder, 0o700)
                unpack(folder, files)
                return folder
        except OSError as error:
            reasons.append(f"{parent}: {error.strerror}")
            __import__("shutil").rmtree(folder, ignore_errors=True)
    sys.exit(f"found no temporary folder to write to ({'; '.join(reasons)}); set TMPDIR")


def _answers(address: str) -> bool:
    probe = _socket.socket(_socket.AF_UNIX)
    try:
        return probe.connect_ex(address) == 0
    finally:
        probe.close()
