"""Runs uvicorn, and offers what ASGI does not of a client's connection.

This is the only module that uses uvicorn's internals, for which pyproject.toml bounds its version.
"""

import asyncio
import contextlib
import fcntl
import gc
import json
import logging
import resource
import socket
import sys
import termios
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Self

import uvicorn
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from agentenv.runtime.network.relay import Streams

MAX_HEADER_BYTES = 64 * 1024
BACKLOG = 4096

_MAX_CONNECTIONS = 100_000
_SHUTDOWN_SECONDS = 5
# Clients keep idle connections for minutes while a model thinks. If the server closed one first, a
# request could be sent into the closing connection, and a command cannot safely be sent again.
_IDLE_SECONDS = 24 * 3600
_PROTOCOL = "agentenv.protocol"
_ARRIVAL = "agentenv.arrival"
# Where struct tcp_info keeps tcpi_bytes_acked.
_BYTES_ACKED = slice(120, 128)


class _HttpProtocol(HttpToolsProtocol):
    """uvicorn's protocol, with limits on headers and connections, and itself in each scope."""

    # The bytes of headers received so far, or None during a body.
    _head_size: int | None = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Some descriptors must be left for the sandboxes.
        limit = min(_MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        if len(self.connections) > limit:
            self._refuse(429, f"the server has {limit} connections open; close some")

    def data_received(self, data: bytes) -> None:
        while self._head_size is not None and data and not self.transport.is_closing():
            if self._head_size >= MAX_HEADER_BYTES:
                self._refuse(431, f"the headers are over the limit of {MAX_HEADER_BYTES} bytes")
                return
            room = MAX_HEADER_BYTES - self._head_size
            piece, data = data[:room], data[room:]
            self._head_size += len(piece)
            super().data_received(piece)
        if data and not self.transport.is_closing():
            super().data_received(data)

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
        """Keep quiet, since the application may `take_over` the connection."""


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """Tell a failure from a stream that was still open when the server had to stop."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


class HttpServer(uvicorn.Server):
    """The uvicorn server of a node or a gateway."""

    @classmethod
    def of(cls, app: ASGIApp, certificate: Path | None, key: Path | None) -> Self:
        """Configure a server for an application, with TLS if there is a certificate."""
        config = uvicorn.Config(
            app,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            http=_HttpProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        config.load()
        logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
        return cls(config)

    @contextlib.asynccontextmanager
    async def running(self, listener: socket.socket) -> AsyncIterator[None]:
        """Serve during the body. Afterwards, open requests get a few seconds to end."""
        # What has been made so far stays, and would only lengthen every garbage collection.
        gc.freeze()
        serving = asyncio.create_task(self.serve([listener]))
        try:
            yield
        finally:
            self.should_exit = True
            await serving

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals alone: uvicorn would raise them again before sandboxes are paused."""
        yield


def _protocol_of(scope: Scope) -> _HttpProtocol:
    protocol: _HttpProtocol = scope["state"][_PROTOCOL]
    return protocol


def arrival_time(scope: Scope) -> float:
    """Return when the request's first byte arrived, on the monotonic clock."""
    return float(scope["state"][_ARRIVAL])


def transport_of(scope: Scope) -> asyncio.Transport:
    """Return the transport that the request came on."""
    return _protocol_of(scope).transport


def abandon(scope: Scope) -> None:
    """Break the connection in the middle of a response."""
    protocol = _protocol_of(scope)
    protocol.cycle.disconnected = True
    protocol.transport.abort()


def take_over(scope: Scope) -> Streams:
    """Take the connection from uvicorn, as streams that the caller must close."""
    old = _protocol_of(scope)
    old.cycle.disconnected = True
    old.connections.discard(old)
    old.flow.resume_reading()
    reader = asyncio.StreamReader()
    new = asyncio.StreamReaderProtocol(reader)
    old.transport.set_protocol(new)
    new.connection_made(old.transport)
    return reader, asyncio.StreamWriter(old.transport, new, reader, asyncio.get_running_loop())


async def wait_for_disconnect(receive: Receive) -> None:
    """Return when the client has gone, and discard whatever it sends until then."""
    while (await receive())["type"] != "http.disconnect":
        continue


class ClientConnection:
    """The kernel's account of a client's connection, in bytes from its start."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._seen = -1
        self._is_encrypted = transport.get_extra_info("sslcontext") is not None
        # A copy, which still answers after the client has gone and the transport has closed.
        fd = transport.get_extra_info("socket").fileno()
        self._socket = socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM)

    def close(self) -> None:
        """Close this copy of the socket."""
        self._socket.close()

    def acknowledged(self) -> int:
        """Count the bytes that the client's TCP has acknowledged, or return -1 if unsure."""
        seen = self._seen
        self._seen = self._bytes_acked()
        # Under TLS, `written` misses what waits beneath the encryption, until all is quiet.
        is_unsure = self._is_encrypted and (seen != self._seen or self._queued())
        return -1 if is_unsure else self._seen

    def _queued(self) -> int:
        return int.from_bytes(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)

    def _bytes_acked(self) -> int:
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)
        return int.from_bytes(info[_BYTES_ACKED], sys.byteorder)

    def written(self) -> int | None:
        """Count the bytes written, or return None if the last write may have gone nowhere."""
        if self._transport.is_closing():
            return None
        while True:
            acknowledged, queued = self._bytes_acked(), self._queued()
            if acknowledged == self._bytes_acked():
                return acknowledged + queued + self._transport.get_write_buffer_size()


def origin_of(request: Request) -> str:
    """Return the scheme and the host that a request's client used, also behind a proxy for TLS."""
    is_tls = request.headers.get("x-forwarded-proto", "").partition(",")[0].strip() == "https"
    url = request.base_url.replace(scheme="https") if is_tls else request.base_url
    return str(url).rstrip("/")
