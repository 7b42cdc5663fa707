"""What nodes store in etcd, and the pure step by which any of them moves the job on.

Under ``/launchlib/<job id, percent-encoded>/``, each as JSON with a format version:

``job``
    The `SharedRecord`. There is no leader: whoever sees that `advance` changes it swaps it, provided that
    nothing in the folder was written meanwhile. Nodes act only on what they read back.
``nodes/<id>``
    A `Node`, under that node's lease. A node whose key has vanished puts it back only once it has no ranks.
    A node that has seen another's end removes that one's key.
``reports/<id>``
    A `MemberReport` on the running round. It has no lease, so that it outlives a node that leaves in order.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import quote

import attrs

from launchlib.elastic.client import Snapshot
from launchlib.elastic.rules import Decision, Rules, Start, State, Stop, Wait, label, show
from launchlib.errors import SpecError

FORMAT = 1
RECORD, NODES, REPORTS = "job", "nodes", "reports"
FENCE_MARGIN = 2.0  # Seconds on top of a node's grace, for it to react and for SIGKILL to take effect.

Outcome = Literal["succeeded", "failed", "stopped", "left", "cut off"]


@attrs.frozen
class Upkeep:
    """How a node keeps its etcd lease, so that an outage shorter than ``Policy.lease`` goes unnoticed."""

    refresh_every: float
    request_timeout: float
    ttl: int

    @classmethod
    def of(cls, lease: float) -> Upkeep:
        refresh_every, timeout = min(lease / 10, 1.0), min(max(lease / 10, 1.0), 3.0)
        # An outage may begin just before a refresh is due, and end just after a request was lost.
        return cls(refresh_every, timeout, math.ceil(lease + refresh_every + timeout + 0.5))


@attrs.frozen
class Node:
    """``id`` is new in every process; ``name`` need not be unique. ``port`` is held for the next round."""

    id: str
    name: str
    address: str
    slots: int
    gpus: int
    port: int
    grace: float
    leaving: bool = False

    @property
    def post(self) -> int:
        """The port where it can be watched, or 0. It ends the id, since 0.1.0 would refuse a new field."""
        return int(self.id.rpartition("#")[2].partition(":")[2] or 0)


@attrs.frozen
class Round:
    """One attempt, the same on every node. ``members`` is in node-rank order."""

    attempt: int
    members: tuple[Node, ...]

    @property
    def master_port(self) -> int:
        return self.members[0].port

    def rank_of(self, node_id: str) -> int:
        return [member.id for member in self.members].index(node_id)


@attrs.frozen
class MemberReport:
    """A member's word on a round. ``gone`` is its acknowledgement that its ranks no longer run."""

    attempt: int
    outcome: Outcome
    cause: str = ""
    gone: bool = False


@attrs.frozen
class SharedRecord:
    """The job. Its times are on a clock of its own, as the nodes' clocks need not agree.

    ``now`` is that clock at the last write. A reader adds the time since it first saw the write, so
    the clock can lag but never run ahead, and no fence is ever cut short.
    """

    rules: Rules
    state: State = attrs.Factory(State)
    now: float = 0.0
    round: Round | None = None  # From its start until every member's ranks are accounted for.
    over: str | None = None  # Why that round must stop.
    healthy: bool = False  # It was told to stop before anything failed.
    lost: tuple[str, ...] = ()  # Its members whose lease ran out before they acknowledged.

    @property
    def finished(self) -> bool:
        return self.state.phase in ("done", "failed")


@attrs.frozen
class View:
    """A job's folder, decoded. Nodes and reports are oldest first."""

    record: SharedRecord | None
    nodes: Mapping[str, Node]
    reports: Mapping[str, MemberReport]


def folder(job_id: str) -> str:
    return "/launchlib/" + quote(job_id, safe="")


def encode(value: Node | MemberReport | SharedRecord) -> bytes:
    return json.dumps({"format": FORMAT, **attrs.asdict(value)}).encode()


def decode(job_id: str, snapshot: Snapshot) -> View:
    record, nodes, reports = None, {}, {}
    for key, entry in snapshot.entries.items():
        kind, _, node = key.partition("/")
        try:
            data = json.loads(entry.value)
            if (found := data.pop("format")) != FORMAT:
                raise ValueError(f"it has format {found}, and this launchlib reads format {FORMAT}")
            if kind == NODES:
                nodes[node] = Node(**data)
            elif kind == REPORTS:
                reports[node] = MemberReport(**data)
            else:
                record = _record(data)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise SpecError(
                f"cannot read {folder(job_id)}/{key} in etcd ({error}); "
                "run the same launchlib version on every node, or choose another job_id"
            ) from None
    return View(record, nodes, reports)


def _record(data: dict[str, Any]) -> SharedRecord:
    if current := data["round"]:
        data["round"] = Round(current["attempt"], tuple(Node(**node) for node in current["members"]))
    data.update(rules=Rules(**data["rules"]), state=State.from_dict(data["state"]), lost=tuple(data["lost"]))
    return SharedRecord(**data)


