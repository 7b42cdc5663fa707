"""Lets other processes attach to a job, and shows them that it has a controller."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from launchlib.controller.scribe import Scribe
from launchlib.controller.waiting import in_background
from launchlib.jobstore import presence


@contextlib.asynccontextmanager
async def open_door(folder: Path, scribe: Scribe, welcome: Callable[[int], object]) -> AsyncIterator[None]:
    """Raises Taken if the job has a controller already. ``welcome`` gets each visitor's descriptor."""
    loop = asyncio.get_running_loop()
    server: socket.socket | None = None

    def accept(server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            welcome(server.accept()[0].detach())

    def replace(new: socket.socket | None) -> None:
        nonlocal server
        if server:
            loop.remove_reader(server)
            server.close()
        if server := new:
            loop.add_reader(server, accept, server)

    async def put_back_if_removed() -> None:
        while True:
            await asyncio.sleep(presence.RETURN_SECONDS)
            if not await scribe.do(lambda: presence.has_socket(folder)):
                replace(await scribe.do(lambda: presence.listen(folder)))

    locks = await scribe.do(lambda: presence.claim(folder))
    try:
        replace(await scribe.do(lambda: presence.listen(folder)))
        with in_background(put_back_if_removed()):
            yield
    finally:
        await scribe.do(locks.close)
        replace(None)
