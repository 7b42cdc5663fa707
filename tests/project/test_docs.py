"""The examples in the manual run, and its links lead somewhere."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- (not run|file): ([^\n]+) -->\n)?```python\n(.*?)^```$", re.M | re.S)
ON_A_CLUSTER = [ROOT / "README.md", DOCS / "tutorial.md"]  # display/test_tutorial.py runs these.
PROGRAMS = [page for page in PAGES if BLOCK.search(page.read_text()) and page not in ON_A_CLUSTER]


def page_id(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", PROGRAMS, ids=page_id)
def test_examples_run(page, tmp_path):
    """A page's blocks are one program. One that names a file is saved there, and run if it is a test."""
    shutil.copy(ROOT / "examples" / "train.py", tmp_path)
    program = []
    for kind, detail, source in BLOCK.findall(page.read_text()):
        if kind == "file":
            (tmp_path / detail).write_text(source)
        elif kind == "not run":
            compile(source, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        else:
            program.append(source)
    (tmp_path / "page.py").write_text("\n".join(program))
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)
    if list(tmp_path.glob("test_*.py")):
        subprocess.run([sys.executable, "-m", "pytest", f"--basetemp={tmp_path}/t"], cwd=tmp_path, check=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    pages = [page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md") if page != index]
    assert [page for page in pages if f"({page})" not in index.read_text()] == []


def test_the_pages_that_source_names_exist():
    folders = ["launchlib", "tests", "benchmarks", "examples", "notebooks"]
    sources = [
        path for folder in folders for kind in ("*.py", "*.ipynb") for path in (ROOT / folder).rglob(kind)
    ]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []
