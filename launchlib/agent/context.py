"""What a role and its ranks use of the agent, and of the run that they belong to."""

from __future__ import annotations

import os
import sys

from .memory import MemoryWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Protocol

    from ..protocol.keeper import Spawn
    from ..protocol.rank import ToAgent
    from .loop import Loop, Peer
    from .uplink import Uplink

    class Owner(Protocol):
        """The run."""

        id: str
        folder: str
        context: AgentContext
        has_failed: bool

        @property
        def is_stopping(self) -> bool: ...
        def hold(self, descriptor: int) -> None: ...
        def shared_memory(self) -> str: ...
        def spawn(
            self, request: Spawn, spawned: Callable[[int], object], exited: Callable[[int], object]
        ) -> None: ...


class AgentContext:
    """``listeners`` hear those who connect to ``address``, by token. ``null`` is an open /dev/null."""

    def __init__(self, folder: str, null: int, loop: Loop, uplink: Uplink) -> None:
        self.folder, self.null, self.loop, self.uplink = folder, null, loop, uplink
        self.address = os.path.join(folder, "socket")
        self.listeners: dict[str, Callable[[Peer, ToAgent], object]] = {}
        self.memory = MemoryWatch()

    def standin(self, kind: str, token: str) -> list[str]:
        script = os.path.join(os.path.dirname(__file__), "standin.py")
        return [sys.executable, "-I", "-S", "-X", "utf8", script, self.address, kind, token]
