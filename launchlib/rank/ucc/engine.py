"""Owns libucc's contexts, teams and requests, and keeps them moving. One lock guards every call to libucc."""

from __future__ import annotations

import atexit
import os
import threading
import time
import uuid
from ctypes import byref, c_int, c_void_p
from typing import Callable

from . import abi
from .library import Library, UccError, timed_out
from .operations import Operation
from .rendezvous import Rendezvous, pause

_IDLE_POLL = 0.05  # a peer may need an answer from UCX while this rank has nothing in flight
_EXIT_GRACE = 2.0


class Context:
    """A UCX worker and the addresses of the ranks that created it together, who all know it by `token`.

    It is used again but never destroyed: libucc would wait for every peer to do so too, with no timeout.
    """

    def __init__(self, token: str, rendezvous: Rendezvous) -> None:
        self.token = token
        self.rendezvous = rendezvous  # libucc keeps pointers to its callbacks
        self.handle = c_void_p()
        self.teams: list[Team] = []
        self.reusable = True


class Team:
    """libucc's side of one process group. Once `failure` is set, its ranks are out of step for good."""

    def __init__(self, context: Context, rendezvous: Rendezvous) -> None:
        self.context, self.rendezvous = context, rendezvous
        self.handle = c_void_p()
        self.failure: str | None = None


class Task:
    """An operation in flight."""

    def __init__(self, team: Team, operation: Operation, timeout: float) -> None:
        self.team, self.operation, self.timeout = team, operation, timeout
        self.requests: list[c_void_p] = []
        self.confirmation: c_void_p | None = None
        self.deadline = float("inf")
        self.done = False
        self.error: Exception | None = None
        self.on_done: Callable[[], None] | None = None

    def start_clock(self) -> None:
        # libucc has a timeout of its own, but a reduction that hits it reports success.
        self.deadline = min(self.deadline, time.monotonic() + self.timeout)

    def __str__(self) -> str:
        return f"{self.operation.name} on rank {self.team.rendezvous.rank} of {self.team.rendezvous.size}"


