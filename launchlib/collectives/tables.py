"""What the three kinds of result share: text, HTML, CSV and JSON."""

from __future__ import annotations

import abc
import csv
import io
import json
from collections.abc import Sequence
from typing import Any

import attrs

from launchlib.display import markup


@attrs.frozen
class Section:
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""


class Table(abc.ABC):
    @property
    @abc.abstractmethod
    def ok(self) -> bool: ...

    @abc.abstractmethod
    def _records(self) -> Sequence[attrs.AttrsInstance]: ...

    @abc.abstractmethod
    def _summary(self) -> str: ...

    @abc.abstractmethod
    def _sections(self) -> list[Section]: ...

    @abc.abstractmethod
    def _remarks(self) -> list[str]: ...

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return a dict for each row, as ``pandas.DataFrame`` takes them."""
        return [attrs.asdict(record) for record in self._records()]

    def to_json(self) -> str:
        """Return the rows as JSON text: a list of objects."""
        return json.dumps(self.to_dicts(), indent=2)

    def to_csv(self) -> str:
        """Return the rows as CSV text, with a header."""
        rows, text = self.to_dicts(), io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]) if rows else [], lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: _as_cell(value) for name, value in row.items()} for row in rows)
        return text.getvalue()

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        tables = [
            f"{s.title}\n{markup.columns([s.head, *s.rows], str.rjust)}".lstrip("\n")
            for s in self._sections()
        ]
        return "\n\n".join(filter(None, [self._summary(), *tables, "\n".join(self._remarks())]))

    def _repr_html_(self) -> str:
        parts = []
        for section in self._sections():
            parts += [markup.note(section.title)] if section.title else []
            parts.append(markup.table(section.head, section.rows))
        parts += [markup.pre("\n".join(remarks))] if (remarks := self._remarks()) else []
        return markup.panel(self._summary(), *parts, tone="good" if self.ok else "bad")


def _as_cell(value: object) -> object:
    """A spreadsheet would take some texts for formulas, and a carriage return for the row's end."""
    if not isinstance(value, str):
        return value
    text = markup.inert(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def byte_size(count: float) -> str:
    """In powers of 1024, as sizes are chosen."""
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def figure(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return "-"
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:.{max(0, 2 - exponent)}f}"
