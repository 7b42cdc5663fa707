"""The requests that move files to and from a host.

Each one stands alone and is short: nothing is remembered between two requests, and one that could take
long stops early and says where to go on.
"""

from __future__ import annotations

from typing import Any, Callable

from . import files_in, files_out

HANDLERS: dict[str, Callable[[dict[str, Any], bytes], tuple[dict[str, Any], bytes]]] = {
    "files.find": files_in.find,
    "files.missing": files_in.missing,
    "files.store": files_in.store,
    "files.build": files_in.build,
    "files.publish": files_in.publish,
    "files.discard": files_in.discard,
    "files.prune": files_in.prune,
    "files.list": files_out.list_matches,
    "files.read": files_out.read,
    "files.digest": files_out.digest,
}
