"""gloo, nccl, smddp and ucc."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping, Sequence

import attrs

from launchlib.backends.base import Backend
from launchlib.spec.facts import HostFacts


@attrs.frozen
class Gloo(Backend):
    name = "gloo"


@attrs.frozen
class Nccl(Backend):
    name = "nccl"
    needs_gpus = True

    def variables(self, host: HostFacts, world_hosts: int) -> Mapping[str, str]:
        # torchrun sets this by itself; without it a rank under another engine outwaits a dead peer.
        return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}


@attrs.frozen
class Smddp(Backend):
    """SageMaker's data parallel library."""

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

    def variables(self, host: HostFacts, world_hosts: int) -> Mapping[str, str]:
        return {
            "SMDATAPARALLEL_USE_SINGLENODE" if world_hosts == 1 else "SMDATAPARALLEL_USE_HOMOGENEOUS": "1"
        }

    def mpirun_wrapper(self, host: HostFacts) -> Sequence[str]:
        return ("smddprun",)


@attrs.frozen(kw_only=True)
class Ucc(Backend):
    """``library`` is libucc's path or folder on the hosts. ``tls`` and ``device`` are UCX's own settings."""

    name = "ucc"

    library: str | None = attrs.field(default=None, converter=attrs.converters.optional(os.fspath))
    tls: str | None = None
    device: str | None = None
    health_check: bool = False
    shared_comm: bool = True

    @property
    def libraries(self) -> Sequence[str]:
        is_file = self.library is not None and ".so" in posixpath.basename(self.library)
        return (
            self.library if self.library and is_file else posixpath.join(self.library or "", "libucc.so.1"),
        )

    @property
    def setup(self) -> str:
        return "from _launchlib.rank.ucc import register; register()"

    def variables(self, host: HostFacts, world_hosts: int) -> Mapping[str, str]:
        chosen = {"UCX_TLS": self.tls, "UCX_NET_DEVICES": self.device}
        return {
            "LAUNCHLIB_UCC_LIBRARY": self.libraries[0],
            "TORCH_UCC_ENABLE_HEALTH_CHECK": str(int(self.health_check)),
            "TORCH_UCC_SHARED_COMM": str(int(self.shared_comm)),
            **{name: value for name, value in chosen.items() if value},
        }

    def mpirun_options(self, host: HostFacts) -> Sequence[str]:
        if host.mpi is None or host.mpi.flavor != "openmpi":
            return ()
        # Without the priority Open MPI passes over UCC in silence. A build without UCC ignores both.
        return ("--mca", "coll_ucc_enable", "1", "--mca", "coll_ucc_priority", "100")
