"""Communication backends, and their registry."""

from launchlib.backends.base import Backend
from launchlib.backends.builtin import Gloo, Nccl, Smddp
from launchlib.backends.registry import get, names, register
from launchlib.backends.ucc import Ucc
from launchlib.spec.facts import HostFacts

__all__ = ["Backend", "Gloo", "HostFacts", "Nccl", "Smddp", "Ucc", "get", "names", "register"]
