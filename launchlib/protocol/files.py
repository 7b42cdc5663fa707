"""The orders that move files to and from a host.

Each stands alone and is short: nothing is remembered between two, and one that could take long stops early
and says where to go on.
"""

from __future__ import annotations

from .message import T
from .orders import Query

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .shapes import BuildProgress, FileList, FileRange, Pieces, Step  # noqa: F401


class FileQuery(Query[T]):
    pass


class FindCopy(FileQuery["str | None"]):
    """The job's working folder, if it has one already."""

    job: str


class ListLacking(FileQuery["list[str]"]):
    """Which of these chunks the host lacks. The others count as used now."""

    digests: list[str]


class StoreChunks(FileQuery[None]):
    """The blob holds them end to end."""

    sizes: list[int]


class BuildCopy(FileQuery["BuildProgress"]):
    """Carry out steps in order, until a chunk is lacking or the time is up."""

    job: str
    build: str
    steps: list[Step]
    first: bool


class PublishCopy(FileQuery[str]):
    """Make a finished build the working folder, unless a host with the same home was faster."""

    job: str
    build: str


class MergeCopy(FileQuery[None]):
    """Change the working folder: remove some paths, and then move others over from a finished build."""

    job: str
    build: str
    removed: list[str]
    moved: list[str]


class DiscardCopy(FileQuery[bool]):
    """Remove one build if it is named, else all that the job has. Answers whether it is all gone."""

    job: str
    build: str | None = None


class PruneChunks(FileQuery["str | None"]):
    """Remove chunks that no job has asked for in a long time. Answers with the next ``after``."""

    after: str


class PruneEnvironments(FileQuery[bool]):
    """The same for those that uv has built. Answers whether it is done."""


class ListFiles(FileQuery["FileList"]):
    """One page of what matches the pattern, which is a list of path segments."""

    folder: str
    pattern: list[str]
    after: list[str]


class ReadFiles(FileQuery["Pieces"]):
    folder: str
    ranges: list[FileRange]


class DigestFiles(FileQuery["list[str]"]):
    """The SHA-256 of each range."""

    folder: str
    ranges: list[FileRange]


class MakeJobFolder(FileQuery[str]):
    """On a login host, for a job that is left to Slurm's queue. It lies where launchlib looks there."""

    job: str


class WriteJobFile(FileQuery[None]):
    """The blob is a piece of a private file, which gets its name with the last."""

    path: str
    offset: int
    is_last: bool


class RemoveJobFiles(FileQuery[bool]):
    """Remove a job's folder, or one ``part`` of it. Answers whether it is all gone."""

    folder: str
    part: str = ""
