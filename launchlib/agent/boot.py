"""The first code that runs on a host: unpacks the agent, or finds the one that is already there."""

from __future__ import annotations

import _socket
import gc
import marshal
import os
import sys
import zlib
from importlib.machinery import ModuleSpec, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.shapes import BootOptions

_LONGEST_FOLDER = 50  # The path of a Unix socket holds about 100 bytes, and Open MPI makes its own in here.


class _FromMemory(SourceFileLoader):
    """Imports the agent as if its files lay in the folder. Writing them would take longer."""

    def __init__(self, folder: str, files: dict[str, bytes]) -> None:
        self._files = {f"{folder}/{name}": content for name, content in files.items()}
        self._folder = folder

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        for is_package, ending in ((False, ".py"), (True, "/__init__.py")):
            if (path := self._stem(name) + ending) in self._files:
                spec = ModuleSpec(name, self, origin=path, is_package=is_package)
                spec.has_location = True
                return spec
        return None

    def get_filename(self, name: str | None = None) -> str:
        stem = self._stem(name or "")
        return f"{stem}.py" if f"{stem}.py" in self._files else f"{stem}/__init__.py"

    def get_data(self, path: str) -> bytes:
        if path not in self._files:  # Such as the bytecode for another Python.
            raise FileNotFoundError(path)
        return zlib.decompress(self._files[path])

    def path_stats(self, path: str) -> dict[str, int]:
        return {"mtime": 0, "size": 0}

    def set_data(self, *_: object, **__: object) -> None:
        pass

    def _stem(self, name: str) -> str:
        return f"{self._folder}/{name.replace('.', '/')}"


def unpack(folder: str, files: dict[str, bytes]) -> None:
    """Each file's content is compressed. None is left half written."""
    for parent in sorted({name.rpartition("/")[0] for name in files}):
        os.makedirs(f"{folder}/{parent}", exist_ok=True)
    for name, content in files.items():
        descriptor = os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            rest = zlib.decompress(content)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        except OSError:
            os.unlink(f"{folder}/{name}")
            raise
        finally:
            os.close(descriptor)


def back_door(folder: str) -> str:
    """An agent's second socket, which is no file, and so outlasts the deletion of its folder."""
    return f"\0{folder}"


def is_own_user(connection: _socket.socket) -> bool:
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)  # type: ignore[attr-defined, unused-ignore]
    return int.from_bytes(credentials[4:8], sys.byteorder) == os.geteuid()


def is_ours(folder: str) -> bool:
    """Once a folder has been deleted, any user can make one of that name."""
    return os.path.lexists(folder) and os.lstat(folder).st_uid == os.geteuid()


def outlasts_container(path: str) -> bool:
    """Whether it lies on one of the host's disks, and is no part of the image. True outside a container."""
    outside = os.environ.get("LAUNCHLIB_OUTSIDE", "").split()
    if not outside:
        return True
    with open("/proc/self/mountinfo") as file:
        mounts = [line.split()[2:5] for line in file]
    inside = os.path.realpath(path).replace(" ", "\\040") + "/"
    above = [mount for mount in reversed(mounts) if inside.startswith(mount[2].rstrip("/") + "/")]
    device, source, target = max(above, key=lambda mount: len(mount[2]))
    return device in outside and (target != "/" or source == "/")


def _why_folder_must_last(options: BootOptions) -> str | None:
    """A later login enters a container of its own. It finds the agent by the back door, or by its folder."""
    outside = os.environ.get("LAUNCHLIB_OUTSIDE", "").split()
    if outside and options["journal"]:
        return "a detached job needs one for its result. Mount the host's /tmp or your home"
    if outside and options["is_redialled"] and os.readlink("/proc/self/ns/net") not in outside:
        return "it has a network of its own, so a new login could not find the job. Add --network=host"
    return None


