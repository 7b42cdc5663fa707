"""What the controller tells an agent. ``files`` has more orders, and ``reports`` what the agent says.

An agent refuses an order that it does not know, so a new one, or a new field with a default, keeps
``VERSION``. Agents of version 1 may still run detached jobs, and know only the orders that have an ``op``.
"""

from __future__ import annotations

from .message import Generic, Message, T

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Sequence

    from typing_extensions import Self

    from .shapes import (
        Facts,  # noqa: F401 - an answer
        Inherited,
        Missed,  # noqa: F401
        MpiSetup,
        PlannedProcess,
        Recipe,
        StackRows,  # noqa: F401
        UvProgress,  # noqa: F401
        WarmCall,
        WarmWish,
    )

VERSION = 2
HOLD_SECONDS = 12.0
LISTEN_SECONDS = 0.25


class Order(Message, Generic[T]):
    """``T`` is its answer, which is sent only if the order is asked, and so has a number in ``ask``."""

    ask: str | None = None

    def asked(self, number: str) -> Self:
        return type(self)(**{**vars(self), "ask": number})

    @property
    def is_in_version_1(self) -> bool:
        return self.op != type(self).__name__


class Query(Order[T]):
    """Needs nothing of the agent's state, and may be slow: a function answers it in a thread."""

    @classmethod
    def answered_by(cls, function: Callable[[Self], T]) -> None:
        cls.handle = function


class GatherFacts(Query["Facts"]):
    """``cwd`` are the steps from ``default_cwd``. A ``thorough`` look also takes in what only checks need."""

    environment: Recipe
    default_cwd: str
    cwd: list[str]
    python: str | None
    default_python: str | None
    interpreter: str | None
    mpirun: str | None
    modules: list[str]
    libraries: list[str]
    programs: list[str]
    files: list[str]
    thorough: bool = False


class ReachBeacon(Query["dict[str, str]"]):
    """Try one beacon at several addresses, best first. Maps those that answer to the host's own address."""

    addresses: list[str]
    port: int
    token: str
    timeout: float
    patience: float


class FindSource(Query["str | None"]):
    """The host's address on the way to any of these, once the first one resolves. Nothing is sent there."""

    names: list[str]
    timeout: float


class Fingerprint(Query["str | None"]):
    """None for what is no script: compiled programs may well differ from host to host."""

    folder: str
    path: str


class PathExists(Query[bool]):
    path: str


class ReadClock(Order[float]):
    pass


class InstallRankFiles(Order[None]):
    pass


class OpenHatch(Order[bool]):
    """Connect to a Unix socket of the controller, which is on this machine. Answers whether that worked."""

    address: str


class PlaceMark(Order[bool]):
    """Keep an empty file until ``LetGo``. Answers whether it could be made."""

    token: str
    path: str


class BuildWithUv(Order["UvProgress"]):
    """Get the environment of the project in ``copy``. Asked again until it is there, or until ``LetGo``.

    ``caller`` is that Python's minor version, which a function must have.
    """

    token: str
    copy: str
    environment: Recipe
    options: list[str]
    python: str | None
    caller: str
    is_function: bool
    container: str | None


class OpenBeacon(Order[int]):
    """Until ``LetGo``, tell ``token`` to whoever connects to the port in the answer."""

    token: str


class ReservePorts(Order["list[int]"]):
    """Until ``LetGo``, or until the run that ``token`` names has closed."""

    token: str
    count: int


class BeWatched(Order["int | None"]):
    """Until ``run`` has closed, let one other host see this agent's end. Answers the port."""

    run: str


class WatchHost(Order[None]):
    """Report ``SawEnd`` if the agent of ``host`` ends."""

    run: str
    host: str
    address: str
    port: int


class LetGo(Order[None], op="let_go"):
    token: str


class Detach(Order["list[str] | None"], op="detach"):
    """From now on, outlast the controller. Answers which roles were launched, if a run is still open."""


class Forget(Order[None]):
    """The output among the first ``offset`` bytes that the agent has sent us is safe in the logs."""

    offset: int


class HoldRoll(Order[int]):
    """As ``Detach``, but only while all ``size`` hosts are on the roll. Answers where they report to."""

    token: str
    size: int


class JoinRoll(Order["str | None"]):
    """The same, for the other hosts. The answer is why the first cannot be reached, if it cannot."""

    token: str
    size: int
    place: int
    address: str
    port: int


class LeaveRoll(Order[float]):
    """Need the controller again. Answers the latest moment at which any host may think the roll whole."""


class Leave(Order[None], op="leave"):
    pass


class OpenRun(Order["str | None"]):
    """Get a keeper for one attempt. Answers why it is not warm, though that was wished."""

    run: str
    warm: WarmWish | None
    grace: float
    orphan_grace: float  # Zero, for a job that may start again elsewhere: attempts must never overlap.


