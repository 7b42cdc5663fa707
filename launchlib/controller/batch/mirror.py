"""A submitted job's folder on the cluster, as seen through the login host, and its copy on this machine."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from launchlib.controller.agents.login_host import LoginHost
from launchlib.controller.batch import layout
from launchlib.controller.files.sync import BATCH_BYTES, batches
from launchlib.errors import HostError, LaunchError
from launchlib.jobstore import records
from launchlib.jobstore.logs import JOURNAL
from launchlib.jobstore.records import Record
from launchlib.protocol import files
from launchlib.protocol.parcel import Parcel
from launchlib.protocol.shapes import FileRange

T = TypeVar("T")
Stamp = list[int] | None  # It begins with the size.

_LOG = re.compile(r"attempt-[0-9]+/[^/\0]+\.(stdout|stderr|engine|metrics|value)")
_OUTPUT_BYTES = 1 << 16


class Mirror:
    """Logs only grow. So the copy's sizes say where to go on, and two processes write the same bytes.

    Sizes are taken from open files: of any other, NFS may tell what was true a minute ago.
    """

    def __init__(self, login: LoginHost, origin: str, folder: Path) -> None:
        self.origin = origin
        self.names: list[str] = []  # At the top of the folder, as of the last `record`.
        self._login, self._folder = login, folder
        self._record: tuple[Stamp, Record | None] = None, None
        self._fetched: Stamp = None

    async def record(self) -> Record | None:
        """None if the folder has been removed."""
        try:
            self.names = await self._list("*.*")
        except HostError as error:
            if "is no longer there" not in str(error):
                raise
            return None
        [stamp] = await self._stamps([records.FILE])
        if stamp != self._record[0]:
            [(data, stamp)] = await self._read([(records.FILE, 0, -1)])
            self._record = stamp, Record.parse(data, f"{self.origin}/{records.FILE}") if stamp else None
        return self._record[1]

    async def output(self) -> str:
        """The end of the batch script's."""
        [stamp] = await self._stamps([layout.OUTPUT])
        start = max(0, stamp[0] - _OUTPUT_BYTES) if stamp else 0
        [(data, _)] = await self._read([(layout.OUTPUT, start, _OUTPUT_BYTES)])
        return data.decode(errors="replace")

    async def fetch(self, is_last: bool) -> None:
        """The journal is measured first and copied last, so that it points to nothing that is missing."""
        [journal] = await self._stamps([JOURNAL])
        if journal == self._fetched and not is_last:
            return
        names = [*filter(_LOG.fullmatch, await self._list("attempt-*")), layout.OUTPUT]
        stamps = [*zip(names, await self._stamps(names), strict=True), (JOURNAL, journal)]
        for batch in batches(await asyncio.to_thread(self._lacking, stamps), lambda piece: piece[2]):
            await asyncio.to_thread(self._write, batch, await self._read(batch))
        self._fetched = journal

    async def put(self, name: str, data: bytes | Parcel) -> None:
        size = data.size if isinstance(data, Parcel) else len(data)
        for offset in range(0, size or 1, BATCH_BYTES):
            end = offset + BATCH_BYTES
            blob = data.read(offset, BATCH_BYTES) if isinstance(data, Parcel) else data[offset:end]
            await self._ask(
                files.WriteJobFile(
                    path=f"{self.origin}/{name}", offset=offset, is_last=end >= size, blob=blob
                )
            )

    async def remove(self, part: str = "") -> None:
        if not await self._ask(files.RemoveJobFiles(folder=self.origin, part=part)):
            raise self._login.error(f"could not remove all of {self.origin}/{part}; check its permissions")

    async def _ask(self, order: files.FileQuery[T]) -> T:
        return await (await self._login.link()).ask(order)

    async def _list(self, pattern: str) -> list[str]:
        names: list[str] = []
        after: list[str] | None = []
        while after is not None:
            page = await self._ask(files.ListFiles(folder=self.origin, pattern=[pattern], after=after))
            names += [path for path, _, stamp in page["entries"] if stamp]
            after = page["after"]
        return names

    async def _stamps(self, names: Iterable[str]) -> list[Stamp]:
        ranges = batches(((name, 0, 0) for name in names), lambda piece: 0)
        return [stamp for batch in ranges for _, stamp in await self._read(batch)]

    async def _read(self, ranges: list[FileRange]) -> list[tuple[bytes, Stamp]]:
        reply = await self._ask(files.ReadFiles(folder=self.origin, ranges=ranges))
        blob = memoryview(reply["blob"])
        pieces = []
        for length, stamp in reply["pieces"]:
            pieces.append((bytes(blob[:length]), stamp))
            blob = blob[length:]
        return pieces

    def _lacking(self, stamps: Iterable[tuple[str, Stamp]]) -> list[FileRange]:
        ranges: list[FileRange] = []
        for name, stamp in stamps:
            path, size = self._folder / name, stamp[0] if stamp else 0
            starts = range(path.stat().st_size if path.exists() else 0, size, BATCH_BYTES)
            ranges += [(name, start, min(BATCH_BYTES, size - start)) for start in starts]
        return ranges

    def _write(self, ranges: Sequence[FileRange], pieces: Sequence[tuple[bytes, Stamp]]) -> None:
        try:
            for (name, offset, _), (data, _) in zip(ranges, pieces, strict=True):
                path = self._folder / name
                path.parent.mkdir(0o700, exist_ok=True)
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.seek(offset)
                    file.write(data)
        except OSError as error:
            why = f"cannot copy the job's logs to {self._folder}: {error.strerror}"
            raise LaunchError(f"{why}. They are whole in {self._login.host.name}:{self.origin}") from None
