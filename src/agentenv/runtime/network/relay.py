"""Joins two connections."""

import asyncio
import contextlib
import socket
import struct

from agentenv.tasks import cancel

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_CHUNK_BYTES = 256 * 1024


def reset(writer: asyncio.StreamWriter) -> None:
    """Abort a connection, so that the other end cannot take a broken stream for a whole one."""
    # uvloop raises AttributeError or ValueError for a connection that has closed.
    with contextlib.suppress(OSError, AttributeError, ValueError):
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    writer.transport.abort()


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(_CHUNK_BYTES):
        if writer.is_closing():
            raise ConnectionResetError
        writer.write(data)
        await writer.drain()
    if writer.can_write_eof() and not writer.is_closing():
        writer.write_eof()
        # Its owner may drop the connection as soon as this returns.
        writer.transport.set_write_buffer_limits(0)
        await writer.drain()
    else:
        writer.close()


async def relay(one: Streams, other: Streams) -> None:
    """Copy between two connections until both directions have ended, or either has broken."""
    pumps = [asyncio.create_task(_pump(a[0], b[1])) for a, b in ((one, other), (other, one))]
    try:
        await asyncio.gather(*pumps)
    except BaseException:
        reset(one[1])
        reset(other[1])
        raise
    finally:
        await cancel(*pumps)
