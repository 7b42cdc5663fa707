"""What a training container holds: SageMaker's folders and files, devices, and perhaps SMDDP."""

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
        """As ``hyperparameters.json`` has them, where each is text that may hold JSON; else from ``SM_*``."""
        if (values := self._config("hyperparameters")) is not None:
            return values
        known = {**self._variable("SM_HPS"), **self._variable("SM_FRAMEWORK_PARAMS")}
        return {name: json.dumps(value) for name, value in known.items()}

    def resource_config(self) -> dict[str, Any]:
        return self._config("resourceconfig") or self._variable("SM_RESOURCE_CONFIG")

    def channels(self) -> dict[str, Any]:
        """Each channel's settings. A folder that was put there by hand has none."""
        folders = sorted(path.name for path in self.base.glob("input/data/*") if path.is_dir())
        return {**{name: {} for name in folders}, **(self._config("inputdataconfig") or {})}

    def count_gpus(self) -> int:
        return sum(line.startswith(b"GPU ") for line in self._ask("nvidia-smi", "-L").splitlines())

    def count_neurons(self, instance_type: str) -> int:
        """The cores of Trainium and Inferentia chips."""
        if instance_type == "ml.trn2.48xlarge":
            return 64  # As the toolkit has it: programs use that chip's cores in pairs.
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            return sum(chip.get("nc_count", 0) for chip in json.loads(self._ask("neuron-ls", "-j")))
        return 0

    def has_program(self, name: str) -> bool:
        return shutil.which(name, path=self._path) is not None

    def has_smddp(self) -> bool:
        """Found without an import, which would load torch. Its parent package also holds other libraries."""
        family = importlib.util.find_spec("smdistributed")
        folders = list(family.submodule_search_locations or ()) if family else []
        module = importlib.machinery.PathFinder.find_spec("dataparallel", folders)
        return bool(module and self.has_program("smddprun"))

    def record(self, outcome: str, text: str = "") -> None:
        """Write ``success`` or ``failure``. What the user's code has put there stays."""
        # SageMaker goes by the exit code, so a full disk must not replace the job's own error.
        with contextlib.suppress(OSError):
            if self.base.is_dir():
                (self.base / "output").mkdir(exist_ok=True)
                with open(self.base / "output" / outcome, "x", encoding="utf-8", errors="replace") as file:
                    file.write(text)

    def _config(self, name: str) -> dict[str, Any] | None:
        path = self.base / f"input/config/{name}.json"
        return _json_object(str(path), read_text(path, name)) if path.exists() else None

    def _variable(self, name: str) -> dict[str, Any]:
        return _json_object(name, self.environ.get(name) or "{}")

    def _ask(self, *argv: str) -> bytes:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(argv, env=self.environ, capture_output=True, check=True, timeout=120).stdout
        return b""


def _json_object(source: str, text: str) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except ValueError as error:
        raise SpecError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise SpecError(f"{source} must hold a JSON object of names and values")
    return values


def decoded(hyperparameter: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(hyperparameter)
    return hyperparameter
