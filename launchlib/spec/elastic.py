"""How many nodes a job may run on, and how they find each other."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

import attrs

from launchlib.errors import SpecError
from launchlib.spec.policy import require_seconds
from launchlib.spec.state import restorable

_LONGEST_JOB_ID = 1024  # It is a part of every key, and of every request to etcd.
_ETCD_PORT = 2379
_NODES = re.compile(r"\s*([0-9]{1,9})\s*(?::\s*([0-9]{1,9})\s*)?")
_HOST_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


@restorable
@attrs.frozen(init=False)
class Etcd:
    """An etcd v3 cluster in which the nodes of an elastic job meet, and how to log in to it.

    Args:
        endpoints: ``"host:port"``, several of those joined by commas, or a list. The default port is 2379.
            TLS is used for ``https://`` endpoints, and for all of them once ``ca`` or ``cert`` is given.
        ca: The PEM file of the authority to trust. None means the system's.
        cert, key: The PEM files of a client certificate. Leave ``key`` out if ``cert`` holds it too.
        user, password: For etcd's own authentication. Give both or neither.
    """

    endpoints: tuple[str, ...]
    ca: str | None
    cert: str | None
    key: str | None
    user: str | None
    password: str | None = attrs.field(repr=False)

    def __init__(
        self,
        endpoints: str | Iterable[str],
        *,
        ca: str | os.PathLike[str] | None = None,
        cert: str | os.PathLike[str] | None = None,
        key: str | os.PathLike[str] | None = None,
        user: str | None = None,
        password: str | None = None,
    ) -> None:
        if key is not None and cert is None:
            raise SpecError("Etcd: key is the private key of a client certificate; give cert too")
        if (user, password) != (None, None) and not (_is_text(user) and _is_text(password)):
            raise SpecError("Etcd: give both user and password as text that is not empty, or neither")
        tls = ca is not None or cert is not None
        urls = tuple(dict.fromkeys(_url(text, tls) for text in _split(endpoints)))
        self.__attrs_init__(urls, _path("ca", ca), _path("cert", cert), _path("key", key), user, password)


@restorable
@attrs.frozen(init=False)
class Elastic:
    """Lets a job go on while nodes leave, join or are replaced. Each change starts all ranks again.

    Args:
        nodes: A count such as ``2``, or a range such as ``"2:4"``. Nodes beyond it are spares.
        discover: Called about once a second, to return the hosts that the job may use. None means the
            launcher's hosts.
        etcd: An ``Etcd``, or its endpoints. There is then no single caller: every node runs the same launch.
        job_id: With etcd, a name that is the same on every node, and new for every job; at most 1,024
            characters.
        address: With etcd, how the others reach this node. None finds it out.
        settle: The seconds for which no node must have arrived before a running job is restarted to grow.
        wait: The seconds to wait for enough nodes. None waits without limit.
    """

    nodes: str
    discover: Callable[[], Any] | None
    etcd: Etcd | None
    job_id: str | None
    address: str | None
    settle: float
    wait: float | None

    def __init__(
        self,
        nodes: int | str,
        *,
        discover: Callable[[], Any] | None = None,
        etcd: Etcd | str | Iterable[str] | None = None,
        job_id: str | None = None,
        address: str | None = None,
        settle: float = 5,
        wait: float | None = None,
    ) -> None:
        if discover is not None and not callable(discover):
            raise SpecError(f"Elastic: discover must be a function that returns hosts, not {discover!r}")
        if isinstance(job_id, str) and len(job_id) > _LONGEST_JOB_ID:
            raise SpecError(
                f"Elastic: job_id has {len(job_id):,} characters; the limit is {_LONGEST_JOB_ID:,}"
            )
        if job_id is not None and not (_is_text(job_id) and job_id.isprintable()):
            raise SpecError(f"Elastic: job_id must be one line of text such as 'run-7', not {job_id!r}")
        if address is not None and not _is_host(address):
            raise SpecError(f"Elastic: address must be an IP address or host name, no port; got {address!r}")
        if etcd is None:
            if job_id is not None or address is not None:
                raise SpecError("Elastic: job_id and address are for nodes that meet in etcd; give etcd too")
        elif job_id is None:
            raise SpecError("Elastic: etcd needs a job_id, the same on every node and new for every job")
        elif discover is not None:
            raise SpecError("Elastic: with etcd the nodes announce themselves; leave discover out")
        self.__attrs_init__(
            _nodes(nodes),
            discover,
            etcd if etcd is None or isinstance(etcd, Etcd) else Etcd(etcd),
            job_id,
            address,
            require_seconds("Elastic: settle", settle, 0),
            None if wait is None else require_seconds("Elastic: wait", wait, 0),
        )

    @property
    def min_nodes(self) -> int:
        """The fewest nodes on which the job runs."""
        return int(self.nodes.split(":")[0])

    @property
    def max_nodes(self) -> int:
        """The most nodes that the job uses at once."""
        return int(self.nodes.split(":")[-1])


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_host(value: object) -> bool:
    if not isinstance(value, str):
        return False
    try:
        ipaddress.ip_address(value)
    except ValueError:
        return bool(_HOST_NAME.fullmatch(value))
    return True


def _nodes(value: object) -> str:
    match = _NODES.fullmatch(str(value)) if isinstance(value, int | str) else None
    if match:
        low, high = int(match[1]), int(match[2] or match[1])
        if 1 <= low <= high:
            return str(low) if low == high else f"{low}:{high}"
    raise SpecError(
        f"Elastic: nodes must be a count such as 2, or 'MIN:MAX' with 1 <= MIN <= MAX; got {value!r}"
    )


def _path(name: str, value: object) -> str | None:
    if value is None:
        return None
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\n" in path:  # Not shown: it may be the key itself.
        raise SpecError(f"Etcd: {name} must be the path of a PEM file")
    return path


def _split(endpoints: object) -> list[str]:
    items = [endpoints] if isinstance(endpoints, str) or not isinstance(endpoints, Iterable) else [*endpoints]
    if all(isinstance(item, str) for item in items):
        text = " ".join(map(str, items))
        if "@" in text:  # Checked before splitting, so that no piece of a password is ever quoted.
            raise SpecError("Etcd: an endpoint may not hold a login; use Etcd(..., user=..., password=...)")
        if found := text.replace(",", " ").split():
            return found
    raise SpecError("Etcd: endpoints must be 'host:port', several joined by commas, or a list of them")


def _url(text: str, tls: bool) -> str:
    bad = SpecError(f"Etcd: {text!r} is not an endpoint; write host:2379, [::1]:2379 or https://host:2379")
    try:
        parts = urlsplit(text if "://" in text else f"etcd://{text}")
        host, port = parts.hostname or "", _ETCD_PORT if parts.port is None else parts.port
    except ValueError:
        raise bad from None
    extra = parts.path.strip("/") or parts.query or parts.fragment
    if parts.scheme not in ("etcd", "http", "https") or not _is_host(host) or not port or extra:
        raise bad
    if tls and parts.scheme == "http":
        raise SpecError(f"Etcd: ca and cert are for TLS, but {text!r} is plain http; write https://")
    scheme = "https" if tls or parts.scheme == "https" else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
