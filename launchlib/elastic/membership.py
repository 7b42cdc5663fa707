"""One node's part in a job whose nodes meet in etcd.

The node's controller drives it like this::

    with closing(Membership(elastic, grace=policy.grace, lease=policy.lease, ...)) as membership:
        membership.join()
        while isinstance(step := membership.next_round(), Round):
            # Start the ranks of node step.rank_of(membership.id). Then, whichever comes first:
            #   they all end well          membership.succeeded()
            #   one fails                  membership.failed(cause), stop the rest, membership.stopped()
            #   wait_over() gives a reason stop them, membership.stopped()
            #   the user stops this node   membership.leave(), stop them, membership.stopped()

**Why two attempts never overlap.** A node's etcd lease lasts a little longer than ``lease``, so an outage
shorter than that goes unnoticed. The node counts the same time from *before* its last confirmed refresh
(`Membership.safe_until`), so `wait_over` tells it to stop no later than its key vanishes. The others see the
key vanish and wait that node's ``grace`` and a margin more. The controller's side of the bargain: the ranks
are dead within ``grace`` of `wait_over` returning, and are stopped from ``safe_until`` even if it hangs.
A node that is seen to end loses its key early (`saw_end`), and is given the same grace and margin.

etcd is polled. A watch would wake sooner, but falls silent when its server dies.
"""

from __future__ import annotations

import contextlib
import math
import secrets
import threading
import time
from collections.abc import Callable

import attrs

from launchlib.elastic import protocol
from launchlib.elastic.address import PortReservation, is_loopback, own_address
from launchlib.elastic.client import Client, EtcdError, Snapshot
from launchlib.elastic.protocol import (
    NODES,
    RECORD,
    REPORTS,
    MemberReport,
    Node,
    Outcome,
    Round,
    SharedRecord,
    View,
)
from launchlib.elastic.rules import Decision, Done, GiveUp, Rules, Start, Wait, show
from launchlib.errors import LaunchError, SpecError
from launchlib.spec.elastic import Elastic

_POLL = 0.1
_POLL_PER_NODE = 0.01  # Large jobs poll more slowly, which keeps etcd at about 100 reads a second.
_MAX_POLL = 1.0
_LAST_WRITES = 10  # A closing node gives up after this many, should others keep changing the job.


