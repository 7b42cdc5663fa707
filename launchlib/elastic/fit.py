"""Which launches can be elastic, and which host is this node."""

from __future__ import annotations

import attrs

from launchlib.errors import SpecError
from launchlib.planning.request import Request
from launchlib.spec.hosts import Host, HostSet, Share

_NO_PORT_YET = 1  # Each round agrees on its own.


def fitted(request: Request, hostname: str) -> Request:
    """Refuses what cannot work. With etcd, the hosts become this machine, by the name that its peers see."""
    elastic, hosts = request.elastic, request.hosts
    if elastic is None or elastic.etcd is None:
        if elastic and hosts.share:
            raise SpecError(
                "every host runs this program by itself, so no caller can resize the job; "
                "let the hosts agree in etcd, with Elastic(nodes, etcd=..., job_id=...)"
            )
        if elastic and elastic.discover and request.detach:
            raise SpecError(
                "discover runs in this process, which a detached job outlives; "
                "leave detach out, or change the hosts with Job.attach(id).add_hosts and .remove_hosts"
            )
        return request
    if request.uses_mpirun:
        raise SpecError(
            "with etcd each node starts its own ranks, which mpirun cannot do; "
            "use via='torchrun' or via='direct', or leave etcd out and name all hosts in one launcher"
        )
    own = _this_machine(hosts, hostname)
    address = elastic.address or own.address
    name = elastic.address or (hostname if own.is_local else own.name)
    if name.isdigit():  # A container's name can be, and a Host's may not.
        name = f"node-{name}"
    return attrs.evolve(
        request,
        hosts=HostSet(attrs.evolve(own, name=name), share=Share(0, _NO_PORT_YET)),
        elastic=attrs.evolve(elastic, address=address),
    )


def _this_machine(hosts: HostSet, hostname: str) -> Host:
    if hosts.share:
        return hosts[hosts.share.node_rank]
    names = (hostname, hostname.partition(".")[0])
    found = [host for host in hosts if host.is_local or host.name in names]
    if not found or (len(hosts) > 1 and not hosts.srun):
        raise SpecError(
            f"with etcd each node runs the launch for itself alone, but the hosts are {hosts}; "
            "use HostSet.local(slots) on every node, or leave etcd out"
        )
    return found[0]
