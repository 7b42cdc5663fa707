"""Finds out whether the hosts of a job have the same script, and the same working folder."""

from __future__ import annotations

import collections
import os
import posixpath
from collections.abc import Sequence

from launchlib.controller.preparing.member import Member
from launchlib.controller.waiting import on_all
from launchlib.planning.program import scripts_of
from launchlib.planning.request import Request
from launchlib.protocol.orders import Fingerprint, LetGo, PathExists, PlaceMark
from launchlib.spec.command import Argv, ShellText
from launchlib.spec.ranges import fold_names
from launchlib.spec.shell import scan
from launchlib.spec.statements import statements


async def compare(request: Request, members: Sequence[Member]) -> dict[str, list[str]]:
    """Warnings, each with the hosts that it is about."""
    if len(members) < 2:
        return {}
    scripts, folders = await on_all([_scripts(request, members), _folders(request, members)])
    return {**scripts, **folders}


async def _scripts(request: Request, members: Sequence[Member]) -> dict[str, list[str]]:
    wanted = [
        (role.name, path)
        for role in request.roles
        for path in _paths_of(role.command)
        if not request.env.sync or path.startswith(("/", "~"))  # Shipped copies are alike.
    ]
    warnings = {}
    for role, path in wanted:
        answers = await on_all(m.link.ask(Fingerprint(folder=m.facts[role].cwd, path=path)) for m in members)
        versions = collections.defaultdict(list)
        for member, fingerprint in zip(members, answers, strict=True):
            if fingerprint:
                versions[fingerprint].append(member.host.name)
        if len(versions) > 1:
            usual, *others = sorted(versions.values(), key=len, reverse=True)
            odd = [name for names in others for name in names]
            text = f"{path} on {fold_names(odd)} differs from the one on {fold_names(usual)}"
            warnings[f"{text}. Update it, or ship one version with EnvSpec(sync=...)"] = odd
    return warnings


def _paths_of(command: Argv | ShellText) -> list[str]:
    """Follows each ``cd`` of shell text. Where only the shell can tell the folder, nothing is compared."""
    folder: str | None = ""
    if isinstance(command, ShellText) and command.training:
        for step in statements(scan(command.text).tokens):
            if step.argv[:1] in (("cd",), ("pushd",)) and step.words[0].start < command.training.start:
                is_plain = len(step.words) == 2 and not step.words[1].expands and step.argv[1] != "-"
                folder = _below(folder, step.argv[1]) if is_plain else None
    return [path for script in scripts_of(command) if (path := _below(folder, script))]


def _below(folder: str | None, path: str) -> str | None:
    if path.startswith(("/", "~")):
        return path
    return None if folder is None else posixpath.join(folder, path)


async def _folders(request: Request, members: Sequence[Member]) -> dict[str, list[str]]:
    """The first host leaves a mark, and the others look for it: paths and mount tables prove nothing."""
    if not (request.policy.restarts or request.elastic):
        return {}
    (first, *others), mark = members, f".launchlib-{os.urandom(8).hex()}"
    paths = [posixpath.join(member.facts[request.lead_role.name].cwd, mark) for member in members]
    try:
        if not await first.link.ask(PlaceMark(token=mark, path=paths[0])):
            return {}  # No checkpoint can go there either.
        answers = await on_all(m.link.ask(PathExists(path=p)) for m, p in zip(others, paths[1:], strict=True))
    finally:
        first.link.send(LetGo(token=mark))
    apart = [member.host.name for member, exists in zip(others, answers, strict=True) if not exists]
    text = (
        f"the working folder of {first.host.name} is not shared with {fold_names(apart)}, so after a restart "
        "each host finds only the checkpoints that it wrote there itself. Save them to a shared file system, "
        "or on every host"
    )
    return {text: apart} if apart else {}
