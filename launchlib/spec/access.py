"""All that a controller needs in order to reach a launcher's hosts."""

from __future__ import annotations

from typing import Any

import attrs

from launchlib.spec.exec import Exec
from launchlib.spec.hosts import Host, HostSet, Share
from launchlib.spec.policy import Policy
from launchlib.spec.slurm import Slurm
from launchlib.spec.ssh import SSH


@attrs.frozen
class Access:
    """``python`` and ``activate`` help to find an interpreter for the agent."""

    hosts: HostSet
    ssh: SSH
    policy: Policy
    python: str | None = None
    activate: str | None = None
    transport: Exec | None = None
    container: str | None = attrs.field(default=None, kw_only=True)

    def to_dict(self) -> dict[str, Any]:
        """For a record, so without the hosts' variables, which may be secret."""
        slurm = self.hosts.slurm
        return {
            "hosts": [_login(host) for host in self.hosts],
            "share": self.hosts.share and attrs.asdict(self.hosts.share),
            "srun": self.hosts.srun,
            "slurm_job": self.hosts.slurm_job,
            "srun_options": self.hosts.srun_options,
            "slurm": slurm and {**attrs.asdict(slurm), "login": slurm.login and _login(slurm.login)},
            "ssh": attrs.asdict(self.ssh),
            "policy": attrs.asdict(self.policy),
            "python": self.python,
            "activate": self.activate,
            "container": self.container,
            "transport": self.transport and attrs.asdict(self.transport),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Access:
        share = data["share"] and Share(**data["share"])
        slurm: dict[str, Any] = {n: data[n] for n in ("srun", "slurm_job", "srun_options") if n in data}
        if asked := data.get("slurm"):
            slurm["slurm"] = Slurm(**{**asked, "login": asked["login"] and Host(**asked["login"])})
        hosts = HostSet([Host(**host) for host in data["hosts"]], share=share, **slurm)
        transport = Exec(**data["transport"]) if data.get("transport") else None
        ssh, policy = SSH(**data["ssh"]), Policy(**data["policy"])
        return cls(
            hosts, ssh, policy, data["python"], data["activate"], transport, container=data.get("container")
        )


def _login(host: Host) -> dict[str, Any]:
    return {"name": host.name, "user": host.user, "port": host.port}
