"""Dialling the first host, with no sockets."""

import asyncio
import socket

import pytest

from launchlib.controller.modes.share_peers import Visitor


@pytest.mark.parametrize("steps", range(8))
def test_dialling_can_be_cancelled_at_any_step(monkeypatch, steps):
    async def fail_to_resolve(*_, **__):
        await asyncio.sleep(0)
        raise socket.gaierror

    async def cancel_midway():
        joining = asyncio.ensure_future(Visitor("first", 1, lease=1).join({}))
        for _ in range(steps):
            await asyncio.sleep(0)
        joining.cancel()
        await asyncio.wait([joining], timeout=2)
        assert joining.cancelled()

    monkeypatch.setattr(asyncio, "open_connection", fail_to_resolve)
    asyncio.run(cancel_midway())
