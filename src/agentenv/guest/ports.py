"""Connections to a guest's ports as its own processes would make them, through envd."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from agentenv.guest.link import Link
from agentenv.guest.protocol import Request

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@contextlib.asynccontextmanager
async def dialled(link: Link, port: int) -> AsyncIterator[Streams]:
    async with link.open(Request.DIAL, port) as channel:
        await channel.answer()
        yield channel.streams
