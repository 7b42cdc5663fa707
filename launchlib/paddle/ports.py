"""The ports that a job definition gives its workers."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

import attrs

from launchlib import SpecError

_LAST_PORT = 65535


@attrs.frozen
class Ports:
    """Those of each listed node. A bare number is one node, with an empty address."""

    addresses: tuple[str, ...]
    by_node: tuple[tuple[int, ...], ...]

    @classmethod
    def read(cls, source: str, text: str) -> Ports:
        nodes: dict[str, list[int]] = {}
        for entry in text.replace(",", " ").split() or [text]:
            found = re.fullmatch(r"(?:([^:/]+):)?([0-9]{1,5})", entry)
            if not (found and 0 < int(found[2]) <= _LAST_PORT):
                raise SpecError(f"{source} must be a port, or a list of address:port; got {entry!r}")
            nodes.setdefault(found[1] or "", []).append(int(found[2]))
        return cls(tuple(nodes), tuple(map(tuple, nodes.values())))

    @property
    def first(self) -> int:
        return self.by_node[0][0]

    def endpoints(self, chosen: Sequence[str]) -> list[str]:
        """``chosen`` with these ports. Workers beyond a node's list count on from its highest.

        A node that is not listed, as a replacement is, gets the ports of the node in whose place it stands.
        """
        listed, endpoints = dict(zip(self.addresses, self.by_node, strict=True)), []
        nodes = itertools.groupby(endpoint.rpartition(":")[0] for endpoint in chosen)
        for place, (address, workers) in enumerate(nodes):
            own = listed.get(address) or self.by_node[place % len(self.by_node)]
            for _, port in zip(workers, itertools.chain(own, itertools.count(max(own) + 1)), strict=False):
                if port > _LAST_PORT:
                    raise SpecError(f"the workers of {address} need ports past {_LAST_PORT}; start lower")
                endpoints.append(f"{address}:{port}")
        return endpoints
