"""Passes HTTP and WebSockets on to a guest's port."""

import asyncio
import base64
import contextlib
import json
import ssl
from collections.abc import Iterable
from dataclasses import dataclass

import h11
from starlette.types import Receive, Scope, Send

from agentenv.errors import AenvError, GuestUnreachable, InvalidRequest
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.ports import connect
from agentenv.runtime.network.relay import Streams, relay
from agentenv.server.envd.request import SandboxRequest
from agentenv.server.http import connection
from agentenv.server.http.errors import gateway_response
from agentenv.tasks import cancel

INTERPRETER_PORT = 49999

_PIECE = 256 * 1024
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"te"),
    *(b"proxy-connection", b"trailer", b"transfer-encoding", b"upgrade", b"expect"),
}
_OURS = (b"e2b-sandbox-", b"e2b-traffic-", b"x-agentenv-", b"x-forwarded-")

Headers = list[tuple[bytes, bytes]]


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    headers = list(headers)
    named = b",".join(value for name, value in headers if name == b"connection").lower()
    dropped = _HOP_BY_HOP | {word.strip() for word in named.split(b",")} - {b"content-length"}
    return [(name, value) for name, value in headers if name not in dropped]


def _unverified() -> ssl.SSLContext:
    """The link is private, and a guest's certificate is its own."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


@dataclass
class Forwarding:
    """An ASGI response. Each request has a connection to the guest of its own."""

    visit: SandboxRequest
    envd: EnvdClient
    # With its query, as it came.
    target: bytes
    _has_begun: bool = False

    def _request(self, scope: Scope) -> h11.Request:
        given, secrets = dict(scope["headers"]), self.visit.secrets
        mask = (self.visit.options.ingress.host_mask or "").replace("${PORT}", str(self.visit.port))
        host = given.get(b"host", b"localhost")
        headers = [
            (b"host", mask.encode() or host),
            *(
                pair
                for pair in _end_to_end(scope["headers"])
                if not pair[0].startswith(_OURS) and pair[0] != b"host"
            ),
            *((b"x-forwarded-host", host), (b"x-forwarded-proto", scope["scheme"].encode())),
            *((b"x-forwarded-method", scope["method"].encode()), (b"x-forwarded-uri", self.target)),
        ]
        headers = [pair for pair in headers if not any(each in pair[1] for each in secrets)]
        if b"transfer-encoding" in given:
            headers.append((b"transfer-encoding", b"chunked"))
        if given.get(b"upgrade", b"").lower() == b"websocket":
            headers += [(b"connection", b"upgrade"), (b"upgrade", b"websocket")]
        if self.visit.port == INTERPRETER_PORT:
            # Its kernels were running before the sandbox had an identity.
            variables = json.dumps(self.visit.environment).encode()
            headers.append((b"x-agentenv-environment", base64.b64encode(variables)))
        try:
            return h11.Request(method=scope["method"], target=self.target, headers=headers)
        except h11.LocalProtocolError as error:
            raise InvalidRequest(f"the request cannot be passed on: {error}") from None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        envd, ingress = self.envd, self.visit.options.ingress
        try:
            request = self._request(scope)
            async with connect(envd, self.visit.port, loopback=ingress.reaches_loopback) as guest:
                with envd.translating():
                    if self.visit.port in ingress.tls_ports:
                        await guest[1].start_tls(_unverified())
                await self._exchange(request, guest, scope, receive, send)
        except AenvError as error:
            if not self._has_begun:
                refusal = gateway_response(error, self.visit.sandbox_id, is_rpc=False)
                return await refusal(scope, receive, send)
            # Breaking the connection is the only way left to say that the answer is not whole.
            connection.abandon(scope)
        return None

    async def _exchange(
        self, request: h11.Request, guest: Streams, scope: Scope, receive: Receive, send: Send
    ) -> None:
        http = h11.Connection(h11.CLIENT)
        guest[1].write(http.send(request))

        async def upload() -> None:
            """It ends when the client goes."""
            while (message := await receive())["type"] == "http.request":
                # A server may answer without reading it all.
                with contextlib.suppress(OSError, RuntimeError, h11.LocalProtocolError):
                    if data := message.get("body"):
                        guest[1].writelines(http.send_with_data_passthrough(h11.Data(data)) or ())
                    if not message.get("more_body"):
                        guest[1].write(http.send(h11.EndOfMessage()))
                    await guest[1].drain()

        answer = asyncio.create_task(self._download(http, guest, scope, send))
        tasks = [answer, asyncio.create_task(upload())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(*tasks)
        if not answer.cancelled():
            answer.result()

    async def _next_event(self, http: h11.Connection, guest: Streams) -> object:
        try:
            while (event := http.next_event()) is h11.NEED_DATA:
                with self.envd.translating():
                    http.receive_data(await guest[0].read(_PIECE))
        except h11.RemoteProtocolError as error:
            problem = f"port {self.visit.port} did not answer in HTTP: {str(error)[:200]!r}"
            raise GuestUnreachable(problem) from None
        return event

    async def _download(
        self, http: h11.Connection, guest: Streams, scope: Scope, send: Send
    ) -> None:
        while not isinstance(event := await self._next_event(http, guest), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                await send({"type": "http.response.body", "body": event.data, "more_body": True})
            elif isinstance(event, h11.Response):
                if event.status_code > 599:
                    raise GuestUnreachable(f"port {self.visit.port} answered {event.status_code}")
                is_chunked = b"transfer-encoding" in dict(event.headers)
                # The server writes a date of its own.
                dropped = (b"date", b"content-length" * is_chunked)
                headers = [pair for pair in _end_to_end(event.headers) if pair[0] not in dropped]
                self._has_begun = True
                start = {"status": event.status_code, "headers": headers}
                await send({"type": "http.response.start", **start})
            elif isinstance(event, h11.InformationalResponse) and event.status_code == 101:
                self._has_begun, client = True, connection.take_over(scope)
                lines = [b"HTTP/1.1 101 Switching Protocols", *map(b": ".join, event.headers)]
                client[1].write(b"\r\n".join([*lines, b"", http.trailing_data[0]]))
                with contextlib.closing(client[1]), contextlib.suppress(OSError, RuntimeError):
                    await relay(client, guest)
                return
        await send({"type": "http.response.body"})
