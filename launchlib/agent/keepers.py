"""The agent's side of its keepers: getting a cold or a warm one, and talking to it."""

from __future__ import annotations

import contextlib
import os

from ..protocol.keeper import CannotFork, FromKeeper, Ready, Reaped, Spawned, Split, Swept
from . import environment, processes
from .keeper import fork_cold_keeper
from .lean import signal, socket
from .loop import Loop, Peer
from .place import PROJECT_HOOKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from ..protocol.shapes import WarmWish

_WARM_INTERPRETERS = 2  # Each holds a torch in memory.
_IMPORT_SECONDS = 300
# These change from job to job and are read when used, never on import.
_PER_JOB = (
    "MASTER_",
    "LAUNCHLIB_JOB_ID",
    "LAUNCHLIB_ATTEMPT",
    "LAUNCHLIB_BACKEND",
    PROJECT_HOOKS,
    "TORCHELASTIC_",
    "LAUNCHLIB_GROUP_TIMEOUT",
    "NODE_RANK",
    "GROUP_",
    "PYTEST_CURRENT_TEST",
    "XDG_STATE_HOME",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "PWD",
    "OLDPWD",
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "UCX_NET_DEVICES",
)


class KeeperLink:
    """A connection to one keeper. Set the callbacks before the loop's next step."""

    def __init__(self, pool: Keepers) -> None:
        self.pid: int | None = None
        self.is_ready = False
        self.refusal: str | None = None
        self.on_message: Callable[[Spawned | Reaped], object] = lambda message: None
        self.on_gone: Callable[[], object] = lambda: None
        self._pool = pool
        ours, self.far_end = socket.socketpair()
        self.peer = Peer(pool.loop, ours, FromKeeper, self._hear, self._end)
        self._swept = False
        pool.links.add(self)

    @property
    def is_settled(self) -> bool:
        return self.is_ready or self.peer.closed

    def discard(self) -> None:
        self.peer.close()
        self._pool.links.discard(self)
        if self.pid and not self.is_ready:
            processes.send([self.pid], signal.SIGKILL)

    def _hear(self, message: FromKeeper) -> None:
        if isinstance(message, Ready):
            self.pid, self.is_ready = message.pid, True
        elif isinstance(message, CannotFork):
            self.refusal = message.why
        elif isinstance(message, Swept):
            self._swept = True
        elif isinstance(message, (Spawned, Reaped)):
            self.on_message(message)

    def _end(self) -> None:
        self._pool.links.discard(self)
        if self._swept or not self.is_ready:
            self.on_gone()
        else:
            self._pool.loop.when(self._pool.kill_strays, 10, self.on_gone)


class Keepers:
    def __init__(self, loop: Loop, folder: str) -> None:
        self.loop = loop
        self.links: set[KeeperLink] = set()
        self._folder = folder
        self._templates: dict[str, KeeperLink] = {}
        self._children: set[int] = set()

    def cold(self) -> KeeperLink:
        link = KeeperLink(self)
        try:
            with link.far_end:
                link.pid = fork_cold_keeper(link.far_end)
        except OSError:
            link.discard()
            raise
        self._children.add(link.pid)
        return link

    def warm(self, wish: WarmWish, done: Callable[[KeeperLink, str | None], object], tries: int = 2) -> None:
        """Call back with a warm keeper, or with a cold one and the reason."""
        whole = environment.compose(wish["environment"], wish["cwd"])
        env = {name: value for name, value in whole.items() if not name.startswith(_PER_JOB)}
        is_relative = not all(map(os.path.isabs, env.get("PYTHONPATH", "/").split(":")))
        key = repr((wish["argv"], wish["modules"], sorted(env.items()), is_relative and wish["cwd"]))
        template = self._templates.pop(key, None)
        if template is None or (template.peer.closed and not template.refusal):
            template = self._start_template(wish, env)
        self._templates[key] = template
        for old in list(self._templates)[:-_WARM_INTERPRETERS]:
            if self._templates[old].is_settled:
                self._templates.pop(old).discard()

        def split() -> None:
            if template.refusal or not template.is_ready:
                template.discard()
                done(self.cold(), template.refusal or "the warm interpreter did not start")
                return
            link = KeeperLink(self)
            with link.far_end:
                template.peer.send(Split(fds={0: link.far_end.fileno()}))
            self.loop.when(lambda: link.is_settled, 30, lambda: hand_over(link))

        def hand_over(link: KeeperLink) -> None:
            if link.is_ready:
                done(link, None)
                return
            link.discard()
            template.discard()  # It exits rather than fork when the installed packages have changed.
            if tries > 1:
                self.warm(wish, done, tries - 1)
            else:
                done(self.cold(), "the warm interpreter ended")

        self.loop.when(lambda: template.is_settled, _IMPORT_SECONDS, split)

    def kill_strays(self) -> bool:
        """Kill what a killed keeper left to the agent. True once nothing is left."""
        strays = processes.descendants(os.getpid(), spare={link.pid for link in self.links if link.pid})
        processes.send(strays, signal.SIGKILL)
        self._children.update(strays)
        self.reap()
        return not strays

    def reap(self) -> None:
        """By pid only: probes in other threads wait for children of their own."""
        for pid in list(self._children):
            with contextlib.suppress(ChildProcessError):
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    continue
            self._children.discard(pid)

    def close(self) -> None:
        for template in self._templates.values():
            template.discard()

    def _start_template(self, wish: WarmWish, env: dict[str, str]) -> KeeperLink:
        import subprocess

        link = KeeperLink(self)
        descriptor = link.far_end.fileno()
        script = os.path.join(self._folder, "_launchlib", "rank", "enter.py")
        argv = [*wish["argv"], script, "warm", str(descriptor), *wish["modules"]]
        # A pipe, as a rank has: Python looks at what its streams are only once, as it starts.
        unheard, output = os.pipe()
        self.loop.on_readable(unheard, lambda: self._discard_output(unheard))

        def start() -> int | None:
            options: dict[str, Any] = {"env": env, "cwd": wish["cwd"], "stdout": output, "stderr": output}
            with link.far_end, open(output, "wb"):
                try:
                    process = subprocess.Popen(argv, pass_fds=[descriptor], start_new_session=True, **options)
                except OSError as error:
                    link.refusal = str(error)
                    return None
            process.returncode = 0  # reap() waits for it, not Popen.
            return process.pid

        def started(pid: int | None) -> None:
            if pid:
                link.pid = pid
                self._children.add(pid)
                self.reap()

        self.loop.in_thread(start, started)  # Its folder and its Python may lie on a shared disk.
        return link

    def _discard_output(self, descriptor: int) -> None:
        if not os.read(descriptor, 1 << 16):
            self.loop.on_readable(descriptor, None)
            os.close(descriptor)
