"""One host, and the rule for a host that is named twice."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable

import attrs

from launchlib.errors import SpecError
from launchlib.spec.brackets import MAX_HOSTS
from launchlib.spec.env import to_variables
from launchlib.spec.mapping import FrozenMap, names_only
from launchlib.spec.state import restorable

# These strings become arguments of ssh, srun and mpirun, so none may read as an option or as shell text.
_NAME = re.compile(r"(?![0-9]+$)\w[\w.+-]{0,254}")
_USER = re.compile(r"\w[\w.@+-]*")
_INTERFACE = re.compile(r"\w[\w.:-]*")
_IPV6 = re.compile(r"[0-9A-Fa-f:.]+(%[\w.-]+)?")


def is_ipv6(text: str) -> bool:
    if not _IPV6.fullmatch(text):
        return False
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def _is_name(text: object) -> bool:
    return isinstance(text, str) and (_NAME.fullmatch(text) is not None or is_ipv6(text))


def check_number(what: str, value: object, least: int, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= (most or value):
        bounds = f"from {least} to {most}" if most else f"of at least {least}"
        raise SpecError(f"{what} must be a whole number {bounds}, not {value!r}")


@restorable
@attrs.frozen(repr=False)
class Host:
    """One machine that runs ranks, for when text such as ``"gpu01:8"`` does not say enough.

    Args:
        name: A host name, an alias from your ssh configuration, or an IP address.
        slots: Its number of ranks. None means one for each visible GPU, or else 1.
        user, port: For SSH. None follows the ssh configuration.
        address, interface: How the other ranks reach it. With None, launchlib finds a network that works.
        env: Variables for this host alone.
    """

    name: str
    slots: int | None = None
    user: str | None = attrs.field(default=None, kw_only=True)
    port: int | None = attrs.field(default=None, kw_only=True)
    address: str | None = attrs.field(default=None, kw_only=True)
    interface: str | None = attrs.field(default=None, kw_only=True)
    env: FrozenMap = attrs.field(default=None, kw_only=True, converter=to_variables)

    def __attrs_post_init__(self) -> None:
        if not _is_name(self.name):
            raise SpecError(
                f"{self.name!r} is not a host name; give a name of letters, digits, '.', '_' and '-' "
                "that does not start with '-', or an IP address"
            )
        if self.slots is not None:
            check_number(f"the slots of {self.name}", self.slots, 1)
        if self.port is not None:
            check_number(f"the port of {self.name}", self.port, 1, 65535)
        if self.address is not None and not _is_name(self.address):
            raise SpecError(f"the address of {self.name} is not a host name or IP address: {self.address!r}")
        for field, value, pattern in (("user", self.user, _USER), ("interface", self.interface, _INTERFACE)):
            if value is not None and not (isinstance(value, str) and pattern.fullmatch(value)):
                raise SpecError(f"the {field} of {self.name} is not a valid {field} name: {value!r}")

    @property
    def is_local(self) -> bool:
        """Whether this is the caller's own machine and account, reached without SSH."""
        loopback = self.name.lower() in ("localhost", "127.0.0.1", "::1")
        return loopback and self.user is None and self.port is None

    def __repr__(self) -> str:
        fields = [repr(self.name)]
        for field in ("slots", "user", "port", "address", "interface"):
            if (value := getattr(self, field)) is not None:
                fields.append(f"{field}={value!r}")
        if self.env:
            fields.append(f"env={names_only(self.env)}")
        return f"Host({', '.join(fields)})"


@restorable
@attrs.frozen
class Share:
    """This host's part of a job in which every host runs the same program, as under Kubeflow.

    ``HostSet.detect()`` makes one where it is needed.

    Args:
        node_rank: This host's place in the ``HostSet``, from 0. Only its ranks are started from here.
        master_port: The port of the first host on which all of them meet.
    """

    node_rank: int
    master_port: int

    def __attrs_post_init__(self) -> None:
        check_number("node_rank", self.node_rank, 0)
        check_number("master_port", self.master_port, 1, 65535)


class Tally:
    """Collects hosts in order of first mention. A repeat adds its slots, or one if it states none."""

    def __init__(self, hosts: Iterable[Host] = ()) -> None:
        self._hosts: dict[str, Host] = {}
        for host in hosts:
            self.add(host)

    def add(self, host: Host) -> None:
        if (earlier := self._hosts.get(host.name)) is not None:
            host = _merge(earlier, host)
        elif len(self._hosts) == MAX_HOSTS:
            raise SpecError(f"there are more hosts than the limit of {MAX_HOSTS:,}")
        self._hosts[host.name] = host

    @property
    def hosts(self) -> tuple[Host, ...]:
        return tuple(self._hosts.values())


def _merge(first: Host, second: Host) -> Host:
    for field in ("user", "port", "address", "interface", "env"):
        one, other = getattr(first, field), getattr(second, field)
        if one != other:
            values = "" if field == "env" else f" ({one or 'none'} and {other or 'none'})"
            raise SpecError(
                f"{first.name} is listed twice with a different {field}{values}; make the entries agree, "
                "or, if they are different machines, give each an alias in your ssh config"
            )
    return attrs.evolve(first, slots=(first.slots or 1) + (second.slots or 1))
