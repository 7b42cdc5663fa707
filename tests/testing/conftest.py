import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import attrs
import pytest


@attrs.frozen
class Ran:
    code: int
    text: str
    cases: dict
    folder: object

    @property
    def outcomes(self):
        kinds = ("failure", "error", "skipped")
        return {
            name: next((kind for kind in kinds if case.find(kind) is not None), "passed")
            for name, case in self.cases.items()
        }

    def detail(self, name):
        return "\n".join(f"{part.get('message')}\n{part.text}" for part in self.cases[name])


@pytest.fixture(scope="session")
def run_suite(tmp_path_factory):
    """Writes a suite and runs a real pytest on it, in a process of its own."""

    def run(source, *args, before=(), env=None, **other_files):
        folder = tmp_path_factory.mktemp("suite")
        for name, text in {"test_suite": source, **other_files}.items():
            (folder / f"{name}.py").write_text(textwrap.dedent(text))
        (folder / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\njunit_logging = all\n")
        options = ["-p", "no:hypothesispytest", f"--basetemp={folder}/tmp", "--junitxml=report.xml", "-rA"]
        if before:
            del options[2]  # Every process would empty the same folder.
        done = subprocess.run(
            [*before, sys.executable, "-m", "pytest", *options, *args],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(done.stdout)
        report = folder / "report.xml"
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        return Ran(done.returncode, done.stdout, {case.get("name"): case for case in cases}, folder)

    return run
