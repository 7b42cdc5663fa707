import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import require_mpirun
from support.launching import MPIS
from support.pythons import bare_python

ROOT = Path(__file__).parents[2]


def files(package):
    return {p.relative_to(package) for p in package.rglob("*") if p.is_file() and p.suffix != ".pyc"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment that has the wheel, and no way to the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    source = folder / "source"
    shutil.copytree(ROOT / "launchlib", source / "launchlib")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python = bare_python(folder / "env", with_packages=True)
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", *offline, source], check=True)
    shutil.rmtree(source)
    return folder / "env"


def test_the_wheel_has_every_file_and_runs_outside_the_checkout(installed, tmp_path):
    assert files(next(installed.glob("lib/*/site-packages/launchlib"))) == files(ROOT / "launchlib")

    release = next(installed.glob("lib/*/site-packages/launchlib-*.dist-info")).stem
    said = subprocess.check_output([installed / "bin/launchlib", "--version"], text=True)
    assert said.split() == release.split("-")

    command = [
        installed / "bin/launchlib",
        "run",
        "--via=direct",
        "--backend=none",
        "python",
        "-c",
        "1 / 0",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "rank 0 on localhost raised ZeroDivisionError" in done.stderr


@pytest.mark.parametrize("via", ["torchrun", *MPIS])
def test_the_example_is_shipped_and_trains_on_hosts_with_uneven_slots(installed, network, tmp_path, via):
    shutil.copy(ROOT / "examples/train.py", tmp_path)
    flags = ["--hosts", network.hostset([1, 2]), "--ssh-config", network.ssh.config_file, "--sync", "."]
    flags += [] if via == "torchrun" else ["--via", "mpirun", "--mpirun", require_mpirun(via)]
    command = [installed / "bin/launchlib", "run", *flags, "python", "train.py"]
    said = subprocess.check_output(command, cwd=tmp_path, text=True)
    for rank in range(3):
        assert f"rank {rank} of 3 learned [1.0, -2.0, 3.0, 0.5]" in said
