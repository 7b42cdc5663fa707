"""What a training container holds: SageMaker's folders and files, GPUs, and perhaps SMDDP."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launchlib import SpecError
from launchlib.parsing import read_text


class Container:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ = environ
        self.base = Path(os.path.abspath(environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml"))
        self._path = f"{os.path.dirname(sys.executable)}:{environ.get('PATH', os.defpath)}"

    def hyperparameters(self) -> dict[str, Any]:
        """From ``hyperparameters.json``, where each value is text that may hold JSON; else from ``SM_*``."""
        path = self.base / "input/config/hyperparameters.json"
        if path.exists():
            values = _json_object(str(path), read_text(path, "hyperparameters"))
            return {name: _decoded(value) for name, value in values.items()}
        sources = filter(self.environ.get, ("SM_HPS", "SM_FRAMEWORK_PARAMS"))
        return {k: v for name in sources for k, v in _json_object(name, self.environ[name]).items()}

    def folders(self) -> dict[str, str]:
        """Under the names by which scripts written for the toolkit look them up."""
        places = {"MODEL_DIR": "model", "OUTPUT_DIR": "output", "OUTPUT_DATA_DIR": "output/data"}
        for channel in self.base.glob("input/data/*/"):
            name = channel.name.upper().replace("-", "_")
            if name.isascii() and f"_{name}".isidentifier() and channel.is_dir():
                places[f"CHANNEL_{name}"] = f"input/data/{channel.name}"
        return {f"SM_{name}": str(self.base / place) for name, place in places.items()}

    def count_gpus(self) -> int:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            listing = subprocess.run(
                ["nvidia-smi", "-L"], env=self.environ, capture_output=True, check=True, timeout=120
            )
            return sum(line.startswith(b"GPU ") for line in listing.stdout.splitlines())
        return 0

    def has_smddp(self) -> bool:
        """Found without an import, which would load torch. Its parent package also holds other libraries."""
        family = importlib.util.find_spec("smdistributed")
        folders = list(family.submodule_search_locations or ()) if family else []
        module = importlib.machinery.PathFinder.find_spec("dataparallel", folders)
        return bool(module and shutil.which("smddprun", path=self._path))

    def record(self, outcome: str, text: str = "") -> None:
        """Write ``success`` or ``failure``. What the user's code has put there stays."""
        # SageMaker goes by the exit code, so a full disk must not replace the job's own error.
        with contextlib.suppress(OSError):
            if self.base.is_dir():
                (self.base / "output").mkdir(exist_ok=True)
                with open(self.base / "output" / outcome, "x", encoding="utf-8", errors="replace") as file:
                    file.write(text)


def _json_object(source: str, text: str) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except ValueError as error:
        raise SpecError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise SpecError(f"{source} must hold a JSON object of names and values")
    return values


def _decoded(value: Any) -> Any:
    """Numbers stay as they are written: a script may want 1e-4 or 1.10 as text."""
    with contextlib.suppress(ValueError, TypeError):
        decoded = json.loads(value)
        return value if type(decoded) in (int, float) else decoded
    return value
