"""Passes one request on to a node, and its answer back."""

import asyncio
import contextlib
from dataclasses import dataclass

import h11
from starlette.requests import Request
from starlette.types import Send

from agentenv.cluster import auth
from agentenv.cluster.client import NodeClient, NodeConnection
from agentenv.cluster.nodes import NodeRecord
from agentenv.errors import NodeConnectionLost, OnAnotherNode
from agentenv.runtime.network.relay import relay
from agentenv.server.clustered import MISDIRECTED, Gateway
from agentenv.server.envd.acks import LINGER_SECONDS, RECEIPT_SIZE, AckTracker
from agentenv.server.envd.call import END_OF_STREAM
from agentenv.server.http import connection
from agentenv.server.http.connection import ClientConnection
from agentenv.tasks import cancel

_FRAMING = (b"connection", b"keep-alive", b"transfer-encoding", b"content-length", b"expect")
_HEAD_SIZE = 5


class _Envelopes:
    """Finds the end of a Connect stream."""

    def __init__(self) -> None:
        self._head, self._left, self._is_last = b"", 0, False

    def end_with(self, data: bytes) -> bool:
        at = 0
        while at < len(data):
            if self._left:
                step = min(self._left, len(data) - at)
                self._left, at = self._left - step, at + step
                continue
            piece = data[at : at + _HEAD_SIZE - len(self._head)]
            self._head, at = self._head + piece, at + len(piece)
            if len(self._head) == _HEAD_SIZE:
                self._is_last = bool(self._head[0] & END_OF_STREAM)
                self._head, self._left = b"", int.from_bytes(self._head[1:])
        return self._is_last and not self._left


@dataclass
class Forwarding:
    request: Request
    send: Send
    # None if it is too large to keep, and so can be sent only once.
    body: bytes | None
    # For a command's output, of which the node must hear how much has really arrived.
    with_receipts: bool
    front: Gateway
    has_begun: bool = False
    status: int | None = None
    _proof: bytes = b""

    def _headers(self) -> list[tuple[bytes, bytes]]:
        given, url = self.request.headers, self.front.url or str(self.request.base_url).rstrip("/")
        ours = {auth.ORIGIN: url, auth.DOMAIN: self.front.domain}
        if self.with_receipts:
            ours |= {auth.RECEIPTS: str(len(self.body or b"")), "transfer-encoding": "chunked"}
        elif "transfer-encoding" in given:
            ours["transfer-encoding"] = "chunked"
        elif "content-length" in given:
            ours["content-length"] = given["content-length"]
        ours |= {"connection": "upgrade"} if "upgrade" in given else {}
        ours |= {} if "host" in given else {"host": self.front.domain}
        kept = [
            (name, value)
            for name, value in given.raw
            if name not in _FRAMING and not name.startswith(auth.PREFIX.encode())
        ]
        return kept + [(name.encode(), value.encode()) for name, value in ours.items()]

    async def to(self, member: NodeRecord, peers: NodeClient, request_id: str) -> None:
        """Raises `Elsewhere`, or that the node is unreachable, only if it can be done again."""
        scope, self._proof = self.request.scope, peers.trust.proof(member.id, request_id).encode()
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"])))
        headers = [pair for pair in self._headers() if pair[0] != b"x-request-id"]
        head = peers.request(
            member, scope["method"], target, [*headers, (b"x-request-id", request_id.encode())]
        )
        async with peers.connected(member) as node:
            ending = [] if self.with_receipts else [h11.EndOfMessage()]
            await node.send(head, *([] if self.body is None else [h11.Data(self.body), *ending]))
            try:
                await (self._follow(node) if self.with_receipts else self._pass(node))
            except NodeConnectionLost:
                if not self.has_begun:
                    raise
                # Breaking the connection is the only way left to say that the answer is not whole.
                connection.abandon(scope)

    async def _upload(self, node: NodeConnection) -> None:
        """It ends when the client goes."""
        while (message := await self.request.receive())["type"] == "http.request":
            # A node may answer without reading it all.
            with contextlib.suppress(NodeConnectionLost, h11.LocalProtocolError):
                if self.body is None:
                    ending = [] if message.get("more_body") else [h11.EndOfMessage()]
                    await node.send(h11.Data(message.get("body", b"")), *ending)

    async def _race(self, node: NodeConnection, answer: "asyncio.Task[None]") -> None:
        tasks = [answer, asyncio.create_task(self._upload(node))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(*tasks)
        if not answer.cancelled():
            answer.result()

    async def _begin(self, node: NodeConnection) -> h11.Response | h11.InformationalResponse:
        while isinstance(head := await node.next(), h11.InformationalResponse):
            if head.status_code == 101:
                return head
        assert isinstance(head, h11.Response)
        is_vouched_for = (auth.PROOF.encode(), self._proof) in head.headers
        if head.status_code == MISDIRECTED and is_vouched_for and self.body is not None:
            raise OnAnotherNode(f"{node.member} keeps saying that the sandbox is on another node")
        dropped = (b"date", b"connection", b"transfer-encoding", b"keep-alive")
        headers = [pair for pair in head.headers if pair[0] not in dropped]
        self.has_begun, self.status = True, head.status_code
        await self.send({"type": "http.response.start", "status": self.status, "headers": headers})
        return head

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        await self.send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def _pass(self, node: NodeConnection) -> None:
        async def answer() -> None:
            if (head := await self._begin(node)).status_code == 101:
                self.has_begun, self.status, client = (
                    True,
                    101,
                    connection.take_over(self.request.scope),
                )
                lines = [b"HTTP/1.1 101 Switching Protocols", *map(b": ".join, head.headers)]
                client[1].write(b"\r\n".join([*lines, b"", node.http.trailing_data[0]]))
                with contextlib.closing(client[1]), contextlib.suppress(OSError, RuntimeError):
                    await relay(client, (node.reader, node.writer))
                return
            while isinstance(event := await node.next(), h11.Data):
                await self._write(event.data)
            await self._write(b"", is_last=True)

        await self._race(node, asyncio.create_task(answer()))

    async def _follow(self, node: NodeConnection) -> None:
        is_whole = False

        def acknowledge(position: int) -> None:
            if not node.writer.is_closing():
                node.writer.write(node.http.send(h11.Data(position.to_bytes(RECEIPT_SIZE))))

        async def answer() -> None:
            nonlocal is_whole
            envelopes, position = _Envelopes(), 0
            is_stream = (await self._begin(node)).status_code == 200
            while not is_whole:
                data = event.data if isinstance(event := await node.next(), h11.Data) else b""
                is_whole = not data or (is_stream and envelopes.end_with(data))
                await self._write(data, is_last=is_whole)
                receipts.note_sent(position := position + len(data))

        transport = connection.transport_of(self.request.scope)
        if transport.is_closing():
            return
        with contextlib.closing(ClientConnection(transport)) as client:
            receipts = AckTracker(client, acknowledge)
            settling = asyncio.create_task(receipts.keep_settling())
            try:
                await self._race(node, asyncio.create_task(answer()))
            finally:
                await cancel(settling)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(receipts.settle_all(), LINGER_SECONDS if is_whole else 0)
            receipts.settle()
        # The node then ends its answer. Closing sooner could lose the last receipt.
        with contextlib.suppress(TimeoutError, NodeConnectionLost):
            async with asyncio.timeout(LINGER_SECONDS):
                await node.send(h11.EndOfMessage())
                while node.http.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
                    await node.next()
