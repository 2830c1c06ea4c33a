"""Passes one request on to a node, with what the proxy needs only between gateway and node."""

import asyncio
import contextlib
from dataclasses import dataclass

import h11
from starlette.requests import Request
from starlette.types import Send

from agentenv import logs
from agentenv.cluster import auth
from agentenv.cluster.client import NodeClient, NodeConnection
from agentenv.cluster.nodes import NodeRecord
from agentenv.errors import NodeConnectionLost, OnAnotherNode
from agentenv.server.clustered import MISDIRECTED, Gateway
from agentenv.server.envd.acks import ACK_BYTES, LINGER_SECONDS, AckTracker
from agentenv.server.envd.call import END_OF_STREAM, ENVELOPE
from agentenv.server.http.connection import ClientConnection, origin_of, transport_of
from agentenv.server.http.proxy import Headers, ReverseProxy
from agentenv.tasks import cancel

_REPLACED_HEADERS = {
    *(b"connection", b"keep-alive", b"transfer-encoding", b"content-length", b"expect"),
    b"x-request-id",
}


class _NodeProxy(ReverseProxy):
    """The proxy to a node, which may answer that the sandbox has moved."""

    def __init__(
        self, request: Request, send: Send, node: NodeConnection, body: bytes | None, proof: str
    ) -> None:
        super().__init__(request, send, node, body)
        self._node = node
        self._proof = auth.PROOF.encode(), proof.encode()

    def framing(self) -> dict[str, str]:
        """Return the headers that say where the request's body ends."""
        given = self._request.headers
        if "transfer-encoding" in given:
            return {"transfer-encoding": "chunked"}
        return {"content-length": given["content-length"]} if "content-length" in given else {}

    async def _read_head(self) -> h11.Response | h11.InformationalResponse:
        head = await super()._read_head()
        # A 421 without the node's proof is a guest's, and is passed on like any response.
        has_moved = head.status_code == MISDIRECTED and self._proof in head.headers
        if has_moved and self._body is not None:
            member = self._node.member
            raise OnAnotherNode(f"{member} keeps saying that the sandbox is on another node")
        return head


class _StreamEndFinder:
    """Follows the frames of a Connect stream, to find the last."""

    def __init__(self) -> None:
        self._header = b""
        self._left = 0
        self._is_last = False

    def ends_with(self, data: bytes) -> bool:
        """Take the stream's next bytes, and tell whether they complete it."""
        rest = memoryview(data)
        while rest:
            if self._left:
                taken = min(self._left, len(rest))
                self._left -= taken
            else:
                taken = ENVELOPE.size - len(self._header)
                self._header += rest[:taken]
                if len(self._header) == ENVELOPE.size:
                    flags, self._left = ENVELOPE.unpack(self._header)
                    self._is_last = bool(flags & END_OF_STREAM)
                    self._header = b""
            rest = rest[taken:]
        return self._is_last and not self._left


class _OutputProxy(_NodeProxy):
    """The proxy for a command's output, which tells the node how much the client really has.

    The request's body stays open, and carries those counts. `RelayedClient` reads them.
    """

    _is_complete = False

    def framing(self) -> dict[str, str]:
        return {auth.RECEIPTS: str(len(self._body or b"")), "transfer-encoding": "chunked"}

    def _acknowledge(self, position: int) -> None:
        if not self._node.writer.is_closing():
            self._node.writer.write(self._node.http.send(h11.Data(position.to_bytes(ACK_BYTES))))

    async def _exchange(self, head: h11.Request) -> None:
        await self._node.send(head, h11.Data(self._body or b""))
        transport = transport_of(self._request.scope)
        if transport.is_closing():
            return
        with contextlib.closing(ClientConnection(transport)) as client:
            acks = AckTracker(client, self._acknowledge)
            polling = asyncio.create_task(acks.poll_forever())
            try:
                await self._while_client_stays(self._pass_output(acks))
            finally:
                await cancel(polling)
            if self._is_complete:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(acks.wait_for_all(), LINGER_SECONDS)
            acks.poll()
        # The node then ends its response. Closing sooner could lose the last count.
        with contextlib.suppress(TimeoutError, NodeConnectionLost):
            async with asyncio.timeout(LINGER_SECONDS):
                await self._node.send(h11.EndOfMessage())
                while self._node.http.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
                    await self._node.next()

    async def _pass_output(self, acks: AckTracker) -> None:
        """End the client's response with the stream's last frame, while the node's stays open."""
        await self._start_response(await self._read_head())
        finder = _StreamEndFinder()
        position = 0
        while not self._is_complete:
            data = await self._read_body()
            self._is_complete = not data or (self.status == 200 and finder.ends_with(data))
            has_more = not self._is_complete
            await self._send({"type": "http.response.body", "body": data, "more_body": has_more})
            position += len(data)
            acks.note_sent(position)


@dataclass(frozen=True)
class Forwarder:
    """One client's request, which can be sent to one node after another until one answers."""

    request: Request
    send: Send
    # None if the body is too large to keep, and so can be sent only once.
    body: bytes | None
    is_command_output: bool
    front: Gateway

    async def forward_to(self, node: NodeRecord, peers: NodeClient) -> int | None:
        """Proxy the request to a node, and return the status that the client got.

        After OnAnotherNode or NodeUnreachable, the request can safely be sent again.
        """
        scope = self.request.scope
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"])))
        proof = peers.trust.proof(node.id, logs.request_id.get())
        proxy_type = _OutputProxy if self.is_command_output else _NodeProxy
        async with peers.connected(node) as connection:
            proxy = proxy_type(self.request, self.send, connection, self.body, proof)
            headers = self._headers(proxy.framing())
            await proxy.forward(peers.request(node, scope["method"], target, headers))
        return proxy.status

    def _headers(self, framing: dict[str, str]) -> Headers:
        given = self.request.headers
        added = {
            auth.ORIGIN: self.front.url or origin_of(self.request),
            auth.DOMAIN: self.front.domain,
            "x-request-id": logs.request_id.get(),
            **framing,
        }
        if "upgrade" in given:
            added["connection"] = "upgrade"
        if "host" not in given:
            added["host"] = self.front.domain
        kept = [
            (name, value)
            for name, value in given.raw
            if name not in _REPLACED_HEADERS and not name.startswith(auth.PREFIX.encode())
        ]
        return kept + [(name.encode(), value.encode()) for name, value in added.items()]
