"""What an agent and its keepers tell each other. They are always of the same version."""

from __future__ import annotations

from .message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import ProcessSettings, WarmCall


class ToKeeper(Message):
    pass


class Prepare(ToKeeper):
    """What the ranks get, and what is to be removed, should the agent die."""

    grace: float
    folders: list[str]


class KeepOpen(ToKeeper):
    """Copies of the pipes' read ends let ranks print while they stop, should the agent die."""

    fds: dict[int, int]


class Spawn(ToKeeper):
    """A warm keeper forks ``python`` if it can, and else executes ``argv``."""

    name: str = ""
    argv: list[str]
    env: dict[str, str]
    cwd: str
    fds: dict[int, int]
    inherit: ProcessSettings
    python: WarmCall | None
    is_rank: bool


class Split(ToKeeper):
    """Fork a keeper that talks on descriptor 0 of ``fds``."""

    fds: dict[int, int]


class Sweep(ToKeeper):
    """End every process by the ``deadline``, and exit."""

    deadline: float


class FromKeeper(Message):
    pass


class Ready(FromKeeper):
    pid: int


class CannotFork(FromKeeper):
    why: str


class Spawned(FromKeeper):
    name: str
    pid: int


class Reaped(FromKeeper):
    name: str
    code: int


class Swept(FromKeeper):
    pass
