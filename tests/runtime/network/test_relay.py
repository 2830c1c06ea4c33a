import asyncio
import socket
import struct

import pytest
import uvloop

from agentenv.runtime.network.relay import relay, reset


async def connected():
    """The streams of one end, which has been asked for its socket, and the other end."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        streams = await asyncio.open_connection(*listener.getsockname())
        assert streams[1].get_extra_info("socket").getpeername() == listener.getsockname()
        far, _ = listener.accept()
    far.settimeout(30)
    return streams, far


@pytest.mark.parametrize("broken", [0, 1])
def test_a_reset_at_one_end_reaches_the_other_and_can_be_repeated(broken):
    async def work():
        streams, ends = zip(await connected(), await connected(), strict=True)
        with ends[broken] as end:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with pytest.raises(ConnectionResetError):
            await streams[broken][1].wait_closed()
        with ends[1 - broken] as end:
            with pytest.raises(ConnectionResetError):
                await relay(*streams)
            with pytest.raises(ConnectionResetError):
                await asyncio.to_thread(end.recv, 1)
        for _, writer in streams:
            reset(writer)

    # The server's loop, which fails in its own way on a socket that has closed.
    uvloop.run(work())
