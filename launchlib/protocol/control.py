"""All that a caller and a controller tell each other.

Each side begins with ``greeting()``. Then the caller sends questions, and the controller their answers and
news of the jobs that the caller follows. To add a question, declare it here and give the controller a method
under ``@ThatQuestion.handler``. News is handled in ``Tracker.hear``.

A peer passes over fields and news that it does not know, and refuses such a question. So a new message, or a
new field with a default, keeps ``VERSION``. Renaming a field or a class, or changing its meaning, does not.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import attrs

from launchlib.backends.builtin import Gloo, Nccl, Smddp
from launchlib.backends.ucc import Ucc
from launchlib.errors import HostError, LaunchError, SpecError, Unavailable
from launchlib.failure.diagnosis import Diagnosis
from launchlib.jobstore.events import (
    Event,
    Metrics,
    Notice,
    Output,
    RankExited,
    RankPaused,
    RankStarted,
    StateChanged,
)
from launchlib.jobstore.presence import Taken
from launchlib.jobstore.records import Record
from launchlib.planning.request import Caller, Request
from launchlib.protocol.codec import Codec
from launchlib.protocol.message import Fields, frame
from launchlib.protocol.shapes import CallEnd
from launchlib.report import Finding, HostReport
from launchlib.spec.access import Access
from launchlib.spec.command import Argv, ShellText, Training
from launchlib.spec.elastic import Elastic, Etcd
from launchlib.spec.env import EnvSpec
from launchlib.spec.exec import Exec
from launchlib.spec.facts import Mpi
from launchlib.spec.hosts import Host, HostSet, Share
from launchlib.spec.policy import Policy
from launchlib.spec.role import Role
from launchlib.spec.slots import PoolSpec, Stock
from launchlib.spec.slurm import Slurm, Standing
from launchlib.spec.ssh import SSH
from launchlib.spec.via import Direct, Mpirun, Torchrun
from launchlib.stacks import Collective, Frame, Stack, Stacks

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")

VERSION = 1
# The same in every version. It reads as a pickled question, so that the controller of 0.1.0 answers it too.
HELLO = b"(dVop\nVhello\nsVask\nI0\ns."
TOO_FAR_BEHIND = "the caller is too far behind, so some output is only in the logs"


@attrs.frozen
class Discovered:
    """Stands in for ``Elastic.discover``, which stays in the caller. It repeats the first answer."""

    hosts: tuple[Host, ...]

    def __call__(self) -> tuple[Host, ...]:
        return self.hosts


# The classes of ours that messages hold, at any depth. A test says when one is missing.
CODEC = Codec(
    *(Access, Caller, Request, Role, Argv, ShellText, Training, EnvSpec, Host, HostSet, Share, SSH, Policy),
    *(Elastic, Etcd, PoolSpec, Stock, Discovered, Direct, Mpirun, Torchrun, Gloo, Nccl, Smddp, Ucc),
    *(Record, StateChanged, Output, RankStarted, RankExited, Notice, Metrics, HostReport, Finding, Mpi),
    *(Stacks, Stack, Collective, Frame, Diagnosis),
    *(RankPaused, Slurm, Standing, Exec),
    *(LaunchError, SpecError, HostError, Unavailable, Taken),
)
HANDLERS: dict[type, Callable[..., Awaitable[object]]] = {}


class ControlMessage(Fields):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        CODEC.add(cls)


class Question(ControlMessage, Generic[T]):
    """From the caller. ``T`` is its answer, which is sent only if the caller waits for it."""

    @classmethod
    def handler(cls, method: Callable[[Any, Any, Self], Awaitable[T]]) -> None:
        HANDLERS[cls] = method


class Configure(Question[None]):
    """The first question to a new controller. With ``journal``, agents keep all that they say.

    ``hatch`` is a descriptor that it has inherited, through which large calls and values pass.
    """

    access: Access
    journal: bool
    serves_one_job: bool
    hatch: int | None = None


class LookAtQueue(Question[Standing]):
    """The first submits the job for a ``Slurm(...)``. The controller sets the pace of the others."""


class ConnectHosts(Question[None]):
    pass


class StartJob(Question[None]):
    """Answered once the job has begun, or is left to Slurm. A call comes as in ``CallRanks``."""

    request: Request
    record: Record
    folder: Path
    wants_output: bool
    payload: bytes = b""
    ticket: int = 0


class AdoptJob(Question[None]):
    """Take up a detached job whose controller is gone."""

    folder: Path


class FollowSubmitted(Question[None]):
    """Answered once the folder is up to date."""

    folder: Path


class RefreshSubmitted(Question[None]):
    """Bring the records of these jobs up to date, but not their logs."""

    folders: list[Path]


class RemoveSubmitted(Question[None]):
    """Remove the job's folder on the cluster."""

    folder: Path


