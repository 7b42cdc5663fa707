"""The variables that SageMaker's own launchers give to ranks."""

from __future__ import annotations

from collections.abc import Sequence

_WITH_RDMA = {
    "p4d.24xlarge",
    "p4de.24xlarge",
    "p5.48xlarge",
    "p5e.48xlarge",
    "p6e-gb200.36xlarge",
    "trn1.32xlarge",
}
_WITH_EFA = _WITH_RDMA | {"g4dn.8xlarge", "g4dn.12xlarge", "g5.48xlarge", "p3dn.24xlarge"}
_SMDDP_PORT = 7592

# As variables, so that custom_mpi_options can set them again. A container may not read its peers' memory.
OPEN_MPI = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
}


def for_network(instance_type: str, is_mpi: bool) -> dict[str, str]:
    """Each of the toolkit's launchers sets some of these on every instance type."""
    kind = instance_type.removeprefix("ml.")
    has_efa, has_rdma = kind in _WITH_EFA, kind in _WITH_RDMA
    rules = [
        ("NCCL_IB_DISABLE", "1", True),
        ("FI_PROVIDER", "efa", has_efa or is_mpi),
        ("NCCL_PROTO", "simple", has_efa or not is_mpi),
        ("RDMAV_FORK_SAFE", "1", has_rdma or is_mpi),
        ("FI_EFA_USE_DEVICE_RDMA", "1", has_rdma),
    ]
    return {name: value for name, value, applies in rules if applies}


def for_smddp(instance_type: str, hosts: Sequence[str]) -> dict[str, str]:
    server = {"SMDATAPARALLEL_SERVER_ADDR": hosts[0], "SMDATAPARALLEL_SERVER_PORT": str(_SMDDP_PORT)}
    return {"SAGEMAKER_INSTANCE_TYPE": instance_type, **(server if len(hosts) > 1 else {})}
