"""Jobs that share a cluster, each on slots of its own."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import attrs

from launchlib.client.connection import Connection
from launchlib.client.job import ASKED_TO_STOP, Job
from launchlib.client.result import Result
from launchlib.client.starter import Describer, Hold, Runnable, Starter, function_request
from launchlib.display.echo import Echo
from launchlib.display.progress import Progress
from launchlib.errors import HostError, LaunchError, SpecError
from launchlib.planning.request import Request
from launchlib.protocol import control
from launchlib.spec.hosts import HostSet
from launchlib.spec.ranges import counted, fold_names
from launchlib.spec.role import Work
from launchlib.spec.slots import SELECTORS, PoolSpec

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


class Pool:
    """Runs many jobs side by side on one cluster, as for a sweep.

    ``Cluster.pool(ranks)`` makes one, and it lasts as long as that cluster. Each job waits for so many free
    slots, and sees only their GPUs. It can be used from several threads.

    Example:
        >>> with launcher.connect() as cluster:
        ...     cluster.pool(ranks=1).map(abs, [-1, -2, -3])
        [[1], [2], [3]]
    """

    def __init__(self, launcher: Describer, connection: Connection, hold: Hold, ranks: int) -> None:
        hold.require_open()
        request = function_request(launcher, "call")
        request.hosts.spread(ranks)  # Refuses a bad number.
        if request.elastic or request.hosts.share:
            raise SpecError("a pool needs one caller for all its hosts, and no Elastic; name the hosts")
        stocks, missed = connection.ask(control.TakeStock(request=request))
        self._spec = spec = PoolSpec(ranks, stocks)
        if spec.count() < ranks and missed:
            raise HostError(missed)
        if spec.count() < ranks:
            raise SpecError(f"{ranks} ranks can never fit the cluster's {counted(spec.count(), 'slot')}")
        for text in _doubts(spec, missed):
            warnings.warn(f"launchlib: {text}", RuntimeWarning, stacklevel=3)
        pooled = _Pooled(launcher, request.hosts._holding(stock.host for stock in stocks), spec)
        self._starter = Starter(pooled, connection, hold)
        self._quiet_starter, self._echo = Starter(pooled.replace(echo=False), connection, hold), launcher.echo

    @property
    def size(self) -> int:
        """How many jobs can run at once."""
        return self._spec.count() // self._spec.ranks

    def run(self, command: Runnable, *, check: bool = True, name: str | None = None) -> Result:
        """Wait for free slots, run ``command`` on them and return its ``Result``, as ``Launcher.run`` does.

        With ``check``, a job that fails raises JobFailed. ``name`` is for ``Job.attach``.
        """
        return self._starter.run(command, check=check, name=name)

    def start(self, command: Runnable, *, name: str | None = None) -> Job:
        """Queue ``command`` and return its ``Job``, which is ``"waiting"`` until enough slots are free.

        ``name`` is for ``Job.attach``. The job cannot be detached.
        """
        return self._starter.start(command, name=name)

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Wait for free slots, run ``fn(*args, **kwargs)`` on them, and return its values by rank."""
        return self._starter.call(fn, *args, **kwargs)

    def map(self, fn: Callable[[Item], Any], items: Iterable[Item], *, check: bool = True) -> list[Any]:
        """Run ``fn(item)`` as a job for each of ``items``. A job that fails stops no other.

        Returns:
            For each item, in their order, a list of its job's values by rank, or else that job's error.

        Raises:
            LaunchError: With ``check``, the first item's that failed, once all have ended. Its ``outcomes``
                has the whole list.
        """
        if not callable(fn):
            raise SpecError(f"map() takes a function of one item, not {type(fn).__name__}")
        trials = [functools.partial(fn, item) for item in items]
        with Progress(len(trials), None if self._echo else False) as progress:
            outcomes = _Sweep(self._quiet_starter, progress).run(trials, self.size)
        failed = [(index, one) for index, one in enumerate(outcomes) if isinstance(one, LaunchError)]
        if check and failed:
            index, error = failed[0]
            error.outcomes = outcomes
            sequel = f"This was item {index}; {len(failed)} of {len(trials)} failed. See .outcomes for all."
            error.args = (f"{error}\n{sequel}",)
            raise error
        return outcomes

    def __repr__(self) -> str:
        return f"<Pool for {counted(self.size, 'job')} of {counted(self._spec.ranks, 'rank')} at once>"


