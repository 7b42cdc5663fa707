"""Runs every check at every world size."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence

import attrs

from launchlib import (
    EnvSpec,
    HostSet,
    JobFailed,
    JobTimeout,
    Launcher,
    Session,
    SessionBroken,
    SpecError,
    Unavailable,
)
from launchlib.collectives.ranks.checks import CHECKS, run_check
from launchlib.collectives.tables import Section, Table
from launchlib.collectives.target import Api, Status, Target, some_of, verdict, whole_numbers
from launchlib.display.progress import Progress

_SECONDS_PER_CHECK = 120
_SAME_AT_ANY_SIZE = EnvSpec({"OMP_NUM_THREADS": "1"})  # So that one warm interpreter serves them all.


@attrs.frozen
class Outcome:
    """How one ``check`` went on ``world_size`` ranks.

    ``status`` is ``"passed"``, ``"failed"`` or ``"unsupported"``, and ``reason`` explains the last two.
    """

    check: str
    world_size: int
    status: Status
    reason: str = ""


@attrs.frozen(repr=False)
class Verification(Table):
    """What ``verify`` found for the backend ``label``. It prints as a table of checks and world sizes.

    ``verification["all_reduce", 2]`` is one ``Outcome``, and ``outcomes`` has all of them.
    """

    label: str
    outcomes: tuple[Outcome, ...]

    @property
    def ok(self) -> bool:
        """Whether nothing failed, and something passed."""
        return not self.failed and any(outcome.status == "passed" for outcome in self.outcomes)

    @property
    def failed(self) -> tuple[Outcome, ...]:
        """The outcomes whose status is ``"failed"``."""
        return tuple(outcome for outcome in self.outcomes if outcome.status == "failed")

    def __getitem__(self, cell: tuple[str, int]) -> Outcome:
        return {(outcome.check, outcome.world_size): outcome for outcome in self.outcomes}[cell]

    def _records(self) -> Sequence[Outcome]:
        return self.outcomes

    def _summary(self) -> str:
        counts = collections.Counter(outcome.status for outcome in self.outcomes)
        tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "unsupported"))
        return f"{self.label}: {tally}"

    def _notes(self) -> dict[str, int]:
        reasons = dict.fromkeys(outcome.reason for outcome in self.outcomes if outcome.reason)
        return {reason: number for number, reason in enumerate(reasons, 1)}

    def _sections(self) -> list[Section]:
        notes, rows = self._notes(), collections.defaultdict(list)
        for outcome in self.outcomes:
            word = "FAILED" if outcome.status == "failed" else outcome.status
            rows[outcome.check].append(f"{word} [{notes[outcome.reason]}]" if outcome.reason else word)
        sizes = dict.fromkeys(outcome.world_size for outcome in self.outcomes)
        head = ["check", *(f"{size} rank{'s' * (size > 1)}" for size in sizes)]
        return [Section(head, [[check, *cells] for check, cells in rows.items()])]

    def _remarks(self) -> list[str]:
        return [f"[{number}] {reason}" for reason, number in self._notes().items()]


def verify(
    launcher: Launcher,
    sizes: int | Iterable[int] | None = None,
    *,
    checks: str | Iterable[str] | None = None,
    api: Api | None = None,
    progress: bool | None = None,
) -> Verification:
    """Check that the backend of ``launcher`` gives the right results, and return a ``Verification``.

    A wrong result, an error, a crash or a hang fails one check, and the rest still run. ``Policy.timeout``
    bounds each check, or else 120 seconds do. A host that cannot run the backend raises HostError.

    Args:
        sizes: World sizes, each a launch of its own that is dealt out over the hosts. None is 1 to 4.
        checks: Names such as ``"all_reduce"``. None means all.
        api: ``"torch"`` or ``"mpi4py"``. None is torch, unless the launcher has no backend.
        progress: Whether to show a bar. None shows one in a terminal or a notebook.
    """
    target = Target.of(launcher, api)
    names = list(CHECKS) if checks is None else some_of("checks", checks, CHECKS)
    layouts = {size: launcher.hosts.spread(size) for size in _world_sizes(launcher.hosts, sizes)}
    widest = target.launcher.replace(
        hosts=layouts[max(layouts)],
        policy=attrs.evolve(launcher.policy, timeout=launcher.policy.timeout or _SECONDS_PER_CHECK),
        env=_SAME_AT_ANY_SIZE | launcher.env,
        elastic=None,
    )
    outcomes: list[Outcome] = []
    session, proven = None, set[str]()
    with Progress(len(layouts) * len(names), progress) as bar, widest.connect() as cluster:
        for size, hosts in layouts.items():
            bar.show(f"starting a world of {size}")
            column: list[Outcome] = []
            try:
                with (part := cluster.replace(hosts=hosts)).session() as session:
                    target.confirm(session)
                    proven.update(part.hosts.names)
                    for outcome in _run_checks(session, target.api, names, bar):
                        column.append(outcome)
                        bar.done += 1
            except (JobFailed, SessionBroken) as error:
                reason = f"the ranks could not start: {_reason(error)}"
                column += [Outcome(name, size, "failed", reason) for name in names[len(column) :]]
            except Unavailable as error:
                if column or not proven.issuperset(error.hosts):
                    raise
                # The backend has just run there, so what it lacks is room, such as a GPU for each rank.
                column += [Outcome(name, size, "unsupported", str(error)) for name in names]
            outcomes += column
            bar.done = len(outcomes)
    return Verification(target.label(session), tuple(outcomes))


def _run_checks(session: Session, api: Api, names: list[str], bar: Progress) -> Iterator[Outcome]:
    is_sound = True
    for name in names:
        bar.show(f"{name}, world of {session.world_size}")
        if not is_sound:
            session.restart()  # After an error, messages of the last check may still be under way.
        try:
            status, reason = verdict(session.call(run_check, api, name))
            is_sound = True
        except (JobFailed, SessionBroken) as error:
            status, reason, is_sound = "failed", _reason(error), False
        yield Outcome(name, session.world_size, status, reason)


def _reason(error: JobFailed | SessionBroken) -> str:
    headline = str(error).partition("\n")[0]
    return f"it hangs: {headline}" if isinstance(error, JobTimeout) else headline


def _world_sizes(hosts: HostSet, sizes: int | Iterable[int] | None) -> list[int]:
    if not hosts.share:
        return whole_numbers("sizes", range(1, 5) if sizes is None else sizes)
    chosen = whole_numbers("sizes", len(hosts) if sizes is None else sizes)
    if chosen[0] < len(hosts):
        raise SpecError(
            f"each of the {len(hosts)} hosts runs this call, so sizes must be {len(hosts)} or more"
        )
    return chosen
