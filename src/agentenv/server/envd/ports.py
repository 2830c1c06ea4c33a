"""Reaches a guest's ports: by HTTP and WebSockets as in E2B, and by a TCP tunnel of our own."""

import asyncio
import base64
import contextlib
import json
import re
import ssl
from dataclasses import dataclass, field

import h11
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentenv.errors import AenvError, GuestUnreachable, InvalidRequest
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.ports import connect
from agentenv.runtime.guest.protocol import PORT
from agentenv.runtime.records import Sandbox
from agentenv.server.envd.call import Call, Route
from agentenv.server.http.errors import sandbox_error_response
from agentenv.server.http.proxy import ReverseProxy, end_to_end, splice

INTERPRETER_PORT = 49999

_READ_BYTES = 256 * 1024
_ROUTING_HEADERS = (b"e2b-sandbox-", b"e2b-traffic-", b"x-agentenv-", b"x-forwarded-")
_TUNNEL_OPEN = b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: tcp\r\n\r\n"
_NO_ORIGIN = [
    (b"content-security-policy", b"sandbox allow-scripts allow-forms allow-popups allow-downloads"),
    (b"vary", b"e2b-sandbox-id, e2b-sandbox-port, x-agentenv-sandbox-id, x-agentenv-target-port"),
]


def _unverified_tls() -> ssl.SSLContext:
    """Accept any certificate: the link is private, and a guest signs its own."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


@dataclass
class _GuestConnection:
    """The proxy's `Upstream` for a server in a guest."""

    envd: EnvdClient
    port: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    http: h11.Connection = field(default_factory=lambda: h11.Connection(h11.CLIENT))

    async def send(self, *events: h11.Event) -> None:
        # If the connection has broken, `next` finds that out and knows why.
        with contextlib.suppress(OSError, RuntimeError):
            for event in events:
                self.writer.writelines(self.http.send_with_data_passthrough(event) or ())
            await self.writer.drain()

    async def next(self) -> object:
        try:
            event = self.http.next_event()
            while event is h11.NEED_DATA:
                with self.envd.translating():
                    self.http.receive_data(await self.reader.read(_READ_BYTES))
                event = self.http.next_event()
        except h11.RemoteProtocolError as error:
            problem = f"port {self.port} did not answer in HTTP: {str(error)[:200]!r}"
            raise GuestUnreachable(problem) from None
        if isinstance(event, h11.Response) and event.status_code > 599:
            raise GuestUnreachable(f"port {self.port} answered {event.status_code}")
        return event


@dataclass(frozen=True)
class PortForward:
    """An ASGI response that comes from a guest's port, over a connection of its own."""

    sandbox: Sandbox
    envd: EnvdClient
    port: int
    path: bytes
    # No header that holds one of these is passed on to the guest.
    secrets: tuple[bytes, ...] = field(repr=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Connect to the port, and proxy the request."""
        ingress = self.sandbox.spec.options.ingress
        try:
            head = self._request_head(scope)
            async with connect(self.envd, self.port, loopback=ingress.reaches_loopback) as streams:
                guest = _GuestConnection(self.envd, self.port, *streams)
                with self.envd.translating():
                    if self.port in ingress.tls_ports:
                        await guest.writer.start_tls(_unverified_tls())
                await ReverseProxy(Request(scope, receive), send, guest).forward(head)
        except AenvError as error:
            await sandbox_error_response(error, self.sandbox.id)(scope, receive, send)

    def _request_head(self, scope: Scope) -> h11.Request:
        given, query = dict(scope["headers"]), scope["query_string"]
        target = self.path + b"?" + query if query else self.path
        host = given.get(b"host", b"localhost")
        mask = self.sandbox.spec.options.ingress.host_mask or ""
        headers = [(b"host", mask.replace("${PORT}", str(self.port)).encode() or host)]
        for name, value in end_to_end(scope["headers"]):
            if name != b"host" and not name.startswith(_ROUTING_HEADERS):
                headers.append((name, value))
        headers += [
            (b"x-forwarded-host", host),
            (b"x-forwarded-proto", scope["scheme"].encode()),
            (b"x-forwarded-method", scope["method"].encode()),
            (b"x-forwarded-uri", target),
        ]
        headers = [pair for pair in headers if not any(word in pair[1] for word in self.secrets)]
        if b"transfer-encoding" in given:
            headers.append((b"transfer-encoding", b"chunked"))
        if given.get(b"upgrade", b"").lower() == b"websocket":
            headers += [(b"connection", b"upgrade"), (b"upgrade", b"websocket")]
        if self.port == INTERPRETER_PORT:
            # The interpreter's kernels were running before the sandbox had an identity.
            variables = json.dumps(self.sandbox.environment).encode()
            headers.append((b"x-agentenv-environment", base64.b64encode(variables)))
        try:
            return h11.Request(method=scope["method"], target=target, headers=headers)
        except h11.LocalProtocolError as error:
            raise InvalidRequest(f"the request cannot be passed on: {error}") from None


def in_no_origin(response: ASGIApp) -> ASGIApp:
    """Keep a guest's page out of the console's origin, when it is served under the same host.

    A browser sends no routing headers when it opens a page, but a proxy or a cache in front of the
    server can bring it such a response. The page then gets an origin that equals no other.
    """

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *_NO_ORIGIN]}
            await send(message)

        await response(scope, receive, send_with_policy)

    return respond


async def tunnel(call: Call) -> ASGIApp:
    """Turn the client's connection into a TCP stream to a guest's port.

    Whoever may run commands can reach any port anyway, so the rules for ingress do not apply.
    """
    port, headers = call.request.query_params.get("port", ""), call.request.headers
    if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536 or int(port) == PORT:
        raise InvalidRequest(f"port must be from 1 to 65535, and not envd's {PORT}")
    if headers.get("upgrade") != "tcp" or "upgrade" not in headers.get("connection", "").lower():
        raise InvalidRequest("/tunnel needs the headers 'Connection: upgrade' and 'Upgrade: tcp'")

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with connect(call.envd, int(port)) as guest:
                await splice(call.request, _TUNNEL_OPEN, guest)
        except AenvError as error:
            await sandbox_error_response(error, call.sandbox.id)(scope, receive, send)

    return respond


ROUTES = {("GET", "/tunnel"): Route(tunnel)}
