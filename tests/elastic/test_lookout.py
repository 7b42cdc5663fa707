"""What counts as the end of a node, on real sockets."""

import asyncio
import socket
import struct

import pytest

from launchlib.elastic import lookout
from launchlib.elastic.lookout import Post, see_end
from launchlib.protocol.wire import greeting


def test_a_post_that_closes_is_seen_to_end_and_one_that_was_never_met_is_not():
    async def scene():
        with Post() as post:
            await post.open("a#1")
            assert not await see_end("b#2", "127.0.0.1", post.port)
            while post._watchers:
                await asyncio.sleep(0.001)
            watching = asyncio.ensure_future(see_end("a#1", "127.0.0.1", post.port))
            while not post._watchers:
                await asyncio.sleep(0.001)
        assert await watching
        assert not await see_end("a#1", "127.0.0.1", post.port)

    asyncio.run(scene())


@pytest.mark.parametrize(
    ("endings", "is_seen"),
    [
        (["close"], True),
        (["reset"], False),
        (["close", "reset"], False),  # A proxy ended the first, and the node answered again.
        (["reset", "close"], True),
        (["close", "hang up at once"], False),  # A proxy that cannot reach the node.
        (["close", *["reset at once"] * 3], False),  # Another.
        (["close", "reset at once"], True),  # The listener outlived the connection by a moment.
        (["greet from behind a proxy"], False),  # And the proxy ends.
    ],
)
def test_only_an_orderly_close_and_then_a_refusal_is_an_end(endings, is_seen, monkeypatch):
    """The listener is closed before the last connection ends."""

    async def scene():
        async def meet_and_tell(*arguments):
            try:
                return await meet(*arguments)
            finally:
                met.put_nowait(None)

        loop, meet, met = asyncio.get_running_loop(), lookout._meet, asyncio.Queue()
        monkeypatch.setattr(lookout, "_meet", meet_and_tell)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setblocking(False)
            watching = asyncio.ensure_future(see_end("a#1", *listener.getsockname()))
            for number, ending in enumerate(endings, 1):
                with (await loop.sock_accept(listener))[0] as visitor:
                    if not ending.endswith("at once"):
                        visitor.send(greeting("a#1", visitor.getpeername()[1] ^ ("proxy" in ending)))
                        await met.get()
                    if number == len(endings):
                        listener.close()
                    if ending.startswith("reset"):
                        visitor.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert await watching is is_seen

    asyncio.run(scene())
