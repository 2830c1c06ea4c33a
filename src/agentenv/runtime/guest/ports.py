"""Connections to a guest's ports."""

import contextlib
import errno
from collections.abc import AsyncIterator

from agentenv.errors import GuestError, GuestUnreachable, PortClosed
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.protocol import Request
from agentenv.runtime.network.relay import Streams
from agentenv.runtime.network.slot import WORKLOAD

# With no answer for this long, the guest's own firewall is taken to be in the way.
_DIRECT_SECONDS = 3


@contextlib.asynccontextmanager
async def connect(envd: EnvdClient, port: int, *, loopback: bool = True) -> AsyncIterator[Streams]:
    """Connect to a guest's port: directly if its card answers, or else, more slowly, by envd."""
    await envd.wait_for_handshake()
    async with contextlib.AsyncExitStack() as stack:
        try:
            direct = envd.connected(_DIRECT_SECONDS, (WORKLOAD.guest_address, port))
            channel = await stack.enter_async_context(direct)
        except GuestUnreachable:
            if not loopback:
                raise PortClosed(port) from None
            channel = await stack.enter_async_context(envd.open(Request.DIAL, port))
            try:
                await channel.answer()
            except GuestError as error:
                if error.code != errno.ECONNREFUSED:
                    raise
                raise PortClosed(port) from None
        yield channel.reader, channel.writer
