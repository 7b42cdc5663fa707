"""help() explains every public name and each of its arguments, and its examples run."""

import doctest
import functools
import importlib
import inspect
import re
from pathlib import Path

import attrs
import pytest

import launchlib

PINNED = (Path(__file__).parent / "public_names.txt").read_text().splitlines()


def look_up(path):
    owner, name = path.rsplit(".", 1)
    try:
        return getattr(importlib.import_module(owner), name)
    except ModuleNotFoundError:
        return getattr(look_up(owner), name, None)


def names_in(value):
    """Those that its docstring sets apart: as code, or at the head of an entry."""
    text = inspect.getdoc(value) or ""
    return set(re.findall(r"\w+", " ".join(re.findall(r"``.+?``|^ +[\w, ]+:", text, re.M))))


def gaps(line):
    path, has_arguments, _ = line.partition("(")
    value, (owner, name) = look_up(path), path.rsplit(".", 1)
    if not (callable(value) or isinstance(value, property | functools.cached_property)):
        if inspect.isclass(cls := look_up(owner) if "." in owner else None):
            is_field = attrs.has(cls) and name in attrs.fields_dict(cls)
            if not any(name in names_in(base) for base in ([cls] if is_field else cls.__mro__)):
                yield f"{owner} does not explain {name}"
        return
    text = (value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)) or ""
    if not re.fullmatch(r"(\S+ ){3,}\S+\.", text.partition("\n")[0]):
        yield f"{path} does not begin with a line that says what it is"
    if has_arguments and value is not launchlib.Diagnosis:  # Only launchlib makes one.
        for argument in inspect.signature(value).parameters.keys() - {"self"} - names_in(value):
            yield f"{path} does not explain {argument}"


def test_every_public_name_and_argument_is_explained():
    found = [gap for line in PINNED for gap in gaps(line)]
    assert not found, "\n".join(found)


def docstring_of(line):
    return getattr(look_up(line.partition("(")[0]), "__doc__", None) or ""


@pytest.mark.parametrize(
    "line", [line for line in PINNED if "Example:" in docstring_of(line)], ids=lambda line: line.split("(")[0]
)
def test_example_runs(line):
    launcher = launchlib.Launcher("localhost:2", via="direct", backend=None, echo=False)
    names = {"launcher": launcher, **{name: getattr(launchlib, name) for name in launchlib.__all__}}
    example = doctest.DocTestParser().get_doctest(docstring_of(line), names, line, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
