"""The tutorial runs as it is written, in a kernel, on SSH hosts and on Slurm, and shows what it says."""

import os
import re
import shutil
from pathlib import Path

import pytest
from support import wait_until

import launchlib
from launchlib import JobInfo

ROOT = Path(__file__).parents[2]
CELL = re.compile(r"^(?:<!-- file: (\S+) -->\n)?```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)
COLOUR = re.compile(r"\x1b\[[\d;]*m")


@pytest.fixture
def readers_kernel(start_kernel, network, lab, tmp_path):
    """Its ssh knows the tutorial's names. A wrapper, since ssh does not take its folder from $HOME."""
    hosts = Path(network.ssh.config_file).read_text().replace("Host *", "Host gpu*")
    hosts = hosts.replace("node0", "gpu1").replace("node1", "gpu2")
    login = Path(lab.ssh.config_file).read_text().replace(f"Host {lab.login.name}", "Host cluster")
    (tmp_path / "config").write_text(hosts + login)
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {tmp_path}/config "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    (tmp_path / "project").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        kernel = start_kernel(tmp_path / "project")
    yield kernel
    kernel.close()


@pytest.mark.watchdog(600)
def test_the_tutorial(readers_kernel, lab, tmp_path):
    kernel = readers_kernel
    for file, source, promised in CELL.findall((ROOT / "docs" / "tutorial.md").read_text()):
        if file:
            (tmp_path / "project" / file).write_text(source)
            continue
        must_raise = promised.startswith(("JobFailed", "JobTimeout"))
        cell = kernel.run(source, check=not must_raise)
        shown = COLOUR.sub("", cell.error or "") if must_raise else cell.text
        assert re.search(".*".join(map(re.escape, promised.strip().split("..."))), shown, re.S), shown
        if "cluster.start(" in source:
            kernel.wait_until(lambda cell=cell: "loss" in cell.html and "<svg" in cell.html)
            assert len(lab.jobs()) == 1
    assert {job.hosts for job in JobInfo.all()} >= {"localhost", "gpu[1-2]", "n[1-2]"}
    wait_until(lambda: not lab.jobs(), 120, "the allocation to be released")


@pytest.mark.watchdog(400)
def test_the_readme(readers_kernel, tmp_path):
    """With fewer GPUs, and to save time with no uv and no torch, which other tests bring to hosts."""
    [(_, source, _)] = CELL.findall((ROOT / "README.md").read_text())
    changes = {"_node=8": "_node=1", "me@cluster": "cluster", ", uv=True)": "), via='direct', backend=None"}
    for written, ours in changes.items():
        assert written in source
        source = source.replace(written, ours)
    (tmp_path / "project" / "train.py").write_text("import os; print('one of', os.environ['WORLD_SIZE'])")
    assert "one of 2" in readers_kernel.run(source).text
    assert readers_kernel.run("scores").text == "[[0.1], [0.01], [0.001]]"


@pytest.mark.parametrize("skipped", ["2. Hosts", "3. A Slurm"])
def test_a_part_that_may_be_skipped_imports_nothing_for_the_rest(skipped):
    parts = (ROOT / "docs" / "tutorial.md").read_text().split("\n## ")
    [part] = [part for part in parts if part.startswith(skipped)]
    parts.remove(part)
    code = "".join(source for _, source, _ in CELL.findall("\n".join(parts)))
    imported = set(re.findall(r"\w+", " ".join(re.findall(r"from launchlib import (.*)", code))))
    assert set(re.findall(r"(\w+)\(", code)) & set(launchlib.__all__) == imported
