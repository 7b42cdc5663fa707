"""Host lists as text: one grammar for the MPI, DeepSpeed, Horovod, PBS and Grid Engine files, and DGL's."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby

import attrs

from launchlib.errors import SpecError
from launchlib.spec.brackets import expand
from launchlib.spec.host import Host, Tally, is_ipv6
from launchlib.spec.ranges import fold_patterns
from launchlib.spec.textfile import read_text

FORMATS = ("openmpi", "mpich", "deepspeed", "horovod", "pbs", "slots", "dgl")

# A larger count in text is nearly always a port, and would start thousands of processes.
MAX_SLOTS = 1024

_COMMENT = re.compile(r"(?:#|(?<!\S)//)[^\n]*|/\*.*?\*/", re.DOTALL)
_WORD = re.compile(r"(?:\[[^\[\]]*\]|[^\s,])+")
_BINDING = re.compile(r"[ \t:]binding=\S*")  # MPICH's, whose value may hold commas; not used
_NUMBER = re.compile(r"[0-9]{1,18}")
_OPTIONS = {
    **dict.fromkeys(("slots", "cpu", "count"), "slots"),
    **dict.fromkeys(("max_slots", "max-slots", "slots_max", "slots-max"), "max_slots"),
    **dict.fromkeys(("user", "username"), "user"),
    **dict.fromkeys(("address", "ifhn"), "address"),
    "port": "port",
    "interface": "interface",
}


def parse_hosts(items: Iterable[str | Host]) -> tuple[Host, ...]:
    """Hosts from pieces of text and ready hosts."""
    reader = _Reader(None)
    for item in items:
        if isinstance(item, Host):
            reader.tally.add(item)
        elif isinstance(item, str):
            for _, line in _lines(item):
                reader.read(line)
        else:
            raise SpecError(f"a host must be text such as 'gpu1:8' or a Host, not {item!r}")
    return reader.hosts()


def read_hosts(path: str | os.PathLike[str], format: str | None = None) -> tuple[Host, ...]:
    if format is not None and format not in FORMATS:
        raise SpecError(f"unknown host file format {format!r}; choose from {', '.join(FORMATS)}")
    if format == "dgl":
        names = [name for name, _ in read_dgl(path)]
        hosts = Tally(map(Host, names)).hosts
        if repeated := [host.name for host in hosts if host.slots]:
            raise SpecError(
                f"{os.fspath(path)} lists {repeated[0]} as several DGL nodes, but a host set holds each name "
                "once; give every node its own name or address"
            )
        return hosts
    reader = _Reader(format)
    for number, line in _file_lines(path):
        with _located(path, number, line):
            reader.read(_without_queue(line) if format == "slots" else line, may_have_columns=True)
    if not reader.tally.hosts:
        raise _no_hosts(path)
    return reader.hosts()


def read_dgl(path: str | os.PathLike[str]) -> list[tuple[str, int | None]]:
    """Return each node of the DGL ``ip_config`` at ``path``, with its graph servers' first port or None."""
    nodes = []
    for number, line in _file_lines(path):
        with _located(path, number, line):
            name, *rest = line.split()
            if len(rest) > 1:
                raise SpecError("expected an address and at most a server port")
            host = Host(name, port=_number("the port", rest[0]) if rest else None)
            nodes.append((host.name, host.port))
    return nodes


def format_hosts(hosts: Iterable[Host]) -> str:
    """Folded text that ``parse_hosts`` reads back. Variables are left out: they may be secret."""
    entries = []
    for (before, after), alike in groupby(hosts, _decoration):
        for pattern in fold_patterns(host.name for host in alike):
            entries.append(before + (f"[{pattern}]" if ":" in pattern else pattern) + after)
    return ",".join(entries)


def _decoration(host: Host) -> tuple[str, str]:
    options = {"port": host.port, "address": host.address, "interface": host.interface}
    after = "".join(f" {key}={value}" for key, value in options.items() if value)
    if host.slots:
        after = (f":{host.slots}" if host.slots <= MAX_SLOTS else f" slots={host.slots}") + after
    return f"{host.user}@" if host.user else "", after


def _lines(text: str) -> Iterator[tuple[int, str]]:
    text = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip():
            yield number, line


def _file_lines(path: str | os.PathLike[str]) -> list[tuple[int, str]]:
    lines = list(_lines(read_text(path, "host file")))
    if not lines:
        raise _no_hosts(path)
    return lines


def _no_hosts(path: str | os.PathLike[str]) -> SpecError:
    return SpecError(f"the host file {os.fspath(path)!r} lists no hosts; write one on each line")


