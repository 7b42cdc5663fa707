"""Reads a rank's record of its collectives: torch's flight recorders, which are private, and that of UCC."""

from __future__ import annotations

import contextlib
import pickle
import sys
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator, TypeVar

    from ..protocol.shapes import CollectiveRow

    Entry = dict[str, Any]
    T = TypeVar("T")

# gloo's, NCCL's, and that of nccl2, which is what "nccl" means in torch 2.16.
_RECORDERS: tuple[tuple[str, dict[str, str]], ...] = (
    ("_dump_fr_trace", {}),
    ("_dump_nccl_trace", {}),
    ("_dump_fr_trace", {"backend": "nccl2"}),
)
_EARLIER, _STARTS = 4, 1000
_CLOSING_SECONDS = 10.0


class Recorder:
    """A whole dump takes tens of milliseconds, and one of the counters alone a tenth of one."""

    def __init__(self, c10d: Any) -> None:
        self.since = 0  # torch also keeps the entries of earlier groups, under the same names.
        self._c10d = c10d
        self._counters: dict[object, tuple[int, int]] = {}
        self._idle: set[object] = set()  # Groups, with counters at which they had nothing open.
        self._asked = 0
        self._reading = threading.Lock()

    def close(self) -> None:
        """Python aborts if it ends while another thread is inside torch, if only to free a group."""
        self._reading.acquire(timeout=_CLOSING_SECONDS)

    def longest_wait(self) -> float:
        """The age of the oldest open collective. It may be 0 for one that began since this was last asked."""
        return self._read(self._longest_wait) or 0.0

    def collectives(self) -> list[CollectiveRow]:
        """For each group and backend, the oldest that is open, or else the last."""
        return self._read(self._collectives) or []

    def _read(self, question: Callable[[], T]) -> T | None:
        if not self._reading.acquire(blocking=False):
            return None
        try:
            return question()
        except Exception:
            return None
        finally:
            self._reading.release()

    def _longest_wait(self) -> float:
        asked, self._asked = self._asked, time.time_ns()
        before, self._counters = self._counters, _counters()
        # A group that has completed something has not waited for long. A new one may have.
        halted = {(key, now) for key, now in self._counters.items() if before.get(key, now)[1] == now[1]}
        entries = self._entries(not (self._counters and halted <= self._idle), includeStackTraces=False)
        begun = min((entry["time_created_ns"] for entry in entries if _is_open(entry)), default=None)
        if begun is None or begun > asked:
            self._idle = {*halted.intersection(before.items())}
        return 0.0 if begun is None else (time.time_ns() - begun) / 1e9

    def _collectives(self) -> list[CollectiveRow]:
        world, everyone = self._c10d._world, self._c10d.get_world_size()
        groups: dict[str, CollectiveRow] = {}
        for group, name in list(world.pg_names.items()):
            members = sorted(world.pg_group_ranks.get(group, ()))
            members = members if len(members) < everyone else []
            groups[str(name)] = {"group": str(name), "members": members, "rank": self._c10d.get_rank()}
        with _without_importing_inductor():
            entries = sorted(self._entries(), key=lambda entry: entry["time_created_ns"])
        histories: dict[tuple[str, str], list[Entry]] = {}
        for entry in entries:
            key = entry["process_group"][0], entry["profiling_name"].partition(":")[0]
            if key[0] in groups:
                histories.setdefault(key, []).append(entry)
        now, to_monotonic = time.time_ns(), time.monotonic() - time.time()
        oldest = entries[-_STARTS:][0]["time_created_ns"] if entries else 0
        used = {name for name, _ in histories}
        rows = [{**row, "age": 0.0} for name, row in groups.items() if name not in used]
        for (name, backend), history in histories.items():
            place = next((index for index, one in enumerate(history) if _is_open(one)), len(history) - 1)
            *earlier, row = (_row(one, now) for one in history[max(0, place - _EARLIER) : place + 1])
            starts = [
                (one["collective_seq_id"], round(one["time_created_ns"] / 1e9 + to_monotonic, 3))
                for one in history
                if one["time_created_ns"] >= oldest and not one.get("is_p2p")
            ]
            rows.append({**groups[name], **row, "backend": backend, "earlier": earlier, "starts": starts})
        return sorted(rows, key=lambda row: -row["age"])

    def _entries(self, from_torch: bool = True, **options: bool) -> list[Entry]:
        dumps = _dumps(**options) if from_torch else ()
        entries = [e for dump in dumps for e in dump.get("entries", ()) if e["time_created_ns"] >= self.since]
        for group in list(self._c10d._world.pg_names):
            entries += getattr(group, "_launchlib_entries", list)()
        # What was open as its group was aborted or destroyed may stay so for ever.
        alive = {str(name) for name in list(self._c10d._world.pg_names.values())}
        return [entry for entry in entries if entry["process_group"][0] in alive]


def _counters() -> dict[object, tuple[int, int]]:
    return {
        (place, group): (int(own["last_enqueued_collective"]), int(own["last_completed_collective"]))
        for place, dump in enumerate(_dumps(includeCollectives=False))
        for group, own in dump.get("pg_status", {}).items()
    }


def _dumps(**options: bool) -> Iterator[dict[str, Any]]:
    for function, which in _RECORDERS:
        try:
            dump = getattr(sys.modules["torch"]._C._distributed_c10d, function)(**which, **options)
        except (AttributeError, TypeError):  # This build of torch has no such recorder.
            continue
        yield pickle.loads(dump)


@contextlib.contextmanager
def _without_importing_inductor() -> Iterator[None]:
    """To name frames, torch probes for ``torch._inductor``, and so spends seconds on 800 imports."""
    torch, reader = vars(sys.modules["torch"]), threading.get_ident()
    lazily = torch.get("__getattr__")
    if lazily is None or "_inductor" in torch:
        yield
        return

    def unless_for_the_reader(name: str) -> Any:
        if name == "_inductor" and threading.get_ident() == reader:
            raise AttributeError(name)
        return lazily(name)

    torch["__getattr__"] = unless_for_the_reader
    try:
        yield
    finally:
        torch["__getattr__"] = lazily


def _is_open(entry: Entry) -> bool:
    # gloo leaves the state alone. NCCL retires an entry only some time after its kernel has ended.
    return not entry["retired"] and entry["state"] != "completed"


def _row(entry: Entry, now: int) -> CollectiveRow:
    frames = reversed(entry.get("frames", ()))
    return {
        "group": entry["process_group"][0],
        "name": entry["profiling_name"].partition(":")[2].partition(" ")[0],
        "number": entry["collective_seq_id"],
        "is_open": _is_open(entry),
        "frames": [{"file": f["filename"], "line": f["line"], "function": f["name"]} for f in frames],
        "age": (now - entry["time_created_ns"]) / 1e9,
        "shape": next(iter(entry.get("input_sizes", ())), []),
        "dtype": next(iter(entry.get("input_dtypes", ())), ""),
    }
