"""The variables of Paddle's own launcher, as a Launcher."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from launchlib import Elastic, EnvSpec, HostSet, Launcher, Policy, SpecError
from launchlib.paddle.ports import Ports

ENDPOINTS, START_PORT = "DISTRIBUTED_TRAINER_ENDPOINTS", "PADDLE_START_PORT"
_NODE_LISTS = {"PADDLE_TRAINERS", "PADDLE_IPS"}
_PROXIES = ("http_proxy", "https_proxy")


def launcher_from_environ(environ: Mapping[str, str] | None = None) -> Launcher:
    """Return the Launcher for this node's part of the job that Paddle's variables describe.

    ``environ`` stands in for ``os.environ``. The job is elastic with ``PADDLE_ELASTIC_SERVER``, else static
    on a list of nodes or endpoints or around ``PADDLE_MASTER``, else it runs on ``HostSet.detect()``.
    """
    environ = os.environ if environ is None else environ
    given = {name: value.strip() for name, value in environ.items() if value.strip()}
    elastic = _elastic(given)
    hosts = HostSet.local() if elastic else _static_hosts(given)
    devices = given.get("PADDLE_DEVICES", "").replace(",", " ").split()
    slots = _number(given, "PADDLE_NPROC_PER_NODE", least=1) or len(devices)
    return Launcher(
        hosts.with_slots(slots) if slots else hosts,
        env=_without_proxies(given)
        | _ports(given)
        | ({"CUDA_VISIBLE_DEVICES": ",".join(devices)} if devices else {}),
        backend=None,
        via="direct",
        elastic=elastic,
        policy=Policy(
            lease=_number(given, "PADDLE_ELASTIC_TTL", least=1) or Policy().lease,
            restarts=_number(given, "PADDLE_MAX_RESTART") or 0,
        ),
    )


def _without_proxies(given: Mapping[str, str]) -> EnvSpec:
    """As Paddle does, which also keeps them under other names. They may hold passwords."""
    kept = {f"{name}_original": given[name] for name in _PROXIES if name in given}
    return EnvSpec(kept, secrets=list(kept), unset=_PROXIES)


def _ports(given: Mapping[str, str]) -> dict[str, str]:
    """The workers' ports, in the one of two variables that ``run`` reads."""
    # Without a list of nodes, PADDLE_PORT may be Kubernetes' word for a service named paddle.
    in_cloud = ["PADDLE_PORT"] if "PADDLE_TRAINERS" in given else []
    for name in (ENDPOINTS, START_PORT, *in_cloud, "FLAGS_START_PORT"):
        if name in given:
            Ports.read(name, given[name])
            return {ENDPOINTS if name == ENDPOINTS else START_PORT: given[name]}
    return {}


def _elastic(given: Mapping[str, str]) -> Elastic | None:
    # Kubernetes sets these two for a service named paddle-elastic-etcd.
    service = [given.get(f"PADDLE_ELASTIC_ETCD_SERVICE_{part}", "") for part in ("HOST", "PORT")]
    names = ("PADDLE_ELASTIC_SERVER", "PADDLE_ELASTIC_JOB_ID", "PADDLE_ELASTIC_NP")
    settings = {name: given.get(name) for name in names}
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
    own = {k: v for k, v in given.items() if k.startswith("PADDLE_") or k in ("POD_IP", "HOSTNAME")}
    for name, text in _ports(given).items():
        ports = Ports.read(name, text)
        own["PADDLE_PORT"] = str(ports.first)  # The nodes meet there too, so no other needs to be open.
        if name == ENDPOINTS and not own.keys() & {*_NODE_LISTS, "PADDLE_MASTER"}:
            own["PADDLE_TRAINERS"] = ",".join(ports.addresses)
    is_described = own.keys() & _NODE_LISTS or (count and count > 1 and "PADDLE_MASTER" in own)
    hosts = HostSet.detect(own if is_described else given)
    if count not in (None, len(hosts)):
        raise SpecError(
            f"PADDLE_NNODES is {count}, but the job has {len(hosts)} node(s): {hosts}. "
            "List them all in --ips, or give --master and --rank"
        )
    return hosts


def _number(given: Mapping[str, str], name: str, least: int = 0) -> int | None:
    if name not in given:
        return None
    if not re.fullmatch(r"[0-9]{1,9}", given[name]) or int(given[name]) < least:
        raise SpecError(f"{name} must be a whole number, {least} or more; got {given[name]!r}")
    return int(given[name])