def _doubts(spec: PoolSpec, missed: dict[str, str]) -> Iterable[str]:
    if missed:
        yield f"the pool does without some hosts.\n{HostError(missed)}"
    bare = [stock.host.name for stock in spec.stocks if not stock.gpus]
    if 0 < len(bare) < len(spec.stocks):
        yield f"the pool's jobs on {fold_names(bare)} will have no GPU, unlike those on its other hosts"


@attrs.frozen
class _Pooled:
    """A launcher whose requests are for the pool."""

    _launcher: Describer
    _hosts: HostSet
    _spec: PoolSpec

    @property
    def hosts(self) -> HostSet:
        return self._hosts

    @property
    def log_dir(self) -> str | None:
        return self._launcher.log_dir

    @property
    def echo(self) -> bool:
        return self._launcher.echo

    def replace(self, **changes: Any) -> _Pooled:
        return attrs.evolve(self, launcher=self._launcher.replace(**changes))

    def _request(self, work: Work, **changes: Any) -> Request:
        # A command that counts its ranks is measured against one job's slots, not the whole cluster's.
        sample = self._hosts._holding(self._spec.hosts_for(self._spec.choose(())))
        request = self._launcher._request(work, hosts=sample, **changes)
        if request.hosts != sample or any(role.per_host and not role.service for role in request.roles):
            raise SpecError(
                f"the pool gives each job {counted(self._spec.ranks, 'rank')}; leave the count out"
            )
        if chosen := [name for role in request.roles for name in SELECTORS if name in role.command.env]:
            raise SpecError(f"the pool sets {chosen[0]} for each job; leave it out of the command")
        return attrs.evolve(request, hosts=self._hosts, pool=self._spec)


class _Sweep:
    """Starts a trial only as another ends, so that thousands cost no more than a few."""

    def __init__(self, starter: Starter, progress: Progress) -> None:
        self._starter, self._progress = starter, progress
        self._lock = threading.Lock()
        self._running: set[Job] = set()
        self._failed = 0
        self._is_called_off = False

    def run(self, trials: list[functools.partial[Any]], at_once: int) -> list[Any]:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(at_once, thread_name_prefix="launchlib-map") as threads:
            try:
                return list(threads.map(self._try, range(len(trials)), trials))
            except KeyboardInterrupt:
                self._let_trials_leave()
                raise
            finally:
                for job in self._call_off():
                    job._send_stop()

    def _call_off(self) -> list[Job]:
        with self._lock:
            self._is_called_off = True
            return list(self._running)

    def _let_trials_leave(self) -> None:
        """Those that call ``should_stop``, and until the next interrupt."""
        leaving = []
        for job in sorted(self._call_off(), key=lambda job: job.state != "waiting"):  # Or they get the slots.
            if job._heeds_interrupt():
                leaving.append(job)
            else:
                job._send_stop()
        if leaving:
            Echo().show(ASKED_TO_STOP)
        for job in leaving:
            job.wait(check=False)

    def _try(self, index: int, trial: functools.partial[Any]) -> Any:
        from launchlib.client.calls import name_of

        outcome: Any = None
        try:
            if not self._is_called_off:
                outcome = self._see_through(trial, f"{name_of(trial).rpartition('.')[2][:80]}[{index}]")
        except LaunchError as error:
            outcome = error
        with self._lock:
            self._failed += isinstance(outcome, LaunchError)
            self._progress.done += 1
            self._show()
        return outcome

    def _see_through(self, trial: Runnable, name: str) -> list[Any] | None:
        with self._starter.start(trial, name=name) as job:
            with self._lock:
                if self._is_called_off:
                    return None
                self._running.add(job)
                self._show()
            try:
                return job.wait().values
            finally:
                with self._lock:
                    self._running.discard(job)

    def _show(self) -> None:
        running = sum(job.state != "waiting" for job in self._running)
        self._progress.show(f"{running} running" + (f", {self._failed} failed" if self._failed else ""))
