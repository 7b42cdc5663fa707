"""Reads the first line of a ``%%ranks`` cell, and runs the rest on a session."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from launchlib.client.session import Session
from launchlib.errors import SpecError

_USAGE = "%%ranks [RANKS] [--session NAME] [--push NAMES] [--pull NAMES]"


def register(ipython: Any) -> None:
    def ranks(line: str, cell: str) -> None:
        """Run the cell on the ranks of a launchlib session, and show its last expression and its figures.

        %%ranks [RANKS] [--session NAME] [--push NAMES] [--pull NAMES]

        RANKS      Such as 0 or 0,2-3. The default is all.
        --session  The variable that holds the session. Needed only if the notebook has several.
        --push     Variables to copy to every rank first, such as lr,steps.
        --pull     Variables to bring back afterwards, each as a list by rank.
        """
        _run(_parse(line), cell, ipython.user_ns)

    ipython.register_magic_function(ranks, "cell")


def _run(options: argparse.Namespace, cell: str, namespace: dict[str, Any]) -> None:
    session = _find_session(namespace, options.session)
    chosen = _choose(options.ranks, session.world_size)
    if missing := [name for name in options.push if name not in namespace]:
        raise SpecError(f"cannot push {missing[0]!r}: the notebook has no such variable")
    if options.push:
        session.push(**{name: namespace[name] for name in options.push})
    # The newline stands for the magic's own line, so that tracebacks count lines as the editor does.
    session.show(f"\n{cell}", chosen)
    namespace.update({name: session.pull(name, chosen) for name in options.pull})


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _refuse(message)


def _refuse(message: str) -> NoReturn:
    raise SpecError(f"{message}. The form is: {_USAGE}")


def _parse(line: str) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("ranks", nargs="?")
    parser.add_argument("--session", "-s")
    for option in ("--push", "--pull"):
        parser.add_argument(option, type=_names, action="extend", default=[])
    return parser.parse_args(re.sub(r"\s*,\s*", ",", line.partition("#")[0]).split())


def _names(text: str) -> list[str]:
    names = text.split(",")
    if not all(map(str.isidentifier, names)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of variables, such as lr,steps")
    return names


def _choose(text: str | None, world_size: int) -> list[int] | None:
    if text is None:
        return None
    chosen: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not found or not int(found[1]) <= int(found[2] or found[1]) < world_size:
            _refuse(f"{part!r} is not a rank or a range of ranks from 0 to {world_size - 1}")
        chosen.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(chosen)


def _find_session(namespace: Mapping[str, Any], name: str | None) -> Session:
    # By type(), since isinstance() would wake a lazy proxy among the user's variables.
    sessions = {key: value for key, value in list(namespace.items()) if issubclass(type(value), Session)}
    if name is not None and name not in sessions:
        raise SpecError(f"{name!r} is not a session; make one with {name} = launcher.session()")
    # IPython keeps earlier results as _, _1 and so on.
    names = {value: key for key, value in sessions.items() if not re.fullmatch(r"_+\d*", key)}
    if name is not None:
        candidates = [sessions[name]]
    else:
        candidates = list(names) if len(names) == 1 else [s for s in names if s.is_usable] or list(names)
    if not candidates:
        raise SpecError("%%ranks needs a session; make one with session = launcher.session()")
    if len(candidates) > 1:
        listed = ", ".join(names[session] for session in candidates)
        raise SpecError(f"there are several sessions ({listed}); choose one with %%ranks --session NAME")
    session: Session = candidates[0]
    return session
