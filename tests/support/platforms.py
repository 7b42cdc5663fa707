"""Runs one program on several test hosts at once, as a platform does, and gives hosts stand-in GPUs."""

import contextlib
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from support import require

TRAIN = Path(__file__).parents[2] / "examples/train.py"


class Started:
    """``output`` holds both streams so far."""

    def __init__(self, host, argv, env, undo, **options):
        self._log = undo.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115 - closed by undo
        self.process = host.popen(argv, env=env, stdout=self._log, stderr=subprocess.STDOUT, **options)
        undo.callback(self.process.wait)
        undo.callback(self.process.kill)

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def ends_with(self, code):
        """Waits, and gives the output."""
        try:
            self.process.wait(100)
        finally:
            assert self.process.returncode == code, f"exit code {self.process.returncode}:\n{self.output}"
        return self.output


@contextlib.contextmanager
def starter():
    """Gives ``start(host, argv, env)``, and kills what is left of it afterwards."""
    with contextlib.ExitStack() as undo:
        yield lambda host, argv, env, **options: Started(host, argv, env, undo, **options)


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def fake_gpus(folder, count, *, cuda="13.0", capability="9.0", error=0, hangs=False, used=()):
    """Puts a driver with so many 80 GB cards in ``folder``, for LD_LIBRARY_PATH, and nvidia-smi, for PATH.

    It needs nothing outside the folder, and a second call changes it. ``cuda`` is the newest CUDA that it
    runs, ``error`` what ``cuInit`` returns (803 after half an upgrade), ``used`` the bytes taken, by card.
    """
    write_program(folder / "nvidia-smi", "\n".join(f"echo 'GPU {n}: Fake'" for n in range(count)))
    major, minor = map(int, cuda.split("."))
    numbers = [count, 1000 * major + 10 * minor, capability.replace(".", ""), error, int(hangs), 80 * 10**9]
    (folder / "cards").write_text(" ".join(map(str, [*numbers, *used])))
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        if not (folder / name).exists():
            (folder / name).write_bytes(_driver())


def fake_torch(folder, version="2.9.0", *, cuda="12.8", hip=None, xpu=None):
    """Puts a build of torch in ``folder``, for PYTHONPATH. It can be looked at, and not imported."""
    (folder / "torch").mkdir(parents=True, exist_ok=True)
    (folder / "torch/__init__.py").write_text("raise SystemExit('the stand-in for torch was imported')")
    builds = [f"{name}: Optional[str] = {v!r}" for name, v in {"cuda": cuda, "hip": hip, "xpu": xpu}.items()]
    (folder / "torch/version.py").write_text("\n".join([f"__version__ = {version!r}", *builds, ""]))


def torch_on_cards(folder, **build):
    """Like fake_torch, but importing it gives this machine's torch, with its CPU acting as the cards."""
    fake_torch(folder, **build)
    shutil.copy(Path(__file__).with_name("cards.py"), folder / "torch/__init__.py")


@functools.cache
def _driver():
    require(shutil.which("gcc"), "needs gcc, to build the stand-in driver; .ci/run installs it")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("driver.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", f"{folder}/driver.so", source, "-ldl"], check=True)
        return Path(folder, "driver.so").read_bytes()
