"""Where launchlib keeps things. The caller and the hosts agree on it, since one machine can be both."""

import os
from pathlib import Path


def jobs_folder() -> Path:
    """Holds each job's folder, or a link to it."""
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "launchlib", "jobs")


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    return (Path(base) if os.path.isabs(base) else Path.home() / ".cache") / "launchlib"


def make_private(folder: Path) -> None:
    """``mkdir(parents=True)`` leaves the parents to the umask, and whoever may write there can swap a job."""
    for path in (*reversed(folder.parents), folder):
        if not path.is_dir():
            path.mkdir(0o700, exist_ok=True)