def check_fit(job_id: str, record: SharedRecord, rules: Rules, *, joining: bool) -> None:
    """Refuse a node that comes too late, or with other settings than the job's."""
    if joining and record.finished:
        how = "succeeded" if record.state.phase == "done" else "failed"
        raise SpecError(
            f"job {job_id!r} has already finished (it {how}); choose a new job_id, "
            f"or free this one with: etcdctl del --prefix {folder(job_id)}/"
        )
    if record.rules != rules:
        raise SpecError(
            f"job {job_id!r} runs with {_settings(record.rules)}, but this node asks for {_settings(rules)}; "
            "give every node the same, or choose another job_id"
        )


def _settings(rules: Rules) -> str:
    nodes = rules.min_nodes if rules.min_nodes == rules.max_nodes else f"{rules.min_nodes}:{rules.max_nodes}"
    return f"nodes={nodes}, settle={rules.settle:g}, restarts={rules.restarts}"


def advance(
    record: SharedRecord, nodes: Mapping[str, Node], reports: Mapping[str, MemberReport], now: float
) -> tuple[SharedRecord, Decision]:
    """The next record, equal to this one if there is nothing to do. ``now`` is on the job's clock."""
    if record.round is not None:
        reports = {node: report for node, report in reports.items() if report.attempt == record.round.attempt}
        return _watch_round(record, record.round, nodes, reports, now)
    state = record.state
    for node, _ in state.fences:
        if node in nodes:
            state = state.unfence(node)
    state, decision = record.rules.decide(state, _usable(nodes), now)
    if isinstance(decision, Start):
        members = tuple(nodes[node] for node in decision.members)
        record = attrs.evolve(record, round=Round(decision.attempt, members))
    return attrs.evolve(record, state=state), decision


def _usable(nodes: Mapping[str, Node]) -> list[str]:
    return [node.id for node in nodes.values() if not node.leaving]


def _watch_round(
    record: SharedRecord,
    current: Round,
    nodes: Mapping[str, Node],
    reports: Mapping[str, MemberReport],
    now: float,
) -> tuple[SharedRecord, Decision]:
    busy = [node for node in current.members if not (node.id in reports and reports[node.id].gone)]
    for node in busy:
        if node.id not in nodes and node.id not in record.lost:
            # It has ended, or its own deadline has passed with its lease: its ranks are being stopped.
            state = record.state.fence(node.id, now + node.grace + FENCE_MARGIN)
            record = attrs.evolve(record, state=state, lost=(*record.lost, node.id))
    if not any(node.id in nodes for node in busy):
        return _close_round(record, reports, now), Wait()
    if record.over is None:
        record = attrs.evolve(record, over=_departure(record, reports) or _failure(reports)[1])
    if record.over is not None:
        return record, Wait(f"stopping: {record.over}")
    if reports:  # Some members have succeeded. Growing now would throw their work away.
        return record, Wait()
    state, decision = record.rules.decide(record.state, _usable(nodes), now)
    if isinstance(decision, Stop):
        return attrs.evolve(record, state=state, over=decision.reason, healthy=True), Wait()
    return attrs.evolve(record, state=state), decision


def _close_round(record: SharedRecord, reports: Mapping[str, MemberReport], now: float) -> SharedRecord:
    rules, state = record.rules, record.state
    if all(node in reports and reports[node].outcome == "succeeded" for node in state.members):
        return SharedRecord(rules, rules.succeeded(state), record.now)
    departure = _departure(record, reports)
    blame, failure = (None, None) if record.healthy else _failure(reports)
    cause = departure or failure or record.over or "it was stopped"
    state = rules.ended(state, now, cause, failed=bool(failure), blame=blame, lost=bool(departure))
    # Every node reads the record all the time, so only the first and the latest causes stay in full.
    old = [attrs.evolve(ended, cause=shorten(ended.cause, 200)) for ended in state.history[1:-10]]
    history = (state.history[0], *old, *state.history[1 + len(old) :])
    return SharedRecord(rules, attrs.evolve(state, history=history), record.now)


def shorten(cause: str, limit: int = 2000) -> str:
    """Keep both ends: the first says which rank failed, and the last why."""
    half = (limit - len(" [...] ")) // 2
    return cause if len(cause) <= limit else f"{cause[:half]} [...] {cause[-half:]}"


def _departure(record: SharedRecord, reports: Mapping[str, MemberReport]) -> str | None:
    if record.lost:
        return f"hosts {show(record.lost)} were lost"
    for outcome, words in (("left", "left"), ("cut off", "were cut off from etcd")):
        if nodes := [node for node, report in reports.items() if report.outcome == outcome]:
            return f"hosts {show(nodes)} {words}"
    return None


def _failure(reports: Mapping[str, MemberReport]) -> tuple[str | None, str | None]:
    """The node that reported a failure first, and what it said."""
    for node, report in reports.items():
        if report.outcome == "failed":
            return node, f"{label(node)} failed: {report.cause}"
    return None, None
