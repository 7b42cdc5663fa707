"""The agent: obeys the controller, holds its lease, and leaves nothing on the host."""

from __future__ import annotations

import contextlib
import marshal
import os
import time

from ..protocol import orders
from ..protocol.files import FileQuery, PruneEnvironments
from ..protocol.parcel import Hatch
from ..protocol.rank import StandsIn, ToAgent
from ..protocol.reports import Farewell, RunClosed, SawEnd, Terminated
from . import boot, comparison, guard, network, processes
from . import facts as facts  # It answers a query.
from .context import AgentContext
from .environment import in_words
from .journal import Journal
from .keepers import Keepers
from .lean import signal, socket
from .lease import Lease, Orphaned, Roll
from .loop import Loop, Peer, close_all
from .run import Run, keeper_was_killed
from .uplink import Uplink
from .witness import Watched, Witness

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, NoReturn, Protocol

    from ..protocol.message import T
    from ..protocol.shapes import BootOptions
    from .login import LoginDuty
    from .roll_call import RollCall

    class Held(Protocol):
        def close(self) -> None: ...


_JOURNAL = "journal"  # Where an agent has left this file, boot.py starts an agent to replay it.
_ACCEPT_AGAIN_SECONDS = 0.1


class Agent:
    def __init__(
        self, folder: str, options: BootOptions, files: dict[str, bytes], own: dict[str, bytes]
    ) -> None:
        """``files`` lie in the folder. The agent's ``own`` go there only once a rank needs them."""
        self.folder = folder
        self.loop = Loop()
        self.keepers = Keepers(self.loop, folder)
        self._lease = Lease(
            options["lease"], options["allowance"], options["beat"], options["is_redialled"], time.monotonic()
        )
        self._files, self._own_files = files, own
        self._journal = Journal(os.path.join(folder, _JOURNAL)) if options["journal"] else None
        if self._journal and options["purpose"] == "adopt":
            self._journal.start_over()
        self.uplink = Uplink(self.loop, self._lease, self._journal, self._obey, self._hung_up)
        self._runs: dict[str, Run] = {}
        self._held: dict[str, Held] = {}
        self.context = AgentContext(folder, os.open(os.devnull, os.O_RDWR), self.loop, self.uplink)
        self._keeps_journal = bool(options["folder"])
        self.uplink.channel.meet_new_peer(options["delivered"])
        self._doors: dict[str, socket.socket] = {}
        self._login: LoginDuty | None = None
        self._grace = options["grace"]

    def serve(self, incoming: int, outgoing: int) -> NoReturn:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.context.address)
        self._open_door(self.context.address)
        with contextlib.suppress(OSError):
            self._open_door(boot.back_door(self.folder))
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
        if self._login:
            self._login.close()
        self.keepers.close()
        processes.sweep(time.monotonic() + 0.2)
        if not (self._keeps_journal and self._journal and self._try_to_restore() and self._journal.keep()):
            processes.remove_tree(self.folder)
        if not self._keeps_journal:
            self.uplink.send(Farewell())
        os._exit(0)

    def _restore(self) -> None:
        """Write what the agent's folder lacks: somebody has deleted it, or the disk was full."""
        if not boot.is_ours(self.folder):
            os.mkdir(self.folder, 0o700)
            guard.lock(self.folder)
        lacking = [name for name in self._files if not os.access(f"{self.folder}/{name}", os.F_OK)]
        boot.unpack(self.folder, {name: self._files[name] for name in lacking})
        for run in self._runs.values():
            os.makedirs(run.folder, exist_ok=True)
        if not os.path.exists(self.context.address):
            self._open_door(self.context.address)

    def _try_to_restore(self) -> bool:
        try:
            self._restore()
        except OSError:
            return False
        return True

    def _run_closed(self, run: str) -> None:
        del self._runs[run]
        self._let_go(run)
        self.uplink.send(RunClosed(run=run))

    def _obey(self, order: orders.Order[Any]) -> None:
        def refuse(error: Exception) -> None:
            self.uplink.refuse(order, in_words(error))

        if isinstance(order, orders.Launch):  # It may have waited here while the host was paused.
            self._heed(self._lease.tick(time.monotonic(), is_idle=not self._runs))
        run = self._runs.get(order.run) if isinstance(order, orders.RunOrder) else None
        self.loop.contain(run.fail if run and not order.ask else refuse, lambda: self._carry_out(order))

    def _carry_out(self, order: orders.Order[Any]) -> None:
        if isinstance(order, orders.GatherFacts):
            self._try_to_restore()
        elif isinstance(order, PruneEnvironments):
            from . import uv_store  # noqa: F401
        elif isinstance(order, FileQuery):
            from . import files_in, files_out, job_folder  # noqa: F401 - they answer these; few jobs ask

        if isinstance(order, orders.LoginOrder):
            from .login import LoginDuty

            self._login = self._login or LoginDuty(self.context, self._grace)
            order.deliver(self._login)
        elif not hasattr(order, "handle"):
            self.uplink.refuse(order, f"its agent is from an earlier launchlib, which lacks {order.op}")
        elif isinstance(order, orders.Query):
            self._in_thread(order, order.handle)
        elif not isinstance(order, orders.RunOrder):
            order.deliver(self)
        elif order.run in self._runs:
            order.deliver(self._runs[order.run])
        elif isinstance(order, orders.Launch):
            # The first report of this came before the controller listened to the attempt.
            self.uplink.send(keeper_was_killed(order.run, time.monotonic()))
        else:
            self.uplink.answer(order, None)

    @orders.ReadClock.handler
    def _read_clock(self, order: orders.ReadClock) -> None:
        self.uplink.answer(order, time.time())

    @orders.InstallRankFiles.handler
    def _install(self, order: orders.InstallRankFiles) -> None:
        self._files.update({**self._own_files, **marshal.loads(order.blob)})
        self._restore()

    @orders.OpenHatch.handler
    def _open_hatch(self, order: orders.OpenHatch) -> None:
        line = socket.socket(socket.AF_UNIX)
        hatch = Hatch(line)
        if is_open := line.connect_ex(order.address) == 0 and boot.is_own_user(line):
            self.uplink.hatch = hatch
        else:
            hatch.close()
        self.uplink.answer(order, is_open)

    @orders.PlaceMark.handler
    def _place_mark(self, order: orders.PlaceMark) -> None:
        mark = self._held[order.token] = comparison.Mark(order.path)
        self._in_thread(order, mark.make)

    @orders.BuildWithUv.handler
    def _build_with_uv(self, order: orders.BuildWithUv) -> None:
        from .uv_build import UvBuild

        self._files.update(self._own_files)  # The builder's process reads them.
        self._restore()
        build = self._held.setdefault(order.token, UvBuild(order))
        assert isinstance(build, UvBuild)
        self._in_thread(order, build.follow)

    @orders.OpenBeacon.handler
    def _open_beacon(self, order: orders.OpenBeacon) -> None:
        beacon = self._held[order.token] = network.Beacon(self.loop, order.token)
        self.uplink.answer(order, beacon.port)

    @orders.ReservePorts.handler
    def _reserve_ports(self, order: orders.ReservePorts) -> None:
        holders = [network.reserve_port() for _ in range(order.count)]
        self._held.update({f"{order.token}/{holder.fileno()}": holder for holder in holders})
        self.uplink.answer(order, [holder.getsockname()[1] for holder in holders])

    @orders.BeWatched.handler
    def _be_watched(self, order: orders.BeWatched) -> None:
        watched = None
        if order.run in self._runs:
            watched = self._held[f"{order.run}/watched"] = Watched(
                self.loop, order.run, lambda: self._lease.is_leaving and not self._keeps_journal
            )
        self.uplink.answer(order, watched.port if watched else None)

    @orders.WatchHost.handler
    def _watch(self, order: orders.WatchHost) -> None:
        if order.run in self._runs:
            news = SawEnd(run=order.run, host=order.host)
            self._held[f"{order.run}/witness"] = Witness(
                self.loop, order.run, (order.address, order.port), lambda: self.uplink.send(news)
            )

    @orders.LetGo.handler
    def _on_let_go(self, order: orders.LetGo) -> None:
        self._let_go(order.token)

    @orders.Detach.handler
    def _detach(self, order: orders.Detach) -> None:
        self._lease.is_detached = self._keeps_journal = True
        roles = [role for run in self._runs.values() for role in run.groups]
        self.uplink.answer(order, roles if self._runs else None)

    @orders.Forget.handler
    def _forget(self, order: orders.Forget) -> None:
        if self._journal:
            self._journal.forget(order.offset)

    @orders.HoldRoll.handler
    def _hold_roll(self, order: orders.HoldRoll) -> None:
        self.uplink.answer(order, self._enrol(order.token, 0, order.size).listen())

    @orders.JoinRoll.handler
    def _join_roll(self, order: orders.JoinRoll) -> None:
        call = self._enrol(order.token, order.place, order.size)
        call.report_to(order.address, order.port)
        self._in_thread(order, lambda: call.obstacle(order.address, order.port))

    def _enrol(self, token: str, place: int, size: int) -> RollCall:
        from .roll_call import RollCall

        self._keeps_journal = True
        return RollCall(self.loop, self._lease, Roll(place, size, time.monotonic()), token)

    @orders.LeaveRoll.handler
    def _leave_roll(self, order: orders.LeaveRoll) -> None:
        self._keeps_journal = False
        with contextlib.suppress(OSError):  # One that has been replayed is no longer the whole story.
            os.unlink(os.path.join(self.folder, _JOURNAL))
        self.uplink.answer(order, self._lease.leave_roll(time.monotonic()))

    @orders.Leave.handler
    def _on_leave(self, order: orders.Leave) -> None:
        self._keeps_journal = False
        self._leave()

    @orders.OpenRun.handler
    def _open_run(self, order: orders.OpenRun) -> None:
        if self._lease.is_leaving:
            self.uplink.refuse(order, "its agent is shutting down")
        else:
            self._restore()
            run = self._runs[order.run] = Run(self.context, order, self._run_closed)
            self.loop.contain(run.fail, lambda: run.open(self.keepers))

    def _let_go(self, token: str) -> None:
        for name in [name for name in self._held if name.partition("/")[0] == token]:
            self._close_held(name)

    def _close_held(self, name: str) -> None:
        held = self._held[name]
        if isinstance(held, comparison.Mark):  # It lies in a shared folder.
            self.loop.in_thread(held.close, lambda _: self._held.pop(name, None))
        else:
            self._held.pop(name).close()

    def _in_thread(self, order: orders.Order[T], work: Callable[[], T]) -> None:
        self.loop.in_thread(work, lambda answer: self.uplink.answer(order, answer))

    def _open_door(self, address: str) -> None:
        door = socket.socket(socket.AF_UNIX)
        door.bind(address)
        door.listen(1024)
        if old := self._doors.get(address):
            self.loop.on_readable(old.fileno(), None)
            old.close()
        self._doors[address] = door
        self._listen(address)

    def _listen(self, address: str) -> None:
        def blame_the_newest_run(error: Exception) -> None:
            """Who called is not known yet, but it was that run that used the descriptors up."""
            for run in list(self._runs.values())[-1:]:
                run.fail(error)
            self.loop.on_readable(door.fileno(), None)
            self.loop.later(_ACCEPT_AGAIN_SECONDS, lambda: self._listen(address))

        door = self._doors[address]
        self.loop.contain(
            blame_the_newest_run, lambda: self.loop.on_readable(door.fileno(), lambda: self._accept(door))
        )

    def _accept(self, door: socket.socket) -> None:
        def introduce(message: ToAgent) -> None:
            fds = getattr(message, "fds", {})
            if isinstance(message, StandsIn) and message.kind in ("resume", "adopt"):
                self._try_to_restore()
                if message.kind == "adopt":
                    self.uplink.start_over()
                self.loop.contain(None, lambda: self.uplink.connect(fds.pop(0), fds.pop(1), peer))
                close_all(fds.values())
            elif message.token in self.context.listeners:
                self.loop.contain(
                    self._runs[message.token.partition("/")[0]].fail, lambda: hand_over(message)
                )
            else:
                close_all(fds.values())
                peer.close()

        def hand_over(message: ToAgent) -> None:
            peer.listen()
            self.context.listeners[message.token](peer, message)

        visitor = door.accept()[0]
        if door is self._doors.get(self.context.address) or boot.is_own_user(visitor):
            peer = Peer(self.loop, visitor, ToAgent, introduce)
        else:
            visitor.close()

    def _tick(self) -> None:
        self.context.memory.sample()
        now = time.monotonic()
        if self._lease.is_alone(now):
            for run in list(self._runs.values()):
                self.loop.contain(run.fail, run.carry_on_alone)
        self._heed(self._lease.tick(now, is_idle=not self._runs))
        self.loop.later(self._lease.next_tick(now), self._tick)

    def _hung_up(self) -> None:
        self._heed(self._lease.hung_up())

    def _heed(self, verdict: Orphaned | None) -> None:
        if verdict:
            if self._runs or not self._keeps_journal:  # Else nothing is lost: the next login replays it.
                self.uplink.send(Terminated(why=verdict.why))
            self._leave(orphaned=True, late=verdict.late)

    def _terminated(self) -> None:
        self.uplink.send(Terminated())
        self._leave()

    def _leave(self, orphaned: bool = False, late: float = 0) -> None:
        self._lease.is_leaving = True
        for run in list(self._runs.values()):
            run.end(orphaned, late)
