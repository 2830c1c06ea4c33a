"""What the client's TCP has acknowledged, which ASGI does not tell."""

import asyncio
import fcntl
import socket
import sys
import termios

from starlette.types import Receive, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_TRANSPORT = "agentenv.transport"
# Where struct tcp_info keeps tcpi_bytes_acked.
_BYTES_ACKED = slice(120, 128)


class HttpProtocol(HttpToolsProtocol):
    """uvicorn's, with the transport in each request's state."""

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"][_TRANSPORT] = self.transport


def transport_of(scope: Scope) -> asyncio.Transport:
    transport: asyncio.Transport = scope["state"][_TRANSPORT]
    return transport


async def disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        continue


class Peer:
    """Positions count the connection's bytes from its start."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        # A copy, which still answers after the client has gone and the transport has closed.
        fd = transport.get_extra_info("socket").fileno()
        self._socket = socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM)

    def close(self) -> None:
        self._socket.close()

    def acknowledged(self) -> int:
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)
        return int.from_bytes(info[_BYTES_ACKED], sys.byteorder)

    def written(self) -> int | None:
        """None if the last write may have gone nowhere."""
        if self._transport.is_closing():
            return None
        while True:
            acknowledged = self.acknowledged()
            queued = fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
            if acknowledged == self.acknowledged():
                waiting = self._transport.get_write_buffer_size()
                return acknowledged + int.from_bytes(queued, sys.byteorder) + waiting
