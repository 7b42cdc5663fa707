"""Ranks that stay alive between calls."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import attrs

from launchlib.client import sources
from launchlib.client.connection import Connection
from launchlib.client.debugger import Debugger
from launchlib.client.result import JobFailed
from launchlib.client.session_ranks import RESTART, SessionRanks, Watch
from launchlib.client.starter import Describer, access_for, function_request, send_when_dropped, with_nodes
from launchlib.display import jupyter
from launchlib.display.echo import Echo, watcher_for_call
from launchlib.errors import LaunchError, SessionBroken, SpecError
from launchlib.failure.diagnosis import Diagnosis, diagnose
from launchlib.jobstore.events import Metrics, Notice, Output
from launchlib.planning.plan import Plan
from launchlib.protocol import control
from launchlib.rank import cells
from launchlib.spec.ranges import counted
from launchlib.stacks import Stacks

P = ParamSpec("P")
T = TypeVar("T")

_RECOVERED = Notice(
    "All ranks are back with their variables, in a new process group. Build again whatever held the old one: "
    "subgroups, device meshes, and DDP and FSDP wrappers. A step that was cut off may have left gradients, "
    "and under NCCL weights, that are wrong."
)


class Session:
    """Ranks that stay alive between calls, with their variables and their process group.

    ``Launcher.session()`` makes one. Calls run one at a time, and the policy's timeouts apply to each. A call
    raises JobFailed if a rank raises, and SessionBroken if an earlier one has left the ranks out of step.
    Nothing restarts by itself. In a notebook, ``%load_ext launchlib`` adds ``%%ranks`` to run a cell on them.

    Example:
        >>> with launcher.session() as session:
        ...     session.push(rate=0.5)
        ...     session.execute("import os; rate * int(os.environ['RANK'])")
        [0.0, 0.5]
    """

    def __init__(self, launcher: Describer, connection: Connection | None = None) -> None:
        request = function_request(launcher, "session")
        self._launcher, self._policy = launcher, request.policy
        self._is_synced = bool(request.env.sync)
        self._owns_connection = connection is None
        self._connection = connection or Connection.to_new_controller(access_for(request))
        self._lock = threading.RLock()
        self._live: SessionRanks | None = None
        self._is_closed = False
        self._cells: collections.Counter[str | None] = collections.Counter()
        self._on_collection: Any = None
        try:
            self._launcher = with_nodes(launcher, request, self._connection)
            self.restart()
        except BaseException:
            self.close()
            raise

    @property
    def plan(self) -> Plan:
        """The ``Plan`` by which the current ranks were started."""
        return self._plan

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._plan.world_size

    @property
    def is_usable(self) -> bool:
        """False if it needs ``recover()`` or ``restart()``, or while a rank is busy with an earlier call."""
        with self._lock:
            live = self._live
            return live is not None and not live.is_in_call and live.why_unusable() is None

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Run ``fn(*args, **kwargs)`` on every rank, and return a list of its values by rank.

        A function from a script or a cell sees the variables that ``execute`` and ``push`` have set.
        """
        return self._call(fn, args, kwargs)

    def execute(
        self,
        source: str,
        ranks: Iterable[int] | None = None,
        *,
        timeout: float | None = None,
        on_output: Callable[[Output], object] | None = None,
        render: Callable[[Any], Any] | None = None,
    ) -> list[Any]:
        """Run Python text in the ranks' ``__main__``, and return its last expression's value on each.

        Args:
            source: The text. If it ends in ``;`` or in a statement, the values are None.
            ranks: Those that run it. None means all, as a collective needs.
            timeout: The most seconds that it may take. None means ``Policy.timeout``.
            on_output: Called with each ``Output`` event, in place of showing it.
            render: Called on each rank with the value, to give what comes back in its place.

        Raises:
            JobFailed: A rank raised or died, or the time ran out.
            SessionBroken: The session needs ``recover()`` or ``restart()`` first.
        """
        if not isinstance(source, str):
            raise SpecError(
                f"execute() takes source text, not {type(source).__name__}; for a function, call()"
            )
        attrs.evolve(self._policy, timeout=timeout)  # Refuses a bad one.
        arguments = (source, self._name_a_cell(), render)
        return self._call(
            cells.execute, arguments, {}, ranks, sources.imported_in(source), on_output, timeout
        )

    def show(self, source: str, ranks: Iterable[int] | None = None) -> None:
        """Run the text ``source`` on ``ranks``, by default all, and display the outcome as ``%%ranks`` does.

        That is its output, its last value and its figures. What is equal on several ranks shows once.
        """
        from launchlib.display.cellview import CellOutput, show_values
        from launchlib.rank import rich_output

        ranks = list(ranks) if isinstance(ranks, Iterable) else ranks

        def show_figures() -> None:
            figures = self._call(rich_output.figures, (), {}, ranks)
            for index in range(max(len(own) for own in figures)):
                show_values(dict(own[index] for own in figures if index < len(own)))

        try:
            with contextlib.closing(CellOutput()) as output:
                values = self.execute(source, ranks, on_output=output.take, render=rich_output.value)
        except JobFailed:
            with contextlib.suppress(LaunchError):
                show_figures()  # Or they would turn up under the next cell.
            raise
        show_values(dict(filter(None, values)))
        show_figures()

    def push(self, /, **variables: Any) -> None:
        """Set ``variables`` on every rank, as in ``session.push(rate=0.1)``."""
        self._call(cells.assign, (), variables)

    def pull(self, name: str, ranks: Iterable[int] | None = None) -> list[Any]:
        """Return a list with the value of the variable ``name`` on each of ``ranks``, by default all."""
        return self._call(cells.look_up, (name,), {}, ranks)

    def stacks(self) -> Stacks:
        """Return the ``Stacks`` of where each rank is. Another thread may ask during a call."""
        live = self._live
        return live.job.stacks() if live else Stacks()

    def diagnose(self) -> Diagnosis:
        """Return a ``Diagnosis`` of which rank the others wait for. Another thread may ask during a call."""
        live = self._live
        return live.job.diagnose() if live else diagnose((), {})

    def debug(self, rank: int | None = None) -> None:
        """Open pdb on ``rank``, in the terminal or the notebook.

        After an exception it opens where that was raised, and by default on the rank that raised it.
        """
        live = self._running_ranks()
        is_post_mortem = rank is None and not live.tracker.pauses.waiting
        live.job.debug(live.failed_rank if is_post_mortem else rank)

    def debugger(self, rank: int, *, timeout: float | None = 60) -> Debugger:
        """Stop ``rank`` in pdb, and return a ``Debugger`` through which a program can type to it.

        Raises TimeoutError if the rank has not stopped within ``timeout`` seconds; None waits without limit.
        """
        return self._running_ranks().job.debugger(rank, timeout=timeout)

    def recover(self) -> None:
        """Abort the process groups, which frees the ranks that wait in one, and make a new default group.

        The ranks keep their variables. Raises SessionBroken if only ``restart()`` helps.
        """
        from launchlib.client.calls import Call
        from launchlib.rank.joining import join_anew

        recovery = os.urandom(8).hex()
        with self._lock, jupyter.brief_interrupts():
            live = self._idle_ranks()
            live.abort_groups(recovery)
            watch = Watch(watcher_for_call(self._launcher.echo))
            live.run(Call(join_anew, (recovery,), {}), watch, list(live.hosts))
        if self._launcher.echo:
            Echo().show(_RECOVERED)

    def metrics(self) -> list[Metrics]:
        """Return a ``Metrics`` event for each call of ``log_metrics`` since the ranks were started."""
        live = self._live
        return live.tracker.result.metrics if live else []

    def sync(self) -> list[str]:
        """Send the hosts your edits to the folder of ``EnvSpec(sync=...)``, and return the changed files."""
        with self._lock:
            self._require_open()
            if not self._is_synced:
                raise SpecError("the session has shipped no folder; start it with EnvSpec(sync=...)")
            changed = self._last_job._ask(control.UpdateCopies(job=self._last_job.id))
        if changed is None:
            raise SessionBroken(f"The session's ranks have ended. {RESTART}")
        return changed

    def download(self, pattern: str, to: str | os.PathLike[str]) -> list[Path]:
        """Copy what matches ``pattern`` in the ranks' working folder to the local folder ``to``.

        Returns the paths, as ``Job.download`` does. It also works during a call, and once the session is
        broken or closed.
        """
        return self._last_job.download(pattern, to)

    def restart(self) -> None:
        """Replace the ranks with fresh ones. Their variables are lost."""
        self._dismiss()  # Outside the lock, which ends a call that another thread is stuck in.
        from launchlib.client.calls import Call

        with self._lock:
            self._require_open()
            self._dismiss()
            request = function_request(self._launcher, "session")
            live = self._live = SessionRanks(self._launcher, request, self._connection)
            self._plan, self._last_job = live.plan, live.job
            farewell = control.Close() if self._owns_connection else control.StopJob(job=live.job.id)
            self._on_collection = send_when_dropped(self, self._connection, farewell)
            # It is answered once the process group is ready.
            with jupyter.brief_interrupts():
                live.run(Call(int, (), {}), Watch(watcher_for_call(self._launcher.echo)), list(live.hosts))

    def close(self) -> None:
        """End the ranks, which run their exit hooks. Leaving the ``with`` block does the same."""
        self._is_closed = True
        try:
            self._dismiss()
        finally:
            if self._owns_connection:
                self._connection.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a session cannot be pickled")

    def __repr__(self) -> str:
        return "<Session, closed>" if self._is_closed else f"<Session of {counted(self.world_size, 'rank')}>"

    def _dismiss(self) -> None:
        live, self._live = self._live, None
        if live:
            self._on_collection.detach()
            live.stop()

    def _require_open(self) -> None:
        if self._is_closed:
            raise SessionBroken("The session is closed. Start another with launcher.session().")

    def _running_ranks(self) -> SessionRanks:
        self._require_open()
        if (live := self._live) is None:
            raise SessionBroken(f"The session has no ranks, since its last restart failed. {RESTART}")
        return live

    def _idle_ranks(self) -> SessionRanks:
        if (live := self._running_ranks()).is_in_call:
            raise SpecError("a session cannot be used during one of its calls, as from on_output")
        return live

    def _name_a_cell(self) -> str:
        """Named here, so that the ranks agree even if some have run fewer."""
        cell = jupyter.running_cell()
        self._cells[cell] += 1
        number = self._cells[cell]
        return f"<cell {number}>" if cell is None else cell if number == 1 else f"{cell}#{number}"

    def _call(
        self,
        fn: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        ranks: Iterable[int] | None = None,
        imports: Iterable[str] = (),
        on_output: Callable[[Output], object] | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        from launchlib.client.calls import Call

        call = Call(fn, args, kwargs)
        with self._lock:
            live = self._idle_ranks()
            chosen = _choose(ranks, list(live.hosts))
            # With the group lost, code runs only where the user has asked for it by rank.
            is_rescue = (ranks is not None or fn is cells.look_up) and live.are_idle(chosen)
            if not is_rescue and (why := live.why_unusable()):
                raise SessionBroken(why)
            limits = timeout or self._policy.timeout, self._policy.stall_timeout, self._policy.hang_timeout
            watch = Watch(watcher_for_call(self._launcher.echo), on_output, *limits)
            with jupyter.brief_interrupts():
                live.run(call, watch, chosen, imports)
        return call.values(live.tracker.folder, live.tracker.record.attempt, chosen)


def _choose(ranks: Iterable[int] | None, everyone: list[int]) -> list[int]:
    if ranks is None:
        return everyone
    chosen = list(ranks) if isinstance(ranks, Iterable) else []
    if not chosen or not all(rank in everyone for rank in chosen):
        raise SpecError(f"ranks must list some of {everyone[0]} to {everyone[-1]}, not {chosen or ranks!r}")
    return list(dict.fromkeys(map(int, chosen)))
