"""Enters a container, so that the agent and all that it starts live inside."""

from __future__ import annotations

from launchlib.agent.place import OUTSIDE
from launchlib.agent.shell_tools import DEFINE_TOOLS

PULL_SECONDS = 900.0  # A first entry may fetch and unpack many gigabytes.
#: What the shell inside runs first. A scheduler's warnings are for the ranks, and a runtime forgets that.
ARRIVAL = f'export {OUTSIDE}="$1"; trap "" USR1 USR2'
#: Sent ahead, for words like ``apptainer shell``: their own shell would wait for input for PULL_SECONDS.
WHO_READS = (
    """[ "$0" = launchlib ] || { echo 'it opened a shell, and did not run the words that follow it; """
    """use exec in place of shell, or clear the entry point'; exit 1; }; read -r line; eval "$line\""""
)
_DESCRIBE_HOST = """"$(readlink /proc/self/ns/net; cut -d ' ' -f 3 /proc/self/mountinfo | sort -u)\""""


def entry(container: str, shell: str) -> str:
    """A script for bash. It starts ``shell`` inside, and tells it what the host has."""
    return f"{DEFINE_TOOLS}{container} {shell} launchlib {_DESCRIBE_HOST}"
