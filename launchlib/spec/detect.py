"""Finds the hosts that a scheduler has allotted to this process."""

from __future__ import annotations

from collections.abc import Callable

from launchlib.errors import SpecError
from launchlib.spec.schedulers import batch, kubeflow, paddle, sagemaker, slurm
from launchlib.spec.schedulers.base import THIS_MACHINE, Allocation, Environ, first_set, integer, is_a_rank
from launchlib.spec.schedulers.sagemaker import SageMakerResources, read_sagemaker

__all__ = ["SageMakerResources", "detect", "read_sagemaker"]  # Stored pickles name the class by this module.

_READERS: dict[str, Callable[[Environ], Allocation | None]] = {
    "Slurm": slurm.read,
    "PBS": batch.read_pbs,
    "LSF": batch.read_lsf,
    "Grid Engine": batch.read_grid_engine,
    "SageMaker": sagemaker.read,
    "Kubeflow": kubeflow.read_torch_job,
    "Paddle's variables": paddle.read,
    "mpirun's default host file": kubeflow.read_mpi_job,
    "MASTER_ADDR, WORLD_SIZE and RANK": kubeflow.read_plain_torch_job,
}

# Where no reader has found the hosts, one of these still says that there are others.
_SIZES = {
    "SLURM_JOB_NUM_NODES": "Slurm",
    "PBS_NUM_NODES": "PBS",
    "NHOSTS": "Grid Engine",
    "FLUX_JOB_NNODES": "Flux",
    "AWS_BATCH_JOB_NUM_NODES": "AWS Batch",
    "SKYPILOT_NUM_NODES": "SkyPilot",
}


def detect(environ: Environ) -> Allocation:
    for source, read in _READERS.items():
        try:
            if allocation := read(environ):
                return allocation
        except SpecError as error:
            raise SpecError(f"cannot take the hosts from {source}: {error}") from None
    for name, scheduler in _SIZES.items():
        if first_set(environ, name) and (count := integer(environ, name)) > 1:
            raise SpecError(
                f"cannot take the hosts from {scheduler}: {name} is {count}, but launchlib finds no list of "
                "them. Pass the hosts yourself, with a Share if each runs this program; or localhost, for "
                "this machine alone"
            )
    _refuse_one_of_several(environ)
    return THIS_MACHINE


def _refuse_one_of_several(environ: Environ) -> None:
    """Lightning's variables, and those of many a platform. WORLD_SIZE counts nodes there, or else ranks."""
    if is_a_rank(environ) or "LAUNCHLIB_JOB_ID" in environ:
        return
    if first_set(environ, "MASTER_ADDR") and first_set(environ, "NODE_RANK"):
        for name, alone in (("NNODES", 1), ("NUM_NODES", 1), ("NODE_RANK", 0)):
            if first_set(environ, name) and (value := integer(environ, name)) > alone:
                raise SpecError(
                    f"MASTER_ADDR is set and {name} is {value}, so this is one of several nodes. Set "
                    "PET_NNODES, PET_NODE_RANK and PET_MASTER_ADDR on each; or use the host localhost, for "
                    "this machine alone"
                )
