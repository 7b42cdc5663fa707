"""Puts a rank's reply together. A large one comes in pieces, so that nothing on the way holds it whole."""

from __future__ import annotations

import collections
import io
from typing import Any

from launchlib.runtime.tracker import Replied


def joining(replied: Replied) -> Replied:
    """Passes on whole replies only. A piece that is not the last has None as its ``reply``."""
    begun: collections.defaultdict[tuple[int, int], io.BytesIO] = collections.defaultdict(io.BytesIO)

    def take(message: dict[str, Any], piece: bytes) -> None:
        sender = message["attempt"], message["rank"]
        begun[sender].write(piece)
        if message["reply"] is not None:
            replied(message, begun.pop(sender).getvalue())

    return take