def boot(options: BootOptions, marker: str, shared: dict[str, bytes], own: dict[str, bytes]) -> None:
    """The ``shared`` files go in the folder, for other processes. The agent's ``own`` stay in memory."""
    if os.uname().sysname != "Linux":
        sys.exit(f"ranks run only on Linux, and this is {os.uname().sysname}")
    if options["machine"] not in ("", os.uname().nodename):  # That this one has no agent would prove nothing.
        sys.exit(f"the login led to {os.uname().nodename}, and the agent is on {options['machine']}")
    gc.disable()  # Imports make many objects and no garbage.
    if is_ours(options["discard"]) and not _find_agent(options["discard"])[0]:
        _remove(options["discard"])
    folder, version, agent = options["folder"], options["version"], None
    shared[f"version-{version}"] = zlib.compress(b"")
    if folder:
        agent, found = _find_agent(folder)
        if found > version:
            sys.exit("the job was started by a newer launchlib, and is left as it is; upgrade to attach")
        if agent:
            version = found
        elif options["journal"] and is_ours(folder) and os.path.exists(os.path.join(folder, "journal")):
            for part in ("agent", "protocol"):  # Whatever is left of them, and of whichever version.
                _remove(os.path.join(folder, "_launchlib", part))
            unpack(folder, shared)
        else:
            folder = ""
    else:
        folder = _new_folder(shared, _why_folder_must_last(options))
    try:
        os.write(1, os.fsencode(f"{marker}{version} {folder}\n"))
    except OSError:  # The controller has died meanwhile.
        if not options["folder"]:
            _remove(folder)
        return
    if agent:
        _hand_over(agent, version, options["purpose"])
    if folder:
        sys.meta_path.insert(0, _FromMemory(folder, {**shared, **own}))
        link = __import__("_launchlib.agent.guard", fromlist=["split"]).split(folder, options)
        main = __import__("_launchlib.agent.main", fromlist=["Agent"])
        gc.freeze()
        gc.enable()
        main.Agent(folder, options, shared, own).serve(*link)


def _find_agent(folder: str) -> tuple[_socket.socket | None, int]:
    """A connection to it, and its version. Only version 1 has no back door."""
    names = os.listdir(folder) if is_ours(folder) else []
    marked = [int(name[8:]) for name in names if name.startswith("version-")]
    for address, version in ((back_door(folder), 2), (os.path.join(folder, "socket"), 1)):
        agent = _socket.socket(_socket.AF_UNIX)
        if agent.connect_ex(address) == 0 and is_own_user(agent):
            return agent, max([version, *marked])
        agent.close()
    return None, max([1, *marked])


def _hand_over(agent: _socket.socket, version: int, purpose: str) -> None:
    """Pass this login's streams on, as a stand-in would, and keep the login open. It needs no file."""
    fields = {"op": "StandsIn", "kind": purpose, "fds": [0, 1]} if version > 1 else {"op": purpose, "fds": 2}
    head = marshal.dumps(fields, 4)
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in (0, 1))
    agent.sendmsg(
        [len(head).to_bytes(4, "big"), bytes(8), head], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)]
    )
    os.dup2(agent.fileno(), 0)
    os.execve("/bin/sh", ["sh", "-c", "read -r line", "launchlib-standin"], {})


def _new_folder(files: dict[str, bytes], why_lasting: str | None) -> str:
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
            if why_lasting and not outlasts_container(parent):
                continue
            if is_plain and not os.statvfs(parent).f_flag & os.ST_NOEXEC:  # type: ignore[attr-defined, unused-ignore]
                os.mkdir(folder, 0o700)
                unpack(folder, files)
                return folder
        except OSError as error:
            reasons.append(f"{parent}: {error.strerror}")
            _remove(folder)
    if why_lasting and not reasons:
        sys.exit(f"the container shares no temporary folder with the host, and {why_lasting}")
    sys.exit(f"found no temporary folder to write to ({'; '.join(reasons)}); set TMPDIR")


def _remove(folder: str) -> None:
    __import__("shutil").rmtree(folder, ignore_errors=True)
