"""Communication backends, and their registry."""

from launchlib.backends.base import Backend
from launchlib.backends.builtin import Gloo, Nccl, Smddp, Ucc
from launchlib.backends.registry import get, names, register
from launchlib.spec.facts import HostFacts

__all__ = ["Backend", "Gloo", "HostFacts", "Nccl", "Smddp", "Ucc", "get", "names", "register"]
