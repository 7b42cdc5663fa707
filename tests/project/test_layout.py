"""Imports point down, hosts get only what they can run, and the caller loads nothing heavy."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "launchlib"
FLOORS = [
    "agent rank",
    "errors failure jupyter markup report spec stacks transcript",
    "transport",
    "backends elastic planning",
    "protocol runtime",
    "launcher old_pickles parsing",
    "__init__",
    "__main__ cli collectives dgl notebook paddle sagemaker testing",
]
FLOOR_OF = {name: number for number, names in enumerate(FLOORS) for name in names.split()}
EDGES = FLOORS[-1].split()
PUBLIC = ["__init__", "backends", "parsing"]
DISPLAY = ["jupyter", "markup", "report", "transcript"]  # They format text, and know nothing of launches.
FILES = sorted(PACKAGE.rglob("*.py"))


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(path):
    """The absolute names that a file imports when it runs, at any depth."""
    pending = [ast.parse(path.read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            continue
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        pending += ast.iter_child_nodes(node)


def own_imports(path):
    for name in imports(path):
        if name.startswith("launchlib."):
            part = name.split(".")[1]
            yield name, part if part in FLOOR_OF else "__init__"


def test_imports_point_down():
    upward = [
        (str(path.relative_to(PACKAGE)), name)
        for path in FILES
        for name, part in own_imports(path)
        if FLOOR_OF[part] > FLOOR_OF[part_of(path)]
    ]
    assert upward == [("__init__.py", "launchlib.notebook.magic.register")]  # IPython looks for it there.


def test_edges_use_only_public_names():
    private = [
        (str(path.relative_to(PACKAGE)), name)
        for path in FILES
        for name, part in own_imports(path)
        if part_of(path) in EDGES and part != part_of(path)
        if name.count(".") > 2 or part not in (*PUBLIC, *DISPLAY, *EDGES)
    ]
    assert private == []


@pytest.mark.parametrize(("part", "allowed"), [("agent", set()), ("rank", {"torch"})])
def test_what_travels_needs_only_python_3_8(part, allowed):
    for path in (PACKAGE / part).rglob("*.py"):
        ast.parse(path.read_text(), feature_version=(3, 8))
        tops = {name.partition(".")[0] for name in imports(path)}
        assert tops - sys.stdlib_module_names - {"_launchlib"} <= allowed, path


def test_only_the_transport_knows_fabric():
    users = {
        part_of(path) for path in FILES for name in imports(path) if name.startswith(("fabric", "paramiko"))
    }
    assert users == {"transport"}


def test_the_caller_loads_nothing_heavy_even_for_a_launch():
    code = (
        "import sys; from launchlib import Launcher\n"
        "Launcher('localhost', via='direct', backend=None).run('true'); print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {
        "torch",
        "fabric",
        "paramiko",
        "IPython",
        "mpi4py",
        "asyncio",
        "numpy",
        "cloudpickle",
    }
