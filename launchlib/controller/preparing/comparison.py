"""Finds out whether the hosts of a job have the same script, and the same working folder."""

from __future__ import annotations

import collections
import contextlib
import os
import posixpath
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from typing import Any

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
    scripts = on_all(fingerprints(request, member) for member in members)
    work: list[Awaitable[Any]] = [scripts, _apart(request, members)]
    found, apart = await on_all(work)
    return differences(dict(zip((member.host.name for member in members), found, strict=True)), apart)


async def _apart(request: Request, members: Sequence[Member]) -> list[str]:
    first, *others = members
    async with marked(request, first) as mark:
        sees_it = await on_all(sees(request, member, mark) for member in others)
    return [member.host.name for member, does in zip(others, sees_it, strict=True) if not does]


def differences(scripts: Mapping[str, Mapping[str, str]], apart: list[str]) -> dict[str, list[str]]:
    """``scripts`` has each host's fingerprints. ``apart`` do not share the first host's folder."""
    warnings = {}
    for path in dict.fromkeys(path for found in scripts.values() for path in found):
        versions = collections.defaultdict(list)
        for host in (host for host in scripts if path in scripts[host]):
            versions[scripts[host][path]].append(host)
        if len(versions) > 1:
            usual, *others = sorted(versions.values(), key=len, reverse=True)
            odd = [name for names in others for name in names]
            text = f"{path} on {fold_names(odd)} differs from the one on {fold_names(usual)}"
            warnings[f"{text}. Update it, or ship one version with EnvSpec(sync=...)"] = odd
    if apart:
        text = (
            f"the working folder of {next(iter(scripts))} is not shared with {fold_names(apart)}, so after a "
            "restart each host finds only the checkpoints that it wrote there itself. Save them to a shared "
            "file system, or on every host"
        )
        warnings[text] = apart
    return warnings


async def fingerprints(request: Request, member: Member) -> dict[str, str]:
    found = {
        path: await member.link.ask(Fingerprint(folder=member.facts[role.name].cwd, path=path))
        for role in request.roles
        for path in _paths_of(role.command)
        if not request.env.sync or path.startswith(("/", "~"))  # Shipped copies are alike.
    }
    return {path: fingerprint for path, fingerprint in found.items() if fingerprint}


@contextlib.asynccontextmanager
async def marked(request: Request, member: Member) -> AsyncIterator[str | None]:
    """Leaves a file for other hosts to look for, since paths and mount tables prove nothing.

    Gives None if the job cannot restart, or if the folder takes no file, and so no checkpoint either.
    """
    mark = f".launchlib-{os.urandom(8).hex()}"
    if not (request.policy.restarts or request.elastic):
        yield None
        return
    try:
        is_made = await member.link.ask(PlaceMark(token=mark, path=_in_folder(request, member, mark)))
        yield mark if is_made else None
    finally:
        member.link.send(LetGo(token=mark))


async def sees(request: Request, member: Member, mark: str | None) -> bool:
    return mark is None or await member.link.ask(PathExists(path=_in_folder(request, member, mark)))


def _in_folder(request: Request, member: Member, name: str) -> str:
    return posixpath.join(member.facts[request.lead_role.name].cwd, posixpath.basename(name))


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
