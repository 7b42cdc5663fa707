"""The agent: obeys the controller, holds its lease, and leaves nothing on the host."""

from __future__ import annotations

import _thread
import contextlib
import fcntl
import marshal
import os
import signal
import socket
import sys
import time
import zlib

from . import boot, comparison, facts, network, processes
from .environment import HostProblem
from .keepers import Keepers
from .lease import Lease, Orphaned
from .loop import Loop, Peer, close_all
from .memory import MemoryWatch
from .run import Run, keeper_was_killed, shared_memory_of
from .uplink import Uplink

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, NoReturn

    from .wire import Message

_JOURNAL = "journal"  # It gets this name once it is whole; boot.py then starts an agent to replay it.


def main(folder: str, options: Message) -> NoReturn:
    """Split into the agent and a guard above it, which cleans up should the agent be killed."""
    link = os.dup(0), os.dup(1)
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.chdir("/")
    # systemd ages old temporary files out, unless their folder is locked.
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
    # The caller's own choices are inherited, and either would hide the end of a child.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    processes.adopt_orphans()
    agent = os.fork()
    if agent == 0:
        processes.adopt_orphans()
        Agent(folder, options, null).serve(*link)
    os.close(link[0])  # The other end stays open, so the controller sees it close once the host is clean.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if state := os.waitpid(agent, 0)[1]:
        if os.WIFSIGNALED(state):
            with contextlib.suppress(OSError):
                os.write(2, b"it was killed by signal %d\n" % os.WTERMSIG(state))
        processes.wait_for_children(time.monotonic() + options["grace"] + 1)  # The keepers give the grace.
        processes.sweep(0)
        for run in os.listdir(folder) if os.path.isdir(folder) else ():
            processes.remove_tree(shared_memory_of(folder, run))
        processes.remove_tree(folder)
    os._exit(0)


