"""How to log in to hosts."""

from __future__ import annotations

import os

import attrs

from launchlib.errors import SpecError
from launchlib.spec.policy import require_seconds
from launchlib.spec.state import restorable
from launchlib.spec.text import require_passable

_HOST_KEY_MODES = ("strict", "accept-new", "off")


def _absolute_path(value: str | os.PathLike[str] | None) -> str | None:
    if value is None:
        return None
    path = os.fspath(value) if isinstance(value, (str, os.PathLike)) else None
    if not isinstance(path, str) or not path or any(c in path for c in "\0\r\n"):
        # The value stays out of the message: it may be the text of a private key.
        raise SpecError("SSH config_file and key must each be the path of one file, such as '~/.ssh/id_rsa'")
    require_passable("SSH config_file or key", path)
    return os.path.abspath(os.path.expanduser(path))


@restorable
@attrs.frozen(kw_only=True)
class SSH:
    """Overrides for your ssh configuration. By default, launchlib logs in as ``ssh HOST`` would.

    Args:
        config_file: Read this file alone, as ``ssh -F`` does.
        user: The login name, for hosts that do not name their own.
        key: A private key file to try first, as with ``ssh -i``.
        host_keys: ``"strict"``, ``"accept-new"`` or ``"off"``. None follows the configuration, else strict.
        connect_timeout: The seconds allowed for logging in to one host, retries included.
    """

    config_file: str | None = attrs.field(default=None, converter=_absolute_path)
    user: str | None = None
    key: str | None = attrs.field(default=None, converter=_absolute_path)
    host_keys: str | None = None
    connect_timeout: float = 30.0

    def __attrs_post_init__(self) -> None:
        user, mode = self.user, self.host_keys
        is_name = isinstance(user, str) and user and user.isprintable() and user[0] != "-"
        if user is not None and not is_name:
            raise SpecError(f"SSH user must be a login name, such as 'ubuntu', not {user!r}")
        if mode is not None and mode not in _HOST_KEY_MODES:
            raise SpecError(f"SSH host_keys must be 'strict', 'accept-new', 'off' or None, not {mode!r}")
        if not require_seconds("SSH connect_timeout", self.connect_timeout, 0):
            raise SpecError("SSH connect_timeout must be a number of seconds above 0; got 0")
