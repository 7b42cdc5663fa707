"""Runs one program on several test hosts at once, as a platform does."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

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


def fake_gpus(folder, count):
    write_program(folder / "nvidia-smi", "\n".join(f"echo 'GPU {n}: Fake'" for n in range(count)))
