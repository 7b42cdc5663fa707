"""The static jobs of Paddle's own launcher, and Kubeflow's PaddleJob. Every node runs the program."""

from __future__ import annotations

import re
import socket

from launchlib.errors import SpecError
from launchlib.spec.host import Host, Share
from launchlib.spec.schedulers.base import (
    Allocation,
    Environ,
    around,
    first_set,
    integer,
    is_a_rank,
    node_count,
    node_rank,
    required,
    worker_pod,
)

_FIRST_PORT = 6170


def read(environ: Environ) -> Allocation | None:
    if is_a_rank(environ) or first_set(environ, "PADDLE_RANK_IN_NODE", "PADDLE_LOCAL_RANK"):
        return None
    count = node_count(environ, "PADDLE_NNODES") if first_set(environ, "PADDLE_NNODES") else None
    if name := first_set(environ, "PADDLE_TRAINERS", "PADDLE_IPS"):
        found = _listed(environ, name)
        if count not in (None, len(found.hosts)):
            raise SpecError(f"PADDLE_NNODES is {count}, but the job has {len(found.hosts)} node(s) in {name}")
        return found
    if count is None or count == 1:
        return None
    if not first_set(environ, "PADDLE_MASTER"):
        raise SpecError(
            f"PADDLE_NNODES is {count}, but the job has 1 node(s). "
            "List them all in PADDLE_IPS (--ips), or give PADDLE_MASTER and PADDLE_RANK (--master and --rank)"
        )
    return _around_master(environ, count)


def _around_master(environ: Environ, count: int) -> Allocation:
    if first_set(environ, "PADDLE_SERVER_NUM", "PADDLE_TRAINER_NUM"):
        raise SpecError("this job has parameter servers; for a collective one, leave out the Master replica")
    master = required(environ, "PADDLE_MASTER")
    if not (found := re.fullmatch(r"(?:http://)?([^:/]+):([0-9]{1,5})", master)):
        raise SpecError(f"PADDLE_MASTER must be the first node's address:port; got {master!r}")
    if (rank := _stated_rank(environ, count)) is None:
        instead = "give each node its own --rank or PADDLE_RANK: 0 on the master itself"
        rank = worker_pod(environ, count, instead)[1]
    return around(found[1], count, Share(rank, int(found[2])), "node")


def _listed(environ: Environ, name: str) -> Allocation:
    addresses = environ[name].replace(",", " ").split()
    if not addresses or len(set(addresses)) < len(addresses):
        raise SpecError(f"{name} must list each node's address once; got {environ[name]!r}")
    hosts = tuple(map(Host, addresses))
    rank: int | None
    if (stated := environ.get("POD_IP", "").strip()) in addresses:
        rank = addresses.index(stated)
    elif len(own := addresses if len(addresses) == 1 else [*filter(_is_own, addresses)]) == 1:
        rank = addresses.index(own[0])
    else:
        rank = _stated_rank(environ, len(addresses))
    if rank is None:
        raise SpecError(
            f"cannot tell which of {name} ({', '.join(addresses)}) this node is; "
            "set POD_IP to one of them, or PADDLE_TRAINER_ID to its place in the list"
        )
    port = first_set(environ, "PADDLE_PORT", "PADDLE_START_PORT", "FLAGS_START_PORT")
    return Allocation(hosts, Share(rank, integer(environ, port) if port else _FIRST_PORT))


def _stated_rank(environ: Environ, hosts: int) -> int | None:
    names = [name for name in ("PADDLE_RANK", "PADDLE_TRAINER_ID") if environ.get(name, "").strip() != "-1"]
    name = first_set(environ, *names)
    return node_rank(environ, name, hosts) if name else None


def _is_own(address: str) -> bool:
    try:
        socket.inet_aton(address)  # A name would need a look-up, which may hang.
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except (OSError, ValueError):
        return False
    return True
