"""Paddle's ``workerlog.N`` files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from launchlib import Event, Job, Output, RankStarted, SpecError

ROLE = "worker"
Folder = str | os.PathLike[str]


def write_worker_logs(job: Job, folder: Folder = "log", *, by_local_rank: bool = False) -> None:
    """Append the output of each worker of ``job`` to ``workerlog.N`` in the local ``folder``, until it ends.

    N is the worker's rank. ``by_local_rank`` is for a node that starts only its own workers.
    """
    folder, has_warned = make_folder(folder), False
    for number, data in numbered(job.events(), by_local_rank):
        try:
            with open(folder / f"workerlog.{number}", "ab") as file:
                file.write(data)
        except OSError as error:
            if not has_warned:
                has_warned = True
                warnings.warn(f"cannot write to {folder}: {error.strerror}; see {job.log_dir}", stacklevel=2)


def numbered(events: Iterable[Event], by_local_rank: bool) -> Iterator[tuple[int, bytes]]:
    """Each piece of output with its file's number. What shell text prints goes with the first worker."""
    first_ranks: dict[int, int] = {}
    waiting: list[Output | RankStarted] = []
    for event in events:
        if not (isinstance(event, Output | RankStarted) and event.role == ROLE):
            continue
        if event.rank is None:
            yield 0, _data(event)
            continue
        # A node starts its workers in order, but their output can overtake the news of it.
        waiting.append(event)
        if isinstance(event, RankStarted):
            first_ranks.setdefault(event.attempt, event.rank if by_local_rank else 0)
        if event.attempt in first_ranks:
            for ready in waiting:
                if ready.attempt == event.attempt and ready.rank is not None:
                    yield ready.rank - first_ranks[event.attempt], _data(ready)
            waiting.clear()


def _data(event: Output | RankStarted) -> bytes:
    return event.data if isinstance(event, Output) else b""


def make_folder(given: Folder) -> Path:
    folder = Path(given).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SpecError(f"cannot make the folder {folder} for the workers' logs: {error.strerror}") from None
    return folder