class RunInAllocation(ControlMessage):
    """Stored with a submitted job, and read by the version that wrote it. ``shipped`` is the project."""

    request: Request
    shipped: str | None


class FollowJob(Question[None]):
    job: str


class StopJob(Question[None]):
    job: str


class RequestStop(Question[bool]):
    """Have ``should_stop()`` turn true. Answers whether a rank has called it. ``ranks=None`` means all."""

    job: str
    ranks: list[int] | None = None


class StopAfterStep(Question[int | None]):
    """Have a session's ranks interrupt themselves after the same optimizer step.

    Answers with the steps that their call has made, or None if a host is silent and nothing has changed.
    """

    job: str
    ranks: list[int]


class GetStacks(Question[Stacks]):
    job: str


class Diagnose(Question[Diagnosis | None]):
    """``gave_up`` are the ranks of a session whose collective has just timed out."""

    job: str
    gave_up: Sequence[int] = ()


class GetLongestWait(Question[float]):
    job: str


class SignalRanks(Question[list[int]]):
    """Answered with the ranks that did not get the signal. None means all ranks, or all roles."""

    job: str
    number: int
    ranks: list[int] | None
    role: str | None = None


class CallRanks(Question[None]):
    """Hand a session's ranks a call: the ``payload``, or what has that ``ticket``. Neither lets them exit."""

    job: str
    ranks: Sequence[int] | None = None
    payload: bytes = b""
    ticket: int = 0


class WithdrawCall(Question[None]):
    """Send no more of a session's call. The ranks that lack it answer as if they were interrupted."""

    job: str


class Debug(Question[tuple[str, str | None, bool]]):
    """As ``orders.DebugRank``. ``visit`` tells one debugger from another; it ends with its caller's line."""

    job: str
    role: str
    rank: int
    visit: str
    action: Literal["take", "break in", "type", "listen", "leave"]
    line: str = ""


class AbortSessionGroups(Question[None]):
    """``recovery`` names this time, and so the group that will follow."""

    job: str
    recovery: str


class ChangeHosts(Question[None]):
    job: str
    change: Literal["add", "remove", "discover"]
    hosts: tuple[Host, ...]


class SurveyHosts(Question[list[HostReport]]):
    request: Request
    timeout: float


class TakeStock(Question[tuple[tuple[Stock, ...], dict[str, str]]]):
    """Answered with what the hosts can give to a pool, and why the others could not say."""

    request: Request


class UpdateCopies(Question[list[str]]):
    """Ship a session's folder again. Answered with the files that have changed."""

    job: str


class DownloadFiles(Question[list[Path]]):
    """``folders`` holds the job's folder on each host."""

    folders: dict[str, str]
    pattern: str
    to: str


class DiscardCopies(Question[None]):
    """Remove a job's shipped folder from the hosts with these ``names``."""

    job: str
    names: list[str]


class Close(Question[None]):
    """Stop all jobs but the detached ones, and exit once none is left."""


class Answer(ControlMessage):
    value: Any = None
    error: LaunchError | None = None


class JobEvent(ControlMessage):
    job: str
    event: Event


class JobRecord(ControlMessage):
    job: str
    record: Record


class RankReply(ControlMessage):
    """A function's pickled value or exception. It comes as in ``reports.Replied``, unless it was ``lost``."""

    job: str
    attempt: int
    rank: int
    reply: CallEnd | None
    data: bytes | memoryview
    size: int = 0
    ticket: int = 0
    lost: str | None = None


class JobEnd(ControlMessage):
    """``exceptions`` holds the ranks' pickled exceptions, by role and rank."""

    job: str
    exceptions: dict[tuple[str, int], bytes]


class JobPauses(ControlMessage):
    """The ranks that sit in pdb now, and those of them that wait for a debugger to come."""

    job: str
    paused: list[RankPaused]
    waiting: list[RankPaused]


News = JobEvent | JobPauses | JobRecord | RankReply | JobEnd


def greeting() -> bytes:
    return frame(HELLO, b"%d" % VERSION)


def encode(message: ControlMessage, number: int | None = None) -> bytes:
    """``number`` pairs a question with its answer."""
    data, blob = CODEC.dump(message)
    return frame(json.dumps([number, data]).encode(), blob)


def decode(head: bytes, blob: bytes) -> tuple[int | None, ControlMessage | LaunchError]:
    """A message that cannot be understood gives the reason in its place."""
    number, data = json.loads(head)
    try:
        return number, CODEC.load(data, blob)
    except LaunchError as error:
        return number, error
