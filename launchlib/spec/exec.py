"""A program of the user's choice, in place of SSH."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable

import attrs

from launchlib.errors import SpecError
from launchlib.spec.host import Host
from launchlib.spec.policy import require_seconds
from launchlib.spec.text import require_passable

_EXAMPLE = "'kubectl exec -i {host} --'"


def _to_words(given: str | Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    try:
        words = shlex.split(given) if isinstance(given, str) else [os.fsdecode(word) for word in given]
    except (TypeError, ValueError) as error:
        raise SpecError(f"Exec takes text such as {_EXAMPLE}, or a list of words: {error}") from None
    require_passable("Exec's command", "".join(words))
    if not any("{host}" in word for word in words):
        raise SpecError(f"Exec's command needs {{host}} where the host's name goes, as in {_EXAMPLE}")
    program, *arguments = words
    if re.match(r"\w+=", program):
        raise SpecError("no shell reads Exec's command; to set a variable, begin it with 'env NAME=VALUE'")
    # A job may be attached from another folder.
    return os.path.abspath(os.path.expanduser(program)) if "/" in program else program, *arguments


@attrs.frozen
class Exec:
    """Reach each host through a program, as in ``Exec("kubectl exec -i {host} --")``.

    ``command`` is text or a list of words, with ``{host}`` for the host's name. The program must run the
    words that follow on that host, and pass standard input and output through, with no terminal.
    ``connect_timeout`` is the seconds allowed for reaching one host.
    """

    command: tuple[str, ...] = attrs.field(converter=_to_words)
    connect_timeout: float = attrs.field(default=30.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        require_seconds("Exec connect_timeout", self.connect_timeout)

    def _require_use(self, hosts: Iterable[Host]) -> None:
        if not [self._words(host) for host in hosts if not host.is_local]:
            raise SpecError("Exec would not be used, since the only host is this machine; name the hosts")

    def _words(self, host: Host) -> list[str]:
        if host.user or host.port:
            raise SpecError(f"{host.name} has a user or a port, which only SSH uses; put it in Exec instead")
        return [word.replace("{host}", host.name) for word in self.command]
