"""Has the hosts build the shipped project's environment. ``agent/uv_build.py`` is the other end."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable

import attrs

from launchlib.agent.place import PROJECT_HOOKS
from launchlib.controller.agents.link import Link
from launchlib.errors import HostError
from launchlib.planning import needs
from launchlib.planning.request import Request
from launchlib.protocol.orders import BuildWithUv, LetGo
from launchlib.spec.ranges import fold_names

_QUIET_SECONDS = 20.0
_LAST_LINES = 30
_DETAIL = re.compile(r" [-+~] |\s*($|Creating virtual|Resolved|Built|Prepared)")
_REMEDIES = {
    r"needs to be updated": "Run `uv lock` in the project, or take the lock as it is with uv='--frozen'",
    r"incompatible with the project's Python": (
        "A function runs on the caller's Python, so launch from one that the project allows, as with "
        "`uv run`. For a script, see .python-version and EnvSpec(python=...)"
    ),
    r"Distribution not found at: file:|@ path\+.*\n.*failed to open file": (
        "A local dependency must travel too: keep it inside the sync folder, and out of the ignore files"
    ),
    r"dns error|tcp connect error|error sending request": (
        "If the host has no internet, set HTTPS_PROXY in EnvSpec, or launch once on a host that has it and "
        "shares this one's home"
    ),
}


@attrs.frozen
class Built:
    """An environment on one host, and what a job needs in order to find its own copy of the project in it."""

    python: str
    variables: dict[str, str]


class UvBuilder:
    """Serves one job. ``notice`` hears each of uv's lines once, from whichever host says it first."""

    def __init__(self, request: Request, notice: Callable[[str], None]) -> None:
        self._request, self._notice = request, notice
        self._pending: set[str] = set()
        self._builders: set[str] = set()  # Those that had no such environment, since ``_began``.
        self._said: set[str] = set()
        self._began = self._spoke = 0.0

    async def build(self, link: Link, shipped: str) -> Built:
        """Raises HostError, in uv's words. To cancel this is to stop the build."""
        request, name = self._request, link.host.name
        host = next((host for host in request.hosts if host.name == name), link.host)
        order = BuildWithUv(
            token=os.urandom(8).hex(),
            copy=shipped,
            environment=needs.recipe(request, None, host, link.is_local),
            options=list(request.env.uv) if isinstance(request.env.uv, tuple) else [],
            python=request.env.python,
            caller=request.caller.python_version.rsplit(".", 1)[0],
            is_function=request.mode != "command",
            container=request.env.container,
        )
        lines: list[str] = []
        if not self._pending:
            self._began, self._builders = time.monotonic(), set()
        self._pending.add(name)
        try:
            while True:
                progress = await link.ask(order)
                lines += progress["lines"]
                if progress["code"]:
                    self._builders.discard(name)
                    raise HostError({name: request.mask(_failure(lines, progress["code"]))})
                if lines or not progress["built"]:
                    self._advance(name, progress["lines"])
                if built := progress["built"]:
                    break
        finally:
            link.send(LetGo(token=order.token))
            self._pending.discard(name)
        if self._builders and not self._pending:
            self._tell_how_long("the environment is ready", self._builders)
        return Built(f"{built[0]}/bin/python", {"VIRTUAL_ENV": built[0], PROJECT_HOOKS: built[1]})

    def _advance(self, host: str, lines: list[str]) -> None:
        if not self._builders:
            self._tell("building the project's environment with uv")
        self._builders.add(host)
        for line in lines:
            gist = re.sub(r" @ file://.*| in [\d.]+m?s$", "", line.strip())  # The same on every host.
            if gist not in self._said and not _DETAIL.match(line):
                self._said.add(gist)
                self._tell(f"{host}: {gist}")
        if time.monotonic() - self._spoke > _QUIET_SECONDS:
            self._tell_how_long("uv is still at work", self._pending)

    def _tell_how_long(self, state: str, hosts: set[str]) -> None:
        self._tell(f"{state} on {fold_names(sorted(hosts))} ({time.monotonic() - self._began:.0f} s)")

    def _tell(self, text: str) -> None:
        self._spoke = time.monotonic()
        self._notice(text)


def _failure(lines: list[str], code: int) -> str:
    first = next((n for n, line in enumerate(lines) if line.lstrip().startswith(("error", "\u00d7"))), 0)
    told = lines[first:]
    if len(told) > _LAST_LINES:
        told[3:-_LAST_LINES] = ["..."]
    text = "\n".join([*told, *([f"It was killed by signal {-code}"] if code < 0 else [])])
    remedies = [remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, text)]
    return "\n".join(["uv could not build the project's environment:", text, *remedies[:1]])
