"""The variables of Paddle's own launcher, as a Launcher."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Mapping

from launchlib import Elastic, Host, HostSet, Launcher, Policy, Share, SpecError

_FIRST_PORT = 6170


def launcher_from_environ(environ: Mapping[str, str] | None = None) -> Launcher:
    """This node's part of the job that Paddle's variables describe.

    The job is elastic with ``PADDLE_ELASTIC_SERVER``, else static on ``PADDLE_TRAINERS`` or around
    ``PADDLE_MASTER``, else it runs on ``HostSet.detect()``.
    """
    environ = os.environ if environ is None else environ
    given = {name: value.strip() for name, value in environ.items() if value.strip()}
    elastic = _elastic(given)
    hosts = HostSet.local() if elastic else _static_hosts(given)
    devices = given.get("PADDLE_DEVICES", "").replace(",", " ").split()
    slots = _number(given, "PADDLE_NPROC_PER_NODE", least=1) or len(devices)
    return Launcher(
        hosts.with_slots(slots) if slots else hosts,
        env={"CUDA_VISIBLE_DEVICES": ",".join(devices)} if devices else None,
        backend=None,
        via="direct",
        elastic=elastic,
        policy=Policy(
            lease=_number(given, "PADDLE_ELASTIC_TTL", least=1) or Policy().lease,
            restarts=_number(given, "PADDLE_MAX_RESTART") or 0,
        ),
    )


def _elastic(given: Mapping[str, str]) -> Elastic | None:
    # Kubernetes sets these two for a service named paddle-elastic-etcd.
    service = [given.get(f"PADDLE_ELASTIC_ETCD_SERVICE_{part}", "") for part in ("HOST", "PORT")]
    settings = {
        "PADDLE_ELASTIC_SERVER": given.get("PADDLE_ELASTIC_SERVER"),
        "PADDLE_ELASTIC_JOB_ID": given.get("PADDLE_ELASTIC_JOB_ID"),
        "PADDLE_ELASTIC_NP": given.get("PADDLE_ELASTIC_NP"),
    }
    if not (settings["PADDLE_ELASTIC_SERVER"] or settings["PADDLE_ELASTIC_NP"]):
        return None  # Static jobs have ids too.
    if all(service) and not settings["PADDLE_ELASTIC_SERVER"]:
        settings["PADDLE_ELASTIC_SERVER"] = ":".join(service)
    if missing := [name for name, value in settings.items() if not value]:
        raise SpecError(
            f"an elastic job needs {' and '.join(missing)} too; for a static one, unset PADDLE_ELASTIC_*"
        )
    settle = _number(given, "PADDLE_ELASTIC_TIMEOUT")
    return Elastic(
        _node_range(given["PADDLE_ELASTIC_NP"]),
        etcd=settings["PADDLE_ELASTIC_SERVER"],
        job_id=settings["PADDLE_ELASTIC_JOB_ID"],
        address=given.get("POD_IP"),
        settle=Elastic(1).settle if settle is None else settle,
    )


def _node_range(text: str) -> str:
    """Paddle raises bounds that are too low, and job definitions such as ``2:0`` rely on it."""
    found = re.fullmatch(r"([0-9]{1,9})(?:\s*:\s*([0-9]{1,9}))?", text)
    if not found:
        raise SpecError(f"PADDLE_ELASTIC_NP must be a number of nodes, or MIN:MAX; got {text!r}")
    least = max(1, int(found[1]))
    return f"{least}:{max(least, int(found[2] or 0))}"


def _static_hosts(given: Mapping[str, str]) -> HostSet:
    if ":" in given.get("PADDLE_NNODES", "") or given.get("PADDLE_MASTER", "").startswith("etcd:"):
        raise SpecError(
            "for an elastic job, give --np, --elastic_server and --job_id, not --nnodes and --master"
        )
    count = _number(given, "PADDLE_NNODES", least=1)
    if "PADDLE_TRAINERS" in given:
        hosts = _trainers(given)
    elif count and count > 1 and "PADDLE_MASTER" in given:
        hosts = _around_master(given, count)
    else:
        hosts = HostSet.detect(given)
    if count not in (None, len(hosts)):
        raise SpecError(
            f"PADDLE_NNODES is {count}, but the job has {len(hosts)} node(s): {hosts}. "
            "List them all in --ips, or give --master and --rank"
        )
    return hosts


def _around_master(given: Mapping[str, str], count: int) -> HostSet:
    """As on Kubeflow, a node is told only where the first one is."""
    found = re.fullmatch(r"(?:http://)?([^:/]+):([0-9]{1,5})", given["PADDLE_MASTER"])
    if not found:
        raise SpecError(
            f"PADDLE_MASTER must be the first node's address:port; got {given['PADDLE_MASTER']!r}"
        )
    if given.get("PADDLE_RANK", "-1") == "-1":
        raise SpecError("with --master, give each node its own --rank or PADDLE_RANK: 0 on the master itself")
    hosts = HostSet(Host(found[1])) + f"node-[1-{count - 1}].invalid"
    return HostSet(hosts, share=Share(_number(given, "PADDLE_RANK") or 0, int(found[2])))


def _trainers(given: Mapping[str, str]) -> HostSet:
    addresses = given["PADDLE_TRAINERS"].replace(",", " ").split()
    if not addresses or len(set(addresses)) < len(addresses):
        raise SpecError(
            f"PADDLE_TRAINERS must list each node's address once; got {given['PADDLE_TRAINERS']!r}"
        )
    if given.get("POD_IP") in addresses:
        node_rank = addresses.index(given["POD_IP"])
    elif len(addresses) == 1:
        node_rank = 0
    elif len(own := [address for address in addresses if _is_own(address)]) == 1:
        node_rank = addresses.index(own[0])
    elif (stated := _number(given, "PADDLE_TRAINER_ID")) is not None and stated < len(addresses):
        node_rank = stated
    else:
        raise SpecError(
            f"cannot tell which of PADDLE_TRAINERS ({', '.join(addresses)}) this node is; "
            "set POD_IP to one of them, or PADDLE_TRAINER_ID to its place in the list"
        )
    port = _number(given, "PADDLE_PORT", least=1) or _number(given, "FLAGS_START_PORT", least=1)
    return HostSet(map(Host, addresses), share=Share(node_rank, port or _FIRST_PORT))


def _is_own(address: str) -> bool:
    try:
        socket.inet_aton(address)  # A name would need a look-up, which may hang.
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except (OSError, ValueError):
        return False
    return True


def _number(given: Mapping[str, str], name: str, least: int = 0) -> int | None:
    if name not in given:
        return None
    if not re.fullmatch(r"[0-9]{1,9}", given[name]) or int(given[name]) < least:
        raise SpecError(f"{name} must be a whole number, {least} or more; got {given[name]!r}")
    return int(given[name])
