"""``slurm.json``: it marks a job that was left to Slurm's queue, and leads back to it.

Such a job's controller runs in the allocation, and writes the job's folder on the cluster. The folder on the
machine that submitted it is a copy, unless that machine is the login host.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import attrs

from launchlib.errors import LaunchError
from launchlib.jobstore.records import RECEIPT, Record, replace
from launchlib.spec.access import Access

VERSION = 1


@attrs.frozen(kw_only=True)
class Receipt:
    """``access`` is the launcher's, and ``reason`` is why the job waited when Slurm was last asked.

    A copy has an ``origin``, and ``is_whole`` once nothing more will come from there.
    """

    slurm_job: str
    access: dict[str, Any]
    cluster: str | None = None
    reason: str = ""
    origin: str | None = None
    is_whole: bool = False

    def completed(self, record: Record) -> Record:
        """With the way to its nodes from here."""
        access = {**self.access, "hosts": record.access["hosts"], "slurm_job": self.slurm_job}
        return attrs.evolve(record, access=access)

    def to_bytes(self) -> bytes:
        return json.dumps({"version": VERSION, **attrs.asdict(self, recurse=False)}).encode()

    def write(self, folder: Path) -> None:
        replace(folder / RECEIPT, self.to_bytes())

    @classmethod
    def read(cls, folder: Path) -> Receipt | None:
        """None for any other job."""
        path = folder / RECEIPT
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("version")) > VERSION:
                raise LaunchError(f"{path} has format {version}, which needs a newer launchlib; upgrade it")
            receipt = cls(**fields)
            is_sound = Access.from_dict(receipt.access).hosts.slurm and receipt.slurm_job.isdecimal()
            if not (is_sound and (receipt.origin is None or os.path.isabs(receipt.origin))):
                raise ValueError("it names no Slurm job, or no folder")
            return receipt
        except FileNotFoundError:
            return None
        except OSError as error:
            raise LaunchError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise LaunchError(f"{path} is damaged ({error!r}); the logs lie beside it") from None
