"""What ASGI does not offer of a client's connection."""

import asyncio
import fcntl
import json
import resource
import socket
import sys
import termios
import time

from starlette.types import Receive, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from agentenv.runtime.network.relay import Streams

LARGEST_HEAD = 64 * 1024

_MOST_CONNECTIONS = 100_000
_PROTOCOL, _ARRIVAL = "agentenv.protocol", "agentenv.arrival"
# Where struct tcp_info keeps tcpi_bytes_acked.
_BYTES_ACKED = slice(120, 128)


class HttpProtocol(HttpToolsProtocol):
    """uvicorn's, with itself in each request's state, and limits on headers and connections."""

    # Of the request whose headers are arriving, if any.
    _head_size: int | None = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Some descriptors must be left for the sandboxes.
        most = min(_MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        if len(self.connections) > most:
            self._refuse(429, f"the server has {most} connections open; close some")

    def data_received(self, data: bytes) -> None:
        while self._head_size is not None and data and not self.transport.is_closing():
            if self._head_size >= LARGEST_HEAD:
                return self._refuse(431, f"the headers are over the limit of {LARGEST_HEAD} bytes")
            room = LARGEST_HEAD - self._head_size
            piece, data = data[:room], data[room:]
            self._head_size += len(piece)
            super().data_received(piece)
        return super().data_received(data) if data and not self.transport.is_closing() else None

    def _refuse(self, status: int, message: str) -> None:
        body = json.dumps({"code": status, "message": message}).encode()
        head = b"HTTP/1.1 %d Refused\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(head % (status, len(body)) + body)
        self.transport.close()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"] |= {_PROTOCOL: self, _ARRIVAL: time.monotonic()}

    def on_headers_complete(self) -> None:
        self._head_size = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_size = 0
        super().on_message_complete()

    def _unsupported_upgrade_warning(self) -> None:
        """It goes to the application, which may `take_over`."""


def _protocol_of(scope: Scope) -> HttpProtocol:
    protocol: HttpProtocol = scope["state"][_PROTOCOL]
    return protocol


def arrival_of(scope: Scope) -> float:
    """On the monotonic clock."""
    return float(scope["state"][_ARRIVAL])


def transport_of(scope: Scope) -> asyncio.Transport:
    return _protocol_of(scope).transport


def abandon(scope: Scope) -> None:
    """Breaks the connection in the middle of a response."""
    protocol = _protocol_of(scope)
    protocol.cycle.disconnected = True
    protocol.transport.abort()


def take_over(scope: Scope) -> Streams:
    """From now on the connection is the caller's, and carries no HTTP."""
    old, reader = _protocol_of(scope), asyncio.StreamReader()
    old.cycle.disconnected = True
    old.connections.discard(old)
    old.flow.resume_reading()
    old.transport.set_protocol(new := asyncio.StreamReaderProtocol(reader))
    new.connection_made(old.transport)
    return reader, asyncio.StreamWriter(old.transport, new, reader, asyncio.get_running_loop())


async def disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        continue


class ClientConnection:
    """Positions count the connection's bytes from its start."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._seen = transport, -1
        self._is_encrypted = transport.get_extra_info("sslcontext") is not None
        # A copy, which still answers after the client has gone and the transport has closed.
        fd = transport.get_extra_info("socket").fileno()
        self._socket = socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM)

    def close(self) -> None:
        self._socket.close()

    def has_reached(self) -> int:
        """No further than `written` can be trusted."""
        seen, self._seen = self._seen, self._acknowledged()
        # Under TLS, `written` misses what waits beneath the encryption, until all is quiet.
        is_unsure = self._is_encrypted and (seen != self._seen or self._queued())
        return -1 if is_unsure else self._seen

    def _queued(self) -> int:
        return int.from_bytes(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)

    def _acknowledged(self) -> int:
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)
        return int.from_bytes(info[_BYTES_ACKED], sys.byteorder)

    def written(self) -> int | None:
        """None if the last write may have gone nowhere."""
        if self._transport.is_closing():
            return None
        while True:
            acknowledged, queued = self._acknowledged(), self._queued()
            if acknowledged == self._acknowledged():
                return acknowledged + queued + self._transport.get_write_buffer_size()
