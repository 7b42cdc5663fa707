"""SageMaker's training containers."""

from __future__ import annotations

import json
import os
from typing import Any

import attrs

from launchlib.errors import SpecError
from launchlib.spec.host import Host, Share
from launchlib.spec.schedulers.base import Allocation, Environ, required
from launchlib.spec.textfile import read_text

_MASTER_PORT = 7777


@attrs.frozen
class SageMakerResources:
    """What SageMaker tells a training container.

    ``hosts`` are those that train together, with the leader first. ``current_host``,
    ``network_interface_name`` and ``current_instance_type`` describe this one.
    """

    hosts: tuple[str, ...]
    current_host: str
    network_interface_name: str
    current_instance_type: str


def read_sagemaker(environ: Environ) -> SageMakerResources | None:
    """Read ``resourceconfig.json``, or else the ``SM_*`` in ``environ``. Returns None outside SageMaker.

    The instance groups in ``SM_DISTRIBUTION_INSTANCE_GROUPS``, else all, train together. A host outside
    them gets its own group.
    """
    source = os.path.join(environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml", "input/config/resourceconfig.json")
    if os.path.exists(source):
        config = _json(source, read_text(source, "resource config"))
    elif environ.get("SM_RESOURCE_CONFIG"):
        source = "SM_RESOURCE_CONFIG"
        config = _json(source, environ[source])
    elif environ.get("SM_HOSTS"):
        source = "SM_HOSTS"
        config = {
            "hosts": _json(source, environ[source]),
            "current_host": required(environ, "SM_CURRENT_HOST"),
            "network_interface_name": environ.get("SM_NETWORK_INTERFACE_NAME"),
            "current_instance_type": environ.get("SM_CURRENT_INSTANCE_TYPE"),
        }
    else:
        return None
    name = "SM_DISTRIBUTION_INSTANCE_GROUPS"
    groups = _json(name, environ.get(name) or "[]")
    try:
        hosts, current = _training_hosts(config, list(groups or ())), config["current_host"]
    except (KeyError, TypeError, AttributeError):
        raise SpecError(f"{source} needs current_host and a list of hosts") from None
    if not (isinstance(hosts, list) and all(isinstance(host, str) for host in hosts) and current in hosts):
        raise SpecError(f"{source}: the current host {current!r} is not in the list of hosts {hosts!r}")
    interface = config.get("network_interface_name") or "eth0"
    instance_type = config.get("current_instance_type") or "local"
    if not (isinstance(interface, str) and isinstance(instance_type, str)):
        raise SpecError(f"{source}: network_interface_name and current_instance_type must be text")
    return SageMakerResources(tuple(dict.fromkeys(hosts)), current, interface, instance_type)


def _training_hosts(config: Any, wanted: list[str]) -> Any:
    groups = config.get("instance_groups")
    if not groups:
        return config["hosts"]
    names = [group["instance_group_name"] for group in groups]
    if unknown := [name for name in wanted if name not in names]:
        raise SpecError(f"the job has no instance group {unknown[0]!r}, only {', '.join(names)}")
    chosen = [group for group in groups if not wanted or group["instance_group_name"] in wanted]
    own = [group for group in groups if config["current_host"] in group["hosts"]]
    return [host for group in (chosen if own and own[0] in chosen else own) for host in group["hosts"]]


def _json(source: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise SpecError(f"{source} is not valid JSON: {error}") from None


def read(environ: Environ) -> Allocation | None:
    if (resources := read_sagemaker(environ)) is None:
        return None
    hosts = tuple(Host(name, interface=resources.network_interface_name) for name in resources.hosts)
    return Allocation(hosts, Share(resources.hosts.index(resources.current_host), _MASTER_PORT))
