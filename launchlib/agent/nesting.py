"""Keeps the hook in a rank's scripts, and looks out for a launcher in a rank that the hook cannot see."""

from __future__ import annotations

import os

from . import environment, processes
from .place import SEPARATE_WORLDS, python_launcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from .loop import Loop

_FIRST_LOOK_SECONDS, _MOST_LOOK_SECONDS = 0.1, 5.0
_OTHER_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "prterun", "srun", "horovodrun")
_KEEP_IT = "write PYTHONPATH=FOLDER:$PYTHONPATH, and start Python without -E, -I and -S"
# bash reads this before a script. The trap's own trace is hidden from `set -x`.
_BASH_ENV = """\
trap '{{ [[ :${{PYTHONPATH-}}: == *:"$_launchlib_site":* ]] ||
  export PYTHONPATH=$_launchlib_site${{PYTHONPATH:+:$PYTHONPATH}}; }} 2>/dev/null' DEBUG
_launchlib_site={site}
"""


def with_bash_env(env: dict[str, str], site: str, folder: str) -> dict[str, str]:
    """Has bash put the hook back on ``PYTHONPATH`` after a script's ``export PYTHONPATH=$PWD``."""
    path = os.path.join(folder, "bash-env")
    if not os.path.exists(path):
        with open(path, "w", errors="surrogateescape") as file:
            file.write('[ ! -r "${LAUNCHLIB_BASH_ENV-}" ] || . "$LAUNCHLIB_BASH_ENV"\n')
            file.write(_BASH_ENV.format(site=environment.quote_all([site])))
    return {**env, "LAUNCHLIB_BASH_ENV": env.get("BASH_ENV", ""), "BASH_ENV": path}


def why_unhooked(family: list[int]) -> str | None:
    """For a rank that has a Python with no hook."""
    if any(os.path.basename(word).startswith("python") for pid in family for word in _words(pid)[:1]):
        return f"its Python started without launchlib's hook: {_KEEP_IT}"
    return None


def watch(
    loop: Loop,
    family: Callable[[], list[int]],
    find: Callable[[list[int]], str | None],
    tell: Callable[[str, bool], None],
    pause: float = _FIRST_LOOK_SECONDS,
) -> None:
    """Looks often at first, until there is a warning or the processes have ended."""

    def look() -> None:
        pids = family()
        if warning := find(pids):
            tell(warning, True)
        elif pids:
            watch(loop, family, find, tell, min(pause * 1.2, _MOST_LOOK_SECONDS))

    loop.later(pause, look)


def separate_worlds(family: list[int], site: str) -> str | None:
    """The warning for a rank whose processes include a launcher that nothing will take over."""
    for pid in family:
        words = _words(pid)
        names = [os.path.basename(word).partition(".")[0] for word in words]
        found = [
            name for name in names[: 1 + "".join(names[:1]).startswith("python")] if name in _OTHER_LAUNCHERS
        ]
        remedy = "Give launchlib the launch line itself, or the script's text"
        if names[:1] in (["docker"], ["podman"]):
            found = [name for name in names if name in ("torchrun", *_OTHER_LAUNCHERS)]
            remedy = "Have the container run the training script itself"
        launcher = python_launcher(words[:4])
        if not (found or launcher):
            continue
        variables = processes.read_text(f"/proc/{pid}/environ")
        if variables and f"{SEPARATE_WORLDS}=1" not in variables and (found or site not in variables):
            remedy += "" if found else f"; or let the hook reach it: {_KEEP_IT}"
            return (
                f"a rank has started {launcher or found[0]}, so each may run a separate world. {remedy}. "
                f"If separate worlds are meant, set {SEPARATE_WORLDS}=1"
            )
    return None


def beside_the_ranks(family: list[int]) -> str | None:
    """For the shell whose text runs once per host, around another command that was taken for the training."""
    for pid in family:
        launcher = python_launcher(_words(pid)[:4])
        if launcher and f"{SEPARATE_WORLDS}=1" not in processes.read_text(f"/proc/{pid}/environ"):
            return (
                f"the text around the training command has started {launcher}, so each host may run a "
                f"separate world. Launch that step by itself, or set {SEPARATE_WORLDS}=1 if that is meant"
            )
    return None


def own_workers(family: list[int], ranks: list[int]) -> str | None:
    """For a host's last rank. Whatever a launcher is called, it numbers its workers from 0."""
    for pid in family if len(ranks) > 1 else ():  # A host's only rank may rightly start some.
        variables = set(processes.read_text(f"/proc/{pid}/environ").split("\0"))
        if "LOCAL_RANK=0" in variables and not {f"RANK={ranks[-1]}", f"{SEPARATE_WORLDS}=1"} & variables:
            return (
                "a rank has started a process with another RANK, so each may run a separate world. "
                f"Launch that process's command itself, or set {SEPARATE_WORLDS}=1 if that is meant"
            )
    return None


def _words(pid: int) -> list[str]:
    return processes.read_text(f"/proc/{pid}/cmdline").split("\0")[:-1]