class Membership:
    """Blocking and thread-safe. Its own thread does all talking to etcd; reporting methods return at once.

    ``lease``, ``grace`` and ``restarts`` are those of the `Policy`. ``log`` is given a line whenever the
    situation changes, such as ``not ready: ...`` or ``ready with hosts [...]``; it must not block.
    ``post`` is the port of the node's `lookout.Post`.
    """

    def __init__(
        self,
        elastic: Elastic,
        *,
        lease: float,
        grace: float,
        restarts: int,
        slots: int,
        gpus: int,
        name: str,
        log: Callable[[str], object],
        post: int = 0,
    ) -> None:
        assert elastic.etcd and elastic.job_id
        self.id = f"{name}#{secrets.token_hex(6)}:{post}"
        self._elastic, self._job_id, self._log = elastic, elastic.job_id, log
        # Patience is each node's own affair: one that gives up must not use up the job id.
        self._rules = attrs.evolve(Rules.elastic(elastic, restarts), wait=None)
        upkeep = protocol.Upkeep.of(lease)
        self._refresh_every, self._ttl = upkeep.refresh_every, upkeep.ttl
        self._client = Client(elastic.etcd, protocol.folder(self._job_id), upkeep.request_timeout)
        self._thread = threading.Thread(target=self._run, name="launchlib-etcd", daemon=True)
        self._wake = threading.Event()

        # Only for the thread.
        self._lease = 0
        self._refreshed = -math.inf
        self._epoch = (0, 0.0)  # The record's revision, and when it was first seen.
        self._last_line = ""

        self._changed = threading.Condition()  # Guards everything below.
        self._port = PortReservation()
        self._node = Node(self.id, name, elastic.address or "", slots, gpus, 0, grace)
        self._record: SharedRecord | None = None
        self._safe_until = -math.inf
        self._short_since: float | None = None
        self._verdict: Done | GiveUp | None = None
        self._held: Round | None = None  # Handed to the controller, and not yet acknowledged.
        self._over: str | None = None  # Why that round must stop.
        self._report: MemberReport | None = None
        self._outage: EtcdError | None = None
        self._error: Exception | None = None
        self._ended: set[str] = set()
        self._closed = False

    @property
    def safe_until(self) -> float:
        """When, by `time.monotonic`, the ranks must be told to stop. Each refresh moves it on."""
        return self._safe_until

    def join(self) -> None:
        """Register this node, trying for about one lease. `close` ends the wait.

        Raises `SpecError` for a finished id or settings that differ from the job's, and `HostError` if etcd
        cannot be reached or refuses this node.
        """
        with self._changed:
            if not self._closed:
                self._thread.start()
            self._changed.wait_for(lambda: self._record or self._error or self._closed)
            if self._error:
                raise self._error

    def next_round(self, timeout: float | None = None) -> Round | Done | GiveUp | None:
        """Wait for a round with this node in it, or for the job's end. A spare waits here too.

        A `Round` must be answered by `succeeded` or `stopped`, even if its ranks never start. Its master port
        is free from this moment. None means a timeout, or that `leave` or `close` was called.
        When ``Elastic.wait`` runs out, this gives a short `GiveUp`, or raises `HostError` if etcd is away.
        """
        with self._changed:
            if self._held is not None:
                raise RuntimeError("call succeeded() or stopped() before asking for another round")
            self._changed.wait_for(
                lambda: self._verdict or self._error or self._node.leaving or self._offer(), timeout
            )
            if self._verdict:
                return self._verdict
            if self._error:
                raise self._error
            if offer := self._offer():
                self._held, self._over = offer, None
                self._port.release()
            return offer

    def wait_over(self, timeout: float | None = None) -> str | None:
        """Wait until the ranks must stop, and say why. None means a timeout, or that no round is held.

        It keeps its own time, so it returns by `safe_until` even while a request to etcd hangs.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._changed:
            held = self._held
            while held is not None and self._held is held:
                self._check_deadline()
                now = time.monotonic()
                if self._over or now >= deadline:
                    return self._over
                self._changed.wait(min(deadline, self._safe_until) - now)
            return None

    def succeeded(self) -> None:
        """This node's ranks all ended well by themselves. An exit 0 after a request to stop is not that."""
        with self._changed:
            self._say("succeeded", overrule=True)
            self.stopped()

    def failed(self, cause: str) -> None:
        """A rank failed, or could not start. Call this at once, before stopping the others."""
        with self._changed:
            if self._over is None:  # Otherwise the failure follows from the stop.
                self._say("failed", protocol.shorten(cause))

    def leave(self) -> None:
        """This node is going. Call this before stopping its ranks, or its peers' crashes cost a restart."""
        with self._changed:
            self._node = attrs.evolve(self._node, leaving=True)
            self._say("left", overrule=True)

    def stopped(self) -> None:
        """None of this node's ranks runs any more."""
        with self._changed:
            self._say("stopped" if self._over else "left")
            if self._held is not None and self._report is not None:
                self._held = None
                self._acknowledge(self._report)

    def saw_end(self, node: str) -> None:
        """That node's controller has certainly ended. Its id never comes back."""
        with self._changed:
            self._ended.add(node)
        self._wake.set()

    def close(self) -> None:
        """Send the last report, give up the lease and end the thread. Takes a few request limits at worst.

        If a round is still held, the lease is left to run out, as for a node that was killed.
        """
        with self._changed:
            self._closed = True
            self._over = self._over or "this node is leaving"
            self.leave()
        if self._thread.ident is not None:
            self._thread.join()
        self._port.release()
        self._client.close()

    # The lock is held in these.

    def _unanswered(self) -> Round | None:
        """The running round, if this node is in it and has not taken it up."""
        current = self._record.round if self._record else None
        if current is None or self._held or (self._report and self._report.attempt == current.attempt):
            return None
        return current if any(member.id == self.id for member in current.members) else None

    def _offer(self) -> Round | None:
        fit = not self._node.leaving and time.monotonic() < self._safe_until
        return self._unanswered() if fit and self._record and not self._record.over else None

    def _say(self, outcome: Outcome, cause: str = "", *, overrule: bool = False) -> None:
        if self._held and (overrule or not self._report or self._report.attempt != self._held.attempt):
            self._report = MemberReport(self._held.attempt, outcome, cause)
        self._wake.set()
        self._changed.notify_all()

    def _acknowledge(self, report: MemberReport) -> None:
        self._report = attrs.evolve(report, gone=True)
        if not self._closed:
            self._node = attrs.evolve(self._node, port=self._port.renew())

    def _check_deadline(self) -> None:
        if time.monotonic() >= self._safe_until:
            self._cut_off()

    def _cut_off(self) -> None:
        if self._held and self._over is None:
            self._over = f"this node could not renew its etcd lease of {self._ttl} s"
            self._say("cut off")

    # The thread runs these.

    def _run(self) -> None:
        began = time.monotonic()
        try:
            while not self._closed and self._verdict is None:
                self._wake.clear()
                try:
                    pause = self._sync()
                except EtcdError as error:
                    if self._record is None and (error.refused or time.monotonic() > began + self._ttl):
                        raise
                    if self._outage is None:
                        self._tell(f"etcd is unavailable; trying again. {error}")
                    self._outage, pause = error, _POLL
                self._check_patience()
                self._wake.wait(pause)
        except Exception as error:  # Handed to the controller, which must not wait on a dead thread.
            with self._changed:
                self._error, self._over = error, self._over or str(error)
                self._changed.notify_all()
        self._sign_off()

    def _sign_off(self) -> None:
        with self._changed:
            self._node = attrs.evolve(self._node, leaving=True)
        with contextlib.suppress(LaunchError):  # Then the lease runs out, which is slower and just as safe.
            if self._record and not self._record.finished and self._error is None:
                for _ in range(_LAST_WRITES):
                    if self._sync():
                        break
            if self._lease and self._held is None:
                self._client.revoke(self._lease)

    def _sync(self) -> float:
        """Read the job, and make the one write that is due, if any. Returns the pause before the next."""
        now = time.monotonic()
        if self._lease and now >= self._refreshed + self._refresh_every:
            if self._client.refresh(self._lease):
                self._refreshed = now
            else:
                self._lease = 0
        snapshot = self._client.read()
        view = protocol.decode(self._job_id, snapshot)
        record = self._admit(snapshot, view)
        if record is None:
            return 0
        if self._outage:
            self._outage = None
            self._tell("etcd is available again")
        self._announce(record)
        self._observe(record, view)
        if not record.finished and (self._publish(record, view) or self._remove_ended(view)):
            return 0
        now = self._job_clock(snapshot, record)
        after, decision = protocol.advance(record, view.nodes, view.reports, now)
        if after != record:
            value = protocol.encode(attrs.evolve(after, now=now))
            self._client.swap(snapshot, RECORD, value, clear=None if after.round else REPORTS)
            return 0
        self._conclude(decision)
        return min(max(_POLL, _POLL_PER_NODE * len(view.nodes)), _MAX_POLL, self._refresh_every)

    def _admit(self, snapshot: Snapshot, view: View) -> SharedRecord | None:
        """The record, if this node fits it. None after an attempt to create it."""
        record, new = view.record, not self._node.port
        if new:
            abandoned = record and record.rules != self._rules and record.state.attempt < 0 and not view.nodes
            if record is None or abandoned:
                self._client.swap(snapshot, RECORD, protocol.encode(SharedRecord(self._rules)))
                return None
        if record is None:
            raise LaunchError(f"job {self._job_id!r} was deleted from etcd; start it again on every node")
        protocol.check_fit(self._job_id, record, self._rules, joining=new)
        if new:
            address = self._elastic.address or own_address(self._client.endpoint)
            with self._changed:
                self._node = attrs.evolve(self._node, address=address, port=self._port.renew())
        if self._elastic.address is None and is_loopback(self._node.address):
            remote = [node.id for node in view.nodes.values() if not is_loopback(node.address)]
            if remote:
                raise SpecError(
                    f"hosts {show(remote)} cannot reach this node at {self._node.address}; "
                    "give Elastic(address=...), or name etcd by an address that is not loopback"
                )
        return record

    def _announce(self, record: SharedRecord) -> None:
        if record.round and not record.over and (not self._record or self._record.round != record.round):
            state = record.state
            self._short_since = None
            if self.id in state.members:
                self._tell(str(Start(state.attempt, state.members)))
            else:
                self._tell(f"standing by while hosts {show(state.members)} train")

    def _observe(self, record: SharedRecord, view: View) -> None:
        with self._changed:
            self._check_deadline()  # A late refresh does not undo a deadline that has passed.
            if self.id in view.nodes:
                # Trusted only now: a leader that has lost its quorum still answers refreshes for a while.
                self._safe_until = self._refreshed + self._ttl
            else:
                self._safe_until = -math.inf
                self._cut_off()
            if self._record or self.id in view.nodes or record.finished:
                self._record = record
            if self._held:
                self._over = self._over or record.over
            elif (record.over or self._node.leaving) and (missed := self._unanswered()):
                self._acknowledge(MemberReport(missed.attempt, "stopped" if record.over else "left"))
            self._changed.notify_all()

    def _publish(self, record: SharedRecord, view: View) -> bool:
        """Make etcd agree with this node. One write, so an acknowledgement never comes without a new port."""
        with self._changed:
            node, report, held = self._node, self._report, self._held
        writes = {}
        current = record.round.attempt if record.round else None
        if report and report.attempt == current and view.reports.get(self.id) != report:
            writes[f"{REPORTS}/{self.id}"] = (protocol.encode(report), 0)
        # Coming back tells the others that no ranks are left. An expired key must vanish first.
        stored = view.nodes.get(self.id)
        if stored != node and (self._lease if stored else held is None):
            if not self._lease:
                asked = time.monotonic()
                self._lease, self._refreshed = self._client.grant(self._ttl), asked
            writes[f"{NODES}/{self.id}"] = (protocol.encode(node), self._lease)
        if writes:
            self._client.put(writes)
        return bool(writes)

    def _remove_ended(self, view: View) -> bool:
        with self._changed:
            ended = self._ended & view.nodes.keys()
        for node in ended:
            self._client.delete(f"{NODES}/{node}")
        return bool(ended)

    def _job_clock(self, snapshot: Snapshot, record: SharedRecord) -> float:
        revision = snapshot.entries[RECORD].modified
        if revision != self._epoch[0]:
            self._epoch = (revision, time.monotonic())
        return record.now + time.monotonic() - self._epoch[1]

    def _conclude(self, decision: Decision) -> None:
        short = isinstance(decision, Wait) and decision.short
        self._short_since = (self._short_since or time.monotonic()) if short else None
        if isinstance(decision, Done | GiveUp):
            self._end(decision)
        elif isinstance(decision, Wait) and decision.reason and not (short and self._node.leaving):
            self._tell(decision.reason)

    def _check_patience(self) -> None:
        if self._outage and self._held is None:
            self._short_since = self._short_since or time.monotonic()
        wait = self._elastic.wait
        if wait is None or self._short_since is None or time.monotonic() < self._short_since + wait:
            return
        if self._outage:
            raise self._outage
        if self._record:
            self._end(attrs.evolve(self._rules, wait=wait).too_few(self._record.state))

    def _end(self, verdict: Done | GiveUp) -> None:
        with self._changed:
            self._verdict = self._verdict or verdict
            self._changed.notify_all()

    def _tell(self, line: str) -> None:
        if line != self._last_line:
            self._last_line = line
            self._log(line)
