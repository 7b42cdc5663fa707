"""Times every link between hosts, to find the slow one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from launchlib import Launcher, LaunchError, Session, SpecError
from launchlib.collectives.ranks.timing import time_transfers
from launchlib.collectives.tables import Section, Table, byte_size, figure
from launchlib.collectives.target import Api, Target, verdict, whole_number
from launchlib.display.progress import Progress

Pair = tuple[int, int]

_WIDEST_MATRIX = 12
_MOST_REMARKS = 20


@attrs.frozen
class Link:
    """The way from the host ``source`` to the host ``target``, at the best of its timings.

    Attributes:
        round_trip_us: Microseconds for a small message and its answer.
        bandwidth_gb_s: In 10^9 bytes a second.
        slowdown: How many times as long it takes as the fast links.
        is_slow: Whether that reaches the limit that ``pairwise`` was given.
    """

    source: str
    target: str
    round_trip_us: float
    bandwidth_gb_s: float
    slowdown: float
    is_slow: bool


@attrs.frozen(repr=False)
class Links(Table):
    """What ``pairwise`` measured. It prints as a table, and ``slow_hosts`` names those to leave out.

    ``links`` has each ``Link``, timed with messages of ``bytes`` on the backend that ``label`` names.
    """

    label: str
    bytes: int
    links: tuple[Link, ...]

    @property
    def ok(self) -> bool:
        """Whether no link is slow."""
        return not self.slow_links

    @property
    def slow_links(self) -> tuple[Link, ...]:
        """The links that are slow, with the slowest first."""
        return tuple(sorted((link for link in self.links if link.is_slow), key=lambda link: -link.slowdown))

    @property
    def slow_hosts(self) -> tuple[str, ...]:
        """Those that are slow with every other host, in one direction at least. Of two, neither is blamed."""
        peers: dict[str, set[str]] = {host: set() for host in self._hosts()}
        for link in self.slow_links:
            peers[link.source].add(link.target)
            peers[link.target].add(link.source)
        return tuple(host for host, slow in peers.items() if len(slow) == len(peers) - 1 > 1)

    def _hosts(self) -> list[str]:
        return list(dict.fromkeys(host for link in self.links for host in (link.source, link.target)))

    def _records(self) -> Sequence[Link]:
        return self.links

    def _summary(self) -> str:
        hosts = self.slow_hosts
        rest = [link for link in self.slow_links if not {link.source, link.target} & set(hosts)]
        findings = [f"{host} is slow with every other host" for host in hosts]
        findings += [f"the link {link.source} -> {link.target} is slow" for link in rest[:2]]
        findings += [f"so are {len(rest) - 2} more"] if len(rest) > 2 else []
        return f"{self.label}: {'; '.join(findings) or 'no link stands out'}"

    def _sections(self) -> list[Section]:
        hosts = self._hosts()
        if len(hosts) > _WIDEST_MATRIX:
            worst = sorted(self.links, key=lambda link: -link.slowdown)[:_MOST_REMARKS]
            rows = [[w.source, w.target, figure(w.bandwidth_gb_s), figure(w.round_trip_us)] for w in worst]
            return [Section(["from", "to", "GB/s", "round trip us"], rows, "The slowest links")]
        titles = {"bandwidth_gb_s": f"GB/s at {byte_size(self.bytes)}", "round_trip_us": "Round trip in us"}
        sections = []
        for field, title in titles.items():
            cells = {(k.source, k.target): figure(getattr(k, field)) + " !" * k.is_slow for k in self.links}
            rows = [[source, *(cells.get((source, target), "-") for target in hosts)] for source in hosts]
            sections.append(Section(["from \\ to", *hosts], rows, title))
        return sections

    def _remarks(self) -> list[str]:
        return [
            f"! {link.source} -> {link.target} takes {figure(link.slowdown)} times as long as the fast links"
            for link in self.slow_links[:_MOST_REMARKS]
        ]


def pairwise(
    launcher: Launcher,
    *,
    size: int = 1 << 20,
    slowdown: float = 3,
    iterations: int = 10,
    api: Api | None = None,
    progress: bool | None = None,
) -> Links:
    """Time the way between every two hosts of ``launcher``, and return ``Links`` that show the slow ones.

    On a single host it times the way between every two ranks.

    Args:
        size: The bytes of the large message. One of 4 bytes is timed too.
        slowdown: A link is slow if either message takes this many times as long as on the fast links.
        iterations: How often each is timed. The best time counts.
        api: ``"torch"`` or ``"mpi4py"``. None is torch, unless the launcher has no backend.
        progress: Whether to show a bar. None shows one in a terminal or a notebook.
    """
    target = Target.of(launcher, api)
    count = max(1, whole_number("size", size) // 4)
    whole_number("iterations", iterations)
    if isinstance(slowdown, bool) or not isinstance(slowdown, int | float) or not slowdown > 1:
        raise SpecError(f"slowdown must be a number above 1, not {slowdown!r}")
    hosts = launcher.hosts
    if hosts.share:
        raise SpecError("pairwise needs all hosts in one process's reach, and here each starts its own ranks")
    launcher = target.launcher.replace(hosts=hosts.with_slots(1) if len(hosts) > 1 else hosts)
    with Progress(2 * len(hosts), progress) as bar, launcher.session() as session:
        target.confirm(session)
        ranks = range(session.world_size)
        if len(ranks) < 2:
            raise SpecError("pairwise needs two hosts, or two ranks on one, as in 'localhost:2'")
        names = session.plan.hosts if len(session.plan.hosts) > 1 else [f"rank {rank}" for rank in ranks]
        timer = _Timer(session, target.api, names, count, iterations)
        rounds = list(rounds_among(len(ranks)))
        bar.total = len(rounds)
        for bar.done, pairs in enumerate(rounds):
            bar.show("timing the links")
            timer.measure(pairs)
        # Pairs that ran at once may have slowed each other, so each suspect gets a turn alone.
        suspects = [pair for pair, ratio in timer.slowdowns().items() if ratio >= slowdown]
        bar.total += len(suspects)
        for bar.done, pair in enumerate(suspects, len(rounds)):
            bar.show(f"timing {names[pair[0]]} -> {names[pair[1]]} alone")
            timer.measure([pair])
    links = []
    for pair, ratio in sorted(timer.slowdowns().items()):
        small, large = timer.best[pair]
        source, sink = (names[rank] for rank in pair)
        links.append(Link(source, sink, small * 1e6, 4 * count / large / 1e9, ratio, ratio >= slowdown))
    return Links(target.label(session), 4 * count, tuple(links))


def rounds_among(count: int) -> Iterator[list[Pair]]:
    """Every ordered pair once, and no rank twice in a round."""
    seats = count - 1 + count % 2  # Odd; each round leaves one seat alone, for the last rank if it has none.
    for turn in range(seats):
        pairs = [(a, b) for a in range(seats) if a < (b := (2 * turn - a) % seats)]
        pairs += [(turn, seats)] if seats < count else []
        yield pairs
        yield [(b, a) for a, b in pairs]


@attrs.define
class _Timer:
    """``best`` has each pair's shortest times, small and large: load lengthens some, and a bad link all."""

    session: Session
    api: Api
    names: Sequence[str]
    count: int
    iterations: int
    best: dict[Pair, list[float]] = attrs.Factory(dict)

    def measure(self, pairs: list[Pair]) -> None:
        for index, count in enumerate((1, self.count)):
            answers = self.session.call(time_transfers, self.api, pairs, count, "float32", 1, self.iterations)
            for source, target in pairs:
                status, reason = verdict(answers[rank][:2] for rank in (target, source))
                if status != "passed":
                    raise LaunchError(
                        f"sending from {self.names[source]} to {self.names[target]} does not work: {reason}. "
                        "verify() shows what does"
                    )
                best = self.best.setdefault((source, target), [float("inf")] * 2)
                best[index] = min(best[index], *answers[source][2])

    def slowdowns(self) -> dict[Pair, float]:
        # The lower quartile, since one slow host of three already spoils most links.
        small, large = (sorted(times)[len(times) // 4] for times in zip(*self.best.values(), strict=True))
        return {pair: max(times[0] / small, times[1] / large) for pair, times in self.best.items()}
