"""Exit codes, and messages on streams that may be closed or full."""

from __future__ import annotations

import contextlib
import os
import sys

from launchlib.display import markup

BAD_ARGUMENTS = 2
COULD_NOT_RUN = 125  # As timeout(1) and env(1) have it.


def say(message: object) -> None:
    if sys.stderr:
        with contextlib.suppress(OSError):  # The exit code still tells.
            print(f"launchlib: {markup.inert(message)}", file=sys.stderr, flush=True)


def drop_unwritable_output() -> None:
    """Python would try again at exit, and replace the exit code with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
