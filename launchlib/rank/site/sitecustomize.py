"""Found through PYTHONPATH when a rank's interpreter starts: installs the hook, then steps aside."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(here))))
    try:
        hook = __import__("_launchlib.rank.hook", fromlist=["start"])
    finally:
        del sys.path[0]
    hook.start()

    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # The installation's own, which this file shadowed.
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()
