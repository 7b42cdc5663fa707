"""The variables that SageMaker's own launchers give to ranks."""

from __future__ import annotations

from collections.abc import Sequence

_WITH_RDMA = {"p4d.24xlarge", "p4de.24xlarge", "trn1.32xlarge", "p6e-gb200.36xlarge"}
_WITH_EFA = _WITH_RDMA | {"g4dn.8xlarge", "g4dn.12xlarge", "g5.48xlarge", "p3dn.24xlarge", "p5.48xlarge"}
_SMDDP_PORT = 7592

# As variables, so that custom_mpi_options can set them again. A container may not read its peers' memory.
OPEN_MPI = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
}


def for_network(instance_type: str) -> dict[str, str]:
    kind, chosen = instance_type.removeprefix("ml."), {"NCCL_IB_DISABLE": "1"}
    if kind in _WITH_EFA:
        chosen.update(FI_PROVIDER="efa", NCCL_PROTO="simple", RDMAV_FORK_SAFE="1")
    if kind in _WITH_RDMA:
        chosen.update(FI_EFA_USE_DEVICE_RDMA="1")
    return chosen


def for_smddp(instance_type: str, hosts: Sequence[str]) -> dict[str, str]:
    server = {"SMDATAPARALLEL_SERVER_ADDR": hosts[0], "SMDATAPARALLEL_SERVER_PORT": str(_SMDDP_PORT)}
    return {"SAGEMAKER_INSTANCE_TYPE": instance_type, **(server if len(hosts) > 1 else {})}
