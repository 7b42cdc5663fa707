"""This host's part in comparing the hosts' scripts and folders."""

from __future__ import annotations

import contextlib
import os
import zlib

from ..protocol.orders import Fingerprint, PathExists

_LARGEST_SCRIPT = 1 << 22


@PathExists.answered_by
def exists(order: PathExists) -> bool:
    return os.path.lexists(order.path)


@Fingerprint.answered_by
def fingerprint(order: Fingerprint) -> str | None:
    path = os.path.join(order.folder, os.path.expanduser(order.path))
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            text = file.read(_LARGEST_SCRIPT).replace(b"\r\n", b"\n")
            return None if b"\0" in text else f"{len(text)}-{zlib.crc32(text)}"
    return None


class Mark:
    """An empty file, for other hosts to look for."""

    def __init__(self, path: str) -> None:
        self._path = path

    def make(self) -> bool:
        try:
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
        except OSError:
            return False
        return True

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
