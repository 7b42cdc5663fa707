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

    The job is elastic with ``PADDLE_ELASTIC_SERVER``, else static on ``PADDLE_TRAINERS``, else it runs on
    ``HostSet.detect()``.
    """
    environ = os.environ if environ is None else environ
    given = {name: value.strip() for name, value in environ.items() if value.strip()}
    elastic = _elastic(given)
    if elastic:
        hosts = HostSet.local()
    else:
        hosts = _trainers(given) if "PADDLE_TRAINERS" in given else HostSet.detect(environ)
    slots = _number(given, "PADDLE_NPROC_PER_NODE", least=1)
    return Launcher(
        hosts.with_slots(slots) if slots else hosts,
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
    if not any(settings.values()):
        return None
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