class Agent:
    def __init__(self, folder: str, options: Message, null: int) -> None:
        self.folder, self.null = folder, null
        self.address = os.path.join(folder, "socket")
        self.loop = Loop()
        self.keepers = Keepers(self.loop, folder)
        self.listeners: dict[str, Callable[[Peer, Message], object]] = {}
        self._lease = Lease(options["lease"], options["allowance"], options["beat"], time.monotonic())
        self._journal = os.path.join(folder, _JOURNAL if options["folder"] else f"{_JOURNAL}.part")
        journal = self._journal if options["journal"] else None
        self.uplink = Uplink(self.loop, self._lease, journal, self._obey, self._hung_up)
        self._runs: dict[str, Run] = {}
        self._held: dict[str, socket.socket | network.Beacon | comparison.Mark] = {}
        self.memory = MemoryWatch()
        self._keeps_journal = bool(options["folder"])
        self.uplink.channel.meet_new_peer(options["delivered"])
        self._server = socket.socket(socket.AF_UNIX)

    def serve(self, incoming: int, outgoing: int) -> NoReturn:
        if os.path.exists(self.address):
            os.unlink(self.address)
        self._server.bind(self.address)
        self._server.listen(1024)
        self.loop.on_readable(self._server.fileno(), self._accept)
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.on_signal(number, self._terminated)
        self.loop.on_signal(signal.SIGHUP, self._hung_up)
        self.loop.on_signal(signal.SIGCHLD, self.keepers.reap)
        self.uplink.connect(incoming, outgoing)
        self._tick()
        while self._runs or not self._lease.is_leaving:
            self.loop.step()
        for held in self._held.values():
            held.close()
        self.keepers.close()
        processes.sweep(time.monotonic() + 0.2)
        if self._keeps_journal and self.uplink.channel.save():
            os.rename(self._journal, os.path.join(self.folder, _JOURNAL))
        else:
            processes.remove_tree(self.folder)
        os._exit(0)

    def standin(self, kind: str, token: str) -> list[str]:
        script = os.path.join(os.path.dirname(__file__), "standin.py")
        return [sys.executable, "-I", "-S", "-X", "utf8", script, self.address, kind, token]

    def run_closed(self, run: Run) -> None:
        del self._runs[run.id]
        self._let_go(run.id)
        self.uplink.send({"op": "closed", "run": run.id})

    def _obey(self, order: Message, blob: bytes) -> None:
        def reply(answer: Message, blob: bytes = b"") -> None:
            if "ask" in order:
                self.uplink.send({"op": "answer", "ask": order["ask"], "answer": answer}, blob)

        op, run = order["op"], self._runs.get(order.get("run", ""))
        if op == "facts":
            self._in_thread(lambda: (facts.gather(order), b""), reply)
        elif op == "reach":
            self._in_thread(lambda: (network.reach(order), b""), reply)
        elif op == "route":
            self._in_thread(lambda: (network.route(order), b""), reply)
        elif op.startswith("files."):
            from .files import HANDLERS

            self._in_thread(lambda: HANDLERS[op](order["fields"], blob), reply)
        elif op == "fingerprints":
            files = order["files"]
            self._in_thread(lambda: ({op: [comparison.fingerprint(*file) for file in files]}, b""), reply)
        elif op == "mark":
            mark = self._held[order["token"]] = comparison.Mark(order["path"])
            self._in_thread(lambda: ({"is_made": mark.make()}, b""), reply)
        elif op == "exists":
            self._in_thread(lambda: ({op: os.path.lexists(order["path"])}, b""), reply)
        elif op == "clock":
            reply({"time": time.time()})
        elif op == "install":
            boot.unpack(self.folder, marshal.loads(zlib.decompress(blob)))
        elif op == "beacon":
            beacon = self._held[order["token"]] = network.Beacon(self.loop, order["token"])
            reply({"port": beacon.port})
        elif op == "ports":
            holders = [network.reserve_port() for _ in range(order["count"])]
            self._held.update({f"{order['token']}/{holder.fileno()}": holder for holder in holders})
            reply({"ports": [holder.getsockname()[1] for holder in holders]})
        elif op == "let_go":
            self._let_go(order["token"])
        elif op == "detach":
            self._lease.is_detached = self._keeps_journal = True
            reply({})
        elif op == "leave":
            self._keeps_journal = False
            self._leave()
        elif op == "open" and not self._lease.is_leaving:
            self._runs[order["run"]] = Run(self, order, reply)
        elif run:
            getattr(run, f"on_{op}")(order, blob, reply)
        elif op == "launch":
            # The first report of this came before the controller listened to the attempt.
            self.uplink.send(keeper_was_killed(order["run"], time.monotonic()))
        else:
            reply({})  # The attempt is over already.

    def _let_go(self, token: str) -> None:
        for name in [name for name in self._held if name.partition("/")[0] == token]:
            self._held.pop(name).close()

    def _in_thread(
        self, work: Callable[[], tuple[Message, bytes]], reply: Callable[[Message, bytes], None]
    ) -> None:
        def attempt() -> None:
            try:
                answer = work()
            except Exception as error:
                is_expected = isinstance(error, (HostProblem, OSError, ValueError))
                answer = {"error": str(error) if is_expected else repr(error)}, b""
            self.loop.post(lambda: reply(*answer))

        _thread.start_new_thread(attempt, ())

    def _accept(self) -> None:
        def introduce(message: Message, _: bytes) -> None:
            if message["op"] in ("resume", "adopt"):
                if message["op"] == "adopt":
                    self.uplink.start_over()
                self.uplink.connect(message["fds"][0], message["fds"][1], peer)
                close_all(message["fds"][2:])
            elif message["token"] in self.listeners:
                self.listeners[message["token"]](peer, message)
            else:
                close_all(message["fds"])
                peer.close()

        peer = Peer(self.loop, self._server.accept()[0], introduce)

    def _tick(self) -> None:
        self.memory.sample()
        now = time.monotonic()
        if self._lease.is_alone(now):
            for run in list(self._runs.values()):
                run.carry_on_alone()
            self._lease.is_leaving |= not self._runs
        self._heed(self._lease.tick(now))
        self.loop.later(self._lease.next_tick(now), self._tick)

    def _hung_up(self) -> None:
        self._heed(self._lease.hung_up())

    def _heed(self, verdict: Orphaned | None) -> None:
        if verdict:
            self.uplink.send({"op": "terminated", "why": verdict.why})
            self._leave(orphaned=True, late=verdict.late)

    def _terminated(self) -> None:
        self.uplink.send({"op": "terminated"})
        self._leave()

    def _leave(self, orphaned: bool = False, late: float = 0) -> None:
        self._lease.is_leaving = True
        for run in list(self._runs.values()):
            run.end(orphaned, late)
