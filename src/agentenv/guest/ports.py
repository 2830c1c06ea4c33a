"""Connections to a guest's ports."""

import contextlib
import errno
from collections.abc import AsyncIterator

from agentenv.errors import GuestRefusal, GuestUnreachable, PortClosed
from agentenv.guest.link import Link
from agentenv.guest.protocol import Request
from agentenv.network.relay import Streams
from agentenv.network.slot import WORKLOAD

# Then the guest's own firewall is taken to be in the way.
_DIRECT_SECONDS = 3


@contextlib.asynccontextmanager
async def dialled(link: Link, port: int, *, loopback: bool = True) -> AsyncIterator[Streams]:
    """Straight to its card if that answers, and else through envd, which is slower."""
    await link.greeted()
    async with contextlib.AsyncExitStack() as stack:
        try:
            direct = link.connected(_DIRECT_SECONDS, (WORKLOAD.guest_address, port))
            channel = await stack.enter_async_context(direct)
        except GuestUnreachable:
            if not loopback:
                raise PortClosed(port) from None
            channel = await stack.enter_async_context(link.open(Request.DIAL, port))
            try:
                await channel.answer()
            except GuestRefusal as error:
                if error.code != errno.ECONNREFUSED:
                    raise
                raise PortClosed(port) from None
        yield channel.streams
