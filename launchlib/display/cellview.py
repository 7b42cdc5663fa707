"""Shows what a cell printed and returned on the ranks. What several ranks agree on is shown once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

from launchlib.display import jupyter, markup
from launchlib.display.transcript import MOST_CHARACTERS, MOST_LINES, Line, Transcript, clip, tail
from launchlib.jobstore.events import Output
from launchlib.rank.rich_output import DIGEST
from launchlib.spec.role import DEFAULT_ROLE
from launchlib.stacks import name_ranks

T = TypeVar("T")

_LIVE_LINES, _LIVE_CHARACTERS = 16, 3000


class CellOutput:
    """Streams are compared apart, since their order against each other is chance."""

    def __init__(self) -> None:
        self._transcripts: dict[str, dict[int, Transcript]] = {"stdout": {}, "stderr": {}}
        self._display = jupyter.Display(self._render)

    def take(self, event: Output) -> None:
        if event.rank is None:
            return
        with self._display.lock:
            by_rank = self._transcripts[event.stream]
            by_rank.setdefault(event.rank, Transcript()).write("", "", event.data)
        self._display.open()

    def close(self) -> None:
        self._display.close()

    def _render(self, is_last: bool) -> jupyter.Bundle:
        blocks: list[tuple[str, tuple[int, list[Line]]]] = []
        for by_rank in self._transcripts.values():
            for transcript in by_rank.values() if is_last else ():
                transcript.finish()
            texts = {rank: (t.forgotten, t.finished() + t.unfinished()) for rank, t in by_rank.items()}
            blocks += _alike({rank: text for rank, text in texts.items() if text[1]})
        most, characters = (MOST_LINES, MOST_CHARACTERS) if is_last else (_LIVE_LINES, _LIVE_CHARACTERS)
        shown = blocks[:most]
        line_shares = _shares([len(lines) for _, (_, lines) in shown], most)
        character_shares = _shares([sum(len(t) for _, t in lines) for _, (_, lines) in shown], characters)
        result: list[Line] = []
        for index, (label, (forgotten, lines)) in enumerate(shown):
            kept = [text for _, text in tail(lines, line_shares[index], character_shares[index])]
            if (hidden := forgotten + len(lines) - len(kept)) and is_last:
                kept.insert(0, f"({hidden:,} earlier lines are in the session's logs)")
            result += _block(label, kept)
        if len(blocks) > most:
            result.append(("", f"(and {len(blocks) - most} more outputs)"))
        return _bundle(result) if result else {}


def show_values(by_rank: Mapping[int, jupyter.Bundle]) -> None:
    """Values that look the same are shown once, with a warning unless they are known to be equal."""
    digests = {rank: bundle.pop(DIGEST, None) for rank, bundle in by_rank.items()}
    texts = {rank: bundle["text/plain"] for rank, bundle in by_rank.items() if len(bundle) == 1}
    plain = _alike(texts)
    lines: list[Line] = []
    for (label, text), share in zip(plain, _shares([len(t) for _, t in plain], MOST_CHARACTERS), strict=True):
        doubt = _doubt({rank: digests[rank] for rank in texts if texts[rank] == text})
        lines += _block(label, [*filter(None, [doubt]), *clip(text, share).split("\n")])
    if lines:
        jupyter.publish(_bundle(lines, is_shaded=False))
    # The plain form of a rich value often holds its address, which is no difference.
    rich = {rank: {**bundle, "text/plain": ""} for rank, bundle in by_rank.items() if len(bundle) > 1}
    for label, bundle in _alike(rich):
        ranks = sorted(rank for rank in rich if rich[rank] == bundle)
        jupyter.publish(_bundle([(label, _doubt({rank: digests[rank] for rank in ranks}))], is_shaded=False))
        jupyter.publish(by_rank[ranks[0]])


def _doubt(digests: Mapping[int, str | None]) -> str:
    """About values that look the same. A figure has None, since its look is all there is to it."""
    if len(digests) > 1 and "" in digests.values():
        return "(these look alike, and could not be compared)"
    groups = [label for label, _ in _alike(digests)]
    return f"(NOT EQUAL, though they look alike: {clip(' | '.join(groups), 200)})" if groups[1:] else ""


def _alike(by_rank: Mapping[int, T]) -> list[tuple[str, T]]:
    """Each distinct value, with a name for the ranks that have it."""
    groups: list[tuple[list[int], T]] = []
    for rank, value in sorted(by_rank.items()):
        ranks = next((ranks for ranks, seen in groups if seen == value), None)
        if ranks is None:
            groups.append(([rank], value))
        else:
            ranks.append(rank)
    return [(name_ranks(DEFAULT_ROLE, ranks), value) for ranks, value in groups]


def _shares(sizes: list[int], total: int) -> list[int]:
    """Split ``total`` evenly, and pass on what the small ones do not need."""
    shares = list(sizes)
    for place, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], total // (len(sizes) - place))
        total -= shares[index]
    return shares


def _block(label: str, texts: Iterable[str]) -> list[Line]:
    return [("" if index else label, text) for index, text in enumerate(texts)]


def _bundle(lines: list[Line], is_shaded: bool = True) -> jupyter.Bundle:
    return {"text/html": markup.output(lines, is_shaded), "text/plain": markup.plain(lines)}