class RunOrder(Order[T]):
    """For one attempt. Once that is over, the answer is None."""

    run: str


class Launch(RunOrder[None]):
    """Start one process of the plan. The other fields hold what no plan shows.

    ``alone``: no controller will say that the other hosts are done. ``warm_call``: fork this, do not execute.
    """

    process: PlannedProcess
    rank_variables: list[dict[str, str]]
    inherited: Inherited
    secrets: dict[str, str]
    python: str
    mpi: MpiSetup | None
    backend_setup: str
    alone: bool
    warm_call: WarmCall | None = None

    @property
    def recipe(self) -> Recipe:
        process = self.process
        return {
            "inherited": self.inherited,
            "activate": process["activate"],
            "unset": process["unset"],
            "vars": {**process["env"], **self.secrets},
            "prepend": process["prepend"],
        }


class StartDaemon(RunOrder[None], op="daemon"):
    """Run what mpirun would have run over ssh."""

    role: str
    command: list[str]


class Release(RunOrder[None], op="release"):
    """All the role's ranks have succeeded, on every host."""

    role: str


class CloseWhenDone(RunOrder[None]):
    """No other host needs this one's ranks any more. Once they have succeeded, release them and close.

    That saves the round trips of ``Release`` and ``CloseRun``, which still follow.
    """


class CallPiece(RunOrder[None]):
    """The blob is the next piece of a call of ``size`` bytes. A ``PassCall`` follows the last."""

    size: int


class PassCall(RunOrder[None]):
    """The call is the blob, or lies in the hatch under ``ticket``, or has come in pieces.

    With none of these, the ranks may exit. ``ranks=None`` means all. ``is_near``: values may use the hatch.
    ``is_withdrawn``: the rest of the pieces will not come, and the ranks answer as if interrupted.
    """

    ranks: Sequence[int] | None
    ticket: int = 0
    is_near: bool = False
    is_withdrawn: bool = False


class SendSignal(RunOrder["Missed | None"], op="signal"):
    number: int
    ranks: Sequence[int] | None
    role: str | None = None

    @property
    def is_in_version_1(self) -> bool:
        return self.role is None


class HoldStopChecks(RunOrder["list[tuple[str, int, bool]] | None"]):
    """Make ``should_stop()`` wait, for ``HOLD_SECONDS`` at most.

    Answers for each running rank with its role, its count of calls, and whether it had a limit already.
    With ``of_steps`` it is a session's optimizer steps that wait and are counted.
    """

    ranks: Sequence[int] | None
    of_steps: bool = False


class ReleaseStopChecks(RunOrder[None]):
    """``limits`` holds, by role, the first call that is true. Other roles go on as before."""

    limits: dict[str, int]


class TakeStacks(RunOrder["StackRows | None"], op="stacks"):
    pass


class TimeWaits(RunOrder["float | None"]):
    """Answered with the age of the oldest collective that is open in any rank."""


class DebugRank(RunOrder["tuple[str, str | None, bool] | None"]):
    """``action`` is "take" a rank that waits, "break in", "type" the line, "listen" or "leave".

    Answered within ``LISTEN_SECONDS``, with pdb's new text, its prompt if it waits, and whether it has ended.
    """

    role: str
    rank: int
    action: str
    line: str = ""


class AbortRankGroups(RunOrder[None]):
    recovery: str


class StopRanks(RunOrder[None], op="stop"):
    """Answered once they are gone."""


class CloseRun(RunOrder[None], op="close"):
    """Answered once nothing is left of it."""


class LoginOrder(Order[T]):
    """For the agent on Slurm's login host."""


class DescribeLogin(LoginOrder["tuple[str, dict[str, str]]"]):
    """Answered with the machine's name and the variables, which are the caller's where it ``is_local``."""

    is_local: bool


class RunCommand(LoginOrder["tuple[int, str, str]"]):
    """Answered with its exit code, its output and its errors."""

    argv: list[str]
    env: dict[str, str]
    input: str


class Submit(LoginOrder["tuple[str, str, str]"]):
    """Answered with the job's id, which is empty if it was refused, its cluster, and what else sbatch said.

    The agent cancels a job that ``is_owned`` when it leaves, for whatever reason.
    """

    argv: list[str]
    env: dict[str, str]
    script: str
    is_owned: bool


class OpenRelay(LoginOrder[None]):
    """Start a program, and report what it writes as ``RelayOutput``."""

    relay: str
    argv: list[str]
    env: dict[str, str]


class WriteRelay(LoginOrder[None]):
    relay: str


class CloseRelay(LoginOrder[None]):
    relay: str
