import shutil
import subprocess
import sys
from pathlib import Path

from support.pythons import bare_python

ROOT = Path(__file__).parents[2]


def files(package):
    return {p.relative_to(package) for p in package.rglob("*") if p.is_file() and p.suffix != ".pyc"}


def test_the_wheel_has_every_file_and_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "launchlib", source / "launchlib")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python = bare_python(tmp_path / "env", with_packages=True)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", *offline, source], check=True)
    shutil.rmtree(source)
    assert files(next(tmp_path.glob("env/lib/*/site-packages/launchlib"))) == files(ROOT / "launchlib")

    installed = next(tmp_path.glob("env/lib/*/site-packages/launchlib-*.dist-info")).stem
    said = subprocess.check_output([tmp_path / "env/bin/launchlib", "--version"], text=True)
    assert said.split() == installed.split("-")

    command = [
        tmp_path / "env/bin/launchlib",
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
