"""gloo, nccl and smddp."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from launchlib.backends.base import Backend
from launchlib.spec.facts import HostFacts
from launchlib.spec.state import restorable


@restorable
@attrs.frozen
class Gloo(Backend):
    """torch's backend for CPUs, the same as ``backend="gloo"``. The hosts need only torch."""

    name = "gloo"


@restorable
@attrs.frozen
class Nccl(Backend):
    """torch's backend for GPUs, the same as ``backend="nccl"``. Each rank needs a GPU of its own."""

    name = "nccl"
    needs_gpus = True

    def variables(self, host: HostFacts, world_hosts: int) -> Mapping[str, str]:
        return {
            # torch's own default. torchrun's 1 first aborts the communicator, which can hang, and which lets
            # the rank run on with the tensors of an unfinished collective until the process ends.
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
            # The watchdog sleeps up to four times this long between a failure and its abort.
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
        }


@restorable
@attrs.frozen
class Smddp(Backend):
    """SageMaker's data parallel library, the same as ``backend="smddp"``. It runs only on AWS."""

    name = "smddp"
    needs_gpus = True

    @property
    def modules(self) -> Sequence[str]:
        return ("torch", "smdistributed.dataparallel")

    @property
    def programs(self) -> Sequence[str]:
        return ("smddprun",)

    @property
    def setup(self) -> str:
        return "import smdistributed.dataparallel.torch.torch_smddp"

    def problem(self, host: HostFacts, ranks: int) -> str | None:
        # The library is built for one build of torch, and checks that itself.
        return super().problem(attrs.evolve(host, torch_has_gpu=True), ranks)

    def variables(self, host: HostFacts, world_hosts: int) -> Mapping[str, str]:
        return {
            "SMDATAPARALLEL_USE_SINGLENODE" if world_hosts == 1 else "SMDATAPARALLEL_USE_HOMOGENEOUS": "1"
        }

    def mpirun_wrapper(self, host: HostFacts) -> Sequence[str]:
        return ("smddprun",)
