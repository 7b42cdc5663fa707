"""A host that is to take part in a job."""

from __future__ import annotations

import attrs

from launchlib.controller.agents.link import Link
from launchlib.spec.facts import HostFacts
from launchlib.spec.hosts import Host


@attrs.frozen
class Member:
    """A connected host, and its facts by role."""

    host: Host
    link: Link
    facts: dict[str, HostFacts]
