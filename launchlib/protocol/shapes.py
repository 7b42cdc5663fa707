"""The plain data inside messages. On the hosts, only type checkers import this file."""

from __future__ import annotations

from typing import Any, Dict, List, Literal, Optional, Sequence, Tuple, TypedDict


class BootOptions(TypedDict):
    """For a new agent, or with a ``folder`` for the one that is there."""

    version: int
    folder: str
    discard: str  # The folder of an agent that was given up.
    machine: str  # If it is known, the name of the one that has the agent.
    purpose: str
    journal: bool
    delivered: int
    lease: float
    allowance: float
    grace: float
    beat: float
    is_redialled: bool


class Inherited(TypedDict):
    """The variables to start from, or None for the login's. Patterns of ``identity`` go, less ``tuning``."""

    base: dict[str, str] | None
    identity: Sequence[str]
    tuning: Sequence[str]


class Recipe(TypedDict):
    """The inherited variables after ``activate``, less ``unset``, plus ``vars`` and ``prepend``."""

    inherited: Inherited
    activate: str | None
    unset: Sequence[str]
    vars: dict[str, str]
    prepend: dict[str, str]


class ProcessSettings(TypedDict, total=False):
    umask: int
    cpus: list[int]
    limits: list[tuple[int, tuple[int, int]]]


class PlannedProcess(TypedDict):
    """What the agent reads of a row of ``Plan.to_dict()``."""

    host: str
    role: str
    via: str
    service: bool
    ranks: list[int]
    cwd: str
    env: dict[str, str]
    secrets: list[str]
    prepend: dict[str, str]
    unset: list[str]
    activate: str | None
    engine: list[str]
    program: list[str]
    shell: list[str] | None


class MpiSetup(TypedDict):
    mpirun: str
    rank_variable: str
    remote_shell: list[str]


class WarmCall(TypedDict):
    """``store`` is an address and a port to wait for first."""

    kind: str
    target: str
    args: Sequence[str]
    store: tuple[str, int] | None


class WarmWish(TypedDict):
    argv: Sequence[str]
    modules: Sequence[str]
    environment: Recipe
    cwd: str


class RankPlace(TypedDict):
    run: str
    role: str
    rank: int


class CallEnd(TypedDict):
    """``progress`` is by group: collectives begun, if counted, and messages sent less those received."""

    traceback: str | None
    is_backend_error: bool
    device_error: str | None
    progress: dict[str, tuple[int | None, int]]
    steps: int
    stopped_in: str | None


StreamName = Literal["stdout", "stderr", "engine", "metrics"]
Facts = Dict[str, Any]  # The fields of HostFacts.
CollectiveRow = Dict[str, Any]  # The fields of Collective.
# Role, rank, dump, the process's state; and, from version 2 on, its collectives.
StackRow = Tuple[str, int, str, str, List[CollectiveRow]]


class StackRows(TypedDict):
    stacks: list[StackRow]


class Missed(TypedDict):
    missed: list[int]


FileRange = Tuple[str, int, int]  # Path, offset, length.
Stamp = Optional[List[int]]  # The size, then whatever else tells one version of a file from the next.


class Step(TypedDict, total=False):
    """``kind`` is "folder", "link", "chunk", "kept" or "kept_file". The last two ``target`` a project."""

    kind: str
    path: str
    mode: int | None
    target: str
    digest: str
    append: bool


class BuildProgress(TypedDict):
    done: int
    lacking: bool


class UvProgress(TypedDict):
    """The new output, and the exit code if it has ended. ``built``: the environment, and the job's hooks."""

    lines: list[str]
    code: int | None
    built: tuple[str, str] | None


class FileList(TypedDict):
    """Path, mode and stamp, which a folder lacks. ``after`` says where to go on."""

    entries: list[tuple[str, int, Stamp]]
    after: list[str] | None


class Pieces(TypedDict):
    """The length of each piece of the blob, and its file's stamp after it was read."""

    pieces: list[tuple[int, Stamp]]
    blob: bytes