@contextmanager
def _located(path: str | os.PathLike[str], number: int, line: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{os.fspath(path)}, line {number} ({line[:120]!r}): {error}") from None


def _without_queue(line: str) -> str:
    """Grid Engine writes ``host slots queue@host processors``."""
    words = line.split()
    if len(words) in (3, 4) and words[1].isdigit():
        _, at, queue_host = words[2].partition("@")
        is_own_queue = at and queue_host.partition(".")[0].lower() == words[0].partition(".")[0].lower()
        if is_own_queue or words[-1].upper() in ("UNDEFINED", "<NULL>"):
            return " ".join(words[:2])
    return line


def _number(what: str, text: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise SpecError(f"{what} must be a whole number, not {text!r}")
    return int(text)


class _Reader:
    def __init__(self, format: str | None) -> None:
        self.format = format
        self.tally = Tally()
        self._uncounted: set[str] = set()
        self._one_slot_per_mention = format in ("mpich", "pbs")

    def read(self, line: str, may_have_columns: bool = False) -> None:
        # Splitting, unlike a pattern with leading spaces, stays linear on a long run of blanks.
        line = "=".join(part.strip() for part in line.split("="))
        words = _WORD.findall(_BINDING.sub("", line))
        if self.format == "deepspeed":
            del words[2:]
        entries: list[tuple[str, dict[str, str]]] = []
        for word in words:
            if entries and ("=" in word or word.isdigit()):
                self._read_option(word, *entries[-1])
            else:
                entries.append((word, {}))
        if may_have_columns and len(entries) > 1:
            self._refuse_columns(line, entries)
        for entry, options in entries:
            self._read_entry(entry, options)

    def _refuse_columns(self, line: str, entries: list[tuple[str, dict[str, str]]]) -> None:
        """A word beside a host may be another host, or a column such as its rack. Neither is guessed."""
        counted = [_has_count(entry) or "slots" in options for entry, options in entries]
        if self.format == "slots":
            is_list = all(counted) and not re.search(r"[\s,][0-9]+\s+[^\s,=]+(?![^\s,])", line)
        else:
            is_plain_text = self.format is None and not entries[0][1]
            is_list = all(counted) or not counted[0] or "," in line or is_plain_text
        if not is_list:
            raise SpecError(
                f"{entries[1][0]!r} could be another host or a further column; "
                "give each host a line of its own, and put # before anything else"
            )

    def hosts(self) -> tuple[Host, ...]:
        if self._one_slot_per_mention:
            return tuple(
                attrs.evolve(host, slots=1) if host.slots is None and host.name in self._uncounted else host
                for host in self.tally.hosts
            )
        return self.tally.hosts

    def _read_option(self, word: str, entry: str, options: dict[str, str]) -> None:
        if word.isdigit():
            if entry.endswith(":") and not is_ipv6(entry):
                raise SpecError(f"write {entry}{word}, with nothing between the colon and the slots")
            if _has_count(entry):
                raise SpecError(
                    f"{entry} has its slots already, and {word} is not a host name. To choose GPUs, set "
                    "CUDA_VISIBLE_DEVICES; for an SSH port, write port=N"
                )
            if self.format != "slots":
                raise SpecError(
                    f"the {word} after {entry} could be slots or a port; write {entry}:{word} for slots or "
                    f"'{entry} port={word}' for an SSH port, or read the file with format='slots' or "
                    "format='dgl'"
                )
            word = f"slots={word}"
        key, _, value = word.partition("=")
        if key.lower() not in _OPTIONS:
            raise SpecError(
                f"unknown option {key!r} after {entry}; use slots, user, port, address or interface"
            )
        _set_once(options, _OPTIONS[key.lower()], value, entry)

    def _read_entry(self, entry: str, options: dict[str, str]) -> None:
        user, at, pattern = entry.rpartition("@")
        if at:
            _set_once(options, "user", user, entry)
        if _has_count(entry):
            pattern, _, count = pattern.rpartition(":")
            if _number(f"the slot count in {entry!r}", count) > MAX_SLOTS:
                raise SpecError(
                    f"the number in {entry!r} counts slots, and {count} is too many; "
                    f"for an SSH port write '{pattern} port={count}'"
                )
            _set_once(options, "slots", count, entry)
        stated = options.get("slots", options.get("max_slots"))
        if stated is None and self.format in ("deepspeed", "horovod"):
            raise SpecError(f"a {self.format} host file needs a count: write '{entry} slots=N'")
        slots = None if stated is None else _number(f"the slots of {pattern}", stated)
        port = _number(f"the port of {pattern}", options["port"]) if "port" in options else None
        bracketed_address = pattern[:1] + pattern[-1:] == "[]" and is_ipv6(pattern[1:-1])
        for name in [pattern[1:-1]] if bracketed_address else expand(pattern):
            if slots is None:
                # Where repeats count slots (a, a, b), the host that is named once has one.
                self._one_slot_per_mention |= name in self._uncounted
                self._uncounted.add(name)
            self.tally.add(
                Host(
                    name,
                    slots,
                    user=options.get("user"),
                    port=port,
                    address=options.get("address"),
                    interface=options.get("interface"),
                )
            )


def _has_count(entry: str) -> bool:
    pattern = entry.rpartition("@")[2]
    return ":" in pattern and not is_ipv6(pattern) and not pattern.endswith("]")


def _set_once(options: dict[str, str], key: str, value: str, entry: str) -> None:
    if options.setdefault(key, value) != value:
        raise SpecError(f"{entry} has two values for {key}: {options[key]!r} and {value!r}")
