"""A backend from another package: gloo under a new name, which each rank has to register first."""

from launchlib import Backend


class Carrier(Backend):
    name = "carrier"
    setup = (
        "import torch.distributed as dist\n"
        "dist.Backend.register_backend('carrier', dist.ProcessGroupGloo, devices=['cpu'])"
    )

    def variables(self, host, world_hosts):
        return {"CARRIER_HOSTS": str(world_hosts), "CARRIER_MODE": "default"}
