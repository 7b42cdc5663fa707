"""Every public name is a promise: public_names.txt may gain lines, and a line may only gain options."""

import importlib
import inspect
import re
from pathlib import Path

import attrs

HERE = Path(__file__).parent
MODULES = ["", ".backends", ".cli", ".collectives", ".dgl", ".paddle", ".parsing", ".sagemaker", ".testing"]
MODULES += [".rank.ucc"]
MADE_BY_LAUNCHLIB = {"Cluster", "Job", "JobFailed", "JobTimeout", "Result", "Session"}
MADE_BY_LAUNCHLIB |= {"Debugger", "HostReport", "JobInfo", "Plan", "Pool", "Process", "Report"}


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return ""
    bare = [p.replace(annotation=p.empty) for p in found if p.name != "self"]
    return str(inspect.Signature(bare))


def members(cls):
    fields = [field.name for field in attrs.fields(cls)] if attrs.has(cls) else []
    ours = [base for base in cls.__mro__ if base.__module__.startswith("launchlib")]
    for name in sorted({*fields, *(name for base in ours for name in vars(base))}):
        if not name.startswith("_"):
            member = getattr(cls, name, None)
            yield name + (parameters(member) if inspect.isroutine(member) else "")


def surface():
    for suffix in MODULES:
        module = importlib.import_module(f"launchlib{suffix}")
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + (parameters(value) if callable(value) and name not in MADE_BY_LAUNCHLIB else "")
            yield from (f"{path}.{member}" for member in (members(value) if inspect.isclass(value) else ()))


def test_the_public_names_are_the_pinned_ones():
    assert list(surface()) == (HERE / "public_names.txt").read_text().splitlines()


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"\w+", (HERE.parents[1] / "docs" / "reference" / "api.md").read_text()))
    names = {name for suffix in MODULES for name in importlib.import_module(f"launchlib{suffix}").__all__}
    assert names - words == set()
