"""Imports point down, hosts get only what they can run, and the caller loads nothing heavy."""

import ast
import collections
import graphlib
import importlib.util
import sys
from pathlib import Path

from launchlib.controller.agents import bootstrap

PACKAGE = Path(__file__).parents[2] / "launchlib"
# A module stands on the floor that names the longest start of its name.
FLOORS = [
    "agent protocol rank",
    "display.jupyter display.markup display.progress display.transcript errors failure report spec stacks",
    "transport",
    "backends elastic planning",
    "jobstore",
    "display protocol.codec protocol.control protocol.shares protocol.unversioned",
    "client controller",
    "launcher old_pickles parsing",
    "__init__",
    "__main__ cli collectives dgl paddle sagemaker testing",
]
FLOOR_OF = {name: number for number, names in enumerate(FLOORS) for name in names.split()}
TOOLS = FLOORS[-1].split()
PUBLIC = ["__init__", "backends", "parsing"]
# They know nothing of launches.
TEXT = ["display.jupyter", "display.markup", "display.progress", "display.transcript", "report"]
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}


def part_of(module):
    return max((part for part in FLOOR_OF if f"{module}.".startswith(f"{part}.")), key=len)


def imports(module, with_types=False):
    """The absolute names that a file imports, at any depth."""
    package = ".".join(MODULES[module].relative_to(PACKAGE.parent).parent.parts)
    pending = [ast.parse(MODULES[module].read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING" and not with_types:
            continue
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        pending += ast.iter_child_nodes(node)


def own_imports(module, with_types=False):
    names = [n.removeprefix("launchlib.") for n in imports(module, with_types) if n.startswith("launchlib.")]
    return {name if name in MODULES else name.rpartition(".")[0] or "__init__" for name in names} - {module}


def edges(with_types=False):
    return [(module, other) for module in MODULES for other in own_imports(module, with_types)]


def test_imports_point_down():
    assert [(a, b) for a, b in edges(True) if FLOOR_OF[part_of(b)] > FLOOR_OF[part_of(a)]] == []


def test_the_caller_and_the_controller_share_no_code_of_their_own():
    assert [edge for edge in edges(True) if {*map(part_of, edge)} == {"client", "controller"}] == []


def test_no_import_circle_not_even_for_types():
    graphlib.TopologicalSorter({module: own_imports(module, True) for module in MODULES}).prepare()


def test_no_two_classes_have_one_name():
    names = collections.Counter(
        node.name
        for path in MODULES.values()
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    released = {"Link", "Training"}  # collectives and sagemaker have public classes of these names.
    assert {name for name, count in names.items() if count > 1} == released


def test_tools_use_only_public_names():
    private = [
        (module, other)
        for module, other in edges()
        if part_of(module) in TOOLS and part_of(other) != part_of(module)
        if other not in (*PUBLIC, *TEXT, *TOOLS)
    ]
    assert private == []


def test_what_travels_needs_only_python_3_8_and_itself():
    paths = {*bootstrap.AGENT_PATHS, *PACKAGE.glob("rank/**/*.py")}
    travels = {module for module, path in MODULES.items() if path in paths}
    for module in travels:
        ast.parse(MODULES[module].read_text(), feature_version=(3, 8))
        tops = {name.partition(".")[0] for name in imports(module)} - {"launchlib", "_launchlib"}
        assert tops - sys.stdlib_module_names <= ({"torch"} if part_of(module) == "rank" else set()), module
        assert own_imports(module) <= travels, module
        assert "\nfrom launchlib" not in MODULES[module].read_text(), module


def test_what_lies_in_an_agents_folder_from_the_start_needs_nothing_else():
    there = {module for module, path in MODULES.items() if path in bootstrap.FOLDER_PATHS}
    needed = {other for module in there for other in own_imports(module)}
    assert needed - there == {"rank.abort"}  # Only in a session, which has the other files too.


def test_only_the_transport_knows_fabric():
    users = {part_of(m) for m in MODULES for name in imports(m) if name.startswith(("fabric", "paramiko"))}
    assert users == {"transport"}
