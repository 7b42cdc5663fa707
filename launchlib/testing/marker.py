"""Reads ``@pytest.mark.distributed``."""

from __future__ import annotations

import itertools
import re
from typing import Any, NoReturn

import attrs
import pytest

from launchlib.testing import groups

PARAMETER = "_distributed"
ON_RANK = "launchlib-rank"  # The name of the plugin that only a rank's pytest has.
AS_LAUNCHER = "(as the launcher)"  # None is taken: it is a backend.
DECLARATION = (
    "distributed(world_size=2, backend='auto', via='torchrun', timeout=120): run the test on every rank; "
    "lists give one test for each combination"
)
_KEYWORDS = {"world_size", "backend", "via", "timeout"}
_DEFAULT_SIZE = 2


@attrs.frozen
class Shape:
    """The ranks that a test runs on."""

    world_size: int = _DEFAULT_SIZE
    backend: Any = AS_LAUNCHER
    via: Any = AS_LAUNCHER

    def __str__(self) -> str:
        chosen = [value for value in (self.backend, self.via) if value not in (AS_LAUNCHER, None)]
        return "-".join([f"ranks{self.world_size}", *(getattr(value, "name", value) for value in chosen)])


def is_marked(item: pytest.Item) -> bool:
    """Many suites declare a ``distributed`` marker of their own, only to select tests by it."""
    if not (marks := list(item.iter_markers("distributed"))):
        return False
    declared = (line for line in item.config.getini("markers") if re.match(r"distributed\s*($|[(:])", line))
    return (
        all(line == DECLARATION for line in declared)
        or any(mark.kwargs.keys() & _KEYWORDS for mark in marks)
        or any(groups.gets_our_fixture(item, name) for name in ("rank", "world_size"))
    )


def shapes(node: pytest.Item) -> list[Shape]:
    """Every combination that the test's marker asks for."""
    given = _arguments(node)
    given.pop("timeout", None)
    choices = {
        name: list(value) if isinstance(value, list | tuple | range) else [value]
        for name, value in given.items()
    }
    if empty := [name for name, values in choices.items() if not values]:
        _refuse(node, f"got an empty list for {empty[0]}")
    if not all(type(size) is int and size > 0 for size in choices.get("world_size", ())):
        _refuse(node, f"takes world sizes of 1 or more, not {given['world_size']!r}")
    for name in ("backend", "via"):
        for value in choices.get(name, ()):
            if value is not None and not isinstance(getattr(value, "name", value), str):
                _refuse(node, f"takes a name or an object for {name}, as Launcher does, not {value!r}")
    return [Shape(**dict(zip(choices, row, strict=True))) for row in itertools.product(*choices.values())]


def needs_ranks(item: pytest.Item) -> bool:
    """False for a test that runs in pytest's own process."""
    if groups.uses_group(item):
        return not groups.is_under_mpirun()
    return is_marked(item)


def shape_of(item: pytest.Item) -> Shape:
    if groups.uses_group(item):
        if _arguments(item).keys() - {"timeout"}:
            _refuse(item, "takes only timeout on a test with mpi_group, which chooses the ranks itself")
        return Shape(groups.wanted_size(item) or _DEFAULT_SIZE, None, "mpirun")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if PARAMETER in parameters:
        shape: Any = parameters[PARAMETER]
        if shape not in shapes(item):
            _refuse(item, "on a pytest.param cannot change the ranks that the test's own marker chose")
    else:
        shape, *others = shapes(item)
        if others:
            _refuse(item, "takes no lists here, because pytest cannot parametrize this kind of test")
    assert isinstance(shape, Shape)
    if parameters.get("world_size", shape.world_size) != shape.world_size:
        _refuse(item, f"starts {shape.world_size} ranks; give it world_size=[...] in place of parametrize")
    return shape


def timeout_of(item: pytest.Item) -> float:
    seconds = _arguments(item).get("timeout", item.config.getoption("launchlib_timeout"))
    if not is_timeout(seconds):
        _refuse(item, f"takes a timeout in seconds, above 0, not {seconds!r}")
    return float(seconds)


def is_timeout(seconds: object) -> bool:
    return isinstance(seconds, int | float) and not isinstance(seconds, bool) and 0.001 <= seconds < 1e9


def _arguments(node: pytest.Item) -> dict[str, Any]:
    """A test's own marker adds to those of its class and module."""
    given: dict[str, Any] = {}
    for marker in reversed(list(node.iter_markers("distributed")) if is_marked(node) else []):
        if marker.args or marker.kwargs.keys() - _KEYWORDS:
            got = [*map(repr, marker.args), *(f"{name}=" for name in marker.kwargs)]
            _refuse(node, f"takes world_size=, backend=, via= and timeout=; got {', '.join(got)}")
        given.update(marker.kwargs)
    return given


def _refuse(node: pytest.Item, why: str) -> NoReturn:
    pytest.fail(f"{node.nodeid}: pytest.mark.distributed {why}", pytrace=False)