class Engine:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.exiting = False
        self._pid = os.getpid()
        self._library = Library()
        self._c = self._library.c
        self._contexts: list[Context] = []
        self._tasks: list[Task] = []
        self._abandoned: list[Task] = []  # a request cannot be cancelled, so its memory must stay
        self._next_team_id = 1
        self._last_activity = 0.0
        self._waiters: list[Task] = []
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        atexit.register(self._at_exit)

    # Teams

    def create_team(self, rendezvous: Rendezvous, shared: bool) -> Team:
        self._refuse_fork()
        usable = [c.token for c in self._contexts if c.reusable and (shared or not c.teams)]
        offers = rendezvous.exchange({"usable": usable, "id": self._next_team_id, "new": uuid.uuid4().hex})
        common = [token for token in offers[0]["usable"] if all(token in o["usable"] for o in offers)]
        # libucc would recycle ids, and a new team would then receive what an old one left unread.
        team_id = max(offer["id"] for offer in offers)
        if team_id > abi.MAX_TEAM_ID:
            raise UccError(f"ucc: a process can create only {abi.MAX_TEAM_ID} groups. Keep and reuse them.")
        with self.lock:
            self._next_team_id = team_id + 1
            if common:
                context = next(c for c in self._contexts if c.token == common[0])
            else:
                context = self._create_context(offers[0]["new"], rendezvous)
            team = Team(context, rendezvous)
            try:
                self._connect(team, team_id)
            except BaseException:
                context.reusable = False
                raise
            context.teams.append(team)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="launchlib-ucc", daemon=True)
                self._thread.start()
        return team

    def _create_context(self, token: str, rendezvous: Rendezvous) -> Context:
        context, config = Context(token, rendezvous), c_void_p()
        status = self._c.ucc_context_config_read(self._library.handle, None, byref(config))
        self._library.check(status, "reading the UCC_* variables")
        # By default an idle context ignores 999 of 1000 polls.
        self._c.ucc_context_config_modify(config, None, b"THROTTLE_PROGRESS", b"0")
        params = abi.ContextParams(abi.CONTEXT_FIELD_OOB, oob=rendezvous.oob)
        status = self._c.ucc_context_create(
            self._library.handle, byref(params), config, byref(context.handle)
        )
        self._c.ucc_context_config_release(config)
        self._library.logged_error = False  # not about a transfer
        if status < 0:
            rendezvous.raise_if_failed()
        self._library.check(status, "creating a context")
        self._contexts.append(context)
        return context

    def _connect(self, team: Team, team_id: int) -> None:
        mask = abi.TEAM_FIELD_EP | abi.TEAM_FIELD_EP_RANGE | abi.TEAM_FIELD_OOB | abi.TEAM_FIELD_ID
        params = abi.TeamParams(mask, ep=team.rendezvous.rank, oob=team.rendezvous.oob, id=team_id)
        status = self._c.ucc_team_create_post(
            byref(team.context.handle), 1, byref(params), byref(team.handle)
        )
        self._library.check(status, "creating a team")
        started, status = time.monotonic(), abi.IN_PROGRESS
        while status == abi.IN_PROGRESS:
            pause(started)
            status = self._c.ucc_team_create_test(team.handle)
            self._progress(team.context)
            team.rendezvous.raise_if_failed()
        self._library.check(status, "creating a team")

    def destroy_team(self, team: Team, drain: bool) -> None:
        """Never waits for peers to do the same. `drain` first lets the collectives in flight end."""
        if drain:
            for task in self._collectives():
                if task.team is team:
                    self.wait(task)
        with self.lock:
            if team not in team.context.teams:
                return
            self._fail(team, "the group was destroyed")
            team.context.teams.remove(team)
            if team.context.reusable:
                self._c.ucc_team_destroy(team.handle)
        self._announce()
        self._stop_thread(only_if_unused=True)

    # Tasks

    def post(self, task: Task, in_background: bool) -> None:
        self._refuse_fork()
        team = task.team
        with self.lock:
            if team.failure is not None:
                raise UccError(f"ucc: {task} cannot run, because earlier {team.failure}")
            self._tasks.append(task)
            self._last_activity = time.monotonic()
            try:
                task.requests = [self._prepare(task, args) for args in task.operation.requests]
                if task.operation.needs_confirmation:
                    # Prepared now, as that fixes its place in the order that all ranks share.
                    task.confirmation = self._prepare(task, abi.CollArgs(coll_type=abi.Coll.BARRIER))
                for request in task.requests:
                    self._launch(task, request)
            except BaseException as error:
                self._fail(team, f"{task} could not start: {error!r}")
                raise
        if in_background:
            self._wake.set()

    def _prepare(self, task: Task, args: abi.CollArgs) -> c_void_p:
        request = c_void_p()
        status = self._c.ucc_collective_init(byref(args), byref(request), task.team.handle)
        self._library.logged_error = False  # not about a transfer
        self._library.check(status, str(task))
        return request

    def _launch(self, task: Task, request: c_void_p) -> None:
        if not task.done:
            status = self._c.ucc_collective_post(request)
            self._check_transfers(task.team.context)
            if status < 0:
                self._fail(task.team, f"{task} failed: {self._library.describe(status)}.")

    def wait(self, task: Task, until: float = float("inf")) -> None:
        """Poll in the caller's thread, which saves a hand-over, until the task is done or `until`."""
        self._refuse_fork()
        task.start_clock()
        self._waiters.append(task)
        try:
            while not task.done:
                self.poll()
                if task.done or time.monotonic() > until:
                    break
                pause(self._last_activity)
        finally:
            self._waiters.remove(task)

    def poll(self) -> None:
        with self.lock:
            for context in self._contexts:
                if context.teams:
                    self._progress(context)
            now = time.monotonic()
            for task in self._tasks:
                if not task.done:
                    self._update(task, now)
        self._announce()

    def _progress(self, context: Context) -> None:
        status = self._c.ucc_context_progress(context.handle)
        self._check_transfers(context)
        if status < 0:
            self._fail_context(context, f"libucc reported: {self._library.describe(status)}.")

    def _check_transfers(self, context: Context) -> None:
        if self._library.logged_error:
            self._library.logged_error = False
            self._fail_context(
                context, "a transfer broke: a peer is gone, or the ranks passed tensors of different sizes."
            )

    def _update(self, task: Task, now: float) -> None:
        statuses = [c_int.from_address(request.value or 0).value for request in task.requests]
        if min(statuses, default=abi.OK) < 0:
            self._fail(task.team, f"{task} failed: {self._library.describe(min(statuses))}.")
        elif not any(statuses) and not self._is_held_back(task):
            while task.requests:
                self._c.ucc_collective_finalize(task.requests.pop())
            if task.confirmation is not None:
                task.requests, task.confirmation = [task.confirmation], None
                self._last_activity = now
                return self._launch(task, task.requests[0])
            try:
                task.operation.finish()
            except Exception as error:
                task.error = error
            except BaseException:  # A second attempt would divide an average again.
                task.error = UccError(f"ucc: {task} was interrupted while it stored its result.")
                raise
            finally:
                task.done = True
                self._last_activity = now
        elif now > task.deadline:
            why = f"{timed_out(task, task.timeout)}: a peer is dead, late or in another call."
            self._fail(task.team, why)

    def _is_held_back(self, task: Task) -> bool:
        """As in gloo, a barrier waits for the group's earlier collectives. In libucc it overtakes them."""
        if not task.operation.is_barrier:
            return False
        return task is not next(t for t in self._collectives() if t.team is task.team and not t.done)

    def _fail_context(self, context: Context, reason: str) -> None:
        # libucc does not say which request was hit, so none of them can be trusted.
        context.reusable = False
        for team in context.teams:
            self._fail(team, reason)

    def _fail(self, team: Team, reason: str) -> None:
        team.failure = team.failure or reason
        for task in self._tasks:
            if task.team is team and not task.done:
                team.context.reusable = False
                self._abandoned.append(task)
                named = reason if reason.startswith(str(task)) else f"{task} failed, because {reason}"
                task.error = UccError(f"ucc: {named}")
                task.done = True

    def _announce(self) -> None:
        with self.lock:
            ended = [task for task in self._tasks if task.done]
            if ended:
                self._tasks = [task for task in self._tasks if not task.done]
        for task in ended:
            on_done, task.on_done = task.on_done, None
            if on_done is not None:
                on_done()

    def _collectives(self) -> list[Task]:
        with self.lock:
            return [task for task in self._tasks if not task.operation.is_point_to_point]

    # The progress thread: DDP waits on futures in C++, where nothing else would poll.

    def _run(self) -> None:
        while self._thread is threading.current_thread():
            if self._waiters:
                time.sleep(0.005)
                continue
            self.poll()
            if self._tasks:
                pause(self._last_activity)
            else:
                self._wake.wait(_IDLE_POLL)
                self._wake.clear()

    def _stop_thread(self, only_if_unused: bool) -> None:
        with self.lock:
            if only_if_unused and any(context.teams for context in self._contexts):
                return
            thread, self._thread = self._thread, None
        self._wake.set()
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _refuse_fork(self) -> None:
        if os.getpid() != self._pid:
            raise UccError(
                "ucc: this process was forked from one that had already created a ucc group. "
                "Fork before the first group, or use the 'spawn' start method."
            )

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.exiting = True
            self._stop_thread(only_if_unused=False)
            # Peers may need this rank's share of a collective that it never waited for.
            until = time.monotonic() + _EXIT_GRACE
            for task in self._collectives():
                self.wait(task, until)
        self._library.stop_watching_log()


_engine: Engine | None = None
_engine_lock = threading.Lock()


def get_engine() -> Engine:
    global _engine
    with _engine_lock:
        if _engine is None:
            _engine = Engine()
        return _engine
