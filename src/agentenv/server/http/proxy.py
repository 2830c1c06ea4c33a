"""The reverse proxy, from a node to a guest's port and from a gateway to a node."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterable
from typing import Any, Protocol

import h11
from starlette.requests import Request
from starlette.types import Send

from agentenv.errors import AenvError, GuestUnreachable
from agentenv.runtime.network.relay import Streams, relay
from agentenv.server.http import connection
from agentenv.tasks import cancel

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"te"),
    *(b"proxy-connection", b"trailer", b"transfer-encoding", b"upgrade", b"expect"),
}

Headers = list[tuple[bytes, bytes]]


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Return the headers without those that concern only one connection."""
    headers = list(headers)
    named = b",".join(value for name, value in headers if name == b"connection").lower()
    dropped = _HOP_BY_HOP | {word.strip() for word in named.split(b",")} - {b"content-length"}
    return [(name, value) for name, value in headers if name not in dropped]


class Upstream(Protocol):
    """An HTTP/1.1 connection to the server behind the proxy. Its failures are AenvErrors."""

    http: h11.Connection
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def send(self, *events: h11.Event) -> None:
        """Write parts of the request."""

    async def next(self) -> object:
        """Read the next h11 event of the response."""


class ReverseProxy:
    """One request on its way upstream and its response on the way back, both streamed.

    After a 101 response, as for a WebSocket, bytes are relayed both ways until the connection ends.
    """

    def __init__(
        self, request: Request, send: Send, upstream: Upstream, body: bytes | None = None
    ) -> None:
        """`body` is the request's body, if that has already been read from the client."""
        self._request = request
        self._send = send
        self._upstream = upstream
        self._body = body
        # None until the response has begun.
        self.status: int | None = None

    async def forward(self, head: h11.Request) -> None:
        """Pass the request on under this head. It raises only if no response has begun."""
        try:
            await self._exchange(head)
        except AenvError:
            if self.status is None:
                raise
            # Breaking the connection is the only way left to say that the response is not whole.
            connection.abandon(self._request.scope)

    async def _exchange(self, head: h11.Request) -> None:
        if self._body is None:
            await self._upstream.send(head)
        else:
            await self._upstream.send(head, h11.Data(self._body), h11.EndOfMessage())
        await self._while_client_stays(self._pass_response())

    async def _while_client_stays(self, responding: Coroutine[Any, Any, None]) -> None:
        """Run `responding` while the request's body is passed on. Stop if the client goes."""
        tasks = [asyncio.create_task(responding), asyncio.create_task(self._pass_request_body())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(*tasks)
        for task in done:
            task.result()

    async def _pass_request_body(self) -> None:
        """Pass on what the client sends, and return when the client has gone."""
        while True:
            message = await self._request.receive()
            if message["type"] != "http.request":
                return
            if self._body is not None:
                continue
            # A server may answer, and close, without reading it all.
            with contextlib.suppress(GuestUnreachable, h11.LocalProtocolError):
                if message.get("body"):
                    await self._upstream.send(h11.Data(message["body"]))
                if not message.get("more_body"):
                    await self._upstream.send(h11.EndOfMessage())

    async def _pass_response(self) -> None:
        head = await self._read_head()
        if head.status_code == 101:
            await self._switch_protocols(head)
            return
        await self._start_response(head)
        while data := await self._read_body():
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
        await self._send({"type": "http.response.body"})

    async def _read_head(self) -> h11.Response | h11.InformationalResponse:
        """Read the response's head, skipping interim responses such as 100 Continue."""
        while True:
            head = await self._upstream.next()
            assert isinstance(head, h11.Response | h11.InformationalResponse)
            if head.status_code == 101 or isinstance(head, h11.Response):
                return head

    async def _read_body(self) -> bytes:
        """Read the next piece of the response's body, which is empty at its end."""
        event = await self._upstream.next()
        return event.data if isinstance(event, h11.Data) else b""

    async def _start_response(self, head: h11.Response | h11.InformationalResponse) -> None:
        # uvicorn writes a date of its own.
        dropped = {b"date"}
        if b"transfer-encoding" in dict(head.headers):
            dropped.add(b"content-length")
        headers = [pair for pair in end_to_end(head.headers) if pair[0] not in dropped]
        self.status = head.status_code
        await self._send({"type": "http.response.start", "status": self.status, "headers": headers})

    async def _switch_protocols(self, head: h11.Response | h11.InformationalResponse) -> None:
        self.status = head.status_code
        lines = [b"HTTP/1.1 101 Switching Protocols", *map(b": ".join, head.headers)]
        already_read, _ = self._upstream.http.trailing_data
        streams = self._upstream.reader, self._upstream.writer
        await splice(self._request, b"\r\n".join([*lines, b"", already_read]), streams)


async def splice(request: Request, first: bytes, upstream: Streams) -> None:
    """Take the client's connection from HTTP, write `first`, and relay bytes until either ends."""
    reader, writer = connection.take_over(request.scope)
    # The relay passes a break on by resetting the other side. uvloop reports one as RuntimeError.
    with contextlib.closing(writer), contextlib.suppress(OSError, RuntimeError):
        writer.write(first)
        await relay((reader, writer), upstream)
